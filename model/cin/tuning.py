"""Decides whether a CIN uses the fused kernels of its device: C on a CPU, Triton on a GPU."""

import logging
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from xdeepfm.model import devices
from xdeepfm.model.cin import compiled
from xdeepfm.model.cin.kernels import TORCH, Kernels
from xdeepfm.model.cin.module import CIN

log = logging.getLogger(__name__)
CHECKED_ROWS = 67


def fused_kernels(cin: CIN) -> Kernels | None:
    if devices.is_cpu(cin.head):
        return compiled.kernels()
    try:
        from xdeepfm.model.cin import gpu
    except ImportError:
        return None
    widest = max([cin.num_fields, *cin.layer_sizes[:-1]]) + 2  # the fold's two more maps
    return gpu.KERNELS if widest <= gpu.MOST_INPUTS else None


def _step(cin: CIN, kernels: Kernels, x: Tensor) -> Sequence[Tensor]:
    cin.kernels = kernels
    logits = cin(x)
    return logits, *torch.autograd.grad(logits.square().sum(), [x, *cin.parameters()])


def _seconds(cin: CIN, kernels: Kernels, x: Tensor) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        _step(cin, kernels, x)[-1].sum().item()  # which waits for the device
        times.append(time.perf_counter() - start)
    return min(times)


def proven_kernels(cin: CIN, rows: int, dim: int, timed: bool = True) -> Kernels:
    """Returns the fused kernels if they match PyTorch's here and, if `timed`, are faster.

    Call this under the autocast that training will have.
    """
    fused, before, device = fused_kernels(cin), cin.kernels, cin.head.device
    if fused is None:
        return TORCH
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(rows if timed else CHECKED_ROWS, cin.num_fields, dim, generator=generator)
    x = x.to(device).requires_grad_()
    exact = torch.get_float32_matmul_precision() == "highest"
    exact &= not torch.is_autocast_enabled(device.type)
    # Rounding can take a unit across a ReLU's kink, so gradients agree less well than values.
    tolerance = 1e-2 if exact else 1e-1
    try:
        found, expected = (_step(cin, each, x[:CHECKED_ROWS]) for each in (fused, TORCH))
        pairs = zip(found, expected, strict=True)
        if not all((a - b).norm() <= tolerance * b.norm() for a, b in pairs):
            raise ArithmeticError("their results differ from PyTorch's")
        return TORCH if timed and _seconds(cin, TORCH, x) <= _seconds(cin, fused, x) else fused
    except Exception as error:  # Triton has errors of many kinds for a GPU that it does not suit
        log.warning("The CIN's fused kernels are not used on %s: %s", device, error)
        return TORCH
    finally:
        cin.kernels = before
