"""Going back to an earlier version."""

import contextlib
import logging
from collections.abc import Collection

from xdeepfm.configs.errors import UserError, nearest
from xdeepfm.pipelines.artifacts.bundle import find_bundle
from xdeepfm.pipelines.artifacts.lookups import StoredLookups, folder_in
from xdeepfm.pipelines.artifacts.versions import PROMOTED, Registry
from xdeepfm.pipelines.retraining import status
from xdeepfm.pipelines.scoring import preflight
from xdeepfm.pipelines.storage import DamagedError

log = logging.getLogger(__name__)


def rollback(
    registry: Registry, name: str | None, allow: Collection[str] = (), force: bool = False
) -> str:
    """Makes a version current: by default, the current one's parent. Returns its name.

    It does not wait for a run. One that is under way finds the change, and promotes nothing.
    With a `name`, it does not need to know which version is current.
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
        _try_before_serving(registry, name, allow, force)
        with contextlib.suppress(DamagedError):
            _finish_promotion(registry)
        lock.check()
        registry.make_current(name, is_rollback=name != list(versions)[-1])
    try:
        status.publish(registry)
    except UserError as error:  # or the command would be repeated, and go back twice
        log.warning("The status files are out of date. %s", error)
    return name


def _finish_promotion(registry: Registry) -> None:
    """Or else a run that was killed just after promoting would, run again, undo the rollback."""
    name = registry.current_name()
    day = registry.day(name.rpartition("-")[0]) if name else None
    if day and day.plan and day.plan.name == name and day.outcome is None:
        day.outcome = PROMOTED
        registry.write_day(day)


def _try_before_serving(registry: Registry, name: str, allow: Collection[str], force: bool) -> None:
    try:
        bundle = find_bundle(registry.folder(name))
        faults = preflight.model_faults(bundle, allow)
    except UserError as error:
        raise type(error)(f"{name} cannot score, so the current version stays. {error}") from None
    if bundle.lookups.joined:
        faults += preflight.dropped_columns(bundle, StoredLookups.read(folder_in(registry.output)))
    preflight.admit(faults, f"The rollback to {name}", "To serve it anyway, add --force.", force)
