"""Compares several models on the same rows, with a confidence interval for each difference.

A metric's sampling error is approximately a sum of one term per row; for the AUC these are DeLong's
terms. The variance of a difference between two models is then the variance of the differences of
their terms. The terms are summed within each group first, since only groups are independent. They
depend on the final metrics, so the rows are spilled to disk for a second pass.
"""

import string
from collections.abc import Iterable, Mapping, Sequence
from typing import cast

import numpy as np

from xdeepfm.configs.schema import Train
from xdeepfm.pipelines.artifacts.results import (
    ComparisonReport,
    ComparisonResult,
    Interval,
    Metrics,
    PairedMetrics,
    ServedDifferences,
    metric_chance,
    metric_interval,
    metric_value,
)
from xdeepfm.pipelines.evaluation.metrics import CAPACITY, ScoreHistogram, sigmoid
from xdeepfm.pipelines.evaluation.orders import BLENDED, WITH_POSITION, in_order
from xdeepfm.pipelines.evaluation.ranking import (
    GroupSpill,
    RankingMeans,
    chance_by_group,
    margin_of_error,
    metrics_by_group,
    ranking_titles,
)
from xdeepfm.pipelines.evaluation.slices import SLICE_CAPACITY
from xdeepfm.pipelines.features.hashing import mix
from xdeepfm.pipelines.runtime.tables import text_table

SPILL_FILES = 128
MAX_SLICE_NAME_LENGTH, SHOWN_DIFFERENCES = 30, 10
# The titles of the metrics whose differences get an interval, and of the others.
_PAIRED = {"auc": "AUC", "logloss": "logloss", "calibration": "calibration"}
_UNPAIRED = {"pr_auc": "PR-AUC", "normalized_entropy": "norm. entropy"}
_TASK_TITLES = {"rmse": "RMSE", "mae": "MAE", "r2": "R²", **_PAIRED}
_ORDER_TITLES = {
    WITH_POSITION: "with the logged position",
    BLENDED: "ranked by each model's blend",
}
MIN_SLICE_CLASS_ROWS = 5  # with fewer rows of a class, a slice's AUC gets no interval
_SLICE_METRICS = ("auc", "logloss")


class _Subset:
    """Accumulates the comparison on all the rows, or on those of one slice."""

    def __init__(self, models: int, capacity: int) -> None:
        self.scores = [ScoreHistogram(capacity) for _ in range(models)]
        self.squares = np.zeros((models, len(_PAIRED)))
        self.draws = self.positives = 0
        self.metrics: list[Metrics] = []

    def add(self, rows: np.ndarray) -> None:
        self.positives += int(rows["label"].sum())
        for scores, logits in zip(self.scores, rows["logits"].T, strict=True):
            scores.add(logits, rows["label"], rows["weight"])

    def add_errors(self, rows: np.ndarray) -> None:
        """Adds the error terms of some whole groups, in the second pass."""
        groups, group_of_row = np.unique(rows["group"], return_inverse=True)
        self.draws += len(groups)
        first = self._error_terms(0, rows)
        for model in range(1, len(self.scores)):
            for metric, terms in enumerate(self._error_terms(model, rows) - first):
                self.squares[model, metric] += np.square(np.bincount(group_of_row, terms)).sum()

    def _error_terms(self, model: int, rows: np.ndarray) -> np.ndarray:
        """Returns a (3, rows) array of terms, for the AUC, the logloss and the calibration."""
        scores, metrics = self.scores[model], self.metrics[model]
        logits, labels = rows["logits"][:, model].astype(np.float64), rows["label"]
        negative, positive = scores.class_weights()
        terms = np.zeros((len(_PAIRED), len(rows)))
        losses = np.logaddexp(0, logits) - labels * logits
        terms[1] = (losses - metrics["logloss"]) / (negative + positive or 1)
        if metrics["auc"] is not None:
            class_weight = np.where(labels, positive, negative)
            terms[0] = (scores.placements(logits, labels) - metrics["auc"]) / class_weight
            terms[2] = (sigmoid(logits) - metrics["calibration"] * labels) / positive
        return terms * rows["weight"]

    def result(self, min_class_rows: int = 0) -> PairedMetrics:
        differences = [self._differences(model) for model in range(1, len(self.metrics))]
        if min(self.positives, self.scores[0].rows - self.positives) < min_class_rows:
            for difference in differences:
                difference["auc_interval"] = difference["calibration_interval"] = None
        return {"metrics": self.metrics, "differences": differences}

    def _differences(self, model: int) -> Metrics:
        result: dict[str, float | Interval | None] = {}
        for name, squares in zip(_PAIRED, self.squares[model], strict=True):
            result[name] = result[f"{name}_interval"] = None
            first, value = (metric_value(self.metrics[index], name) for index in (0, model))
            if first is not None and value is not None:
                result[name] = difference = float(value - first)
                if (margin := margin_of_error(squares, self.draws)) is not None:
                    result[f"{name}_interval"] = [difference - margin, difference + margin]
        return cast(Metrics, result)


class Comparison:
    """Accumulates several models' logits on the same rows. The first model is the reference."""

    def __init__(
        self, models: int, grouped: bool, sliced_by: Sequence[str] = (), top_k: int = Train.top_k
    ) -> None:
        self.models, self.grouped, self.sliced_by, self.top_k = models, grouped, sliced_by, top_k
        self.rows = self.positives = 0
        self._whole = _Subset(models, CAPACITY)
        self._slices: dict[tuple[int, int], _Subset] = {}  # by feature's index and slice's number
        scalars = [("group", "i8"), ("has_group", "?"), ("label", "f4"), ("weight", "f4")]
        vectors = [("logits", "f4", (models,)), ("slices", "u4", (len(sliced_by),))]
        self._spill = GroupSpill(np.dtype([*scalars, *vectors]), SPILL_FILES)

    def add(
        self,
        logits: np.ndarray,
        labels: np.ndarray,
        weights: np.ndarray | float = 1,
        groups: np.ndarray | int = 0,
        members: Sequence[np.ndarray] = (),
    ) -> None:
        """Adds (models, rows) logits, with a (slices, rows) mask for each feature in `sliced_by`.

        A row whose group is 0 counts as independent of all others.
        """
        rows = np.zeros(len(labels), self._spill.dtype)
        rows["logits"], rows["label"], rows["weight"] = logits.T, labels, weights
        rows["has_group"] = np.not_equal(groups, 0)
        unique_groups = mix(np.arange(self.rows, self.rows + len(rows))).view(np.int64)
        rows["group"] = np.where(rows["has_group"], groups, unique_groups)
        self.rows, self.positives = self.rows + len(rows), self.positives + int(labels.sum())
        self._whole.add(rows)
        for feature, mask in enumerate(members):
            for number in np.flatnonzero(mask.any(1)).tolist():
                if (feature, number) not in self._slices:
                    self._slices[feature, number] = _Subset(self.models, SLICE_CAPACITY)
                self._slices[feature, number].add(rows[mask[number]])
                rows["slices"][mask[number], feature] |= 1 << number
        if self.grouped or self.models > 1:
            self._spill.add(rows)

    def result(self, slice_names: Sequence[Mapping[int, str]] = ()) -> ComparisonResult:
        """Runs the second pass and returns the result. Call this only once."""
        for subset in (self._whole, *self._slices.values()):
            subset.metrics = [scores.metrics() for scores in subset.scores]
        ranking = [RankingMeans() for _ in range(self.models)]
        ranking_differences = [RankingMeans() for _ in range(self.models)]
        for rows in self._spill.parts():
            self._whole.add_errors(rows)
            for (feature, number), subset in self._slices.items():
                if (in_slice := rows["slices"][:, feature] >> number & 1 == 1).any():
                    subset.add_errors(rows[in_slice])
            _add_ranking(rows[rows["has_group"]], ranking, ranking_differences, self.top_k)

        whole = self._whole.result()
        if self.grouped:
            for metrics, means in zip(whole["metrics"], ranking, strict=True):
                metrics.update(means.metrics(self.top_k))
            for metrics, means in zip(whole["differences"], ranking_differences[1:], strict=True):
                metrics.update(means.with_intervals())
        slices: dict[str, list[PairedMetrics]] = {
            name: [
                {"value": value, **self._slices[feature, number].result(MIN_SLICE_CLASS_ROWS)}
                for number, value in names.items()
                if (feature, number) in self._slices
            ]
            for feature, (name, names) in enumerate(zip(self.sliced_by, slice_names, strict=True))
        }
        return {"metrics": whole["metrics"], "differences": whole["differences"], "slices": slices}


def _add_ranking(
    rows: np.ndarray, means: list[RankingMeans], differences: list[RankingMeans], top_k: int
) -> None:
    """Adds each model's ranking metrics on some whole groups, and their paired differences."""
    if not len(rows):
        return
    by_model = [
        metrics_by_group(rows["group"], logits, rows["label"], rows["weight"], top_k)
        for logits in rows["logits"].T
    ]
    chance = chance_by_group(rows["group"], rows["label"], rows["weight"], top_k)
    for by_metric, mean, difference in zip(by_model, means, differences, strict=True):
        mean.add(by_metric | chance)
        difference.add(
            {
                name: (values - by_model[0][name][0], weights)
                for name, (values, weights) in by_metric.items()
            }
        )


def format_comparison(report: ComparisonReport) -> str:
    """Returns the tables that `xdeepfm compare` prints. The models are called A, B and so on."""
    tags = [_model_tag(index) for index in range(len(report["models"]))]
    first = report["metrics"][0]
    lines = [f"{report['rows']:,} rows, {first['positive_rate']:.1%} of them positive."]
    for tag, name in zip(tags, report["models"], strict=True):
        lines.append(f"{tag}: {_printable(name)}")

    sections = [_PAIRED | _UNPAIRED]
    if first.get("top_k"):
        sections.append(ranking_titles(first))
    for titles in sections:
        rows = [["", *titles.values()]]
        for tag, metrics in zip(tags, report["metrics"], strict=True):
            rows.append([tag, *(_value_cell(metrics, key) for key in titles)])
        lines += ["", text_table(rows + _chance_rows(first, titles, ""), align="<>")]

    if report["differences"]:
        for titles in sections:
            keys = [key for key in titles if key not in _UNPAIRED]
            rows = [["", *(titles[key] for key in keys)]]
            for tag, difference in zip(tags[1:], report["differences"], strict=True):
                rows.append([f"{tag} - A", *(_difference_cell(difference, key) for key in keys)])
            lines += ["", text_table(rows, align="<>")]
        unit = _printable(report["group"] or "row")
        lines.append(
            f"± is a 95% interval, with each {unit} as one draw. "
            "* marks an interval that excludes 0."
        )

    if WITH_POSITION in first:
        lines.append(
            "Logloss and calibration use the logged position, and the ranking metrics do not.\n"
            "Those favour a model that has learned the logged order, so choose by the next table."
        )
    lines += _order_tables("The main task", report, tags)
    for name, task in report.get("tasks", {}).items():
        title = f"Task {_printable(name)}"
        rows_text = f"on {task['metrics'][0]['rows']:,} rows"
        lines += ["", f"{title}, {rows_text}:", _task_table(task, tags)]
        lines += _order_tables(title, task, tags)

    for feature, slices in report["slices"].items():
        lines += ["", text_table(_slice_rows(feature, slices, tags), align="<>")]
    for tag, check in zip(tags, report["served"], strict=False):
        lines += _served_lines(f"Rows that {tag} served", check["as_logged"])
        lines += _served_lines("The same, with their lookups made again", check["looked_up_again"])
    return "\n".join(lines)


def _served_lines(title: str, found: ServedDifferences | None) -> list[str]:
    if not found or not found["rows"]:
        return []
    count, outcome = found["differing"], "All get the same score offline."
    if count:
        outcome = f"{count:,} get another score offline, by up to {found['largest']:.2g}."
    lines, rows = ["", f"{title}: {found['rows']:,}. {outcome}"], []
    for each in found["listed"][:SHOWN_DIFFERENCES]:
        names = each["request"] or "", each["row"] or "", each["prediction"]
        rows.append([*map(_printable, names), f"{each['served']:.6g}", f"{each['offline']:.6g}"])
    if rows:
        lines.append(
            text_table([["request", "row", "prediction", "served", "offline"], *rows], "<>")
        )
    if count > len(rows):
        lines.append(f"--json lists the first {len(found['listed']):,}.")
    return lines


def _order_tables(task: str, paired: PairedMetrics, tags: Sequence[str]) -> list[str]:
    lines = []
    for order, title in _ORDER_TITLES.items():
        if ranked := in_order(paired, order):
            split = " (above or below its mean)" if "rmse" in paired["metrics"][0] else ""
            lines += ["", f"{task}{split}, {title}:", _task_table(ranked, tags)]
    return lines


def _chance_rows(metrics: Metrics, keys: Iterable[str], end: str) -> list[list[str]]:
    """Returns a row of what random scores would get, if the table has ranking metrics."""
    chances = [metric_chance(metrics, key) for key in keys]
    cells = ["" if chance is None else f"{chance:.4f}{end}" for chance in chances]
    return [["chance", *cells]] if any(cells) else []


def _task_table(task: PairedMetrics, tags: Sequence[str]) -> str:
    first = task["metrics"][0]
    titles = {key: title for key, title in _TASK_TITLES.items() if key in first}
    titles |= ranking_titles(first)
    rows = [["", *titles.values()]]
    for tag, metrics in zip(tags, task["metrics"], strict=True):
        rows.append([tag, *(f"{_value_cell(metrics, key)} " for key in titles)])
    rows += _chance_rows(first, titles, " ")
    for tag, difference in zip(tags[1:], task["differences"], strict=False):
        cells = (_difference_cell(difference, key) if key in difference else "" for key in titles)
        rows.append([f"{tag} - A", *cells])
    return text_table(rows, align="<>")


def _slice_rows(
    feature: str, slices: Sequence[PairedMetrics], tags: Sequence[str]
) -> list[list[str]]:
    """Returns a row per slice, with the first model's metrics and the others' differences."""
    header = [f"By {_printable(feature)}", "rows"]
    for key in _SLICE_METRICS:
        header += [f"{_PAIRED[key]} A", *(f"{tag} - A" for tag in tags[1:])]
    rows = [header]
    for paired in slices:
        first = paired["metrics"][0]
        row = [_printable(paired["value"])[:MAX_SLICE_NAME_LENGTH], f"{first['rows']:,}"]
        for key in _SLICE_METRICS:
            row.append(_value_cell(first, key))
            row += [_difference_cell(difference, key) for difference in paired["differences"]]
        rows.append(row)
    return rows


def _model_tag(index: int) -> str:
    rounds, letter = divmod(index, len(string.ascii_uppercase))
    return f"{string.ascii_uppercase[letter]}{rounds or ''}"


def _printable(text: str) -> str:
    """Escapes control characters, so that a value from a log cannot move the terminal's cursor."""
    return text if text.isprintable() else repr(text)


def _value_cell(metrics: Metrics, key: str) -> str:
    value = metric_value(metrics, key)
    return "n/a" if value is None else f"{value:.4f}"


def _difference_cell(differences: Metrics, key: str) -> str:
    """Returns a cell that ends in a star or a space, so that the digits of a column line up."""
    difference, interval = metric_value(differences, key), metric_interval(differences, key)
    if difference is None or interval is None:
        return "n/a " if difference is None else f"{difference:+.4f} "
    low, high = interval
    return f"{difference:+.4f} ± {(high - low) / 2:.4f}{'*' if low > 0 or high < 0 else ' '}"
