"""Preprocessing with Spark doing the work: the unit tests again, and what only Spark can do."""

import random
from collections import Counter

import numpy as np
import pytest
from support import read_split, read_vocabulary
from unit.pipelines.preprocess import test_build
from unit.pipelines.preprocess.test_build import config_for, numbered, numbers_in

from xdeepfm.pipelines.preprocess import vocabulary
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.readers import lines
from xdeepfm.pipelines.scoring.predictor import Predictor
from xdeepfm.pipelines.training import stages
from xdeepfm.pipelines.training.export import export

pytestmark = pytest.mark.usefixtures("spark")
globals().update(item for item in vars(test_build).items() if item[0].startswith("test_"))


def test_many_pieces_key_ranges_and_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "FILE_SPLIT_BYTES", 30_000)
    monkeypatch.setattr(vocabulary, "RANGE_BYTES", 20_000)
    draw = random.Random(0)
    rows = [
        {**row, "user": "hot" if row["n"] % 2 else f"u{int(draw.paretovariate(0.2))}"}
        for row in numbered(6000)
    ]
    config = config_for(tmp_path, rows, dataset={"shard_rows": 1000}, weight="n")
    manifest = preprocess(config)
    train = numbers_in(config, "train")
    assert sorted(train + numbers_in(config, "valid") + numbers_in(config, "test")) == list(
        range(1, 6001)
    )
    assert abs(len(train) - 4800) < 120 and abs(np.corrcoef(train, range(len(train)))[0, 1]) < 0.05
    sizes = [shard.rows for shard in manifest.splits["train"].shards]
    assert len(sizes) == 5 and max(sizes) < 1.2 * min(sizes) and len(manifest.vocabulary) > 1

    stored = {value: entry for (_, value), entry in read_vocabulary(config.dataset_url).items()}
    assert {value: count for value, (count, _) in stored.items()} == Counter(
        rows[n - 1]["user"] for n in train
    )
    kept = sorted((number, count) for count, number in stored.values() if number)
    assert [number for number, _ in kept] == list(range(2, len(kept) + 2))
    assert [count for _, count in kept] == sorted(
        (count for count, _ in stored.values() if count > 1), reverse=True
    )
    assert read_split(config.dataset_url, "train")["ids:user"].to_pylist() == [
        stored[rows[n - 1]["user"]][1] or 1 for n in train
    ]

    config.dataset.url, config.spark.conf = (
        str(tmp_path / "again"),
        {"spark.sql.shuffle.partitions": "3"},
    )
    preprocess(config)
    assert read_split(config.dataset_url, "train").equals(read_split(tmp_path / "dataset", "train"))


def test_vectors_start_a_table(tmp_path, one_rank):
    (tmp_path / "vectors.txt").write_text("3 3\nu1 1 2 3\nnobody 0 0 0\nu2 -1 -2 -3\n")
    config = config_for(
        tmp_path, numbered(400), {"user": {"vectors": str(tmp_path / "vectors.txt")}}
    )
    config.train.epochs, config.train.deep.lr, config.train.deep.l2 = 1, 1e-9, 0
    preprocess(config)
    stages.train(config, one_rank)
    ids = [read_vocabulary(config.dataset_url)["user", user][1] for user in ("u1", "u2")]
    np.testing.assert_allclose(
        Predictor(export(config)).tables["deep3"][ids], [[1, 2, 3], [-1, -2, -3]], atol=1e-6
    )
