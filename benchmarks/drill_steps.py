"""Defines the fault drill's steps: each command that writes, run where the last one ended."""

import contextlib
import copy
import dataclasses
import functools
import io
import json
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import torch
import torch.distributed as dist
from drill_checks import read_log, require_chain, require_counted_once, require_learned_once
from rigs.days import DATES

import xdeepfm
from xdeepfm.configs.errors import RefusedError
from xdeepfm.configs.schema import Config, Spark, Train
from xdeepfm.jobs import cli
from xdeepfm.pipelines.artifacts import chains
from xdeepfm.pipelines.artifacts.copying import copy_model
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.evaluation.report import rendering
from xdeepfm.pipelines.evaluation.report import status as status_page
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.preprocess.demo_log import click_log
from xdeepfm.pipelines.retraining import cycle
from xdeepfm.pipelines.retraining.attempt import Attempt
from xdeepfm.pipelines.retraining.versions import rollback
from xdeepfm.pipelines.training import stages
from xdeepfm.pipelines.training.distributed.ranks import Ranks, join_ranks

ROWS, START = 1000, 1_772_323_200  # rows per period, and the first period's Unix time
# Faults are injected into Spark's workers too.
SPARK = Spark("local[1]", {"spark.python.daemon.module": "injection", "spark.log.level": "OFF"})
Action = Callable[[], object]


def nothing() -> None:
    pass


@dataclass
class Step:
    name: str
    output: str  # the folder that it changes, within the drill's
    run: Action
    weight: float  # how often it gets a fault; a step with 0 only prepares for the next
    prepare: Action = nothing  # changes the log, once, before the step
    verify: Action = nothing  # compares the result of a run with no fault with the log


def set_up_process() -> None:
    """Makes a tiny model form chains, and leaves out work that no fault can change."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
    torch.set_num_threads(1)
    chains.SMALLEST_BYTES, chains.MAX_CHANGES, chains.MAX_LINKS = 0, 100, 3
    os.fsync = lambda _: None  # only a loss of power would tell

    # The pages are still written, with blank charts.
    blank = rendering.Chart("", "")
    rendering.learning_curves = lambda *_: []
    rendering.calibration_chart = rendering.versions_chart = lambda *_: blank
    status_page.charts = lambda *_: []


@contextlib.contextmanager
def one_rank() -> Iterator[Ranks]:
    """Makes this process the only rank, for a while: a fork would lose gloo's threads."""
    try:
        with (
            tempfile.TemporaryDirectory() as folder,
            join_ranks(Train(device="cpu"), f"{folder}/store") as ranks,
        ):
            yield ranks
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


@dataclass
class Story:
    """One output folder, with its own log, and the actions that steps are made of."""

    folder: Path
    name: str
    settings: dict[str, Any] = field(default_factory=dict)  # overrides, by their dotted keys
    # By candidate: its parent, and the number of rows that it was trained on.
    trained: dict[str, tuple[str | None, int]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.output, self.log = self.folder / self.name, self.folder / f"{self.name}-log"
        self._configs: dict[tuple[str, ...], Config] = {}

    def config(self, *overrides: str) -> Config:
        tree = {
            "output": str(self.output),
            "data": {
                "train": f"{self.log}/{{date}}/*.csv",
                "label": "clicked",
                "split": {"valid": 0.1, "test": 0.2},
            },
            "features": {"item": {}, "slot": {}, "price": {"kind": "numeric"}},
            "model": {"dim": 4, "cin": {"layers": [4]}, "dnn": {"layers": [8]}},
            "train": {"epochs": 2, "batch_size": 400, "device": "cpu", "checkpoint": {"steps": 3}},
            "retrain": {
                "keep": 1,
                "evict_days": 1,
                "warm_steps": 1,
                "gate": {"auc": 1, "logloss": 9, "calibration": 9},
            },
        }
        if overrides not in self._configs:
            words = [f"{key}={json.dumps(value)}" for key, value in self.settings.items()]
            self._configs[overrides] = load_config(tree, [*words, *overrides])
        return copy.deepcopy(self._configs[overrides])

    def write(self, path: str, rows: pa.Table) -> None:
        (self.log / path).parent.mkdir(parents=True, exist_ok=True)
        pyarrow.csv.write_csv(rows, self.log / path)

    def step(self, name: str, run: Action, weight: float, **more: Action) -> Step:
        return Step(f"{self.name}: {name}", self.name, run, weight, **more)

    def retrain(
        self, period: str, *chosen: str, words: Sequence[str] = (), is_refused: bool = False
    ) -> Action:
        def run() -> None:
            with contextlib.suppress(*[RefusedError] if is_refused else []):
                cycle.retrain(self.config(*words), period, self._train, chosen or cycle.STAGES)

        return run

    def by_stage(
        self, name: str, period: str, weights: Sequence[float], prepare: Action, verify: Action
    ) -> list[Step]:
        steps = [
            self.step(f"{stage}, {name}", self.retrain(period, stage), weight)
            for stage, weight in zip(cycle.STAGES, weights, strict=True)
        ]
        steps[0].prepare, steps[-1].verify = prepare, verify
        return steps

    def _train(self, attempt: Attempt) -> None:
        rows = StoredDataset.read(attempt.config.dataset_url).splits["train"].rows
        self.trained[attempt.plan.name] = attempt.plan.parent, rows
        with one_rank() as ranks:
            stages.train(attempt.config, ranks, parent=attempt.parent())


def chain_steps(folder: Path) -> list[Step]:
    """Daily versions that form chains of three, with refusals, and a rollback to an old chain."""
    story = Story(folder, "chains")
    registry, strict = Registry(str(story.output)), ["retrain.gate.auc=-1"]

    def write_log() -> None:
        for day, date in enumerate(DATES):
            rows = click_log(ROWS, part=day, day=4 * day)
            if day == 4:
                rows = rows.set_column(0, "clicked", pa.array(np.arange(ROWS) % 2))
            story.write(f"{date}/0.csv", rows)

    def day(name: str, number: int, weights: Sequence[float], is_delta: bool) -> list[Step]:
        verify = functools.partial(require_chain, story.output, is_delta)
        return story.by_stage(name, DATES[number], weights, nothing, verify)

    def go_back() -> None:
        (name,) = (name for name in registry.versions() if name.startswith(DATES[2]))
        rollback(registry, name)

    def copy_whole() -> None:
        if not (folder / "copy/model/manifest.json").exists():
            copy_model(str(story.output), str(folder / "copy"))

    return [
        story.step("the first day", story.retrain(DATES[0]), 1, prepare=write_log),
        *day("the first link", 1, [1, 2, 2, 3], is_delta=True),
        *day("the second link, pruning the base", 2, [1, 2, 2, 5], is_delta=True),
        story.step("a candidate", story.retrain(DATES[3], *cycle.STAGES[:3], words=strict), 0),
        story.step(
            "gate, refusing", story.retrain(DATES[3], "gate", words=strict, is_refused=True), 2
        ),
        story.step("check, refusing", story.retrain(DATES[4], is_refused=True), 2),
        *day("compacting, with a refused day's rows", 5, [2, 2, 1, 5], is_delta=False),
        story.step("rollback to the old chain", go_back, 3),
        Step("chains: copy", "copy", copy_whole, 1),
        *day("after a rollback", 6, [2, 1, 1, 3], is_delta=False),
        *day("pruning the old chain", 7, [0, 0, 0, 5], is_delta=True),
    ]


def ledger_steps(folder: Path, name: str, hours: int, spark: Spark | None = None) -> list[Step]:
    """Versions with an aggregate, on a log whose files come late, change and vanish."""
    spelling = "%Y-%m-%d" if hours == 24 else "%Y-%m-%dT%H"
    settings: dict[str, Any] = {
        "data.train": f"{folder}/{name}-log/{{date:{spelling}}}/*.csv",
        "data.time": "time",
        "data.refresh": "10m",
        "data.backfill": f"{5 * hours}h",
        "data.split.by": "time",
        "data.aggregates.views": {"kind": "count", "by": "item", "window": f"{5 * hours}h"},
        "features.views": {"kind": "numeric"},
        "retrain.period": f"{hours}h",
        "retrain.replay_rows": 0,  # so that the rows trained on can be added up
    }
    story = Story(folder, name, settings | ({"spark": dataclasses.asdict(spark)} if spark else {}))
    starts = [START + 3600 * hours * number for number in range(5)]
    periods = [time.strftime(spelling, time.gmtime(start)) for start in starts]

    def arrive(*files: str, draw: int = 0) -> Action:
        """Writes files such as `1b`, the second of period 1, whose rows span all of it."""

        def write() -> None:
            for file in files:
                period, number = int(file[0]), "abc".index(file[1])
                count = (ROWS // 2 if number < 2 else ROWS // 5) + 20 * draw
                rows = click_log(count, part=100 * draw + 10 * period + number)
                times = starts[period] + np.arange(count) * (3600 * hours - 1) // count
                story.write(f"{periods[period]}/{file}.csv", rows.append_column("time", [times]))

        return write

    def verify_counts() -> None:
        require_counted_once(story.output, read_log(story.log.rglob("*.csv")))

    def verify_all() -> None:
        verify_counts()
        require_learned_once(story.output, read_log(story.log.rglob("*.csv")), story.trained)

    def refresh(name: str, until: int, weight: float, prepare: Action, **options: bool) -> Step:
        def run() -> None:
            xdeepfm.refresh(
                story.config(), until=time.strftime("%FT%T", time.gmtime(starts[until])), **options
            )

        return story.step(name, run, weight, prepare=prepare, verify=verify_counts)

    def remove_a_file() -> None:
        (story.log / f"{periods[3]}/3b.csv").unlink()

    steps = [
        story.step("the first period", story.retrain(periods[0]), 0, prepare=arrive("0a", "0b")),
        refresh("refresh, with late rows", 2, 4, arrive("0c", "1a")),
        *story.by_stage("with late rows", periods[1], [5, 3, 1, 3], arrive("1b"), verify_all),
        refresh("refresh, with a replaced file", 2, 4, arrive("1b", draw=1)),
    ]
    if spark or hours < 24:  # these cost more, and training and the gate are the same
        for step in steps:
            step.weight *= 0 if re.search("train|gate", step.name) else 0.2
        return steps
    skipped = arrive("1c", "2a", "2b", "3a", "3b")
    return [
        *steps,
        *story.by_stage("with a replaced file", periods[1], [4, 2, 1, 3], nothing, verify_all),
        *story.by_stage("with a skipped period", periods[3], [5, 2, 1, 3], skipped, verify_all),
        refresh("refresh, with a removed file", 4, 3, remove_a_file),
        refresh("refresh --rebuild", 4, 2, nothing, rebuild=True),
    ]


def run_steps(folder: Path) -> list[Step]:
    """The commands of an ordinary run, each over the result of an earlier one."""
    rows = folder / "run-log/0.csv"
    story = Story(folder, "run", {"data.train": str(rows)})
    run = story.output

    def again() -> Config:
        return story.config("overwrite=true", "dataset.min_count=3")

    def on_a_rank(stage: Callable[[Config, Ranks], object], config: Config) -> None:
        with one_rank() as ranks:
            stage(config, ranks)

    def first_run() -> None:
        story.write(rows.name, click_log(ROWS))
        preprocess(story.config())
        on_a_rank(stages.train, story.config())
        xdeepfm.export(story.config())

    def command(weight: float, *words: object) -> Step:
        def quietly() -> None:
            with contextlib.redirect_stdout(io.StringIO()):
                cli.dispatch(cli.parse([*map(str, words)]))

        return story.step(str(words[0]), quietly, weight)

    return [
        story.step("a run", first_run, 0),
        story.step("preprocess", lambda: preprocess(again()), 2),
        story.step("train", lambda: on_a_rank(stages.train, again()), 3),
        story.step("evaluate", lambda: on_a_rank(stages.evaluate, again()), 0.5),
        story.step("export", lambda: xdeepfm.export(again()), 3),
        command(1, "predict", run, rows, run / "scores.parquet"),
        command(0.5, "compare", rows, run, "--slices", "--json", run / "compared.json"),
        command(0.5, "embeddings", run, "item", run / "items.parquet"),
        command(0.1, "onnx", run, run / "model.onnx"),
    ]


def on_local_engine(folder: Path) -> list[Step]:
    ledgers = [*ledger_steps(folder, "ledger", 24), *ledger_steps(folder, "hourly", 1)]
    return [*chain_steps(folder), *ledgers, *run_steps(folder)]


def on_spark(folder: Path) -> list[Step]:
    return ledger_steps(folder, "spark", 24, SPARK)
