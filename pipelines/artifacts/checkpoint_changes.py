"""Reads and writes the file that holds a checkpoint as its difference from its parent's.

A warm start changes every table row, but predictably: the weights and their average both start as
the parent's exported weights, and AdaGrad's sums shrink by one factor. So a tensor's *baseline* is
one of the parent's tensors times a factor, and only the rows that differ from it are stored. They
are found by comparing bits, so a poor baseline costs space and never accuracy.

The file is Arrow IPC, with one compressed record batch for each block of a tensor's rows. New and
freed rows are stored like any other. They are copies of one row, so they compress to little.
"""

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import chains
from xdeepfm.pipelines.storage import DamagedError

# Each record batch has one row. `changed` has a bit for each of the block's rows.
SCHEMA = pa.schema({"factor": pa.float32(), "changed": pa.binary(), "values": pa.binary()})
SAMPLED_VALUES = 2**16  # of a block, from which its factor is found
TRIED_FACTORS = 3
# Training flushes subnormal numbers to zero and other processes do not. Products up to this size
# are therefore set to zero, so that a baseline is the same in both.
NEGLIGIBLE = 2 * torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class TensorInfo:
    """A stored tensor's shape and type. It is read as a matrix, and a scalar as one row."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:1])

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])


class StoredTensors(Protocol):
    """A checkpoint's tensors, whether they are stored whole or as changes."""

    infos: dict[str, TensorInfo]

    def read_rows(self, name: str, start: int, stop: int) -> Tensor:
        """Returns a new (stop - start, width) matrix, which the caller may change."""


@dataclass(frozen=True)
class _Entry:
    """Describes one tensor in the file's schema."""

    shape: tuple[int, ...]
    dtype: str
    source: str | None  # the parent's tensor that gives the baseline, which is otherwise zero
    block_rows: int
    first_batch: int

    @property
    def info(self) -> TensorInfo:
        return TensorInfo(tuple(self.shape), vars(torch)[self.dtype])


class TooManyChangesError(Exception):
    """The changes need more room than the chain has left."""


def exported_name(owner: str, infos: Mapping[str, TensorInfo]) -> str:
    """Returns the name of a parameter's averaged weights if it has any, else of its weights."""
    return f"{owner}/average" if f"{owner}/average" in infos else f"{owner}/weight"


def row_ranges(start: int, stop: int, block_rows: int) -> Iterator[tuple[int, int]]:
    """Cuts a range of rows wherever a block ends."""
    while start < stop:
        end = min(stop, (start // block_rows + 1) * block_rows)
        yield start, end
        start = end


class ChangedTensors:
    """Reads the tensors of one link of a chain, through those of the link before it."""

    def __init__(self, url: str, parent: StoredTensors) -> None:
        self.url, self._parent = url, parent
        with self._reading():
            options = pa.ipc.IpcReadOptions(use_threads=False)
            self._file = pa.ipc.open_file(storage.open_ranges(url), options=options)
            stored = json.loads(self._file.schema.metadata[b"tensors"])
            self._entries = {name: _Entry(**entry) for name, entry in stored.items()}
        self.infos = {name: entry.info for name, entry in self._entries.items()}

    def block_rows(self, name: str) -> int:
        return self._entries[name].block_rows

    def read_rows(self, name: str, start: int, stop: int) -> Tensor:
        entry = self._entries[name]
        ranges = row_ranges(start, stop, entry.block_rows)
        blocks = [self._read_within_block(entry, *rows) for rows in ranges]
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks)

    def _read_within_block(self, entry: _Entry, start: int, stop: int) -> Tensor:
        block, skipped = divmod(start, entry.block_rows)
        with self._reading():
            batch = self._file.get_batch(entry.first_batch + block)
        bits, values = (
            np.frombuffer(batch[column][0].as_buffer(), np.uint8)
            for column in ("changed", "values")
        )
        is_changed = np.unpackbits(bits, count=skipped + stop - start).view(bool)
        first, changed = np.count_nonzero(is_changed[:skipped]), is_changed[skipped:].nonzero()[0]
        source = entry.source if len(changed) < stop - start else None
        rows = _source_rows(self._parent, source, entry.info, start, stop)
        rows = _scaled(rows, batch["factor"][0].as_py())
        words = _as_words(rows)
        stored = values.view(words.dtype).reshape(-1, words.shape[1])
        words[changed] = stored[first : first + len(changed)]
        return rows

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # Arrow raises both for bytes that make no sense
            remedy = chains.remedy(self.url)
            raise DamagedError(f"{self.url} is damaged or gone: {error}. {remedy}") from None


def write_changes(
    url: str, own: StoredTensors, parent: StoredTensors, block_values: int, room: int
) -> None:
    """Writes the rows that differ from their baseline, holding one block at a time.

    Raises TooManyChangesError, and writes nothing, if the file would have more than `room` bytes.
    """
    entries, batches = {}, 0
    for name, info in own.infos.items():
        block_rows = max(1, block_values // max(1, info.width))
        dtype, source = str(info.dtype).removeprefix("torch."), _source_of(name, info, parent)
        entries[name] = _Entry(info.shape, dtype, source, block_rows, batches)
        batches += math.ceil(info.rows / block_rows) if info.width else 0
    described = json.dumps({name: dataclasses.asdict(entry) for name, entry in entries.items()})
    schema = SCHEMA.with_metadata({"tensors": described})
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)

    with storage.create(url) as file:
        with pa.ipc.new_file(file, schema, options=options) as writer:
            for batch in _batches(entries, own, parent):
                writer.write_batch(batch)
                if file.tell() > room:
                    break
        if file.tell() > room:
            raise TooManyChangesError


def _batches(
    entries: Mapping[str, _Entry], own: StoredTensors, parent: StoredTensors
) -> Iterator[pa.RecordBatch]:
    for name, entry in entries.items():
        info = entry.info
        for start, stop in row_ranges(0, info.rows if info.width else 0, entry.block_rows):
            rows = own.read_rows(name, start, stop)
            source = _source_rows(parent, entry.source, info, start, stop)
            factor = _common_factor(rows, source)
            words = _as_words(rows)
            is_changed = (words != _as_words(_scaled(source, factor))).any(1)
            bits, values = np.packbits(is_changed).tobytes(), words[is_changed].tobytes()
            yield pa.record_batch([[factor], [bits], [values]], SCHEMA)


def _source_of(name: str, info: TensorInfo, parent: StoredTensors) -> str | None:
    """Returns the parent's tensor from which training/warm_start.py fills a table's tensor.

    The towers have none, since every step changes them.
    """
    owner, _, state = name.rpartition("/")
    if not name.startswith("tables/") or state == "last_step":
        return None
    source = exported_name(owner, parent.infos) if state in ("weight", "average") else name
    found = parent.infos.get(source)
    return source if found and found.width == info.width else None


def _source_rows(
    parent: StoredTensors, source: str | None, info: TensorInfo, start: int, stop: int
) -> Tensor:
    """Returns the parent's rows in this tensor's type. Those that the parent lacks are zero."""
    end = min(stop, parent.infos[source].rows) if source else start
    if source and end == stop:
        return parent.read_rows(source, start, stop).to(info.dtype)
    rows = torch.zeros(stop - start, info.width, dtype=info.dtype)
    if source and start < end:
        rows[: end - start] = parent.read_rows(source, start, end)
    return rows


def _common_factor(rows: Tensor, source: Tensor) -> float:
    """Returns the factor, up to 1, that turns the most of the source's values into the rows'.

    A ratio of two rounded numbers may miss the factor in its last bit, so a few ratios are tried.
    """
    if rows.dtype != torch.float32:
        return 1.0
    stride = max(1, rows.numel() // SAMPLED_VALUES)
    new, old = rows[::stride].flatten(), source[::stride].flatten()
    ratios = (new / old).numpy()
    distinct, counts = np.unique(ratios[(ratios > NEGLIGIBLE) & (ratios < 1)], return_counts=True)
    tried = [1.0, *distinct[np.argsort(-counts, kind="stable")[:TRIED_FACTORS]].tolist(), 0.0]
    return max(tried, key=lambda factor: int((_scaled(old, factor) == new).sum()))


def _scaled(rows: Tensor, factor: float) -> Tensor:
    return rows if factor == 1 else torch.nn.functional.hardshrink(rows * factor, NEGLIGIBLE)


def _as_words(rows: Tensor) -> np.ndarray:
    """Views a matrix as integers, which differ wherever its bits do, as for 0 and -0."""
    return rows.view(torch.uint8).numpy().view(f"u{min(8, rows.element_size())}")
