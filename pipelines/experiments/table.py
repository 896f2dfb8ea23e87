"""A sweep's table."""

import csv
import io
import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from xdeepfm.pipelines import storage
from xdeepfm.pipelines.experiments import plots
from xdeepfm.pipelines.experiments.grid import Point
from xdeepfm.pipelines.storage import Json

SPLITS = ("valid", "test")


@dataclass
class Result:
    point: Point
    metrics: Json
    folder: str  # within the sweep's
    parameters: int | None = None

    def scores(self, split: str) -> Json:
        """With each other task's under `tasks.NAME.METRIC`."""
        found = dict(self.metrics.get(split, {}))
        for name, own in found.pop("tasks", {}).items():
            metric = "rmse" if "rmse" in own else "auc"
            found[f"tasks.{name}.{metric}"] = own[metric]
        return found


def _metrics(results: Sequence[Result], monitor: str) -> list[str]:
    """Those that the table shows."""
    present = [key for result in results for key in result.scores("valid")]
    more = [key for key in present if key == "gauc" or key.startswith("tasks.")]
    return list(dict.fromkeys(["auc", "logloss", monitor, *more]))


def summarise(results: Sequence[Result], monitor: str) -> list[Json]:
    """A row for each setting, with the mean and standard deviation over its seeds, best first."""
    keys = list(dict.fromkeys(key for each in results for key in each.point if key != "seed"))
    runs: dict[tuple[str, ...], list[Result]] = {}
    for result in results:
        runs.setdefault(tuple(result.point.get(key, "") for key in keys), []).append(result)
    rows, metrics = [], _metrics(results, monitor)
    for setting, found in runs.items():
        row: Json = {**dict(zip(keys, setting, strict=True)), "runs": len(found)}
        for split, metric in itertools.product(SPLITS, metrics):
            scores = (run.scores(split).get(metric) for run in found)
            values = [score for score in scores if score is not None]
            row[f"{split}_{metric}"] = statistics.mean(values) if values else None
            row[f"{split}_{metric}_sd"] = statistics.stdev(values) if len(values) > 1 else None
        row["parameters"] = found[0].parameters
        row["best_epoch"] = statistics.mean(run.metrics["best_epoch"] for run in found)
        row["folder"] = min(found, key=lambda run: _rank(run.scores("valid"), monitor)).folder
        rows.append(row)
    return sorted(
        rows, key=lambda row: _rank({key: row[f"valid_{key}"] for key in metrics}, monitor)
    )


def _rank(scores: Json, monitor: str) -> tuple[bool, float]:
    """Lower is better. Where there is no such score, logloss decides."""
    by_logloss = monitor == "logloss" or scores.get(monitor) is None
    return by_logloss, scores["logloss"] if by_logloss else -scores[monitor]


def write_results(output: str, results: Sequence[Result], monitor: str) -> tuple[str, Json]:
    """Returns the table, as Markdown, and its best row."""
    rows, metrics = summarise(results, monitor), _metrics(results, monitor)
    keys = _keys(list(rows[0]))
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(
        {**row, **{key: f"'{row[key]}" for key in keys if row[key].startswith(("=", "@"))}}
        for row in rows
    )
    storage.write_text(storage.join(output, "results.csv"), text.getvalue())
    table = _markdown(rows, keys, metrics)
    best = f"The best run is in `{rows[0]['folder']}`.\n"
    storage.write_text(storage.join(output, "results.md"), f"{table}\n{best}")
    drawn = [metric for metric in metrics if not metric.startswith("tasks.")]
    plots.plot_settings(storage.join(output, "results.png"), rows, keys, drawn)
    plots.plot_factors(storage.join(output, "factors.png"), rows, keys, monitor)
    return table, rows[0]


def _markdown(rows: list[Json], keys: list[str], metrics: list[str]) -> str:
    def score(row: Json, name: str) -> str:
        mean, spread = row[name], row[f"{name}_sd"]
        return (
            "" if mean is None else f"{mean:.4f}" + ("" if spread is None else f" ± {spread:.4f}")
        )

    columns = list(itertools.product(SPLITS, metrics))
    cells = [[*keys, "runs", *map(" ".join, columns), "parameters", "best epoch"]]
    for row in rows:
        scores = [score(row, "_".join(column)) for column in columns]
        size = f"{row['parameters']:,}" if row["parameters"] else ""
        settings = [row[key] for key in keys]
        cells.append([*settings, str(row["runs"]), *scores, size, f"{row['best_epoch']:.3g}"])
    cells = [[cell.replace("|", "\\|") for cell in line] for line in cells]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in cells)


def earlier_keys(output: str) -> list[str]:
    """Those that have a column in the table that is there."""
    url = storage.join(output, "results.csv")
    if not storage.exists(url):
        return []
    return _keys(next(csv.reader(io.StringIO(storage.read_bytes(url).decode()))))


def _keys(header: list[str]) -> list[str]:
    return list(itertools.takewhile(lambda key: key != "runs", header))
