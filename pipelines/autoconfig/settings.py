"""Proposes aggregates, hashing, the minimum count and the batch size from the log's size."""

import math
from typing import NamedTuple

import numpy as np

from xdeepfm.configs.schema import Aggregate, Data, Dataset, Train
from xdeepfm.pipelines.autoconfig.profiles import DAY, HOUR, ColumnProfile, Profiles
from xdeepfm.pipelines.autoconfig.roles import share_in_straddling_groups
from xdeepfm.pipelines.features.cells import Text
from xdeepfm.pipelines.readers.records import simplify

MIN_ROWS_FOR_AGGREGATES, MIN_KEY_IDS, MIN_ROWS_PER_ID = 2000, 30, 5
BUSY_ROWS_PER_HOUR = 200
MIN_REFRESH_PERIODS = 20  # the log must span this many periods of `data.refresh`
MAX_STRADDLING_SHARE = 0.05  # half the share at which preprocessing refuses a label's aggregate
MIN_TURNOVER_FOR_AGE = 0.05

MAX_VOCABULARY = 10_000_000  # a feature with more values than this is hashed
LONG_TAIL_ROWS, LARGE_ROWS = 50_000, 5_000_000
_BATCH_SIZE_BELOW = {2_000: 32, 40_000: 256, 5_000_000: 1024, 100_000_000: 4096, math.inf: 16_384}


class Setting(NamedTuple):
    section: str
    key: str
    value: int
    comment: str


def propose_aggregates(
    profiles: Profiles, other_columns: list[str], total_rows: float, data: Data
) -> dict[str, str]:
    """Adds aggregates of the two id columns with the most turnover, if the log has a time.

    They go into `data`, and their features into `profiles`. Returns the comments for `data`'s keys.
    """
    if data.time is None or total_rows < MIN_ROWS_FOR_AGGREGATES:
        return {}
    seconds = profiles[data.time].seconds
    assert seconds is not None
    turnovers = {
        name: _turnover(profile.ids, seconds)
        for name, profile in profiles.items()
        if profile.ids and profile.is_categorical(name) and not profile.join
        if MIN_KEY_IDS <= len(profile.ids.values) <= total_rows / MIN_ROWS_PER_ID
    }
    if not turnovers or not (durations := _refresh_and_windows(seconds, total_rows)):
        return {}
    data.refresh, short_window, long_window = durations

    feature_names = [name for profile in profiles.values() for name in profile.features]
    taken = set(map(simplify, [*other_columns, *profiles, *feature_names]))
    # Training rows would see the labels of the old rows that are held out with their groups.
    rates_are_safe = share_in_straddling_groups(profiles, data) <= MAX_STRADDLING_SHARE
    kinds = ("count", "rate") if rates_are_safe else ("count",)
    keys = sorted(turnovers, key=lambda name: -turnovers[name])
    for key, windows in zip(keys, ([short_window, long_window], [long_window]), strict=False):
        proposed = {
            f"{key}_{kind}_{window}": Aggregate(kind, [key], window=window)
            for kind in kinds
            for window in windows
        }
        if turnovers[key] > MIN_TURNOVER_FOR_AGE:
            proposed[f"{key}_age"] = Aggregate("age", [key])
        for name, aggregate in proposed.items():
            if simplify(name) not in taken:
                data.aggregates[name] = aggregate
                profiles[name] = ColumnProfile({name: {"kind": "numeric"}})
    return {
        "refresh": "how often you will run `xdeepfm refresh` for the model in service",
        "aggregates": "of earlier rows; set data.label_delay if labels arrive late"
        if rates_are_safe
        else "of earlier rows; no label rates, since they would show held-out groups' labels",
    }


def _turnover(ids: Text, seconds: np.ndarray) -> float:
    """Returns the share of the newest fifth of the rows whose id is in no earlier row."""
    is_late = seconds >= np.nanquantile(seconds, 0.8)
    return float(np.isin(ids.index[is_late], ids.index[~is_late], invert=True).mean())


def _refresh_and_windows(seconds: np.ndarray, total_rows: float) -> tuple[str, str, str] | None:
    """Returns `data.refresh`, a short window and a long one, or None if the log is too short."""
    known = seconds[~np.isnan(seconds)]
    span = np.ptp(np.quantile(known, [0.01, 0.99]))
    if not (known % DAY).any():
        period, durations = DAY, ("1d", "7d", "30d")
    elif (known % HOUR).any() and total_rows * HOUR > BUSY_ROWS_PER_HOUR * span:
        period, durations = HOUR // 6, ("10m", "1h", "24h")
    else:
        period, durations = HOUR, ("1h", "24h", "7d")
    return durations if span >= MIN_REFRESH_PERIODS * period else None


def choose_sizes(profiles: Profiles, total_rows: float, sampled_share: float) -> list[Setting]:
    """Hashes the features with the most values, and returns the minimum count and batch size."""
    vocabulary_size = 0.0
    for profile in profiles.values():
        distinct = _estimate_distinct_ids(profile, sampled_share)
        if distinct <= MAX_VOCABULARY:
            vocabulary_size += distinct
            continue
        for feature in profile.features.values():
            if feature["kind"] != "numeric":
                feature["hash_buckets"] = MAX_VOCABULARY
        profile.notes.append(f"perhaps {float(f'{distinct:.1g}'):,.0f} values, so it is hashed")
    return [_min_count(total_rows, vocabulary_size), _batch_size(total_rows)]


def _estimate_distinct_ids(profile: ColumnProfile, sampled_share: float) -> float:
    """Extrapolates to the whole log by Heaps' law. Returns 0 for a column with no vocabulary.

    The law's exponent is the share of the sample's distinct values that occur only once.
    """
    ids = profile.items[0] if profile.items else profile.ids
    if not (ids and profile.kinds() & {"categorical", "multi"}):
        return 0.0
    counts = np.bincount(ids.index[ids.index >= 0])
    distinct = np.count_nonzero(counts)
    return float(distinct * sampled_share ** -((counts == 1).sum() / max(1, distinct)))


def _min_count(total_rows: float, vocabulary_size: float) -> Setting:
    if total_rows >= LARGE_ROWS:
        count, comment = 10, "many rows, so rarer values are not worth a table's row"
    elif total_rows >= LONG_TAIL_ROWS and vocabulary_size > total_rows / 2:
        count, comment = 10, "most values are rare, and would only be memorised"
    else:
        count, comment = Dataset().min_count, "a value that comes once is unknown"
    return Setting("dataset", "min_count", count, comment)


def _batch_size(total_rows: float) -> Setting:
    size = next(size for rows, size in _BATCH_SIZE_BELOW.items() if total_rows < rows)
    default = Train().batch_size
    adjective = "small" if size < default else "large" if size > default else "usual"
    comment = f"{adjective} batches, for about {float(f'{total_rows:.2g}'):,.0f} rows"
    return Setting("train", "batch_size", size, comment)
