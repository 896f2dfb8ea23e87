"""Turns a network's outputs into the scores of each task, and computes the other tasks' loss.

Outputs are (B, T), and the main task's logit is the first.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits


@dataclass(frozen=True)
class TaskSpec:
    name: str
    is_binary: bool = True
    weight: float = 1.0
    given: int | None = None  # the output of the outcome that must come first
    mean: float = 0.0  # of its label, where that outcome came
    deviation: float = 1.0


def scores(outputs: Tensor, tasks: Sequence[TaskSpec], shift: float) -> Tensor:
    """Returns (B, T): for a row that is shown, each binary outcome's logit and each number's mean.

    `shift` undoes the down-sampling of the main task's negatives. A conditional task's output is
    multiplied by the probability of its condition, as in ESMM (Ma et al., SIGIR 2018).
    """

    def score(at: int) -> Tensor:
        if at == 0:
            return outputs[:, 0] + shift
        task, own = tasks[at - 1], outputs[:, at]
        if not task.is_binary:
            value = task.mean + task.deviation * own
            return value if task.given is None else score(task.given).sigmoid() * value
        if task.given is None:
            return own
        first = score(task.given)
        # The logit of sigmoid(first) * sigmoid(own), which no rounding takes to 0 or 1.
        return -torch.stack([-first, -own, -first - own]).logsumexp(0)

    if not tasks:
        return outputs + shift
    return torch.stack([score(at) for at in range(1 + len(tasks))], 1)


def loss(predicted: Tensor, labels: Tensor, weights: Tensor, tasks: Sequence[TaskSpec]) -> Tensor:
    """Sums the loss over the rows and tasks.

    The three tensors are (B, T - 1), without the main task.
    """
    total = predicted.new_zeros(())
    for at, task in enumerate(tasks):
        own, label = predicted[:, at], labels[:, at]
        if task.is_binary:
            losses = binary_cross_entropy_with_logits(own, label, reduction="none")
        else:
            losses = 0.5 * ((own - label) / task.deviation).square()
        total = total + task.weight * (weights[:, at] * losses).sum()
    return total
