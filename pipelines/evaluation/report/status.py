"""status.html: a registry's metrics, volumes and drift, day by day."""

import numpy as np

from xdeepfm.pipelines.evaluation.report import charts
from xdeepfm.pipelines.evaluation.report.templates import template
from xdeepfm.pipelines.storage import Json

DRIFT_COLUMNS, DRIFT_DAYS = 40, 21  # that the table shows


def status_page(found: Json) -> str:
    """`found` is what `xdeepfm versions --json` prints."""
    days = found["days"]
    recent = [day for day in days[-DRIFT_DAYS:] if day["health"].get("columns")]
    drift = _drift(recent)
    changing = sorted(drift, key=lambda name: -np.ptp(list(drift[name].values())))
    return template("status.html").render(
        **found,
        plots=_plots(days) if days else [],
        recent=recent,
        drift={name: drift[name] for name in changing[:DRIFT_COLUMNS]},
    )


def _drift(days: list[Json]) -> dict[str, dict[str, float]]:
    """By column, and then by date."""
    found: dict[str, dict[str, float]] = {}
    for day in days:
        for name, measures in day["health"].get("columns", {}).items():
            if "drift" in measures:
                found.setdefault(name, {})[day["date"]] = measures["drift"]
    return found


def _plots(days: list[Json]) -> list[Json]:
    def health(key: str) -> list[float | None]:
        return [day["health"].get(key) for day in days]

    def at_gate(role: str, key: str) -> list[float | None]:
        return [((day["gate"] or {}).get(role) or {}).get(key) for day in days]

    # A column such as a session's id drifts wholly every day, so each is set against itself.
    drift = _drift(days)
    medians = {name: np.median(list(own.values())) for name, own in drift.items()}
    rises = [
        max((own[date] - medians[name] for name, own in drift.items() if date in own), default=None)
        for date in (day["date"] for day in days)
    ]
    metric = "gauc" if any(health("gauc")) else "auc"
    lines = {
        f"{metric.upper()} at the gate": {
            "candidate": at_gate("candidate", metric),
            "its parent": at_gate("current", metric),
        },
        f"Current model's {metric.upper()} on the new day": {"": health(metric)},
        "Calibration at the gate": {
            "candidate": at_gate("candidate", "calibration"),
            "its parent": at_gate("current", "calibration"),
        },
        "Rows": {"": health("rows")},
        "Positive rate": {"": health("positive_rate")},
        "A column's most drift above its median": {"": rises},
    }
    dates = [day["date"] for day in days]
    refused = [day["date"] for day in days if day["outcome"] == "refused"]
    return [charts.by_day(title, dates, own, refused) for title, own in lines.items()]
