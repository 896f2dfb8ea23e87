"""The whole preprocessing job."""

import logging
import posixpath
from collections.abc import Callable

from pyspark import StorageLevel
from pyspark.sql import SparkSession

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.loader import redact
from xdeepfm.configs.schema import Config
from xdeepfm.pipelines import reading, storage
from xdeepfm.pipelines.features import manifest as manifests
from xdeepfm.pipelines.features.kinds import Fitted, fit_numeric
from xdeepfm.pipelines.features.manifest import SPLITS, FieldInfo, Manifest, Shard, SplitInfo
from xdeepfm.pipelines.reading.files import File, list_files
from xdeepfm.pipelines.spark import checks, shards, survey, trees, vectors, vocabulary
from xdeepfm.pipelines.spark.rows import REJECTED, SAMPLED_OUT, Job
from xdeepfm.pipelines.spark.session import spark_on_demand
from xdeepfm.pipelines.storage import Json

log = logging.getLogger(__name__)
Inputs = dict[str, list[File]]  # by config key


def preprocess(config: Config, spark: Callable[[], SparkSession] | None = None) -> Manifest:
    """Builds the config's dataset and any trees that its model needs, unless they are there."""
    with spark_on_demand(config.spark) as own:
        manifest = _dataset(config, spark or own)
        if config.model.name == "gbdt_lr":
            trees.fit_forest(spark or own, config, manifest)
    return manifest


def _dataset(config: Config, spark: Callable[[], SparkSession]) -> Manifest:
    url, inputs = config.dataset_url, _list_inputs(config)
    settings = manifests.dataset_settings(config)
    listing = {
        key: [(redact(f.url), f.size, f.stamp) for f in files] for key, files in inputs.items()
    }
    fingerprint = storage.fingerprint([settings, None if config.data.generate else listing])
    old = Manifest.read(url)
    if old and old.fingerprint == fingerprint:
        log.info("The dataset at %s is up to date.", url)
        return old
    if old and not config.overwrite:
        reasons = storage.differences(old.settings, settings)
        reasons = reasons or storage.differences(
            {"data": old.sources}, {"data": manifests.sources(config)}
        )
        raise manifests.mismatch(url, reasons or ["the input files have changed"])

    # Each build has a folder of its own, so a failed one leaves the dataset that was there.
    pieces = [
        (split, piece)
        for split in SPLITS
        for file in inputs.get(f"data.{split}", [])
        for piece in reading.pieces(file, config.data)
    ]
    job = Job(config, pieces, storage.absolute(storage.join(url, fingerprint)))
    checks.try_files(job)
    for key, files in inputs.items():
        if key.endswith(".vectors"):
            next(vectors.read_vectors(files[0].url), None)
    log.info(
        "Reading %s with Spark.", _amount([file for files in inputs.values() for file in files])
    )
    manifest = _build(spark(), job, inputs)
    manifest.write(url)
    if old:
        storage.remove(storage.join(url, old.fingerprint))
    _report(manifest, url)
    return manifest


def _list_inputs(config: Config) -> Inputs:
    if not config.data.train:
        raise UserError("data.train is not set. Add data.train=FILE to the command or the config.")
    patterns = {f"data.{split}": getattr(config.data, split) for split in SPLITS}
    patterns |= {
        f"features.{name}.vectors": [f.vectors] for name, f in config.features.items() if f.vectors
    }
    return {key: list_files(given, key) for key, given in patterns.items() if given}


def _build(spark: SparkSession, job: Job, inputs: Inputs) -> Manifest:
    config, cores = job.config, spark.sparkContext.defaultParallelism
    size = sum(file.size for files in inputs.values() for file in files)
    job.tasks = min(len(job.pieces), max(cores, size // 2**24))
    if config.data.split.by == "time":
        job.cuts = survey.time_cuts(spark, job)
    seen = survey.scan(spark, job).persist(StorageLevel.DISK_ONLY)
    cached = [seen]
    try:
        seen.count()  # in parallel: `gather` takes one partition at a time
        found = survey.gather(seen, job)
        survey.write_rejects(seen, job, found)
        checks.check_survey(job, found)
        for example in [example for split in SPLITS for example in found.examples[split]][
            : survey.EXAMPLES
        ]:
            log.warning("Rejected %s", example)
        total = found.total
        key = "spark.sql.shuffle.partitions"
        spark.conf.set(
            key,
            config.spark.conf.get(
                key, str(max(min(cores, job.tasks), total.distinct // 1_000_000))
            ),
        )
        counts = vocabulary.count(seen).persist(StorageLevel.DISK_ONLY)
        ids = vocabulary.assign_ids(counts, job, total.distinct).persist(StorageLevel.DISK_ONLY)
        cached += [counts, ids]
        stored = vocabulary.store(ids, job, total.distinct)
        initial = {
            name: vectors.store(
                ids, job, name, inputs[f"features.{name}.vectors"], stored.sizes[name]
            )
            for name, feature in config.features.items()
            if feature.vectors
        }
        fitted = {
            name: fit_numeric(config.features[name], sketch)
            for name, sketch in total.sketches.items()
        }
        plan = shards.Plan.of(job, total)
        written = shards.write(
            shards.encode(vocabulary.lookups(seen, ids), job, fitted, plan), job, plan, total
        )
    finally:
        for frame in cached:
            frame.unpersist()

    build = posixpath.basename(job.folder)
    by_split = {split: [shard for shard in written if shard["split"] == split] for split in SPLITS}
    return Manifest(
        fingerprint=build,
        settings=manifests.dataset_settings(config),
        sources=manifests.sources(config),
        rows={
            "read": int(total.fates.sum()),
            "written": sum(shard["rows"] for shard in written),
            "rejected": int(total.fates[REJECTED]),
            "sampled_out": int(total.fates[SAMPLED_OUT]),
        },
        splits={
            split: SplitInfo(
                rows=int(total.fates[at]),
                positives=int(total.positives[at]),
                weight=sum(shard["weight"] for shard in by_split[split]),
                block_rows=plan.block_rows[at],
                shards=[
                    Shard(f"{build}/{shard['path']}", shard["rows"]) for shard in by_split[split]
                ],
            )
            for at, split in enumerate(SPLITS)
            if by_split[split]
        },
        fields={name: _field(name, job, by_split, fitted, stored) for name in config.features},
        vocabulary=[f"{build}/{path}" for path in stored.files],
        vectors={name: [f"{build}/{path}" for path in paths] for name, paths in initial.items()},
        rejects=f"{build}/rejects",
    )


def _field(
    name: str,
    job: Job,
    by_split: dict[str, list[Json]],
    fitted: dict[str, Fitted],
    stored: vocabulary.Stored,
) -> FieldInfo:
    def rates(count: str, per_value: bool = False) -> dict[str, float]:
        return {
            split: sum(shard["fields"][name][count] for shard in written)
            / max(
                1,
                sum(
                    shard["fields"][name]["values"] if per_value else shard["rows"]
                    for shard in written
                ),
            )
            for split, written in by_split.items()
            if written
        }

    table = job.encoder.table(name)
    return FieldInfo(
        table=table,
        table_rows=job.encoder.table_rows(name, fitted, stored.sizes),
        cardinality=stored.cardinalities.get(table),
        values_per_row=rates("values")["train"],
        missing_rate=rates("missing"),
        unknown_rate=rates("unknown", per_value=True),
        fitted=fitted.get(name),
    )


def _amount(files: list[File]) -> str:
    return f"{len(files):,} file{'s' * (len(files) != 1)} ({sum(file.size for file in files) / 1e6:,.1f} MB)"


def _report(manifest: Manifest, url: str) -> None:
    parts = [f"{split.rows:,} {name}" for name, split in manifest.splits.items()]
    parts += [
        f"{manifest.rows[key]:,} {key.replace('_', ' ')}"
        for key in ("rejected", "sampled_out")
        if manifest.rows[key]
    ]
    log.info(
        "Read %s rows: %s. The dataset is at %s",
        f"{manifest.rows['read']:,}",
        ", ".join(parts),
        url,
    )
    if manifest.rows["rejected"]:
        log.warning("The rejected rows are in %s", storage.join(url, manifest.rejects))
