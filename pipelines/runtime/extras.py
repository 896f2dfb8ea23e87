"""Tells the user what to install when a package or driver is missing, or is the wrong build."""

import contextlib
import importlib
import logging
import re
import subprocess
from collections.abc import Iterable, Iterator
from importlib import metadata

from xdeepfm.configs.errors import JobError

log = logging.getLogger(__name__)
FBGEMM_GENERATIONS = (8, 9, 10)  # the major compute capabilities that its wheel supports
LEAST_DRIVER = 580  # the oldest NVIDIA driver for CUDA 13, which torch's wheel bundles
_EXTRAS = {"pyspark": "spark", "deltalake": "delta", "torch": "score, cpu or cuda"}
_EXTRAS |= dict.fromkeys(["pandas", "distutils"], "spark or cluster")
_EXTRAS |= dict.fromkeys(["onnx", "onnxruntime", "onnxscript"], "onnx")
_EXTRAS |= dict.fromkeys(["httptools", "prometheus_client", "starlette", "uvicorn"], "serve")
_EXTRAS["mlflow"] = "mlflow"
_WITHOUT_GPUS = "To train on CPUs, install xdeepfm's cpu extra in a new environment."


@contextlib.contextmanager
def naming_missing_extras() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        fix = f"Install xdeepfm's {_EXTRAS.get(str(error.name), 'cpu or cuda')} extra."
        if error.name == "torchrec":
            fix = "Run `pip install --no-deps torchrec==1.8.0`."
        raise JobError(f"This needs {error.name}, which is missing. {fix}") from None


def require(extra: str, purpose: str, modules: Iterable[str]) -> None:
    """Raises one error for all missing modules. A library's own check may name one, or exit."""
    missing = []
    for module in modules:
        try:
            importlib.import_module(module)
        except ModuleNotFoundError:
            missing.append(module)
    if missing:
        raise JobError(
            f"{purpose} needs {', '.join(missing)}, which this Python lacks. "
            f"Install xdeepfm's {extra} extra."
        )


def _fbgemm_builds() -> dict[str, str]:
    """Returns the version of each installed FBGEMM distribution, by name."""
    return {
        str(found.metadata["Name"]).replace("_", "-"): found.version
        for name in ("fbgemm-gpu", "fbgemm-gpu-cpu")
        for found in metadata.distributions(name=name)
    }


def driver_fault() -> str | None:
    """Explains why torch finds no GPU. Returns None if the machine has no NVIDIA driver."""
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(query, capture_output=True, text=True, timeout=60, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return None
    answer = (done.stdout + done.stderr).strip().partition("\n")[0]
    version = re.fullmatch(r"(\d+)[.\d]*", answer)
    if version is None:
        return (
            f'The NVIDIA driver does not work: nvidia-smi says "{answer}". Install version '
            f"{LEAST_DRIVER} or later, and restart the machine. {_WITHOUT_GPUS}"
        )
    if int(version[1]) < LEAST_DRIVER:
        return (
            f"This machine's NVIDIA driver is version {answer}, and torch's CUDA 13 needs "
            f"{LEAST_DRIVER} or later. Upgrade the driver."
        )
    return (
        f"torch finds no GPU, although the NVIDIA driver {answer} does. Check "
        f"CUDA_VISIBLE_DEVICES, and that torch is its CUDA build. {_WITHOUT_GPUS}"
    )


def check_fbgemm(has_gpu: bool, wanted_device: str = "auto") -> None:
    """Refuses the wrong FBGEMM build, which would fail with pages about missing CUDA libraries."""
    builds, uses_gpu = _fbgemm_builds(), has_gpu and wanted_device != "cpu"
    is_for_cpus = "fbgemm-gpu" not in builds or builds["fbgemm-gpu"].endswith("+cpu")
    lacks_gpu = not (is_for_cpus or has_gpu or wanted_device == "cpu")
    if lacks_gpu and (fault := driver_fault()):
        raise JobError(fault)
    if len(builds) != 1 or (uses_gpu if is_for_cpus else not has_gpu):
        device, build = ("cuda", "fbgemm-gpu") if has_gpu else ("cpu", "fbgemm-gpu-cpu")
        otherwise = " Or else set train.device=cpu." if len(builds) == 1 and uses_gpu else ""
        raise JobError(
            f"This machine needs {build} alone, and has "
            f"{' and '.join(sorted(builds)) or 'no FBGEMM'}. Run `make -B install "
            f"DEVICE={device}`, or install xdeepfm's {device} extra in a new environment."
            + otherwise
        )


def check_gpu(name: str, capability: tuple[int, int]) -> None:
    """Warns of a GPU that FBGEMM's wheel lacks kernels for. A build from source may have them."""
    if capability[0] not in FBGEMM_GENERATIONS:
        log.warning(
            f"The {name} is sm_{capability[0]}{capability[1]}, and FBGEMM's wheel has kernels for "
            "sm_80, sm_90 and sm_100 only. Unless you built it for this GPU, training will fail."
        )
