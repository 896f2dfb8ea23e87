"""Vectorised 64-bit hashes. Datasets and bundles store them, so they must never change."""

import numpy as np
import pyarrow as pa

# As arrays, which NumPy need not convert at each use.
_GOLDEN = np.array(0x9E3779B97F4A7C15, np.uint64)
_SHIFTS = [np.array(bits, np.uint64) for bits in (30, 27, 31)]
_FACTORS = [np.array(factor, np.uint64) for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)]
_LOW_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)
# Strings as words padded with zeros, each word's place in its string, and each string's first word
# (None if each has just one) and its length in bytes.
Words = tuple[np.ndarray, np.ndarray, np.ndarray | None, np.ndarray]


def mix(values: np.ndarray) -> np.ndarray:
    """Applies SplitMix64's output function, in which each bit depends on all the others."""
    z = values.astype(np.uint64, copy=False) + _GOLDEN
    z ^= z >> _SHIFTS[0]
    z *= _FACTORS[0]
    z ^= z >> _SHIFTS[1]
    z *= _FACTORS[1]
    z ^= z >> _SHIFTS[2]
    return z


def combine(first: np.ndarray, second: np.ndarray | int) -> np.ndarray:
    """Hashes an ordered pair."""
    return mix(mix(first) ^ np.asarray(second).astype(np.uint64, copy=False))


def uniform(hashes: np.ndarray) -> np.ndarray:
    """Maps hashes to numbers in [0, 1)."""
    return (hashes >> np.uint64(11)) * 2.0**-53


def hash_text(strings: "pa.Array | list[str]") -> np.ndarray:
    """Sums a hash of each 8-byte word and its position, then mixes in the length."""
    if not len(strings):
        return np.zeros(0, np.uint64)
    split = _words_of_list if isinstance(strings, list) else _words_of_array
    words, places, firsts, lengths = split(strings)
    hashes = combine(places, words)
    return combine(hashes if firsts is None else np.add.reduceat(hashes, firsts), lengths)


def _words_of_array(strings: pa.Array) -> Words:
    strings = strings.cast(pa.large_binary())
    _, offset_buffer, data = strings.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[
        strings.offset : strings.offset + len(strings) + 1
    ]
    content = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    padded = np.concatenate([content, np.zeros(8, np.uint8)])
    word_at = np.ndarray(len(content) + 1, "<u8", padded, strides=(1,))
    starts, lengths = offsets[:-1] - offsets[0], offsets[1:] - offsets[:-1]
    if lengths.max() <= 8:
        return word_at[starts] & _LOW_BYTES.take(lengths), np.zeros(1, np.uint64), None, lengths
    counts = np.maximum(1, (lengths + 7) // 8)
    firsts = np.cumsum(counts) - counts
    places = np.arange(counts.sum()) - np.repeat(firsts, counts)
    words = word_at[np.repeat(starts, counts) + 8 * places]
    words &= _LOW_BYTES[np.minimum(8, np.repeat(lengths, counts) - 8 * places)]
    return words, places, firsts, lengths


def _words_of_list(strings: list[str]) -> Words:
    content, places, firsts, lengths = bytearray(), list[int](), [], []
    for text in map(str.encode, strings):
        count = max(1, (len(text) + 7) // 8)
        content += text.ljust(8 * count, b"\0")
        firsts.append(len(places))
        places += range(count)
        lengths.append(len(text))
    return np.frombuffer(content, "<u8"), np.array(places), np.array(firsts), np.array(lengths)


def hash_name(name: str) -> int:
    return int(hash_text([name])[0])


def vocabulary_keys(value_hashes: np.ndarray, table_hashes: np.ndarray | int) -> np.ndarray:
    """Returns the keys of the vocabulary index.

    The table is mixed in, so that one index serves all.
    """
    return combine(value_hashes, table_hashes).view(np.int64)


def keys_in(table: str, values: pa.Array) -> np.ndarray:
    return vocabulary_keys(hash_text(values), hash_name(table))
