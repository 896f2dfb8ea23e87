"""A small shop's log with two side tables, and a config that uses every kind of lookup."""

import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from support import write_csv

from rigs import plain_lookups
from xdeepfm.pipelines.config import load_config

HOUR, DAY = 3600, 86400
START = int(datetime.datetime(2026, 3, 1, tzinfo=datetime.UTC).timestamp())
DATES = ["2026-03-01", "2026-03-02", "2026-03-03"]
REFRESH = 8 * HOUR
AGGREGATES = {
    "views": {"kind": "count", "by": ["item"], "window": 12 * HOUR},
    "ctr": {"kind": "rate", "by": ["shelf"], "of": "clicked", "window": DAY, "smoothing": 5},
    "spent": {"kind": "sum", "by": ["user", "shelf"], "of": "price", "window": DAY},
    "dwell": {"kind": "mean", "by": ["user"], "of": "seconds", "window": DAY, "delay": HOUR},
    "age": {"kind": "age", "by": ["item"], "horizon": 10 * HOUR},
    "history": {"kind": "last", "by": ["user"], "of": "item", "where": "clicked"}
    | {"length": 3, "horizon": DAY},
}
FEATURES = {
    **{name: {"kind": "categorical"} for name in ("user", "item", "shelf")},
    **{name: {"kind": "numeric"} for name in ("size", "price", *list(AGGREGATES)[:-1])},
    "tags": {"kind": "multi"},
    "history": {"kind": "multi", "share": "item"},
}
ITEMS = {
    item: {"shelf": f"s{item % 4}", "size": item / 8, "tags": f"t{item % 3}|t{item % 5}"}
    for item in range(60)
    if item % 11
}
PRICES = [
    {"item": item, "changed": START + day * DAY + 600 * item, "price": item + day / 2}
    for item in range(60)
    for day in range(3)
]


def day_of(number):
    """Slates of three, out of order, with gaps. Each day brings new items, and the newest sell."""
    draw, rows = np.random.default_rng(number), []
    for slate in range(200):
        time = START + number * DAY + 600 * int(draw.integers(0, 144))
        user = f"u{draw.integers(0, 30)}" if slate % 23 else None
        for item in draw.choice(30, 3, replace=False) + 15 * number:
            rows.append({
                "slate": f"{number}-{slate}", "time": time, "user": user,
                "item": int(item) if draw.random() > 0.02 else None,
                "seconds": round(draw.random() * 9, 2) if draw.random() > 0.1 else None,
                "clicked": int(draw.random() < (0.7 if item % 4 == 1 else 0.15)),
            })  # fmt: skip
    return rows


DAYS = [day_of(number) for number in range(3)]


def write_files(folder):
    """Each file gives the items' ids another type."""
    for date, rows in zip(DATES, DAYS, strict=True):
        write_csv(folder / f"{date}.csv", rows)
    items = [
        {"Item": f"{item}.0", **own, "size": str(own["size"]).replace(".", ",")}
        for item, own in ITEMS.items()
    ]
    write_csv(folder / "items.csv", items, delimiter=";")
    prices = pa.Table.from_pylist(PRICES).rename_columns(["sku", "changed", "price"])
    changed = prices["changed"].cast(pa.timestamp("s"))
    pq.write_table(prices.set_column(1, "changed", changed), folder / "prices.parquet")


def config(folder, output, *overrides, lookups=True):
    splits = ("train", "valid", "test")
    data = {split: f"{folder}/{date}.csv" for split, date in zip(splits, DATES, strict=True)}
    data |= {"label": "clicked", "group": "slate"}
    if lookups:
        data |= {"time": "time", "refresh": "8h"}
        data["joins"] = {
            "items": {"url": f"{folder}/items.csv", "key": "item", "decimal": ","},
            "prices": {"url": f"{folder}/prices.parquet", "key": "item"}
            | {"table_key": "sku", "as_of": "changed"},
        }
        data["aggregates"] = {
            name: plain_lookups.as_config(own) for name, own in AGGREGATES.items()
        }
    train = {"device": "cpu", "epochs": 2, "batch_size": 50}
    tree = {"output": str(output), "data": data, "features": FEATURES, "train": train}
    return load_config(tree | {"model": {"name": "fm"}}, overrides)


def by_hand(prior):
    """Each day's rows, with every column that the lookups would add."""

    def joined(row):
        price = plain_lookups.as_of(row, PRICES, "item", "changed")
        item = ITEMS.get(row["item"], dict.fromkeys(ITEMS[1]))
        return row | item | {"price": price and price["price"]}

    days = [list(map(joined, rows)) for rows in DAYS]
    log = [row for rows in days for row in rows]
    for row in log:
        for name, options in AGGREGATES.items():
            key = options["by"][0]
            alike = [each for each in log if each[key] == row[key]]
            row[name] = plain_lookups.aggregate(row, alike, options, REFRESH, prior)
        row["history"] = "|".join(row["history"])
    return days
