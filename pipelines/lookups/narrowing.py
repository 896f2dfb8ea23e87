"""Shrinks the integer columns of a batch while it crosses a shuffle.

A batch's times are multiples of a step within a short span, its counts are small, and many of its
columns have one value. So each is sent as the number of steps above its least value, in the
narrowest type that holds them. The schema's metadata has each column's least value and step.
"""

import json

import numpy as np
import pyarrow as pa

_SCALES = b"scales"
_SAMPLE_ROWS = 64  # the step is guessed from this many values, and then checked on all


def to_steps(rows: pa.RecordBatch) -> pa.RecordBatch:
    """Narrows the int64 columns, which must have no nulls. The rows can still be cut and taken."""
    columns, scales = dict(zip(rows.schema.names, rows.columns, strict=True)), {}
    for name, column in columns.items():
        if column.type != pa.int64() or not len(column):
            continue
        values = column.to_numpy()
        least = int(values.min())
        span = int(values.max()) - least
        if span == 0:
            columns[name], scales[name] = pa.nulls(len(values)), (least, 0)
        elif span < 2**56:
            offsets = values - least
            step = int(np.gcd.reduce(offsets[:: len(values) // _SAMPLE_ROWS + 1], initial=span))
            steps = offsets // step
            if step > 1 and (steps * step != offsets).any():
                step, steps = 1, offsets
            columns[name] = pa.array(steps.astype(np.min_scalar_type(span // step)))
            scales[name] = least, step
    return pa.record_batch(columns).replace_schema_metadata({_SCALES: json.dumps(scales)})


def from_steps(rows: pa.RecordBatch) -> pa.RecordBatch:
    """Undoes `to_steps`, and returns any other batch as it is."""
    if not (scales := scales_of(rows)):
        return rows
    columns = dict(zip(rows.schema.names, rows.columns, strict=True))
    for name, (least, step) in json.loads(scales).items():
        if name in columns:
            steps = columns[name].to_numpy() if step else np.zeros(len(rows), np.uint8)
            values = steps.astype(np.int64)
            if step > 1:
                values *= step
            values += least
            columns[name] = pa.array(values)
    return pa.record_batch(columns)


def scales_of(rows: pa.RecordBatch) -> bytes:
    """Returns a value that batches must share if they are to be joined before `from_steps`."""
    return (rows.schema.metadata or {}).get(_SCALES, b"")
