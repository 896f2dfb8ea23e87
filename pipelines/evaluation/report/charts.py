"""The report's plots, as SVG. They hold numbers and fixed words, never a user's text."""

import base64
import io
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import DateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from xdeepfm.configs.schema import RANKING_METRICS
from xdeepfm.pipelines.storage import Json

BLUE, ORANGE, GREY, RED = "#2b6cb0", "#d9730d", "#8a94a0", "#b3261e"


def _axes(title: str, across: str) -> Axes:
    axes = Figure(figsize=(3.7, 2.9), layout="constrained").subplots()
    axes.set_title(title, loc="left", fontsize=11)
    axes.set_xlabel(across)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _image(axes: Axes) -> Json:
    text = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "xdeepfm"}):
        axes.figure.savefig(text, format="svg", metadata={"Date": None})  # type: ignore[union-attr]
    source = f"data:image/svg+xml;base64,{base64.b64encode(text.getvalue()).decode()}"
    return {"title": axes.get_title("left"), "source": source}


def learning(training: Json, best_epoch: float) -> list[Json]:
    history, (steps, losses, rows) = training["history"], np.array(training["curve"]).T
    epochs = [entry["epoch"] for entry in history]
    followed = next((key for key in RANKING_METRICS if f"valid_{key}" in history[-1]), "auc")
    title = f"Validation {RANKING_METRICS.get(followed, 'AUC')}"
    loss, score = _axes("Logloss", "epoch"), _axes(title, "epoch")
    loss.plot(
        steps / training["steps_per_epoch"], losses / rows, color=GREY, lw=1, label="training"
    )
    for axes, key in ((loss, "valid_logloss"), (score, f"valid_{followed}")):
        values = np.array([entry[key] for entry in history], float)
        axes.plot(epochs, values, "o-", color=BLUE, ms=4, label="validation")
        axes.axvline(best_epoch, color=ORANGE, ls="--", lw=1, label="kept")
    loss.legend(frameon=False, fontsize=9)
    return [_image(loss), _image(score)]


def calibration(curve: Sequence[Sequence[float]]) -> Json:
    axes = _axes("Calibration", "mean prediction")
    axes.plot(*np.array(curve).reshape(-1, 2).T, "o-", color=BLUE, ms=4)
    axes.axline((0, 0), slope=1, color=GREY, ls="--", lw=1)
    axes.set_ylabel("share of positives")
    return _image(axes)


def versions(gates: Sequence[Json]) -> Json:
    axes = _axes("AUC at each version's gate", "version, oldest first")
    for key, label, colour in (("current", "its parent", GREY), ("candidate", "the version", BLUE)):
        values = np.array([gate[key] and gate[key]["auc"] for gate in gates], float)
        axes.plot(range(1, len(gates) + 1), values, "o-", color=colour, ms=4, label=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend(frameon=False, fontsize=9)
    return _image(axes)


def by_day(
    title: str,
    dates: Sequence[str],
    lines: Mapping[str, Sequence[float | None]],
    refused: Sequence[str],
) -> Json:
    axes, numbers = _axes(title, ""), np.array(dates, "datetime64[D]").astype(int)
    for (label, values), colour in zip(lines.items(), (BLUE, GREY), strict=False):
        size = 4 if len(dates) <= 31 else 2
        axes.plot(numbers, np.array(values, float), "o-", color=colour, ms=size, label=label)
    for number in np.array(refused, "datetime64[D]").astype(int):
        axes.axvspan(number - 0.5, number + 0.5, color=RED, alpha=0.15, lw=0)
    axes.set_xlim(numbers[0] - 1, numbers[-1] + 1)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.xaxis.set_major_formatter(DateFormatter("%d %b"))
    if len(lines) > 1:
        axes.legend(frameon=False, fontsize=9)
    return _image(axes)
