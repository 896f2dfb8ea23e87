import pytest
import torch
from torch.nn.functional import linear

from xdeepfm.model.layers import gemm


@pytest.fixture(autouse=True)
def unprobed(monkeypatch):
    """As in a new process on a processor with AVX-512."""
    monkeypatch.setattr(gemm, "_ONEDNN", True)
    gemm._onednn_works.cache_clear()
    yield
    gemm._onednn_works.cache_clear()


def assert_products_equal_torchs():
    torch.manual_seed(0)
    layer, x = gemm.Linear(130, 90), torch.randn(300, 130, requires_grad=True)
    values = layer(x), linear(x, layer.weight, layer.bias)
    found, expected = (
        [y, *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])] for y in values
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    a, b = torch.randn(300, 130), torch.randn(130, 90)
    torch.testing.assert_close(gemm.matmul(a, b), a @ b, rtol=1e-4, atol=1e-4)


def test_the_fast_products_equal_torchs():
    assert_products_equal_torchs()
    assert gemm._onednn_works(), "this torch has lost the operator, and products will be slower"


def dropped(*arguments):
    raise AttributeError("'_OpNamespace' 'mkldnn' object has no attribute '_linear_pointwise'")


CHANGES = {
    "dropped": dropped,
    "takes other arguments": lambda x, weight: linear(x, weight),
    "wants the weight transposed": lambda x, weight, *_: x @ weight,
    "ignores the bias": lambda x, weight, *_: linear(x, weight),
    "ignores strides": lambda x, weight, bias, *_: linear(
        x, weight.as_strided(weight.shape, (weight.shape[1], 1)), bias
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_operator_is_probed_once_and_not_used(change, monkeypatch):
    calls = []

    def operator(*arguments):
        calls.append(arguments)
        return CHANGES[change](*arguments)

    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", operator)
    assert_products_equal_torchs()
    probes = len(calls)
    assert_products_equal_torchs()
    assert 0 < probes == len(calls)


def test_the_probe_passes_under_autocast_and_draws_no_random_numbers():
    state = torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16):
        assert gemm._onednn_works()
    assert torch.equal(torch.get_rng_state(), state)


def test_layers_after_a_relu_skip_zeros_and_keep_every_derivative(monkeypatch):
    torch.manual_seed(0)
    skipped, product = [], gemm.sparse.product
    monkeypatch.setattr(
        gemm.sparse, "product", lambda *a: skipped.append(product(*a)) or skipped[-1]
    )
    layer, x = gemm.Linear(130, 90), torch.randn(300, 130, requires_grad=True)
    results = []
    for form in (layer, lambda x: linear(x, layer.weight, layer.bias)):
        value = (form((x - 1).relu()) - 0.3).relu().square().sum()
        first = torch.autograd.grad(value, [x, *layer.parameters()], retain_graph=True)
        (slope,) = torch.autograd.grad(value, x, create_graph=True)
        by_func = torch.func.vmap(form)(x.view(1, 300, 130))
        results.append([value, *first, *torch.autograd.grad(slope.square().sum(), x), by_func])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    # The forward product, and the two of the first backward pass.
    assert [each is not None for each in skipped[:3]] == [True] * 3
