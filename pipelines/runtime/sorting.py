"""Orders rows by an integer key."""

import numpy as np


def sort_order(keys: np.ndarray) -> np.ndarray:
    """Returns what a stable `argsort` does, in a fraction of its time.

    NumPy sorts numbers far faster than it sorts positions by them, so each position is put in the
    low bits of its key. Keys that differ only in the bits which that displaces are mended after.
    """
    if len(keys) < 2:
        return np.arange(len(keys))
    least, position_bits = keys.min(), (len(keys) - 1).bit_length()
    displaced = max(0, (int(keys.max()) - int(least)).bit_length() + position_bits - 64)
    packed = keys.astype(np.uint64)
    packed -= least.astype(np.uint64)
    packed >>= displaced
    packed <<= position_bits
    packed |= np.arange(len(keys), dtype=np.uint64)
    packed.sort()
    packed &= 2**position_bits - 1
    order = packed.view(np.int64)
    if displaced:
        nearly_sorted = keys.take(order)
        if (nearly_sorted[1:] < nearly_sorted[:-1]).any():
            return order[nearly_sorted.argsort(kind="stable")]
    return order
