"""Manages the versions that retraining has made: rolls back, and removes what is not needed."""

import contextlib
import logging
from collections.abc import Collection

from xdeepfm.configs.errors import UserError, nearest
from xdeepfm.configs.schema import Retrain
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.artifacts.bundle import find_bundle
from xdeepfm.pipelines.artifacts.checkpoint import CheckpointSet
from xdeepfm.pipelines.artifacts.lookups import StoredLookups, folder_in
from xdeepfm.pipelines.artifacts.versions import PROMOTED, Registry
from xdeepfm.pipelines.evaluation.quality.baseline import SAMPLED_DAYS
from xdeepfm.pipelines.retraining import status
from xdeepfm.pipelines.scoring import preflight
from xdeepfm.pipelines.storage import DamagedError, ownership

log = logging.getLogger(__name__)
# Value samples are kept this many days longer, since a rollback may go back to days that need them.
ROLLBACK_DAYS = 7


def rollback(
    registry: Registry, name: str | None, allow: Collection[str] = (), force: bool = False
) -> str:
    """Makes a version current, by default the current version's parent, and returns its name.

    This does not wait for a run that is under way: that run notices, and promotes nothing. With a
    `name`, it works even if the pointer to the current version is damaged.
    """
    if not registry.names():
        raise status.no_versions(registry.output)
    with registry.switching() as lock:
        versions = registry.versions()
        if not versions:
            raise status.no_versions(registry.output)
        if name is None and (current := registry.current()):
            name = current.plan.parent
        if name is None:
            raise UserError(
                "There is no version before the current one to go back to. Name one with --to."
            )
        if name not in versions:
            raise UserError(
                f"There is no version {name!r} in {registry.output}. {nearest(name, versions)}"
            )
        _check_before_serving(registry, name, allow, force)
        with contextlib.suppress(DamagedError):
            _finish_interrupted_promotion(registry)
        lock.check()
        registry.make_current(name, is_rollback=name != list(versions)[-1])
    try:
        status.publish(registry)
    except UserError as error:  # if the command failed, it would be repeated and go back twice
        log.warning("The status files are out of date. %s", error)
    return name


def _check_before_serving(
    registry: Registry, name: str, allow: Collection[str], force: bool
) -> None:
    try:
        bundle = find_bundle(registry.folder(name))
        faults = preflight.model_faults(bundle, allow)
    except UserError as error:
        raise type(error)(f"{name} cannot score, so the current version stays. {error}") from None
    if bundle.lookups.joined:
        faults += preflight.dropped_columns(bundle, StoredLookups.read(folder_in(registry.output)))
    preflight.refuse_faults(
        faults, f"The rollback to {name}", "To serve it anyway, add --force.", force
    )


def _finish_interrupted_promotion(registry: Registry) -> None:
    """Records the outcome of a run that was killed just after it made its version current.

    Otherwise that run, when restarted, would promote its version again and undo the rollback.
    """
    name = registry.current_name()
    day = registry.day(_date_of(name)) if name else None
    if day and day.plan and day.plan.name == name and day.outcome is None:
        day.outcome = PROMOTED
        registry.write_day(day)


def prune(registry: Registry, settings: Retrain) -> None:
    """Removes old versions, candidates and days, so that the output stops growing."""
    with registry.switching():  # so that no rollback is choosing a version
        _prune_versions(registry, settings.keep)
    _prune_days(registry, max(settings.keep_days, settings.window))


def _prune_versions(registry: Registry, keep: int) -> None:
    """Removes old versions, and candidates that are old or can no longer be promoted."""
    versions, current = registry.versions(), registry.current()
    needed: set[str | None] = set(list(versions)[-keep:])
    if current:
        needed |= {current.plan.name, current.plan.parent}
    current_date = current.plan.date if current else ""
    names = registry.names()
    for date in sorted(set(map(_date_of, names)))[-keep:]:
        day = registry.day(date)
        if date >= current_date and day and day.plan:
            needed.add(day.plan.name)
    for name in names:
        if name not in needed:
            registry.remove(name)


def _prune_days(registry: Registry, keep: int) -> None:
    dates = registry.dates()
    for date in dates[-keep : -(SAMPLED_DAYS + ROLLBACK_DAYS)]:
        ownership.remove(registry.day_folder(date), owned.DAY_SAMPLES)
    for date in dates[:-keep]:
        ownership.remove(registry.day_folder(date), owned.DAY)
    logs = storage.join(registry.output, "logs")
    first_kept = dates[-keep] if len(dates) >= keep else ""
    ownership.remove(logs, owned.DAY_LOGS, keep=lambda name: name >= first_kept)


def trim_refused(registry: Registry, name: str) -> None:
    """Removes a refused candidate's training state. Its model, report and verdict stay."""
    ownership.remove(registry.folder(name), owned.TRAINING_STATE)


def trim_promoted(registry: Registry, name: str, step: int) -> None:
    """Removes all of a version that neither scoring nor the next warm start needs."""
    for checkpoints in CheckpointSet.all_in(registry.folder(name)):
        checkpoints.remove(lambda other: other != step)
    ownership.remove(registry.folder(name), owned.PRETRAINING)
    registry.dataset(name).remove_shards()


def _date_of(version_name: str) -> str:
    return version_name.rpartition("-")[0]
