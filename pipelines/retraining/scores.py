"""Compares several models on a day's rows."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from xdeepfm.configs.schema import Data, Train
from xdeepfm.pipelines.artifacts.lookups import StoredLookups
from xdeepfm.pipelines.evaluation.comparison import Comparison
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.lookups.plan import LookupPlan
from xdeepfm.pipelines.readers.records import Records
from xdeepfm.pipelines.scoring.together import CommonTasks, main_logits, score_together
from xdeepfm.pipelines.sources.added import AddedColumns
from xdeepfm.pipelines.sources.raw_rows import REJECTED, TEST, FileSet, LabelledRows, RawRows

if TYPE_CHECKING:
    from xdeepfm.pipelines.scoring.predictor import Predictor


def score_rows(
    data: Data,
    encoder: Encoder,
    files: FileSet,
    models: Sequence["Predictor"],
    enough_rows: int,
    only_test: bool,
    lookups: StoredLookups | None = None,
    top_k: int = Train.top_k,
    tasks: CommonTasks | None = None,
) -> Comparison:
    """On the rows that all models can read. Partitions are drawn at random, as needed.

    The same rows are added to `tasks`, whose labels `encoder` must then read.
    """
    raw = raw_rows(data, encoder, files, models, lookups)
    comparison = Comparison(len(models), data.group is not None, top_k=top_k)
    for rows in (rows for number in partition_order(raw) for rows in raw.read(number)):
        chosen = rows.split == TEST if only_test else rows.split < REJECTED
        add_scores(comparison, models, rows, chosen, raw.data, tasks)
        if comparison.rows >= enough_rows:
            break
    return comparison


def raw_rows(
    data: Data,
    encoder: Encoder,
    files: FileSet,
    models: Sequence["Predictor"],
    lookups: StoredLookups | None,
    also: Iterable[str] = (),
) -> RawRows:
    """With every negative, and with the columns that the models read."""
    data = dataclasses.replace(data, keep_negatives=1.0)
    also = {*also, *(column for model in models for column in model.wanted.required)}
    raw = RawRows(data, encoder, [files], also)
    # These are left missing, so that each model looks them up with its own priors.
    entries = [lookups.entries[each.fingerprint] for each in LookupPlan(data, {}).joins if lookups]
    joined = (name for entry in entries for name in entry.columns)
    raw.added = AddedColumns(raw.added.names.union(joined))
    return raw


def partition_order(raw: RawRows) -> list[int]:
    return np.random.default_rng(0).permutation(len(raw.partitions)).tolist()


def add_scores(
    comparison: Comparison,
    models: Sequence["Predictor"],
    rows: LabelledRows,
    chosen: np.ndarray,
    data: Data,
    tasks: CommonTasks | None = None,
) -> None:
    columns = {name: column.filter(chosen) for name, column in rows.records.columns.items()}
    records = Records(columns, rows.records.lines[chosen], 0)
    scores = score_together(models, records, data)
    kept = records.readable()
    labelled = {name: values[chosen] for name, values in rows.columns.items()}
    if tasks:
        tasks.add(scores, kept, labelled)
    own = {name: values[kept] for name, values in labelled.items()}
    comparison.add(
        main_logits(scores, kept), own["label"], own.get("weight", 1), own.get("group", 0)
    )
