"""Vectorised 64-bit hashes. Datasets and bundles store them, so they must never change."""

import numpy as np
import pyarrow as pa

from xdeepfm.pipelines.io.readers.records import Array

# As arrays, which NumPy need not convert at each use.
_GOLDEN = np.array(0x9E3779B97F4A7C15, np.uint64)
_SHIFTS = [np.array(bits, np.uint64) for bits in (30, 27, 31)]
_FACTORS = [np.array(factor, np.uint64) for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)]
_LOW_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)


def mix(values: Array) -> Array:
    """SplitMix64's output function: a bijection in which each bit depends on all the others."""
    z = values.astype(np.uint64) + _GOLDEN
    z ^= z >> _SHIFTS[0]
    z *= _FACTORS[0]
    z ^= z >> _SHIFTS[1]
    z *= _FACTORS[1]
    z ^= z >> _SHIFTS[2]
    return z


def combine(first: Array, second: Array | int) -> Array:
    """A hash of an ordered pair."""
    return mix(mix(first) ^ np.asarray(second).astype(np.uint64))


def uniform(hashes: Array) -> Array:
    """Hashes as numbers in [0, 1)."""
    return (hashes >> np.uint64(11)) * 2.0**-53


def hash_text(strings: pa.Array) -> Array:
    """Sums a hash of each 8-byte word and its position, then mixes in the length."""
    is_narrow = pa.types.is_string(strings.type)
    if not is_narrow:
        strings = strings.cast(pa.large_binary())
    if not len(strings):
        return np.zeros(0, np.uint64)
    _, offset_buffer, data = strings.buffers()
    stored = np.frombuffer(offset_buffer, np.int32 if is_narrow else np.int64)
    offsets = stored[strings.offset : strings.offset + len(strings) + 1].astype(np.int64)
    content = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    padded = np.concatenate([content, np.zeros(8, np.uint8)])
    word_at = np.ndarray(len(content) + 1, "<u8", padded, strides=(1,))
    lengths = offsets[1:] - offsets[:-1]
    counts = np.maximum(1, (lengths + 7) // 8)
    first = counts.cumsum() - counts
    place = np.arange(counts.sum()) - first.repeat(counts)
    words = word_at[(offsets[:-1] - offsets[0]).repeat(counts) + 8 * place]
    words &= _LOW_BYTES[np.minimum(8, lengths.repeat(counts) - 8 * place)]
    return combine(np.add.reduceat(combine(place, words), first), lengths)


def hash_name(name: str) -> int:
    return int(hash_text(pa.array([name]))[0])


def vocabulary_keys(value_hashes: Array, table_hashes: Array | int) -> Array:
    """What a vocabulary index is searched by. The table is mixed in, so one index serves all."""
    return combine(value_hashes, table_hashes).view(np.int64)


def keys_in(table: str, values: pa.Array) -> Array:
    return vocabulary_keys(hash_text(values), hash_name(table))
