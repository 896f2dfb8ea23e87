"""A timeline is rows in the order of `key` and then `time`. These sort and search one."""

import numpy as np
import pyarrow as pa


def pair_numbers(keys: np.ndarray, times: np.ndarray) -> np.ndarray:
    """One number for each pair, in the same order. Sorting it is far faster than `np.lexsort`."""
    return _ranks(keys) * len(keys) + _ranks(times)


def _ranks(values: np.ndarray) -> np.ndarray:
    coded = pa.array(values).dictionary_encode()
    ranks = np.empty(len(coded.dictionary), np.int64)
    ranks[np.argsort(coded.dictionary.to_numpy())] = np.arange(len(ranks))
    return ranks[coded.indices.to_numpy()]


def sort_pairs(keys: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order that sorts the pairs, and the places in it at which each distinct one starts."""
    numbers = pair_numbers(keys, times)
    order = np.argsort(numbers)
    return order, np.flatnonzero(is_first(numbers[order]))


def is_first(*columns: np.ndarray) -> np.ndarray:
    """Whether each row differs from the one before."""
    first = np.zeros(len(columns[0]), bool)
    first[:1] = True
    for values in columns:
        first[1:] |= values[1:] != values[:-1]
    return first


def places_in_runs(is_start: np.ndarray) -> np.ndarray:
    """Each row's distance from the last start."""
    places = np.arange(len(is_start))
    return places - np.maximum.accumulate(np.where(is_start, places, 0))


def rows_of(timeline: pa.RecordBatch, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each key's rows start and end."""
    stored = timeline["key"].to_numpy()
    return np.searchsorted(stored, keys, "left"), np.searchsorted(stored, keys, "right")


def first_from(
    timeline: pa.RecordBatch, starts: np.ndarray, ends: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """In each range of rows, the first that is at the time or after it; or else the range's end."""
    stored, low, high = timeline["time"].to_numpy(), starts.copy(), ends.copy()
    searching = np.flatnonzero(low < high)
    while len(searching):
        middle = (low[searching] + high[searching]) >> 1
        is_before = stored[middle] < times[searching]
        low[searching[is_before]] = middle[is_before] + 1
        high[searching[~is_before]] = middle[~is_before]
        searching = searching[low[searching] < high[searching]]
    return low


def value_before(timeline: pa.RecordBatch, column: str, places: np.ndarray) -> np.ndarray:
    """Of the row before each place, or 0 before the first."""
    if not len(timeline):
        return np.zeros(len(places), np.int64)
    return np.where(places > 0, timeline[column].to_numpy()[np.maximum(places, 1) - 1], 0)


def part_of(keys: np.ndarray, parts: int) -> np.ndarray:
    """Keys are hashes, so their first bits cut them into ranges that fill evenly."""
    bits = parts.bit_length() - 1
    return (keys >> (64 - bits)) + 2 ** (bits - 1) if bits else np.zeros(len(keys), np.int64)
