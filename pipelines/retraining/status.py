"""What an operator sees of a registry: as JSON, as Prometheus metrics and as a page."""

import dataclasses
import datetime
import functools
import importlib.util
import logging
from collections.abc import Callable
from typing import TypeVar

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import layouts
from xdeepfm.pipelines.artifacts.versions import (
    PROMOTED,
    REFUSED,
    ROLLED_BACK,
    Day,
    Registry,
    Version,
)
from xdeepfm.pipelines.retraining.outcomes import changed_by_rollbacks
from xdeepfm.pipelines.storage import DamagedError, Json, ownership

log = logging.getLogger(__name__)
LATE, FAILED = "late", "failed"  # a run's outcomes, besides a promotion and a refusal
_METRICS = ("rows", "auc", "gauc", "logloss", "calibration")
Record = TypeVar("Record")


def no_versions(output: str) -> UserError:
    return UserError(f"There are no versions in {output}. `xdeepfm retrain` makes them.")


def summary(registry: Registry) -> Json:
    """docs/operating.md describes it."""
    versions, current = registry.versions(), _unless_damaged(registry.current_name)
    last = _unless_damaged(registry.last_run)
    records = (_unless_damaged(functools.partial(registry.day, date)) for date in registry.dates())
    days = {day.date: day for day in records if day}
    if current in versions:
        changed = _unless_damaged(lambda: changed_by_rollbacks(registry))
        days |= {day.date: day for day in changed or []}
    return {
        "output": redact(registry.output),
        "current": current,
        "rolled_back_at": registry.rolled_back_at() if current else None,
        "last_run": dataclasses.asdict(last) if last else None,
        "versions": [_version(version, current) for version in versions.values()],
        "days": [_day(day) for day in days.values()],
    }


def _unless_damaged(read: Callable[[], Record]) -> Record | None:
    """An operator needs the list of versions most when a record is damaged."""
    try:
        return read()
    except DamagedError as error:
        log.warning("%s", error)
        return None


def gate_figures(verdict: Json) -> Json:
    """What a day's record keeps of the gate's verdict, which is pruned sooner."""
    return {
        role: metrics and {key: metrics[key] for key in _METRICS if key in metrics}
        for role in ("candidate", "current")
        for metrics in [verdict[role]]
    }


def prometheus(found: Json) -> str:
    """In the text format. An age is as of now, so a file's ages stop when nothing rewrites it."""
    now, lines = datetime.datetime.now(datetime.UTC).timestamp(), []

    def gauge(name: str, meaning: str, *samples: tuple[Json, float]) -> None:
        lines.extend([f"# HELP xdeepfm_{name} {meaning}", f"# TYPE xdeepfm_{name} gauge"])
        for labels, value in samples:
            pairs = ({"output": found["output"]} | labels).items()
            text = ",".join(f'{key}="{_escaped(label)}"' for key, label in pairs)
            lines.append(f"xdeepfm_{name}{{{text}}} {value:.12g}")

    in_a_row = 0
    for day in found["days"]:
        in_a_row = 0 if day["outcome"] == PROMOTED else in_a_row + (day["outcome"] == REFUSED)
    gauge("days_refused", "Days refused since the last promotion.", ({}, in_a_row))
    is_rolled_back = found["rolled_back_at"] is not None
    gauge("rolled_back", "1 while a rollback holds.", ({}, is_rolled_back))
    for version in (each for each in found["versions"] if each["is_current"]):
        made, data_end = _seconds(version["created"]), _seconds(version["date"]) + 86400
        gauge("model_info", "The current version.", ({"version": version["name"]}, 1))
        gauge("model_created_timestamp_seconds", "When it was promoted.", ({}, made))
        gauge("model_age_seconds", "Since it was promoted.", ({}, round(now - made)))
        gauge("model_data_timestamp_seconds", "The end of its last day, in UTC.", ({}, data_end))
        gauge("model_auc", "Its AUC at the gate.", ({}, version["candidate"]["auc"]))
    if last := found["last_run"]:
        outcomes = PROMOTED, REFUSED, LATE, FAILED
        samples = (({"outcome": each}, each == last["outcome"]) for each in outcomes)
        gauge("last_run_outcome", "1 for how the last run ended.", *samples)
        gauge("last_run_timestamp_seconds", "When it ended.", ({}, _seconds(last["finished"])))
    return "".join(f"{line}\n" for line in lines)


def publish(registry: Registry) -> None:
    """Writes metrics.prom, and status.html on a machine that can draw."""
    found = summary(registry)
    texts = {"metrics.prom": prometheus(found)}
    if all(map(importlib.util.find_spec, ("jinja2", "matplotlib"))):
        from xdeepfm.pipelines.evaluation.report.status import status_page

        texts["status.html"] = status_page(found)
    ours = set(ownership.our_files(registry.output, layouts.STATUS))
    for name, text in texts.items():
        url = storage.join(registry.output, name)
        if name in ours or not storage.exists(url):
            storage.write_text(url, text)
        else:
            log.warning("%s was not written by xdeepfm, and is left as it is.", url)


def _version(version: Version, current: str | None) -> Json:
    plan, figures = version.plan, gate_figures(version.gate)
    return {
        "name": plan.name,
        "date": plan.date,
        "is_current": plan.name == current,
        "start": "warm" if plan.warm else "cold",
        "parent": plan.parent,
        "created": version.created,
        "candidate": figures["candidate"],
        "parent_metrics": figures["current"],
    }


def _day(day: Day) -> Json:
    refused_by = "check" if day.faults else "gate" if day.outcome == REFUSED else None
    outcome = day.outcome or ("planned" if day.plan else "checked")
    has_version = day.plan and day.outcome in (PROMOTED, ROLLED_BACK)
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


def _seconds(time: str) -> float:
    moment = datetime.datetime.fromisoformat(time)
    return moment.replace(tzinfo=datetime.UTC).timestamp()


def _escaped(label: str) -> str:
    return label.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
