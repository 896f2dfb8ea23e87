"""Reports the state of retraining to an operator: as JSON, as Prometheus gauges and as a page."""

import datetime
import functools
import importlib.util
import logging
import time
from collections.abc import Callable
from typing import TypeVar

import prometheus_client

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.artifacts.results import (
    DayStatus,
    GateMetrics,
    LastRunStatus,
    RegistryStatus,
    VersionStatus,
    select_metrics,
)
from xdeepfm.pipelines.artifacts.versions import (
    PROMOTED,
    REFUSED,
    ROLLED_BACK,
    Day,
    LastRetraining,
    Registry,
    Version,
)
from xdeepfm.pipelines.retraining.outcomes import changed_by_rollbacks
from xdeepfm.pipelines.storage import DamagedError, ownership

log = logging.getLogger(__name__)
LATE, FAILED = "late", "failed"  # how a run can end, besides PROMOTED and REFUSED
_MAIN_METRICS = ("rows", "auc", "gauc", "logloss", "calibration")
DAY_SECONDS = 86400
T = TypeVar("T")


def no_versions(output: str) -> UserError:
    return UserError(f"There are no versions in {output}. `xdeepfm retrain` makes them.")


def summary(registry: Registry) -> RegistryStatus:
    versions, current = registry.versions(), _unless_damaged(registry.current_name)
    last_run = _unless_damaged(registry.last_run)
    records = (_unless_damaged(functools.partial(registry.day, date)) for date in registry.dates())
    days = {day.date: day for day in records if day}
    if current in versions:
        changed = _unless_damaged(lambda: changed_by_rollbacks(registry))
        days |= {day.date: day for day in changed or []}
    return {
        "output": redact(registry.output),
        "current": current,
        "rolled_back_at": registry.rolled_back_at() if current else None,
        "last_run": _last_run_status(last_run) if last_run else None,
        "versions": [_version_status(version, current) for version in versions.values()],
        "days": [_day_status(day) for day in days.values()],
    }


def _unless_damaged(read: Callable[[], T]) -> T | None:
    """Skips a damaged record with a warning, since that is when an operator most needs the rest."""
    try:
        return read()
    except DamagedError as error:
        log.warning("%s", error)
        return None


def main_gate_metrics(verdict: GateMetrics) -> GateMetrics:
    """Returns the part of a verdict that a day's record keeps after the version is removed."""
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
        "is_current": plan.name == current,
        "start": "warm" if plan.warm else "cold",
        "parent": plan.parent,
        "created": version.created,
        "candidate": metrics["candidate"],
        "parent_metrics": metrics["current"],
    }


def _day_status(day: Day) -> DayStatus:
    refused_by = "check" if day.faults else "gate" if day.outcome == REFUSED else None
    outcome = day.outcome or ("planned" if day.plan else "checked")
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
    }


def prometheus(status: RegistryStatus) -> str:
    """Returns the gauges in Prometheus's text format. The model's age is as of this call."""
    collector, gauges = prometheus_client.CollectorRegistry(), {}

    def gauge(name: str, description: str, value: float, **labels: str) -> None:
        labels = {"output": status["output"], **labels}
        if name not in gauges:
            gauges[name] = prometheus_client.Gauge(
                f"xdeepfm_{name}", description, list(labels), registry=collector
            )
        gauges[name].labels(**labels).set(value)

    refused = 0
    for day in status["days"]:
        refused = 0 if day["outcome"] == PROMOTED else refused + (day["outcome"] == REFUSED)
    gauge("days_refused", "Number of days refused since the last promotion.", refused)
    gauge("rolled_back", "1 while a rollback is in force.", status["rolled_back_at"] is not None)

    if model := next((each for each in status["versions"] if each["is_current"]), None):
        created, data_end = _unix_time(model["created"]), _unix_time(model["date"]) + DAY_SECONDS
        age, auc = round(time.time() - created), model["candidate"]["auc"] or 0
        gauge("model_info", "The current version, named in a label.", 1, version=model["name"])
        gauge("model_created_timestamp_seconds", "When the current version was promoted.", created)
        gauge("model_age_seconds", "Time since the current version was promoted.", age)
        gauge("model_data_timestamp_seconds", "When the current version's data ends.", data_end)
        gauge("model_auc", "The current version's AUC at the gate.", auc)

    if run := status["last_run"]:
        for outcome in (PROMOTED, REFUSED, LATE, FAILED):
            is_last = outcome == run["outcome"]
            gauge("last_run_outcome", "1 for the last run's outcome.", is_last, outcome=outcome)
        gauge("last_run_timestamp_seconds", "When the last run ended.", _unix_time(run["finished"]))
    return prometheus_client.generate_latest(collector).decode()


def _unix_time(utc_time: str) -> float:
    return datetime.datetime.fromisoformat(utc_time).replace(tzinfo=datetime.UTC).timestamp()


def publish(registry: Registry) -> None:
    """Writes metrics.prom, and also status.html if the libraries that draw it are installed."""
    status = summary(registry)
    texts = {"metrics.prom": prometheus(status)}
    if all(map(importlib.util.find_spec, ("jinja2", "matplotlib"))):
        from xdeepfm.pipelines.evaluation.report.status import status_page

        texts["status.html"] = status_page(status)
    ours = set(ownership.our_files(registry.output, owned.STATUS))
    for name, text in texts.items():
        url = storage.join(registry.output, name)
        if name in ours or not storage.exists(url):
            storage.write_text(url, text)
        else:
            log.warning("%s was not written by xdeepfm, and is left as it is.", url)
