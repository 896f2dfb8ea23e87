"""The preprocessing stage: reuses a config's dataset, or builds it beside the old one."""

import contextlib
import logging
import posixpath
import time

from pyspark.sql import DataFrame

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.models import model_spec
from xdeepfm.configs.schema import Config
from xdeepfm.configs.stored import differences
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import dataset_files, layouts, migrations, staged, trial_rows
from xdeepfm.pipelines.artifacts.dataset import DATAFRAME, Ageing, StoredDataset
from xdeepfm.pipelines.artifacts.lookups import StoredLookups
from xdeepfm.pipelines.engine import legacy_local as local
from xdeepfm.pipelines.engine.new_session import JobNeeds
from xdeepfm.pipelines.engine.session import SparkOnDemand, spark_on_demand
from xdeepfm.pipelines.engine.spark import Engine
from xdeepfm.pipelines.features import encoder
from xdeepfm.pipelines.preprocess import checks, passes, trees, vectors
from xdeepfm.pipelines.preprocess.dataset_lookups import earlier_snapshots
from xdeepfm.pipelines.preprocess.inputs import GetSpark, Inputs, configured, of_days
from xdeepfm.pipelines.readers.files import revisions, stamp
from xdeepfm.pipelines.resume import datasets
from xdeepfm.pipelines.sources import sampling
from xdeepfm.pipelines.sources.raw_rows import FileSet, RawRows
from xdeepfm.pipelines.storage import MANIFEST, DamagedError, lock, ownership

log = logging.getLogger(__name__)


def preprocess(
    config: Config,
    get_spark: GetSpark | None = None,
    sets: list[FileSet] | None = None,
    parent: StoredDataset | None = None,
    train: DataFrame | None = None,
    lookups: StoredLookups | None = None,
    ageing: Ageing | None = None,
) -> StoredDataset:
    """Builds the config's dataset and any trees that its model needs, unless they are there.

    Retraining gives the days' files, the dataset whose vocabularies are to grow and to age, and
    its lookups.
    """
    with contextlib.ExitStack() as stack:
        if get_spark is None:
            get_spark = stack.enter_context(
                spark_on_demand(config.spark, needs=JobNeeds.of(config))
            )
        layouts.DATASET.refuse_others(config.dataset_url)
        if sets:
            inputs = of_days(config, sets, parent, lookups)
            inputs.ageing = ageing or Ageing()
            dataset = _reuse_or_build(config, inputs, get_spark)
        elif train is None and _stands_on_a_dataframe(config):
            dataset = datasets.open_dataset(config)
            say = log.warning if config.data.train else log.info
            say("The dataset at %s was made from a DataFrame, and is used as it is.", dataset.url)
        else:
            with configured(config, get_spark, train) as inputs:
                dataset = _reuse_or_build(config, inputs, get_spark)
        if model_spec(config.model.name).needs_trees:
            with lock.reading(dataset.url):
                trees.fit(lambda: Engine(get_spark(), config.storage), config.model.trees, dataset)
    return dataset


def _stands_on_a_dataframe(config: Config) -> bool:
    """Later stages have no DataFrame to compare. With `overwrite`, `data.train` is read again."""
    old = StoredDataset.read(config.dataset_url)
    reads_again = config.overwrite and config.data.train
    return bool(old and old.sources["train"] == [DATAFRAME] and not reads_again)


def _reuse_or_build(config: Config, inputs: Inputs, get_spark: GetSpark) -> StoredDataset:
    if dataset := _reusable(config, inputs):
        if dataset.encoding_version == encoder.ENCODING_VERSION:
            log.info("The dataset at %s is up to date.", config.dataset_url)
        else:
            log.info("The dataset at %s is up to date with its input.", config.dataset_url)
        _remove_leftovers(dataset)
        return dataset
    return _build(config, inputs, get_spark)


def _remove_leftovers(dataset: StoredDataset) -> None:
    """Of a build that failed, or was killed after its switch. Not while the dataset is in use."""
    if dataset.other_builds() or storage.names(dataset.url_of(layouts.STAGED_NAME)):
        with contextlib.suppress(UserError), lock.building(dataset.url):
            (StoredDataset.read(dataset.url) or dataset).remove_other_builds()
            staged.remove_all(dataset.url)


def _fingerprint(config: Config, inputs: Inputs, encoding_version: int) -> str:
    sets = [(each.name, each.destinations, each.counted, each.stamp()) for each in inputs.sets]
    files = [file for each in inputs.sets for file in each.files]
    if config.data.generate and files and all("/generated/" in file.url for file in files):
        sets = []  # they are written anew each time, with the same rows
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
    return storage.fingerprint(migrations.dataset_fingerprint_parts(content, encoding_version))


def _reusable(config: Config, inputs: Inputs) -> StoredDataset | None:
    """None if one is to be built. A dataset that is out of date is replaced only by `overwrite`."""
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
    settings = datasets.dataset_settings(config)
    reasons = (
        differences(old.settings, settings)
        or differences({"data": old.sources}, {"data": inputs.sources})
        or [f"the input {'rows' if inputs.unstaged else 'files'} have changed"]
    )
    if config.train.start_from and inputs.parent and old.parent != inputs.parent.fingerprint:
        reasons = ["its ids are not those of train.start_from"]
    raise datasets.mismatch(config.dataset_url, reasons)


def _build(config: Config, inputs: Inputs, get_spark: GetSpark) -> StoredDataset:
    """Each build has a folder of its own, so a failed one leaves the dataset that was there."""
    url, features = config.dataset_url, encoder.Encoder(config.features, config.tasks)
    before = revisions(inputs.files())
    raw = RawRows(config.data, features, inputs.sets)
    if not config.data.joins:  # or else it is not yet known which columns the log must have
        checks.try_files(raw)
    for listed in inputs.vector_files.values():
        next(vectors.read_vectors(listed[0].url), None)

    layouts.DATASET.take(url)
    with lock.building(url) as held:
        if dataset := _reusable(config, inputs):  # another job has just built it
            return dataset
        fingerprint = _fingerprint(config, inputs, encoder.ENCODING_VERSION)
        build = storage.absolute(storage.join(url, fingerprint))
        if (old := StoredDataset.read(url)) and old.fingerprint == fingerprint:
            log.warning("%s The dataset is built again.", dataset_files.damaged_file(old))
            storage.remove_file(storage.join(url, MANIFEST))  # it is not whole until this ends
        ownership.remove(build, layouts.BUILD)  # what an earlier attempt left

        files, start = inputs.files(), time.perf_counter()
        dataset = (
            _build_here(config, inputs, build) if _is_small(config, inputs, get_spark) else None
        )
        if dataset is None:
            log.info(f"Reading {_described(inputs)} with Spark.")
            marker = storage.absolute(storage.join(url, layouts.DATASET.marker))
            tasks = Engine(get_spark(), config.storage, marker)
            if inputs.unstaged:
                inputs.stage(tasks, url)
                raw = RawRows(config.data, features, inputs.sets)
            dataset = passes.build(tasks, raw, inputs, config, build)
        for number, each in enumerate(inputs.sets):
            if each.staged and each.staged.rejected_before_sql:
                dataset_files.copy_rejects(posixpath.dirname(each.files[0].url), number, build)
        dataset_files.write_seconds(build, time.perf_counter() - start)

        checks.check_unchanged(before, revisions(files))
        if rows := sampling.rows_for_trial(config.data, inputs.sets, dataset):
            trial_rows.write(build, fingerprint, rows)
        held.check()
        dataset.publish()
        staged.remove_all(url)
    _report(dataset, url)
    return dataset


def _is_small(config: Config, inputs: Inputs, get_spark: GetSpark) -> bool:
    """Whether the build has no need of Spark, and the user has not asked for it."""
    if not isinstance(get_spark, SparkOnDemand) or get_spark.is_chosen:
        return False
    is_plain = not (inputs.unstaged or inputs.vector_files or config.data.has_lookups)
    return is_plain and sum(file.size for file in inputs.files()) <= local.MOST_FILE_BYTES


def _build_here(config: Config, inputs: Inputs, build: str) -> StoredDataset | None:
    """None if it turns out to need Spark after all."""
    log.info(f"Reading {_described(inputs)}.")
    raw = RawRows(config.data, encoder.Encoder(config.features, config.tasks), inputs.sets)
    try:
        return passes.build(local.LocalEngine(), raw, inputs, config, build)
    except local.TooLargeError:
        ownership.remove(build, layouts.BUILD)
        return None


def _described(inputs: Inputs) -> str:
    parts = [
        f"{each.staged.rows:,} rows from {each.staged.source}"
        for each in inputs.sets
        if each.staged
    ]
    lists = [
        *(each.files for each in inputs.sets if not each.staged),
        *inputs.vector_files.values(),
    ]
    if sizes := [file.size for files in lists for file in files]:
        noun = "file" if len(sizes) == 1 else "files"
        parts.append(f"{len(sizes):,} {noun} ({sum(sizes) / 1e6:,.1f} MB)")
    return " and ".join(parts)


def _report(dataset: StoredDataset, url: str) -> None:
    parts = [f"{split.rows:,} {name}" for name, split in dataset.splits.items()]
    for key in ("rejected", "sampled_out"):
        if dataset.rows[key]:
            parts.append(f"{dataset.rows[key]:,} {key.replace('_', ' ')}")
    log.info(f"Read {dataset.rows['read']:,} rows: {', '.join(parts)}. The dataset is at {url}")
    if dataset.rows["rejected"] or dataset.rows.get("rejected_before_sql"):
        log.warning("The rejected rows are in %s", storage.join(url, dataset.rejects))
