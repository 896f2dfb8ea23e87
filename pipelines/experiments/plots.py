"""Draws a sweep's plots from the rows of its summary table."""

import json
import math
import re
import textwrap
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from xdeepfm.configs.schema import RANKING_METRICS
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.experiments.table import SPLITS, TASK_PREFIX, SummaryRow

TITLES = {"auc": "AUC", "logloss": "Logloss", **RANKING_METRICS}
BLUE, ORANGE = "#2b6cb0", "#d9730d"
MAX_SETTINGS, MAX_FACTORS, PANEL_COLUMNS = 40, 12, 3


def write_plots(output: str, rows: Sequence[SummaryRow], monitor: str) -> None:
    """Writes results.png and factors.png. The rows must be ordered best first."""
    _plot_settings(storage.join(output, "results.png"), rows[:MAX_SETTINGS])
    _plot_factors(storage.join(output, "factors.png"), rows, monitor)


def short_names(keys: list[str]) -> dict[str, str]:
    """Maps each dotted key to its shortest ending that no other key has."""
    names = {}
    for key in keys:
        parts, others = key.split("."), [f".{other}" for other in keys if other != key]
        endings = (".".join(parts[start:]) for start in reversed(range(len(parts))))
        unique = (end for end in endings if not any(other.endswith(f".{end}") for other in others))
        names[key] = next(unique, key)
    return names


def _plot_settings(url: str, rows: Sequence[SummaryRow]) -> None:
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
    _save(figure, url)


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


def _plot_factors(url: str, rows: Sequence[SummaryRow], monitor: str) -> None:
    """Draws a panel for each factor, with an axis for each of two metrics, as the paper does."""
    panels = list(curves([row.settings for row in rows]).items())[:MAX_FACTORS]
    columns = max(1, min(PANEL_COLUMNS, len(panels)))
    lines = max(1, math.ceil(len(panels) / PANEL_COLUMNS))
    figure = Figure(figsize=(4.8 * columns, 0.3 + 3.2 * lines), layout="constrained")
    figure.suptitle(
        "Validation, mean ± SD over seeds" if panels else "No two settings differ in one key alone",
        fontsize=10,
    )
    for position, (factor, curve) in enumerate(panels, 1):
        axes, points = (
            figure.add_subplot(lines, columns, position),
            [rows[index] for index in curve.values()],
        )
        _draw_curve(axes, points, "auc" if monitor == "logloss" else monitor, BLUE, "o-")
        _draw_curve(axes.twinx(), points, "logloss", ORANGE, "s--")
        labels = [textwrap.shorten(value, 24, placeholder="") or value[:24] for value in curve]
        is_crowded = len(labels) * max(map(len, labels)) > 36
        rotation, alignment = (35, "right") if is_crowded else (0, "center")
        axes.set_xticks(
            range(len(curve)), labels, parse_math=False, rotation=rotation, ha=alignment
        )
        axes.set_xlabel(factor, parse_math=False)
        axes.grid(alpha=0.3)
    _save(figure, url)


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


def _save(figure: Figure, url: str) -> None:
    with storage.create(url) as file:
        figure.savefig(file, format="png", dpi=120)
