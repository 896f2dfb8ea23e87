"""A sweep's plots, from the rows of its table, best first."""

import json
import math
import re
import textwrap

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from xdeepfm.configs.schema import RANKING_METRICS
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.storage import Json

TITLES = {"auc": "AUC", "logloss": "Logloss", **RANKING_METRICS}
BLUE, ORANGE = "#2b6cb0", "#d9730d"
MOST_SETTINGS, MOST_FACTORS, COLUMNS = 40, 12, 3
Curve = dict[str, Json]  # a row for each of a factor's values


def short_names(keys: list[str]) -> dict[str, str]:
    """Each key's shortest ending that no other key has."""
    names = {}
    for key in keys:
        parts, others = key.split("."), [f".{other}" for other in keys if other != key]
        endings = (".".join(parts[start:]) for start in reversed(range(len(parts))))
        own = (end for end in endings if not any(other.endswith(f".{end}") for other in others))
        names[key] = next(own, key)
    return names


def plot_settings(url: str, rows: list[Json], keys: list[str], metrics: list[str]) -> None:
    rows, short = rows[:MOST_SETTINGS], short_names(keys)
    labels = [", ".join(f"{short[key]} {row[key]}" for key in keys if row[key]) for row in rows]
    labels = [textwrap.fill(label, 60) for label in labels]
    lines = max(label.count("\n") + 1 for label in labels)
    width = 0.09 * min(60, max(map(len, labels))) + 3.6 * len(metrics)
    figure = Figure(figsize=(width, 1.4 + (0.14 + 0.18 * lines) * len(rows)), layout="constrained")
    panels = figure.subplots(1, len(metrics), sharey=True)
    for axes, metric in zip(panels, metrics, strict=True):
        for split, shift in (("valid", -0.12), ("test", 0.12)):
            means, spreads = _scores(rows, f"{split}_{metric}")
            places = [at + shift for at in range(len(rows))]
            axes.errorbar(means, places, xerr=spreads, fmt="o", label=split)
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


def curves(rows: list[Json], keys: list[str]) -> dict[str, Curve]:
    """For each factor, the most rows that differ in nothing else. Of two such sets, the better.

    Layers that all have one size are two factors, their depth and their width.
    """
    settings = [_factors(row, keys) for row in rows]
    found = {}
    for factor in dict.fromkeys(name for setting in settings for name in setting):
        alike: dict[str, Curve] = {}
        for setting, row in zip(settings, rows, strict=True):
            if factor in setting:
                rest = json.dumps({**setting, factor: None})
                alike.setdefault(rest, {})[setting[factor]] = row
        curve = max(alike.values(), key=len)
        if len(curve) > 1:
            found[factor] = dict(sorted(curve.items(), key=lambda item: _in_order(item[0])))
    return found


def _factors(row: Json, keys: list[str]) -> dict[str, str]:
    factors: dict[str, str] = {}
    for key in filter(row.get, keys):
        if layers := re.fullmatch(r"\[(\d+)(,\1)*\]", row[key]):
            factors |= {f"{key}: depth": str(row[key].count(",") + 1), f"{key}: width": layers[1]}
        else:
            factors[key] = row[key]
    return factors


def _in_order(value: str) -> tuple[float, str]:
    try:
        return float(value), value
    except ValueError:
        return math.inf, value


def plot_factors(url: str, rows: list[Json], keys: list[str], monitor: str) -> None:
    """As in the xDeepFM paper: a panel for each factor, with an axis for each of two metrics."""
    found = list(curves(rows, keys).items())[:MOST_FACTORS]
    columns, lines = max(1, min(COLUMNS, len(found))), max(1, math.ceil(len(found) / COLUMNS))
    figure = Figure(figsize=(4.8 * columns, 0.3 + 3.2 * lines), layout="constrained")
    figure.suptitle(
        "Validation, mean ± SD over seeds" if found else "No two settings differ in one key alone",
        fontsize=10,
    )
    for place, (factor, curve) in enumerate(found, 1):
        axes = figure.add_subplot(lines, columns, place)
        _draw(axes, curve, "auc" if monitor == "logloss" else monitor, BLUE, "o-")
        _draw(axes.twinx(), curve, "logloss", ORANGE, "s--")
        labels = [textwrap.shorten(value, 24, placeholder="") or value[:24] for value in curve]
        is_crowded = len(labels) * max(map(len, labels)) > 36
        turned: Json = {"rotation": 35, "ha": "right"} if is_crowded else {}
        axes.set_xticks(range(len(curve)), labels, parse_math=False, **turned)
        axes.set_xlabel(factor, parse_math=False)
        axes.grid(alpha=0.3)
    _save(figure, url)


def _draw(axes: Axes, curve: Curve, metric: str, colour: str, style: str) -> None:
    means, spreads = _scores(list(curve.values()), f"valid_{metric}")
    axes.errorbar(range(len(curve)), means, spreads, fmt=style, color=colour, ms=5, capsize=3)
    axes.set_ylabel(TITLES[metric], color=colour)
    axes.tick_params(axis="y", colors=colour)
    axes.ticklabel_format(axis="y", useOffset=False)


def _scores(rows: list[Json], column: str) -> list[list[float]]:
    """The means, and the standard deviations."""
    return [[row[column + end] or math.nan for row in rows] for end in ("", "_sd")]


def _save(figure: Figure, url: str) -> None:
    with storage.create(url) as file:
        figure.savefig(file, format="png", dpi=120)
