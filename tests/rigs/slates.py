"""A log of slates that an old ranker ordered, with each row's true relevance.

Clicks follow the position-based model: a row is clicked if it is examined, which depends only on
its position, and is relevant, which depends only on its user and item. The old ranker knows part
of the relevance, favours a third of the items for no good reason, and has some noise.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

SLATE, SEGMENTS, GENRES = 10, 8, 12
EXAMINATION = 1 / np.arange(1, SLATE + 1)


@dataclass
class Slates:
    items: int = 500
    users: int = 2000
    noise: float = 1.0  # the deviation of the old ranker's noise. Its boost for a favourite is 2
    base: float = -1.5  # the logit of a typical row's relevance
    seed: int = 0

    def log(self, slates: int, part: int = 0, shuffled: bool = False) -> pa.Table:
        """Returns the rows of some slates. `shuffled` shows the same slates in a random order."""
        world, draw = np.random.default_rng(self.seed), np.random.default_rng([self.seed, 1, part])
        quality, is_favoured = world.normal(0, 0.7, self.items), world.random(self.items) < 1 / 3
        genres = world.integers(GENRES, size=self.items)
        segments = world.integers(SEGMENTS, size=self.users)
        taste = world.normal(0, 0.6, (SEGMENTS, GENRES))

        users = draw.integers(self.users, size=(slates, 1)).repeat(SLATE, 1)
        items = draw.integers(self.items, size=(slates, SLATE))
        logits = quality[items] + taste[segments[users], genres[items]]
        noise = draw.normal(size=items.shape)
        ranked_by = noise if shuffled else logits / 2 + 2 * is_favoured[items] + self.noise * noise
        places = (-ranked_by).argsort(1).argsort(1)
        relevance = 1 / (1 + np.exp(-self.base - logits))
        is_examined = draw.random(items.shape) < EXAMINATION[places]
        columns = {
            "request": part * 10**9 + np.arange(slates).repeat(SLATE),
            "user": users,
            "segment": segments[users],
            "item": items,
            "genre": genres[items],
            "slot": places + 1,
            "relevance": relevance,
            "clicked": (is_examined & (draw.random(items.shape) < relevance)).astype(int),
        }
        return pa.table({name: values.ravel() for name, values in columns.items()})


def ndcg(rows: pa.Table, scores: np.ndarray) -> float:
    """Returns the slates' mean NDCG, with the true relevance as the gain."""
    gains = rows["relevance"].to_numpy().reshape(-1, SLATE)
    ranked = np.take_along_axis(gains, (-scores.reshape(-1, SLATE)).argsort(1), 1)
    discounts = 1 / np.log2(np.arange(2, SLATE + 2))
    return float(np.mean(ranked @ discounts / (-np.sort(-gains) @ discounts)))
