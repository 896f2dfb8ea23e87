"""Hides some training ids as unknown, so that a new id is scored by the row's other features."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from xdeepfm.configs.schema import Train
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.features.bags import FIRST_ID, IDS, UNKNOWN, flat, with_ids
from xdeepfm.pipelines.features.encoder import Encoder

# Rare ids make the unknown share of other rows up to about twice that of the training rows.
LEAST_RISE, MOST_HIDDEN = 0.05, 0.5


def shares(train: Train, dataset: StoredDataset) -> dict[str, float]:
    """Returns the share of ids to hide, by feature.

    Unless the config gives it, training gets about as many unknown ids as validation has.
    """
    found = {}
    for name in train.hide_features or Encoder(dataset.features).id_features():
        rates = dataset.fields[name].unknown_rate
        if train.hide_ids is not None:
            found[name] = train.hide_ids
        elif rates["valid"] > 2 * rates["train"] + LEAST_RISE:
            found[name] = min(MOST_HIDDEN, rates["valid"] - rates["train"])
    return {name: share for name, share in found.items() if share}


def hidden(
    rows: pa.RecordBatch,
    shares: Mapping[str, float],
    seed: int,
    places: np.ndarray,
    grouped: bool = False,
) -> pa.RecordBatch:
    """Hides ids at random.

    A draw depends only on a row's position in training, not on ranks or restarts. If `grouped`, a
    group's rows have one position, so an id that they share is hidden in all or in none.
    """
    draws = hashing.combine(places, seed)
    for name, share in shares.items():
        column, own = rows[f"{IDS}:{name}"], hashing.combine(draws, hashing.hash_name(name))
        ids = flat(column)
        if isinstance(column, pa.ListArray):
            own = hashing.combine(np.repeat(own, np.diff(column.offsets.to_numpy())), ids)
        elif grouped:
            own = hashing.combine(own, ids)
        is_hidden = (hashing.uniform(own) < share) & (ids >= FIRST_ID)
        rows = with_ids(rows, name, np.where(is_hidden, UNKNOWN, ids))
    return rows
