"""Manages the versions that retraining has made: rolls back, and removes what is not needed."""

import contextlib
import logging
from collections.abc import Collection, Iterable

from xdeepfm.configs.errors import UserError, nearest
from xdeepfm.configs.schema import Retrain
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import chains, owned
from xdeepfm.pipelines.artifacts.bundle import Bundle, find_bundle
from xdeepfm.pipelines.artifacts.checkpoint import Checkpoint, CheckpointSet
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.lookups import StoredLookups, folder_in
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.artifacts.versions import PROMOTED, Registry
from xdeepfm.pipelines.evaluation.quality.baseline import kept_samples
from xdeepfm.pipelines.retraining import status
from xdeepfm.pipelines.scoring import preflight
from xdeepfm.pipelines.storage import MANIFEST, DamagedError, ownership

log = logging.getLogger(__name__)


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
    """Removes old versions, candidates and periods, so that the output stops growing."""
    with registry.switching():  # so that no rollback is choosing a version
        _prune_versions(registry, settings.keep)
    _prune_periods(registry, settings)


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
    _remove_versions(
        registry, [name for name in names if name not in needed], [n for n in names if n in needed]
    )


def _remove_versions(registry: Registry, names: list[str], kept: Iterable[str]) -> None:
    """Removes versions and candidates, except the files that those in `kept` inherit."""
    # No version may be on offer once a file that it inherits is gone, even if this job is killed.
    for name in names:
        if owned.RUN.is_ours(folder := registry.folder(name)):
            ownership.remove(folder, owned.VERSION_MANIFEST)
    try:
        inherited = _inherited_paths(registry, kept) if names else {}
    except DamagedError as error:
        log.warning("Older versions' files stay, since a kept version may inherit them. %s", error)
        return
    for name in names:
        paths = inherited.get(name)
        registry.remove(name, keep={*paths, owned.RUN.marker} if paths else ())


def _inherited_paths(registry: Registry, heirs: Iterable[str]) -> dict[str, set[str]]:
    """Returns, by version, the paths of its files that any of these versions inherit.

    Raises DamagedError if a manifest that would say so cannot be read.
    """
    paths: dict[str, set[str]] = {}
    for heir in heirs:
        folder = registry.folder(heir)
        bundle = Bundle.read(RunFolder(folder).model_url)
        parts = [bundle, StoredDataset.read(registry.dataset_url(heir))]
        if version := registry.version(heir):
            if None in parts:
                raise DamagedError(f"The bundle or the dataset of {folder} has no {MANIFEST}.")
            checkpoints = [registry.checkpoint(version)]
        else:
            checkpoints = [
                each for sets in CheckpointSet.all_in(folder) for each in sets.checkpoints()
            ]
        for part in (*filter(None, parts), *checkpoints):
            for url in part.inherited_urls():
                if found := chains.version_of(url):
                    name = found[1]
                    paths.setdefault(name, set()).add(chains.relative(url, registry.folder(name)))
    return paths


def unused_name(registry: Registry, name: str) -> str:
    """Returns a candidate's name, or another if a pruned version had it and has left files there.

    After a rollback, a period can get the very plan that it had before.
    """
    names = registry.names()
    if name not in names or storage.exists(storage.join(registry.folder(name), MANIFEST)):
        return name
    heirs = (other for other in registry.versions() if _date_of(other) > _date_of(name))
    try:
        is_inherited = name in _inherited_paths(registry, heirs)
    except DamagedError:
        is_inherited = not storage.exists(RunFolder(registry.folder(name)).config_url)
    if is_inherited:
        return unused_name(registry, f"{_date_of(name)}-{storage.fingerprint(name)[:6]}")
    return name


def _prune_periods(registry: Registry, settings: Retrain) -> None:
    dates, sampled = registry.dates(), kept_samples(settings.periods)
    keep = max(settings.keep_days * settings.periods.per_day, settings.window)
    # Earlier runs have removed the older samples, and hours are too many to look at them all again.
    expired: list[str] = []
    for end in range(len(dates) - sampled, 0, -sampled):
        folders = map(registry.day_folder, dates[max(0, end - sampled) : end])
        found = [url for url in folders if any(ownership.our_files(url, owned.DAY_SAMPLES))]
        if not found:
            break
        expired = found + expired
    for folder in expired:
        ownership.remove(folder, owned.DAY_SAMPLES)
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
    _keep_only_changed_rows(registry, name, step)


def _keep_only_changed_rows(registry: Registry, name: str, step: int) -> None:
    """Replaces a warm version's checkpoint by its difference from its parent's, if that pays."""
    from xdeepfm.pipelines.artifacts.tensors import keep_only_changes  # which imports torch

    day = registry.day(_date_of(name))
    if not (day and day.plan and day.plan.warm and day.plan.parent):
        return
    try:
        parent = registry.checkpoint(registry.existing_version(day.plan.parent))
    except UserError as error:
        log.warning("The new version's checkpoint stays whole. %s", error)
        return
    for checkpoints in CheckpointSet.all_in(registry.folder(name)):
        if checkpoint := Checkpoint.read(checkpoints.url(step)):
            keep_only_changes(checkpoint, parent)


def _date_of(version_name: str) -> str:
    return version_name.rpartition("-")[0]
