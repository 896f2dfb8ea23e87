"""Writes inputs that stay within the limits but strain a Spark worker's memory, with configs."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq


def _labelled(rows: int, **columns: object) -> pa.Table:
    return pa.table({"label": np.arange(rows) % 2, **columns})


def _bags(rows: int, length: int, values: int, draw: np.random.Generator) -> pa.Array:
    items = pa.array(draw.integers(0, values, rows * length))
    return pa.ListArray.from_arrays(np.arange(rows + 1, dtype=np.int32) * length, items)


def _as_text(bags: pa.Array) -> pa.Array:
    return pc.binary_join(bags.cast(pa.list_(pa.string())), "|")


def write_all(folder: Path) -> dict[str, tuple[Path, dict]]:
    """Returns each input's path and config, by the name of the case."""
    draw, cases = np.random.default_rng(0), {}

    def add(name: str, format: str, table: pa.Table, features: dict, **data: object) -> None:
        path = folder / f"{name}.{format}"
        if format == "csv":
            pyarrow.csv.write_csv(table, path, pyarrow.csv.WriteOptions(quoting_style="none"))
        else:
            pq.write_table(table, path, compression="zstd")
        cases[name] = path, {"data": {"format": format, **data}, "features": features}

    bag = {"kind": "multi"}
    histories = _bags(200, 500, 50_000, draw).take(np.arange(2**18) * 200 // 2**18)
    add("histories", "parquet", _labelled(2**18, a=histories), {"a": bag})
    add("short rows", "csv", _labelled(8_000_000, a=draw.integers(0, 9, 8_000_000)), {"a": {}})
    add("short items", "csv", _labelled(3000, a=_as_text(_bags(3000, 5000, 9, draw))), {"a": bag})
    pairs = _labelled(3000, a=_bags(3000, 100, 999, draw), b=_bags(3000, 100, 999, draw))
    cross = {"kind": "cross", "of": ["a", "b"]}
    add("crossed bags", "parquet", pairs, {"a": bag, "b": bag, "c": cross})
    long = pa.array([f"{number:08}" * 10_000 for number in range(1500)])
    add("long values", "csv", _labelled(1500, a=long), {"a": {"min_count": 1}})
    columns = {f"x{at}": draw.integers(0, 99_999, 5000) for at in range(2000)}
    kinds = {name: {"kind": "numeric"} if at % 2 else {} for at, name in enumerate(columns)}
    add("2000 features", "csv", _labelled(5000, **columns), kinds)
    slates = _labelled(20_000, a=_bags(20_000, 500, 50_000, draw))
    add("a query", "parquet", slates, {"a": bag}, sql="SELECT * FROM log")
    return cases
