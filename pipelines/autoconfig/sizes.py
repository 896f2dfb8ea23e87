"""Settings that follow from how many rows and values there are."""

import math

import numpy as np

from xdeepfm.configs.schema import Dataset, Train
from xdeepfm.pipelines.autoconfig.guess import Guess

MOST_TABLE_ROWS = 10_000_000  # a feature with more values than this is hashed
LONG_TAIL_ROWS, LARGE_ROWS = 50_000, 5_000_000
_BATCH_SIZES = {2_000: 32, 40_000: 256, 5_000_000: 1024, 100_000_000: 4096, math.inf: 16_384}


def choose_sizes(
    guesses: dict[str, Guess], rows: float, sampled: float
) -> dict[str, tuple[int, str]]:
    """Each value with its reason, by dotted key. It also hashes the largest features."""
    ids = {name: index for name, guess in guesses.items() if (index := _ids_of(guess)) is not None}
    values = {name: _distinct_in_all(index, sampled) for name, index in ids.items()}
    for name, count in values.items():
        if count > MOST_TABLE_ROWS:
            for feature in guesses[name].features.values():
                if feature["kind"] != "numeric":
                    feature["hash_buckets"] = MOST_TABLE_ROWS
            guesses[name].notes.append(
                f"perhaps {float(f'{count:.1g}'):,.0f} values, so it is hashed"
            )

    chosen = {}
    # Where the values outnumber the rows, most are too rare to learn and are only memorised.
    in_vocabularies = sum(count for count in values.values() if count <= MOST_TABLE_ROWS)
    if rows >= LARGE_ROWS:
        chosen["dataset.min_count"] = 10, "many rows, so rarer values are not worth a table's row"
    elif rows >= LONG_TAIL_ROWS and in_vocabularies > rows / 2:
        chosen["dataset.min_count"] = 10, "most values are rare, and would only be memorised"
    else:
        chosen["dataset.min_count"] = Dataset().min_count, "a value that comes once is unknown"
    size = next(size for most, size in _BATCH_SIZES.items() if rows < most)
    how = (
        "small" if size < Train().batch_size else "large" if size > Train().batch_size else "usual"
    )
    chosen["train.batch_size"] = size, f"{how} batches, for about {float(f'{rows:.2g}'):,.0f} rows"
    return chosen


def _ids_of(guess: Guess) -> np.ndarray | None:
    kinds = {feature["kind"] for feature in guess.features.values()}
    text = guess.items[0] if guess.items else guess.ids
    return text.index[text.index >= 0] if text and kinds & {"categorical", "multi"} else None


def _distinct_in_all(index: np.ndarray, sampled: float) -> float:
    """By Heaps' law, whose exponent is the share of the sample's distinct values that came once."""
    counts = np.bincount(index)
    distinct = np.count_nonzero(counts)
    return float(distinct * sampled ** -((counts == 1).sum() / max(1, distinct)))
