"""Reports the state of retraining to an operator: as text, JSON, Prometheus gauges and a page."""

import datetime
import functools
import importlib.util
import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import prometheus_client

from xdeepfm.configs.durations import SECOND
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.artifacts.lookups import PeriodCounts, counted_rows
from xdeepfm.pipelines.artifacts.results import GateMetrics, select_metrics
from xdeepfm.pipelines.artifacts.status import (
    DayStatus,
    LastRunStatus,
    OutcomeStatus,
    RegistryStatus,
    RowCounts,
    VersionStatus,
    left_out_by_reason,
    total_rows,
)
from xdeepfm.pipelines.artifacts.versions import (
    DEFERRED,
    PROMOTED,
    REFUSED,
    ROLLED_BACK,
    Day,
    Event,
    LastRetraining,
    Registry,
    Version,
)
from xdeepfm.pipelines.retraining.outcomes import changed_by_rollbacks, period_rows
from xdeepfm.pipelines.runtime.tables import text_table
from xdeepfm.pipelines.storage import DamagedError, ownership

log = logging.getLogger(__name__)
LATE, FAILED = "late", "failed"  # how a run can end, besides PROMOTED, REFUSED and DEFERRED
NOT_RUN = "not_run"  # the outcome of a period of which only some rows are known
PERIODS_SHOWN = 14  # by `as_text`
READING_THREADS = 16  # an object store takes a round trip for each period's record
_MAIN_METRICS = ("rows", "auc", "gauc", "logloss", "calibration")
T = TypeVar("T")


def no_versions(output: str) -> UserError:
    return UserError(f"There are no versions in {output}. `xdeepfm retrain` makes them.")


def summary(registry: Registry) -> RegistryStatus:
    versions, current = registry.versions(), _unless_damaged(registry.current_name)
    last_run, model = _unless_damaged(registry.last_run), versions.get(current or "")
    days = _read_days(registry)
    if model:
        changed = _unless_damaged(lambda: changed_by_rollbacks(registry))
        days |= {day.date: day for day in changed or []}
    counts, counted_until = _unless_damaged(lambda: counted_rows(registry.output)) or ({}, None)
    hours = days[max(days)].hours if days else 24
    # The aggregates may have counted a period that retraining has not reached.
    first = min(days, default=None)
    days |= {p: Day(p, "", {}, []) for p in counts if first and p > first and p not in days}
    return {
        "output": redact(registry.output),
        "period_hours": hours,
        "current": current,
        "rolled_back_at": registry.rolled_back_at() if current else None,
        "aggregates_time": _timestamp_of(counted_until),
        "last_run": _last_run_status(last_run) if last_run else None,
        "versions": [_version_status(version, current) for version in versions.values()],
        "days": [_day_status(days[date], model, counts.get(date)) for date in sorted(days)],
    }


def _read_days(registry: Registry) -> dict[str, Day]:
    def read(date: str) -> Day | None:
        return _unless_damaged(functools.partial(registry.day, date))

    with ThreadPoolExecutor(READING_THREADS) as pool:
        each = map if storage.local_path(registry.output) else pool.map
        return {day.date: day for day in each(read, registry.dates()) if day}


def _unless_damaged(read: Callable[[], T]) -> T | None:
    """Skips a damaged record with a warning, since that is when an operator most needs the rest."""
    try:
        return read()
    except DamagedError as error:
        log.warning("%s", error)
        return None


def main_gate_metrics(verdict: GateMetrics) -> GateMetrics:
    """Returns the part of a verdict that a period's record keeps after the version is removed."""
    current = verdict["current"]
    return {
        "candidate": select_metrics(verdict["candidate"], *_MAIN_METRICS),
        "current": select_metrics(current, *_MAIN_METRICS) if current else None,
    }


def _last_run_status(run: LastRetraining) -> LastRunStatus:
    return LastRunStatus(
        date=run.date, outcome=run.outcome, message=run.message, finished=run.finished
    )


def _version_status(version: Version, current: str | None) -> VersionStatus:
    plan, metrics = version.plan, main_gate_metrics(version.gate)
    return {
        "name": plan.name,
        "date": plan.date,
        "period_hours": plan.hours,
        "is_current": plan.name == current,
        "start": "warm" if plan.warm else "cold",
        "parent": plan.parent,
        "created": version.created,
        "candidate": metrics["candidate"],
        "parent_metrics": metrics["current"],
    }


def _day_status(day: Day, current: Version | None, counts: PeriodCounts | None) -> DayStatus:
    refused_by = "check" if day.faults else "gate" if day.outcome == REFUSED else None
    outcome = day.outcome or ("planned" if day.plan else "checked" if day.health else NOT_RUN)
    has_version = day.outcome in (PROMOTED, ROLLED_BACK)
    return {
        "date": day.date,
        "outcome": REFUSED if refused_by else outcome,
        "refused_by": refused_by,
        "causes": [redact(cause) for cause in day.faults or day.reasons],
        "version": day.plan.name if day.plan and has_version else None,
        "is_new_normal": day.is_new_normal,
        "health": day.health,
        "gate": day.gate,
        "rows": _row_counts(day, current, counts),
        "history": [_outcome_status(event) for event in day.history],
    }


def _row_counts(day: Day, current: Version | None, counts: PeriodCounts | None) -> RowCounts:
    rows = period_rows(day, current)
    # A refresh reads every row, and sees new files before the next run does.
    unseen = max(0, counts.arrived - rows.arrived) if counts else 0
    is_estimate = day.health.get("is_sampled", False)
    return {
        "arrived": rows.arrived + unseen,
        "late": rows.late + (unseen if day.health and not is_estimate else 0),
        "learned": rows.learned,
        "left_out": rows.left_out,
        "reason": redact(rows.reason) if rows.reason else None,
        "is_estimate": is_estimate,
        "counted": counts.counted if counts else None,
        "counted_late": counts.late if counts else None,
        "impossible_times": counts.impossible if counts else None,
        "labels_withheld": counts.withheld if counts else None,
    }


def _outcome_status(event: Event) -> OutcomeStatus:
    return {
        "outcome": event.outcome,
        "time": event.time or None,
        "version": event.version,
        "refused_by": event.refused_by,
        "causes": [redact(cause) for cause in event.reasons],
        "gate": event.gate,
    }


def as_text(status: RegistryStatus) -> str:
    """Returns what `xdeepfm versions` prints: the versions, and the newest periods."""
    versions = [["  version", "start", "AUC", "logloss", "parent"]]
    for version in status["versions"]:
        name = f"{'*' if version['is_current'] else ' '} {version['name']}"
        auc, logloss = version["candidate"]["auc"], version["candidate"]["logloss"]
        versions.append(
            [name, version["start"], f"{auc:.4f}", f"{logloss:.4f}", version["parent"] or "-"]
        )
    recent = status["days"][-PERIODS_SHOWN:]
    parts = [text_table(versions), _rows_table(recent), "\n".join(_remarks(status, recent))]
    return "\n\n".join(filter(None, parts))


def _rows_table(days: list[DayStatus]) -> str:
    keys = ["arrived", "late", "learned", "left_out"]
    keys += ["counted"] if total_rows(days, "counted") is not None else []
    table = [["  period", "outcome", *(key.replace("_", " ") for key in keys)]]
    for day in days:
        cells = []
        for key in keys:
            count = total_rows([day], key)
            about = "~" if count and day["rows"]["is_estimate"] and key != "counted" else ""
            cells.append("-" if count is None else f"{about}{count:,}")
        table.append([f"  {day['date']}", day["outcome"].replace("_", " "), *cells])
    return text_table(table, "<<>") if days else ""


def _remarks(status: RegistryStatus, recent: list[DayStatus]) -> list[str]:
    lines = []
    for day in recent:
        date, earlier = day["date"], [each["outcome"] for each in day["history"][:-1]]
        if day["outcome"] in (REFUSED, DEFERRED):
            lines.append(f"{date} was {day['outcome']}: {'; '.join(day['causes'])}")
        elif day["outcome"] == ROLLED_BACK:
            lines.append(f"{date} was rolled back.")
        if earlier and not (day["outcome"] == ROLLED_BACK and earlier == [PROMOTED]):
            lines.append(f"{date} had earlier been {', then '.join(earlier).replace('_', ' ')}.")
    for reason, days in left_out_by_reason(status["days"]).items():
        rows, newest = total_rows(days, "left_out"), days[-1]["date"]
        periods = f"{len(days):,} periods up to {newest}" if len(days) > 1 else newest
        lines.append(
            f"Left out of training: {f'{rows:,}' if rows else 'the'} rows of {periods} ({reason})."
        )
    if impossible := total_rows(status["days"], "impossible_times"):
        lines.append(f"Left out of the aggregates: {impossible:,} rows with an impossible time.")
    if (last := status["last_run"]) and last["outcome"] in (LATE, FAILED):
        lines.append(f"The last run, of {last['date']}, did not finish: {last['message']}")
    return lines


class _Gauges:
    def __init__(self, output: str) -> None:
        self._output, self._collector = output, prometheus_client.CollectorRegistry()
        self._gauges: dict[str, prometheus_client.Gauge] = {}

    def set(self, name: str, description: str, value: float, **labels: str) -> None:
        labels = {"output": self._output, **labels}
        if name not in self._gauges:
            self._gauges[name] = prometheus_client.Gauge(
                f"xdeepfm_{name}", description, list(labels), registry=self._collector
            )
        self._gauges[name].labels(**labels).set(value)

    def text(self) -> str:
        return prometheus_client.generate_latest(self._collector).decode()


def prometheus(status: RegistryStatus) -> str:
    """Returns all the gauges in Prometheus's text format. The model's age is as of this call."""
    impossible = total_rows(status["days"], "impossible_times") or 0
    return _retraining_gauges(status) + _lookup_gauges(
        status["output"], status["aggregates_time"], impossible
    )


def _retraining_gauges(status: RegistryStatus) -> str:
    gauges, days = _Gauges(status["output"]), status["days"]
    gauge, refused = gauges.set, 0
    for day in days:
        refused = 0 if day["outcome"] == PROMOTED else refused + (day["outcome"] == REFUSED)
    gauge("days_refused", "Number of periods refused since the last promotion.", refused)
    gauge("rolled_back", "1 while a rollback is in force.", status["rolled_back_at"] is not None)
    for state in ("arrived", "late", "learned", "left_out"):
        rows = total_rows(days, state) or 0
        gauge("rows", "Rows in the periods that have a record.", rows, state=state)
    left_out = sum(map(len, left_out_by_reason(days).values()))
    gauge("periods_left_out", "Number of periods with rows left out of training.", left_out)

    if model := next((each for each in status["versions"] if each["is_current"]), None):
        created = _unix_time(model["created"])
        data_end = _unix_time(model["date"]) + 3600 * model["period_hours"]
        age, auc = round(time.time() - created), model["candidate"]["auc"] or 0
        gauge("model_info", "The current version, named in a label.", 1, version=model["name"])
        gauge("model_created_timestamp_seconds", "When the current version was promoted.", created)
        gauge("model_age_seconds", "Time since the current version was promoted.", age)
        gauge("model_data_timestamp_seconds", "When the current version's data ends.", data_end)
        gauge("model_auc", "The current version's AUC at the gate.", auc)

    if run := status["last_run"]:
        for outcome in (PROMOTED, REFUSED, DEFERRED, LATE, FAILED):
            is_last = outcome == run["outcome"]
            gauge("last_run_outcome", "1 for the last run's outcome.", is_last, outcome=outcome)
        gauge("last_run_timestamp_seconds", "When the last run ended.", _unix_time(run["finished"]))
    return gauges.text()


def _lookup_gauges(output: str, counted_until: str | None, impossible: int) -> str:
    gauges = _Gauges(output)
    if counted_until:
        until = _unix_time(counted_until)
        gauges.set("aggregates_timestamp_seconds", "How far the aggregates have counted.", until)
        gauges.set("rows_with_impossible_times", "Rows not counted, for their time.", impossible)
    return gauges.text()


def _unix_time(utc_time: str) -> float:
    return datetime.datetime.fromisoformat(utc_time).replace(tzinfo=datetime.UTC).timestamp()


def _timestamp_of(microseconds: int | None) -> str | None:
    if microseconds is None:
        return None
    return datetime.datetime.fromtimestamp(microseconds // SECOND, datetime.UTC).isoformat()


def publish(registry: Registry) -> None:
    """Writes the gauges, and also status.html if the libraries that draw it are installed."""
    status = summary(registry)
    texts = {"metrics.prom": _retraining_gauges(status)}
    if status["aggregates_time"]:
        texts |= _lookups_file(registry.output)
    if all(map(importlib.util.find_spec, ("jinja2", "matplotlib"))):
        from xdeepfm.pipelines.evaluation.report.status import status_page

        texts["status.html"] = status_page(status)
    _write_unless_foreign(registry.output, texts)


def publish_after_refresh(output: str) -> None:
    """Updates the lookups' gauges in a retraining folder, without reading any period's record."""
    try:
        if Registry(output).dates():
            _write_unless_foreign(output, _lookups_file(output))
    except (UserError, OSError) as error:  # the refresh itself has succeeded
        log.warning("The lookups' gauges are out of date. %s", error)


def _lookups_file(output: str) -> dict[str, str]:
    counts, until = counted_rows(output)
    impossible = sum(period.impossible for period in counts.values())
    text = _lookup_gauges(redact(output), _timestamp_of(until), impossible)
    return {"lookups.prom": text} if text else {}


def _write_unless_foreign(output: str, texts: Mapping[str, str]) -> None:
    ours = set(ownership.our_files(output, owned.STATUS))
    for name, text in texts.items():
        url = storage.join(output, name)
        if name in ours or not storage.exists(url):
            storage.write_text(url, text)
        else:
            log.warning("%s was not written by xdeepfm, and is left as it is.", url)
