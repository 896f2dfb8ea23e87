from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import config_of, read_split, write_csv

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.preprocess import groups, shards
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.resume.datasets import open_dataset

ROWS = 4000


@pytest.fixture
def config(tmp_path):
    """A row's weight is its number. Half of the rows are one group, and a tenth have none."""
    rows = [
        {"label": n % 3 // 2, "n": n, "slate": "bot" if n % 2 else n % 398 + 1 if n % 10 else ""}
        for n in range(ROWS)
    ]
    path = write_csv(tmp_path / "log.csv", rows)
    return lambda name, weight, **more: config_of(
        output=str(tmp_path / name),
        data={"train": path, "weight": "n", "group": "slate", "split": {"whole_groups": False}},
        features={"slate": {}},
        dataset={"shard_rows": 800},
        train={"ranking_loss": weight},
        **more,
    )


def test_a_group_lies_in_one_block_and_a_large_one_fills_no_shard(config, monkeypatch):
    monkeypatch.setattr(shards, "SLICE_VALUES", 200)
    plain, grouped = preprocess(config("plain", 0)), preprocess(config("grouped", 1))
    for split in ("valid", "test"):
        assert read_split(grouped.url, split) == read_split(plain.url, split)
    rows = read_split(grouped.url, "train")
    assert rows.sort_by("weight") == read_split(plain.url, "train").sort_by("weight")

    runs, train = Counter(), grouped.splits["train"]
    for shard in train.shards:
        file = pq.ParquetFile(grouped.url_of(shard.path))
        for block in range(file.num_row_groups):
            ids = file.read_row_group(block)["group"].to_numpy()
            runs.update(ids[np.append(True, ids[1:] != ids[:-1])].tolist())
    (large, size), _ = Counter(rows["group"].to_pylist()).most_common(2)
    assert {group for group, count in runs.items() if count > 1} == {0, large}
    assert max(shard.rows for shard in train.shards) < size
    assert 32 < train.longest_group < 64 and not plain.splits["train"].longest_group


def test_any_positive_weight_shares_a_dataset_and_zero_needs_its_own(config):
    first = preprocess(config("run", 0.3))
    assert preprocess(config("run", 2)) == open_dataset(config("run", 5)) == first
    for stage in (preprocess, open_dataset):
        with pytest.raises(UserError, match=r"train.ranking_loss is above 0 there and 0 here"):
            stage(config("run", 0))
    assert not preprocess(config("run", 0, overwrite=True)).splits["train"].longest_group


def test_a_bounded_count_finds_the_large_groups_and_overstates_none(monkeypatch):
    monkeypatch.setattr(groups, "COUNTED_GROUPS", 50)
    ids, found = np.random.default_rng(0).zipf(1.3, (100, 200)), groups.GroupSizes()
    for batch in ids:
        found.add(groups.GroupSizes(*np.unique(batch, return_counts=True)))
    counted = dict(zip(found.groups.tolist(), found.sizes.tolist(), strict=True))
    assert len(counted) <= 50
    for group, size in Counter(ids.ravel().tolist()).items():
        assert 0 <= size - counted.get(group, 0) <= ids.size / 50
