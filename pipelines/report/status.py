"""status.html: a registry's metrics, volumes and drift, day by day."""

import numpy as np

from xdeepfm.pipelines.io.storage import Json
from xdeepfm.pipelines.report import charts
from xdeepfm.pipelines.report.templates import template

DRIFT_COLUMNS, DRIFT_DAYS = 40, 21  # that the table shows


def status_page(found: Json) -> str:
    """`found` is what `xdeepfm versions --json` prints."""
    days = found["days"]
    recent = [day for day in days[-DRIFT_DAYS:] if day["health"].get("columns")]
    drift: dict[str, dict[str, float]] = {}
    for day in recent:
        for name, measures in day["health"]["columns"].items():
            if "drift" in measures:
                drift.setdefault(name, {})[day["date"]] = measures["drift"]
    changing = sorted(drift, key=lambda name: -np.ptp(list(drift[name].values())))
    return template("status.html").render(
        **found,
        plots=_plots(days) if days else [],
        recent=recent,
        drift={name: drift[name] for name in changing[:DRIFT_COLUMNS]},
    )


def _plots(days: list[Json]) -> list[Json]:
    def health(key: str) -> list[float | None]:
        return [day["health"].get(key) for day in days]

    def at_gate(role: str, key: str) -> list[float | None]:
        return [((day["gate"] or {}).get(role) or {}).get(key) for day in days]

    def most(key: str) -> list[float | None]:
        columns = (day["health"].get("columns", {}).values() for day in days)
        return [max((c[key] for c in own if key in c), default=None) for own in columns]

    def mean_drift() -> list[float | None]:
        columns = (day["health"].get("columns", {}).values() for day in days)
        drifts = ([column["drift"] for column in own if "drift" in column] for own in columns)
        return [float(np.mean(own)) if own else None for own in drifts]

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
        "Drift from the day before": {"mean column": mean_drift(), "the most": most("drift")},
    }
    dates = [day["date"] for day in days]
    refused = [day["date"] for day in days if day["outcome"] == "refused"]
    return [charts.by_day(title, dates, own, refused) for title, own in lines.items()]
