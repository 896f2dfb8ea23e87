"""Click and ranking models at scale. These names are the public ones: see docs/concepts.md."""

import importlib
from typing import TYPE_CHECKING, Any

from xdeepfm.configs.errors import UserError

if TYPE_CHECKING:
    from xdeepfm.configs.schema import Config
    from xdeepfm.pipelines.api import (
        ExportResult,
        PreprocessResult,
        RefreshResult,
        RetrainResult,
        RunResult,
        TrainResult,
        evaluate,
        export,
        preprocess,
        refresh,
        retrain,
        run,
        select,
        train,
    )
    from xdeepfm.pipelines.config import load_config
    from xdeepfm.pipelines.scoring.scorer import Scorer

__all__ = [
    "Config",
    "ExportResult",
    "PreprocessResult",
    "RefreshResult",
    "RetrainResult",
    "RunResult",
    "Scorer",
    "TrainResult",
    "UserError",
    "evaluate",
    "export",
    "load_config",
    "preprocess",
    "refresh",
    "retrain",
    "run",
    "select",
    "train",
]
_OUTSIDE_THE_API_MODULE = {
    "Config": "configs.schema",
    "Scorer": "pipelines.scoring.scorer",
    "load_config": "pipelines.config",
}


def __getattr__(name: str) -> Any:
    """A name is imported on first use. `Scorer` needs torch, which a Spark cluster lacks."""
    if name not in __all__:
        raise AttributeError(f"module 'xdeepfm' has no attribute {name!r}")
    module = _OUTSIDE_THE_API_MODULE.get(name, "pipelines.api")
    return getattr(importlib.import_module(f"xdeepfm.{module}"), name)


def __dir__() -> list[str]:
    return __all__
