"""Defines the fault drill's steps: each command that writes, run where the last one ended."""

import dataclasses
import hashlib
import json
import re
import shutil
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import yaml
from rigs.days import DATES
from rigs.kills import tensors

import xdeepfm
from xdeepfm.configs.errors import RefusedError
from xdeepfm.configs.schema import Config, Spark
from xdeepfm.jobs import cli
from xdeepfm.pipelines.artifacts.checkpoint import CheckpointSet
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.preprocess.demo_log import click_log
from xdeepfm.pipelines.retraining import cycle, status
from xdeepfm.pipelines.retraining.versions import rollback
from xdeepfm.pipelines.training import stages
from xdeepfm.pipelines.training.distributed.ranks import Ranks

ROWS, START = 1500, 1_772_323_200  # rows per day, and the first day's Unix time
UNSEEN = re.compile(r"(^|/)(\.lock|logs|tensorboard)/|(^|/)\.xdeepfm-[0-9a-f]{32}")
# Faults are injected into Spark's workers too.
SPARK = Spark("local[1]", {"spark.python.daemon.module": "injection"})
ROWS_TO_SCORE = click_log(50, part=99).to_pylist()


@dataclass
class Step:
    name: str
    output: str  # the folder that it changes, within the drill's
    run: Callable[[], object]
    weight: float  # how often it gets a fault; a step with 0 only prepares for the next


def write_inputs(folder: Path) -> None:
    """Writes three configs, and five days of which the last has shuffled labels."""
    for day, date in enumerate(DATES[:5]):
        rows = click_log(ROWS, part=day, day=8 * day)
        rows = rows.append_column("time", [START + day * 86400 + np.arange(ROWS) * 57])
        if day == 4:
            rows = rows.set_column(0, "clicked", pa.array(np.arange(ROWS) % 2))
        pyarrow.csv.write_csv(rows, folder / f"{date}.csv")
    tree = {
        "data": {"train": f"{folder}/{{date}}.csv", "label": "clicked"},
        "features": {"item": {}, "slot": {}, "price": {"kind": "numeric"}},
        "model": {"dim": 4, "cin": {"layers": [4]}, "dnn": {"layers": [8]}},
        "train": {"epochs": 2, "batch_size": 400, "device": "cpu", "checkpoint": {"steps": 2}},
        "spark": dataclasses.asdict(SPARK),
        "retrain": {
            "keep": 1,
            "evict_days": 1,
            "warm_steps": 1,
            "gate": {"auc": 1, "logloss": 9, "calibration": 9},
        },
    }
    (folder / "daily.yaml").write_text(yaml.safe_dump(tree | {"output": f"{folder}/daily"}))
    single = tree["data"] | {"train": f"{folder}/{DATES[0]}.csv"}
    (folder / "run.yaml").write_text(
        yaml.safe_dump(tree | {"output": f"{folder}/run", "data": single})
    )
    tree["data"] |= {"time": "time", "refresh": "1h", "split": {"by": "time"}}
    tree["data"]["aggregates"] = {"views": {"kind": "count", "by": "item", "window": "6h"}}
    tree["features"]["views"] = {"kind": "numeric"}
    (folder / "counts.yaml").write_text(yaml.safe_dump(tree | {"output": f"{folder}/counts"}))


def steps(folder: Path, get_ranks: Callable[[], Ranks]) -> list[Step]:
    def config(name: str, *overrides: str) -> Config:
        return load_config(folder / f"{name}.yaml", overrides)

    def day(
        name: str, number: int, *chosen: str, words: tuple[str, ...] = ()
    ) -> Callable[[], None]:
        def run() -> None:
            try:
                cycle.retrain(
                    config(name, *words),
                    DATES[number],
                    lambda attempt: stages.train(
                        attempt.config, get_ranks(), parent=attempt.parent()
                    ),
                    chosen or cycle.STAGES,
                )
            except RefusedError:
                if not (words or number == 4):
                    raise

        return run

    def go_back() -> None:
        registry = Registry(f"{folder}/daily")
        rollback(registry, next(iter(registry.versions())))

    def command(*words: object) -> Callable[[], None]:
        return lambda: cli.dispatch(cli.parse([str(word) for word in words]))

    def again() -> Config:
        return config("run", "overwrite=true", "dataset.min_count=3")

    def first_run() -> None:
        preprocess(config("run"))
        stages.train(config("run"), get_ranks())
        xdeepfm.export(config("run"))

    strict, run, rows = ("retrain.gate.auc=-1",), folder / "run", folder / f"{DATES[1]}.csv"
    return [
        Step("the first day", "daily", day("daily", 0), 1),
        Step("the second day", "daily", day("daily", 1), 0),
        *(Step(stage, "daily", day("daily", 2, stage), 6) for stage in cycle.STAGES),
        Step("a candidate", "daily", day("daily", 3, *cycle.STAGES[:3], words=strict), 0),
        Step("gate, refusing", "daily", day("daily", 3, "gate", words=strict), 3),
        Step("check, refusing", "daily", day("daily", 4), 2),
        Step("rollback", "daily", go_back, 3),
        Step("a whole day after a rollback", "daily", day("daily", 3), 1),
        Step("the first day with aggregates", "counts", day("counts", 0), 0),
        Step("check with aggregates", "counts", day("counts", 1, "check"), 2),
        Step("refresh", "counts", lambda: xdeepfm.refresh(config("counts"), until=DATES[3]), 1),
        Step("a run", "run", first_run, 0),
        Step("preprocess, over a run", "run", lambda: preprocess(again()), 2),
        Step("train, over a run", "run", lambda: stages.train(again(), get_ranks()), 4),
        Step("evaluate", "run", lambda: stages.evaluate(again(), get_ranks()), 1),
        Step("export, over a model", "run", lambda: xdeepfm.export(again()), 3),
        Step("predict", "run", command("predict", run, rows, run / "scores.parquet"), 1),
        Step(
            "compare",
            "run",
            command("compare", rows, run, "--slices", "--json", run / "compared.json"),
            0.5,
        ),
        Step("embeddings", "run", command("embeddings", run, "item", run / "items.parquet"), 0.5),
        Step("onnx", "run", command("onnx", run, run / "model.onnx"), 0.1),
    ]


def scores(output: Path) -> list[float] | None:
    """Returns the current model's scores on fixed rows, or None if there is no model yet."""
    if not (Registry(str(output)).current_name() or (output / "model/manifest.json").exists()):
        return None
    return xdeepfm.Scorer(str(output)).score(ROWS_TO_SCORE).tolist()


def ending(output: Path) -> dict[str, object]:
    """Returns what a rerun must reproduce: the files, the data, the weights and the records."""
    files: Counter[str] = Counter()
    for path in filter(Path.is_file, output.rglob("*")):
        name = re.sub(r"generation-\d+/|[0-9a-f]{32}(?=\.arrow)", "", str(path.relative_to(output)))
        if not UNSEEN.search(name):
            is_data = path.suffix in (".parquet", ".safetensors", ".arrow")
            files[f"{name} {_digest(path.read_bytes()) if is_data else ''}"] += 1
    found = status.summary(Registry(str(output)))
    runs = [
        each
        for each in [output, *output.glob("versions/*")]
        if CheckpointSet.all_in(str(each))[0].checkpoints()
    ]
    return {
        "folders": sorted(path.name for path in output.glob("versions/*")),
        **{f"file {name}": count for name, count in files.items()},
        **{
            f"weights {run.name}": _digest(
                *(t.numpy().tobytes() for _, t in sorted(tensors(run).items()))
            )
            for run in runs
        },
        "current": found["current"],
        "days": json.dumps(found["days"]),
        "scores": scores(output),
    }


def _digest(*contents: bytes) -> str:
    return hashlib.sha256(b"".join(contents)).hexdigest()[:12]


def restore(saved: Path, output: Path) -> None:
    shutil.rmtree(output, ignore_errors=True)
    shutil.copytree(saved, output)
