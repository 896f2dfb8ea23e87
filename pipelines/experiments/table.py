"""Summarises a sweep's runs over their seeds, and writes results.csv and results.md."""

import csv
import io
import itertools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.results import (
    RunMetrics,
    as_logged,
    metric_value,
    metrics_by_split,
)
from xdeepfm.pipelines.runtime.tables import markdown_table

SPLITS = ("valid", "test")
TASK_PREFIX = "tasks."  # Another task's metric is named `tasks.NAME.METRIC`.


@dataclass
class Result:
    """One finished run."""

    settings: dict[str, str]  # the value of each key that the table shows, as text
    metrics: RunMetrics
    folder: str  # relative to the sweep's folder
    parameters: int | None = None
    stopped_early: bool = False  # by a search

    def score(self, split: str, metric: str) -> float | None:
        metrics = as_logged(metrics_by_split(self.metrics).get(split, {}))
        if metric.startswith(TASK_PREFIX):
            task, _, metric = metric.removeprefix(TASK_PREFIX).rpartition(".")
            metrics = metrics.get("tasks", {}).get(task, {})
        return metric_value(metrics, metric)


@dataclass(frozen=True)
class Score:
    """One metric over a setting's seeds."""

    mean: float | None
    deviation: float | None  # the standard deviation, if there are several seeds

    @classmethod
    def of(cls, scores: Sequence[float | None]) -> "Score":
        values = [score for score in scores if score is not None]
        return cls(
            statistics.mean(values) if values else None,
            statistics.stdev(values) if len(values) > 1 else None,
        )

    def __str__(self) -> str:
        if self.mean is None:
            return ""
        return f"{self.mean:.4f}" + ("" if self.deviation is None else f" ± {self.deviation:.4f}")


@dataclass
class SummaryRow:
    """All runs that differ only in their seed."""

    settings: dict[str, str]
    runs: int
    scores: dict[str, dict[str, Score]]  # by split, and then by metric
    parameters: int | None
    best_epoch: float  # the mean over the runs
    folder: str  # of the best run
    stopped_early: bool


def summarise(results: Sequence[Result], monitor: str) -> list[SummaryRow]:
    """Returns a row for each setting, ordered by its mean validation score, best first.

    The settings that a search stopped early come last.
    """
    keys = list(dict.fromkeys(key for run in results for key in run.settings if key != "seed"))
    by_setting: dict[tuple[str, ...], list[Result]] = {}
    for run in results:
        by_setting.setdefault(tuple(run.settings.get(key, "") for key in keys), []).append(run)
    metrics = _shown_metrics(results, monitor)

    def run_rank(run: Result) -> tuple[bool, float]:
        return _rank({metric: run.score("valid", metric) for metric in metrics}, monitor)

    def row_rank(row: SummaryRow) -> tuple[bool, float]:
        return _rank({metric: score.mean for metric, score in row.scores["valid"].items()}, monitor)

    rows = [
        SummaryRow(
            settings=dict(zip(keys, values, strict=True)),
            runs=len(runs),
            scores={split: _scores(runs, split, metrics) for split in SPLITS},
            parameters=runs[0].parameters,
            best_epoch=statistics.mean(run.metrics["best_epoch"] for run in runs),
            folder=min(runs, key=run_rank).folder,
            stopped_early=any(run.stopped_early for run in runs),
        )
        for values, runs in by_setting.items()
    ]
    return sorted(rows, key=lambda row: (row.stopped_early, row_rank(row)))


def _scores(runs: Sequence[Result], split: str, metrics: Sequence[str]) -> dict[str, Score]:
    return {metric: Score.of([run.score(split, metric) for run in runs]) for metric in metrics}


def _shown_metrics(results: Sequence[Result], monitor: str) -> list[str]:
    names = ["auc", "logloss", monitor]
    for run in results:
        valid = run.metrics["valid"]
        if "gauc" in valid:
            names.append("gauc")
        for task, metrics in valid.get("tasks", {}).items():
            names.append(f"{TASK_PREFIX}{task}.{'rmse' if 'rmse' in metrics else 'auc'}")
    return list(dict.fromkeys(names))


def _rank(scores: Mapping[str, float | None], monitor: str) -> tuple[bool, float]:
    """Returns a sort key, lowest for the best. Runs that lack the metric come last, by logloss."""
    score, logloss = scores[monitor], scores["logloss"]
    if monitor != "logloss" and score is not None:
        return False, -score
    assert logloss is not None
    return True, logloss


def write_tables(output: str, rows: Sequence[SummaryRow]) -> str:
    """Writes results.csv and results.md, and returns the Markdown table."""
    storage.write_text(storage.join(output, "results.csv"), _as_csv(rows))
    table = _as_markdown(rows) + "\n"
    best = f"The best run is in `{rows[0].folder}`.\n"
    storage.write_text(storage.join(output, "results.md"), f"{table}\n{best}")
    return table


def _score_columns(row: SummaryRow) -> dict[tuple[str, str], Score]:
    return {(split, name): score for split in SPLITS for name, score in row.scores[split].items()}


def _as_csv(rows: Sequence[SummaryRow]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    names = [
        f"{split}_{name}{end}" for split, name in _score_columns(rows[0]) for end in ("", "_sd")
    ]
    last = ["parameters", "best_epoch", "folder", "stopped_early"]
    writer.writerow([*rows[0].settings, "runs", *names, *last])
    for row in rows:
        # A spreadsheet would run a cell that starts with `=` or `@` as a formula.
        settings = [
            f"'{cell}" if cell.startswith(("=", "@")) else cell for cell in row.settings.values()
        ]
        scores = [
            x for score in _score_columns(row).values() for x in (score.mean, score.deviation)
        ]
        writer.writerow([*settings, row.runs, *scores, *(getattr(row, name) for name in last)])
    return text.getvalue()


def _as_markdown(rows: Sequence[SummaryRow]) -> str:
    names = map(" ".join, _score_columns(rows[0]))
    header = [*rows[0].settings, "runs", *names, "parameters", "best epoch"]
    cells = [
        [
            *row.settings.values(),
            str(row.runs),
            *map(str, _score_columns(row).values()),
            f"{row.parameters:,}" if row.parameters else "",
            f"{row.best_epoch:.3g}" + (" (stopped)" if row.stopped_early else ""),
        ]
        for row in rows
    ]
    return markdown_table(header, cells)


def earlier_keys(output: str) -> list[str]:
    """Returns the config keys that have a column in the existing results.csv, if there is one."""
    url = storage.join(output, "results.csv")
    if not storage.exists(url):
        return []
    header = next(csv.reader(io.StringIO(storage.read_bytes(url).decode())))
    return list(itertools.takewhile(lambda key: key != "runs", header))
