"""Tables' initial values. They depend on the seed, the table and the row, never on the plan."""

from collections.abc import Iterable

import numpy as np
import torch

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.artifacts.tensors import Part
from xdeepfm.pipelines.features.bags import UNKNOWN
from xdeepfm.pipelines.features.hashing import hash_name
from xdeepfm.pipelines.io.readers.records import Array

SEEDED_ROWS = 4096  # share a random stream


def randomise(name: str, part: Part, deviation: float, seed: int) -> None:
    """The unknown row starts at zero: with a minimum count of 1, nothing ever trains it."""
    if not deviation:
        return
    (first, column), (rows, columns) = part.offsets, part.tensor.shape
    for start in range(first - first % SEEDED_ROWS, first + rows, SEEDED_ROWS):
        stream = np.random.default_rng([seed, hash_name(name), start])
        shape = min(SEEDED_ROWS, part.size[0] - start), part.size[1]
        block = stream.standard_normal(shape, np.float32)
        if start == 0:
            block[UNKNOWN] = 0
        low, high = max(start, first), min(start + SEEDED_ROWS, first + rows)
        values = block[low - start : high - start, column : column + columns]
        part.tensor[low - first : high - first] = torch.from_numpy(values * np.float32(deviation))


def copy_vectors(table: str, part: Part, blocks: Iterable[tuple[Array, Array]]) -> None:
    """Each block is ids and their vectors."""
    (first, column), (rows, columns) = part.offsets, part.tensor.shape
    for ids, vectors in blocks:
        if vectors.shape[1] != part.size[1]:
            raise UserError(
                f"features.{table}.vectors are {vectors.shape[1]} wide, and model.dim is "
                f"{part.size[1]}."
            )
        places = ids - first
        mine = (places >= 0) & (places < rows)
        values = torch.from_numpy(vectors[mine, column : column + columns])
        part.tensor[torch.from_numpy(places[mine]).long()] = values.to(part.tensor)
