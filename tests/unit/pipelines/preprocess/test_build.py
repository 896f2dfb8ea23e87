import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import config_of, read_raw, read_split, read_vocabulary, write_csv

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.resume.datasets import open_dataset
from xdeepfm.pipelines.scoring.predictor import Predictor
from xdeepfm.pipelines.training import stages
from xdeepfm.pipelines.training.export import export


def numbered(count):
    """Rows that can be told apart after encoding, by their sample weight."""
    return [
        {"label": n % 2, "n": n + 1, "user": f"u{n % 50}", "time": 1_700_000_000 + n // 3}
        for n in range(count)
    ]


def config_for(tmp_path, rows, features=None, dataset=None, **data):
    data = {"train": write_csv(tmp_path / "train.csv", rows), **data} if rows else data
    return config_of(
        output=str(tmp_path), data=data, features=features or {"user": {}}, dataset=dataset or {}
    )


def numbers_in(config, split):
    return [int(n) for n in read_split(config.dataset_url, split)["weight"].to_pylist()]


def test_vocabularies_come_from_the_training_rows(tmp_path):
    big = ["9007199254740992", "9007199254740993"]  # one number in a double
    cities = ["a"] * 5 + ["b"] * 4 + ["c"] * 3 + ["d", ""]
    rows = [
        {"label": n % 2, "city": city, "id": big[n % 3 > 0], "seen": "b|b|d" * (n == 0)}
        for n, city in enumerate(cities)
    ]
    valid = write_csv(
        tmp_path / "valid.csv",
        [{"label": 1, "city": city, "id": "007", "seen": ""} for city in ("z", "z", "a", "")],
    )
    features = {"city": {"max_size": 3}, "id": {}, "seen": {"kind": "multi", "share": "city"}}
    config = config_for(tmp_path, rows, features, valid=valid, test=valid)
    manifest = preprocess(config)
    assert read_vocabulary(config.dataset_url) == {
        ("city", "b"): (6, 2),
        ("city", "a"): (5, 3),
        ("city", "c"): (3, 4),
        ("city", "d"): (2, None),
        ("id", big[1]): (9, 2),
        ("id", big[0]): (5, 3),
    }
    assert sorted(read_split(config.dataset_url, "valid")["ids:city"].to_pylist()) == [0, 1, 1, 3]
    city = manifest.fields["city"]
    assert (
        city.cardinality,
        city.table_rows,
        city.unknown_rate["valid"],
        city.missing_rate["valid"],
    ) == (4, 5, 0.5, 0.25)


def test_a_split_by_time(tmp_path):
    rows = numbered(300)
    random.Random(0).shuffle(rows)
    config = config_for(tmp_path, rows, weight="n", split={"by": "time", "column": "time"})
    preprocess(config)
    assert [sorted(numbers_in(config, split)) for split in ("valid", "test")] == [
        list(range(241, 271)),
        list(range(271, 301)),
    ]


def test_no_row_vanishes(tmp_path):
    rows = numbered(1000)
    rows[10]["label"], rows[20]["n"] = "maybe", "-1"
    config = config_for(
        tmp_path,
        rows,
        weight="n",
        keep_negatives=0.25,
        split={"column": "user", "valid": 0.3, "test": 0},
    )
    with open(config.data.train[0], "a") as file:
        file.write("\n1,2\n")
    manifest = preprocess(config)
    train, valid = numbers_in(config, "train"), numbers_in(config, "valid")
    assert manifest.rows == {
        "read": 1001,
        "written": len(train + valid),
        "rejected": 3,
        "sampled_out": 998 - len(train + valid),
    }
    assert not {n % 50 for n in train} & {n % 50 for n in valid} and "test" not in manifest.splits
    assert {n for n in train + valid if n % 2 == 0} == set(range(2, 1001, 2))
    assert 0.15 < sum(n % 2 for n in train) / manifest.splits["train"].positives < 0.35
    (file,) = (Path(config.dataset_url) / manifest.rejects).iterdir()
    rejects = [json.loads(line) for line in file.read_text().splitlines()]
    assert [(entry["file"], entry["line"]) for entry in rejects] == [
        (config.data.train[0], line) for line in (12, 22, 1003)
    ]
    assert "'maybe'" in rejects[0]["reason"] and rejects[2]["row"] == "1,2"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda row: {"label": row["n"] % 3},
            r"33 of the 100 rows(.|\n)*train.csv line 3: column 'label': '2' is not a binary label",
        ),
        (lambda row: {"label": row["n"] % 3 - 1}, "'label' is not binary"),
        (lambda row: {"label": 0}, "no positive training rows"),
        (lambda row: {"user": ""}, "features.user: no row has a value"),
    ],
)
def test_unusable_data_leaves_no_dataset(tmp_path, change, message):
    config = config_for(tmp_path, [row | change(row) for row in numbered(100)])
    with pytest.raises(UserError, match=message):
        preprocess(config)
    assert StoredDataset.read(config.dataset_url) is None


def test_a_dataset_is_reused_or_refused_by_name(tmp_path):
    config = config_for(tmp_path, numbered(100))
    first = preprocess(config)
    written = (tmp_path / "dataset/manifest.json").stat().st_mtime_ns
    config.seed = 5
    assert (
        preprocess(config) == first
        and (tmp_path / "dataset/manifest.json").stat().st_mtime_ns == written
    )
    config.features["user"].min_count = 9
    for stage in (preprocess, open_dataset):
        with pytest.raises(UserError, match=r"features.user.min_count is null there and 9 here"):
            stage(config)
    config = config_for(tmp_path, numbered(101))
    with pytest.raises(UserError, match="the input files have changed"):
        preprocess(config)
    config.overwrite = True
    assert (
        preprocess(config).rows["read"] == 101
        and not (tmp_path / "dataset" / first.fingerprint).exists()
    )


def test_formats_and_column_types_do_not_change_the_dataset(tmp_path):
    draw = random.Random(1)
    rows = [
        {
            "label": n % 2,
            "user": draw.randrange(9),
            "tags": {t: draw.randint(1, 3) / 2 for t in draw.sample("abcd", n % 3)},
            "x": draw.randrange(50) / 10,
        }
        for n in range(200)
    ]
    flat = [
        {**row, "tags": "|".join(f"{tag}:{weight}" for tag, weight in row["tags"].items())}
        for row in rows
    ]
    for name in ("csv", "jsonl", "parquet"):
        (tmp_path / name).mkdir()
    for half, (user, x) in enumerate([(pa.int8(), pa.float32()), (pa.float64(), pa.float64())]):
        part = slice(100 * half, 100 * half + 100)
        write_csv(
            tmp_path / f"csv/{half}",
            [dict(sorted(row.items(), reverse=bool(half))) for row in flat[part]],
            delimiter=",;"[half],
        )
        (tmp_path / f"jsonl/{half}").write_text(
            "".join(json.dumps(row) + "\n" for row in rows[part])
        )
        schema = pa.schema(
            {"label": pa.int64(), "user": user, "tags": pa.map_(pa.string(), x), "x": x}
        )
        pq.write_table(pa.Table.from_pylist(rows[part], schema), tmp_path / f"parquet/{half}")
    features = {
        "user": {},
        "tags": {"kind": "multi", "weight_separator": ":"},
        "x": {"kind": "numeric"},
    }
    tables = []
    for name in ("csv", "jsonl", "parquet"):
        config = config_for(
            tmp_path / f"{name}-run", None, features, format=name, train=str(tmp_path / name)
        )
        preprocess(config)
        tables.append(read_split(config.dataset_url, "train"))
    assert tables[0].equals(tables[1]) and tables[0].equals(tables[2])


def test_libffm_sizes_come_from_the_data(tmp_path):
    (tmp_path / "a.ffm").write_text(
        "".join(f"{n % 2} 0:{10**12 + n % 3}:1 1:5:0.5 1:6:{n}%r{n}\n" for n in range(60))
    )
    config = config_for(
        tmp_path,
        None,
        {"0": {}, "1": {"kind": "multi"}},
        format="libffm",
        train=str(tmp_path / "a.ffm"),
    )
    assert [field.table_rows for field in preprocess(config).fields.values()] == [5, 4]


@pytest.mark.parametrize("seed", range(2))
def test_spark_and_the_scorer_encode_alike(tmp_path, one_rank, seed):
    draw = random.Random(seed)

    def word():
        return draw.choice(
            [
                "",
                " ",
                "NA",
                "007",
                "7",
                "7.0",
                "é",
                "a b",
                'q"',
                "x,y",
                "日本",
                f"w{draw.randrange(150)}",
            ]
        )

    def number():
        return draw.choice(
            [
                "",
                "inf",
                "NaN",
                "0",
                "-3",
                "1e3",
                "1,234.5",
                f"{draw.lognormvariate(0, 4)}",
                f"{draw.gauss(0, 9):.2f}",
            ]
        )

    rows = [
        {
            "label": draw.randrange(2),
            "n": n + 1,
            "c": word(),
            "x": number(),
            "m": "|".join(f"{word()}:{draw.random():.2f}" for _ in range(draw.randrange(5))),
            "t": draw.choice(
                [
                    "",
                    draw.randrange(10**9, 18 * 10**8),
                    (f"2024-0{draw.randint(1, 9)}-1{n % 9}T0{n % 7}:30:00+02:00"),
                ]
            ),
        }
        for n in range(600)
    ]
    bag = {"kind": "multi", "column": "m", "weight_separator": ":"}
    features = {
        "c": {},
        "hashed": {"column": "c", "hash_buckets": 7},
        "m": bag,
        "shared": {**bag, "share": "c", "pooling": "mean", "max_length": 2},
        "hashed_bag": {**bag, "share": "hashed"},
        **{
            name: {"kind": "numeric", "column": "x", "encoding": name}
            for name in ("scaled", "log", "quantile", "log_squared", "interpolated")
        },
        "edges": {"kind": "numeric", "column": "x", "encoding": "edges", "edges": [-3, 0, 1000]},
        **{
            part: {"kind": "time", "column": "t", "part": part}
            for part in ("hour", "weekday", "month")
        },
        "cross": {"kind": "cross", "of": ["c", "m", "log", "hour"]},
    }
    config = config_for(tmp_path, rows, features, weight="n")
    config.train.epochs, config.train.device = 1, "cpu"
    assert preprocess(config).rows["written"] == 600
    stages.train(config, one_rank)
    model = Predictor(export(config))
    (records,) = read_raw(config.data.train[0], config.data, ["c", "x", "m", "t"])
    by_spark = pa.concat_tables(
        read_split(config.dataset_url, split) for split in ("train", "valid", "test")
    ).sort_by("weight")
    encoded = pa.table(model.encode(records, config.data))
    assert by_spark.drop_columns(["label", "weight"]).to_pydict() == encoded.to_pydict()
    assert model.counts["c"].unknown == by_spark["ids:c"].to_pylist().count(1) > 0
