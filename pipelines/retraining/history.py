"""Removes what versions and days no longer need, so that a registry stops growing."""

from xdeepfm.configs.schema import Retrain
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import layouts
from xdeepfm.pipelines.artifacts.checkpoint import CheckpointSet
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.evaluation.quality.baseline import SAMPLED_DAYS
from xdeepfm.pipelines.storage import ownership


def prune(registry: Registry, settings: Retrain) -> None:
    with registry.switching():  # so that no rollback is choosing a version
        _prune_versions(registry, settings.keep)
    _prune_days(registry, max(settings.keep_days, settings.window))


def _prune_versions(registry: Registry, keep: int) -> None:
    """Old versions, and candidates that are old or can no longer be promoted."""
    versions, current = registry.versions(), registry.current()
    needed: set[str | None] = set(list(versions)[-keep:])
    if current:
        needed |= {current.plan.name, current.plan.parent}
    since = current.plan.date if current else ""
    names = registry.names()
    for date in sorted({name.rpartition("-")[0] for name in names})[-keep:]:
        day = registry.day(date)
        if date >= since and day and day.plan:
            needed.add(day.plan.name)
    for name in names:
        if name not in needed:
            registry.remove(name)


def _prune_days(registry: Registry, keep: int) -> None:
    dates = registry.dates()
    # A rollback may go back a few days, and those are then compared with earlier ones.
    for date in dates[-keep : -(SAMPLED_DAYS + 7)]:
        ownership.remove(registry.day_folder(date), layouts.DAY_SAMPLES)
    for date in dates[:-keep]:
        ownership.remove(registry.day_folder(date), layouts.DAY)
    logs = storage.join(registry.output, "logs")
    first = dates[-keep] if len(dates) >= keep else ""
    ownership.remove(logs, layouts.DAY_LOGS, keep=lambda name: name >= first)


def trim_refused(registry: Registry, name: str) -> None:
    """Its model, its report and the verdict stay, to be looked at."""
    ownership.remove(registry.folder(name), layouts.TRAINING_STATE)


def trim_promoted(registry: Registry, name: str, step: int) -> None:
    """Keeps only what scoring and the next warm start need."""
    for series in CheckpointSet.all_in(registry.folder(name)):
        series.remove(lambda other: other != step)
    ownership.remove(registry.folder(name), layouts.PRETRAINING)
    registry.dataset(name).remove_shards()
