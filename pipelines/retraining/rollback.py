"""Going back to an earlier version."""

import importlib.util
import logging
from collections.abc import Collection

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError, nearest
from xdeepfm.configs.models import is_own_model
from xdeepfm.pipelines.artifacts.bundle import find_bundle
from xdeepfm.pipelines.artifacts.versions import PROMOTED, Registry
from xdeepfm.pipelines.io.readers.records import Records
from xdeepfm.pipelines.retraining import status

log = logging.getLogger(__name__)


def rollback(registry: Registry, name: str | None, allow: Collection[str] = ()) -> str:
    """Makes a version current: by default, the current one's parent. Returns its name.

    It does not wait for a run. One that is under way finds the change, and promotes nothing.
    """
    if not registry.current_name():
        raise status.no_versions(registry.output)
    with registry.switching() as lock:
        if name is None and (current := registry.current()):
            name = current.plan.parent
        if name is None:
            raise UserError("The current version is the first: there is none to go back to.")
        versions = registry.versions()
        if name not in versions:
            raise UserError(
                f"There is no version {name!r} in {registry.output}. {nearest(name, versions)}"
            )
        try:
            _try_scoring(registry.folder(name), allow)
        except UserError as error:
            raise type(error)(
                f"{name} cannot score, so the current version stays. {error}"
            ) from None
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
    name = str(registry.current_name())
    day = registry.day(name.rpartition("-")[0])
    if day and day.plan and day.plan.name == name and day.outcome is None:
        day.outcome = PROMOTED
        registry.write_day(day)


def _try_scoring(folder: str, allow: Collection[str]) -> None:
    bundle = find_bundle(folder)
    bundle.require_whole()
    model = bundle.config["model"]["name"]
    if is_own_model(model) and model not in allow:
        log.warning("Its files are whole. To have it score a row too, add --allow %s.", model)
    elif importlib.util.find_spec("torch") is None:
        log.warning("Its files are whole. With no torch here, it has not scored a row.")
    else:
        from xdeepfm.pipelines.scoring.predictor import Predictor

        predictor = Predictor(folder, allow=allow)
        columns = dict.fromkeys(predictor.wanted.required, pa.nulls(1, pa.string()))
        rows = predictor.encode(Records(columns, np.zeros(1, int), 1), predictor.config.data)
        if not np.isfinite(predictor.scores(rows)).all():
            raise UserError("Its scores are not numbers.")
