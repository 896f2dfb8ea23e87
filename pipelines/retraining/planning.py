"""The check stage: checks a date's data, and plans which rows its run trains on and from where."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from xdeepfm.configs.durations import DAY
from xdeepfm.configs.errors import RefusedError, UserError
from xdeepfm.configs.periods import start_of
from xdeepfm.configs.schema import Config
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.staged import remove_all_staged
from xdeepfm.pipelines.artifacts.versions import ROLLED_BACK, Day, LateRows, Plan, Registry, Version
from xdeepfm.pipelines.engine.choice import GetSpark
from xdeepfm.pipelines.evaluation.quality import day_checks
from xdeepfm.pipelines.readers.files import MissingError, RejectedRowsError
from xdeepfm.pipelines.resume import warm_start
from xdeepfm.pipelines.resume.datasets import dataset_settings
from xdeepfm.pipelines.resume.runs import model_settings
from xdeepfm.pipelines.resume.warm_start import TrainedModel
from xdeepfm.pipelines.retraining import days, measurement, outcomes, versions
from xdeepfm.pipelines.retraining.attempt import with_registry_split
from xdeepfm.pipelines.retraining.lookback import Lookback
from xdeepfm.pipelines.retraining.selection import Selection, without_period
from xdeepfm.pipelines.retraining.warm_epochs import warm_epochs
from xdeepfm.pipelines.scoring.preflight import FaultsError
from xdeepfm.pipelines.sources.raw_rows import FileSet

if TYPE_CHECKING:
    from xdeepfm.pipelines.retraining.lookups import Draft

log = logging.getLogger(__name__)


def check(
    config: Config,
    date: str,
    force: bool = False,
    rebuild: bool = False,
    get_spark: GetSpark | None = None,
    accept: bool = False,
) -> Day:
    """Checks the rows that the date's run learns, and records its plan, unless it is decided."""
    registry, force = Registry(config.output), force or accept
    for day in outcomes.changed_by_rollbacks(registry):
        registry.write_day(day)
    if outcomes.is_decided(config, date, registry, force, get_spark):
        return _decided_day(registry, date, accept)

    config, current = with_registry_split(config, date, announce=True), registry.current()
    parent = _parent_version(registry, current, date)
    warm_config = None if rebuild else _warm_start_config(config, date, parent, registry)
    config = warm_config or config
    warm_from = parent.plan if parent and warm_config else None

    files = _fetch_own(config, date, registry, get_spark)
    if files is None:
        return _decided_day(registry, date, accept=False)
    lookback = Lookback(config, date, parent.plan if parent else None, bool(warm_from), accept)
    selection = Selection(lookback, get_spark)
    earlier = selection.fetch()
    with _draft_lookups(config, date, [*earlier, files], get_spark, force) as draft:
        checker = _Checker(config, registry, parent, draft)
        selection.choose(_countable(earlier, draft), checker)
        staged = [name for e in selection.inputs for name in (e.period, e.selection_name)]
        remove_all_staged(config.output, but=[*staged, date])
        day = checker.whole(files, days.hours_of(config), is_own_date=True)
        selection.listings.store(files)
        if day.faults and not force:
            raise RefusedError(
                f"The data for {date} is refused: {'; '.join(day.faults)}. The current model "
                "stays. Add --force to train on it anyway, or --accept if the change is here to "
                "stay."
            )
        if draft:
            draft.publish()
    if day.faults:
        log.warning("%s is trained on, though %s.", date, "; ".join(day.faults))
    day.faults, day.left_out, day.is_new_normal = [], "", day.is_new_normal or accept
    if measurement.is_too_small(config, day):
        rows = day.health["rows"]
        outcomes.defer(registry, day, f"its {rows:,} rows are too few to judge a candidate")
        return day

    selection.finish(files, day)
    plan = Plan(
        name="",
        date=date,
        parent=parent.plan.name if parent else None,
        warm=warm_from is not None,
        cold_date=warm_from.cold_date if warm_from else date,
        inputs=selection.inputs,
        ledger=selection.ledger,
        replaces=current.plan.name if current and current is not parent else None,
        refitted=_columns_to_refit(day, warm_from, registry) if warm_from else [],
        replay_since=lookback.last_change,
        withdrawn=selection.withdrawn,
    )
    if warm_from and not (
        day.is_new_normal or _adds_features(config.features, warm_from, registry)
    ):
        plan.epochs = warm_epochs(config.retrain, config.train, plan.new_rows)
    name = _plan_name(plan, config, draft.side_stamps if draft else {}, day.is_new_normal)
    plan.name = versions.unused_name(registry, name)
    if plan != day.plan or (force and day.outcome == ROLLED_BACK):
        day.outcome, day.reasons, day.gate = None, [], None
    day.plan = plan
    registry.write_day(day)
    return day


def replan_without(registry: Registry, day: Day, period: str) -> None:
    """Drops an earlier period, which has turned out to be unreadable, from a plan."""
    plan = day.plan
    assert plan is not None
    parent = registry.existing_version(plan.parent) if plan.warm and plan.parent else None
    name = f"{plan.date}-{storage.fingerprint([plan.name, period])[:6]}"
    day.plan = dataclasses.replace(
        plan,
        name=versions.unused_name(registry, name),
        inputs=[each for each in plan.inputs if each.period != period],
        ledger=without_period(plan.ledger, period, parent.plan.ledger if parent else None),
    )
    registry.write_day(day)


def _decided_day(registry: Registry, date: str, accept: bool) -> Day:
    """Returns the record of a decided date, which `--accept` can still make the new baseline."""
    day = registry.day(date)
    assert day is not None
    if accept and not day.is_new_normal:
        day.is_new_normal = True
        registry.write_day(day)
        log.info("Later periods will be compared with %s.", date)
    return day


def _parent_version(registry: Registry, current: Version | None, date: str) -> Version | None:
    """Returns the version that the date's candidate follows.

    A date that is run again keeps its first parent, since its own version has trained on its rows.
    """
    if current is None or current.plan.date < date:
        return current
    parent = registry.version(current.plan.parent) if current.plan.parent else None
    if current.plan.parent and parent is None:
        raise UserError(
            f"{date} cannot be redone, since the version before it, {current.plan.parent}, is no "
            "longer kept. Run the next period."
        )
    return parent


def _warm_start_config(
    config: Config, date: str, parent: Version | None, registry: Registry
) -> Config | None:
    """Returns the config with the settings that it inherits, or None if the date starts cold."""
    if parent is None:
        return None
    interval = config.retrain.rebuild_days
    if interval and start_of(date) >= start_of(parent.plan.cold_date) + interval * DAY:
        return None
    trained = TrainedModel.of_version(registry, parent.plan.name)
    config, inherited = warm_start.with_inherited_values(config, trained)
    if obstacles := warm_start.obstacles(config, trained):
        if config.retrain.on_change == "refuse":
            raise UserError(
                f"Cannot warm-start from {parent.plan.name}: {'; '.join(obstacles[:3])}. Add "
                "--rebuild, or set retrain.on_change=cold."
            )
        return None
    if inherited:
        log.warning(
            "The warm start keeps %s, which the config leaves unset. --rebuild takes the defaults.",
            ", ".join(inherited),
        )
    return config


def _fetch_own(
    config: Config, date: str, registry: Registry, get_spark: GetSpark | None
) -> FileSet | None:
    """Returns the date's rows, or None after deferring an hour that is known to have none."""
    hours = days.hours_of(config)
    day = registry.day(date) or Day(date, "", {}, [], hours=hours)
    try:
        return days.fetch(config, date, get_spark)
    except MissingError:
        if hours == 24 or day.plan or not days.is_known_empty(config, date):
            raise
        day.fingerprint, day.source, day.faults = "", "", []
        outcomes.defer(registry, day, "it has no rows")
        return None
    except RejectedRowsError as error:  # too many rows of the files that a query reads
        day.fingerprint, day.source = "", days.source_fingerprint(config.data, date, hours)
        day.faults, day.health = [str(error)], day.health if day.promotion else {}
        registry.write_day(day)
        raise RefusedError(f"The data for {date} is refused: {error}") from None


def _countable(sets: Iterable[FileSet], draft: "Draft | None") -> Iterator[FileSet]:
    """Yields the periods whose rows can be given the lookups' values."""
    for files in sets:
        if draft and files.name in draft.forgotten:
            log.warning("The lookups no longer reach back to %s, so it is left out.", files.name)
        elif not (draft and files.name in draft.unreadable):
            yield files


@contextlib.contextmanager
def _draft_lookups(
    config: Config, date: str, sets: list[FileSet], get_spark: GetSpark | None, force: bool
) -> Iterator["Draft | None"]:
    """Yields the lookups updated with these periods, if there are any. A refusal is recorded."""
    registry = Registry(config.output)
    if not days.needs_lookups(config.data, registry):
        yield None
        return
    from xdeepfm.pipelines.retraining.lookups import drafted

    assert get_spark is not None
    with contextlib.ExitStack() as stack:
        try:
            draft = stack.enter_context(drafted(config, date, sets, get_spark, force))
        except FaultsError as error:
            # The day's own rows may be sound. Empty fingerprints make a later run check them.
            day = registry.day(date) or Day(date, "", {}, [], hours=days.hours_of(config))
            if not (day.faults and day.fingerprint):  # or else its own refusal must stand
                day.fingerprint, day.source, day.faults = "", "", error.faults
                registry.write_day(day)
            raise
        yield draft


@dataclasses.dataclass
class _Checker:
    """Checks the rows of one run, reusing the records that are still valid."""

    config: Config
    registry: Registry
    parent: Version | None
    draft: "Draft | None"

    def whole(self, files: FileSet, hours: int, is_own_date: bool = False) -> Day:
        """Returns a period's record, after checking the period if its rows are new or have changed.

        A period that was refused is also checked again when its own date is run.
        """
        data, date = self.config.data, files.name
        day = self.registry.day(date) or Day(date, "", {}, [])
        if day.fingerprint == files.fingerprint() and not (is_own_date and day.faults):
            if is_own_date:  # a query may give the same rows from other files
                day.source = days.source_fingerprint(data, date, hours)
            return day
        lookups = self.draft.stored if self.draft else None
        checked = measurement.check_day(self.config, files, self.registry, self.parent, lookups)
        day.fingerprint, day.health, day.faults = (
            files.fingerprint(),
            checked.health,
            checked.faults,
        )
        day.source, day.hours = days.source_fingerprint(data, date, hours), hours
        day.late, day.left_out = [], ""
        self.registry.write_day(day)
        return day

    def part(self, files: FileSet, is_repeat: bool) -> LateRows:
        lookups = self.draft.stored if self.draft else None
        day = measurement.check_late_files(self.config, files, self.registry, lookups, is_repeat)
        return LateRows(files.fingerprint(), day.health.get("rows", 0), day.faults)


def _adds_features(features: Iterable[str], parent: Plan, registry: Registry) -> bool:
    return not set(features) <= registry.dataset(parent.name).fields.keys()


def _columns_to_refit(day: Day, parent: Plan, registry: Registry) -> list[str]:
    """Returns the columns whose change of scale has been accepted since the parent was trained."""
    between = (date for date in registry.dates() if parent.date < date < day.date)
    columns = {
        name
        for other in (day, *map(registry.day, between))
        if other and other.is_new_normal
        for name, kind in other.health.get("faulty_columns", {}).items()
        if kind in (day_checks.UNIT, day_checks.SWAPPED)
    }
    return sorted(columns)


def _plan_name(
    plan: Plan, config: Config, side_stamps: Mapping[str, str], is_accepted: bool
) -> str:
    """Returns a folder name that changes with the plan and with any setting that affects it."""
    settings = [
        dataset_settings(config),
        model_settings(config),
        config.train.epochs,
        dataclasses.asdict(config.retrain.gate),
        config.retrain.growth,
        config.retrain.least_growth,
        config.retrain.half_life_days,
        config.retrain.evict_days,
        config.retrain.warm_gain,
        config.retrain.replay_rows,
        config.retrain.replay_ratio,
        side_stamps,
        is_accepted,
    ]
    content = dataclasses.asdict(plan) | {"ledger": None}
    return f"{plan.date}-{storage.fingerprint([content, settings])[:6]}"
