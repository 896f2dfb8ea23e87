"""Says what to install where a part of the stack is missing, or is the wrong build."""

import contextlib
import importlib
import logging
from collections.abc import Iterable, Iterator
from importlib import metadata

from xdeepfm.configs.errors import JobError

log = logging.getLogger(__name__)
FBGEMM_GENERATIONS = (8, 9, 10)  # of NVIDIA's compute capability
_EXTRAS = {"pyspark": "spark", "deltalake": "delta", "torch": "score, cpu or cuda"}
_EXTRAS |= dict.fromkeys(["pandas", "distutils"], "spark or cluster")
_EXTRAS |= dict.fromkeys(["onnx", "onnxruntime", "onnxscript"], "onnx")
_EXTRAS |= dict.fromkeys(["prometheus_client", "starlette", "uvicorn"], "serve")
_EXTRAS["mlflow"] = "mlflow"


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
    """Names all that is missing, for a library whose own check would name one module or exit."""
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
    """Each one's version."""
    return {
        str(found.metadata["Name"]).replace("_", "-"): found.version
        for name in ("fbgemm-gpu", "fbgemm-gpu-cpu")
        for found in metadata.distributions(name=name)
    }


def check_fbgemm(has_gpu: bool, wanted_device: str = "auto") -> None:
    """The wrong build fails with pages about missing CUDA libraries or operators."""
    builds, uses_gpu = _fbgemm_builds(), has_gpu and wanted_device != "cpu"
    is_for_cpus = "fbgemm-gpu" not in builds or builds["fbgemm-gpu"].endswith("+cpu")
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
    """Only a warning, since FBGEMM may have been built from its source."""
    if capability[0] not in FBGEMM_GENERATIONS:
        log.warning(
            f"The {name} is sm_{capability[0]}{capability[1]}, and FBGEMM's wheel has kernels for "
            "sm_80, sm_90 and sm_100 only. Unless you built it for this GPU, training will fail."
        )
