"""A listwise loss within groups of rows, which is least where the pointwise loss is least.

A binary task has the regression-compatible ListCE of Bai et al. (CIKM 2023): each positive row
costs -log(p / the sum of p over its group). It is not divided by the group's positives, which
would move its optimum away from the true probabilities. A regression has the squared error that
is left once the group's mean error is taken off.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from xdeepfm.model.tasks import TaskSpec

GroupSums = Callable[[Tensor], Tensor]  # replaces each row's values by their sums over its group
TINY = 1e-200


def loss(
    scores: Tensor, labels: Tensor, weights: Tensor, tasks: Sequence[TaskSpec], sums: GroupSums
) -> Tensor:
    """Returns these rows' share of the loss, up to a constant. The three tensors are (B, T).

    Both losses equal a pointwise one, after each group's predictions are fitted to its labels'
    total: a Poisson loss after scaling, and a squared error after shifting. As that fit is the best
    one, no gradient flows through it. So a group's other rows may lie on another rank, and only
    the sums need to be exchanged. A row that is alone in its group gets no gradient.
    """
    # In float64 no probability underflows, and the order of a sum does not show in the result.
    scores, labels, weights = scores.double(), labels.double(), weights.double()
    by_task = list(zip(tasks, scores.unbind(1), strict=True))
    means = torch.stack([own.sigmoid() if task.is_binary else own for task, own in by_task], 1)
    parts = torch.stack([means.detach(), labels, torch.ones_like(labels)], 2)
    predicted, observed, size = sums(weights[:, :, None] * parts).unbind(2)

    total = scores.new_zeros(())
    for at, (task, own) in enumerate(by_task):
        if task.is_binary:
            scale = observed[:, at] / predicted[:, at].clamp(min=TINY)
            losses = scale * means[:, at] - labels[:, at] * logsigmoid(own)
        else:
            shift = (observed[:, at] - predicted[:, at]) / size[:, at].clamp(min=TINY)
            losses = 0.5 * ((own + shift - labels[:, at]) / task.deviation).square()
        total = total + task.weight * (weights[:, at] * losses).sum()
    return total.float()
