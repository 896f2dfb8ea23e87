"""What the first pass settles from the rows, and which rejected rows it cannot do without."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from support import config_of, read_vocabulary, write_csv

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.preprocess.build import preprocess


def build(tmp_path, columns, features, tasks=None, **data):
    count = len(next(iter(columns.values())))
    columns = {"label": [n % 2 for n in range(count)], **columns}
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    data["train"] = write_csv(tmp_path / "log.csv", rows)
    tree = {"data": data, "features": features, "tasks": tasks or {}, "dataset": {"min_count": 1}}
    return preprocess(config_of(output=str(tmp_path / "run"), **tree))


def values_of(dataset):
    return {value for _, value in read_vocabulary(dataset.url)}


def unix(years, unit, day="-01-15"):
    return np.array([f"{year}{day}" for year in years], f"datetime64[{unit}]").astype(int).tolist()


@pytest.mark.parametrize(
    ("years", "unit", "layout"),
    [
        (range(1970, 2000), "ms", "unix"),
        (range(1950, 2000), "ms", "unix"),
        (range(1950, 2000), "ms", None),
        (range(1950, 2000), "s", "unix"),
        (range(1965, 1975), "us", "unix"),
        (range(1950, 2020), "ns", None),
        ([1971, *range(2010, 2024)], "ms", "unix"),
        ([9999, *range(2010, 2024)], "s", "unix"),
    ],
)
def test_a_column_of_times_has_one_unit(tmp_path, years, unit, layout):
    feature = {"kind": "time", "part": "year", "format": layout}
    dataset = build(tmp_path, {"born": unix(years, unit) * 10}, {"born": feature})
    assert values_of(dataset) == set(map(str, years)) and not dataset.rows["rejected"]


@pytest.mark.parametrize(
    "cells",
    [
        [*unix([1997, 1998], "ms") * 2, *unix([1997, 1998], "s")],
        [19970115120000, 19980115120000],
    ],
)
def test_times_that_show_their_own_unit_keep_it(tmp_path, cells):
    dataset = build(tmp_path, {"at": cells * 50}, {"at": {"kind": "time", "part": "year"}})
    assert dataset.inferred_options == {} and values_of(dataset) == {"1997", "1998"}


@pytest.mark.parametrize("separator", [",", ", ", ";", " ", "\x02"])
def test_a_bag_is_split_at_the_separator_that_it_has(tmp_path, separator):
    draw, tags = random.Random(0), ["20", "43", "7", "100"]
    cells = [separator.join(draw.sample(tags, draw.choice([1, 1, 1, 2, 3]))) for _ in range(300)]
    features = {"item": {}, "tag": {"kind": "multi", "share": "item"}}
    dataset = build(tmp_path, {"tag": cells, "item": ["7"] * 300}, features)
    assert values_of(dataset) == set(tags)
    assert dataset.inferred_options == {"tag": {"separator": separator[0]}}


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["Paris, TX|Rome", "Paris, TX"], {"Paris, TX", "Rome"}),
        (["New York", "San Jose", "Rome"], {"New York", "San Jose", "Rome"}),
        (["Film Noir,Drama", "Film Noir"], {"Film Noir", "Drama"}),
    ],
)
def test_a_value_may_hold_what_could_be_a_separator(tmp_path, cells, values):
    assert values_of(build(tmp_path, {"tag": cells * 60}, {"tag": {"kind": "multi"}})) == values


def test_a_separator_that_splits_nothing_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"features.tag.separator is ';', which splits 0 .* ','"):
        build(tmp_path, {"tag": ["20,43", "7"] * 60}, {"tag": {"kind": "multi", "separator": ";"}})


@pytest.mark.parametrize("cells", [["-1", "0", "1"], ["-1", "false", "true"]])
def test_a_task_leaves_out_the_rows_that_data_missing_marks(tmp_path, cells):
    columns, valid = {"liked": cells * 100, "item": ["a"] * 300}, str(tmp_path / "valid.csv")
    write_csv(valid, [{"label": n, "liked": "", "item": "a"} for n in (0, 1)])
    tasks, split = {"like": {"label": "liked"}}, {"test": 0}
    dataset = build(
        tmp_path, columns, {"item": {}}, tasks, missing=["-1"], valid=valid, split=split
    )
    info = dataset.task_infos["like"]
    assert (info.labelled_share, info.mean) == pytest.approx((2 / 3, 1 / 2))


def with_faults(tmp_path, column, cell, rows, **data):
    """Of 5,000 rows, the first 60 are clicks, the next 60 likes, and the next 60 have revenue."""
    columns = {
        "label": [int(n < 60) for n in range(5000)],
        "liked": [int(60 <= n < 120) for n in range(5000)],
        "revenue": [9.5 * (120 <= n < 180) for n in range(5000)],
        "price": list(range(5000)),
    }
    for row in rows:
        columns[column][row] = cell
    tasks = {"like": {"label": "liked"}, "revenue": {"kind": "regression"}}
    return build(tmp_path, columns, {"price": {"kind": "numeric"}}, tasks, **data)


@pytest.mark.parametrize(
    ("column", "cell", "first", "message"),
    [
        ("price", "9.5 EUR", 0, "45 of the 60 rows whose 'label' is positive.*'9.5 EUR'"),
        ("price", "9.5 EUR", 60, "45 of the 60 rows whose 'liked' is positive"),
        ("revenue", "9.5 EUR", 120, "45 of the 60 rows whose 'revenue' is not 0"),
        ("label", "click", 0, "45 rows have a label 'label' that cannot be read.*only 15"),
    ],
)
def test_the_limit_on_rejected_rows_holds_for_each_class(tmp_path, column, cell, first, message):
    with pytest.raises(UserError, match=message):
        with_faults(tmp_path, column, cell, range(first, first + 45))
    dataset = with_faults(tmp_path, column, cell, range(first, first + 45), max_rejected=0.8)
    assert dataset.rows["rejected"] == 45


@pytest.mark.parametrize(
    ("column", "cell", "rows"),
    [
        ("price", "x", [0]),
        ("price", "x", [0, 1, 2, *range(200, 240)]),  # as chance may have it
        ("label", "", range(200, 245)),
    ],
)
def test_a_few_bad_rows_in_a_small_class_cost_only_themselves(tmp_path, column, cell, rows):
    assert with_faults(tmp_path, column, cell, rows).rows["rejected"] == len(rows)


@pytest.mark.parametrize(
    ("format", "good", "bad"),
    [
        (
            "csv",
            "{},private,1",
            ["1,private,x", "x,private,1", "1,private", '1,"private,1', '1,a,"2\n0,private,3"'],
        ),
        (
            "jsonl",
            '{{"label": {}, "all": 1}}',
            ['{"label": 1, "all": {"private": 1}}', '{"label": 1, "note": "private"', '"private"'],
        ),
        ("libsvm", "{} 1:1", ["1 x #private", "1 1:x #private", "x 1:1 #private"]),
    ],
)
def test_a_reason_quotes_only_the_cell_at_fault(tmp_path, format, good, bad):
    lines = ["label,note,all"] * (format == "csv") + [good.format(n % 2) for n in range(900)]
    for at, line in enumerate(bad):
        lines.insert(100 * at + 100, line)
    (tmp_path / "log").write_text("\n".join(lines))
    data = {"train": str(tmp_path / "log"), "format": format}
    features = {"all": {"kind": "numeric"}}
    dataset = preprocess(config_of(output=str(tmp_path / "run"), data=data, features=features))
    (file,) = Path(dataset.url, dataset.rejects).iterdir()
    reasons = [json.loads(line)["reason"] for line in file.read_text().splitlines()]
    assert len(reasons) == len(bad) and "private" not in str(reasons)
