"""The passes over the raw rows, in order, and the manifest that describes their result."""

import contextlib
import logging
import posixpath

from pyspark.sql import DataFrame

from xdeepfm.configs.schema import Config
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import dataset_files
from xdeepfm.pipelines.artifacts.dataset import SPLITS, FieldInfo, SplitInfo, StoredDataset
from xdeepfm.pipelines.engine import legacy_blobs as blobs, session
from xdeepfm.pipelines.engine.spark import Engine
from xdeepfm.pipelines.features import encoder
from xdeepfm.pipelines.features.kinds.base import Fitted, Kind
from xdeepfm.pipelines.preprocess import (
    ageing,
    checks,
    shards,
    splitting,
    summary,
    survey,
    task_labels,
    vectors,
    vocabulary,
)
from xdeepfm.pipelines.preprocess.dataset_lookups import columns_added
from xdeepfm.pipelines.preprocess.inputs import Inputs
from xdeepfm.pipelines.resume import datasets
from xdeepfm.pipelines.sources import rejects
from xdeepfm.pipelines.sources.raw_rows import REJECTED, SAMPLED_OUT, FileSet, RawRows
from xdeepfm.pipelines.storage import Json

log = logging.getLogger(__name__)


def build(engine: Engine, raw: RawRows, inputs: Inputs, config: Config, url: str) -> StoredDataset:
    """Writes a build's files at the URL. Its manifest is for the caller to publish."""
    parent, folder, partitions = inputs.parent, posixpath.dirname(url), len(raw.partitions)
    with contextlib.ExitStack() as stack:
        options = {**session.SQL, session.BATCH_ROWS: str(blobs.batch_blobs(len(config.features)))}
        stack.enter_context(engine.options(options, config.spark.conf))
        for number in range(len(raw.sets)):
            splitting.find_cuts(engine, raw, number)
        dataset_files.write_moved_groups(url, {each.name: each.moved_groups for each in raw.sets})

        lookup_info = stack.enter_context(columns_added(engine, raw, inputs, config, url))

        # First pass: count the values.
        seen, total, settled = _survey(engine, raw, parent, stack)
        rejects.write(engine, seen, total.rejects, raw.partitions, url)
        rejects.judge(total.rejects, raw.partitions, raw.data.max_rejected, raw.unit(), url)
        checks.check_survey(raw, total)
        earlier = parent.task_infos if parent else {}
        task_infos = task_labels.fit(raw.tasks, total.task_labels, earlier)

        # Turn the counts into ids.
        limits = vocabulary.IdLimits.of(raw.encoder, config.dataset, config.retrain, parent)
        values, size = engine.having(seen, "blob", ["rows", "blob"]), total.entry_bytes
        for name, vector_files in inputs.vector_files.items():
            values = engine.union(
                values, vectors.as_entries(engine, raw.encoder, name, vector_files)
            )
            size += sum(file.size for file in vector_files)
        inherited, freed = None, {}
        if parent:
            inherited = ageing.ParentVocabulary.of(parent, limits.tables, inputs.ageing)
            freed = ageing.write_freed(engine, parent, inherited, url)
            limits.freed = {name: storage.join(folder, path) for name, path in freed.items()}
        assigned = vocabulary.assign_ids(engine, values, size, limits, parent, inherited, url)
        stack.enter_context(engine.cached(assigned))
        stored = vocabulary.stored_vocabulary(engine, assigned, limits)
        initial, pretrained = {}, {}
        for name, vector_files in inputs.vector_files.items():
            initial[name], pretrained[name] = vectors.add_to_dataset(
                engine, raw.encoder, name, vector_files, stored, url
            )
        fitted = {}
        for name, sketch in total.sketches.items():
            frozen = parent.fields[name].fitted if parent and name in parent.fields else None
            fitted[name] = frozen or raw.encoder.kinds[name].fit(name, sketch)

        # Second pass: encode the rows, and shuffle them into shards.
        sizes = shards.ShardSizes.of(total, config.dataset.shard_rows)
        lookups = vocabulary.lookups(engine, assigned, partitions)
        encoded = shards.encode(engine, lookups, raw, fitted, sizes)
        schema = shards.encoded_schema(raw, fitted)
        written = shards.write(engine, encoded, schema, raw.encoder, sizes, url)

    checks.check_written(sum(each.shard.rows for each in written), total)
    checks.check_visible(folder, [*stored.files, *(each.shard.path for each in written)])
    by_split = {split: [each for each in written if each.split == split] for split in SPLITS}
    by_split = {split: own for split, own in by_split.items() if own}
    fields = {
        name: _field_info(name, kind, by_split, fitted.get(name), pretrained.get(name), stored)
        for name, kind in raw.encoder.kinds.items()
    }
    for name, info in fields.items():
        info.has_gain = parent is not None and _needs_gain(name, raw.encoder, parent)
    return StoredDataset(
        url=folder,
        fingerprint=posixpath.basename(url),
        encoding_version=encoder.ENCODING_VERSION,
        settings=datasets.dataset_settings(config),
        sources=inputs.sources,
        rows={
            "read": int(total.rows.sum()),
            "written": sum(each.shard.rows for each in written),
            "rejected": int(total.rows[REJECTED]),
            "sampled_out": int(total.rows[SAMPLED_OUT]),
            **_rows_before_sql(inputs.sets),
        },
        splits={
            split: SplitInfo(
                rows=int(total.rows[at]),
                positives=int(total.positives[at]),
                weight=sum(each.weight for each in by_split[split]),
                block_rows=sizes.block_rows[at],
                shards=[each.shard for each in by_split[split]],
            )
            for at, split in enumerate(SPLITS)
            if split in by_split
        },
        fields=fields,
        vocabulary=stored.files,
        vectors=initial,
        rejects=dataset_files.rejects_path(url),
        cuts={files.name: files.cuts for files in raw.sets if files.cuts},
        settled=settled,
        lookups=lookup_info,
        task_infos=task_infos,
        parent=parent.fingerprint if parent else None,
        days=parent.days + inputs.ageing.days if parent else 0,
        freed=freed,
    )


def _needs_gain(name: str, features: encoder.Encoder, parent: StoredDataset) -> bool:
    """An added feature must start with no effect. Most do so by a table of zeros."""
    if name in parent.fields:
        return parent.fields[name].has_gain
    feature = features.features[name]
    return bool(
        feature.share or feature.vectors or features.kinds[name].model_inputs(name).sequence
    )


def _survey(
    engine: Engine, raw: RawRows, parent: StoredDataset | None, stack: contextlib.ExitStack
) -> tuple[DataFrame, summary.Summary, dict[str, Json]]:
    """Also settles, in `raw.encoder`, the options that the config leaves to the data.

    Rarely that changes how rows are parsed, and they are surveyed again. A vocabulary that grows
    keeps its parent's options.
    """
    old = parent.fields if parent else {}
    settled = dict(parent.settled) if parent else {}
    settled = {name: own for name, own in settled.items() if name in raw.encoder.features}
    raw.encoder = raw.encoder.with_options(settled)
    while True:
        this_pass = stack.enter_context(contextlib.ExitStack())
        seen = this_pass.enter_context(engine.cached(survey.scan(engine, raw)))
        total, again = summary.total(engine, seen, len(raw.partitions)), False
        for name, found in total.findings.items():
            result = None if name in old else raw.encoder.kinds[name].infer_options(name, found)
            if result is None or (owner := result.owner or name) in old:
                continue
            settled[owner] = settled.get(owner, {}) | result.options
            again |= result.changes_rows
            if result.note:
                log.info("%s", result.note)
            if result.warning:
                log.warning("%s", result.warning)
        raw.encoder = raw.encoder.with_options(settled)
        if not again:
            return seen, total, settled
        this_pass.close()


def _rows_before_sql(sets: list[FileSet]) -> dict[str, int]:
    queried = [each.staged for each in sets if each.staged and each.staged.before_sql is not None]
    if not queried:
        return {}
    return {
        "before_sql": sum(rows.before_sql or 0 for rows in queried),
        "rejected_before_sql": sum(rows.rejected_before_sql for rows in queried),
    }


def _field_info(
    name: str,
    kind: Kind,
    by_split: dict[str, list[shards.WrittenShard]],
    fitted: Fitted | None,
    pretrained: Json | None,
    stored: vocabulary.StoredVocabulary,
) -> FieldInfo:
    values_per_row, missing_rate, unknown_rate = {}, {}, {}
    for split, written in by_split.items():
        rows = sum(each.shard.rows for each in written)
        counts = [each.counts[name] for each in written]
        values = sum(each.values for each in counts)
        values_per_row[split] = values / rows
        missing_rate[split] = sum(each.missing for each in counts) / rows
        unknown_rate[split] = sum(each.unknown for each in counts) / max(1, values)
    table = kind.table(name)
    return FieldInfo(
        table=table,
        table_rows=kind.table_rows(name, fitted or {}, stored.sizes.get(table, 0)),
        cardinality=stored.cardinalities.get(table),
        values_per_row=values_per_row["train"],
        missing_rate=missing_rate,
        unknown_rate=unknown_rate,
        fitted=fitted,
        pretrained=pretrained,
        free_rows=stored.sizes.get(table, 0) - stored.used.get(table, 0),
        longest_idle=stored.longest_idle.get(table, 0),
    )
