"""Matches a config to the checkpoints in its output folder."""

import dataclasses
import logging
from collections.abc import Callable

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Config
from xdeepfm.configs.stored import complete, differences, with_stored_values
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.bundle import Bundle
from xdeepfm.pipelines.artifacts.checkpoint import Checkpoint, CheckpointSet
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.config import check_config
from xdeepfm.pipelines.resume import datasets
from xdeepfm.pipelines.resume.schedule import Schedule, validation_score
from xdeepfm.pipelines.resume.splits import with_stored_split
from xdeepfm.pipelines.storage import Json

log = logging.getLogger(__name__)
# These keys of `train` may change between one attempt and the next.
OPERATIONAL = {
    "nproc",
    "device",
    "epochs",
    "sharding",
    "table_sharding",
    "checkpoint",
    "timeout",
    "host_cache",
    "fused_cin",
    "cuda_graphs",
    "profile_steps",
}
FindDamage = Callable[[Checkpoint], list[str]]


def model_settings(config: Config) -> Json:
    """With the dataset, everything that decides the weights at a given step."""
    training = {k: v for k, v in dataclasses.asdict(config.train).items() if k not in OPERATIONAL}
    settings = {"seed": config.seed, "model": dataclasses.asdict(config.model), "train": training}
    if config.tasks:
        settings["task_weights"] = {name: task.weight for name, task in config.tasks.items()}
    return settings


def run_settings(config: Config, dataset: StoredDataset) -> Json:
    settings = model_settings(config)
    return {"dataset": dataset.fingerprint, **settings}


def resumed_config(config: Config) -> Config:
    """The config, with its run's stored value for each key that the user left unset.

    So a run outlives a change of defaults. With `overwrite`, the config means what it says today.
    """
    dataset = None if config.overwrite else StoredDataset.read(config.dataset_url)
    if dataset is None:
        return config
    config = with_stored_split(config, dataset.data, f"The dataset at {config.dataset_url}")
    dataset_values = complete({k: dataset.settings[k] for k in ("data", "features", "dataset")})
    for key in datasets.NOT_STORED:
        del dataset_values["data"][key]
    del dataset_values["dataset"]["url"]
    split = dataclasses.asdict(config.data.effective_split)  # whose nulls stand for values
    stored_split = dataset_values["data"]["split"]
    dataset_values["data"]["split"] = {k: v for k, v in stored_split.items() if v != split[k]}

    choices = []
    for checkpoint in reversed(_newest_checkpoints(config.output).values()):
        values = {key: _stored_settings(checkpoint)[key] for key in ("seed", "model", "train")}
        resumed, kept = with_stored_values(config, values | dataset_values)
        settings = datasets.dataset_settings(resumed)
        if settings == dataset.settings and not _conflicts(checkpoint, resumed, dataset):
            choices.append((resumed, kept))
    resumed, kept = min(choices, key=lambda choice: len(choice[1]), default=(config, []))
    if not kept:
        return config
    check_config(resumed)
    log.warning(
        "The run at %s keeps its own %s, which the config leaves unset. With overwrite=true it is "
        "trained again with the defaults.",
        config.output,
        ", ".join(kept),
    )
    return resumed


def is_trained_on(output: str, dataset: StoredDataset) -> bool:
    newest = _newest_checkpoints(output).values()
    return any(checkpoint.settings["dataset"] == dataset.fingerprint for checkpoint in newest)


def matching_checkpoints(config: Config, dataset: StoredDataset) -> CheckpointSet | None:
    """The checkpoints that this config made, or can continue from."""
    for series, checkpoint in _newest_checkpoints(config.output).items():
        if not _conflicts(checkpoint, config, dataset):
            return series
    return None


def checkpoints_to_train(config: Config, dataset: StoredDataset) -> CheckpointSet:
    """The checkpoints to continue, or a place for new ones, beside any that they will replace."""
    if series := matching_checkpoints(config, dataset):
        return series
    if Registry(config.output).current_name():
        raise UserError(
            f"{config.output} holds the versions of `xdeepfm retrain`, which would hide this run's "
            "model. Choose another output."
        )
    if not config.overwrite:
        _refuse_other_runs(config, dataset)
    return next_checkpoint_set(config.output)


def next_checkpoint_set(output: str) -> CheckpointSet:
    newest = CheckpointSet.all_in(output)[0]
    return CheckpointSet(output, newest.generation + 1) if newest.checkpoints() else newest


def trained_checkpoints(config: Config, dataset: StoredDataset) -> CheckpointSet:
    """The checkpoints to evaluate or export."""
    series = matching_checkpoints(config, dataset)
    if series is None:
        _refuse_other_runs(config, dataset)
        raise _not_validated(config.output)
    return series


def require_best(
    output: str, checkpoints: list[Checkpoint], monitor: str, find_damage: FindDamage
) -> Checkpoint:
    best = find_best(checkpoints, monitor, find_damage)
    if best is None:
        raise _not_validated(output)
    return best


def find_best(
    checkpoints: list[Checkpoint], monitor: str, find_damage: FindDamage
) -> Checkpoint | None:
    """Of a series, newest first: its best, or else the whole one with the best validation score."""
    if not checkpoints:
        return None
    progress = checkpoints[0].progress
    scores = {entry["step"]: validation_score(entry, monitor) for entry in progress.history}
    validated = [checkpoint for checkpoint in checkpoints if checkpoint.step in scores]
    validated.sort(key=lambda c: (c.step != progress.best_step, -scores[c.step], c.step))
    for checkpoint in validated:
        if find_damage(checkpoint):
            continue
        if checkpoint.step != progress.best_step:
            log.warning(
                f"The best checkpoint, of step {progress.best_step:,}, is damaged or gone. The "
                f"best of the others is {checkpoint.url}"
            )
        return checkpoint
    return None


def last_of_finished(config: Config, dataset: StoredDataset) -> Checkpoint | None:
    """The run's last checkpoint, if its training is done."""
    series = matching_checkpoints(config, dataset)
    if series is None:
        return None
    last = series.checkpoints()[0]
    schedule = Schedule(config.train, dataset.splits["train"].rows)
    return last if schedule.is_finished(last.progress) else None


def finished_metrics(config: Config, dataset: StoredDataset) -> Json | None:
    """The run's metrics, if its training and its evaluation are both done."""
    last = last_of_finished(config, dataset)
    if last is None:
        return None
    folder = RunFolder(config.output)
    metrics, training = folder.read_metrics(last.run), folder.read_training(last.run)
    # A run that was given more epochs still has the files of its first ending.
    ended_here = training is not None and training["history"] == last.progress.history
    return metrics if ended_here else None


def _newest_checkpoints(output: str) -> dict[CheckpointSet, Checkpoint]:
    """Of each series that has any, newest series first."""
    found = {series: series.checkpoints() for series in CheckpointSet.all_in(output)}
    return {series: checkpoints[0] for series, checkpoints in found.items() if checkpoints}


def _stored_settings(checkpoint: Checkpoint) -> Json:
    settings = complete(checkpoint.settings)
    settings["train"] = {k: v for k, v in settings["train"].items() if k not in OPERATIONAL}
    return settings


def _conflicts(checkpoint: Checkpoint, config: Config, dataset: StoredDataset) -> list[str]:
    """Why this config cannot continue from the checkpoint."""
    if reasons := differences(_stored_settings(checkpoint), run_settings(config, dataset)):
        return reasons
    schedule = Schedule(config.train, dataset.splits["train"].rows)
    if checkpoint.step > schedule.last_step:
        epochs = checkpoint.step / schedule.steps_per_epoch
        return [
            f"it has trained for {epochs:.3g} epochs, and train.epochs is {config.train.epochs}"
        ]
    return []


def _refuse_other_runs(config: Config, dataset: StoredDataset) -> None:
    reasons = []
    if others := list(_newest_checkpoints(config.output).values()):
        reasons = _conflicts(others[-1], config, dataset)
    elif bundle := Bundle.read(RunFolder(config.output).model_url):
        is_same_run = bundle.source["run"] == storage.fingerprint(run_settings(config, dataset))
        reasons = [] if is_same_run else ["its model was trained with other settings"]
    if reasons:
        raise UserError(
            f"The run at {config.output} does not match the config: {'; '.join(reasons[:4])}. "
            "Choose another output, or train again with overwrite=true."
        )


def _not_validated(output: str) -> UserError:
    return UserError(
        f"There is no validated checkpoint in {output} that is whole. Run `xdeepfm train` first."
    )
