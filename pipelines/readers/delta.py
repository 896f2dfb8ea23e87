"""Reads the live rows of a Delta table's latest snapshot.

The `deltalake` package reads the transaction log on the driver. The data files are read as Parquet
splits, because `DeltaTable.scan` cannot share a table among tasks or bound a batch's size.
"""

import contextlib
import hashlib
import json
import os
import re
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from xdeepfm.configs.errors import JobError, UserError, nearest
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.readers.arrow_types import convert, flat_names
from xdeepfm.pipelines.readers.columnar import (
    Columnar,
    Parquet,
    ParquetReader,
    fields_holding,
    open_parquet,
)
from xdeepfm.pipelines.readers.files import MissingError
from xdeepfm.pipelines.readers.records import FileSplit, find_column, split_folder
from xdeepfm.pipelines.storage import File, stores

PartitionFilter = list[tuple[str, str | None]]  # partition columns, each with the value to keep

LOG_FOLDER = "_delta_log"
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
_AZURE_SCOPE = "https://storage.azure.com/.default"


@dataclass(frozen=True)
class LogEntry:
    """Everything that a task needs from the transaction log to read one data file."""

    serialized_schema: bytes = field(repr=False)  # the table's, including its column mapping
    mapping: str  # the column mapping mode: none, name or id
    partition: tuple[tuple[str, Any], ...]
    deleted: bytes = field(repr=False)  # a compressed bitmap, or empty if no row is deleted

    def schema(self) -> pa.Schema:
        return pa.ipc.read_schema(pa.py_buffer(self.serialized_schema))

    def deleted_rows(self) -> np.ndarray:
        """Returns a mask, which may be shorter than the file."""
        packed = zlib.decompress(self.deleted) if self.deleted else b""
        return np.unpackbits(np.frombuffer(packed, np.uint8)).view(bool)


@dataclass(frozen=True, kw_only=True)
class DeltaFile(File):
    entry: LogEntry


@dataclass(frozen=True, kw_only=True)
class DeltaFileSplit(FileSplit):
    entry: LogEntry


class Delta(Columnar):
    is_table = True

    def list_files(self, patterns: Sequence[str], key: str) -> list[File]:
        return list({file.url: file for url in patterns for file in live_files(url, key)}.values())

    def file_splits(self, file: File, data: Data) -> list[FileSplit]:
        assert isinstance(file, DeltaFile), "a table's files come from Delta.list_files"
        return [
            DeltaFileSplit(file_split.url, file_split.start, file_split.stop, entry=file.entry)
            for file_split in Parquet().file_splits(file, data)
        ]

    @contextlib.contextmanager
    def open(self, file_split: FileSplit, microseconds: bool = False) -> Iterator["DeltaReader"]:
        assert isinstance(file_split, DeltaFileSplit), "splits come from Delta.file_splits"
        with open_parquet(file_split.url, microseconds=True) as file:
            yield DeltaReader(file, file_split)

    def column_names(self, url: str, data: Data, no_header: bool = False) -> list[str]:
        """Returns the columns of the table at `url`, which is not the URL of a data file."""
        return flat_names(live_files(url, "FILE")[0].entry.schema())


class DeltaReader(ParquetReader):
    """Reads a data file's rows that are not deleted, in the table's current columns."""

    def __init__(self, file: pq.ParquetFile, file_split: DeltaFileSplit) -> None:
        super().__init__(file, file_split)
        self.url, self.entry = file_split.url, file_split.entry
        self.file_fields, self.schema = list(self.schema), self.entry.schema()
        self.folders = {}  # partition values come from the log, whatever the path says
        first = self.first_row()
        self.deleted = self.entry.deleted_rows()[first : first + super().count_rows()]

    def count_rows(self) -> int:
        return super().count_rows() - int(np.count_nonzero(self.deleted))

    def stored_batches(self, names: Collection[str], size: int) -> Iterator[pa.RecordBatch]:
        fields, partition = fields_holding(names, self.schema), dict(self.entry.partition)
        stored_names = {
            each.name: self.file_fields[at].name
            for each, at in zip(fields, self._match(self.file_fields, fields), strict=True)
            if at is not None and each.name not in partition
        }
        for batch in self._without_deleted(super().stored_batches(stored_names.values(), size)):
            live = batch.select([])  # keeps the number of rows
            for each in fields:
                if each.name in stored_names:
                    column = convert(batch[stored_names[each.name]], each.type, self._match)
                else:  # a column that was added after the file was written is null
                    column = pa.repeat(pa.scalar(partition.get(each.name), each.type), len(batch))
                live = live.append_column(each.name, column)
            yield live

    def _without_deleted(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        done = 0
        for batch in batches:
            deleted = self.deleted[done : done + len(batch)]
            done += len(batch)
            if deleted.any():
                batch = batch.filter(~np.pad(deleted, (0, len(batch) - len(deleted))))
            yield batch

    def _match(self, present: Sequence[pa.Field], wanted: Sequence[pa.Field]) -> list[int | None]:
        """Applies the column mapping: finds each table column or struct member in the file."""

        def metadata(fields: Sequence[pa.Field], key: bytes) -> list[str]:
            return [(each.metadata or {}).get(key, b"").decode() for each in fields]

        if self.entry.mapping == "id":
            found = metadata(present, b"PARQUET:field_id")
            sought = metadata(wanted, b"delta.columnMapping.id")
            if not any(found):
                raise UserError(
                    f"{self.url} has no field ids, which its table's columnMapping needs."
                )
        elif self.entry.mapping == "name":
            found = [each.name for each in present]
            sought = metadata(wanted, b"delta.columnMapping.physicalName")
        else:  # Delta's names ignore case
            found, sought = ([each.name.lower() for each in fields] for fields in (present, wanted))
        indices = {key: at for at, key in enumerate(found)}
        return [indices.get(key) for key in sought]


def find_table(url: str) -> tuple[str, PartitionFilter] | None:
    """Returns the root of the table at a URL and the `column=value` segments after it, if any."""
    root = url.rstrip("/")
    selection: PartitionFilter = []
    while not storage.exists(storage.join(root, LOG_FOLDER)):
        root, _, segment = root.rpartition("/")
        if "=" not in segment or not root.rpartition("://")[2] or root.endswith(":/"):
            return None
        selection.insert(0, split_folder(segment))
    return root, selection


def live_files(url: str, key: str) -> list[DeltaFile]:
    """Returns the data files of the latest snapshot, sorted by URL."""
    found = find_table(url)
    if found is None and storage.exists(url):
        raise UserError(
            f"{key}: {url} is not a Delta table: it has no {LOG_FOLDER}. Check data.format."
        )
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
        files = _snapshot_files(table, root, selection, key)
    except exceptions.TableNotFoundError:
        raise MissingError(f"{key}: {root} has no commit in its {LOG_FOLDER}.") from None
    except (exceptions.DeltaError, FileNotFoundError, PermissionError) as error:
        raise UserError(f"Cannot read {root} as a Delta table: {_one_line(error)}") from None
    except OSError as error:  # deltalake raises this for any other failure of the store
        raise JobError(f"Reading the log of {root} failed: {_one_line(error)}") from None
    if not files:
        raise MissingError(f"{key}: {url} {'matches no partition' if selection else 'is empty'}.")
    return files


def _one_line(error: Exception) -> str:
    """Removes the colours and line breaks that deltalake puts between an error's causes."""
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


def _snapshot_files(table: Any, root: str, selection: PartitionFilter, key: str) -> list[DeltaFile]:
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
            actions = actions.filter(_equals_partition_value(values, value, f"{key}: {name}"))

    serialized = schema.serialize().to_pybytes()
    # The JSON is sorted, because deltalake writes a field's metadata in no fixed order.
    schema_json = json.dumps(json.loads(table.schema().to_json()), sort_keys=True)
    table_fingerprint = storage.fingerprint([metadata.id, schema_json, mapping])
    needed = {"path", "size_bytes", "modification_time", "partition"} & set(actions.column_names)
    files = []
    for action in actions.select(sorted(needed)).to_pylist():
        partition = tuple((name, action["partition"][name]) for name in columns)
        entry = LogEntry(serialized, mapping, partition, deleted.get(action["path"], b""))
        rows = hashlib.sha256(entry.deleted).hexdigest()
        fingerprint = storage.fingerprint(
            [table_fingerprint, action["modification_time"], str(partition), rows]
        )
        url = _file_url(root, action["path"])
        files.append(DeltaFile(url, action["size_bytes"], fingerprint, entry=entry))
    return sorted(files, key=lambda file: file.url)


def _equals_partition_value(
    values: pa.ChunkedArray, text: str | None, what: str
) -> pa.ChunkedArray:
    """Compares by value and not as text, so that `hour=03` selects the hour 3."""
    if text is None:
        return values.is_null()
    if pa.types.is_timestamp(values.type):
        values, text = values.cast(pa.timestamp("us")), text.removesuffix("Z")
    try:
        return pc.equal(values, pa.scalar(text).cast(values.type))
    except pa.ArrowInvalid:
        raise UserError(f"{what} has the type {values.type}, which {text!r} is not.") from None


def _file_url(root: str, path: str) -> str:
    """Resolves a path from the log. It is relative to the table, or absolute in a shallow clone."""
    if re.match(r"[a-zA-Z][\w+.-]*:/|/", path):
        return storage.absolute(unquote(path))
    return storage.join(root, unquote(path))


def _normalized(uri: str) -> str:
    """Gives a local path one spelling. A store's URL is in deltalake's form, and is left alone."""
    return storage.absolute(uri) if stores.protocol(uri) in (None, "file") else uri


def _deletion_vectors(table: Any, paths: list[str], root: str) -> dict[str, bytes]:
    """Returns `LogEntry.deleted` for each file with deleted rows, by its path in the log."""
    if "deletionVectors" not in (table.protocol().reader_features or ()):
        return {}
    base = unquote(table.table_uri)
    by_url = {_normalized(_file_url(base, path)): path for path in paths}
    vectors = {}
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for uri, kept in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
            path = by_url.get(_normalized(unquote(uri)))
            if path is None:
                raise UserError(f"{root} has deletionVectors for {uri}, which it does not list.")
            packed = np.packbits(~kept.values.to_numpy(zero_copy_only=False)).tobytes()
            vectors[path] = zlib.compress(packed.rstrip(b"\0"))
    return vectors


def table_location(url: str) -> tuple[str, dict[str, str]]:
    """Returns a table's URL and storage options for deltalake, which does not use fsspec."""
    translations = {
        "s3": ("s3", _s3_options),
        "gcs": ("gs", _gcs_options),
        "azure": ("az", _azure_options),
    }
    if (store := stores.store_name(url)) not in translations:
        return url, {}
    scheme, translate = translations[store]
    filesystem, path = stores.locate(url)
    with stores.accessing(url):
        options = translate(filesystem)
    return f"{scheme}://{path}", {name: str(value) for name, value in options.items() if value}


def _s3_options(filesystem: Any) -> dict[str, Any]:
    """Translates s3fs's options. botocore resolves a profile's role, region and endpoint."""
    import botocore.session  # type: ignore[import-untyped]

    session = botocore.session.Session(profile=filesystem.kwargs.get("profile"))
    client = filesystem.client_kwargs
    key = filesystem.key or client.get("aws_access_key_id")
    secret = filesystem.secret or client.get("aws_secret_access_key")
    token = filesystem.token or client.get("aws_session_token")
    if not (key or filesystem.anon) and (credentials := session.get_credentials()):
        key, secret, token, *_ = credentials.get_frozen_credentials()
    endpoints = (
        filesystem.endpoint_url,
        client.get("endpoint_url"),
        os.environ.get("AWS_ENDPOINT_URL_S3"),
        os.environ.get("AWS_ENDPOINT_URL"),
        session.get_scoped_config().get("endpoint_url"),
    )
    return {
        "aws_endpoint_url": next(filter(None, endpoints), None),
        "aws_access_key_id": key,
        "aws_secret_access_key": secret,
        "aws_session_token": token,
        "aws_region": client.get("region_name")
        or os.environ.get("AWS_REGION")
        or session.get_config_variable("region"),
        "aws_skip_signature": filesystem.anon and "true",
        "aws_request_payer": filesystem.req_kw and "true",
        "aws_allow_http": "true",  # s3fs allows it too, if the endpoint asks for it
    }


def _gcs_options(filesystem: Any) -> dict[str, Any]:
    options = {"google_base_url": filesystem.base.removesuffix("/storage/v1/")}
    token = filesystem.storage_options.get("token")
    if filesystem.credentials.credentials is None:
        return options | {"google_skip_signature": "true"}
    if token in (None, "google_default", "cloud"):  # deltalake finds the same credentials
        return options
    if isinstance(token, dict) and "private_key" in token:
        return options | {"google_service_account_key": json.dumps(token)}
    if isinstance(token, str) and os.path.isfile(token):
        return options | {"google_application_credentials": token}
    raise UserError(
        "A Delta table's log cannot be read with this kind of storage.gs.token. Give the path of "
        "a JSON credentials file, or leave it out to use Google's default credentials."
    )


def _azure_options(filesystem: Any) -> dict[str, Any]:
    """Translates adlfs's options, reading them from its client, whichever option gave them."""
    client = filesystem.service_client
    endpoint = urlsplit(client.url)
    options = {
        "azure_storage_account_name": client.account_name,
        "azure_storage_endpoint": endpoint._replace(query="").geturl().rstrip("/"),
        "azure_allow_http": endpoint.scheme == "http" and "true",
    }
    if key := getattr(client.credential, "account_key", None):
        return options | {"azure_storage_account_key": key}
    if endpoint.query:
        return options | {"azure_storage_sas_key": endpoint.query}
    if identity := filesystem.sync_credential:  # a service principal, or Azure's default chain
        return options | {"azure_storage_token": identity.get_token(_AZURE_SCOPE).token}
    return options | {"azure_skip_signature": client.credential is None and "true"}
