"""A bundle as an MLflow model. MLflow imports this module by name, so it must not move."""

import os
from importlib.metadata import version
from typing import Any

import mlflow.pyfunc
import pandas as pd

from xdeepfm.pipelines.artifacts.bundle import Bundle
from xdeepfm.pipelines.artifacts.lookups import StoredLookups, folder_in
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.tracking.signature import signature_of
from xdeepfm.pipelines.tracking.wheel import Wheel

# Without its client in this list, MLflow would add its full package, which needs an older pyarrow.
PINNED = ("fsspec", "mlflow-skinny", "numpy", "omegaconf", "pandas", "pyarrow", "pyyaml", "torch")
WHEELS = "wheels"


def save(bundle: Bundle, output: str, path: str) -> None:
    """Saves it with the lookups in `output`, as they are now, and with xdeepfm's own wheel.

    Nothing is pickled.
    """
    empty, wheel = os.path.join(os.path.dirname(path), "run"), Wheel()
    os.mkdir(empty)
    mlflow.pyfunc.save_model(
        path,
        loader_module=__name__,
        data_path=empty,  # filled afterwards, since MLflow would copy it
        signature=signature_of(bundle),
        pip_requirements=[
            f"--find-links {WHEELS}",  # pip looks for it beside requirements.txt
            f"xdeepfm=={wheel.version}",
            *(f"{name}=={version(name).partition('+')[0]}" for name in PINNED),
        ],
        model_config={"allow": []},
    )
    wheel.write(os.path.join(path, WHEELS))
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
