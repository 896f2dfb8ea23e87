"""Explains a row's predictions: what was looked up, how each feature was read, and its share.

Features are exchanged in encoded rows, so the method needs to know nothing about the model.
"""

import json
import logging
from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa

from xdeepfm.configs.schema import Data
from xdeepfm.configs.tasks import PROBABILITY, SCORE, output_names, with_score
from xdeepfm.model.shapley import mixed_rows, shapley_values
from xdeepfm.pipelines.evaluation.metrics import sigmoid
from xdeepfm.pipelines.features import background
from xdeepfm.pipelines.features.bags import IDS, UNKNOWN, flat, take_rows
from xdeepfm.pipelines.features.kinds.base import Parsed
from xdeepfm.pipelines.networks.pooling import BATCH_ROWS, BATCH_VALUES
from xdeepfm.pipelines.readers.records import Records
from xdeepfm.pipelines.scoring.inputs import has_value
from xdeepfm.pipelines.scoring.predictor import BasePredictor, Predictor

log = logging.getLogger(__name__)
_FLOAT32_STEP = 2**-24  # the distance from 1 to the largest float32 below it


class Reading(TypedDict):
    """What a feature was read as."""

    value: Any  # text, a number or a list, or None if it is missing
    unknown: list[Any]  # its values that the vocabulary lacks


class Attribution(TypedDict):
    """One prediction, shared out among the features: `base` and `shares` add up to `total`."""

    prediction: float
    total: float  # a probability's logit, or else the prediction itself
    base: float
    shares: dict[str, float]


class Explanation(TypedDict):
    looked_up: dict[str, Any]  # the columns that joins and aggregates added to the row
    features: dict[str, Reading]
    predictions: dict[str, Attribution]  # under the names that `predict` gives them


class Explainer:
    """Works on one row at a time, so that not even rounding depends on a row's neighbours."""

    def __init__(self, model: BasePredictor) -> None:
        self._model, self._kinds = model, model.encoder.kinds
        self._is_binary = np.array([True, *(t.is_binary for t in model.config.tasks.values())])
        layout = model.layout
        read = {*layout.bags, *layout.sequences, *layout.dense_widths}
        if model.forest:
            read |= {entry["feature"] for entry in model.forest.description["inputs"]}
        self._read = [name for name in self._kinds if name in read]
        self._background = self._open_background()

    def explain(self, records: Records, data: Data, row: int) -> Explanation:
        """Explains one of the raw rows, which must be readable."""
        cells = {name: column.slice(row, 1) for name, column in records.columns.items()}
        given = Records(cells, np.zeros(1, np.int64), 1)
        enriched = self._model.with_lookups(given, data)
        parsed, encoded = self._encode(enriched, data)
        return Explanation(
            looked_up=self._looked_up(given, enriched, data),
            features={name: self._reading(name, parsed, encoded) for name in self._kinds},
            predictions=self._attributions(encoded),
        )

    def _encode(self, records: Records, data: Data) -> tuple[dict[str, Parsed], pa.RecordBatch]:
        parsed = self._model.encoder.parse(records, data)
        return parsed, pa.record_batch(self._model.encoder.encode(parsed, self._model.learned))

    def _open_background(self) -> pa.RecordBatch:
        if columns := background.stored_among(self._model.arrays.network):
            return pa.record_batch({key: column.to_arrow() for key, column in columns.items()})
        log.warning(
            "The model at %s has no background rows, so rows are compared with one in which every "
            "value is missing. An export of its run adds them.",
            self._model.bundle.url,
        )
        nulls = pa.nulls(background.ROWS, pa.string())
        cells = dict.fromkeys(self._model.encoder.columns(), nulls)
        empty = Records(cells, np.arange(len(nulls)), len(nulls))
        return self._encode(empty, self._model.config.data)[1]

    def _looked_up(self, given: Records, enriched: Records, data: Data) -> dict[str, Any]:
        found = {
            name: enriched.columns[name][0].as_py()
            for lookup in self._model.lookups.plan.lookups
            for name in lookup.outputs
            if name in enriched.columns
            and not has_value(given, name, [] if name in data.aggregates else data.missing)[0]
        }
        # A side table may hold times and NaN, which JSON does not have.
        return dict(json.loads(json.dumps(found, default=str), parse_constant=lambda _: None))

    def _reading(self, name: str, parsed: Mapping[str, Parsed], row: pa.RecordBatch) -> Reading:
        kind = self._kinds[name]
        if name not in parsed:  # a cross
            parts = [self._reading(part, parsed, row)["value"] for part in kind.parts(name)]
            return Reading(value=parts, unknown=[])
        if kind.count(name, row).missing:
            return Reading(value=None, unknown=[])
        cells = parsed[name]
        if (vectors := cells.vectors) is not None:
            values = np.bincount(vectors.places, vectors.values, vectors.lengths[0]).tolist()
        elif cells.numbers is not None:
            values = cells.numbers.tolist()
        else:
            assert cells.text is not None
            values = cells.text.values.take(cells.text.index).to_pylist()
        ids = flat(row[f"{IDS}:{name}"])
        return Reading(
            value=values[0] if cells.lengths is None else values,
            unknown=[values[at] for at in np.flatnonzero(ids == UNKNOWN)],
        )

    def _attributions(self, row: pa.RecordBatch) -> dict[str, Attribution]:
        count, choices = len(self._background), {}
        for name in self._read:
            keys = [f"{column}:{name}" for column in self._kinds[name].stored_columns(name)]
            own = row.select(keys)
            choices[name] = pa.concat_batches([self._background.select(keys).cast(own.schema), own])

        def evaluate(starts: np.ndarray, is_taken: np.ndarray) -> np.ndarray:
            columns: dict[str, pa.Array] = {}
            for choice, taken in zip(choices.values(), is_taken.T, strict=True):
                mixed = take_rows(choice, np.where(taken, count, starts))
                columns |= dict(zip(mixed.column_names, mixed.columns, strict=True))
            return self._outputs(pa.record_batch(columns))

        values = sum(len(flat(column)) for column in row.columns)
        batch_rows = min(BATCH_ROWS, max(1, BATCH_VALUES // values))
        base, shares, totals = shapley_values(evaluate, len(self._read), count, batch_rows)
        names = output_names(self._model.config)
        is_logit = np.append(self._is_binary, False)[: len(names)]
        predictions, unread = (
            np.where(is_logit, sigmoid(totals), totals),
            dict.fromkeys(self._kinds, 0.0),
        )
        return {
            name: Attribution(
                prediction=float(predictions[at]),
                total=float(totals[at]),
                base=float(base[at]),
                shares=unread | dict(zip(self._read, shares[:, at].tolist(), strict=True)),
            )
            for at, name in enumerate(names)
        }

    def _outputs(self, rows: pa.RecordBatch) -> np.ndarray:
        """Returns each task's logit or number, and then any blend's score, as columns."""
        model = self._model
        if isinstance(model, Predictor):
            outputs = model.scores(rows).astype(np.float64)
        else:  # an ONNX graph gives no logits
            outputs = np.column_stack(list(model.predictions(rows).values()))
            chances = outputs.clip(_FLOAT32_STEP, 1 - _FLOAT32_STEP)
            outputs = np.where(self._is_binary, np.log(chances / (1 - chances)), outputs)
        if not model.config.blend:
            return outputs
        predictions = np.where(self._is_binary, sigmoid(outputs), outputs).T
        named = dict(zip([PROBABILITY, *model.tasks], predictions, strict=True))
        return np.column_stack([outputs, with_score(named, model.config)[SCORE]])


def explanation_cost(model: BasePredictor) -> int:
    """Returns the most rows that the model scores to explain one."""
    return mixed_rows(len(model.config.features), background.ROWS)
