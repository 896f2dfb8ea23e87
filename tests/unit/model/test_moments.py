"""The logits of a two-layer CIN's own kernels, against the paper's outer products in float64."""

import copy

import pytest
import torch

from xdeepfm.model import CIN
from xdeepfm.model.cin import folded, moments
from xdeepfm.model.cin.definition import outer_product_form


def _defined(cin, x, heads):
    logits = [outer_product_form(x, cin.layers(head), cin.activation) for head in heads]
    return torch.stack(logits, 1)


@pytest.mark.parametrize(
    ("fields", "dim", "rows", "tasks"),
    [(1, 1, 1, 2), (2, 3, 9, 3), (7, 10, 131, 4), (12, 5, 600, 3), (13, 8, 17, 7)],
)
def test_values_and_gradients_are_the_papers(fields, dim, rows, tasks):
    torch.manual_seed(0)
    cin = CIN(fields, [6, 5], bias=True)
    for bias in cin.biases:
        torch.nn.init.normal_(bias)
    x, heads = torch.randn(rows, fields, dim), torch.randn(tasks, len(cin.head))

    def step(evaluate, cin, dtype):
        inputs = [each.to(dtype).requires_grad_() for each in (x.clone(), heads.clone())]
        logits = evaluate(cin, *inputs)
        wrt = [*inputs, *cin.weights, *cin.biases]
        return logits, *torch.autograd.grad(logits.tanh().sum(), wrt)

    found = step(CIN._logits_by_moments, cin, torch.float32)
    expected = step(_defined, copy.deepcopy(cin).double(), torch.float64)
    for ours, right in zip(found, expected, strict=True):
        assert (ours - right).norm() < 1e-4 * right.norm()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("fields", "dim", "rows"), [(1, 1, 1), (2, 3, 9), (7, 10, 131), (14, 5, 300), (21, 70, 9)]
)
def test_one_tasks_values_and_gradients_are_the_papers(fields, dim, rows, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    torch.manual_seed(0)
    cin = CIN(fields, [6, 5], bias=True)
    for bias in cin.biases:
        torch.nn.init.normal_(bias)
    exact = copy.deepcopy(cin).double()
    padded = torch.randn(rows, fields, dim + 2, requires_grad=True)
    x = padded[:, :, :dim]  # as the tables give it

    def step(logits, cin):
        return logits, *torch.autograd.grad(logits.sin().sum(), [padded, *cin.parameters()])

    expected = step(exact.definition(x.double() / 2), exact)
    for layout in ((padded / 2)[:, :, :dim], (x / 2).mT.contiguous().mT):
        found = step(moments.cubic(folded.polynomial(cin.layers()), layout), cin)
        for ours, right in zip(found, expected, strict=True):
            assert (ours - right).norm() < 1e-4 * right.norm()


def test_training_takes_this_way_and_has_second_derivatives(monkeypatch):
    torch.manual_seed(0)
    cin, x = CIN(9, [32, 32]), torch.randn(5, 9, 10, requires_grad=True)
    heads = torch.randn(3, len(cin.head))
    for other_way in ("pooled", "_logit"):
        monkeypatch.delattr(CIN, other_way)

    def curvature(logits):
        (slope,) = torch.autograd.grad(logits.sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    found, expected = curvature(cin.logits(x, heads)), curvature(_defined(cin, x, heads))
    assert (found - expected).norm() < 1e-4 * expected.norm()
