"""Trains a sweep's unfinished runs, and ranks all the runs in its folder.

A run is identified by its settings, not by the grid that asked for it, so a later sweep with
another grid reuses it.
"""

import dataclasses
import json
import logging
import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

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
from xdeepfm.pipelines.experiments import plots, space, table
from xdeepfm.pipelines.experiments.space import Point
from xdeepfm.pipelines.preprocess import demo_log
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.resume import datasets, runs
from xdeepfm.pipelines.resume.datasets import with_stored_split
from xdeepfm.pipelines.resume.schedule import Cutoffs
from xdeepfm.pipelines.storage.lock import Lock
from xdeepfm.pipelines.training.distributed.launch import RankTask, launch

log = logging.getLogger(__name__)
_RESULT_SECTIONS = ("seed", "data", "features", "tasks", "dataset", "model", "train")
_KEYS_WITHOUT_EFFECT = (
    "dataset.url",
    "data.ids",
    "data.max_rejected",
    "data.backfill",
    *(f"train.{key}" for key in OPERATIONAL_TRAIN_KEYS - {"epochs"}),
)


@dataclass
class PlannedRun:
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

    def stopped_early(self) -> bool:
        """Returns whether a search ended the run before its epochs or its patience did."""
        folder, train = RunFolder(self.folder), self.saved["train"]
        training, metrics = folder.read_training(), folder.read_metrics()
        if not (training and metrics):
            return False
        misses = sum(entry["step"] > metrics["best_step"] for entry in training["history"])
        return training["history"][-1]["epoch"] < train["epochs"] and misses < train["patience"]

    def parameter_count(self) -> int | None:
        training = RunFolder(self.folder).read_training()
        return training.get("parameters") if training else None


class Sweep:
    """What a grid and a search share. Each chooses its own runs, in `_train_all`."""

    def __init__(self, source: str, overrides: Sequence[str]) -> None:
        self._source = source
        self._fixed, varied = space.split_overrides(overrides)
        first = space.as_overrides(space.first_point(varied))
        self.base = load_config(source, [*self._fixed, *first])
        storage.configure(self.base.storage)
        self.grids = space.read_grids(self.base.sweep, self._fixed, varied)
        self.runs: list[PlannedRun] = []
        self.failed: list[str] = []  # the folders of the runs that failed
        self._earlier: list[SavedRun] = []
        self._preprocessed: set[tuple[str, str | None]] = set()

    def config_at(self, point: Point) -> Config:
        return load_config(self._source, [*self._fixed, "sweep=[]", *space.as_overrides(point)])

    def run(self, export: Callable[[Config], object]) -> None:
        """Trains the unfinished runs, writes the results, and calls `export` for the best run."""
        output = self.base.output
        owned.SWEEP.take(output)
        with Lock(output, "sweep"):
            self._earlier = _saved_runs(output)
            if self.base.data.generate:
                demo_log.write_log(output, self.base.data.generate)
            self._train_all()
            if rows := _summary_rows(self.base, self.runs, self.failed):
                log.info("\n%s", table.write_tables(output, rows))
                plots.plot_settings(output, rows)
                self._report(rows)
                log.info("The best run is in %s", best := storage.join(output, rows[0].folder))
                log.info(
                    f"The table and the plots are in {output}: results.csv, results.md, "
                    "results.png and factors.png"
                )
                _export_best(best, self.runs, export)

    def _train_all(self) -> None:
        raise NotImplementedError

    def _report(self, rows: Sequence[table.SummaryRow]) -> None:
        """Shows how the score depends on each varied key."""
        raise NotImplementedError

    def _add_run(self, point: Point) -> PlannedRun:
        """Gives a point its folder and its dataset, which earlier runs may have filled."""
        base, config = self.base, self.config_at(point)
        config.output = storage.join(base.output, "runs", _folder_name(point))
        if self._earlier and not config.overwrite:  # so that all runs have the same split
            data = self._earlier[0].data()
            config = with_stored_split(config, data, None if self.runs else base.output)
        config.dataset.url = storage.join(base.dataset_url, _dataset_name(config))
        wanted = SavedRun.of(config, point)
        folders = [run.folder for run in self._earlier if run.is_same_run(wanted)]
        if folders and config.output not in folders:
            config.output = folders[0]
        self.runs.append(PlannedRun(point, runs.resumed_config(config, check_config)))
        return self.runs[-1]

    def _preprocess(self, planned: Sequence[PlannedRun]) -> None:
        with spark_on_demand(self.base.spark, needs=JobNeeds.of(self.base)) as get_spark:
            for config in (run.config for run in planned):
                needs_trees = model_spec(config.model.name).needs_trees
                key = config.dataset_url, str(config.model.trees) if needs_trees else None
                if key not in self._preprocessed:
                    preprocess(config, get_spark)
                    self._preprocessed.add(key)

    def _train(self, run: PlannedRun, cutoffs: Cutoffs = (), tolerant: bool = False) -> bool:
        """Returns False if the run failed. Unless `tolerant`, an error in its config is raised."""
        try:
            self._preprocess([run])
            stored = runs.ConfiguredRun.of(run.config, datasets.open_dataset(run.config))
            schedule = dataclasses.replace(stored.schedule, cutoffs=cutoffs)
            if not dataclasses.replace(stored, schedule=schedule).finished_metrics():
                launch(RankTask("train", run.config, cutoffs=cutoffs))
        except UserError as error:
            if not (tolerant or isinstance(error, JobError)):
                raise
            log.warning("That run failed: %s", error)
            self.failed.append(run.config.output)
            return False
        return True


class GridSweep(Sweep):
    """Trains every combination of the listed values."""

    def __init__(self, source: str, overrides: Sequence[str]) -> None:
        super().__init__(source, overrides)
        self.points = space.grid_points(self.grids)
        for point in self.points:  # Every config is checked before anything trains.
            self.config_at(point)

    def run(self, export: Callable[[Config], object]) -> None:
        super().run(export)
        if self.failed:
            raise JobError(
                f"{len(self.failed)} of the {len(self.runs)} runs failed, and are not in the table."
            )

    def _train_all(self) -> None:
        self._preprocess([self._add_run(point) for point in self.points])
        for number, run in enumerate(self.runs, 1):
            point = " ".join(space.as_overrides(run.point))
            log.info("Run %d of %d: %s", number, len(self.runs), point)
            self._train(run)

    def _report(self, rows: Sequence[table.SummaryRow]) -> None:
        plots.plot_factors(self.base.output, rows, self.base.train.monitor)


def _folder_name(point: Point) -> str:
    words = "_".join(f"{key.rsplit('.', 1)[-1]}={value}" for key, value in point.items())
    name = re.sub(r"[^\w.=]+", "-", words)[:80]
    return f"{name}-{storage.fingerprint(point)[:6]}"


def _dataset_name(config: Config) -> str:
    """Returns a name that runs with the same features share, so that they share a dataset."""
    settings = datasets.dataset_settings(config)
    start = [config.train.start_from] if config.train.start_from else []
    return storage.fingerprint([settings, datasets.sources(config.data), *start])


def _summary_rows(
    base: Config, planned: list[PlannedRun], failed: list[str]
) -> list[table.SummaryRow]:
    """Returns the table's rows, best first, for all the folder's runs that have scores."""
    saved_runs = {run.folder: run for run in _saved_runs(base.output)}
    saved_runs |= {run.config.output: SavedRun.of(run.config, run.point) for run in planned}
    finished = [
        (run, metrics)
        for run in saved_runs.values()
        if run.folder not in failed and (metrics := run.metrics())
    ]
    wanted = [*table.earlier_keys(base.output), *(key for run in planned for key in run.point)]
    keys = _table_keys([run for run, _ in finished], wanted)
    results = [
        table.Result(
            {key: run.value_text(key) for key in keys},
            metrics,
            f"runs/{posixpath.basename(run.folder)}",
            run.parameter_count(),
            run.stopped_early(),
        )
        for run, metrics in finished
    ]
    return table.summarise(results, base.train.monitor)


def _export_best(
    folder: str, planned: list[PlannedRun], export: Callable[[Config], object]
) -> None:
    """Exports the best run, so that `predict`, `compare` and `serve` find a model in its folder.

    A run of an earlier grid is not exported: its saved config lacks secrets, and may name a model
    class that the user has not named now.
    """
    run_folder, name = RunFolder(folder), posixpath.basename(folder)
    advice = f"To export it, run `xdeepfm export {run_folder.config_url}`."
    configs = {posixpath.basename(run.config.output): run.config for run in planned}
    if name not in configs:
        if Bundle.read(run_folder.model_url) is None:
            log.info("The best run belongs to an earlier sweep, and has no model yet. %s", advice)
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
