"""The preprocessing job: its steps in order, and the manifest that describes what they wrote."""

import contextlib
import logging
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass

from xdeepfm.configs.schema import Config
from xdeepfm.pipelines.artifacts import dataset_files
from xdeepfm.pipelines.artifacts.dataset import SPLITS, FieldInfo, SplitInfo, StoredDataset
from xdeepfm.pipelines.engine.base import Engine, Frame, Outputs, Result, check_visible
from xdeepfm.pipelines.features.encoder import ENCODING_VERSION, Encoder
from xdeepfm.pipelines.features.kinds.base import Fitted, Kind
from xdeepfm.pipelines.preprocess import (
    counting,
    data_checks,
    shards,
    splitting,
    vectors,
    vocabulary,
    vocabulary_output,
)
from xdeepfm.pipelines.preprocess.compact_rows import CompactRows
from xdeepfm.pipelines.preprocess.counting import Summary
from xdeepfm.pipelines.preprocess.dataset_lookups import enriched_rows
from xdeepfm.pipelines.preprocess.inputs import Inputs
from xdeepfm.pipelines.preprocess.replay import Replay, Sampler, WithReplayedRows, rows_to_replay
from xdeepfm.pipelines.preprocess.scratch import Scratch
from xdeepfm.pipelines.preprocess.shards import ShardSizes, WrittenShard
from xdeepfm.pipelines.preprocess.vocabulary import IdLimits, LogEntries
from xdeepfm.pipelines.preprocess.vocabulary_output import StoredVocabulary
from xdeepfm.pipelines.resume import datasets
from xdeepfm.pipelines.sources import rejects
from xdeepfm.pipelines.sources.raw_rows import REJECTED, SAMPLED_OUT, TRAIN, FileSet, RawRows
from xdeepfm.pipelines.storage import Json

log = logging.getLogger(__name__)


@dataclass
class _Counted:
    output: Frame
    summary: Summary
    inferred_options: dict[str, Json]  # by feature


def write_dataset(
    engine: Engine,
    raw: RawRows,
    inputs: Inputs,
    config: Config,
    scratch: Scratch,
    replay: Replay | None = None,
) -> StoredDataset:
    """Writes a dataset's files in the folder `scratch.build`. The caller publishes the manifest."""
    build = scratch.build
    parent, folder = inputs.parent, posixpath.dirname(build)
    settings = datasets.dataset_settings(config)
    grouped = "grouped" in settings
    with contextlib.ExitStack() as stack:
        # Each column has a fixed cost in each batch, so many features need more blobs at a time.
        stack.enter_context(engine.batch_rows(max(64, len(config.features) // 4)))
        for number in range(len(raw.sets)):
            splitting.find_cuts(engine, raw, number)
        dataset_files.write_moved_groups(build, {each.name: each.moved_groups for each in raw.sets})
        raw, lookup_info = stack.enter_context(enriched_rows(engine, raw, inputs, config, build))

        # Parse the rows, count their values, and check them.
        sampler = None
        if replay and config.retrain.replay_rows:
            sampler = Sampler.of(config.retrain, replay, raw, parent)
        counted = stack.enter_context(_counted(engine, raw, scratch, parent, grouped, sampler))
        summary, encoder = counted.summary, raw.encoder
        rejects.write(engine, counted.output, summary.rejects, raw.partitions, build)
        rejects.check_limit(
            summary.rejects, raw.partitions, raw.data.max_rejected, raw.unit(), build
        )
        read_rows = int(summary.rows.sum())
        if sampler:
            raw, sampler = _with_older_rows(engine, raw, scratch, summary, sampler)
        replayed_rows = int(summary.rows.sum()) - read_rows
        data_checks.check_summary(raw, summary)
        earlier_tasks = parent.task_infos if parent else {}
        task_infos = data_checks.describe_tasks(raw.tasks, summary.label_sums, earlier_tasks)
        positions = summary.positions.positions(raw.data)

        # Turn the counts into ids, and the sketches into scalers and bucket edges.
        limits = IdLimits.of(encoder, config.dataset, config.retrain, parent)
        partitions = len(raw.partitions) + isinstance(raw, WithReplayedRows)
        entries = LogEntries(scratch, partitions, summary.entry_bytes)
        others = [vocabulary.fixed_entries(encoder)]
        others += [
            vectors.vocabulary_entries(encoder, *each) for each in inputs.vector_files.items()
        ]
        ids = stack.enter_context(
            vocabulary.write(engine, entries, others, limits, parent, inputs.ageing)
        )
        vector_paths, coverage = {}, {}
        for name, files in inputs.vector_files.items():
            vector_paths[name], coverage[name] = vectors.add_to_dataset(
                engine, encoder, name, files, ids.stored, build
            )
        fitted = _fitted(encoder, summary, parent)

        # Give the rows their ids, and shuffle them into shards.
        sizes = ShardSizes.of(summary, config.dataset.shard_rows, grouped)
        table_rows = {
            name: kind.table_rows(
                name, fitted.get(name, {}), ids.stored.sizes.get(kind.table(name), 0)
            )
            for name, kind in encoder.kinds.items()
        }
        compact = CompactRows(
            encoder, raw.empty_batch(), fitted, table_rows, summary.doubles, grouped
        )
        dealt = shards.deal(engine, entries, ids.span_ids, raw, compact, sizes, sampler)
        written, sample = shards.write(engine, dealt, compact, sizes, build, sampler)

    written_rows = sum(each.shard.rows for each in written)
    assert written_rows == summary.rows[:REJECTED].sum()
    check_visible(folder, [*ids.stored.files, *sample, *(each.shard.path for each in written)])
    vocabulary_files = vocabulary_output.finish(engine, ids)
    by_split = {split: [each for each in written if each.split == split] for split in SPLITS}
    by_split = {split: own for split, own in by_split.items() if own}
    fields = {}
    for name, kind in encoder.kinds.items():
        fields[name] = info = _field_info(
            name, kind, by_split, fitted.get(name), ids.stored, table_rows[name]
        )
        info.pretrained = coverage.get(name)
        info.has_gain = parent is not None and _needs_gain(name, encoder, parent)
    return StoredDataset(
        url=folder,
        fingerprint=posixpath.basename(build),
        encoding_version=ENCODING_VERSION,
        settings=settings,
        sources=inputs.sources,
        rows={
            "read": read_rows,
            "written": written_rows - replayed_rows,
            "rejected": int(summary.rows[REJECTED]),
            "sampled_out": int(summary.rows[SAMPLED_OUT]),
            **({"replayed": replayed_rows} if replayed_rows else {}),
            **_rows_before_sql(inputs.sets),
        },
        splits={name: _split_info(name, own, summary, sizes) for name, own in by_split.items()},
        fields=fields,
        vocabulary=vocabulary_files.files,
        vectors=vector_paths,
        rejects=dataset_files.rejects_path(build),
        cuts={files.name: files.cuts for files in raw.sets if files.cuts},
        inferred_options=counted.inferred_options,
        lookups=lookup_info,
        task_infos=task_infos,
        parent=parent.fingerprint if parent else None,
        days=inputs.ageing.age_after(parent.days) if parent else 0,
        freed=vocabulary_files.freed,
        inherited=vocabulary_files.inherited,
        replay=sample,
        positions=positions,
    )


@contextlib.contextmanager
def _counted(
    engine: Engine,
    raw: RawRows,
    scratch: Scratch,
    parent: StoredDataset | None,
    grouped: bool,
    sampler: Sampler | None,
) -> Iterator[_Counted]:
    """Counts the values, and sets in `raw.encoder` the options that the config leaves to the data.

    In the rare case that an option changes how rows are parsed, the pass is repeated. A feature
    that the parent has keeps the parent's options.
    """
    inherited = parent.fields if parent else {}
    options = parent.inferred_options if parent else {}
    options = {name: own for name, own in options.items() if name in raw.encoder.features}
    raw.encoder = raw.encoder.with_options(options)
    tree = counting.SummaryTree(len(raw.partitions))
    while True:
        step = counting.count_values(engine, raw, scratch, tree, grouped, sampler)
        with engine.cached(step) as output:
            summary, must_repeat = tree.total(engine, output), False
            for name, observed in summary.observations.items():
                kind = raw.encoder.kinds[name]
                inferred = None if name in inherited else kind.infer_options(name, observed)
                if inferred is None or (owner := inferred.owner or name) in inherited:
                    continue
                options[owner] = options.get(owner, {}) | inferred.options
                must_repeat |= inferred.changes_rows
                if inferred.note:
                    log.info("%s", inferred.note)
                if inferred.warning:
                    log.warning("%s", inferred.warning)
            raw.encoder = raw.encoder.with_options(options)
            if not must_repeat:
                yield _Counted(output, summary, options)
                return


def _with_older_rows(
    engine: Engine, raw: RawRows, scratch: Scratch, summary: Summary, sampler: Sampler
) -> tuple[RawRows, Sampler]:
    """Returns the rows with the older ones that training replays, and adds those to `summary`."""
    new_rows = int(summary.rows[TRAIN])
    sampler = sampler.for_log(max(1, new_rows), max(1, summary.values / max(1, summary.rows.sum())))
    count = rows_to_replay(sampler.settings, new_rows)
    if not (count and sampler.parent_urls):
        return raw, sampler
    rows = WithReplayedRows(raw, sampler, count)

    def task(_: int) -> Outputs:
        older = Summary()
        yield from counting.count_partition(rows, rows.replayed_partition, scratch, older)
        yield Result(older)

    (older,) = engine.collect(engine.generate(1, task, counting.OUTPUT_SCHEMA))
    older.present.clear()  # a feature that the new rows lack must still be noticed
    summary.add(older)
    return rows, sampler


def _fitted(encoder: Encoder, summary: Summary, parent: StoredDataset | None) -> dict[str, Fitted]:
    """Returns each numeric feature's scaler or edges. Those that the parent has do not change."""
    fitted = {}
    for name, sketch in summary.sketches.items():
        inherited = parent.fields[name].fitted if parent and name in parent.fields else None
        fitted[name] = inherited or encoder.kinds[name].fit(name, sketch)
    return fitted


def _needs_gain(name: str, encoder: Encoder, parent: StoredDataset) -> bool:
    """A feature that a warm start adds must begin with no effect. One whose table cannot start as
    zeros is multiplied by a gain that does."""
    if name in parent.fields:
        return parent.fields[name].has_gain
    feature = encoder.features[name]
    return bool(feature.share or feature.vectors or encoder.kinds[name].model_inputs(name).sequence)


def _rows_before_sql(sets: list[FileSet]) -> dict[str, int]:
    queried = [each.staged for each in sets if each.staged and each.staged.before_sql is not None]
    if not queried:
        return {}
    return {
        "before_sql": sum(rows.before_sql or 0 for rows in queried),
        "rejected_before_sql": sum(rows.rejected_before_sql for rows in queried),
    }


def _split_info(
    split: str, written: list[WrittenShard], summary: Summary, sizes: ShardSizes
) -> SplitInfo:
    number = SPLITS.index(split)
    return SplitInfo(
        rows=int(summary.rows[number]),
        positives=int(summary.positives[number]),
        weight=sum(each.weight for each in written),
        block_rows=sizes.block_rows[number],
        shards=[each.shard for each in written],
        longest_group=max(each.longest_group for each in written),
    )


def _field_info(
    name: str,
    kind: Kind,
    by_split: dict[str, list[WrittenShard]],
    fitted: Fitted | None,
    stored: StoredVocabulary,
    table_rows: int,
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
        table_rows=table_rows,
        cardinality=stored.cardinalities.get(table),
        values_per_row=values_per_row["train"],
        missing_rate=missing_rate,
        unknown_rate=unknown_rate,
        fitted=fitted,
        pretrained=None,
        free_rows=stored.sizes.get(table, 0) - stored.used.get(table, 0),
        longest_idle=stored.longest_idle.get(table, 0),
    )
