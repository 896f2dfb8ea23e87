"""Gives tables their initial values, which depend on the seed, table and row, never on the plan."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.artifacts.tensors import TensorPart
from xdeepfm.pipelines.features.bags import UNKNOWN
from xdeepfm.pipelines.features.hashing import hash_name

SEEDED_ROWS = 4096  # share a random stream


def randomise(name: str, part: TensorPart, deviation: float, seed: int) -> None:
    """Fills a part at random. The unknown row starts at zero, since it may never be trained."""
    if not deviation:
        return
    first, (rows, _) = part.offsets[0], part.tensor.shape
    starts = range(first - first % SEEDED_ROWS, first + rows, SEEDED_ROWS)
    key = [seed, hash_name(name)]

    def fill_share(share: range) -> None:
        for start in share:
            _fill(part, start, np.random.default_rng([*key, start]), deviation)

    # All the cores, since other ranks may have little to do. NumPy draws without the GIL.
    threads = max(1, min(len(starts), len(os.sched_getaffinity(0))))
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(fill_share, (starts[at::threads] for at in range(threads))))


def _fill(part: TensorPart, start: int, stream: np.random.Generator, deviation: float) -> None:
    """Fills the part's share of the block of rows that is drawn from `start` on."""
    (first, column), (rows, columns) = part.offsets, part.tensor.shape
    block = stream.standard_normal(
        (min(SEEDED_ROWS, part.size[0] - start), part.size[1]), np.float32
    )
    if start == 0:
        block[UNKNOWN] = 0
    block *= np.float32(deviation)
    low, high = max(start, first), min(start + SEEDED_ROWS, first + rows)
    values = block[low - start : high - start, column : column + columns]
    part.tensor[low - first : high - first] = torch.from_numpy(values)


def copy_vectors(
    table: str, part: TensorPart, blocks: Iterable[tuple[np.ndarray, np.ndarray]]
) -> None:
    """Copies pretrained vectors into a part. Each block holds ids and their vectors."""
    (first, column), (rows, columns) = part.offsets, part.tensor.shape
    for ids, vectors in blocks:
        if vectors.shape[1] != part.size[1]:  # an earlier release's dataset does not say how wide
            raise UserError(
                f"features.{table}.vectors are {vectors.shape[1]} wide, and the table is "
                f"{part.size[1]} wide. Set features.{table}.dim={vectors.shape[1]}."
            )
        places = ids - first
        mine = (places >= 0) & (places < rows)
        values = torch.from_numpy(vectors[mine, column : column + columns])
        part.tensor[torch.from_numpy(places[mine]).long()] = values.to(part.tensor)
