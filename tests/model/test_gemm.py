import torch

from xdeepfm.model.layers import gemm


def test_the_fast_linear_layer_equals_torchs(monkeypatch):
    monkeypatch.setattr(gemm, "_ONEDNN", True)
    torch.manual_seed(0)
    layer, x = gemm.Linear(130, 90), torch.randn(300, 130, requires_grad=True)
    values = layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias)
    found, expected = (
        [y, *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])] for y in values
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
