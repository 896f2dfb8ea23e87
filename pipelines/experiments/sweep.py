"""Expands a grid into trials, trains the unfinished ones, and ranks all runs in the folder.

A run is identified by its settings, not by the grid that asked for it, so a later sweep with
another grid reuses it.
"""

import dataclasses
import itertools
import json
import logging
import math
import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.configs.loader import dump_config
from xdeepfm.configs.models import model_spec
from xdeepfm.configs.schema import OPERATIONAL_TRAIN_KEYS, Config, Data
from xdeepfm.configs.stored import stored_data, with_stored_defaults
from xdeepfm.configs.syntax import Tree, leaves
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.artifacts.bundle import Bundle
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.results import RunMetrics
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.config import check_config, load_config
from xdeepfm.pipelines.engine.session import JobNeeds, spark_on_demand
from xdeepfm.pipelines.experiments import plots, table
from xdeepfm.pipelines.preprocess import demo_log
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.resume import datasets, runs
from xdeepfm.pipelines.resume.datasets import with_stored_split
from xdeepfm.pipelines.storage.lock import Lock
from xdeepfm.pipelines.training.distributed.launch import RankTask, launch

log = logging.getLogger(__name__)
Point = dict[str, str]  # one point of a grid: the text of each varied key's value
MAX_RUNS = 10_000
_RESULT_SECTIONS = ("seed", "data", "features", "tasks", "dataset", "model", "train")
_KEYS_WITHOUT_EFFECT = (
    "dataset.url",
    "data.ids",
    "data.max_rejected",
    "data.backfill",
    *(f"train.{key}" for key in OPERATIONAL_TRAIN_KEYS - {"epochs"}),
)


@dataclass
class Trial:
    point: Point
    config: Config


@dataclass
class SavedRun:
    """A run in the sweep's folder, as its config.yaml describes it."""

    folder: str
    saved: Tree  # the content of its config.yaml
    point: Point  # empty if the run is not in the current grid

    @classmethod
    def of(cls, config: Config, point: Point) -> "SavedRun":
        return cls(config.output, with_stored_defaults(yaml.safe_load(dump_config(config))), point)

    def data(self) -> Data:
        """Returns the run's `data` section, with the split that was in effect."""
        data = stored_data(self.saved["data"])
        return dataclasses.replace(data, split=data.effective_split)

    def settings(self) -> Tree:
        """Returns every setting that affects the run's scores, by dotted key."""
        sections = {name: self.saved.get(name, {}) for name in _RESULT_SECTIONS}
        sections["data"] = sections["data"] | {"split": dataclasses.asdict(self.data().split)}
        return {
            key: value
            for key, value in leaves(sections)
            if not any(
                key == other or key.startswith(f"{other}.") for other in _KEYS_WITHOUT_EFFECT
            )
        }

    def value_text(self, key: str) -> str:
        """Returns a key's value for the table, or "" for an option that the model lacks."""
        section, *path = key.split(".")
        options = ["name", *model_spec(self.saved["model"]["name"]).options]
        if section == "model" and path and path[0] not in options:
            return ""
        values = dict(leaves(self.saved))
        if key not in values:  # such as `base`, or a whole section
            return self.point.get(key, "")
        value = values[key]
        return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))

    def is_same_run(self, wanted: "SavedRun") -> bool:
        stored = dict(leaves(self.saved))
        return self.settings() == wanted.settings() and all(
            self.value_text(key) == wanted.value_text(key) for key in wanted.point if key in stored
        )

    def metrics(self) -> RunMetrics | None:
        """Returns None if the run is unfinished, or its dataset has since been rebuilt."""
        dataset = StoredDataset.read(self.saved["dataset"]["url"])
        if dataset is None or not runs.is_trained_on(self.folder, dataset):
            return None
        return RunFolder(self.folder).read_metrics()

    def parameter_count(self) -> int | None:
        training = RunFolder(self.folder).read_training()
        return training.get("parameters") if training else None


def plan_trials(source: str, overrides: Sequence[str]) -> tuple[Config, list[Trial]]:
    """Returns the sweep's own config and its trials. Every trial's config is checked."""
    fixed, varied = split_overrides(overrides)
    base = load_config(source, [*fixed, *(f"{key}={values[0]}" for key, values in varied.items())])
    storage.configure(base.storage)
    earlier = _saved_runs(base.output)
    trials: list[Trial] = []
    for point in grid_points(base.sweep, varied, {text.partition("=")[0] for text in fixed}):
        if "output" in point or "dataset.url" in point:
            raise UserError(
                "A sweep chooses its runs' output and dataset.url, so they cannot be varied."
            )
        point_overrides = [f"{key}={value}" for key, value in point.items()]
        config = load_config(source, [*fixed, "sweep=[]", *point_overrides])
        config.output = storage.join(base.output, "runs", _folder_name(point))
        if earlier and not config.overwrite:  # so that all runs in the table have the same split
            config = with_stored_split(config, earlier[0].data(), None if trials else base.output)
        config.dataset.url = storage.join(base.dataset_url, _dataset_name(config))
        trials.append(Trial(point, config))
    return base, trials


def run_trials(base: Config, trials: list[Trial], export: Callable[[Config], object]) -> None:
    """Trains the unfinished trials, writes the results, and calls `export` for the best run."""
    owned.SWEEP.take(base.output)
    with Lock(base.output, "sweep"):
        earlier = _saved_runs(base.output)
        for trial in trials:
            trial.config = runs.resumed_config(_with_existing_folder(trial, earlier), check_config)
        if base.data.generate:
            demo_log.write_log(base.output, base.data.generate)
        _preprocess(base, [trial.config for trial in trials])

        failed = []
        for number, trial in enumerate(trials, 1):
            point = " ".join(f"{key}={value}" for key, value in trial.point.items())
            log.info("Run %d of %d: %s", number, len(trials), point)
            try:
                dataset = datasets.open_dataset(trial.config)
                if not runs.ConfiguredRun.of(trial.config, dataset).finished_metrics():
                    launch(RankTask("train", trial.config))
            except JobError as error:
                log.warning("That run failed: %s", error)
                failed.append(trial.config.output)
        if best := _write_results(base, trials, failed):
            _export_best(best, trials, export)
    if failed:
        raise JobError(f"{len(failed)} of the {len(trials)} runs failed, and are not in the table.")


def _folder_name(point: Point) -> str:
    words = "_".join(f"{key.rsplit('.', 1)[-1]}={value}" for key, value in point.items())
    name = re.sub(r"[^\w.=]+", "-", words)[:80]
    return f"{name}-{storage.fingerprint(point)[:6]}"


def _dataset_name(config: Config) -> str:
    """Returns a name that runs with the same features share, so that they share a dataset."""
    settings = datasets.dataset_settings(config)
    start = [config.train.start_from] if config.train.start_from else []
    return storage.fingerprint([settings, datasets.sources(config.data), *start])


def _with_existing_folder(trial: Trial, earlier: list[SavedRun]) -> Config:
    """Points the trial at the folder of an earlier run with the same settings, if any."""
    wanted = SavedRun.of(trial.config, trial.point)
    folders = [run.folder for run in earlier if run.is_same_run(wanted)]
    if folders and trial.config.output not in folders:
        trial.config.output = folders[0]
    return trial.config


def _preprocess(base: Config, configs: list[Config]) -> None:
    distinct = {}
    for config in configs:
        trees = str(config.model.trees) if model_spec(config.model.name).needs_trees else None
        distinct[config.dataset_url, trees] = config
    with spark_on_demand(base.spark, needs=JobNeeds.of(base)) as get_spark:
        for config in distinct.values():
            preprocess(config, get_spark)


def _write_results(base: Config, trials: list[Trial], failed: list[str]) -> str | None:
    """Writes the tables and plots of all finished runs, and returns the best run's folder."""
    saved_runs = {run.folder: run for run in _saved_runs(base.output)}
    saved_runs |= {trial.config.output: SavedRun.of(trial.config, trial.point) for trial in trials}
    finished = [
        (run, metrics)
        for run in saved_runs.values()
        if run.folder not in failed and (metrics := run.metrics())
    ]
    if not finished:
        return None
    wanted = [*table.earlier_keys(base.output), *(key for trial in trials for key in trial.point)]
    keys = _table_keys([run for run, _ in finished], wanted)
    results = [
        table.Result(
            {key: run.value_text(key) for key in keys},
            metrics,
            f"runs/{posixpath.basename(run.folder)}",
            run.parameter_count(),
        )
        for run, metrics in finished
    ]
    rows = table.summarise(results, base.train.monitor)
    text = table.write_tables(base.output, rows)
    plots.write_plots(base.output, rows, base.train.monitor)
    best = storage.join(base.output, rows[0].folder)
    log.info("\n%s", text)
    log.info("The best run is in %s", best)
    log.info(
        "The table and the plots are in %s: results.csv, results.md, results.png and factors.png",
        base.output,
    )
    return best


def _export_best(folder: str, trials: list[Trial], export: Callable[[Config], object]) -> None:
    """Exports the best run, so that `predict`, `compare` and `serve` find a model in its folder.

    A run of an earlier grid is not exported: its saved config lacks secrets, and may name a model
    class that the user has not named now.
    """
    run_folder, name = RunFolder(folder), posixpath.basename(folder)
    advice = f"To export it, run `xdeepfm export {run_folder.config_url}`."
    configs = {posixpath.basename(trial.config.output): trial.config for trial in trials}
    if name not in configs:
        if Bundle.read(run_folder.model_url) is None:
            log.info("The best run belongs to an earlier grid, and has no model yet. %s", advice)
        return
    try:
        export(configs[name])
    except UserError as error:  # The sweep's results are complete without the model.
        log.warning("The best run was not exported: %s %s", error, advice)


def _saved_runs(output: str) -> list[SavedRun]:
    saved_runs = []
    for name in storage.names(storage.join(output, "runs")):
        folder = storage.join(output, "runs", name)
        is_ours = re.fullmatch(owned.TRIAL_NAME, name) and owned.RUN.is_ours(folder)
        if is_ours and (saved := RunFolder(folder).read_config()):
            saved_runs.append(SavedRun(folder, with_stored_defaults(saved), {}))
    return saved_runs


def _table_keys(saved_runs: list[SavedRun], wanted: list[str]) -> list[str]:
    """Returns the wanted keys, and any more that are needed to tell the runs apart."""
    keys = list(dict.fromkeys(["seed", *wanted]))
    while key := _distinguishing_key(saved_runs, keys):
        keys.append(key)
    return keys


def _distinguishing_key(saved_runs: list[SavedRun], keys: list[str]) -> str | None:
    """Returns a key that differs between two runs that these keys would put in one row."""
    rows: dict[tuple[str, ...], Tree] = {}
    for run in saved_runs:
        row = tuple(run.value_text(key) for key in keys if key != "seed")
        settings = run.settings()
        first = rows.setdefault(row, settings)
        for key in {**first, **settings}:
            if key not in keys and first.get(key) != settings.get(key):
                return key
    return None


def split_overrides(overrides: Sequence[str]) -> tuple[list[str], dict[str, list[str]]]:
    """Returns the overrides that have one value, and the values of each varied key.

    Commas separate values, except inside brackets or quotes.
    """
    fixed, varied = [], {}
    for override in overrides:
        key, _, text = override.partition("=")
        values, depth, quote = [""], 0, ""
        for character in text:
            if character == "," and not depth and not quote:
                values.append("")
                continue
            if character in "'\"" and quote in ("", character):
                quote = "" if quote else character
            depth += 0 if quote else (character in "[{") - (character in "]}")
            values[-1] += character
        if len(values) > 1 and all(values):
            varied[key] = list(dict.fromkeys(values))
        else:
            fixed.append(override)
    return fixed, varied


def grid_points(grids: list[Any], varied: dict[str, list[str]], fixed: set[str]) -> list[Point]:
    """Returns the points of the config's grids. A key on the command line replaces a grid's."""
    points: list[Point] = []
    for grid in grids or [{}]:
        if not isinstance(grid, dict) or not all(
            isinstance(values, list) and values for values in grid.values()
        ):
            raise UserError("sweep must hold `dotted.key: [values]` pairs.")
        texts = {
            key: [v if isinstance(v, str) else json.dumps(v) for v in values]
            for key, values in grid.items()
            if key not in fixed
        }
        texts |= varied
        if len(points) + math.prod(map(len, texts.values())) > MAX_RUNS:
            raise UserError(f"The sweep has over {MAX_RUNS:,} runs, which is the limit.")
        points += [
            dict(zip(texts, values, strict=True)) for values in itertools.product(*texts.values())
        ]
    if not any(points):
        raise UserError(
            "There is nothing to sweep. Give a key several values, as in model.dim=8,16."
        )
    return list({json.dumps(point): point for point in points}.values())
