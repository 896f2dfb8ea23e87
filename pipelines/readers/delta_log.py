"""Asks the `deltalake` package which files and rows of a Delta table are live."""

import hashlib
import json
import re
import zlib
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.configs.errors import JobError, UserError, nearest
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.readers.delta_stores import table_location
from xdeepfm.pipelines.readers.files import File, MissingError
from xdeepfm.pipelines.readers.folders import split_folder
from xdeepfm.pipelines.readers.records import find_column
from xdeepfm.pipelines.storage import urls

Selection = list[tuple[str, str | None]]  # partition columns, each with the value to keep

LOG = "_delta_log"
MAX_READER_VERSION = 3
READER_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "typeWidening-preview",
    "v2Checkpoint",
    "vacuumProtocolCheck",
}
# Some writers turn these on for every table. They matter only if a column is a variant.
VARIANT_FEATURES = {"variantType", "variantType-preview"}


@dataclass(frozen=True)
class LogEntry:
    """What the log says of one file: all that a task needs to read it."""

    schema: bytes = field(repr=False)  # the table's, in Arrow's form, with the column mapping
    mapping: str  # how a file's columns are found: none, name or id
    partition: tuple[tuple[str, Any], ...]
    deleted: bytes = field(repr=False)  # a bit for each row, compressed; empty if no row is

    def deleted_rows(self) -> np.ndarray:
        """A mask, which may end before the file does."""
        packed = zlib.decompress(self.deleted) if self.deleted else b""
        return np.unpackbits(np.frombuffer(packed, np.uint8)).view(bool)


@dataclass(frozen=True, kw_only=True)
class DeltaFile(File):
    entry: LogEntry


def find_table(url: str) -> tuple[str, Selection] | None:
    """A table's root, and the `column=value` segments that follow it in the URL."""
    root = url.rstrip("/")
    selection: Selection = []
    while not storage.exists(storage.join(root, LOG)):
        root, _, segment = root.rpartition("/")
        if "=" not in segment or not root.rpartition("://")[2] or root.endswith(":/"):
            return None
        selection.insert(0, split_folder(segment))
    return root, selection


def live_files(url: str, key: str) -> list[DeltaFile]:
    """Those of the latest snapshot, in a fixed order."""
    found = find_table(url)
    if found is None and storage.exists(url):
        raise UserError(f"{key}: {url} is not a Delta table: it has no {LOG}. Check data.format.")
    if found is None:
        raise MissingError(f"{key}: {url} does not exist.")
    root, selection = found
    try:
        from deltalake import DeltaTable, exceptions
    except ModuleNotFoundError:
        raise JobError(
            f"Reading {url} needs deltalake, which is missing. Install xdeepfm's delta extra."
        ) from None
    root = storage.absolute(root)
    uri, options = table_location(root)
    try:
        table = DeltaTable(uri, storage_options=options)
        _refuse_unknown_features(table, root)
        files = _files(table, root, selection, key)
    except exceptions.TableNotFoundError:
        raise MissingError(f"{key}: {root} has no commit in its {LOG}.") from None
    except (exceptions.DeltaError, FileNotFoundError, PermissionError) as error:
        raise UserError(f"Cannot read {root} as a Delta table: {_one_line(error)}") from None
    except OSError as error:  # deltalake's word for any other failure of the store
        raise JobError(f"Reading the log of {root} failed: {_one_line(error)}") from None
    if not files:
        raise MissingError(f"{key}: {url} {'matches no partition' if selection else 'is empty'}.")
    return files


def _one_line(error: Exception) -> str:
    """deltalake colours an error's causes, and puts each on a line."""
    return " ".join(re.sub(r"\x1b\[[0-9;]*m|↳", "", str(error)).split())


def _refuse_unknown_features(table: Any, root: str) -> None:
    protocol = table.protocol()
    unknown = set(protocol.reader_features or ()) - READER_FEATURES
    if not re.search(r'"(type|\w+Type)":"variant"', table.schema().to_json()):
        unknown -= VARIANT_FEATURES
    if protocol.min_reader_version > MAX_READER_VERSION:
        unknown.add(f"reader version {protocol.min_reader_version}")
    if unknown:
        raise UserError(
            f"{root} uses Delta's {', '.join(sorted(unknown))}, which cannot be read here. "
            "Read it through Spark's catalog, with data.format=table."
        )


def _files(table: Any, root: str, selection: Selection, key: str) -> list[DeltaFile]:
    metadata, schema = table.metadata(), pa.schema(table.schema().to_arrow())
    mapping = metadata.configuration.get("delta.columnMapping.mode", "none").lower()
    actions = pa.table(table.get_add_actions(flatten=False))
    deleted = _deletion_vectors(table, actions["path"].to_pylist(), root)
    columns = metadata.partition_columns
    for name, value in selection:
        at = find_column(name, columns, root)
        if at is None:
            advice = nearest(name, columns) if columns else "It has none."
            raise UserError(f"{key}: {name!r} is not a partition column of {root}. {advice}")
        if len(actions):
            values = pc.struct_field(actions["partition"], [columns[at]])
            actions = actions.filter(_equal(values, value, f"{key}: {name}"))

    serialized = schema.serialize().to_pybytes()
    # Parsed, since deltalake writes a field's metadata in no fixed order.
    described = json.dumps(json.loads(table.schema().to_json()), sort_keys=True)
    table_stamp = storage.fingerprint([metadata.id, described, mapping])
    needed = {"path", "size_bytes", "modification_time", "partition"} & set(actions.column_names)
    files = []
    for action in actions.select(sorted(needed)).to_pylist():
        partition = tuple((name, action["partition"][name]) for name in columns)
        entry = LogEntry(serialized, mapping, partition, deleted.get(action["path"], b""))
        rows = hashlib.sha256(entry.deleted).hexdigest()
        stamp = storage.fingerprint(
            [table_stamp, action["modification_time"], str(partition), rows]
        )
        url = _file_url(root, action["path"])
        files.append(DeltaFile(url, action["size_bytes"], stamp, entry=entry))
    return sorted(files, key=lambda file: file.url)


def _equal(values: pa.ChunkedArray, text: str | None, what: str) -> pa.ChunkedArray:
    """By value, so that `hour=03` finds the hour 3."""
    if text is None:
        return values.is_null()
    if pa.types.is_timestamp(values.type):
        values, text = values.cast(pa.timestamp("us")), text.removesuffix("Z")
    try:
        return pc.equal(values, pa.scalar(text).cast(values.type))
    except pa.ArrowInvalid:
        raise UserError(f"{what} has the type {values.type}, which {text!r} is not.") from None


def _file_url(root: str, path: str) -> str:
    """The log has a URI: within the table, or anywhere for a shallow clone."""
    if re.match(r"[a-zA-Z][\w+.-]*:/|/", path):
        return storage.absolute(unquote(path))
    return storage.join(root, unquote(path))


def _comparable(uri: str) -> str:
    """A local path has several spellings. A store's URL is deltalake's, and is not for fsspec."""
    return storage.absolute(uri) if urls.protocol(uri) in (None, "file") else uri


def _deletion_vectors(table: Any, paths: list[str], root: str) -> dict[str, bytes]:
    """`LogEntry.deleted` by the log's path, for the files that have deleted rows."""
    if "deletionVectors" not in (table.protocol().reader_features or ()):
        return {}
    base = unquote(table.table_uri)
    by_url = {_comparable(_file_url(base, path)): path for path in paths}
    vectors = {}
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for uri, kept in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
            path = by_url.get(_comparable(unquote(uri)))
            if path is None:
                raise UserError(f"{root} has deletionVectors for {uri}, which it does not list.")
            packed = np.packbits(~kept.values.to_numpy(zero_copy_only=False)).tobytes()
            vectors[path] = zlib.compress(packed.rstrip(b"\0"))
    return vectors
