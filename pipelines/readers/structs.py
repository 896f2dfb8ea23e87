"""A struct's members as columns named `struct.member`, at any depth."""

from collections.abc import Iterator

import pyarrow as pa

SPARK_VECTOR = ["type", "size", "indices", "values"]  # how Spark ML stores one, dense or sparse


def is_spark_vector(arrow_type: pa.DataType) -> bool:
    return pa.types.is_struct(arrow_type) and [each.name for each in arrow_type] == SPARK_VECTOR


def flat_names(fields: pa.Schema | list[pa.Field]) -> list[str]:
    """A vector of Spark ML is a column as a whole, and so is each of its members."""
    names = []
    for field in fields:
        if is_spark_vector(field.type) or not pa.types.is_struct(field.type):
            names.append(field.name)
        if pa.types.is_struct(field.type):
            names += flat_names(field.flatten())
    return names


def flattened(rows: pa.Table | pa.RecordBatch) -> pa.Table:
    """With the columns that `flat_names` lists."""
    columns = [member for column in rows.columns for member in _members(column)]
    return pa.table(columns, flat_names(rows.schema))


def _members(column: pa.Array | pa.ChunkedArray) -> Iterator[pa.Array | pa.ChunkedArray]:
    if is_spark_vector(column.type) or not pa.types.is_struct(column.type):
        yield column
    if pa.types.is_struct(column.type):
        for member in column.flatten():
            yield from _members(member)
