"""Renders status.html, which shows retraining's rows, outcomes, metrics and drift by period."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.dates import DateFormatter
from matplotlib.ticker import EngFormatter, MaxNLocator

from xdeepfm.pipelines.artifacts.results import metric_value
from xdeepfm.pipelines.artifacts.status import (
    DayStatus,
    RegistryStatus,
    left_out_by_reason,
    total_rows,
)
from xdeepfm.pipelines.artifacts.versions import REFUSED, timestamp
from xdeepfm.pipelines.evaluation.quality.baseline import measure_at
from xdeepfm.pipelines.evaluation.report import rendering

DRIFT_TABLE_COLUMNS, DRIFT_TABLE_PERIODS = 40, 24
MAX_CHARTED_HOURS = 96  # with more hourly periods than this, a chart has a point for each day
Groups = Mapping[str, Sequence[DayStatus]]  # the periods behind each point of a chart, by its date
Series = list[float | None]  # one value for each point


def status_page(status: RegistryStatus) -> str:
    days, is_hourly = status["days"], status["period_hours"] < 24
    recent = [day for day in days if day["health"].get("columns")][-DRIFT_TABLE_PERIODS:]
    drift = _drift_by_column(recent)
    most_variable = sorted(drift, key=lambda name: -np.ptp(list(drift[name].values())))
    by_day = {date: list(own) for date, own in itertools.groupby(days, lambda d: d["date"][:10])}
    is_charted_by_day = is_hourly and len(days) > MAX_CHARTED_HOURS
    points = by_day if is_charted_by_day else {day["date"]: [day] for day in days}
    hours = 24 if is_charted_by_day else status["period_hours"]
    return rendering.template("status.html").render(
        **status,
        written=timestamp(),
        plots=charts(points, hours) if days else [],
        is_charted_by_day=is_charted_by_day,
        by_day=by_day if is_hourly else {},
        left_out=left_out_by_reason(days),
        first_counted=next((d["date"] for d in days if d["rows"]["counted"] is not None), None),
        total=total_rows,
        outcome_counts=lambda own: Counter(day["outcome"] for day in own).most_common(),
        eventful=[day for day in days if _is_eventful(day)],
        recent=recent,
        drift={name: drift[name] for name in most_variable[:DRIFT_TABLE_COLUMNS]},
    )


def _is_eventful(day: DayStatus) -> bool:
    """Returns whether a period was refused, or has had more than one outcome."""
    return len(day["history"]) > 1 or day["outcome"] == REFUSED


def _drift_by_column(days: Sequence[DayStatus]) -> dict[str, dict[str, float]]:
    """Returns each column's drift in each period that has one."""
    drift: dict[str, dict[str, float]] = {}
    for day in days:
        for name, column in day["health"].get("columns", {}).items():
            if "drift" in column:
                drift.setdefault(name, {})[day["date"]] = column["drift"]
    return drift


def _largest_excess_drift(days: Sequence[DayStatus]) -> dict[str, float]:
    """Returns, by period, the most by which any column's drift exceeds that column's median.

    A column such as a session id drifts completely every day, so raw drift would say nothing.
    """
    largest: dict[str, float] = {}
    for by_date in _drift_by_column(days).values():
        median = float(np.median(list(by_date.values())))
        for date, drift in by_date.items():
            largest[date] = max(largest.get(date, -1.0), drift - median)
    return largest


def charts(points: Groups, hours: int) -> list[rendering.Chart]:
    """Draws the page's charts. Each point covers this many hours."""
    days = [day for own in points.values() for day in own]

    def series(value: Callable[[DayStatus], float | None], combine: Any = np.median) -> Series:
        known = ([v for day in own if (v := value(day)) is not None] for own in points.values())
        return [float(combine(values)) if values else None for values in known]

    def measure(key: str) -> Series:
        return series(lambda day: measure_at(day["health"], key))

    def at_gate(role: Literal["candidate", "current"], key: str) -> Series:
        return series(lambda d: metric_value(d["gate"][role] or {}, key) if d["gate"] else None)

    def rows(*keys: str) -> dict[str, Series]:
        totals = {key: [total_rows(own, key) for own in points.values()] for key in keys}
        return {key.replace("_", " "): list(values) for key, values in totals.items()}

    metric, drift = "gauc" if any(measure("gauc")) else "auc", _largest_excess_drift(days)
    lines = {
        "Rows": rows("learned", "arrived"),
        "Rows late or left out": rows("late", "left_out"),
        "Positive rate": {"": measure("positive_rate")},
        f"{metric.upper()} at the gate": {
            "candidate": at_gate("candidate", metric),
            "its parent": at_gate("current", metric),
        },
        f"Served model's {metric.upper()} on new rows": {"": measure(metric)},
        "Calibration at the gate": {
            "candidate": at_gate("candidate", "calibration"),
            "its parent": at_gate("current", "calibration"),
        },
        "Largest rise in a column's drift": {"": series(lambda day: drift.get(day["date"]), max)},
    }
    return [_chart(title, points, hours, own) for title, own in lines.items()]


def _chart(title: str, points: Groups, hours: int, lines: Mapping[str, Series]) -> rendering.Chart:
    axes, width = rendering.new_axes(title, ""), hours / 24
    times = np.array(list(points), "datetime64[h]").astype(int) / 24  # matplotlib counts in days
    size = 4 if len(times) <= 31 else 2
    styles = zip(lines.items(), (rendering.BLUE, rendering.GREY), (3, 2), strict=False)
    for (label, values), colour, layer in styles:
        line = np.array(values, float)
        axes.plot(times, line, "o-", color=colour, ms=size, lw=size / 3, label=label, zorder=layer)
    for time, own in zip(times, points.values(), strict=True):
        if refused := sum(day["outcome"] == REFUSED for day in own):
            shade = 0.06 + 0.14 * refused / len(own)
            axes.axvspan(time - width / 2, time + width / 2, color=rendering.RED, alpha=shade, lw=0)
    axes.set_xlim(times[0] - 0.6 * width, times[-1] + 0.6 * width)
    shows_hours = hours < 24 and times[-1] - times[0] < 3
    if shows_hours:
        axes.set_xticks(times[:: -(-len(times) // 4)])
    else:
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter(DateFormatter("%H:%M\n%d %b" if shows_hours else "%d %b"))
    if title.startswith("Rows"):
        axes.set_ylim(0, max(axes.get_ylim()[1], 4) * 1.05)
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    elif title.endswith("rate"):
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.4g}%")
    elif title.endswith("drift"):  # on a scale of its own, sampling noise would look alarming
        axes.set_ylim(top=max(axes.get_ylim()[1], 0.1))
    elif title.startswith("Calibration"):
        axes.axhline(1, color=rendering.GREY, ls="--", lw=1)
    if len(lines) > 1:
        axes.figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    return rendering.Chart.of(axes)
