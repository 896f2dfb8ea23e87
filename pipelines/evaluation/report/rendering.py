"""Renders the HTML pages' templates, and draws their charts as SVG.

The templates escape every value. Charts hold only numbers and fixed words, never a user's text.
"""

import base64
import functools
import io
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources

import jinja2
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from xdeepfm.configs.schema import RANKING_METRICS
from xdeepfm.pipelines.artifacts.results import BlendTradeoffs, GateMetrics, Metrics
from xdeepfm.pipelines.artifacts.run import TrainingRecord

BLUE, ORANGE, GREY, RED = "#2b6cb0", "#d9730d", "#8a94a0", "#b3261e"
TASK_COLOURS = (BLUE, ORANGE, "#17703c", "#8e44ad", RED, "#0f9bb0", "#8c6d31", "#d6589f", GREY)


@functools.cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        loader=jinja2.FunctionLoader(_template_source),
    )
    environment.filters |= {"n": _format_number, "time": _format_time, "duration": _format_duration}
    return environment.get_template(name)


def _template_source(name: str) -> str:
    return (resources.files(__package__) / name).read_text("utf-8")


def _format_number(value: float | None, spec: str = ".4f") -> str:
    return "n/a" if value is None else format(value, spec)


def _format_time(timestamp: str) -> str:
    return timestamp[:16].replace("T", " ") + " UTC" if timestamp else ""


def _format_duration(seconds: float) -> str:
    unit, size = ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 120 else ("s", 1)
    return f"{seconds / size:.1f} {unit}"


@dataclass(frozen=True)
class Chart:
    title: str
    source: str  # a data URL

    @classmethod
    def of(cls, axes: Axes) -> "Chart":
        svg = io.BytesIO()
        with matplotlib.rc_context({"svg.hashsalt": "xdeepfm"}):  # for the same bytes every time
            axes.figure.savefig(svg, format="svg", metadata={"Date": None})  # type: ignore[union-attr]
        encoded = base64.b64encode(svg.getvalue()).decode()
        return cls(axes.get_title("left"), f"data:image/svg+xml;base64,{encoded}")


def new_axes(title: str, x_label: str) -> Axes:
    axes = Figure(figsize=(3.7, 2.9), layout="constrained").subplots()
    axes.set_title(title, loc="left", fontsize=11)
    axes.set_xlabel(x_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def learning_curves(training: TrainingRecord, best_epoch: float) -> list[Chart]:
    """Draws the logloss and the monitored metric against the epoch."""
    history, (steps, losses, rows) = training["history"], np.array(training["curve"]).T
    epochs = [entry["epoch"] for entry in history]
    monitored = next((key for key in RANKING_METRICS if f"valid_{key}" in history[-1]), "auc")
    loss = new_axes("Logloss", "epoch")
    score = new_axes(f"Validation {RANKING_METRICS.get(monitored, 'AUC')}", "epoch")
    training_epochs = steps / training["steps_per_epoch"]
    loss.plot(training_epochs, losses / rows, color=GREY, lw=1, label="training")
    for axes, key in ((loss, "valid_logloss"), (score, f"valid_{monitored}")):
        values = np.array([entry.get(key) for entry in history], float)
        axes.plot(epochs, values, "o-", color=BLUE, ms=4, label="validation")
        axes.axvline(best_epoch, color=ORANGE, ls="--", lw=1, label="kept")
        axes.set_xlim(0, 1.04 * max(epochs[-1], training_epochs[-1]))
    loss.legend(frameon=False, fontsize=9)
    return [Chart.of(loss), Chart.of(score)]


def calibration_chart(curve: Sequence[Sequence[float]]) -> Chart:
    axes = new_axes("Calibration", "mean prediction")
    axes.plot(*np.array(curve).reshape(-1, 2).T, "o-", color=BLUE, ms=4)
    axes.axline((0, 0), slope=1, color=GREY, ls="--", lw=1)
    axes.set_ylabel("share of positives")
    return Chart.of(axes)


def position_chart(positions: Mapping[str, tuple[float, float]]) -> Chart | None:
    """Draws the learned and the logged rate at each position whose name is a number or a range."""
    numbered = {
        match[1]: rates
        for name, rates in positions.items()
        if (match := re.fullmatch(r"(-?[\d.,]+)( to \S+)?", name))
    }
    if len(numbered) < 2:
        return None
    axes, places = new_axes("Position effect", "position"), range(len(numbered))
    learned, logged = np.array(list(numbered.values())).T
    size, step = 4 if len(places) <= 31 else 2, -(-len(places) // 8)
    axes.plot(places, learned, "o-", color=BLUE, ms=size, label="learned, for the same row")
    axes.plot(places, logged, "o-", color=GREY, ms=size, lw=1, label="in the log", zorder=1)
    axes.set_xticks(places[::step], list(numbered)[::step])
    axes.set_ylim(bottom=0)
    axes.set_ylabel("relative rate of positives")
    axes.legend(frameon=False, fontsize=9)
    return Chart.of(axes)


def blend_charts(blend: BlendTradeoffs) -> dict[str, Chart]:
    """Draws, for each weight of the blend, how every task's ranking changes as the weight moves."""
    charts = {}
    for moved, points in blend["curves"].items():
        axes = new_axes(f"Change in {blend['metric'].upper()}", "weight")
        weights, places = [point["weight"] for point in points], range(len(points))
        for task, colour in zip(blend["base"], itertools.cycle(TASK_COLOURS)):
            changes = np.array([point["changes"][task] for point in points], float)
            ends = np.array([point["intervals"][task] or [np.nan] * 2 for point in points])
            axes.plot(places, changes, "o-", color=colour, ms=4)
            axes.fill_between(places, ends[:, 0], ends[:, 1], color=colour, alpha=0.15, lw=0)
        present = np.abs(np.subtract(weights, blend["weights"].get(moved, 0))).argmin()
        axes.axvline(float(present), color=GREY, ls="--", lw=1)
        axes.axhline(0, color=GREY, lw=1, zorder=1)
        axes.set_xticks(places, [f"{weight:.3g}" for weight in weights], fontsize=8)
        charts[moved] = Chart.of(axes)
    return charts


def versions_chart(gates: Sequence[GateMetrics]) -> Chart:
    axes = new_axes("AUC at each version's gate", "version, oldest first")
    lines: list[tuple[str, str, Sequence[Metrics | None]]] = [
        ("its parent", GREY, [gate["current"] for gate in gates]),
        ("the version", BLUE, [gate["candidate"] for gate in gates]),
    ]
    for label, colour, by_version in lines:
        aucs = np.array([metrics["auc"] if metrics else None for metrics in by_version], float)
        axes.plot(range(1, len(gates) + 1), aucs, "o-", color=colour, ms=4, label=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend(frameon=False, fontsize=9)
    return Chart.of(axes)
