"""Scores with a trained MLP. Its ReLU layers run in native/frozen.c, which skips their zeros."""

import copy
import ctypes
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils import fuse_linear_bn_weights

from xdeepfm.model.layers.hidden import Hidden
from xdeepfm.model.layers.mlp import MLP
from xdeepfm.model.native import build

VECTORS, DEPTH = 10, 64  # as in frozen.c


class _Layer(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_long) for name in ("inputs", "units")),
        *((name, ctypes.c_void_p) for name in ("weights", "bias")),
    )


class _Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_long) for name in ("depth", "widest", "units")),
        *((name, ctypes.c_void_p) for name in ("layers", "shared", "own", "head")),
    )


class FrozenMLP(nn.Module):
    """Stands for an MLP whose weights no longer change."""

    def __init__(self, mlp: MLP, library: ctypes.CDLL) -> None:
        super().__init__()
        self.mlp, self._run = mlp, library.run_mlp
        self._run.argtypes = *[ctypes.c_void_p] * 2, *[ctypes.c_long] * 3, ctypes.c_void_p
        *modules, last = mlp
        self.head, lanes = cast(nn.Linear, last).weight[0], library.panel_width() // 2
        self._held = [pad(self.head, (0, -len(self.head) % lanes))]  # what the job points to
        layers = []
        for linear, norm in zip(modules[::4], modules[1::4], strict=True):
            weight, bias = _with_batch_norm(cast(nn.Linear, linear), norm)
            extra = -len(bias) % lanes
            panels = pad(weight, (0, 0, 0, extra)).split(VECTORS * lanes)
            arrays = torch.cat([each.T.flatten() for each in panels]), pad(bias, (0, extra))
            layers.append(_Layer(weight.shape[1], len(arrays[1]), *map(Tensor.data_ptr, arrays)))
            self._held += arrays
        self._layers = (_Layer * len(layers))(*layers)
        self._share(np.zeros(layers[0].inputs, bool))

    @classmethod
    def of(cls, mlp: MLP) -> nn.Module:
        """Returns the MLP itself, unless it has only ReLU layers and the kernel can be built."""
        kinds = [type(module) for module in mlp]
        is_rectified = len(kinds) % 4 == 1 and set(kinds[2::4]) == {nn.ReLU}
        is_rectified &= set(kinds[1::4]) <= {nn.Identity, nn.BatchNorm1d}
        library = build.library("frozen") if is_rectified else None
        return mlp if library is None else cls(mlp, library)

    def in_context(self, is_shared: Sequence[bool], dim: int) -> "FrozenMLP":
        """Returns a copy for rows in which the shared fields are all equal."""
        twin = copy.copy(self)
        twin._share(np.repeat(is_shared, dim))
        return twin

    def forward(self, input: Tensor) -> Hidden:
        suits_kernel = input.dtype == torch.float32 and input.shape[1:] == (self._layers[0].inputs,)
        if not (suits_kernel and len(input) and torch.is_inference_mode_enabled()):
            return self.mlp.forward(input)
        return _LazyHidden(self, input.contiguous())

    def evaluate(self, x: Tensor, gives_logits: bool) -> Tensor:
        rows = x.shape[0]
        out = x.new_empty(rows) if gives_logits else x.new_empty(rows, self._job.units)
        sizes = rows, build.threads(rows), gives_logits
        build.check(self._run(ctypes.byref(self._job), x.data_ptr(), *sizes, out.data_ptr()))
        return out

    def _share(self, is_shared: np.ndarray) -> None:
        marks = np.pad([is_shared, ~is_shared], ((0, 0), (0, -len(is_shared) % DEPTH)))
        self._masks = np.packbits(marks, 1, bitorder="little")
        self._job = _Job(
            len(self._layers),
            max(layer.units for layer in self._layers),
            len(self.head),
            ctypes.addressof(self._layers),
            *map(build.address, self._masks),
            self._held[0].data_ptr(),
        )


class _LazyHidden(Hidden):
    def __init__(self, mlp: FrozenMLP, x: Tensor) -> None:
        self.mlp, self.x, self.head = mlp, x, mlp.head

    def vector(self) -> Tensor:
        return self.mlp.evaluate(self.x, gives_logits=False)

    def logit(self) -> Tensor:
        return self.mlp.evaluate(self.x, gives_logits=True)


def _with_batch_norm(linear: nn.Linear, norm: nn.Module) -> tuple[Tensor, Tensor]:
    """Returns the weight and the bias of a layer, with any batch norm folded into them."""
    if isinstance(norm, nn.Identity):
        return linear.weight, linear.bias
    assert isinstance(norm, nn.BatchNorm1d)
    assert norm.running_mean is not None and norm.running_var is not None
    statistics = norm.running_mean, norm.running_var, norm.eps
    weight, bias = fuse_linear_bn_weights(linear.weight, None, *statistics, norm.weight, norm.bias)
    return weight.detach(), bias.detach()
