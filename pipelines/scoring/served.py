"""Checks the scores in a request log against those that `compare` finds offline."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from xdeepfm.configs.schema import Data
from xdeepfm.configs.tasks import PROBABILITY
from xdeepfm.pipelines.artifacts.bundle import version_of
from xdeepfm.pipelines.artifacts.results import DifferingRow, ServedCheck, ServedDifferences
from xdeepfm.pipelines.artifacts.served_columns import REQUEST, ROW, VERSION, column_for
from xdeepfm.pipelines.features.cells import ColumnContext, as_strings
from xdeepfm.pipelines.features.numbers import to_numbers
from xdeepfm.pipelines.readers.records import Problems, Records

if TYPE_CHECKING:
    from xdeepfm.pipelines.scoring.predictor import Predictor

TOLERANCE = 1e-5  # times a prediction's size, if that is over 1
MAX_LISTED_ROWS = 1000


class ServedScores:
    """Compares the scores in a request log with those that the same versions give offline."""

    def __init__(self, models: Sequence["Predictor"]) -> None:
        self._models = models
        self._checks = [
            ServedCheck(
                version=version_of(model.bundle), as_logged=_no_differences(), looked_up_again=None
            )
            for model in models
        ]
        self._logged_rows = 0

    def columns(self) -> list[str]:
        tasks = {name for model in self._models for name in model.tasks}
        return [REQUEST, ROW, VERSION, *map(column_for, [PROBABILITY, *sorted(tasks)])]

    def add(self, records: Records, data: Data, scores: Sequence[np.ndarray]) -> None:
        """`scores` has each model's scores of all the records, (rows, its tasks)."""
        if not {VERSION, column_for(PROBABILITY)} <= records.columns.keys():
            return
        versions = as_strings(records.columns[VERSION], VERSION).to_numpy(zero_copy_only=False)
        self._logged_rows += int((records.readable() & (versions != None)).sum())  # noqa: E711
        for model, check, own in zip(self._models, self._checks, scores, strict=True):
            is_own = records.readable() & (versions == check["version"])
            if not is_own.any():
                continue
            _add_differences(check["as_logged"], model, records, data, own, is_own)
            if looked_up := model.lookups.plan.outputs & records.columns.keys():
                check["looked_up_again"] = found = check["looked_up_again"] or _no_differences()
                again, is_read = _scored_without(looked_up, model, records, data)
                _add_differences(found, model, records, data, again, is_own & is_read)

    def checks(self) -> list[ServedCheck]:
        """Returns a check for each model, or none if the rows are not from a request log."""
        return self._checks if self._logged_rows else []

    def warnings(self) -> list[str]:
        warnings = []
        for check in self._checks:
            for found, cause in (
                (check["as_logged"], "offline. The logged cells may have been changed since."),
                (
                    check["looked_up_again"],
                    "with their lookups made again. The server's lookups were stale or have been "
                    "corrected since, or the requests gave those columns.",
                ),
            ):
                if found and found["differing"]:
                    warnings.append(
                        f"{found['differing']:,} of the {found['rows']:,} rows that version "
                        f"{check['version']} served get another score {cause}"
                    )
        checked = {check["version"]: check["as_logged"]["rows"] for check in self._checks}
        if others := self._logged_rows - sum(checked.values()):
            warnings.append(
                f"{others:,} rows were served by none of these models, so their served scores "
                f"are not checked. The column {VERSION} names their versions."
            )
        return warnings


def _no_differences() -> ServedDifferences:
    return ServedDifferences(rows=0, differing=0, largest=0.0, listed=[])


def _scored_without(
    columns: set[str] | frozenset[str], model: "Predictor", records: Records, data: Data
) -> tuple[np.ndarray, np.ndarray]:
    """Scores with these columns looked up as training would, and says which rows got a score."""
    kept = {name: column for name, column in records.columns.items() if name not in columns}
    bare = dataclasses.replace(records, columns=kept, problems=Problems(records.problems))
    scores, counts = np.zeros((len(records), 1 + len(model.tasks))), model.take_counts()
    if all(
        key in kept or key in columns for each in model.lookups.plan.lookups for key in each.keys
    ):
        encoded = model.encode(bare, data)
        scores[bare.readable()], is_read = model.scores(encoded), bare.readable()
    else:  # the requests gave the looked-up columns, and no keys
        is_read = np.zeros(len(records), bool)
    model.counts = counts
    return scores, is_read


def _add_differences(
    found: ServedDifferences,
    model: "Predictor",
    records: Records,
    data: Data,
    scores: np.ndarray,
    chosen: np.ndarray,
) -> None:
    offline = {
        n: v for n, v in model.to_predictions(scores).items() if column_for(n) in records.columns
    }
    data = dataclasses.replace(data, missing=[])
    logged = {
        name: to_numbers(records.columns[column_for(name)], ColumnContext(name, data, Problems()))
        for name in offline
    }
    gaps = np.nan_to_num([np.abs(logged[name] - offline[name]) for name in offline]) * chosen
    excess = gaps / np.maximum(1, np.abs(list(offline.values())))
    (differing,) = (excess.max(0) > TOLERANCE).nonzero()
    found["rows"] += int(chosen.sum())
    found["differing"] += len(differing)
    found["largest"] = max(found["largest"], float(gaps.max()))
    for row in differing[: MAX_LISTED_ROWS - len(found["listed"])].tolist():
        name = list(offline)[excess[:, row].argmax()]
        request, place = (_cell(records, column, row) for column in (REQUEST, ROW))
        scored = float(logged[name][row]), float(offline[name][row])
        found["listed"].append(
            DifferingRow(
                request=request, row=place, prediction=name, served=scored[0], offline=scored[1]
            )
        )


def _cell(records: Records, name: str, row: int) -> str | None:
    column = records.columns.get(name, pa.nulls(len(records), pa.string()))
    return as_strings(column.slice(row, 1), name)[0].as_py()
