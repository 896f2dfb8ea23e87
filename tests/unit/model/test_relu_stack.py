"""The fused ReLU layers, against the same modules called one after another."""

import copy

import pytest
import torch
from torch import nn

from xdeepfm.configs.schema import Dnn
from xdeepfm.model.layers import gemm, mlp


def tower(dropout=0.0, **options):
    torch.manual_seed(0)
    layers = mlp.Layers(70, Dnn(layers=[131, 64, 5], dropout=dropout, **options))
    for layer in layers.children():
        if isinstance(layer, nn.Linear) and layer.bias is not None:
            nn.init.normal_(layer.bias, std=0.1)
    return layers, torch.randn(300, 70, requires_grad=True)


def is_fused(output):
    return "ReluStack" in type(output.grad_fn).__name__


@pytest.mark.parametrize("shifts", [(0, 0), (-1, 1), ("half", 0), ("half", "half"), (0, -99)])
@pytest.mark.parametrize("densest", [0, 0.4, 1])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_values_and_two_derivatives_are_torchs(dropout, densest, shifts, monkeypatch):
    """The biases' shifts make either factor the sparser, and silence half of the units or all."""
    monkeypatch.setattr(gemm, "DENSEST", densest)
    layers, x = tower(dropout)
    for layer, shift in zip((layers[0], layers[4]), shifts, strict=True):
        if shift == "half":
            layer.bias.data[::2] = -99
        else:
            layer.bias.data += shift
    results = []
    for form, dtype in ((mlp.Layers, torch.float32), (nn.Sequential, torch.float64)):
        own = copy.deepcopy(layers).to(dtype)
        torch.manual_seed(1)
        output, wrt = form.forward(own, x.to(dtype)), [x, *own.parameters()]
        assert is_fused(output) == (form is mlp.Layers)
        value = (output + 1).sin().sum()
        first = torch.autograd.grad(value, wrt, retain_graph=True)
        slopes = torch.autograd.grad(value, wrt, create_graph=True)
        second = torch.autograd.grad(sum(each.square().sum() for each in slopes), wrt)
        results.append([output, *first, *slopes, *second])
    for ours, right in zip(*results, strict=True):
        assert (ours - right).norm() <= 1e-5 * right.norm()


def test_evaluation_drops_nothing_and_a_nan_reaches_the_output():
    layers, x = tower(dropout=0.5)
    x = x.index_fill(0, torch.tensor([7]), torch.nan)
    found, expected = layers.eval()(x), nn.Sequential.forward(layers, x)
    assert is_fused(found) and found[7].isnan().all()
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_other_layers_are_called_one_by_one(monkeypatch):
    for options in ({"activation": "tanh"}, {"batch_norm": True}):
        layers, x = tower(**options)
        assert not is_fused(layers(x))
    (layers, x), seen = tower(), []
    with layers[2].register_forward_hook(lambda *_: seen.append(True)):
        assert not is_fused(layers(x)) and seen
    monkeypatch.setattr("xdeepfm.model.native.build.library", lambda name: None)
    assert not is_fused(layers(x))
