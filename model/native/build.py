"""Builds this folder's C files for the processor at hand, and calls them on tensors."""

import contextlib
import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

log = logging.getLogger(__name__)
ROWS = 6  # as in tile.h
_FLAGS = ["-O2", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp"]
_FLAGS += ["-shared", "-fPIC"]
_NO_BYTES = ctypes.c_char * 0
_BUILDING = threading.Lock()  # so that threads do not all run the compiler


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "xdeepfm")


def _after_fork() -> None:
    global _BUILDING
    _BUILDING = threading.Lock()  # the thread that held it is not in the child


os.register_at_fork(after_in_child=_after_fork)


@functools.cache
def library(name: str) -> ctypes.CDLL | None:
    """Builds and loads a library, or returns None if it cannot be built. Builds are cached."""
    with _BUILDING:
        return _load_or_build(name)


def _load_or_build(name: str) -> ctypes.CDLL | None:
    source = Path(__file__).with_name(f"{name}.c")
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS]
    kept = cache_folder() / f"{name}-{_fingerprint(source, command)}.so"
    with contextlib.suppress(OSError):
        return ctypes.CDLL(str(kept))
    try:
        kept.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(dir=kept.parent)
    except OSError:  # as in a container whose home cannot be written
        folder = tempfile.TemporaryDirectory(prefix="xdeepfm-kernel-")
    with folder:
        built = Path(folder.name, kept.name)
        try:
            subprocess.run([*command, source, "-o", built, "-lm"], check=True, capture_output=True)
            loaded = ctypes.CDLL(str(built))
        except (OSError, subprocess.CalledProcessError) as error:
            log.debug("%s could not be built: %s", source.name, getattr(error, "stderr", error))
            return None
        with contextlib.suppress(OSError):
            built.replace(kept)
    return loaded


def _fingerprint(source: Path, command: list[str]) -> str:
    """Names a build by its source and processor, since machines may share a home folder."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    texts = source.read_text(), source.with_name("tile.h").read_text()
    described = repr([texts, command, platform.machine(), features])
    return hashlib.sha256(described.encode()).hexdigest()[:16]


def holding_gil(name: str, function: str, *arguments: Any) -> Callable[..., int] | None:
    """Returns a library's function for calls too short to be worth waiting for the GIL after."""
    built = library(name)
    return None if built is None else _bound(built, function, arguments)


@functools.cache
def _bound(built: ctypes.CDLL, function: str, arguments: tuple[Any, ...]) -> Callable[..., int]:
    return ctypes.PYFUNCTYPE(ctypes.c_int, *arguments)((function, built))


def address(array: np.ndarray) -> int:
    """Returns where a contiguous, writable array starts, sooner than `ndarray.ctypes` does."""
    return ctypes.addressof(_NO_BYTES.from_buffer(array))  # type: ignore[arg-type]


def threads(columns: int) -> int:
    return max(1, min(torch.get_num_threads(), columns // 256))


def needs_plain_operators(tensors: Iterable[Tensor]) -> bool:
    """Says whether tracing or `torch.func` is active, which a kernel in C cannot serve."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    return any(
        not torch._C._has_storage(tensor)  # it is a wrapper, of `vmap` or `grad`
        or forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in tensors
    )


def call(
    function: Callable[[object], int], job: ctypes.Structure, tensors: dict[str, Tensor]
) -> None:
    """Calls a kernel, with the job's fields pointing at the tensors. Outputs must be contiguous."""
    held = {name: tensor.contiguous() for name, tensor in tensors.items()}
    for name, tensor in held.items():
        assert tensor.is_cpu and (tensor.dtype == torch.float32 or not tensor.is_floating_point())
        setattr(job, name, tensor.data_ptr())
    check(function(ctypes.byref(job)))


def check(status: int) -> None:
    if status:
        raise MemoryError("A kernel ran out of memory.")
