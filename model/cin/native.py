"""Builds this folder's C files for the processor at hand, and calls them on tensors."""

import ctypes
import functools
import logging
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

log = logging.getLogger(__name__)
ROWS = 6  # as in tile.h
_FLAGS = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]


@functools.cache
def library(name: str) -> ctypes.CDLL | None:
    """Building takes about a second, and a stored build might be another processor's."""
    with tempfile.TemporaryDirectory(prefix="xdeepfm-kernel-") as folder:
        source, target = str(Path(__file__).with_name(f"{name}.c")), f"{folder}/{name}.so"
        command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, source, "-o", target]
        try:
            subprocess.run(command, check=True, capture_output=True)
            return ctypes.CDLL(target)
        except (OSError, subprocess.CalledProcessError) as error:
            log.debug("The CIN's kernel could not be built: %s", getattr(error, "stderr", error))
            return None


def threads(columns: int) -> int:
    return max(1, min(torch.get_num_threads(), columns // 256))


def call(
    function: Callable[[object], int], job: ctypes.Structure, tensors: dict[str, Tensor]
) -> None:
    """Points the job's fields at the tensors. Those written to must be contiguous."""
    held = {name: tensor.contiguous() for name, tensor in tensors.items()}
    for name, tensor in held.items():
        assert tensor.is_cpu and tensor.dtype == torch.float32
        setattr(job, name, tensor.data_ptr())
    if function(ctypes.byref(job)):
        raise MemoryError("The CIN's kernel ran out of memory.")
