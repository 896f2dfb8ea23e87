"""What the fault drill checks: that a folder is whole, and that it has every row exactly once."""

import hashlib
import json
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

import xdeepfm
from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.artifacts.bundle import find_bundle
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.preprocess.demo_log import click_log
from xdeepfm.pipelines.readers.records import Records
from xdeepfm.pipelines.retraining import status
from xdeepfm.pipelines.scoring.predictor import Predictor

UNSEEN = re.compile(r"(^|/)(\.lock|logs|tensorboard)/|(^|/)\.xdeepfm-[0-9a-f]{32}")
TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\+00:00")
ROWS_TO_SCORE = click_log(50, part=99).to_pylist()


def scores(output: Path) -> list[float] | None:
    """Returns the current model's scores on fixed rows, or None if there is no model yet."""
    if not (Registry(str(output)).current_name() or (output / "model/manifest.json").exists()):
        return None
    return xdeepfm.Scorer(str(output)).score(ROWS_TO_SCORE).tolist()


def require_whole_versions(output: Path) -> None:
    """Asserts that every version that a rollback could choose has all the files of its chains."""
    registry = Registry(str(output))
    for name, version in registry.versions().items():
        bundle = find_bundle(registry.folder(name))
        for part in (bundle, registry.checkpoint(version), registry.dataset(name)):
            gone = [url for url in part.inherited_urls() if not Path(url).exists()]
            assert not gone, f"{name} has lost {gone}"


def ending(output: Path) -> dict[str, object]:
    """Returns what a rerun must reproduce: the files, the data, the weights and the records."""
    files: Counter[str] = Counter()
    for path in filter(Path.is_file, output.rglob("*")):
        name = re.sub(r"generation-\d+/|[0-9a-f]{32}(?=\.arrow)", "", str(path.relative_to(output)))
        if not UNSEEN.search(name):
            is_data = path.suffix in (".parquet", ".safetensors", ".arrow", ".distcp")
            files[f"{name} {_digest(path.read_bytes()) if is_data else ''}"] += 1
    registry = Registry(str(output))
    found, current = status.summary(registry), registry.current()
    return {
        "folders": sorted(path.name for path in output.glob("versions/*")),
        **{f"file {name}": count for name, count in files.items()},
        "current": found["current"],
        "ledger": current and current.plan.ledger,
        **{
            f"{key} of {day['date']}": TIMESTAMP.sub("", json.dumps(value))
            for day in found["days"]
            for key, value in day.items()
        },
        "scores": scores(output),
    }


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def restore(saved: Path, output: Path) -> None:
    shutil.rmtree(output, ignore_errors=True)
    shutil.copytree(saved, output, copy_function=shutil.copyfile)


def read_log(files: Iterable[Path]) -> pa.Table:
    return pa.concat_tables(pyarrow.csv.read_csv(path) for path in files)


def require_counted_once(output: Path, log: pa.Table) -> None:
    """Asserts that the served count of each item, `views`, is its number of rows in the log."""
    expected, model = Counter(log["item"].to_pylist()), Predictor(str(output))
    rows = Records({"item": pa.array(list(expected))}, np.arange(len(expected)), len(expected))
    found = model.lookups.enrich(rows, model.config.data, ["views"], UserError).columns["views"]
    counts = dict(zip(expected, found.to_pylist(), strict=True))
    assert counts == expected, f"{sum(counts.values())} rows are counted, of {len(log)}"


def require_learned_once(
    output: Path, log: pa.Table, trained: Mapping[str, tuple[str | None, int]]
) -> None:
    """Asserts that the current version and its ancestors have trained on as many rows as they owe.

    `trained` has each candidate's parent, and the rows that its trainer was given.
    """
    registry = Registry(str(output))
    name = registry.current_name()
    splits = registry.dataset(str(name)).splits
    rows = splits["valid"].rows + splits["test"].rows  # the next version learns these
    while name:
        name, own = trained[name]
        rows += own
    assert rows == len(log), f"{rows} rows are learned or held out, of {len(log)}"


def require_chain(output: Path, is_delta: bool) -> None:
    """Asserts that the drill meets the kind of version that it means to."""
    assert bool(find_bundle(str(output)).inherited) == is_delta
