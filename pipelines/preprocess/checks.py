"""Refuses data that no model should be trained on, and says why."""

import itertools
import posixpath
from collections.abc import Mapping

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.dataset import SPLITS
from xdeepfm.pipelines.engine.spark import not_shared
from xdeepfm.pipelines.features.labels import check_binary
from xdeepfm.pipelines.preprocess.summary import Summary
from xdeepfm.pipelines.sources.raw_rows import REJECTED, TEST, TRAIN, VALID, RawRows

FILES_TRIED = 8  # of each split, before Spark starts
_TRY_AGAIN = "Run again once the input files are complete."


def try_files(raw: RawRows) -> None:
    """Reads the start of a few files, so that a wrong column fails at once."""
    for split in SPLITS:
        starts = (
            (number, file_split)
            for number, files in enumerate(raw.sets)
            if files.given == split
            for partition in raw.partitions.of_set[number]
            for file_split in raw.partitions[partition].file_splits
            if not file_split.start
        )
        for number, file_split in itertools.islice(starts, FILES_TRIED):
            raw.peek(number, file_split)


def check_survey(raw: RawRows, total: Summary) -> None:
    for files in raw.sets:
        if not total.rejects.read[files.given]:
            named = ", ".join(getattr(raw.data, files.given))
            raise UserError(f"data.{files.given} has no rows: {named}")
    check_binary(total.negatives, raw.data)
    for name, kind in raw.encoder.kinds.items():
        if (column := kind.raw_column(name)) and not total.present[name]:
            raise UserError(f"features.{name}: no row has a value in the column {column!r}.")
    _check_splits(raw.data, total)


def check_written(rows: int, total: Summary) -> None:
    if rows != total.rows[:REJECTED].sum():
        raise UserError(f"The input files changed while they were being read. {_TRY_AGAIN}")


def check_unchanged(before: Mapping[str, object], after: Mapping[str, object]) -> None:
    """Ids from one pass mean nothing for the rows of another file in the next."""
    for url in before:
        if before[url] != after[url]:
            raise UserError(f"{url} changed while it was being read. {_TRY_AGAIN}")


def check_visible(folder: str, paths: list[str]) -> None:
    """The driver must find the files that the executors say that they wrote."""
    for inner, own in itertools.groupby(sorted(paths), posixpath.dirname):
        if not set(map(posixpath.basename, own)) <= set(storage.names(storage.join(folder, inner))):
            raise not_shared(folder)


def _check_splits(data: Data, total: Summary) -> None:
    if total.rows[TRAIN] and total.positives[TRAIN] in (0, total.rows[TRAIN]):
        found = "only" if total.positives[TRAIN] else "no"
        message = f"The label {data.label!r} has {found} positive training rows."
        if total.negatives:
            message += f" Its values are {', '.join(map(repr, total.negatives))}."
        raise UserError(f"{message} Check data.positive.")
    needed = (TRAIN, VALID, TEST) if data.split.test else (TRAIN, VALID)
    for split in needed:
        if not total.rows[split]:
            raise UserError(
                f"The split left no {SPLITS[split]} rows. {_why_empty(data)}, or give data.valid "
                "and data.test."
            )
    for split, name in enumerate(SPLITS):
        if total.rows[split] and not total.weights[split].any():
            raise UserError(f"Every {name} row has the weight 0 in the column {data.weight!r}.")
    for weight, label in zip(total.weights[TRAIN], ("negative", "positive"), strict=True):
        if not weight:
            raise UserError(
                f"Every {label} training row has the weight 0 in the column {data.weight!r}, so "
                "there is only one class to learn from."
            )


def _why_empty(data: Data) -> str:
    split = data.effective_split
    if split.by == "time":
        what = "groups end at" if split.whole_groups else "rows have"
        return f"Too many {what} the same time in {data.split_column!r}: set data.split.by=hash"
    if split.whole_groups and not split.column:
        return f"{data.group!r} has too few groups: set data.split.whole_groups=false"
    return "There are too few rows: change data.split"
