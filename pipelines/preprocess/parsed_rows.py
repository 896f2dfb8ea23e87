"""Keeps a log's parsed rows in scratch files until their ids are known, so each is parsed once.

A value with a vocabulary is not kept. A cell has its value's index among its batch's distinct
values, and a span of batches has the place of each of those among the span's entries. The
vocabulary answers with an id for each entry.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, fields

import numpy as np
import pyarrow as pa

from xdeepfm.pipelines.features.bags import MISSING
from xdeepfm.pipelines.features.cells import Text
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.kinds.base import Parsed
from xdeepfm.pipelines.features.vectors import Vectors
from xdeepfm.pipelines.preprocess.scratch import Record, Scratch
from xdeepfm.pipelines.sources.raw_rows import LabelledRows

_ARRAYS = ("lengths", "weights", "numbers")  # of `Parsed`
_VECTOR_ARRAYS = [each.name for each in fields(Vectors)]


@dataclass
class ParsedRows:
    """What encoding needs of a batch of `LabelledRows`."""

    split: np.ndarray
    columns: dict[str, np.ndarray]
    parsed: dict[str, Parsed]
    ids: dict[str, np.ndarray]  # of each cell, for the features with a vocabulary


def texts_to_look_up(encoder: Encoder, rows: LabelledRows) -> dict[str, Text]:
    """Returns the cells of the features with a vocabulary, in the order of their entries."""
    return {
        name: cells.text
        for name, cells in rows.parsed.items()
        if cells.text is not None and encoder.kinds[name].has_vocabulary(name)
    }


def to_record(encoder: Encoder, rows: LabelledRows) -> Record:
    looked_up = texts_to_look_up(encoder, rows)
    crossed = {part for feature in encoder.features.values() for part in feature.of or ()}
    record = {"split:": rows.split} | {f"column:{name}": own for name, own in rows.columns.items()}
    for name, cells in rows.parsed.items():
        arrays = {key: getattr(cells, key) for key in _ARRAYS}
        if cells.vectors is not None:
            arrays |= {f"vector_{key}": getattr(cells.vectors, key) for key in _VECTOR_ARRAYS}
        if cells.text is not None:
            arrays["index"] = cells.text.index
            if name in crossed or name not in looked_up:
                arrays["hashes"] = cells.text.hashes
        record |= {f"{key}:{name}": np.asarray(a) for key, a in arrays.items() if a is not None}
    record["distinct:"] = np.array([len(text.given) for text in looked_up.values()], np.int64)
    return record


def span_record(batches: int, places: np.ndarray) -> Record:
    """`places` has an entry's number for each distinct value of each of the span's batches."""
    return {"batches": np.array([batches]), "places": places}


def read(
    scratch: Scratch, partition: int, encoder: Encoder, span_ids: Iterator[np.ndarray]
) -> Iterator[ParsedRows]:
    """Yields a partition's batches. It takes an array of ids for each span that has entries."""
    records = scratch.read("rows", partition)
    for span in scratch.read("places", partition):
        places = span["places"]
        ids = next(span_ids).take(places) if len(places) else np.zeros(0, np.int32)
        for record in itertools.islice(records, int(span["batches"][0])):
            count = int(record["distinct:"].sum())
            yield _from_record(encoder, record, ids[:count])
            ids = ids[count:]


def _from_record(encoder: Encoder, record: Record, distinct_ids: np.ndarray) -> ParsedRows:
    rows = ParsedRows(record["split:"], {}, {}, {})
    by_feature: dict[str, Record] = {}
    for key, array in record.items():
        content, _, name = key.partition(":")
        if content == "column":
            rows.columns[name] = array
        elif content not in ("split", "distinct"):
            by_feature.setdefault(name, {})[content] = array
    ids = iter(np.split(distinct_ids, np.cumsum(record["distinct:"])))
    for name, arrays in by_feature.items():
        lengths, weights, numbers = map(arrays.get, _ARRAYS)
        cells = rows.parsed[name] = Parsed(lengths=lengths, weights=weights, numbers=numbers)
        if "vector_values" in arrays:
            cells.vectors = Vectors(*(arrays[f"vector_{key}"] for key in _VECTOR_ARRAYS))
        if "hashes" in arrays:
            cells.text = Text(pa.nulls(len(arrays["hashes"])), arrays["index"])
            cells.text.hashes = arrays["hashes"]
        if "index" in arrays and encoder.kinds[name].has_vocabulary(name):
            rows.ids[name] = np.append(next(ids), np.int32(MISSING)).take(arrays["index"])
    return rows
