import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from xdeepfm.model import listwise
from xdeepfm.model.tasks import TaskSpec

WATCH = TaskSpec("watch", is_binary=False, weight=0.5, mean=3, deviation=2)


def loss_and_gradient(scores, labels, weights, groups, tasks=(WATCH,)):
    scores = scores.clone().requires_grad_()
    loss = listwise.loss(scores, labels, weights, groups, tasks, shift=-1)
    return loss, torch.autograd.grad(loss, scores)[0]


def random_rows():
    draw = torch.Generator().manual_seed(0)
    groups = torch.randint(12, (60,), generator=draw)
    scores = torch.randn(60, 2, generator=draw)
    labels = torch.stack([torch.rand(60, generator=draw) < 0.3, torch.randn(60, generator=draw)], 1)
    return scores, labels, torch.rand(60, 2, generator=draw), groups


def test_the_loss_is_a_softmax_against_the_negatives_and_a_centred_squared_error():
    scores, labels, draws, groups = random_rows()
    weights = (groups[:, None] % 3 + 1.0) * (draws < 0.8)
    found = loss_and_gradient(scores, labels, weights, groups)

    expected, scores = 0, scores.requires_grad_()
    for row in range(60):
        mates = (groups == groups[row])[:, None] & (weights > 0)
        rivals = torch.cat([scores[row, :1], scores[mates[:, 0] & (labels[:, 0] == 0), 0]])
        expected -= weights[row, 0] * labels[row, 0] * rivals.log_softmax(0)[0]
        if weights[row, 1]:
            errors = (3 + 2 * scores[:, 1] - labels[:, 1]) / 2
            expected += 0.5 * weights[row, 1] * (errors[row] - errors[mates[:, 1]].mean()) ** 2 / 2
    torch.testing.assert_close(found, (expected, torch.autograd.grad(expected, scores)[0]))


@pytest.mark.parametrize("task", [WATCH, replace(WATCH, given=0), TaskSpec("like", given=0)])
def test_a_groups_level_is_left_to_the_pointwise_loss(task):
    rows = random_rows()
    rows[1][:, 1] = rows[1][:, 0] * (rows[1][:, 1] > 0)
    _, gradient = loss_and_gradient(*rows, [task])
    assert gradient.abs().max() > 0.1
    np.testing.assert_allclose(torch.zeros(12, 2).index_add(0, rows[3], gradient), 0, atol=1e-6)


@pytest.mark.parametrize(
    ("if_positive", "if_negative"),
    [([1.0] * 4, [1.0] * 4), ([1, 4, 0.5, 2], [1, 4, 0.5, 2]), ([5.0] * 4, [0.5] * 4)],
    ids=["no weights", "weights by row", "weights by class"],
)
def test_the_pointwise_optimum_has_no_expected_gradient(if_positive, if_negative):
    p, up, down = map(torch.tensor, ([0.05, 0.3, 0.6, 0.9], if_positive, if_negative))
    best, groups, expected = (p * up / (1 - p) / down).log(), torch.zeros(4, dtype=torch.long), 0
    for labels in map(torch.tensor, itertools.product([False, True], repeat=4)):
        columns = (each[:, None] for each in (best, labels, torch.where(labels, up, down)))
        _, gradient = loss_and_gradient(*columns, groups, tasks=())
        expected += gradient * torch.where(labels, p, 1 - p).prod()
    np.testing.assert_allclose(expected, 0, atol=1e-6)


@pytest.mark.parametrize("score", [-1e4, -99.0, -2.0, 99.0, 1e4])
def test_lone_rows_and_rows_with_no_weight_get_no_gradient(score):
    groups = torch.tensor([0, 1, 2, 2, 3, 3])
    weights = torch.tensor([3.0, 1, 0, 0, 0, 1e12])[:, None].expand(6, 2)
    labels = torch.tensor([[1.0, 5], [0, -1], [1, 2], [0, 0], [1, 4], [0, 0]])
    scores = score * torch.tensor([1, 1, 1, -1, 1, -1])[:, None].expand(6, 2)
    for found in loss_and_gradient(scores, labels, weights, groups):
        np.testing.assert_allclose(found.detach(), 0, atol=1e-6)
