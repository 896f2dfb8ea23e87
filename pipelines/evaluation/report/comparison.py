"""A comparison of models as tables for a terminal."""

import string
from collections.abc import Sequence

from xdeepfm.configs.schema import RANKING_METRICS
from xdeepfm.pipelines.evaluation.ranking import metric_name
from xdeepfm.pipelines.storage import Json

_METRICS = {"auc": "AUC", "logloss": "logloss", "calibration": "calibration"}
_UNPAIRED = {"pr_auc": "PR-AUC", "normalized_entropy": "norm. entropy"}
_TASK_METRICS = {"rmse": "RMSE", "mae": "MAE", "r2": "R²", **_METRICS, "gauc": "GAUC"}
_SLICED = ("auc", "logloss")
LONGEST_VALUE = 30


def as_text(result: Json) -> str:
    tags = [_tag(at) for at in range(len(result["models"]))]
    rate = result["metrics"][0]["positive_rate"]
    lines = [f"{result['rows']:,} rows, {rate:.1%} of them positive."]
    lines += [f"{tag}: {_shown(name)}" for tag, name in zip(tags, result["models"], strict=True)]

    sections = [_METRICS | _UNPAIRED]
    if top_k := result["metrics"][0].get("top_k"):
        sections.append({key: metric_name(key, top_k) for key in RANKING_METRICS})
    for names in sections:
        rows = [["", *names.values()]]
        for tag, metrics in zip(tags, result["metrics"], strict=True):
            rows.append([tag, *(_number(metrics[key]) for key in names)])
        lines += ["", *_table(rows)]

    if result["differences"]:
        for names in sections:
            paired = [key for key in names if key not in _UNPAIRED]
            rows = [["", *(names[key] for key in paired)]]
            for tag, difference in zip(tags[1:], result["differences"], strict=True):
                rows.append([f"{tag} - A", *(_difference(difference, key) for key in paired)])
            lines += ["", *_table(rows)]
        draw = _shown(result["group"] or "row")
        lines.append(
            f"± is a 95% interval, with each {draw} as one draw. * marks one that leaves out 0."
        )

    for name, task in result.get("tasks", {}).items():
        title = f"Task {_shown(name)}, on {task['metrics'][0]['rows']:,} rows:"
        lines += ["", title, *_table(_task_rows(task, tags))]

    for field, slices in result["slices"].items():
        lines += ["", *_table(_slice_rows(field, slices, tags))]
    return "\n".join(lines)


def _task_rows(task: Json, tags: Sequence[str]) -> list[list[str]]:
    names = {key: name for key, name in _TASK_METRICS.items() if key in task["metrics"][0]}
    rows = [["", *names.values()]]
    for tag, metrics in zip(tags, task["metrics"], strict=True):
        rows.append([tag, *(f"{_number(metrics[key])} " for key in names)])
    for tag, difference in zip(tags[1:], task["differences"], strict=False):
        rows.append([f"{tag} - A", *(_difference(difference, key) for key in names)])
    return rows


def _slice_rows(field: str, slices: Sequence[Json], tags: Sequence[str]) -> list[list[str]]:
    """The first model's figures, and the others' differences from them."""
    header = [f"By {_shown(field)}", "rows"]
    for key in _SLICED:
        header += [f"{_METRICS[key]} A", *(f"{tag} - A" for tag in tags[1:])]
    rows = [header]
    for each in slices:
        first = each["metrics"][0]
        row = [_shown(each["value"])[:LONGEST_VALUE], f"{first['rows']:,}"]
        for key in _SLICED:
            row += [_number(first[key]), *(_difference(gap, key) for gap in each["differences"])]
        rows.append(row)
    return rows


def _tag(number: int) -> str:
    rounds, letter = divmod(number, len(string.ascii_uppercase))
    return f"{string.ascii_uppercase[letter]}{rounds or ''}"


def _shown(text: str) -> str:
    """A value in a log must not move the terminal's cursor."""
    return text if text.isprintable() else repr(text)


def _number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.4f}"


def _difference(difference: Json, key: str) -> str:
    gap, interval = difference[key], difference[f"{key}_interval"]
    if gap is None or interval is None:
        return "n/a " if gap is None else f"{gap:+.4f} "
    low, high = interval
    return f"{gap:+.4f} ± {(high - low) / 2:.4f}{'*' if low > 0 or high < 0 else ' '}"


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in rows
    ]
