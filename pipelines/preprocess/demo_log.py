"""A generated click log with planted effects, so that the best possible score is known."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.artifacts.results import Metrics
from xdeepfm.pipelines.evaluation.metrics import ScoreHistogram

SIZES = {
    "user": 2000,
    "item": 400,
    "site": 30,
    "segment": 12,
    "device": 6,
    "slot": 8,
    "daypart": 6,
    "browser": 10,
}
TAGS = 20
NEW_ITEMS_PER_DAY = 12
FIRST_ORDER = {"user": 0.35, "item": 0.4, "site": 0.25, "slot": 0.3}  # `browser` has no effect
SECOND_ORDER = {("segment", "item"): 0.6, ("site", "device"): 0.6}
THIRD_ORDER = {("segment", "slot", "daypart"): 1.0}
SHARES = {"train": 0.8, "valid": 0.1, "test": 0.1}


def click_log(rows: int, seed: int = 0, part: int = 0, day: int = 0) -> pa.Table:
    """Returns generated rows. `seed` fixes the effects, and each `part` draws different rows.

    With each day, new items take the place of some old ones, and the sites' effects drift.
    """
    effects, draw = np.random.default_rng([seed, 0]), np.random.default_rng([seed, 1, part])

    def signs(name: str) -> np.ndarray:
        """Gives half of the values each sign, so that an interaction has no lower-order effect."""
        return effects.permutation(np.arange(SIZES[name]) % 2 * 2 - 1)[ids[name] % SIZES[name]]

    ids = {}
    for name, size in SIZES.items():
        popularity = 1 / (np.arange(size) + 10) if size > 100 else np.ones(size)
        ids[name] = draw.choice(size, rows, p=popularity / popularity.sum())
    ids["item"] += day * NEW_ITEMS_PER_DAY
    price = np.round(draw.lognormal(3, 0.8, rows), 2)
    tagged = draw.random((rows, TAGS)) < 0.1
    logit = -1.4 - 0.3 * (np.log(price) - 3) + tagged @ effects.normal(0, 0.2, TAGS)
    for name, strength in FIRST_ORDER.items():
        logit += effects.normal(0, strength, SIZES[name])[ids[name] % SIZES[name]]
    drift = np.random.default_rng([seed, 2]).normal(0, 0.15, (day, SIZES["site"])).sum(0)
    logit += drift[ids["site"]]
    for names, strength in (SECOND_ORDER | THIRD_ORDER).items():
        logit += strength * np.prod([signs(name) for name in names], 0)
    probability = 1 / (1 + np.exp(-logit))
    tags = pa.ListArray.from_arrays(
        np.append(0, np.cumsum(tagged.sum(1))), _named("tag", np.nonzero(tagged)[1])
    )
    return pa.table(
        {
            "clicked": (draw.random(rows) < probability).astype(np.int8),
            **{name: _named(name, values) for name, values in ids.items()},
            "tags": pc.binary_join(tags, "|"),
            "price": pa.array(price, mask=draw.random(rows) < 0.02),
            "true_probability": probability.round(6),
        }
    )


def _named(name: str, values: np.ndarray) -> pa.Array:
    return pc.binary_join_element_wise(name, pa.array(values).cast(pa.string()), "_")


def split_log(rows: int, split: str) -> pa.Table:
    return click_log(round(rows * SHARES[split]), part=list(SHARES).index(split))


def best_possible(rows: int) -> Metrics:
    """Returns the metrics of the true probabilities, on a generated log's test rows."""
    table, scores = split_log(rows, "test"), ScoreHistogram()
    truth = table["true_probability"].to_numpy()
    scores.add(np.log(truth / (1 - truth)), table["clicked"].to_numpy(), np.ones(len(table)))
    return scores.metrics()


def write_log(output: str, rows: int) -> None:
    owned.GENERATED.take(output)
    for split in SHARES:
        with storage.create(storage.join(output, "generated", f"{split}.csv")) as file:
            pyarrow.csv.write_csv(
                split_log(rows, split), file, pyarrow.csv.WriteOptions(quoting_style="none")
            )
