"""A bundle as an MLflow model. MLflow imports this module by name, so it must not move."""

import os
from importlib.metadata import version
from typing import Any

import mlflow.pyfunc
import pandas as pd

from xdeepfm.pipelines.artifacts.bundle import Bundle
from xdeepfm.pipelines.artifacts.lookups import StoredLookups, folder_in
from xdeepfm.pipelines.artifacts.run import RunFolder

# xdeepfm is not among them: pip would look for that name on PyPI, where it is not ours.
REQUIREMENTS = ("fsspec", "numpy", "omegaconf", "pandas", "pyarrow", "pyyaml", "torch")


def save(bundle: Bundle, output: str, path: str) -> None:
    """With the lookups in `output`, as they are now. Nothing is pickled."""
    empty = os.path.join(os.path.dirname(path), "run")
    os.mkdir(empty)
    mlflow.pyfunc.save_model(
        path,
        loader_module=__name__,
        data_path=empty,  # filled afterwards, since MLflow would copy it
        pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in REQUIREMENTS],
        model_config={"allow": []},
    )
    folder = os.path.join(path, "data", "run")
    bundle.copy_to(RunFolder(folder).model_url)
    if bundle.settings().data.has_lookups and (lookups := StoredLookups.read(folder_in(output))):
        with lookups.installed(folder_in(folder)):
            pass


class _Model:
    def __init__(self, scorer: Any) -> None:
        self.scorer = scorer

    def predict(self, rows: Any, params: object = None) -> pd.DataFrame:
        index = rows.index if isinstance(rows, pd.DataFrame) else None
        return pd.DataFrame(self.scorer.predict(rows), index=index)


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> _Model:
    from xdeepfm.pipelines.scoring.scorer import Scorer

    return _Model(Scorer(path, allow=(model_config or {}).get("allow", ())))
