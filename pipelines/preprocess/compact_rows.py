"""The form in which rows are shuffled and sorted, which is far smaller than that of the shards.

A feature that is one number travels as that number, and is encoded when its shard is written. An id
takes only as many bytes as its table needs. All single values of a row lie side by side in one
column, so that to move a row is one copy and not one for each feature.
"""

from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa

from xdeepfm.pipelines.features.bags import IDS
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.kinds.base import Fitted, Learned, Parsed
from xdeepfm.pipelines.preprocess.parsed_rows import ParsedRows
from xdeepfm.pipelines.sources.raw_rows import LabelledRows

SHUFFLE, IN_GROUP = "shuffle", "in_group"  # the columns of hashes by which a shard is sorted
_FUSED, _NUMBER = "fused", "number"


class CompactRows:
    """Encodes rows in two halves: `encode` and `pack` before the shuffle, and `unpack` after it."""

    def __init__(
        self,
        encoder: Encoder,
        empty: LabelledRows,
        fitted: Mapping[str, Fitted],
        table_rows: Mapping[str, int],
        doubles: Collection[str],
        grouped: bool,
    ) -> None:
        """`doubles` names the features that have a number which float32 cannot hold exactly."""
        self.encoder, self._learned = encoder, Learned(fitted, _find_nothing)
        self._number_types = {
            name: np.float64 if name in doubles else np.float32
            for name, cells in empty.parsed.items()
            if cells.numbers is not None and cells.text is None and cells.lengths is None
        }
        self._early = [name for name in encoder.kinds if name not in self._number_types]
        whole = pa.record_batch({**empty.columns, **encoder.encode(empty.parsed, self._learned)})
        self.stored_schema = pa.schema(each for each in whole.schema if each.name != SHUFFLE)

        columns = empty.columns | ({IN_GROUP: empty.columns[SHUFFLE]} if grouped else {})
        encoded = self.encode(ParsedRows(empty.split, columns, empty.parsed, {})).schema
        apart = [f for f in encoded if pa.types.is_list(f.type) or f.name in (SHUFFLE, IN_GROUP)]
        types = {each.name: each.type.to_pandas_dtype() for each in encoded if each not in apart}
        for name, rows in table_rows.items():
            if f"{IDS}:{name}" in types:  # signed, since replay marks some ids with -1
                types[f"{IDS}:{name}"] = np.min_scalar_type(-rows)
        self._fused = np.dtype(list(types.items()))
        self.schema = pa.schema([(_FUSED, pa.binary(self._fused.itemsize)), *apart])

    def encode(self, rows: ParsedRows) -> pa.RecordBatch:
        numbers = {
            f"{_NUMBER}:{name}": np.asarray(rows.parsed[name].numbers, dtype)
            for name, dtype in self._number_types.items()
        }
        encoded = self.encoder.encode(rows.parsed, self._learned, self._early, rows.ids)
        return pa.record_batch({**rows.columns, **numbers, **encoded})

    def pack(self, encoded: pa.RecordBatch) -> pa.RecordBatch:
        """Returns rows of `schema`."""
        fused = np.empty(len(encoded), self._fused)
        for name in self._fused.names or ():
            fused[name] = encoded[name].to_numpy()
        buffers = [None, pa.py_buffer(fused.view(np.uint8))]
        column = pa.Array.from_buffers(self.schema.types[0], len(fused), buffers)
        return pa.record_batch(
            [column, *encoded.select(self.schema.names[1:]).columns], self.schema
        )

    def unpack(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Returns rows of `stored_schema`."""
        column, size = rows[_FUSED], self._fused.itemsize
        fused = np.frombuffer(column.buffers()[1], self._fused, len(rows), column.offset * size)
        parsed = {
            name: Parsed(numbers=fused[f"{_NUMBER}:{name}"].astype(np.float64))
            for name in self._number_types
        }
        columns = dict(zip(rows.schema.names, rows.columns, strict=True))
        columns |= self.encoder.encode(parsed, self._learned, list(parsed))
        for each in self.stored_schema:
            if each.name not in columns:
                columns[each.name] = fused[each.name].astype(each.type.to_pandas_dtype())
        return pa.record_batch([columns[n] for n in self.stored_schema.names], self.stored_schema)


def _find_nothing(keys: np.ndarray) -> np.ndarray:
    """Stands for the vocabulary, which is not searched here: the rows bring their ids."""
    assert not len(keys)
    return np.zeros(0, np.int32)
