"""A tower's output is a hidden vector, which each task reads through a head of its own."""

from torch import Tensor
from torch.nn.functional import linear


class Hidden:
    """Holds a tower's (B, H) `vector` and the main task's (H,) `head`.

    With no head, the logit is the sum.
    """

    def __init__(self, vector: Tensor, head: Tensor | None = None) -> None:
        self._vector, self.head = vector, head

    def vector(self) -> Tensor:
        return self._vector

    def logit(self) -> Tensor:
        """Returns the main task's (B,) logits."""
        if self.head is None:
            return self.vector().sum(1)
        return linear(self.vector(), self.head[None])[:, 0]

    def logits(self, heads: Tensor) -> Tensor:
        """Returns (B, T) logits for (T, H) heads."""
        return linear(self.vector(), heads)

    def main_head(self) -> Tensor:
        return self.vector().new_ones(self.vector().shape[1]) if self.head is None else self.head
