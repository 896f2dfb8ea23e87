"""Rows are told apart after encoding by their sample weight, which is their number."""

import numpy as np
import pytest
from support import config_of, read_split, write_csv

import xdeepfm
from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.artifacts.dataset import SPLITS, StoredDataset
from xdeepfm.pipelines.artifacts.dataset_files import read_moved_groups
from xdeepfm.pipelines.preprocess import splitting
from xdeepfm.pipelines.sources import partitions

START = 1_700_000_000


def sessions(seed, length=400):
    """300 sessions of 10 rows that overlap in time, and 100 rows with no session."""
    draw = np.random.default_rng(seed)
    rows = [
        {
            "session": f"s{n}",
            "user": f"u{n % 60}",
            "at": START + 20 * n + int(draw.integers(length)),
        }
        for n in range(300)
        for _ in range(10)
    ]
    rows += [{"session": "", "user": "", "at": START + 60 * n} for n in range(100)]
    draw.shuffle(rows)
    return [row | {"n": n + 1, "label": n % 2, "item": n % 7} for n, row in enumerate(rows)]


def config_for(folder, rows, **data):
    files = [write_csv(folder / f"{part}.csv", rows[part::3]) for part in range(3)]
    data = {"train": files, "weight": "n", **data}
    return config_of(output=str(folder / "run"), data=data, features={"item": {}})


def split_rows(config, rows):
    url = xdeepfm.preprocess(config).url
    return [[rows[int(n) - 1] for n in read_split(url, s)["weight"].to_pylist()] for s in SPLITS]


def cut_values(splits, column):
    train, valid, test = ({row[column] for row in rows} - {""} for rows in splits)
    return train & valid | train & test | valid & test


def test_a_group_is_never_cut(tmp_path):
    rows = sessions(0)
    splits = split_rows(config_for(tmp_path, rows, group="session"), rows)
    assert not cut_values(splits, "session")
    assert all(any(row["session"] == "" for row in own) for own in splits)
    assert [len(own) / len(rows) for own in splits] == pytest.approx([0.8, 0.1, 0.1], abs=0.05)


def test_the_newest_rows_are_held_out(tmp_path):
    rows = sessions(0)
    train, valid, test = (
        [row["at"] for row in own]
        for own in split_rows(config_for(tmp_path, rows, time="at"), rows)
    )
    assert max(train) < min(valid) and max(valid) < min(test)


@pytest.mark.parametrize("seed", range(3))
def test_a_group_goes_by_the_time_of_its_last_row(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(
        partitions, "PARTITION_BYTES", 1
    )  # so that a group's rows meet in a shuffle
    monkeypatch.setattr(splitting, "_BUFFERED_EXTENTS", 10 if seed else 2**20)
    rows = sessions(seed)
    config = config_for(tmp_path, rows, group="session", time="at")
    splits = split_rows(config, rows)
    dataset = StoredDataset.read(config.dataset_url)

    times = {}
    for row in rows:
        times.setdefault(row["session"] or row["n"], []).append(row["at"])
    cuts = dataset.cuts["train"]
    for number, own in enumerate(splits):
        ends = [max(times[row["session"] or row["n"]]) for row in own]
        assert {sum(end >= cut for cut in cuts) for end in ends} == {number}
    assert [len(own) / len(rows) for own in splits] == pytest.approx([0.8, 0.1, 0.1], abs=0.01)
    crossing = sum(any(min(own) < cut <= max(own) for cut in cuts) for own in times.values())
    assert len(read_moved_groups(dataset, "train")) == crossing > 10


def test_a_column_and_a_group_within_it_both_stay_whole(tmp_path):
    rows = sessions(0)
    config = config_for(tmp_path, rows, group="session", split={"column": "user"})
    splits = split_rows(config, rows)
    assert not cut_values(splits, "session") and not cut_values(splits, "user")


def test_a_column_that_cuts_across_the_groups_is_refused(tmp_path):
    config = config_for(tmp_path, sessions(0), group="session", split={"column": "n"})
    with pytest.raises(UserError, match=r"groups of 'session'.*no split can keep both whole"):
        xdeepfm.preprocess(config)


def test_too_many_groups_across_a_cut_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(splitting, "MAX_MOVED_GROUPS", 5)
    with pytest.raises(UserError, match="At most 5 can be kept whole"):
        xdeepfm.preprocess(config_for(tmp_path, sessions(0), group="session", time="at"))


def test_one_time_for_all_rows_names_the_way_out(tmp_path):
    rows = [row | {"at": START} for row in sessions(0)]
    with pytest.raises(UserError, match=r"same time in 'at': set data\.split\.by=hash"):
        xdeepfm.preprocess(config_for(tmp_path, rows, time="at"))


def test_a_stored_dataset_keeps_its_split_until_it_is_overwritten(tmp_path, caplog):
    rows = sessions(0)
    config = config_for(tmp_path, rows, group="session", time="at")
    config.data.split.by, config.data.split.whole_groups = "hash", False
    before = split_rows(config, rows)
    assert len(cut_values(before, "session")) > 200

    config.data.split.by = config.data.split.whole_groups = None
    assert split_rows(config, rows) == before
    assert "keeps its own data.split.by=hash and data.split.whole_groups=false" in caplog.text
    config.overwrite = True
    assert not cut_values(split_rows(config, rows), "session")
