"""A listwise loss within groups of rows, which is least where the pointwise loss is least.

It depends only on the differences between a group's scores, so the pointwise loss alone sets their
level. The ListCE of Bai et al. (CIKM 2023) has the same optimum if clicks are independent, but it
lowers the probabilities of a log that has one click in each slate.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from xdeepfm.model.tasks import TaskSpec, scores

MAX_LOGIT, TINY = 100.0, 1e-100  # with these, nothing overflows in float64


def loss(
    outputs: Tensor,
    labels: Tensor,
    weights: Tensor,
    groups: Tensor,
    tasks: Sequence[TaskSpec],
    shift: float,
) -> Tensor:
    """Sums the loss over the rows and all tasks. `tasks` and `shift` are as `scores` takes them.

    The first three tensors are (B, T), and `groups` holds (B,) numbers below B. A row of weight 0
    takes no part.
    """
    # In float64, the order in which a GPU adds up a group does not show in the result.
    outputs, labels, weights = outputs.double(), labels.double(), weights.double()
    if any(task.given is not None for task in tasks):
        outputs = _with_fixed_levels(outputs, weights[:, 0].sign(), groups)
    predicted, total = scores(outputs, tasks, shift), outputs.new_zeros(())
    for at, task in enumerate([TaskSpec("main"), *tasks]):
        own, label, weight = predicted[:, at], labels[:, at], weights[:, at]
        if task.is_binary:
            losses = label * _softmax_loss(own, weight, weight * (1 - label), groups)
        else:
            errors = (own - label) / task.deviation
            summed, size = _group_sums(groups, weight * errors, weight)
            losses = 0.5 * (errors - summed / size.clamp(min=TINY)).square()
        total = total + task.weight * (weight * losses).sum()
    return total.float()


def _with_fixed_levels(outputs: Tensor, counted: Tensor, groups: Tensor) -> Tensor:
    """Returns the outputs, with no gradient through each group's mean.

    A conditional task's score is a product, so its differences depend on its factors' levels.
    """
    size, *sums = _group_sums(groups, counted, *(counted[:, None] * outputs).unbind(1))
    means = torch.stack(sums, 1) / size.clamp(min=1)[:, None]
    return outputs - (means - means.detach())


def _softmax_loss(logits: Tensor, weights: Tensor, negatives: Tensor, groups: Tensor) -> Tensor:
    """Returns -log softmax(logits) for each row among itself and its group's negative rows.

    That is the likelihood that this row is the positive one, given that just one of them is.
    `negatives` holds the weights of the negative rows, and 0 for the others.
    """
    odds, is_negative = logits.clamp(-MAX_LOGIT, MAX_LOGIT).exp(), negatives.sign()
    weighted, plain, weight, count = _group_sums(
        groups, negatives * odds, is_negative * odds, negatives, is_negative
    )
    mean_weight = ((weights + weight) / (1 + count)).clamp(min=TINY)
    against = weighted / (mean_weight * odds)
    # This factor is 1 if the weights are equal. It leaves the gradient a denominator that is the
    # same whichever row is positive, without which weighing the classes would move the optimum.
    factor = (1 + against) / (1 + plain / odds)
    return factor.detach() * against.log1p()


def _group_sums(groups: Tensor, *columns: Tensor) -> tuple[Tensor, ...]:
    """Returns, for each row, the sums of these columns over its group."""
    values = torch.stack(columns, 1)
    return torch.zeros_like(values).index_add(0, groups, values).index_select(0, groups).unbind(1)
