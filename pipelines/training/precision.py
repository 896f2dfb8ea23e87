"""Chooses the precision in which the towers train, and the kernels that the CIN runs on."""

import contextlib
import logging
from collections.abc import Iterator

import torch

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Train
from xdeepfm.model.cin.kernels import TORCH
from xdeepfm.model.cin.module import CIN
from xdeepfm.model.cin.tuning import proven_kernels
from xdeepfm.model.network import Network
from xdeepfm.pipelines.training.distributed.ranks import Ranks

log = logging.getLogger(__name__)
TIMED_ROWS = 4096  # at most


def has_bfloat16(device: torch.device) -> bool:
    """Says whether the hardware computes in bfloat16, and does not merely emulate it."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    found = torch.cpu.get_capabilities()
    return any(found.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def choose_precision(wanted: str, ranks: Ranks) -> str:
    if wanted == "tf32" and ranks.device.type != "cuda":
        raise UserError("train.precision=tf32 needs GPUs. On CPUs use float32, bfloat16 or auto.")
    if wanted in ("float32", "tf32"):
        return wanted
    native = all(ranks.gather(has_bfloat16(ranks.device)))
    if wanted == "bfloat16" and not native:
        log.warning("This hardware emulates bfloat16, so train.precision=float32 would be faster.")
    return "bfloat16" if native or wanted == "bfloat16" else "float32"


@contextlib.contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    """Sets TF32, which is global. Unlike autocast, it must cover the backward pass too."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def choose_kernels(
    network: Network, train: Train, precision: str, ranks: Ranks, earlier: bool | None
) -> bool:
    """Sets the CIN's kernels, the same on all ranks, and returns whether they are fused.

    A resumed run keeps its earlier choice. Compiled C always wins in float32, and is not timed, so
    that such runs repeat bit for bit.
    """
    cin = next((module for module in network.modules() if isinstance(module, CIN)), None)
    if cin is None:
        return False
    kernels = TORCH
    if train.fused_cin and earlier is not False:
        timed = earlier is None and (ranks.device.type != "cpu" or precision != "float32")
        rows = min(TIMED_ROWS, -(-train.batch_size // ranks.size))
        autocast = torch.autocast(ranks.device.type, torch.bfloat16, precision == "bfloat16")
        with matmul_precision(precision), autocast:
            kernels = proven_kernels(cin, rows, network.dim, timed)
    fused = all(ranks.gather(kernels is not TORCH))
    if earlier and not fused and train.fused_cin:
        log.warning("The CIN's fused kernels cannot be used here, so rounding will differ.")
    cin.kernels = kernels if fused else TORCH
    return fused
