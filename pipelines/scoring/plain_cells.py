"""Encodes the plain cells of Python rows in one pass of native/cells.c.

Most cells of a request are numbers, or ids that need no cleaning. The kinds take many calls for
each column, which is nothing to a file and most of the time of a request. They remain the
definition, and encode every feature that has a cell which is not plain.
"""

import ctypes
import functools
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.model.native import build
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.features.bags import UNKNOWN, WEIGHTS, Bags, GatheredFields, GatheredRows
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.kinds.base import Learned
from xdeepfm.pipelines.features.numbers import missing_numbers
from xdeepfm.pipelines.features.spellings import missing_ids
from xdeepfm.pipelines.readers.in_memory import Columns
from xdeepfm.pipelines.readers.records import Problems, joined_words

MAX_CACHED_PLANS = 64
_IDS, _COUNTS = 0, 4  # the encoding of a categorical feature, and the numbers that start the buffer
_ENCODINGS = {"interpolated": 1, "quantile": 2, "edges": 2, "scaled": 3, "log": 3, "log_squared": 4}
_SETTINGS = ("encoding", "is_logged", "narrows", "buckets", "mark_count", "edge_count")
_ARGUMENTS = (ctypes.c_void_p, ctypes.c_long, ctypes.py_object, *[ctypes.c_long] * 2)


class _Field(ctypes.Structure):
    _fields_ = (
        ("column", ctypes.py_object),
        *((name, ctypes.c_long) for name in _SETTINGS),
        ("table", ctypes.c_uint64),
        *((name, ctypes.c_double) for name in ("mean", "deviation")),
        *((name, ctypes.c_void_p) for name in ("marks", "edges")),
    )


class PlainEncoder:
    def __init__(
        self, encoder: Encoder, learned: Learned, data: Data, columns: Collection[str]
    ) -> None:
        """`columns` names those that only the rows can give, and so no lookup's."""
        self._encoder, self._learned, self._data = encoder, learned, data
        self._kernel = build.holding_gil("cells", "encode", *_ARGUMENTS, ctypes.c_void_p)
        self._arrays: list[np.ndarray] = []  # which must live as long as the fields' pointers
        # A row may give a nested column within an object, and any column in another spelling.
        spellings = Counter(map(joined_words, columns))
        self._columns = {
            name: column
            for name, kind in encoder.kinds.items()
            if encoder.features[name].kind in ("categorical", "numeric") and not kind.is_exact(name)
            if (column := kind.raw_column(name)) and column in columns and "." not in column
            if spellings[joined_words(column)] == 1
        }
        self._fields = {name: self._describe(name) for name in self._columns}
        self._plan = functools.lru_cache(MAX_CACHED_PLANS)(self._make_plan)

    def encode(self, given: Columns, features: Sequence[str]) -> GatheredRows | None:
        """Returns those of the features whose cells are all plain, if there are any."""
        if self._kernel is None or given.objects is None:
            return None
        columns, spelt_once = self._columns, given.spelt_once()
        names = tuple([name for name in features if columns.get(name) in spelt_once])
        while names:
            rows, others = self._encode(given, names)
            if rows is not None:
                return rows
            names = tuple(name for at, name in enumerate(names) if at not in others)
        return None

    def _encode(
        self, given: Columns, names: tuple[str, ...]
    ) -> tuple[GatheredRows | None, set[int]]:
        """Returns the encoded rows, or else the indices of the features that are not plain."""
        assert self._kernel is not None
        (structs, fields), count, rows = self._plan(names), len(names), given.count
        n, by_column = count * rows, isinstance(given.objects, dict)
        buffer = np.empty(_COUNTS + 7 * n + count, np.int64)
        if self._kernel(structs, count, given.objects, by_column, rows, build.address(buffer)):
            raise UserError(f"{given.label} changed while it was being read.")
        id_count, key_count, truth_count, failures = buffer[:_COUNTS].tolist()
        longs = buffer[_COUNTS:]
        ids, sizes = longs[:id_count], longs[5 * n : 5 * n + count]
        if failures:
            return None, set(np.flatnonzero(sizes < 0).tolist())
        if key_count:
            ids[longs[3 * n :][:key_count]] = self._learned.lookup(longs[2 * n :][:key_count])
        if truth_count:  # the kinds try `true` for an unknown `1`, and so on
            truths = longs[4 * n :][:truth_count]
            if len(unknown := truths[ids[truths] == UNKNOWN]):
                return None, set(sizes.cumsum().searchsorted(unknown, "right").tolist())
        floats = longs[5 * n + count :].view(np.float32)
        numbers = floats[2 * n :][: len(fields.numeric) * rows].reshape(len(fields.numeric), rows)
        bags = Bags(ids, floats[:id_count], floats[3 * n :].view(np.int32).reshape(count, rows))
        return GatheredRows(fields, bags, sizes, numbers), set()

    def _make_plan(self, names: tuple[str, ...]) -> tuple[ctypes.Array[_Field], GatheredFields]:
        kinds = self._encoder.kinds
        fields = GatheredFields(
            names,
            numeric=tuple(name for name in names if kinds[name].model_inputs(name).dense),
            weighted={name for name in names if WEIGHTS in kinds[name].stored_columns(name)},
            listed={n for n in names if self._fields[n].encoding == _ENCODINGS["interpolated"]},
        )
        return (_Field * len(names))(*map(self._fields.__getitem__, names)), fields

    def _describe(self, name: str) -> _Field:
        kind, feature = self._encoder.kinds[name], self._encoder.features[name]
        context = self._encoder.context(name, self._data, Problems())
        field = _Field(self._columns[name], table=hashing.hash_name(kind.table(name)))
        if feature.kind == "categorical":
            field.encoding, field.buckets = _IDS, kind.hash_buckets(name) or 0
            marks, edges = hashing.hash_text(missing_ids(context, exact=False)), np.zeros(0)
        else:
            fitted = self._learned.fitted[name]
            field.encoding = _ENCODINGS[feature.encoding]
            field.is_logged, field.narrows = feature.encoding != "scaled", not context.legacy
            field.mean, field.deviation = fitted["mean"], fitted["deviation"]
            marks = np.array(missing_numbers(context), np.float64)
            edges = np.array(fitted["edges"], np.float64)
        field.marks, field.mark_count = marks.ctypes.data, len(marks)
        field.edges, field.edge_count = edges.ctypes.data, len(edges)
        self._arrays += [marks, edges]
        return field
