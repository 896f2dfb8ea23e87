"""Refuses data that no model should be trained on, and says why."""

import itertools
import logging
from collections.abc import Mapping

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.artifacts.dataset import SPLITS, TaskInfo
from xdeepfm.pipelines.features.labels import TaskLabels, check_binary
from xdeepfm.pipelines.preprocess.counting import LabelSums, Summary
from xdeepfm.pipelines.sources.raw_rows import TEST, TRAIN, VALID, RawRows

log = logging.getLogger(__name__)
FILES_TRIED = 8  # in each split, before the job starts
_TRY_AGAIN = "Run again once the input files are complete."


def try_files(raw: RawRows) -> None:
    """Reads the start of a few files, so that a wrong column fails at once."""
    for split in SPLITS:
        file_starts = (
            (number, file_split)
            for number, files in enumerate(raw.sets)
            if files.given == split
            for partition in raw.partitions.of_set[number]
            for file_split in raw.partitions[partition].file_splits
            if not file_split.start
        )
        for number, file_split in itertools.islice(file_starts, FILES_TRIED):
            raw.peek(number, file_split)


def check_summary(raw: RawRows, summary: Summary) -> None:
    """Refuses a log with an empty split or feature, or with only one class to learn from."""
    for files in raw.sets:
        if not summary.rejects.read[files.given]:
            named = ", ".join(getattr(raw.data, files.given))
            raise UserError(f"data.{files.given} has no rows: {named}")
    check_binary(summary.negatives, raw.data)
    for name, kind in raw.encoder.kinds.items():
        if (column := kind.raw_column(name)) and not summary.present[name]:
            raise UserError(f"features.{name}: no row has a value in the column {column!r}.")
    _check_splits(raw.data, summary)


def check_unchanged(before: Mapping[str, object], after: Mapping[str, object]) -> None:
    """Refuses files that changed during the job, which may have read parts of two versions."""
    for url in before:
        if before[url] != after[url]:
            raise UserError(f"{url} changed while it was being read. {_TRY_AGAIN}")


def describe_tasks(
    tasks: TaskLabels, label_sums: Mapping[str, LabelSums], earlier: Mapping[str, TaskInfo]
) -> dict[str, TaskInfo]:
    """Returns the mean and deviation of each task's label, and refuses one that cannot be learned.

    A warm start keeps the `earlier` scale of a label, since its weights were trained on that scale.
    It has learned the task already, so the new rows may lack that label.
    """
    infos = {}
    for name, task in tasks.tasks.items():
        sums, column = label_sums[name], task.label or name
        tasks.check_binary(name, sums.negatives)
        rows = f"training row with {task.given}" if task.given else "training row"
        if sums.without_condition:
            log.warning(
                f"tasks.{name}: {sums.without_condition:,} rows have {column} without "
                f"{task.given}, and count as 0. If it can happen alone, leave `given` out."
            )
        share = sums.labelled / (sums.reached or 1)
        if name in earlier:
            if not sums.labelled:
                log.warning(f"tasks.{name}: no {rows} has a value in the column {column!r}.")
            infos[name] = TaskInfo(share, earlier[name].mean, earlier[name].deviation)
            continue
        if not sums.labelled:
            raise UserError(f"tasks.{name}: no {rows} has a value in the column {column!r}.")
        mean = sums.total / sums.labelled
        variance = sums.squares / sums.labelled - mean**2
        if variance <= 1e-12 * mean**2:
            advice = (
                f" Check tasks.{name}.positive or threshold. A class that is in data.missing must "
                f"be listed in tasks.{name}.negative."
                if task.is_binary
                else ""
            )
            raise UserError(f"tasks.{name}: the label is {mean:g} in every {rows}.{advice}")
        infos[name] = TaskInfo(share, mean, variance**0.5)
    return infos


def _check_splits(data: Data, summary: Summary) -> None:
    if summary.rows[TRAIN] and summary.positives[TRAIN] in (0, summary.rows[TRAIN]):
        found = "only" if summary.positives[TRAIN] else "no"
        message = f"The label {data.label!r} has {found} positive training rows."
        if summary.negatives:
            message += f" Its values are {', '.join(map(repr, summary.negatives))}."
        raise UserError(f"{message} Check data.positive.")
    needed = (TRAIN, VALID, TEST) if data.split.test else (TRAIN, VALID)
    for split in needed:
        if not summary.rows[split]:
            raise UserError(
                f"The split left no {SPLITS[split]} rows. {_empty_split_advice(data)}, "
                "or give data.valid and data.test."
            )
    for split, name in enumerate(SPLITS):
        if summary.rows[split] and not summary.weights[split].any():
            raise UserError(f"Every {name} row has the weight 0 in the column {data.weight!r}.")
    for weight, label in zip(summary.weights[TRAIN], ("negative", "positive"), strict=True):
        if not weight:
            raise UserError(
                f"Every {label} training row has the weight 0 in the column {data.weight!r}, so "
                "there is only one class to learn from."
            )


def _empty_split_advice(data: Data) -> str:
    split = data.effective_split
    if split.by == "time":
        what = "groups end at" if split.whole_groups else "rows have"
        return f"Too many {what} the same time in {data.split_column!r}: set data.split.by=hash"
    if split.whole_groups and not split.column:
        return f"{data.group!r} has too few groups: set data.split.whole_groups=false"
    return "There are too few rows: change data.split"
