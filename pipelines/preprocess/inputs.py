"""A config's raw rows: files as they are, or rows that are staged when a build needs them."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from pyspark.sql import DataFrame, SparkSession

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Config, Data
from xdeepfm.configs.tasks import label_columns
from xdeepfm.pipelines import readers
from xdeepfm.pipelines.artifacts import staged
from xdeepfm.pipelines.artifacts.dataset import DATAFRAME, SPLITS, Ageing, StoredDataset
from xdeepfm.pipelines.artifacts.lookups import StoredLookups
from xdeepfm.pipelines.engine.spark import Engine
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.lookups.batch import side_tables
from xdeepfm.pipelines.lookups.plan import LookupPlan, role_columns
from xdeepfm.pipelines.readers.files import File, list_files
from xdeepfm.pipelines.readers.records import ColumnRequest, find_columns
from xdeepfm.pipelines.resume import datasets
from xdeepfm.pipelines.resume.warm_start import named_start
from xdeepfm.pipelines.sources import frames as sources
from xdeepfm.pipelines.sources import staging
from xdeepfm.pipelines.sources.raw_rows import FileSet, is_staged, needed_columns
from xdeepfm.pipelines.sources.sql import query_checks

GetSpark = Callable[[], SparkSession]


@dataclass
class Inputs:
    """Everything that a dataset is made from, besides the config."""

    sets: list[FileSet]
    sources: dict[str, list[str] | None]  # as the manifest names them
    vector_files: dict[str, list[File]]  # by feature
    parent: StoredDataset | None  # whose ids, counts, scalers and edges the new one keeps
    unstaged: dict[str, staging.HashedRows] = field(default_factory=dict)  # by set
    side_stamps: list[str] = field(default_factory=list)  # of the joins' tables
    lookups: StoredLookups | None = None  # retraining's, which have these rows already
    ageing: Ageing = field(default_factory=Ageing)

    def files(self) -> list[File]:
        lists = [*(each.files for each in self.sets), *self.vector_files.values()]
        return [file for files in lists for file in files]

    def stage(self, engine: Engine, dataset_url: str) -> None:
        for at, files in enumerate(self.sets):
            if rows := self.unstaged.pop(files.name, None):
                folder = staged.folder_for(dataset_url, files.name)
                written = rows.stage(engine, folder)
                self.sets[at] = replace(files, files=written.files(folder), staged=written)


def of_days(
    config: Config, sets: list[FileSet], parent: StoredDataset | None, lookups: StoredLookups | None
) -> Inputs:
    if parent is None and config.train.start_from:
        parent = named_start(config).dataset
    vector_files = _vector_files(config)
    return Inputs(sets, datasets.sources(config.data), vector_files, parent, lookups=lookups)


@contextlib.contextmanager
def configured(config: Config, get_spark: GetSpark, train: DataFrame | None) -> Iterator[Inputs]:
    """`train` takes the place of `data.train`. Spark starts only if some rows are to be staged."""
    data = config.data
    _refuse_unfit(data, train)
    inputs = of_days(config, [], None, None)
    with contextlib.ExitStack() as stack:
        for split in SPLITS:
            names, frame = getattr(data, split), train if split == "train" else None
            if frame is not None or (names and is_staged(data)):
                rows = hashed_rows(
                    config, get_spark, data, names if frame is None else frame, split
                )
                inputs.unstaged[split] = stack.enter_context(rows)
                inputs.sets.append(
                    FileSet(split, split, [], staged=inputs.unstaged[split].described)
                )
            elif names:
                files = readers.list_files(names, f"data.{split}", data.format)
                inputs.sets.append(FileSet(split, split, files))
        if train is not None:
            inputs.sources["train"] = [DATAFRAME]
        inputs.side_stamps = [
            side_tables.stamp(lambda: Engine(get_spark(), config.storage), table, data)
            for table in LookupPlan(data, {}).joins
        ]
        yield inputs


@contextlib.contextmanager
def hashed_rows(
    config: Config,
    get_spark: GetSpark,
    data: Data,
    rows: Sequence[str] | DataFrame,
    given: str,
    also: Iterable[str] = (),
    only_lookups: bool = False,
) -> Iterator[staging.HashedRows]:
    """`data` is the config's, with any date filled in. `also` names more columns to keep."""
    tasks, encoder = Engine(get_spark(), config.storage), Encoder(config.features, config.tasks)
    needed = needed_columns(data, encoder, given) | data.lookup_columns()
    required = needed.keys() - data.aggregates.keys()
    if data.joins or only_lookups:  # any other may be a side table's, or not be needed
        own = role_columns(data) | label_columns(config.tasks)
        required &= {data.time} if only_lookups else own.keys()
    optional = frozenset({*also, *data.ids, *needed} - required)
    wanted = ColumnRequest(dict.fromkeys(optional, "") | needed, data.label, optional)
    needs = sources.needs_of(data, encoder)

    def check_names(outputs: list[str]) -> None:
        read = find_columns(wanted, outputs, "").keys() & {*needed, *data.ids}
        inputs = staging.flat_names(source.frame.schema.fields)
        query_checks.check_names(config, source.frame, inputs, sorted(read), needs.text)

    with contextlib.ExitStack() as stack:
        if isinstance(rows, Sequence):
            source = stack.enter_context(sources.opened(tasks, data, needs, rows, given))
        else:
            source = sources.FrameSource(DATAFRAME, rows, rows.count)
        check = None if only_lookups else check_names
        with staging.hashed(tasks, source, data, wanted, given, config.spark.conf, check) as hashed:
            if data.sql and not only_lookups:
                check_classes = query_checks.check_rejected_classes
                hashed.check_rejects = functools.partial(check_classes, tasks, source, config, data)
            yield hashed


def _refuse_unfit(data: Data, train: DataFrame | None) -> None:
    if train is None and not data.train:
        raise UserError("data.train is not set. Add data.train=FILE to the command or the config.")
    names = (data.train or []) if train is None else []
    by_key = {"train": names, "sql": [data.sql or ""]}
    by_key |= {f"joins.{name}": [*(j.url or []), j.sql or ""] for name, j in data.joins.items()}
    for key, texts in by_key.items():
        if any("{date" in text for text in texts):
            raise UserError(f"data.{key} holds {{date}}, which `xdeepfm retrain --date` fills in.")


def _vector_files(config: Config) -> dict[str, list[File]]:
    return {
        name: list_files([feature.vectors], f"features.{name}.vectors")
        for name, feature in config.features.items()
        if feature.vectors
    }
