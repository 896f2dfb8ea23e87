"""Finds the checkpoints that belong to a config, and explains why any others do not match it."""

import dataclasses
import logging
from collections.abc import Callable
from dataclasses import dataclass

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import OPERATIONAL_TRAIN_KEYS, Config, Data
from xdeepfm.configs.stored import differences, with_stored_defaults, with_stored_values
from xdeepfm.configs.syntax import Tree, merged
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.bundle import Bundle
from xdeepfm.pipelines.artifacts.checkpoint import (
    Checkpoint,
    CheckpointSet,
    ModelSettings,
    RunSettings,
)
from xdeepfm.pipelines.artifacts.dataset import DatasetSettings, StoredDataset
from xdeepfm.pipelines.artifacts.results import RunMetrics
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.resume.datasets import (
    REASONS_SHOWN,
    UNSTORED_DATA_KEYS,
    dataset_settings,
    with_stored_split,
    without_keys,
)
from xdeepfm.pipelines.resume.schedule import Schedule, validation_score

log = logging.getLogger(__name__)
FindDamage = Callable[[Checkpoint], list[str]]  # returns the names of the damaged files


def model_settings(config: Config) -> ModelSettings:
    settings: ModelSettings = {
        "seed": config.seed,
        "model": dataclasses.asdict(config.model),
        "train": without_keys(dataclasses.asdict(config.train), *OPERATIONAL_TRAIN_KEYS),
    }
    if config.tasks:
        settings["task_weights"] = {name: task.weight for name, task in config.tasks.items()}
    if config.widths:
        settings["widths"] = config.widths
    return settings


@dataclass(frozen=True)
class ConfiguredRun:
    """The training run that a config describes, to be matched with what its output folder holds."""

    output: str
    overwrite: bool
    settings: RunSettings
    schedule: Schedule

    @classmethod
    def of(cls, config: Config, dataset: StoredDataset) -> "ConfiguredRun":
        settings: RunSettings = {"dataset": dataset.fingerprint, **model_settings(config)}
        schedule = Schedule(config.train, dataset.splits["train"].rows)
        return cls(config.output, config.overwrite, settings, schedule)

    def checkpoints_to_train(self) -> CheckpointSet:
        """Returns the set to continue, or an empty set beside any that this run will replace."""
        if checkpoint_set := self._matching_set():
            return checkpoint_set
        if Registry(self.output).current_name():
            raise UserError(
                f"{self.output} holds the versions of `xdeepfm retrain`, which would hide this "
                "run's model. Choose another output."
            )
        if not self.overwrite:
            self._refuse_other_runs()
        return next_checkpoint_set(self.output)

    def trained_checkpoints(self) -> CheckpointSet:
        """Returns the set to evaluate or export, and raises UserError if there is none."""
        checkpoint_set = self._matching_set()
        if checkpoint_set is None:
            self._refuse_other_runs()
            raise _no_validated_checkpoint(self.output)
        return checkpoint_set

    def final_checkpoint(self) -> Checkpoint | None:
        """Returns the last checkpoint if training has finished, and None otherwise."""
        checkpoint_set = self._matching_set()
        if checkpoint_set is None:
            return None
        last = checkpoint_set.checkpoints()[0]
        return last if self.schedule.is_finished(last.progress) else None

    def finished_metrics(self) -> RunMetrics | None:
        """Returns the metrics if both training and evaluation have finished, and None otherwise."""
        last = self.final_checkpoint()
        if last is None:
            return None
        folder = RunFolder(self.output)
        metrics, training = folder.read_metrics(last.run), folder.read_training(last.run)
        # A run that was given more epochs still has the results from when it first finished.
        is_up_to_date = training is not None and training["history"] == last.progress.history
        return metrics if is_up_to_date else None

    def conflicts(self, checkpoint: Checkpoint) -> list[str]:
        """Returns the reasons why this run cannot continue from a checkpoint."""
        stored = _stored_run_settings(checkpoint)
        if reasons := differences(_by_config_key(stored), _by_config_key(dict(self.settings))):
            return reasons
        if checkpoint.step > self.schedule.last_step:
            epochs = checkpoint.step / self.schedule.steps_per_epoch
            limit = self.schedule.train.epochs
            return [f"it has trained for {epochs:.3g} epochs, and train.epochs is {limit}"]
        return []

    def _matching_set(self) -> CheckpointSet | None:
        for checkpoint_set, checkpoint in _newest_checkpoints(self.output).items():
            if not self.conflicts(checkpoint):
                return checkpoint_set
        return None

    def _refuse_other_runs(self) -> None:
        reasons = []
        if others := list(_newest_checkpoints(self.output).values()):
            reasons = self.conflicts(others[-1])
        elif bundle := Bundle.read(RunFolder(self.output).model_url):
            is_same_run = bundle.source["run"] == storage.fingerprint(self.settings)
            reasons = [] if is_same_run else ["its model was trained with other settings"]
        if reasons:
            shown = "; ".join(reasons[:REASONS_SHOWN])
            raise UserError(
                f"The run at {self.output} does not match the config: {shown}. "
                "Choose another output, or train again with overwrite=true."
            )


def resumed_config(config: Config, check: Callable[[Config], None]) -> Config:
    """Returns the config with the stored run's value for each key that the user left unset.

    This lets a run continue after a release has changed a default. With `overwrite`, the current
    defaults apply. `check` validates the result if any stored value was taken.
    """
    dataset = None if config.overwrite else StoredDataset.read(config.dataset_url)
    if dataset is None:
        return config
    config = with_stored_split(config, dataset.data, f"The dataset at {config.dataset_url}")
    dataset_values = _stored_dataset_values(dataset.settings, config.data)

    # The folder may hold several runs. Take the matching one that needs the fewest stored values.
    matches = []
    for checkpoint in reversed(_newest_checkpoints(config.output).values()):
        stored = _stored_run_settings(checkpoint)
        run_values = {key: stored[key] for key in ("seed", "model", "train")}
        widths = {name: {"dim": dim} for name, dim in stored.get("widths", {}).items()}
        values = merged(run_values | dataset_values, {"features": widths})
        resumed, kept = with_stored_values(config, values)
        is_same_dataset = dataset_settings(resumed) == dataset.settings
        if is_same_dataset and not ConfiguredRun.of(resumed, dataset).conflicts(checkpoint):
            matches.append((resumed, kept))
    resumed, kept = min(matches, key=lambda match: len(match[1]), default=(config, []))
    if not kept:
        return config
    check(resumed)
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


def next_checkpoint_set(output: str) -> CheckpointSet:
    """Returns a set that holds no checkpoint yet."""
    newest = CheckpointSet.all_in(output)[0]
    return CheckpointSet(output, newest.generation + 1) if newest.checkpoints() else newest


def find_best(
    checkpoints: list[Checkpoint], monitor: str, find_damage: FindDamage
) -> Checkpoint | None:
    """Returns the best of a run's checkpoints, which are given newest first.

    If the best one is damaged or gone, it returns the intact one with the best validation score.
    """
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


def require_best(
    output: str, checkpoints: list[Checkpoint], monitor: str, find_damage: FindDamage
) -> Checkpoint:
    best = find_best(checkpoints, monitor, find_damage)
    if best is None:
        raise _no_validated_checkpoint(output)
    return best


def _newest_checkpoints(output: str) -> dict[CheckpointSet, Checkpoint]:
    """Returns the newest checkpoint of each set that has any, with the newest set first."""
    found = {each: each.checkpoints() for each in CheckpointSet.all_in(output)}
    return {each: checkpoints[0] for each, checkpoints in found.items() if checkpoints}


def _stored_run_settings(checkpoint: Checkpoint) -> Tree:
    """Returns a checkpoint's settings, with the keys that were added since it was written."""
    settings = with_stored_defaults(checkpoint.settings)
    settings["train"] = without_keys(settings["train"], *OPERATIONAL_TRAIN_KEYS)
    return settings


def _by_config_key(settings: Tree) -> Tree:
    """Returns a run's settings with the widths under the keys that a config has for them."""
    widths = {f"features.{name}.dim": dim for name, dim in settings.get("widths", {}).items()}
    return without_keys(settings, "widths") | widths


def _stored_dataset_values(settings: DatasetSettings, data: Data) -> Tree:
    """Returns a dataset's settings as config sections, for a resumed config to take values from."""
    values = with_stored_defaults(settings)
    # A null in `data.split` stands for an effective value, so it must stay null where that agrees.
    effective = dataclasses.asdict(data.effective_split)
    split = {
        key: value for key, value in values["data"]["split"].items() if value != effective[key]
    }
    return {
        "data": without_keys(values["data"], *UNSTORED_DATA_KEYS) | {"split": split},
        "features": values["features"],
        "dataset": without_keys(values["dataset"], "url"),
    }


def _no_validated_checkpoint(output: str) -> UserError:
    return UserError(
        f"There is no validated checkpoint in {output} that is intact. Run `xdeepfm train` first."
    )
