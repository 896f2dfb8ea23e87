"""Finds what a dataset is made from: files as they are, and rows that Spark must stage first.

Queries, tables and DataFrames are staged: their rows are written to files in a fixed order.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Config, Data, Feature
from xdeepfm.configs.tasks import label_columns
from xdeepfm.pipelines import readers
from xdeepfm.pipelines.artifacts.dataset import DATAFRAME, SPLITS, Ageing, StoredDataset
from xdeepfm.pipelines.artifacts.lookups import StoredLookups
from xdeepfm.pipelines.artifacts.staged import staged_folder
from xdeepfm.pipelines.engine.choice import GetSpark, spark_engine
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.lookups import side_tables
from xdeepfm.pipelines.lookups.plan import LookupPlan, role_columns
from xdeepfm.pipelines.readers.files import list_files
from xdeepfm.pipelines.readers.records import ColumnRequest, find_columns
from xdeepfm.pipelines.resume import datasets
from xdeepfm.pipelines.resume.warm_start import open_start_model
from xdeepfm.pipelines.sources.raw_rows import FileSet, is_staged, needed_columns
from xdeepfm.pipelines.sources.typed_files import column_hints
from xdeepfm.pipelines.storage import File

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from xdeepfm.pipelines.engine.spark import SparkEngine
    from xdeepfm.pipelines.sources.staging import HashedRows


@dataclass
class Inputs:
    """Everything that a dataset is made from, besides the config."""

    sets: list[FileSet]
    sources: dict[str, list[str] | None]  # by split, as the manifest names them
    vector_files: dict[str, list[File]]  # by feature
    parent: StoredDataset | None  # the dataset whose ids, counts, scalers and edges are kept
    unstaged: "dict[str, HashedRows]" = field(default_factory=dict)  # by the name of their set
    side_stamps: list[str] = field(default_factory=list)  # the fingerprints of the joins' tables
    lookups: StoredLookups | None = None  # given by retraining, which has counted these rows
    ageing: Ageing = field(default_factory=Ageing)

    def files(self) -> list[File]:
        lists = [*(each.files for each in self.sets), *self.vector_files.values()]
        return [file for files in lists for file in files]

    def describe(self) -> str:
        """Returns the inputs' size in words, for the log."""
        parts = [
            f"{each.staged.rows:,} rows from {each.staged.source}"
            for each in self.sets
            if each.staged
        ]
        lists = [
            *(each.files for each in self.sets if not each.staged),
            *self.vector_files.values(),
        ]
        if sizes := [file.size for files in lists for file in files]:
            noun = "file" if len(sizes) == 1 else "files"
            parts.append(f"{len(sizes):,} {noun} ({sum(sizes) / 1e6:,.1f} MB)")
        return " and ".join(parts)

    def stage(self, engine: "SparkEngine", dataset_url: str) -> None:
        """Writes the unstaged rows to files, and lists those files in their sets."""
        for number, files in enumerate(self.sets):
            if rows := self.unstaged.pop(files.name, None):
                folder = staged_folder(dataset_url, files.name)
                written = rows.stage(engine, folder)
                self.sets[number] = replace(files, files=written.files(folder), staged=written)


def inputs_from_sets(
    config: Config, sets: list[FileSet], parent: StoredDataset | None, lookups: StoredLookups | None
) -> Inputs:
    """Returns the inputs for files that the caller has found, as retraining does for its days."""
    if parent is None and config.train.start_from:
        parent = open_start_model(config).dataset
    vector_files = _vector_files(config.features)
    return Inputs(sets, datasets.sources(config.data), vector_files, parent, lookups=lookups)


@contextlib.contextmanager
def inputs_from_config(
    config: Config, get_spark: GetSpark, train: "DataFrame | None"
) -> Iterator[Inputs]:
    """Yields the inputs that the config names. `train` takes the place of `data.train`.

    Spark starts only if some rows must be staged, or if a join reads a catalog table.
    """
    data = config.data
    _check_sources(data, has_dataframe=train is not None)
    inputs = inputs_from_sets(config, [], None, None)
    with contextlib.ExitStack() as stack:
        for split in SPLITS:
            names, dataframe = getattr(data, split), train if split == "train" else None
            if dataframe is not None or (names and is_staged(data)):
                source = names if dataframe is None else dataframe
                rows = stack.enter_context(hashed_rows(config, get_spark, data, source, split))
                inputs.unstaged[split] = rows
                inputs.sets.append(FileSet(split, split, [], staged=rows.described))
            elif names:
                files = readers.list_files(names, f"data.{split}", data.format)
                inputs.sets.append(FileSet(split, split, files))
        if train is not None:
            inputs.sources["train"] = [DATAFRAME]
        inputs.side_stamps = [
            side_tables.source_fingerprint(lambda: spark_engine(config, get_spark), table, data)
            for table in LookupPlan(data, {}).joins
        ]
        yield inputs


@contextlib.contextmanager
def hashed_rows(
    config: Config,
    get_spark: GetSpark,
    data: Data,
    rows: "Sequence[str] | DataFrame",
    given: str,
    also: Iterable[str] = (),
    only_lookups: bool = False,
) -> "Iterator[HashedRows]":
    """Runs any query over the rows with Spark, and yields the result, ready to be staged.

    `data` is the config's section with any date filled in, `given` is the rows' split, and `also`
    names more columns to keep. With `only_lookups` the rows need no label and no features.
    """
    from xdeepfm.pipelines.sources import query_checks, staging, tables  # these import pyspark

    engine, encoder = spark_engine(config, get_spark), Encoder(config.features, config.tasks)
    needed = needed_columns(data, encoder, given) | data.lookup_columns()
    required = needed.keys() - data.aggregates.keys()
    if only_lookups:
        required &= {data.time}
    elif data.joins:  # any other column may come from a side table
        required &= (role_columns(data) | label_columns(config.tasks)).keys()
    optional = frozenset({*also, *data.ids, *needed} - required)
    wanted = ColumnRequest(dict.fromkeys(optional, "") | needed, data.label, optional)
    hints = column_hints(data, encoder)

    def check_names(outputs: list[str]) -> None:
        read = find_columns(wanted, outputs, "").keys() & {*needed, *data.ids}
        inputs = tables.flat_names(source.frame.schema.fields)
        query_checks.check_names(config, source.frame, inputs, sorted(read), hints.text)

    with contextlib.ExitStack() as stack:
        if isinstance(rows, Sequence):
            source = stack.enter_context(tables.open_source(engine, data, hints, rows, given))
        else:
            source = tables.FrameSource(DATAFRAME, rows)
        check = None if only_lookups else check_names
        hashed = stack.enter_context(
            staging.hash_rows(engine, source, data, wanted, given, config.spark.conf, check)
        )
        if data.sql and not only_lookups:
            check_classes = query_checks.check_rejected_classes
            hashed.check_rejects = functools.partial(check_classes, engine, source, config, data)
        yield hashed


def _check_sources(data: Data, has_dataframe: bool) -> None:
    if not (has_dataframe or data.train):
        raise UserError("data.train is not set. Add data.train=FILE to the command or the config.")
    by_key = {"train": [] if has_dataframe else data.train or [], "sql": [data.sql or ""]}
    for name, join in data.joins.items():
        by_key[f"joins.{name}"] = [*(join.url or []), join.sql or ""]
    for key, texts in by_key.items():
        if any("{date" in text for text in texts):
            raise UserError(f"data.{key} holds {{date}}, which `xdeepfm retrain --date` fills in.")


def _vector_files(features: Mapping[str, Feature]) -> dict[str, list[File]]:
    return {
        name: list_files([feature.vectors], f"features.{name}.vectors")
        for name, feature in features.items()
        if feature.vectors
    }
