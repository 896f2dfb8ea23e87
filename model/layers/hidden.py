"""What a tower gives: a hidden vector, which each task reads through a head of its own."""

from torch import Tensor
from torch.nn.functional import linear


class Hidden:
    """`vector` is (B, H). `head` is (H,) and gives the main logit; without one, that is the sum."""

    def __init__(self, vector: Tensor, head: Tensor | None = None) -> None:
        self._vector, self.head = vector, head

    def vector(self) -> Tensor:
        return self._vector

    def logit(self) -> Tensor:
        """(B,)"""
        if self.head is None:
            return self.vector().sum(1)
        return linear(self.vector(), self.head[None])[:, 0]

    def logits(self, heads: Tensor) -> Tensor:
        """(T, H) heads to (B, T)"""
        return linear(self.vector(), heads)

    def main_head(self) -> Tensor:
        return self.vector().new_ones(self.vector().shape[1]) if self.head is None else self.head
