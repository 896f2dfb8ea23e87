import itertools

import numpy as np
import pytest
import torch

from xdeepfm.model import listwise
from xdeepfm.model.tasks import TaskSpec

TASKS = [TaskSpec("click"), TaskSpec("watch", is_binary=False, weight=0.5, mean=3, deviation=2)]


def gradient(scores, labels, weights, groups, tasks=TASKS):
    scores = scores.clone().requires_grad_()
    together = (groups[:, None] == groups).double()
    loss = listwise.loss(
        scores, labels, weights, tasks, lambda values: torch.tensordot(together, values, 1)
    )
    assert loss.isfinite()
    return torch.autograd.grad(loss, scores)[0]


def test_the_gradient_is_that_of_listce_and_of_the_centred_squared_error():
    draw = torch.Generator().manual_seed(0)
    groups = torch.randint(12, (60,), generator=draw)
    scores = torch.randn(60, 2, generator=draw, requires_grad=True)
    labels = torch.stack([torch.rand(60, generator=draw) < 0.3, torch.randn(60, generator=draw)], 1)
    weights = (groups[:, None] % 3 + 1.0) * (torch.rand(60, 2, generator=draw) < 0.8)

    expected = 0
    for group in range(12):
        own = (groups == group) & (weights[:, 0] > 0)
        p = scores[own, 0].sigmoid()
        expected -= (weights[own, 0] * labels[own, 0] * (p / p.sum()).log()).sum()
        own = (groups == group) & (weights[:, 1] > 0)
        errors = (scores[own, 1] - labels[own, 1]) / 2
        expected += 0.5 * (weights[own, 1] * (errors - errors.mean()).square() / 2).sum()
    found = gradient(scores.detach(), labels, weights, groups)
    torch.testing.assert_close(found, torch.autograd.grad(expected, scores)[0])


def test_the_true_probabilities_have_no_expected_gradient():
    p, weights = torch.tensor([0.05, 0.3, 0.6, 0.9]), torch.tensor([[1.0], [4.0], [0.5], [2.0]])
    expected = 0
    for outcome in itertools.product([0.0, 1.0], repeat=4):
        labels = torch.tensor(outcome)
        found = gradient(p.logit()[:, None], labels[:, None], weights, torch.zeros(4), TASKS[:1])
        expected += found * torch.where(labels == 1, p, 1 - p).prod()
    np.testing.assert_allclose(expected, 0, atol=1e-6)


@pytest.mark.parametrize("score", [-300.0, -2.0, 300.0])
def test_lone_rows_and_groups_with_no_weight_get_no_gradient(score):
    groups, weights = torch.tensor([0, 1, 2, 2]), torch.tensor([[3.0, 3], [1, 1], [0, 0], [0, 0]])
    labels = torch.tensor([[1.0, 5], [0, -1], [1, 2], [0, 0]])
    found = gradient(torch.full((4, 2), score), labels, weights, groups)
    np.testing.assert_allclose(found, 0, atol=1e-6)
