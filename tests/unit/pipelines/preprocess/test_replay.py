from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import config_of, read_split, read_vocabulary, write_csv

from xdeepfm.pipelines.artifacts.dataset import Ageing
from xdeepfm.pipelines.preprocess import replay
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.preprocess.replay import Replay
from xdeepfm.pipelines.readers.files import list_files
from xdeepfm.pipelines.sources import raw_rows
from xdeepfm.pipelines.sources.raw_rows import FileSet

ROWS = 500
SPAN = 10_000  # a row's number is its day's multiple of this, plus its place


class Log:
    """Builds one dataset after another. A row's sample weight is its number, which names it."""

    def __init__(self, folder):
        self.folder, self.built = folder, 0

    def build(self, day, parent=None, *, rows=ROWS, period=None, features=None, **options):
        self.built += 1
        data = {"weight": "n", "format": "csv"} | options.pop("data", {})
        numbers = range(day * SPAN + 1, day * SPAN + 1 + rows)
        cells = [{"label": n % 2, "n": n, "user": user_of(n), "city": n % 7} for n in numbers]
        path = self.folder / f"{self.built}.{data['format']}"
        if data["format"] == "csv":
            write_csv(path, cells)
        else:
            pq.write_table(pa.Table.from_pylist(cells), path)
        given, ageing = options.pop("replay", Replay()), options.pop("ageing", Ageing(1))
        config = config_of(
            output=str(self.folder / f"run{self.built}"),
            data={"train": str(path), **data},
            features=features or {"user": {}},
            dataset={"min_count": 1},
            retrain=options,
        )
        files = FileSet(period or f"2026-03-{day:02}", "train", list_files([str(path)], "log"))
        dataset = preprocess(config, None, [files], parent, ageing=ageing, replay=given)
        path.unlink()  # the sample must not need the log's old files
        return dataset


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path)


def user_of(number):
    return f"day{number // SPAN}-{number % 20}"


def numbers_in(dataset, split="train"):
    return [int(n) for n in read_split(dataset.url, split)["weight"].to_pylist()]


def replayed(dataset, day):
    return [n for n in numbers_in(dataset) if n // SPAN != day]


def sampled(dataset):
    parts = (pq.read_table(dataset.url_of(path)) for path in dataset.replay)
    return sorted(int(n) for part in parts for n in part["n"].to_pylist())


def test_older_rows_are_trained_on_and_change_nothing_else(log):
    first = log.build(1)
    mixed, plain = log.build(2, first), log.build(2, first, replay_rows=0)
    assert sampled(first) == sorted(numbers_in(first)) == sorted(replayed(mixed, 2))
    assert sampled(mixed) == sorted(numbers_in(first) + numbers_in(plain))
    assert read_vocabulary(mixed.url) == read_vocabulary(plain.url)
    for split in ("valid", "test"):
        assert numbers_in(mixed, split) == numbers_in(plain, split)
    assert mixed.rows == plain.rows | {"replayed": first.splits["train"].rows}
    assert mixed.fresh_rows == plain.splits["train"].rows and not plain.replay


def test_the_sample_and_the_replayed_rows_are_bounded(log):
    dataset, drawn = None, []
    for day in range(1, 7):
        dataset = log.build(day, dataset, replay_rows=700, replay_ratio=0.5, half_life_days=None)
        drawn.append(replayed(dataset, day))
        assert len(drawn[-1]) == len(set(drawn[-1])) == (dataset.fresh_rows // 2) * (day > 1)
    by_day = Counter(n // SPAN for n in sampled(dataset))
    assert by_day.total() == 700 and all(85 < by_day[day] < 150 for day in range(1, 7))
    assert len(set(drawn[-1]) & set(drawn[-2])) < 100
    topped_up = log.build(7, dataset, replay_rows=700)
    assert topped_up.splits["train"].rows == 700
    large = log.build(7, dataset, rows=3000, replay_rows=700)
    assert not replayed(large, 7) and len(sampled(large)) == 700


def test_a_partition_that_kept_too_few_candidates_is_read_again(log, monkeypatch):
    monkeypatch.setattr(raw_rows, "MAX_BATCH_ROWS", 100)
    expected, candidates = sampled(log.build(1, replay_rows=50)), replay.Sampler.candidates
    monkeypatch.setattr(  # as if the log had five partitions, of which four are empty
        replay.Sampler, "candidates", lambda *given: candidates(*given[:-1], 5 * given[-1])
    )
    assert sampled(log.build(1, replay_rows=50)) == expected and len(expected) == 50


def test_the_sample_is_bounded_in_bytes(log, monkeypatch):
    monkeypatch.setattr(replay, "MAX_BYTES", 3000)
    dataset = log.build(2, log.build(1))
    (rows,) = (pq.read_table(dataset.url_of(path)) for path in dataset.replay)
    assert 2500 < rows.select(["label", "n", "user"]).nbytes < 3200


def test_recent_rows_are_preferred_and_very_old_ones_leave(log):
    options = {"rows": 4000, "replay_rows": 600, "half_life_days": 2, "evict_days": 10}
    second = log.build(3, log.build(1, **options), **options)
    by_day = Counter(n // SPAN for n in sampled(second))
    assert 1.6 < by_day[3] / by_day[1] < 2.4
    assert {n // SPAN for n in sampled(log.build(12, second, **options | {"rows": 50}))} == {3, 12}


def test_replayed_rows_follow_evicted_and_reused_ids(log):
    dataset = None
    for day in range(1, 5):
        dataset = log.build(day, dataset, ageing=Ageing(1, None, 1))
    ids = {value: number for (_, value), (_, number) in read_vocabulary(dataset.url).items()}
    assert user_of(SPAN) not in ids and dataset.fields["user"].table_rows < 2 + 4 * 20
    rows = read_split(dataset.url, "train").to_pylist()
    assert {int(row["weight"]) // SPAN for row in rows} == {1, 2, 3, 4}
    assert all(row["ids:user"] == ids.get(user_of(int(row["weight"])), 1) for row in rows)


@pytest.mark.parametrize("options", [{}, {"hash_buckets": 10**6}, {"kind": "multi"}])
def test_only_replayed_rows_hide_their_rare_ids(log, options):
    features = {"user": {}, "rare": {"column": "n", **options}}
    second = log.build(2, log.build(1, features=features), features=features)
    rows = read_split(second.url, "train").to_pylist()
    assert all(row["ids:user"] > 1 for row in rows) and replayed(second, 2)
    assert all((row["ids:rare"] in (1, [1])) == (row["weight"] < 2 * SPAN) for row in rows)
    assert second.fields["rare"].unknown_rate["train"] == 0  # hidden ids are not unknown ones


@pytest.mark.parametrize(
    ("given", "days"),
    [(Replay(since="2026-03-02"), {2, 3}), (Replay(withdrawn=("2026-03-02",)), {1, 3})],
)
def test_rows_that_no_longer_hold_leave_the_sample(log, given, days):
    dataset = log.build(3, log.build(2, log.build(1)), replay=given)
    assert {n // SPAN for n in numbers_in(dataset)} == {n // SPAN for n in sampled(dataset)} == days


def test_a_feature_may_go_but_a_new_column_starts_the_sample_anew(log):
    both = {"user": {}, "city": {}}
    fewer = log.build(2, log.build(1, features=both))
    assert replayed(fewer, 2)
    assert replayed(log.build(3, fewer, features={"user": {}, "again": {"column": "user"}}), 3)
    more = log.build(3, fewer, features=both)
    assert not replayed(more, 3) and sampled(more) == sorted(numbers_in(more))


@pytest.mark.parametrize(("before", "after"), [(0.5, 0.5), (1.0, 0.25), (0.25, 1.0)])
def test_replayed_negatives_are_as_common_as_the_new_ones(log, before, after):
    first = log.build(1, rows=4000, data={"keep_negatives": before})
    second = log.build(2, first, rows=4000, data={"keep_negatives": after})
    labels = Counter(n % 2 for n in replayed(second, 2))
    assert labels[0] / labels[1] == pytest.approx(after, rel=0.15)


def test_hours_and_files_of_other_types_share_a_sample(log):
    first = log.build(1, period="2026-03-01T22", features={"city": {}})
    options = {"features": {"city": {}}, "data": {"format": "parquet"}}
    second = log.build(2, first, period="2026-03-01T23", **options)
    third = log.build(3, second, period="2026-03-02T00", **options)
    assert len(third.replay) == 2 and sorted(replayed(third, 3)) == sampled(second)
    rows = read_split(third.url, "train").to_pylist()
    assert len({(int(row["weight"]) % 7, row["ids:city"]) for row in rows}) == 7


def test_older_rows_that_the_config_now_rejects_are_dropped(log):
    first = log.build(1)
    second = log.build(2, first, data={"missing": [str(numbers_in(first)[0])]})
    assert set(replayed(second, 2)) == set(numbers_in(first)[1:]) and not second.rows["rejected"]


def test_a_parent_with_no_sample_or_a_damaged_one_is_continued(log, caplog):
    assert not replayed(log.build(2, log.build(1, replay=None)), 2)
    first = log.build(1)
    Path(first.url_of(first.replay[0])).write_bytes(b"PAR1")
    second = log.build(2, first)
    assert sampled(second) == sorted(numbers_in(second)) and not replayed(second, 2)
    assert "The sample of older rows starts anew" in caplog.text
