"""Draws a sweep's plots from the rows of its summary table, or from a search's trials."""

import json
import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from xdeepfm.configs.schema import RANKING_METRICS
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.experiments.space import Grid, Point, Range
from xdeepfm.pipelines.experiments.table import SPLITS, TASK_PREFIX, SummaryRow

TITLES = {"auc": "AUC", "logloss": "Logloss", **RANKING_METRICS}
BLUE, ORANGE = "#2b6cb0", "#d9730d"
MAX_SETTINGS, MAX_FACTORS, PANEL_COLUMNS = 40, 12, 3


@dataclass(frozen=True)
class TrialMark:
    number: int
    point: Point
    score: float
    stopped_early: bool
    is_best: bool


def short_names(keys: list[str]) -> dict[str, str]:
    """Maps each dotted key to its shortest ending that no other key has."""
    names = {}
    for key in keys:
        parts, others = key.split("."), [f".{other}" for other in keys if other != key]
        endings = (".".join(parts[start:]) for start in reversed(range(len(parts))))
        unique = (end for end in endings if not any(other.endswith(f".{end}") for other in others))
        names[key] = next(unique, key)
    return names


def plot_settings(output: str, rows: Sequence[SummaryRow]) -> None:
    """Writes results.png. The rows must be ordered best first."""
    rows = [row for row in rows if not row.stopped_early][:MAX_SETTINGS] or rows
    metrics = [name for name in rows[0].scores["valid"] if not name.startswith(TASK_PREFIX)]
    short = short_names(list(rows[0].settings))
    labels = [
        ", ".join(f"{short[key]} {value}" for key, value in row.settings.items() if value)
        for row in rows
    ]
    labels = [textwrap.fill(label, 60) for label in labels]
    lines = max(label.count("\n") + 1 for label in labels)
    width = 0.09 * min(60, max(map(len, labels))) + 3.6 * len(metrics)
    figure = Figure(figsize=(width, 1.4 + (0.14 + 0.18 * lines) * len(rows)), layout="constrained")
    panels = figure.subplots(1, len(metrics), sharey=True)
    for axes, metric in zip(panels, metrics, strict=True):
        for split, shift in zip(SPLITS, (-0.12, 0.12), strict=True):
            means, deviations = _means_and_deviations(rows, split, metric)
            positions = [index + shift for index in range(len(rows))]
            axes.errorbar(means, positions, xerr=deviations, fmt="o", label=split)
        axes.set_xlabel(f"{TITLES[metric]}, mean ± SD over seeds")
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.ticklabel_format(axis="x", useOffset=False)
        axes.grid(alpha=0.3)
    panels[0].set_yticks(range(len(rows)), labels, parse_math=False)
    panels[0].set_ylim(len(rows) - 0.5, -0.5)
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=2, frameon=False
    )
    _save(figure, output, "results.png")


def curves(settings: Sequence[Mapping[str, str]]) -> dict[str, dict[str, int]]:
    """Finds, for each factor, the largest set of settings that differ only in that factor.

    Returns the index of a setting by factor and by the factor's value. Of two sets that are equally
    large, the one that comes first is taken.
    """
    factors = [_factors(setting) for setting in settings]
    by_factor = {}
    for factor in dict.fromkeys(name for values in factors for name in values):
        by_other_factors: dict[str, dict[str, int]] = {}
        for index, values in enumerate(factors):
            if factor in values:
                others = json.dumps({**values, factor: None})
                by_other_factors.setdefault(others, {})[values[factor]] = index
        curve = max(by_other_factors.values(), key=len)
        if len(curve) > 1:
            by_factor[factor] = {value: curve[value] for value in sorted(curve, key=_numbers_first)}
    return by_factor


def _factors(setting: Mapping[str, str]) -> dict[str, str]:
    """Returns a factor for each key, or two for a list of equal layers: depth and width."""
    factors: dict[str, str] = {}
    for key, value in setting.items():
        if layers := re.fullmatch(r"\[(\d+)(,\1)*\]", value):
            factors |= {f"{key}: depth": str(value.count(",") + 1), f"{key}: width": layers[1]}
        elif value:
            factors[key] = value
    return factors


def _numbers_first(value: str) -> tuple[float, str]:
    try:
        return float(value), value
    except ValueError:
        return math.inf, value


def plot_factors(output: str, rows: Sequence[SummaryRow], monitor: str) -> None:
    """Draws a panel for each factor, with an axis for each of two metrics, as the paper does."""
    panels = list(curves([row.settings for row in rows]).items())[:MAX_FACTORS]
    figure, all_axes = _panels(len(panels))
    figure.suptitle(
        "Validation, mean ± SD over seeds" if panels else "No two settings differ in one key alone",
        fontsize=10,
    )
    for axes, (factor, curve) in zip(all_axes, panels, strict=True):
        points = [rows[index] for index in curve.values()]
        _draw_curve(axes, points, "auc" if monitor == "logloss" else monitor, BLUE, "o-")
        _draw_curve(axes.twinx(), points, "logloss", ORANGE, "s--")
        _label_values(axes, list(curve))
        axes.set_xlabel(factor, parse_math=False)
    _save(figure, output, "factors.png")


def plot_search(output: str, marks: Sequence[TrialMark], grids: list[Grid], metric: str) -> None:
    """Writes a search's factors.png: each trial's score against its number and each key."""
    spans = {key: values for grid in grids for key, values in grid.items()}
    keys = list(spans)[: MAX_FACTORS - 1]
    figure, (progress, *all_axes) = _panels(1 + len(keys))
    _draw_marks(progress, [(mark.number, mark) for mark in marks], "trial", metric)
    progress.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    for axes, key in zip(all_axes, keys, strict=True):
        own = [(mark.point[key], mark) for mark in marks if key in mark.point]
        values = sorted({text for text, _ in own}, key=_numbers_first)
        span = spans[key]
        if isinstance(span, Range) and all(text in span for text in values):
            _draw_marks(axes, [(float(text), mark) for text, mark in own], key, metric)
            if span.is_log and values:
                axes.set_xscale("log")
                steps = (1, 2, 5) if span.high / span.low < 300 else (1,)
                axes.xaxis.set_major_locator(LogLocator(subs=steps))
                axes.xaxis.set_major_formatter("{x:g}")
                axes.xaxis.set_minor_formatter(NullFormatter())
        elif values:
            _draw_marks(axes, [(values.index(text), mark) for text, mark in own], key, metric)
            _label_values(axes, values)
    _save(figure, output, "factors.png")


def _draw_marks(
    axes: Axes, placed: Sequence[tuple[float, TrialMark]], name: str, metric: str
) -> None:
    for label, style, colour, chosen in (
        ("finished", "o", BLUE, [pair for pair in placed if not pair[1].stopped_early]),
        ("stopped early", "x", "grey", [pair for pair in placed if pair[1].stopped_early]),
        ("best", "o", ORANGE, [pair for pair in placed if pair[1].is_best]),
    ):
        positions, scores = [x for x, _ in chosen], [mark.score for _, mark in chosen]
        axes.plot(positions, scores, style, color=colour, label=label)
    axes.set_xlabel(name, parse_math=False)
    axes.set_ylabel(f"Validation {metric}")
    axes.ticklabel_format(axis="y", useOffset=False)


def _panels(count: int) -> tuple[Figure, list[Axes]]:
    columns, lines = max(1, min(PANEL_COLUMNS, count)), max(1, math.ceil(count / PANEL_COLUMNS))
    figure = Figure(figsize=(4.8 * columns, 0.3 + 3.2 * lines), layout="constrained")
    for index in range(count):
        figure.add_subplot(lines, columns, index + 1).grid(alpha=0.3)
    return figure, figure.axes


def _label_values(axes: Axes, values: Sequence[str]) -> None:
    labels = [textwrap.shorten(value, 24, placeholder="") or value[:24] for value in values]
    is_crowded = len(labels) * max(map(len, labels)) > 36
    rotation, alignment = (35, "right") if is_crowded else (0, "center")
    axes.set_xticks(range(len(labels)), labels, parse_math=False, rotation=rotation, ha=alignment)


def _draw_curve(
    axes: Axes, rows: Sequence[SummaryRow], metric: str, colour: str, style: str
) -> None:
    means, deviations = _means_and_deviations(rows, "valid", metric)
    axes.errorbar(range(len(rows)), means, deviations, fmt=style, color=colour, ms=5, capsize=3)
    axes.set_ylabel(TITLES[metric], color=colour)
    axes.tick_params(axis="y", colors=colour)
    axes.ticklabel_format(axis="y", useOffset=False)


def _means_and_deviations(
    rows: Sequence[SummaryRow], split: str, metric: str
) -> tuple[list[float], list[float]]:
    scores = [row.scores[split][metric] for row in rows]
    means = [score.mean or math.nan for score in scores]
    return means, [score.deviation or math.nan for score in scores]


def _save(figure: Figure, output: str, name: str) -> None:
    with storage.create(storage.join(output, name)) as file:
        figure.savefig(file, format="png", dpi=120)
