"""Tries an inferred config on the sample, so that preprocessing will not refuse it."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data, Feature
from xdeepfm.pipelines import readers
from xdeepfm.pipelines.autoconfig.guess import Guess, are_too_many
from xdeepfm.pipelines.autoconfig.sample import RowSample
from xdeepfm.pipelines.features.cells import is_list, to_lists
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.readers.records import Records
from xdeepfm.pipelines.sources.raw_rows import TEST, TRAIN, VALID, FileSet, RawRows, is_staged

FEW_ROWS = 2000  # so few may leave a split empty, or the training rows with one class
SEEDS = 20


def try_features(
    guesses: dict[str, Guess], sample: RowSample, labels: np.ndarray, data: Data
) -> np.ndarray:
    """Leaves out those that cannot be read. Returns the rows that the others reject."""
    count, seconds = len(labels), guesses[data.time].seconds if data.time else None
    rejected = np.zeros(count, bool) if seconds is None else np.isnan(seconds)
    for name, guess in guesses.items():
        encoder = Encoder({key: _feature(options) for key, options in guess.features.items()})
        if indexes := encoder.columns().keys() - sample.columns.keys():  # of a libffm field
            if _in_other_fields(indexes, name, sample):
                guess.leave_out("it holds numbers under indexes that other fields use too")
            continue
        records = Records(sample.columns, np.arange(count), count)
        try:
            encoder.check(data.label)
            parsed = encoder.parse(records, data)
        except UserError as error:
            guess.leave_out(str(error).rstrip("."))
            continue
        if are_too_many(unreadable := ~records.readable(), labels):
            reason = next(iter(records.problems.values())).removeprefix(f"column {name!r}: ")
            guess.leave_out(
                f"it cannot be read in {unreadable[labels].mean():.1%} of the positive rows and "
                f"{unreadable[~labels].mean():.1%} of the negative ones: {reason!r}"
            )
        elif not all(cells.present() for cells in parsed.values()):
            guess.leave_out("it is empty")
        else:
            rejected |= unreadable
    return rejected


def _in_other_fields(columns: set[str], field: str, sample: RowSample) -> bool:
    """The column `index_7` is that index in any field."""
    indexes = pa.array([name.removeprefix("index_") for name in columns])
    others = (cells for name, cells in sample.columns.items() if name != field and is_list(cells))
    return any(pc.is_in(to_lists(cells).items, indexes).true_count for cells in others)


def _feature(options: dict[str, object]) -> Feature:
    feature = Feature(**options)  # type: ignore[arg-type]
    feature.missing = list(map(str, feature.missing))
    return feature


def allow_rejects(share: float, data: Data) -> bool:
    """Raises `data.max_rejected` if this share of the sample's rows is near it."""
    if share <= 0.7 * data.max_rejected:
        return False
    data.max_rejected = min(1.0, math.ceil(130 * share + 0.5) / 100)
    return True


def try_split(guesses: dict[str, Guess], rows: float, data: Data) -> None:
    """For few rows: finds a seed with which every split gets some, and training both classes."""
    if rows > FEW_ROWS or data.effective_split.by == "time" or is_staged(data):
        return
    features = {
        key: _feature(each) for own in guesses.values() for key, each in own.features.items()
    }
    files = FileSet("train", "train", readers.list_files(data.train or [], "FILE", data.format))
    for data.split.seed in range(SEEDS):
        raw = RawRows(data, Encoder(features), [files])
        runs = [run for partition in range(len(raw.partitions)) for run in raw.read(partition)]
        splits = np.concatenate([run.split for run in runs])
        labels = np.concatenate([run.columns["label"] for run in runs])
        if {VALID, TEST} <= set(splits.tolist()) and len(set(labels[splits == TRAIN])) == 2:
            return
    raise UserError(f"{len(splits):,} rows are too few to train, validate and test on.")
