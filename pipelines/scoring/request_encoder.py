"""Encodes the rows of one call or request, with their looked-up values, or says what is wrong."""

import difflib
import functools
import logging
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.features.bags import EncodedRows, side_by_side
from xdeepfm.pipelines.features.cells import FEW
from xdeepfm.pipelines.lookups.online import STALE, UNTIMED, OpenedLookups
from xdeepfm.pipelines.readers.in_memory import Columns, columns_of, from_values
from xdeepfm.pipelines.readers.records import Records
from xdeepfm.pipelines.scoring.inputs import settings_for_format
from xdeepfm.pipelines.scoring.plain_cells import PlainEncoder
from xdeepfm.pipelines.scoring.predictor import BasePredictor

log = logging.getLogger(__name__)


class SizeLimits(NamedTuple):
    """Bounds on a request's size. A cross multiplies lists, and repeats the context."""

    values: int  # in all the encoded rows together
    repeated_bytes: int  # a context column's size times the number of candidates
    explained_values: int  # in all the rows that are scored to explain a request's
    columns: int  # distinct ones in all the rows, whether or not the model reads them
    items: int  # in one cell
    characters: int  # in one cell


class EncodedRequest(NamedTuple):
    """Some features of the rows, or of the context, and the lookups' columns that they read."""

    features: Sequence[str]
    rows: EncodedRows
    looked_up: dict[str, pa.Array]


class RequestEncoder:
    def __init__(self, model: BasePredictor, limits: SizeLimits | None, null: str) -> None:
        """`null` is how the caller spells a missing value."""
        self._model, self._limits, self._null = model, limits, null
        self._encoder, self._plan = model.encoder, model.lookups.plan
        self.data = settings_for_format(model.config.data, "jsonl")
        self._input_columns = model.inputs.columns.required
        self._nested_columns = [name for name in self._input_columns if "." in name]
        self._features = list(self._encoder.features)
        self._feature_inputs = {name: self._inputs_of(name) for name in self._features}
        keys = (key for lookup in self._plan.lookups for key in lookup.keys)
        self._lookup_columns = {*keys, *self._plan.outputs}
        if self._plan.lookups:
            self._lookup_columns.add(str(self.data.time))
        self._labels_to_warn_of = model.inputs.aggregated_labels
        given = self._input_columns.keys() - self._plan.outputs
        self._plain = PlainEncoder(self._encoder, model.learned, self.data, given)

    def columns_of(self, rows: Any, argument: str) -> Columns:
        columns = columns_of(rows, argument, self._nested_columns, self._input_columns)
        if self._limits and len(columns.names) > (limit := self._limits.columns):
            raise UserError(f"There are over {limit:,} columns in {argument}, which is the limit.")
        return columns

    def encode(self, given: Columns, most_values: int | None = None) -> EncodedRequest:
        """Encodes all the features. Raises UserError if any row cannot be read."""
        return self._encode(given, self._features, most_values=most_values)

    def encode_in_context(
        self, candidates: Columns, context: Columns
    ) -> tuple[EncodedRequest, EncodedRequest]:
        """Encodes the features that depend on a candidate for each, and the others once."""
        varying = {name for name in self._input_columns if candidates.find(name)}
        if in_both := [name for name in varying if context.find(name)]:
            raise UserError(f"{min(in_both)!r} is in both the context and the candidates.")
        inputs = self._feature_inputs
        per_row = [name for name in self._features if not varying.isdisjoint(inputs[name])]
        shared = [name for name in self._features if varying.isdisjoint(inputs[name])]
        lookups = self._model.lookups.opened  # both halves must see the same lookups
        rows = self._encode(candidates, per_row, context, lookups)
        return rows, self._encode(context, shared, candidates, lookups)

    def records(self, given: Columns) -> Records:
        """Returns the columns that the features read, in Arrow."""
        return self._gather_columns(given, self._features, None, in_arrow=True)[0]

    def _encode(
        self,
        given: Columns,
        features: Sequence[str],
        context: Columns | None = None,
        lookups: OpenedLookups | None = None,
        most_values: int | None = None,
    ) -> EncodedRequest:
        self._check_values(given.count * len(features), given, most_values)
        plain = self._plain.encode(given, features)
        if plain is not None and len(plain.fields.names) == len(features):
            return EncodedRequest(features, plain, {})
        done = set(plain.fields.names if plain else ())
        others = [name for name in features if name not in done]

        sources = [given, context] if context else [given]
        records, python_values = self._gather_columns(given, others, context)
        if self._plan.lookups:
            absent = functools.partial(self._absent_column_error, sources=sources)
            needed = self._encoder.columns(others)
            records = self._model.lookups.enrich(records, self.data, needed, absent, lookups)
            self._warn_of_lookups(sources)
        parsed = self._encoder.parse(records, self.data, others, python_values)
        if records.problems:
            row = min(records.problems)
            raise UserError(
                f"{len(records.problems):,} of the {given.count:,} rows in {given.label!r} cannot "
                f"be read. In row {row}, {records.problems[row]}."
            )
        if self._limits:
            values = self._encoder.row_sizes(parsed, given.count, others).sum()
            self._check_values(values + given.count * len(done), given, most_values)
        columns = self._encoder.encode_in_numpy(parsed, self._model.learned, others)
        rows = EncodedRows(columns, given.count)
        looked_up = {
            name: records.columns[name] for name in self._plan.outputs & {*records.columns}
        }
        return EncodedRequest(features, side_by_side(plain, rows) if plain else rows, looked_up)

    def _gather_columns(
        self,
        given: Columns,
        features: Sequence[str],
        context: Columns | None,
        in_arrow: bool = False,
    ) -> tuple[Records, dict[str, list[Any]]]:
        """Returns the columns that the features read, in Arrow or as lists of Python values.

        A few rows are parsed faster from Python values. A column that only the context has is
        repeated for each row, as a cross or a lookup needs.
        """
        records = Records({}, np.arange(given.count), given.count)
        sources = [given, context] if context else [given]
        python_values, is_few = {}, given.count <= FEW and not in_arrow
        for name in {column: None for each in features for column in self._feature_inputs[each]}:
            if given.find(name) and given.values:
                cells = self._checked_cells(name, given.values(name))
                if is_few and name not in self._lookup_columns:
                    python_values[name] = cells
                else:
                    records.columns[name] = from_values(name, cells, records.problems)
            elif given.find(name):
                records.columns[name] = given.convert(name, records.problems)
            elif context and context.find(name):
                if context.values:
                    self._checked_cells(name, context.values(name))
                cell = context.convert(name, records.problems)
                if self._limits and cell.nbytes * given.count > self._limits.repeated_bytes:
                    raise UserError(
                        f"The column {name!r} of {context.label} is repeated for {given.count:,} "
                        f"rows, which is over the limit of {self._limits.repeated_bytes:,} bytes."
                    )
                records.columns[name] = cell.take(np.zeros(given.count, np.int64))
            elif "." in name and any(source.leaves_null(name) for source in sources):
                records.columns[name] = pa.nulls(given.count, pa.string())
            elif name not in self._plan.outputs and name in self._encoder.columns(features):
                raise self._absent_column_error(name, sources)
        return records, python_values

    def _checked_cells(self, name: str, cells: list[Any]) -> list[Any]:
        """Refuses a huge cell at once. A feature would too, after seconds of converting it."""
        limits = self._limits
        if limits and max(map(operator.length_hint, cells), default=0) > limits.items:
            for cell in cells:
                is_text = isinstance(cell, str)
                limit = limits.characters if is_text else limits.items
                if (length := operator.length_hint(cell)) > limit:
                    unit = "characters" if is_text else "items"
                    raise UserError(f"{name!r} has {length:,} {unit}, and the limit is {limit:,}.")
        return cells

    def _check_values(self, values: int, given: Columns, most: int | None) -> None:
        if self._limits and values > (limit := self._limits.values if most is None else most):
            raise UserError(
                f"The {given.label} have {values:,} values, counting those of crosses, and "
                f"the limit is {limit:,}. Send fewer, or shorter lists."
            )

    def _warn_of_lookups(self, sources: Sequence[Columns]) -> None:
        warnings = self._model.lookups.take_warnings()
        if STALE in warnings:
            log.warning("%s", warnings[STALE])
        # A live request has no time either, so only rows with a label get this warning, once.
        labels = self._labels_to_warn_of if UNTIMED in warnings else []
        if any(source.find(name) for source in sources for name in labels):
            self._labels_to_warn_of = []
            log.warning("%s", warnings[UNTIMED])

    def _absent_column_error(self, name: str, sources: Sequence[Columns]) -> UserError:
        arguments = " or ".join(source.label for source in sources)
        given = {other for source in sources for other in source.names}
        unused = sorted(given - self._input_columns.keys())
        message = f"There is no column {name!r} in {arguments}."
        if close := difflib.get_close_matches(name, unused, n=1):
            message += f" Did you mean {close[0][:60]!r} for it?"
        if self.data.sql:
            return UserError(
                f"{message} The model was trained on the result of data.sql, which cannot run "
                "here, so give the columns that it puts out."
            )
        return UserError(f"{message} Give a missing value as {self._null}.")

    def _inputs_of(self, feature: str) -> list[str]:
        """Returns a feature's columns, and the keys and the time by which they are looked up."""
        columns = list(self._encoder.columns([feature]))
        for lookup in self._plan.dependencies_of(columns):
            columns += [*lookup.keys, *([str(self.data.time)] if lookup.reads_time else [])]
        return columns
