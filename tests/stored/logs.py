"""Small click logs, and features of every kind and numeric encoding to read them with."""

import numpy as np
from support import write_csv

FEATURES = {
    "user": {"kind": "categorical", "hash_buckets": 97},
    "item": {"kind": "categorical"},
    "slot": {"kind": "categorical"},
    "history": {"kind": "multi", "share": "item", "weight_separator": ":", "pooling": "mean"},
    "tags": {"kind": "multi", "separator": ";", "max_length": 2, "keep": "last"},
    "price": {"kind": "numeric", "encoding": "interpolated"},
    "price_scaled": {"kind": "numeric", "column": "price", "encoding": "scaled"},
    "price_log": {"kind": "numeric", "column": "price", "encoding": "log"},
    "price_quantile": {"kind": "numeric", "column": "price", "encoding": "quantile", "buckets": 5},
    "price_log_squared": {"kind": "numeric", "column": "price", "encoding": "log_squared"},
    "price_edges": {"kind": "numeric", "column": "price", "encoding": "edges", "edges": [5, 20]},
    "hour": {"kind": "time", "column": "time", "part": "hour"},
    "slot_by_price": {"kind": "cross", "of": ["slot", "price_edges"], "hash_buckets": 50},
}
# The kinds that came with format version 2.
NEWER_FEATURES = {
    "seen": {"kind": "sequence", "target": "item", "max_length": 3},
    "image": {"kind": "vector"},
}
AGGREGATES = {
    "views": {"kind": "count", "by": "item", "window": "36h"},
    "spent": {"kind": "sum", "by": "user", "of": "price", "window": "36h"},
    "usual_price": {"kind": "mean", "by": "user", "of": "price", "window": "6h"},
    "click_rate": {"kind": "rate", "by": "category", "of": "clicked", "window": "36h"},
    "age": {"kind": "age", "by": "item"},
    "clicks": {"kind": "last", "by": "user", "of": "item", "where": "clicked", "length": 3},
}
# Features of the aggregates, and of the side tables that `write_joins` writes.
LOOKUP_FEATURES = {name: {"kind": "numeric"} for name in [*AGGREGATES, "discount"]} | {
    "clicks": {"kind": "sequence", "target": "item"},
    "category": {"kind": "categorical"},
}
MIDNIGHT, DAY = 1_772_323_200, 86_400  # the first day is 2026-03-01


def click_rows(count, day=0):
    """Rows of text, some with missing values. Each day has five more items than the one before."""
    draw = np.random.default_rng(day)
    rows = []
    for number in range(count):
        item, slot = draw.integers(40 + 5 * day), draw.integers(4)
        price = draw.lognormal(2.3, 0.8)
        logit = 1.5 * np.sin(item) - 0.6 * slot - 0.8 * np.log(price / 10) + 0.4
        history = draw.integers(45, size=draw.integers(4))
        rows.append(
            {
                "request": f"{day}-{number}",
                "user": f"user_{draw.integers(60)}",
                "item": f"item_{item}",
                "slot": f"slot_{slot}" if number % 41 else "",
                "history": "|".join(f"item_{seen}:{draw.integers(1, 4)}" for seen in history),
                "tags": ";".join(f"tag_{tag}" for tag in draw.integers(12, size=draw.integers(4))),
                "price": f"{price:.2f}" if number % 37 else "",
                "time": str(MIDNIGHT + DAY * day + DAY * number // count),
                "weight": str(draw.integers(1, 4)),
                "clicked": str(int(draw.random() < 1 / (1 + np.exp(-logit)))),
                "liked": str(int(item % 3 == 0 and number % 2 == 0)),
                "session": f"{day}-{number // 5}",
                "seen": "|".join(f"item_{seen}" for seen in history),
                "image": f"[{np.sin(item):.2f}, {slot}]" if number % 11 else "",
            }
        )
    return rows


def write_days(folder, dates, count):
    for day, date in enumerate(dates):
        (folder / date).mkdir(parents=True)
        write_csv(folder / date / "clicks.csv", click_rows(count, day))
        (folder / date / "_SUCCESS").touch()


def write_joins(folder, extra_discount=0):
    """Writes a fixed side table and one that changes daily, and returns `data.joins` for them."""
    items = [{"item": f"item_{n}", "category": f"category_{n % 4}"} for n in range(80)]
    offers = [
        {
            "item": f"item_{n}",
            "since": MIDNIGHT + DAY * day,
            "discount": (n + day) % 7 + extra_discount,
        }
        for n in range(80)
        for day in range(3)
    ]
    return {
        "items": {"url": write_csv(folder / "items.csv", items), "key": "item"},
        "offers": {
            "url": write_csv(folder / "offers.csv", offers),
            "key": "item",
            "as_of": "since",
        },
    }
