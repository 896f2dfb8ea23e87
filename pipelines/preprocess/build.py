"""The preprocessing stage: reuses a config's dataset, or builds a new one beside the old."""

import contextlib
import copy
import logging
import posixpath
import time
from typing import TYPE_CHECKING

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.models import model_spec
from xdeepfm.configs.schema import Config
from xdeepfm.configs.stored import differences
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import dataset_files, owned
from xdeepfm.pipelines.artifacts.dataset import DATAFRAME, Ageing, StoredDataset
from xdeepfm.pipelines.artifacts.lookups import StoredLookups
from xdeepfm.pipelines.artifacts.manifests import dataset_fingerprint_parts
from xdeepfm.pipelines.artifacts.run import write_trial_rows
from xdeepfm.pipelines.artifacts.staged import remove_all_staged
from xdeepfm.pipelines.artifacts.usage import write_preprocess_usage
from xdeepfm.pipelines.engine.base import Engine
from xdeepfm.pipelines.engine.choice import GetSpark, run_job, spark_engine
from xdeepfm.pipelines.engine.local import LocalEngine
from xdeepfm.pipelines.engine.meter import Meter
from xdeepfm.pipelines.features import encoder
from xdeepfm.pipelines.preprocess import data_checks, vectors
from xdeepfm.pipelines.preprocess.dataset_lookups import (
    earlier_snapshots,
    lookup_input_size,
    rows_for_trial,
)
from xdeepfm.pipelines.preprocess.inputs import Inputs, inputs_from_config, inputs_from_sets
from xdeepfm.pipelines.preprocess.job import write_dataset
from xdeepfm.pipelines.preprocess.replay import Replay
from xdeepfm.pipelines.preprocess.scratch import Scratch
from xdeepfm.pipelines.readers.files import revisions, stamp
from xdeepfm.pipelines.resume import datasets
from xdeepfm.pipelines.sources.raw_rows import FileSet, RawRows
from xdeepfm.pipelines.storage import MANIFEST, DamagedError, lock, ownership

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

log = logging.getLogger(__name__)


def preprocess(
    config: Config,
    get_spark: GetSpark | None = None,
    sets: list[FileSet] | None = None,
    parent: StoredDataset | None = None,
    train: "DataFrame | None" = None,
    lookups: StoredLookups | None = None,
    ageing: Ageing | None = None,
    replay: Replay | None = None,
) -> StoredDataset:
    """Builds the config's dataset, and any trees that its model needs, unless they exist.

    Retraining passes the days' files as `sets`, its `lookups`, and the `parent` dataset, whose
    vocabularies grow and age. With `replay`, the dataset mixes in older rows from the parent's
    sample, and keeps a sample of its own.
    """
    with contextlib.ExitStack() as stack:
        if get_spark is None:
            from xdeepfm.pipelines.engine.session import JobNeeds, spark_on_demand

            on_demand = spark_on_demand(config.spark, needs=JobNeeds.of(config))
            get_spark = stack.enter_context(on_demand)
        owned.DATASET.refuse_foreign_files(config.dataset_url)
        if sets:
            inputs = inputs_from_sets(config, sets, parent, lookups)
            inputs.ageing = ageing or Ageing()
            dataset = _reuse_or_build(config, inputs, get_spark, replay)
        elif train is None and _keeps_dataframe_dataset(config):
            dataset = datasets.open_dataset(config)
            say = log.warning if config.data.train else log.info
            say("The dataset at %s was made from a DataFrame, and is used as it is.", dataset.url)
        else:
            with inputs_from_config(config, get_spark, train) as inputs:
                dataset = _reuse_or_build(config, inputs, get_spark)
        if model_spec(config.model.name).needs_trees:
            from xdeepfm.pipelines.preprocess import trees  # imports pyspark

            with lock.reading(dataset.url):
                trees.fit(lambda: spark_engine(config, get_spark), config.model.trees, dataset)
    return dataset


def _keeps_dataframe_dataset(config: Config) -> bool:
    """A dataset made from a DataFrame is used unchecked, since a later stage has no DataFrame to
    compare it with. Only `overwrite` replaces it with the rows of `data.train`."""
    old = StoredDataset.read(config.dataset_url)
    reads_again = config.overwrite and config.data.train
    return bool(old and old.sources["train"] == [DATAFRAME] and not reads_again)


def _reuse_or_build(
    config: Config, inputs: Inputs, get_spark: GetSpark, replay: Replay | None = None
) -> StoredDataset:
    if dataset := _reusable(config, inputs):
        if dataset.encoding_version == encoder.ENCODING_VERSION:
            log.info("The dataset at %s is up to date.", config.dataset_url)
        else:
            log.info("The dataset at %s is up to date with its input.", config.dataset_url)
        _remove_leftovers(dataset)
        return dataset
    return _build(config, inputs, get_spark, replay)


def _remove_leftovers(dataset: StoredDataset) -> None:
    """Removes the files that a failed or killed build left, unless the dataset is in use."""
    if dataset.other_builds() or storage.names(dataset.url_of(owned.STAGED_NAME)):
        with contextlib.suppress(UserError), lock.building(dataset.url):
            (StoredDataset.read(dataset.url) or dataset).remove_other_builds()
            remove_all_staged(dataset.url)


def _fingerprint(config: Config, inputs: Inputs, encoding_version: int) -> str:
    sets = [
        (each.name, each.destinations, each.counted, each.fingerprint()) for each in inputs.sets
    ]
    files = [file for each in inputs.sets for file in each.files]
    if config.data.generate and files and all("/generated/" in file.url for file in files):
        sets = []  # a generated log is rewritten by each run, with the same rows
    content = [
        datasets.dataset_settings(config),
        sets,
        [
            *map(stamp, inputs.vector_files.values()),
            *inputs.side_stamps,
            *earlier_snapshots(config, inputs.side_stamps),
        ],
        inputs.parent.fingerprint if inputs.parent else None,
    ]
    return storage.fingerprint(dataset_fingerprint_parts(content, encoding_version))


def _reusable(config: Config, inputs: Inputs) -> StoredDataset | None:
    """Returns the existing dataset, or None if one must be built.

    A dataset that is out of date is refused, unless `overwrite` allows it to be replaced.
    """
    old = StoredDataset.read(config.dataset_url)
    if old is None:
        return None
    if old.fingerprint == _fingerprint(config, inputs, encoder.ENCODING_VERSION):
        return None if dataset_files.damaged_file(old) else old
    if config.overwrite:
        return None
    if old.fingerprint == _fingerprint(config, inputs, old.encoding_version):
        if damage := dataset_files.damaged_file(old):
            raise DamagedError(f"{damage} Restore it, or build the dataset again: overwrite=true.")
        datasets.warn_of_encoding(old)
        return old
    reasons = (
        datasets.settings_differences(old, config)
        or differences({"data": old.sources}, {"data": inputs.sources})
        or [f"the input {'rows' if inputs.unstaged else 'files'} have changed"]
    )
    if config.train.start_from and inputs.parent and old.parent != inputs.parent.fingerprint:
        reasons = ["its ids are not those of train.start_from"]
    raise datasets.mismatch(config.dataset_url, reasons)


def _build(
    config: Config, inputs: Inputs, get_spark: GetSpark, replay: Replay | None
) -> StoredDataset:
    """Builds in a folder of its own, so that a failure leaves the existing dataset as it was."""
    url, revisions_before = config.dataset_url, revisions(inputs.files())
    raw = _raw_rows(config, inputs)
    if not config.data.joins:  # with joins, it is not yet known which columns the log must have
        data_checks.try_files(raw)
    for vector_files in inputs.vector_files.values():
        next(vectors.read_vectors(vector_files[0].url), None)

    owned.DATASET.take(url)
    with lock.building(url) as held:
        if dataset := _reusable(config, inputs):  # another job has just built it
            return dataset
        fingerprint = _fingerprint(config, inputs, encoder.ENCODING_VERSION)
        build = storage.absolute(storage.join(url, fingerprint))
        if (old := StoredDataset.read(url)) and old.fingerprint == fingerprint:
            log.warning("%s The dataset is built again.", dataset_files.damaged_file(old))
            storage.remove_file(storage.join(url, MANIFEST))  # it is incomplete until this ends

        files, start, meter = inputs.files(), time.perf_counter(), Meter()
        scratch = Scratch(build)
        try:
            dataset = _run_on_engine(config, inputs, raw, get_spark, scratch, replay, meter)
        except Exception:
            with contextlib.suppress(UserError, OSError):
                held.check()  # otherwise the files may be another job's
                scratch.remove()
            raise
        held.check()
        scratch.remove()
        for number, each in enumerate(inputs.sets):
            if each.staged and each.staged.rejected_before_sql:
                dataset_files.copy_rejects(posixpath.dirname(each.files[0].url), number, build)
        input_bytes = sum(file.size for each in inputs.sets for file in each.files)
        write_preprocess_usage(
            build, time.perf_counter() - start, meter.usage, input_bytes, scratch.peak_bytes
        )

        data_checks.check_unchanged(revisions_before, revisions(files))
        if rows := rows_for_trial(config.data, inputs.sets, dataset):
            write_trial_rows(build, fingerprint, rows)
        held.check()
        dataset.publish()
        remove_all_staged(url)
    _report(dataset, url)
    return dataset


def _run_on_engine(
    config: Config,
    inputs: Inputs,
    raw: RawRows,
    get_spark: GetSpark,
    scratch: Scratch,
    replay: Replay | None,
    meter: Meter,
) -> StoredDataset:
    url = config.dataset_url
    marker = storage.absolute(storage.join(url, owned.DATASET.marker))

    def job(engine: Engine) -> StoredDataset:
        ownership.remove(scratch.build, owned.BUILD)  # what an earlier attempt left
        where = "" if isinstance(engine, LocalEngine) else " with Spark"
        log.info(f"Reading {inputs.describe()}{where}.")
        with meter.measuring(engine):
            if inputs.unstaged:
                inputs.stage(spark_engine(config, get_spark, marker), url)
                rows = _raw_rows(config, inputs)
            else:  # the job sets cuts and inferred options in its rows, and it may run twice
                rows = copy.deepcopy(raw)
            return write_dataset(engine, rows, inputs, config, scratch, replay)

    lookup_bytes = lookup_input_size(config, inputs)
    input_bytes = sum(file.size for file in inputs.files()) + (lookup_bytes or 0)
    needs_spark = bool(inputs.unstaged) or lookup_bytes is None
    return run_job(job, config, get_spark, input_bytes, needs_spark, marker)


def _raw_rows(config: Config, inputs: Inputs) -> RawRows:
    return RawRows(config.data, encoder.Encoder(config.features, config.tasks), inputs.sets)


def _report(dataset: StoredDataset, url: str) -> None:
    replayed = dataset.rows.get("replayed", 0)
    parts = [
        f"{split.rows - replayed * (name == 'train'):,} {name}"
        for name, split in dataset.splits.items()
    ]
    for key in ("rejected", "sampled_out"):
        if dataset.rows[key]:
            parts.append(f"{dataset.rows[key]:,} {key.replace('_', ' ')}")
    log.info(f"Read {dataset.rows['read']:,} rows: {', '.join(parts)}. The dataset is at {url}")
    if replayed:
        log.info(f"Training also gets {replayed:,} older rows, from the parent's sample.")
    if dataset.rows["rejected"] or dataset.rows.get("rejected_before_sql"):
        log.warning("The rejected rows are in %s", storage.join(url, dataset.rejects))
