"""Renders status.html, which shows retraining's metrics, volumes and drift day by day."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from xdeepfm.pipelines.artifacts.results import DayStatus, RegistryStatus, metric_value
from xdeepfm.pipelines.artifacts.versions import REFUSED
from xdeepfm.pipelines.evaluation.quality.baseline import measure_at
from xdeepfm.pipelines.evaluation.report import rendering

DRIFT_TABLE_COLUMNS, DRIFT_TABLE_DAYS = 40, 21
Series = list[float | None]  # one value for each day


def status_page(status: RegistryStatus) -> str:
    days = status["days"]
    recent = [day for day in days[-DRIFT_TABLE_DAYS:] if day["health"].get("columns")]
    drift = _drift_by_column(recent)
    most_variable = sorted(drift, key=lambda name: -np.ptp(list(drift[name].values())))
    return rendering.template("status.html").render(
        **status,
        plots=_charts(days) if days else [],
        recent=recent,
        drift={name: drift[name] for name in most_variable[:DRIFT_TABLE_COLUMNS]},
    )


def _drift_by_column(days: Sequence[DayStatus]) -> dict[str, dict[str, float]]:
    """Returns each column's drift on each date that has one."""
    drift: dict[str, dict[str, float]] = {}
    for day in days:
        for name, column in day["health"].get("columns", {}).items():
            if "drift" in column:
                drift.setdefault(name, {})[day["date"]] = column["drift"]
    return drift


def _largest_excess_drift(days: Sequence[DayStatus]) -> Series:
    """Returns, for each day, the most by which any column's drift exceeds that column's median.

    A column such as a session id drifts completely every day, so raw drift would say nothing.
    """
    excess: dict[str, list[float]] = {day["date"]: [] for day in days}
    for by_date in _drift_by_column(days).values():
        median = float(np.median(list(by_date.values())))
        for date, drift in by_date.items():
            excess[date].append(drift - median)
    return [max(values, default=None) for values in excess.values()]


def _charts(days: Sequence[DayStatus]) -> list[rendering.Chart]:
    def measure(key: str) -> Series:
        return [measure_at(day["health"], key) for day in days]

    def at_gate(role: Literal["candidate", "current"], key: str) -> Series:
        by_day = (day["gate"][role] if day["gate"] else None for day in days)
        return [metric_value(metrics, key) if metrics else None for metrics in by_day]

    metric = "gauc" if any(measure("gauc")) else "auc"
    charts = {
        f"{metric.upper()} at the gate": {
            "candidate": at_gate("candidate", metric),
            "its parent": at_gate("current", metric),
        },
        f"Current model's {metric.upper()} on the new day": {"": measure(metric)},
        "Calibration at the gate": {
            "candidate": at_gate("candidate", "calibration"),
            "its parent": at_gate("current", "calibration"),
        },
        "Rows": {"": measure("rows")},
        "Positive rate": {"": measure("positive_rate")},
        "Unusual drift, worst column": {"": _largest_excess_drift(days)},
    }
    dates = [day["date"] for day in days]
    refused = [day["date"] for day in days if day["outcome"] == REFUSED]
    return [rendering.daily_chart(title, dates, lines, refused) for title, lines in charts.items()]
