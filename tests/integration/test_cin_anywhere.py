"""The CIN inside a user's own module, under PyTorch's tracers and transforms."""

import copy

import onnxruntime
import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad

from xdeepfm.model import CIN
from xdeepfm.model.cin.kernels import TORCH

OPTIONS = [
    {},
    {"activation": "relu", "bias": True, "split_half": True},
    {"rank": 2, "pool_input": True},
]


class Own(nn.Module):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.mix, self.cin = nn.Linear(4, 4), CIN(5, [6, 4, 3], **options)

    def forward(self, x):
        return self.cin(self.mix(x))

    def defined(self, x):
        return self.cin.definition(self.mix(x))


@pytest.fixture(params=OPTIONS, ids=str)
def own(request):
    return Own(**request.param)


@pytest.fixture
def x():
    return torch.randn(7, 5, 4, generator=torch.Generator().manual_seed(1))


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kernels", [None, TORCH], ids=["compiled", "torch"])
def test_a_gradient_penalty_has_the_definitions_gradient(own, x, kernels):
    own.cin.kernels = kernels

    def penalised(function):
        given = x.clone().requires_grad_()
        twice = function(given * function(given).tanh()[:, None, None])
        (slope,) = torch.autograd.grad(twice.sum(), given, create_graph=True)
        return torch.autograd.grad(slope.square().sum() + twice.sum(), [given, *own.parameters()])

    close(penalised(own), penalised(own.defined))


@pytest.mark.parametrize("vectorize", [False, True])
def test_the_hessian_and_the_jacobian_are_the_definitions(own, x, vectorize):
    def both(function):
        return (
            torch.autograd.functional.hessian(
                lambda x: function(x).sum(), x[:1], vectorize=vectorize
            ),
            torch.autograd.functional.jacobian(function, x[:2], vectorize=vectorize),
        )

    close(both(own), both(own.defined))


def test_each_rows_gradient_by_vmap(own, x):
    def loss(parameters, row):
        return func.functional_call(own, parameters, row[None]).sum()

    found = func.vmap(func.grad(loss), (None, 0))(dict(own.named_parameters()), x)
    expected = torch.autograd.grad(own.defined(x[3:4]).sum(), list(own.parameters()))
    close([each[3] for each in found.values()], list(expected))


def test_forward_derivatives(own, x):
    _, expected = func.jvp(own.defined, (x,), (x,))
    close(func.jvp(own, (x,), (x,))[1], expected)
    with forward_ad.dual_level():
        close(forward_ad.unpack_dual(own(forward_ad.make_dual(x, x))).tangent, expected)


def test_traced_exported_and_compiled_graphs_take_other_batches(own, x):
    free = ({0: torch.export.Dim("rows")},)
    for graph in (
        torch.jit.trace(own, x[:3]),
        torch.export.export(own, (x[:3],), dynamic_shapes=free).module(),
        torch.compile(own, fullgraph=True, backend="aot_eager"),
        copy.deepcopy(own),
    ):
        close(graph(x), own.defined(x))


def test_onnx(x, tmp_path):
    own, path = Own().eval(), str(tmp_path / "own.onnx")
    torch.onnx.export(own, (x[:3],), path, dynamic_shapes=({0: "rows"},), verbose=False)
    (found,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    close(torch.from_numpy(found), own.defined(x))


@pytest.mark.parametrize("layers", [[4], [6, 4], [40, 40, 2]], ids=str)
@pytest.mark.parametrize("options", [*OPTIONS, {"bias": True, "split_half": True}], ids=str)
def test_several_heads_read_the_papers_pooled_maps(layers, options, x):
    torch.manual_seed(0)
    cin, x = CIN(5, layers, **options), x.requires_grad_()
    for bias in cin.biases:
        nn.init.normal_(bias)
    heads = torch.randn(3, len(cin.head), requires_grad=True)
    expected = torch.stack(
        [func.functional_call(_Defined(cin), {"cin.head": head}, x) for head in heads], 1
    )
    inputs = [x, heads, *(each for each in cin.parameters() if each is not cin.head)]
    wanted = torch.autograd.grad(expected.sin().sum(), inputs)
    for found in (cin.logits(x, heads), cin.pooled(x) @ heads.T):
        close(found, expected)
        for a, b in zip(torch.autograd.grad(found.sin().sum(), inputs), wanted, strict=True):
            assert (a - b).norm() < 1e-3 * b.norm()


class _Defined(nn.Module):
    def __init__(self, cin):
        super().__init__()
        self.cin = cin

    def forward(self, x):
        return self.cin.definition(x)
