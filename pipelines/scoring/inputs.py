"""The input of scoring: which columns a model reads, and how files of raw rows are read."""

import dataclasses
import functools
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import CATALOG_FORMAT, Data, Feature, Task
from xdeepfm.configs.tasks import label_columns
from xdeepfm.pipelines import readers, storage
from xdeepfm.pipelines.artifacts.bundle import Bundle, find_bundle
from xdeepfm.pipelines.features.cells import text_and_lists, to_mask, to_text
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.lookups.plan import LookupPlan
from xdeepfm.pipelines.readers.files import list_files
from xdeepfm.pipelines.readers.layout import find_layout
from xdeepfm.pipelines.readers.records import ColumnRequest, FileSplit, Records
from xdeepfm.pipelines.readers.text_types import NOT_AVAILABLE
from xdeepfm.pipelines.sources.raw_rows import is_table
from xdeepfm.pipelines.storage import File

log = logging.getLogger(__name__)
BATCH_BYTES = 2**23
_READ_AS_LABEL = "a label"


class InputBatch(NamedTuple):
    source: str  # the file or table that the rows come from, as messages name it
    data: Data  # the settings with which the rows were read
    records: Records


class ModelInputs:
    """Describes the columns that a trained model reads from raw rows."""

    def __init__(
        self,
        data: Data,
        features: dict[str, Feature],
        tasks: Mapping[str, Task],
        plan: LookupPlan,
    ) -> None:
        self.data, self.tasks, self.plan = data, tasks, plan
        self._feature_columns = Encoder(features).columns()

    @classmethod
    def of(cls, bundle: Bundle) -> "ModelInputs":
        config = bundle.settings()
        plan = LookupPlan(config.data, bundle.lookups.joined)
        return cls(config.data, config.features, config.tasks, plan)

    @functools.cached_property
    def columns(self) -> ColumnRequest:
        """The features' columns and their lookups' keys.

        A column that a lookup can supply is optional. So is the time, unless a feature reads it.
        """
        data, columns = self.data, dict(self._feature_columns)
        lookups = self.plan.dependencies_of(columns)
        columns |= {
            key: lookup.setting for lookup in lookups for key in lookup.keys if key not in columns
        }
        optional = self.plan.outputs.intersection(columns)
        if any(lookup.reads_time for lookup in lookups) and data.time not in columns:
            columns[str(data.time)] = "data.time"
            optional |= {str(data.time)}
        return ColumnRequest(columns, data.label, optional)

    @functools.cached_property
    def columns_for_predict(self) -> ColumnRequest:
        """The model's columns, the ids for the result, and any labels that mark a row as past."""
        ids = dict.fromkeys(self.data.ids, "data.ids")
        labels = self.aggregated_labels
        required = dict.fromkeys(labels, _READ_AS_LABEL) | self.columns.required | ids
        optional = self.columns.optional.difference(ids)
        optional |= {name for name in labels if required[name] == _READ_AS_LABEL}
        hint = " The model reads the columns that data.sql puts out." if self.data.sql else ""
        return ColumnRequest(required, self.data.label, optional, hint)

    @functools.cached_property
    def aggregated_labels(self) -> list[str]:
        """The label columns of all tasks if the model reads an aggregate of any, or else none."""
        if not self._label_aggregates:
            return []
        return list(dict.fromkeys([self.data.label, *label_columns(self.tasks)]))

    @functools.cached_property
    def _label_aggregates(self) -> list[str]:
        in_use = self.plan.dependencies_of(self._feature_columns)
        return [
            name
            for name in self.plan.label_aggregates(self.tasks)
            if any(name in lookup.outputs for lookup in in_use)
        ]

    def reject_label_leaks(self, records: Records, source: str) -> None:
        """Keeps a past row from being scored with an aggregate that includes its own label.

        A row with no time gets the newest lookups, which is right for a live request. But a row
        with a label has already happened, so an aggregate of the label may have counted it. Such
        a row is rejected. If no row has a time, the whole input is refused.
        """
        aggregates, data = self._label_aggregates, self.data
        if not aggregates:
            return
        has_time = has_value(records, str(data.time), data.missing)
        has_label = np.logical_or.reduce(
            [has_value(records, name, data.missing) for name in self.aggregated_labels]
        )
        has_own_aggregates = np.logical_and.reduce(
            [has_value(records, name, data.missing) for name in aggregates]
        )
        leaks = has_label & ~has_time & ~has_own_aggregates & records.readable()
        would_hold = f"data.aggregates.{aggregates[0]} would hold"
        if leaks.any() and not has_time.any():
            raise UserError(
                f"{source} has rows with a label and no {data.time!r}, so {would_hold} their own "
                "outcomes. Give them their time. To score them as of now, leave out the label."
            )
        reason = f"it has a label and no {data.time!r}, so {would_hold} its own outcome"
        records.problems.add(np.flatnonzero(leaks), reason)


def has_value(records: Records, name: str, missing: Sequence[str]) -> np.ndarray:
    """Returns which rows have a value in a column, which may be absent."""
    found = np.zeros(len(records), bool)
    text, lists = text_and_lists(records.columns.get(name, pa.nulls(len(records), pa.string())))
    if lists is not None:
        found |= to_mask(lists.is_valid())
    if text is not None:
        cells = to_text(text, name, missing)
        means_missing = [value.lower() in NOT_AVAILABLE for value in cells.values.to_pylist()]
        found |= cells.spread(~np.array(means_missing, bool), False)
    return found


def input_format(model_url: str, source: str) -> str | None:
    """Returns the format if the source is a table, or None if each file's name is to decide."""
    is_bare_name = re.fullmatch(r"\w+", source) and not storage.exists(source)
    if is_bare_name and find_bundle(model_url).settings().data.in_catalog:
        return CATALOG_FORMAT
    return readers.table_format(source)


def list_input_files(source: str, format: str | None) -> list[File]:
    if format:
        return readers.list_files([source], "INPUT", format)
    return list_files([source], "INPUT")


def settings_for_format(data: Data, format: str) -> Data:
    """Adapts a model's data settings to input whose format may differ from that of training."""
    if data.sql:  # the input has the query's columns, not those of the files that the query read
        data = dataclasses.replace(data, columns=None)
    return data if format == data.format else dataclasses.replace(data, format=format, decimal=None)


def settings_for_file(data: Data, url: str, format: str | None) -> Data:
    """Takes the given format, or else that of the file's extension, or else that of training."""
    training_format = "parquet" if is_table(data) else data.format
    return settings_for_format(data, format or readers.format_of(url) or training_format)


def warn_if_unordered(data: Data, format: str | None) -> None:
    if format and is_table(settings_for_format(data, format)) and not data.ids:
        log.warning(
            "A table's rows have no order, and the run has no data.ids to copy to the result, so "
            "nothing will say which row a score belongs to."
        )


def read_input(
    source: str, format: str | None, data: Data, columns: ColumnRequest
) -> Iterator[InputBatch]:
    """Yields the rows of a file, a folder or a pattern, in order."""
    return read_files(list_input_files(source, format), format, data, columns)


def read_files(
    files: Iterable[File], format: str | None, data: Data, columns: ColumnRequest
) -> Iterator[InputBatch]:
    for file in files:
        settings = settings_for_file(data, file.url, format)
        splits = (
            readers.file_splits(file, settings) if is_table(settings) else [FileSplit(file.url)]
        )
        for split in splits:
            yield from read_split(split, settings, columns)


def read_split(split: FileSplit, data: Data, columns: ColumnRequest) -> Iterator[InputBatch]:
    """Yields a split's rows. A headerless CSV file that is one cell short has no label."""
    label = columns.label
    if data.columns and data.format == "csv" and label in columns.optional:
        unlabelled = dataclasses.replace(
            columns,
            required={name: key for name, key in columns.required.items() if name != label},
            optional=columns.optional - {label},
        )
        layout = find_layout(split.url, data, unlabelled)
        if layout and layout.header is None and label not in layout.names:
            columns = unlabelled
    for records in readers.read(split, data, columns, BATCH_BYTES):
        yield InputBatch(split.url, data, records)
