"""Trains each point of a grid that has not been trained, and tabulates all runs in the folder."""

import logging
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.configs.models import model_spec
from xdeepfm.configs.schema import Config
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import layouts
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.engine.new_session import JobNeeds
from xdeepfm.pipelines.engine.session import spark_on_demand
from xdeepfm.pipelines.experiments import grid, table
from xdeepfm.pipelines.experiments.records import Record, stored_records, table_keys
from xdeepfm.pipelines.preprocess import demo_log
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.resume import datasets, runs
from xdeepfm.pipelines.resume.splits import with_stored_split
from xdeepfm.pipelines.storage.lock import Lock
from xdeepfm.pipelines.training.distributed.launch import RankTask, launch

log = logging.getLogger(__name__)


@dataclass
class Trial:
    point: grid.Point
    config: Config


def plan_trials(source: str, overrides: Sequence[str]) -> tuple[Config, list[Trial]]:
    """The sweep's own config, and its trials. All are checked before any runs."""
    fixed, varied = grid.split_overrides(overrides)
    base = load_config(source, [*fixed, *(f"{key}={values[0]}" for key, values in varied.items())])
    storage.configure(base.storage)
    earlier = stored_records(base.output)
    trials: list[Trial] = []
    for point in grid.points(base.sweep, varied, {text.partition("=")[0] for text in fixed}):
        if "output" in point or "dataset.url" in point:
            raise UserError(
                "A sweep chooses its runs' output and dataset.url, so they cannot be varied."
            )
        own = [f"{key}={value}" for key, value in point.items()]
        config = load_config(source, [*fixed, "sweep=[]", *own])
        config.output = storage.join(base.output, "runs", _folder_name(point))
        if earlier and not config.overwrite:  # so that all runs in the table have the same split
            config = with_stored_split(config, earlier[0].data(), None if trials else base.output)
        config.dataset.url = storage.join(base.dataset_url, _dataset_name(config))
        trials.append(Trial(point, config))
    return base, trials


def run_trials(base: Config, trials: list[Trial]) -> None:
    layouts.SWEEP.take(base.output)
    with Lock(base.output, "sweep"):
        earlier = stored_records(base.output)
        for trial in trials:
            trial.config = runs.resumed_config(_in_its_folder(trial, earlier))
        if base.data.generate:
            demo_log.write_log(base.output, base.data.generate)
        _preprocess(base, [trial.config for trial in trials])

        failed = []
        for number, trial in enumerate(trials, 1):
            point = " ".join(f"{key}={value}" for key, value in trial.point.items())
            log.info("Run %d of %d: %s", number, len(trials), point)
            try:
                if not runs.finished_metrics(trial.config, datasets.open_dataset(trial.config)):
                    launch(RankTask("train", trial.config))
            except JobError as error:
                log.warning("That run failed: %s", error)
                failed.append(trial.config.output)
        _tabulate(base, trials, failed)
    if failed:
        raise JobError(f"{len(failed)} of the {len(trials)} runs failed, and are not in the table.")


def _folder_name(point: grid.Point) -> str:
    words = "_".join(f"{key.rsplit('.', 1)[-1]}={value}" for key, value in point.items())
    name = re.sub(r"[^\w.=]+", "-", words)[:80]
    return f"{name}-{storage.fingerprint(point)[:6]}"


def _dataset_name(config: Config) -> str:
    """Runs with the same features share a dataset."""
    settings = datasets.dataset_settings(config)
    start = [config.train.start_from] if config.train.start_from else []
    return storage.fingerprint([settings, datasets.sources(config.data), *start])


def _in_its_folder(trial: Trial, earlier: list[Record]) -> Config:
    """Another grid may have trained the same settings under another name."""
    wanted = Record.of(trial.config, trial.point)
    folders = [record.folder for record in earlier if record.stands_for(wanted)]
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


def _tabulate(base: Config, trials: list[Trial], failed: list[str]) -> None:
    records = {record.folder: record for record in stored_records(base.output)}
    records |= {trial.config.output: Record.of(trial.config, trial.point) for trial in trials}
    finished = [
        (record, metrics)
        for record in records.values()
        if record.folder not in failed and (metrics := record.metrics())
    ]
    if not finished:
        return
    wanted = [*table.earlier_keys(base.output), *(key for trial in trials for key in trial.point)]
    keys = table_keys([record for record, _ in finished], wanted)
    results = [
        table.Result(
            {key: record.text(key) for key in keys},
            metrics,
            f"runs/{posixpath.basename(record.folder)}",
            (RunFolder(record.folder).read_training() or {}).get("parameters"),
        )
        for record, metrics in finished
    ]
    text, best = table.write_results(base.output, results, base.train.monitor)
    log.info("\n%s", text)
    log.info("The best run is in %s", storage.join(base.output, best["folder"]))
    log.info(
        "The table and the plots are in %s: results.csv, results.md, results.png and factors.png",
        base.output,
    )
