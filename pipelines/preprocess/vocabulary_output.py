"""Writes a vocabulary's files: a whole copy, or a version's changes to its parent's chain."""

import posixpath
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import chains, dataset_files
from xdeepfm.pipelines.artifacts.dataset import HOURS_PER_DAY, to_days
from xdeepfm.pipelines.artifacts.vocabulary_chain import Header
from xdeepfm.pipelines.engine.base import Engine, Frame
from xdeepfm.pipelines.features.bags import FIRST_ID
from xdeepfm.pipelines.preprocess.parent_vocabulary import FreeRows, ParentChain


@dataclass
class StoredVocabulary:
    """The vocabulary's files, and figures by table."""

    files: list[str]  # in this order, they hold all values sorted by key
    sizes: dict[str, int]  # the rows up to the last that has ever had a value
    used: dict[str, int]  # the rows that have a value
    cardinalities: dict[str, int]  # the distinct values of the training rows
    longest_idle: dict[str, float]  # in days
    whole_bytes: int = 0  # the size of a whole copy, if the files hold only changes

    @classmethod
    def joined(
        cls, ranges: list["StoredVocabulary"], parent_sizes: dict[str, int]
    ) -> "StoredVocabulary":
        tables = list(parent_sizes)
        return cls(
            sorted(file for part in ranges for file in part.files),
            # A table never shrinks.
            {
                name: max([parent_sizes[name], *(part.sizes[name] for part in ranges)])
                for name in tables
            },
            {name: sum(part.used[name] for part in ranges) for name in tables},
            {name: sum(part.cardinalities[name] for part in ranges) for name in tables},
            {name: max((part.longest_idle[name] for part in ranges), default=0) for name in tables},
            sum(part.whole_bytes for part in ranges),
        )


@dataclass(frozen=True)
class Destination:
    """Where and how the ranges' files are written."""

    build: str
    bits: int  # there are 2**bits ranges
    header: Header | None  # only a retraining version has one. Each range puts in its number
    chain: ParentChain | None  # if the files hold only changes

    def write_range(
        self, values: pa.RecordBatch, tables: list[str], key_range: int
    ) -> StoredVocabulary:
        """`values` has a file's columns and `changed`, with tables as numbers and idle in hours."""
        table, idle = values["table"].to_numpy(), values["idle"].to_numpy()
        columns = {
            "table": pa.array(tables, pa.string()).take(table),
            **{name: values[name] for name in ("key", "value", "count", "id")},
            "idle": idle // HOURS_PER_DAY,
        }
        header, whole_bytes = self.header and replace(self.header, key_range=key_range), 0
        if header:
            columns |= {"idle": idle / HOURS_PER_DAY, "guaranteed": values["guaranteed"]}
        stored, files = pa.table(columns), []
        if header and self.chain:
            header = replace(header, earlier=self.chain.for_range(header, self.build))
            whole_bytes = dataset_files.vocabulary_bytes(stored)
            stored = stored.filter(values["changed"])
        if len(values):  # a range with no changes has a file too, since readers start from that
            files.append(dataset_files.write_vocabulary(self.build, key_range, stored, header))

        def count_by_table(is_counted: np.ndarray) -> dict[str, int]:
            counts = np.bincount(table[is_counted], minlength=len(tables))
            return dict(zip(tables, counts.tolist(), strict=True))

        def max_by_table(numbers: np.ndarray) -> dict[str, int]:
            largest = np.zeros(len(tables), np.int64)
            np.maximum.at(largest, table, numbers.astype(np.int64))
            return dict(zip(tables, largest.tolist(), strict=True))

        ids = values["id"].fill_null(0).to_numpy()
        return StoredVocabulary(
            files,
            sizes=max_by_table(ids - (FIRST_ID - 1)),
            used=count_by_table(ids >= FIRST_ID),
            cardinalities=count_by_table(values["count"].to_numpy() > 0),
            longest_idle={name: to_days(hours) for name, hours in max_by_table(idle).items()},
            whole_bytes=whole_bytes,
        )


@dataclass
class NewVocabulary:
    """A vocabulary that has been written, and that `finish` makes ready for the manifest."""

    span_ids: Frame  # blobs of the ids of the log's entries, with the keys `vocabulary.ID_ORDER`
    stored: StoredVocabulary
    free_rows: dict[str, FreeRows]  # by table
    destination: Destination


@dataclass
class VocabularyFiles:
    """The entries of a dataset's manifest that list the vocabulary's files."""

    files: list[str]
    inherited: list[chains.Link]
    freed: dict[str, str]


def finish(engine: Engine, new: NewVocabulary) -> VocabularyFiles:
    """Compacts a version's chain if it has grown too large, and shortens its lists of free rows.

    Call this after the block of `vocabulary.write`, in which Spark may run a lost task again.
    """
    stored, build, chain = new.stored, new.destination.build, new.destination.chain
    if (header := new.destination.header) is None:
        freed = {name: rows.path for name, rows in new.free_rows.items()}
        return VocabularyFiles(stored.files, [], freed)
    freed = _keep_reused_rows(engine, new)
    if chain is None:
        return VocabularyFiles(stored.files, [], freed)
    urls = [storage.join(posixpath.dirname(build), path) for path in stored.files]
    room = chains.allowance(stored.whole_bytes, chains.sizes(chain.links))
    if urls and sum(map(storage.size, urls)) <= room:
        return VocabularyFiles(stored.files, chain.links, freed)

    def write_whole(number: int) -> str:
        own = replace(header, key_range=dataset_files.key_range_of(urls[number]))
        values = dataset_files.read_vocabulary(urls[number]).combine_chunks()
        return dataset_files.write_vocabulary(build, own.key_range, values, own)

    files = engine.call(len(urls), write_whole) if urls else []
    for url in urls:
        storage.remove_file(url)
    return VocabularyFiles(files, [], freed)


def _keep_reused_rows(engine: Engine, new: NewVocabulary) -> dict[str, str]:
    """Cuts each list of free rows down to those that new values took, which are its first.

    A warm start resets the listed rows. If it reset all free rows, every version would store them.
    """
    stored, build = new.stored, new.destination.build
    folder, tables = posixpath.dirname(build), list(stored.sizes)
    reused = []
    for name, rows in new.free_rows.items():
        if count := rows.count - (stored.sizes[name] - stored.used[name]):
            reused.append((name, storage.join(folder, rows.path), count))
        else:
            storage.remove_file(storage.join(folder, rows.path))

    def cut(number: int) -> tuple[str, str]:
        name, url, count = reused[number]
        rows = dataset_files.read_freed(url)[:count]
        return name, dataset_files.write_freed(build, tables.index(name), rows)

    return dict(engine.call(len(reused), cut)) if reused else {}
