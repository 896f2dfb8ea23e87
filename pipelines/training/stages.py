"""Runs the training and evaluation stages on each rank. The loop itself is in trainer.py."""

import contextlib
import dataclasses
import logging
import os
import resource
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.models import model_spec
from xdeepfm.configs.schema import Config, Model, Tower, Train
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.artifacts.bundle import Bundle
from xdeepfm.pipelines.artifacts.checkpoint import Checkpoint, CheckpointSet, Progress
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.results import RunMetrics
from xdeepfm.pipelines.artifacts.run import RunFolder, TrainingRecord
from xdeepfm.pipelines.artifacts.usage import TrainingUsage
from xdeepfm.pipelines.artifacts.versions import Parent
from xdeepfm.pipelines.config import check_config
from xdeepfm.pipelines.features.forest import open_forest
from xdeepfm.pipelines.networks.build import network_for
from xdeepfm.pipelines.resume import runs, warm_start
from xdeepfm.pipelines.resume.datasets import locked_dataset, mismatch
from xdeepfm.pipelines.resume.schedule import Cutoffs, Schedule
from xdeepfm.pipelines.storage import DamagedError
from xdeepfm.pipelines.storage.lock import Lock
from xdeepfm.pipelines.tracking.tracker import Tracker, require_client
from xdeepfm.pipelines.training import memory, start, trainer
from xdeepfm.pipelines.training.data import hiding
from xdeepfm.pipelines.training.data.batch import Batches
from xdeepfm.pipelines.training.distributed import limits, sharding
from xdeepfm.pipelines.training.distributed.ranks import Ranks
from xdeepfm.pipelines.training.distributed.sharded_model import ShardedModel
from xdeepfm.pipelines.training.evaluate import evaluate_run, find_warnings
from xdeepfm.pipelines.training.monitor import (
    Curves,
    Monitor,
    describe_model,
    profiled,
)
from xdeepfm.pipelines.training.saver import CheckpointSaver
from xdeepfm.pipelines.training.warm_start import start_warm

log = logging.getLogger(__name__)


class Stopwatch:
    """Times the parts of a stage, one after another."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._since = time.perf_counter()

    def lap(self, name: str, excluded: float = 0) -> None:
        """Ends a part, unless it has ended before."""
        if name not in self.seconds:
            now = time.perf_counter()
            self.seconds[name], self._since = max(0, now - self._since - excluded), now


@dataclass
class Trained:
    model: ShardedModel
    batches: Batches
    checkpoint_set: CheckpointSet
    best: Checkpoint
    last: Progress
    record: TrainingRecord
    watch: Stopwatch


def never() -> bool:
    return False


def train(
    config: Config,
    ranks: Ranks,
    stop_requested: Callable[[], bool] = never,
    parent: Parent | None = None,
    cutoffs: Cutoffs = (),
) -> RunMetrics:
    """Trains, or continues to, and evaluates the best checkpoint. A parent gives a warm start."""
    importing = time.process_time()  # a rank has done little else so far
    config = ranks.from_leader(lambda: runs.resumed_config(config, check_config))
    lock = Lock(config.output)
    with contextlib.ExitStack() as held:
        dataset = ranks.from_leader(lambda: held.enter_context(locked_dataset(config)))
        ranks.from_leader(lambda: owned.RUN.take(config.output))
        held.callback(lock.close)
        ranks.from_leader(lock.acquire)

        ranks.from_leader(lambda: require_client(config))
        tracker = None
        if config.mlflow.uri and ranks.is_leader:
            run = storage.fingerprint(runs.ConfiguredRun.of(config, dataset).settings)
            tracker = held.enter_context(Tracker(config, run).running())

        trained = _train(config, dataset, ranks, lock, stop_requested, parent, tracker, cutoffs)
        _load(trained.model, trained.best)
        trained.watch.lap("loading")
        metrics = _evaluate(trained.model, trained.batches, trained.best, trained.last, config)
        trained.watch.lap("evaluating")
        if "finishing" in trained.watch.seconds:  # it has taken steps
            trained.watch.seconds["starting"] += importing
            trained.record["usage"] = _usage(trained.model, config.train, trained.watch.seconds)

        def finish() -> None:
            lock.check()
            _write_metrics(config.output, metrics, trained.best)
            _replace_earlier_training(config, trained)

        ranks.from_leader(finish)
        if tracker:
            tracker.follow(trained.last)
            tracker.metrics = metrics
    return metrics


def evaluate(config: Config, ranks: Ranks) -> RunMetrics:
    config = ranks.from_leader(lambda: runs.resumed_config(config, check_config))
    with contextlib.ExitStack() as held:
        dataset = ranks.from_leader(lambda: held.enter_context(locked_dataset(config)))
        checkpoint_set = ranks.from_leader(
            lambda: runs.ConfiguredRun.of(config, dataset).trained_checkpoints()
        )
        ranks.from_leader(lambda: owned.RUN.take(config.output))
        checkpoints = ranks.from_leader(checkpoint_set.checkpoints)
        best = runs.require_best(
            config.output, checkpoints, config.train.monitor, start.DamageFinder(ranks)
        )
        model, batches = build_model(config, dataset, ranks, best.progress)
        _load(model, best)
        metrics = _evaluate(model, batches, best, checkpoints[0].progress, config)
        ranks.from_leader(lambda: _write_metrics(config.output, metrics, best))
    return metrics


def build_model(
    config: Config, dataset: StoredDataset, ranks: Ranks, progress: Progress
) -> tuple[ShardedModel, Batches]:
    """Returns a model whose tables are not yet filled, and the batches that it reads."""
    network = network_for(config, dataset)
    forest = open_forest(config.model, dataset)
    batches = Batches(dataset, network, forest, config.train.batch_size, config.seed, ranks)
    batches.hidden = hiding.shares(config.train, dataset)
    return ShardedModel(network, config.train, config.seed, batches, progress), batches


def _train(
    config: Config,
    dataset: StoredDataset,
    ranks: Ranks,
    lock: Lock,
    stop_requested: Callable[[], bool],
    parent: Parent | None,
    tracker: Tracker | None = None,
    cutoffs: Cutoffs = (),
) -> Trained:
    if not dataset.splits["train"].weight:  # only a dataset of format version 1 can be so
        raise UserError(f"Every training row has the weight 0 in {dataset.data.weight!r}.")
    room = limits.USABLE * min(ranks.gather(limits.rank_bytes(sharding.topology_of(ranks))))
    memory.refuse_large_towers(lambda: network_for(config, dataset), config.train, room)
    schedule = Schedule(config.train, dataset.splits["train"].rows, cutoffs=cutoffs)
    checkpoint_set = ranks.from_leader(
        lambda: runs.ConfiguredRun.of(config, dataset).checkpoints_to_train()
    )
    last = start.checkpoint_to_resume(checkpoint_set, config.train.monitor, ranks)
    if last is None:  # any checkpoints are damaged, and stay until new ones replace them
        checkpoint_set = ranks.from_leader(lambda: runs.next_checkpoint_set(config.output))
    if (
        checkpoint_set.generation == 1
    ):  # or else the earlier training's config stays until this one ends
        ranks.from_leader(lambda: RunFolder(config.output).write_config(config))

    network = network_for(config, dataset)
    if config.train.start_from and not (last or parent):
        parent = ranks.from_leader(lambda: _named_parent(config, dataset))
    progress = last.progress if last else _first_progress(parent)
    memory.advise(
        config.model.name, network, config.train, dataset, ranks.size, progress.earlier_rows
    )
    pretrained = None
    if not (last or parent) and (first := model_spec(config.model.name).pretrained_by):
        fields = [field.name for field in network.tower_groups["deep"].fields]
        pretrained = _pretrain(first, fields, config, dataset, ranks, lock, stop_requested)

    watch = Stopwatch()
    model, batches = build_model(config, dataset, ranks, progress)
    watch.lap("starting")
    progress.fused = model.fused
    if schedule.is_finished(progress):
        log.info("Training at %s has already finished.", config.output)
    else:
        log.info("Training %s.", describe_model(config.model.name, model))
        if batches.hidden:
            shares = (f"{share:.0%} of {name}" for name, share in batches.hidden.items())
            log.info("To learn what a new id is like, it hides %s.", ", ".join(shares))
        if last:
            log.info(f"Continuing from step {last.step:,}.")
            start.resume(model, last)
        elif parent:
            _require_whole(parent.checkpoint, ranks)
            start_warm(model, parent, progress, dataset, config)
        else:
            start.start_cold(model, dataset, config.seed)
            if pretrained:
                start.copy_tables(model, pretrained)
        ranks.wait_for_slowest()
        watch.lap("filling")

    curves = Curves(checkpoint_set.folder("tensorboard"))
    ranks.from_leader(lambda: _remove_after(progress.step, checkpoint_set, curves))
    if not schedule.is_finished(progress):
        settings = runs.ConfiguredRun.of(config, dataset).settings
        saver = CheckpointSaver(checkpoint_set, settings, config.train.checkpoint, ranks, lock)
        earlier = _loop_seconds(progress)
        with profiled(config.output, config.train.profile_steps, ranks.rank) as profile_step:

            def step_taken() -> None:
                watch.lap("first_step")
                profile_step()

            monitor = Monitor(schedule, progress, curves, step_taken, ranks.is_leader, tracker)
            with contextlib.closing(monitor):
                trainer.fit(model, batches, schedule, progress, monitor, saver, stop_requested)
        after_first_step = _loop_seconds(progress) - earlier - watch.seconds["first_step"]
        watch.lap("finishing", excluded=after_first_step)

    checkpoints = ranks.from_leader(checkpoint_set.checkpoints)
    best = next(each for each in checkpoints if each.step == progress.best_step)
    record = _record(model, schedule, progress)
    return Trained(model, batches, checkpoint_set, best, progress, record, watch)


def _loop_seconds(progress: Progress) -> float:
    return sum(progress.seconds.get(name, 0) for name in ("training", "validating", "saving"))


def _named_parent(config: Config, dataset: StoredDataset) -> Parent:
    earlier = warm_start.open_start_model(config)
    if dataset.parent != earlier.dataset.fingerprint:
        raise mismatch(config.dataset_url, ["its ids are not those of train.start_from"])
    log.info("Starting from the weights of %s.", config.train.start_from)
    return earlier.as_parent()


def _first_progress(parent: Parent | None) -> Progress:
    if parent is None:
        return Progress()
    earlier = parent.checkpoint.progress
    return Progress(earlier_steps=earlier.earlier_steps + earlier.step, earlier_rows=parent.rows)


def _require_whole(checkpoint: Checkpoint, ranks: Ranks) -> None:
    if damaged := start.DamageFinder(ranks)(checkpoint):
        raise checkpoint.damage_error(damaged[0])


def _remove_after(step: int, checkpoint_set: CheckpointSet, curves: Curves) -> None:
    """Removes the checkpoints after the starting step, which are partial or damaged."""
    checkpoint_set.remove(lambda other: other > step)
    curves.forget_after(step)


def _pretrain(
    name: str,
    fields: list[str],
    config: Config,
    dataset: StoredDataset,
    ranks: Ranks,
    lock: Lock,
    stop_requested: Callable[[], bool],
) -> Checkpoint:
    """Trains another model on the same fields, in a folder of its name."""
    model = Model(name, config.model.dim)
    for option in model_spec(name).options:
        if isinstance(tower := getattr(model, option), Tower):
            tower.fields = fields
    first = dataclasses.replace(
        config,
        output=storage.join(config.output, name),
        overwrite=True,
        dataset=dataclasses.replace(config.dataset, url=config.dataset_url),
        model=model,
    )
    ranks.from_leader(lambda: owned.RUN.take(first.output))
    trained = _train(first, dataset, ranks, lock, stop_requested, parent=None)
    ranks.from_leader(lambda: _replace_earlier_training(first, trained))
    return trained.best


def _load(model: ShardedModel, best: Checkpoint) -> None:
    start.resume(model, best)
    model.ranks.wait_for_slowest()


def _evaluate(
    model: ShardedModel, batches: Batches, best: Checkpoint, last: Progress, config: Config
) -> RunMetrics:
    epoch = best.step / batches.steps("train")
    results = evaluate_run(model, batches, config, epoch)
    warnings = model.ranks.from_leader(
        lambda: find_warnings(batches.dataset, results, config.train, last)
    )
    summary = {"best_step": best.step, "best_epoch": epoch, "warnings": warnings}
    return cast(RunMetrics, results | summary)


def _write_metrics(output: str, metrics: RunMetrics, best: Checkpoint) -> None:
    """Writes metrics.json, and keeps the importance that an export measured for these weights."""
    folder = RunFolder(output)
    with contextlib.suppress(DamagedError):  # training again is the remedy for a damaged file
        earlier = folder.read_metrics(best.run)
        if earlier and earlier["best_step"] == best.step and "importance" in earlier:
            metrics = metrics | {"importance": earlier["importance"]}
    folder.write_metrics(metrics, best.run)


def _record(model: ShardedModel, schedule: Schedule, progress: Progress) -> TrainingRecord:
    return {
        "ranks": model.ranks.size,
        "device": model.ranks.device.type,
        "precision": model.precision,
        "fused": model.fused,
        "cuda_graphs": model.graphed,
        "parameters": sum(model.count_weights()),
        "steps_per_epoch": schedule.steps_per_epoch,
        "curve": progress.curve,
        "seconds": progress.seconds,
        "history": progress.history,
        "plan": model.placement,
    }


def _usage(model: ShardedModel, train: Train, seconds: dict[str, float]) -> TrainingUsage:
    ranks, on_gpu = model.ranks, model.ranks.device.type == "cuda"
    held = limits.table_memory(model.placement, model.network, train, ranks.size)
    return {
        "device_name": torch.cuda.get_device_name(ranks.device) if on_gpu else "CPU",
        "ranks_per_node": int(os.environ["LOCAL_WORLD_SIZE"]),
        "threads": torch.get_num_threads(),
        "peak_bytes": 1024 * max(ranks.gather(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)),
        "table_bytes": int(held.max()),
        "seconds": seconds,
    }


def _replace_earlier_training(config: Config, trained: Trained) -> None:
    """Replaces an earlier training's files with this finished one's.

    The bundle stays until an export.
    """
    folder, best = RunFolder(config.output), trained.best
    with contextlib.suppress(DamagedError):  # a run that had finished has measured nothing new
        if (earlier := folder.read_training(best.run)) and "usage" in earlier:
            trained.record.setdefault("usage", earlier["usage"])
    folder.write_training(trained.record, best.run)
    folder.write_config(config)
    trained.checkpoint_set.remove_earlier_generations()
    bundle = Bundle.read(folder.model_url)
    if bundle and (bundle.source["run"], bundle.source["step"]) != (best.run, best.step):
        log.info("The model at %s is the earlier one until this one is exported.", bundle.url)
