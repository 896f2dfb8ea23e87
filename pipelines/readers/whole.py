# ruff: noqa
# type: ignore
from xdeepfm.pipelines.readers.typed_rows import UNREADABLE as UNREAD, TypedReader


def describe(file_split, data, needs):
    return TypedReader(file_split, data, needs).inspect()


def read_whole(file_split, data, needs, schema, marked=False):
    return TypedReader(file_split, data, needs).read(schema, marked)


def first_cells(file_split, data, needs, names):
    return TypedReader(file_split, data, needs).first_cells(names)
