"""Saves a bundle as an MLflow model, and loads it again.

Stored models name this module and `_load_pyfunc`, so neither may be renamed.
"""

import base64
import hashlib
import os
import zipfile
from importlib import metadata, resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mlflow.pyfunc
import pandas as pd
from mlflow.models import ModelSignature
from mlflow.types.schema import AnyType, ColSpec, Schema

from xdeepfm.configs.schema import Config
from xdeepfm.configs.tasks import output_names
from xdeepfm.pipelines.artifacts.bundle import Bundle
from xdeepfm.pipelines.artifacts.copying import copy_with_lookups
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.lookups.plan import LookupPlan

if TYPE_CHECKING:
    from xdeepfm.pipelines.scoring.scorer import Scorer

# If mlflow-skinny were not listed, MLflow would add its full package, which needs an older pyarrow.
PINNED = ("fsspec", "mlflow-skinny", "numpy", "omegaconf", "pandas", "pyarrow", "pyyaml", "torch")
WHEELS = "wheels"
_PACKAGES = ("configs", "jobs", "model", "pipelines")
# Other YAML files are left out, because users keep their own configs in a checkout.
_SOURCE_PATTERNS = ("**/*.py", "**/*.[ch]", "**/*.html", "presets/*.yaml", "stored_defaults.yaml")
_WHEEL_FILE = "Wheel-Version: 1.0\nGenerator: xdeepfm\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def save(bundle: Bundle, output: str, path: str) -> None:
    """Saves the bundle with the current lookups in `output`, and with xdeepfm's own wheel.

    Nothing is pickled.
    """
    empty_folder, wheel = os.path.join(os.path.dirname(path), "run"), Wheel()
    os.mkdir(empty_folder)
    mlflow.pyfunc.save_model(
        path,
        loader_module=__name__,
        data_path=empty_folder,  # It is filled afterwards, to save MLflow's copying it.
        signature=_signature(bundle),
        pip_requirements=[
            f"--find-links {WHEELS}",  # pip looks for it beside requirements.txt
            f"xdeepfm=={wheel.version}",
            *(f"{name}=={metadata.version(name).partition('+')[0]}" for name in PINNED),
        ],
        model_config={"allow": []},
    )
    wheel.write(os.path.join(path, WHEELS))
    copy_with_lookups(bundle, output, os.path.join(path, "data", "run"))


class _Model:
    def __init__(self, scorer: "Scorer") -> None:
        self.scorer = scorer

    def predict(self, rows: Any, params: object = None) -> pd.DataFrame:
        index = rows.index if isinstance(rows, pd.DataFrame) else None
        return pd.DataFrame(self.scorer.predict(rows), index=index)


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> _Model:
    from xdeepfm.pipelines.scoring.scorer import Scorer

    return _Model(Scorer(path, allow=(model_config or {}).get("allow", ())))


def _signature(bundle: Bundle) -> ModelSignature:
    """Returns the model's signature, by which MLflow parses a request before the model sees it.

    Ids are text, or else pandas would turn `01001` into 1001, and ids beside a null into floats.
    Numbers and times may have any type, because MLflow's `double` refuses a column of integers.
    """
    config = bundle.settings()
    encoder, plan = Encoder(config.features), LookupPlan(config.data, bundle.lookups.joined)
    columns = encoder.columns()
    lookups = plan.dependencies_of(columns)
    keys = [key for lookup in lookups for key in lookup.keys]
    text_columns = {*keys, *_text_columns(config, encoder)}
    is_required = {name: name not in plan.outputs for name in [*columns, *keys]}
    if any(lookup.reads_time for lookup in lookups):
        is_required.setdefault(str(config.data.time), False)
    for name in list(is_required):
        # `a.b` may come as a member of the column `a`, and MLflow drops a column it does not know.
        for dot in (dot for dot, character in enumerate(name) if character == "." and dot):
            is_required[name] = False
            is_required.setdefault(name[:dot], False)
    inputs = [
        ColSpec("string" if name in text_columns else AnyType(), name, required)
        for name, required in is_required.items()
    ]
    outputs = [ColSpec("double", name) for name in output_names(config)]
    return ModelSignature(Schema(inputs), Schema(outputs))


def _text_columns(config: Config, encoder: Encoder) -> set[str]:
    """Returns the columns that hold ids, or a time whose format may need its leading zeros."""
    names = {str(config.data.time)} if "%" in (config.data.time_format or "") else set()
    for name, feature in config.features.items():
        is_number = feature.kind in ("numeric", "vector", "time")
        column = encoder.kinds[name].raw_column(name)
        if column and (not is_number or "%" in (feature.format or "")):
            names.add(column)
    return names


class Wheel:
    """The running xdeepfm as a wheel, so that a model carries the code that scores it."""

    def __init__(self) -> None:
        self._installed = metadata.distribution("xdeepfm")
        self._files = {
            "xdeepfm/__init__.py": (resources.files("xdeepfm") / "__init__.py").read_bytes()
        }
        for package in _PACKAGES:
            folder = Path(str(resources.files(f"xdeepfm.{package}")))
            for path in sorted(
                path for pattern in _SOURCE_PATTERNS for path in folder.glob(pattern)
            ):
                self._files[f"xdeepfm/{package}/{path.relative_to(folder)}"] = path.read_bytes()
        digest = hashlib.sha256(_record_file(self._files).encode()).hexdigest()[:12]
        # PyPI takes no version with a `+`, so no package there can ever match this one.
        self.version = f"{self._installed.version.partition('+')[0]}+source{digest}"

    def write(self, folder: str) -> None:
        info = f"xdeepfm-{self.version}.dist-info"
        info_files = {"METADATA": self._metadata(), "WHEEL": _WHEEL_FILE}
        for name in ("entry_points.txt", "licenses/LICENSE"):
            info_files[name] = self._installed.read_text(name) or ""
        files = self._files | {
            f"{info}/{k}": text.encode() for k, text in info_files.items() if text
        }
        files[f"{info}/RECORD"] = f"{_record_file(files)}{info}/RECORD,,\n".encode()
        os.makedirs(folder, exist_ok=True)
        path = os.path.join(folder, f"xdeepfm-{self.version}-py3-none-any.whl")
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)

    def _metadata(self) -> str:
        lines = ["Metadata-Version: 2.1", "Name: xdeepfm", f"Version: {self.version}"]
        for key in ("Requires-Python", "Provides-Extra"):
            lines += [f"{key}: {value}" for value in self._installed.metadata.get_all(key) or ()]
        lines += [f"Requires-Dist: {value}" for value in self._installed.requires or ()]
        return "\n".join(lines) + "\n"


def _record_file(files: dict[str, bytes]) -> str:
    """Returns the lines of a wheel's RECORD: each file's name, hash and size."""
    lines = []
    for name, content in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
        lines.append(f"{name},sha256={digest},{len(content)}\n")
    return "".join(lines)
