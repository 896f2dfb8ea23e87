import copy
import dataclasses
import random

import pytest
import torch

from xdeepfm.configs.schema import Dnn
from xdeepfm.model import CIN
from xdeepfm.model.cin import compiled, folded, rectified, tuning
from xdeepfm.model.cin.kernels import TORCH, TRACEABLE
from xdeepfm.model.layers import sparse
from xdeepfm.model.layers.frozen_mlp import FrozenMLP
from xdeepfm.model.layers.mlp import MLP
from xdeepfm.model.native import build


@pytest.fixture
def compiler(monkeypatch):
    def use(words):
        monkeypatch.setenv("CC", words)
        build.library.cache_clear()

    yield use
    build.library.cache_clear()


def outcome(form, cin, x):
    value = form(x)
    return [value, *torch.autograd.grad(value.square().sum(), [x, *cin.parameters()])]


def assert_near_definition(cin, x, order=None, tolerance=2e-5):
    exact = copy.deepcopy(cin).double()
    expected = outcome(exact.definition, exact, x.detach().double().requires_grad_())
    for a, b in zip(outcome(lambda x: cin(x, order), cin, x), expected, strict=True):
        assert (a - b).norm() <= tolerance * b.norm()


def check_random_shapes(kernels, seeds):
    for seed in seeds:
        draw = random.Random(seed)
        torch.manual_seed(seed)
        sizes = [2 * draw.randint(1, 20) for _ in range(seed % 5 + 1)]
        activation = draw.choice(["identity", "identity", "tanh"])
        options = {name: draw.random() < 0.5 for name in ("bias", "split_half")}
        cin = CIN(draw.randint(1, 14), sizes, activation=activation, **options)
        cin.kernels = kernels
        x = torch.randn(draw.randint(2, 300), cin.num_fields, draw.randint(1, 5)) * 0.7
        for order in folded.multiply_adds([cin.num_fields + 1, *sizes[:-1]], 1):
            assert_near_definition(cin, x.requires_grad_(), order)


def check_skipping_zeros(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    maps, inputs, m, n = (draw.randint(1, most) for most in (70, 9, 50, 900))
    given = [
        torch.randn(size, requires_grad=True) for size in ((maps, inputs, m), (inputs, n), (m, n))
    ]
    weight, z, x = given
    a, grad = (z + draw.choice([-9, -1, 0, 1, 9])).relu(), torch.randn(maps, n)
    values = (
        rectified.Layer.apply(build.library("rectified"), weight, a, x),
        torch.einsum("hij,in,jn->hn", weight.double(), a.double(), x.double()).float(),
    )
    found, expected = ([y, *torch.autograd.grad(y, given, grad, retain_graph=True)] for y in values)
    for ours, exact in zip(found, expected, strict=True):
        assert (ours - exact).norm() <= 1e-5 * exact.norm()


@pytest.mark.parametrize("words", ["cc", "cc -U__AVX512F__ -U__AVX__", "cc -D__AVX512F__"])
def test_the_c_kernels_equal_the_definition_at_each_vector_width(compiler, words):
    compiler(words)
    assert compiled.kernels()
    check_random_shapes(compiled.kernels(), range(25))
    for seed in range(25):
        check_skipping_zeros(seed)
    cin, mlp = CIN(5, [16, 16]), MLP(185, Dnn(layers=[170, 33])).eval().requires_grad_(False)
    x = torch.randn(150, 5, 37)
    x[:, 0] = x[0, 0]
    cin.freeze()
    with torch.inference_mode():
        for tower, given, expected in (
            (cin, x, cin.definition(x)),
            (FrozenMLP.of(mlp), x.flatten(1), mlp(x.flatten(1)).logit()),
        ):
            found = tower.in_context([True, False, False, False, False], 37)(given)
            found = found if tower is cin else found.logit()
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)


def test_the_traceable_kernels_equal_the_definition():
    check_random_shapes(TRACEABLE, range(10))


def test_threads_share_the_columns_and_repeat_bit_for_bit(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    cin, x = CIN(9, [30, 30, 5]), torch.randn(333, 9, 7, requires_grad=True)
    for order in ("quartic", "top"):
        assert_near_definition(cin, x, order)
    torch.testing.assert_close(outcome(cin, cin, x), outcome(cin, cin, x), rtol=0, atol=0)
    for seed in range(5):
        check_skipping_zeros(seed)


def test_a_wide_relu_cin_equals_the_definition():
    torch.manual_seed(0)
    cin = CIN(7, [10, 100, 60], activation="relu", bias=True, split_half=True)
    assert_near_definition(cin, torch.randn(11, 7, 3, requires_grad=True))


@pytest.mark.parametrize("words", ["no-such-compiler", "false"])
def test_there_is_a_plain_path_without_a_compiler(compiler, words):
    compiler(words)
    cin = CIN(5, [4, 3])
    assert tuning.proven_kernels(cin, 8, 2) is TORCH
    assert_near_definition(cin, torch.randn(7, 5, 2, requires_grad=True))


def test_a_kernel_must_be_right_and_faster(monkeypatch, caplog):
    cin, right = CIN(5, [4, 3], activation="tanh"), compiled.kernels()
    wrong = dataclasses.replace(right, bilinear=lambda *given: 1.05 * right.bilinear(*given))
    for kernels, seconds, expected in ((right, 1, right), (right, 3, TORCH), (wrong, 1, TORCH)):
        monkeypatch.setattr(tuning, "fused_kernels", lambda _, k=kernels: k)
        monkeypatch.setattr(tuning, "_seconds", lambda _, k, x, s=seconds: 2 if k is TORCH else s)
        assert tuning.proven_kernels(cin, 100, 2) is expected
    assert caplog.text.count("differ from PyTorch's") == 1
    assert cin.kernels is None and all(p.grad is None for p in cin.parameters())


@pytest.mark.parametrize("activation", ["identity", "tanh"])
def test_bfloat16_is_close(activation):
    torch.manual_seed(0)
    cin, x = CIN(8, [20, 20, 6], activation=activation), torch.randn(50, 8, 4, requires_grad=True)
    expected = outcome(cin, cin, x)
    for a, b in zip(
        outcome(torch.autocast("cpu", torch.bfloat16)(cin), cin, x), expected, strict=True
    ):
        assert a.dtype == torch.float32 and 0 < (a - b).norm() < 0.05 * b.norm()


def test_a_build_is_kept_and_then_needs_no_compiler(compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compiler("cc")
    assert build.library("rows") and len(list(tmp_path.glob("xdeepfm/*"))) == 1
    compiler("cc")
    monkeypatch.setenv("PATH", "")
    assert build.library("rows") and not build.library("gather")


def test_a_cache_that_cannot_be_written_is_no_obstacle(compiler, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    compiler("cc")
    assert build.library("rows")


@pytest.mark.parametrize("words", ["cc", "cc -U__AVX512F__ -U__AVX__", "cc -D__AVX512F__"])
def test_skipping_zeros_gives_the_whole_product(compiler, words, monkeypatch):
    compiler(words)
    for seed in range(30):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        rows, inner, columns = (draw.randint(1, most) for most in (700, 200, 200))
        a = torch.randn(rows, inner) * (torch.rand(rows, inner) < draw.choice([0, 0.1, 0.5, 1]))
        b, bias = torch.randn(inner, columns), draw.choice([None, torch.randn(columns)])
        a, b = (
            draw.choice([x, x.T.contiguous().T, x.repeat(1, 2)[:, : x.shape[1]]]) for x in (a, b)
        )
        found = sparse.product(a, b, bias, densest=1)
        expected = a.double() @ b.double() + (0 if bias is None else bias)
        torch.testing.assert_close(found, expected.float(), rtol=1e-4, atol=1e-4)
        with monkeypatch.context() as patch:
            patch.setattr(torch, "get_num_threads", lambda: 3)
            assert sparse.product(a, b, bias, densest=1).equal(found)
    assert sparse.product(torch.ones(3, 3), torch.ones(3, 3), None, densest=0.9) is None
    assert sparse.product(torch.tensor([[torch.nan]]), torch.ones(1, 1), None, 1).isnan().all()


def test_a_gpus_pytorch_form_equals_the_definition(monkeypatch):
    monkeypatch.setattr("xdeepfm.model.devices.is_cpu", lambda tensor: False)
    check_random_shapes(TORCH, range(10))
