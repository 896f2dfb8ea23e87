import functools
import itertools
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from xdeepfm.model.fields import InputLayout
from xdeepfm.pipelines.artifacts.dataset import ShardFile, SplitInfo
from xdeepfm.pipelines.artifacts.dataset_files import ShardReader, write_shard
from xdeepfm.pipelines.features.bags import UNKNOWN, bags_of, joined, places_of
from xdeepfm.pipelines.preprocess.shards import in_blocks
from xdeepfm.pipelines.training.data import hiding, loader
from xdeepfm.pipelines.training.data.batch import prefetched
from xdeepfm.pipelines.training.data.loader import Loader
from xdeepfm.pipelines.training.data.sparse import CompactBags


def split_of(folder, sizes, block_rows):
    ends = np.cumsum(sizes)
    for number, (size, end) in enumerate(zip(sizes, ends, strict=True)):
        pq.write_table(
            pa.table({"n": np.arange(end - size, end)}), folder / str(number), block_rows
        )
    return SplitInfo(
        sum(sizes),
        0,
        0,
        block_rows,
        [ShardFile(str(number), size) for number, size in enumerate(sizes)],
    )


def global_batches(folder, split, batch_size, ranks, seed, start=0):
    streams = [
        Loader(str(folder), split, batch_size, rank, ranks).read(seed, start)
        for rank in range(ranks)
    ]
    batches = []
    for parts in zip(*streams, strict=True):
        assert len({len(part.table) for part in parts}) == 1
        batches.append(
            [n for part in parts for n in part.table["n"].to_numpy()[part.real].tolist()]
        )
    return batches


@settings(max_examples=40)
@given(
    st.lists(st.integers(1, 90), min_size=1, max_size=4),
    st.integers(1, 12),
    st.integers(1, 70),
    st.integers(2, 5),
    st.sampled_from([None, (0, 0), (3, 1)]),
)
def test_a_step_has_the_same_rows_on_any_ranks_from_any_start(
    tmp_path_factory, sizes, block_rows, batch_size, ranks, seed
):
    folder = tmp_path_factory.mktemp("shards")
    split = split_of(folder, sizes, block_rows)
    alone = global_batches(folder, split, batch_size, 1, seed)
    assert sorted(n for batch in alone for n in batch) == list(range(sum(sizes)))
    assert all(len(batch) == batch_size for batch in alone[:-1])
    assert global_batches(folder, split, batch_size, ranks, seed) == alone
    assert (
        global_batches(folder, split, batch_size, ranks, seed, len(alone) // 2)
        == alone[len(alone) // 2 :]
    )


def grouped_split(folder, sizes, block_rows):
    """Writes two shards with groups of these sizes. The rows of every fifth group have none."""
    numbers = np.arange(1, len(sizes) + 1)
    groups = np.repeat(np.where(numbers % 5, numbers, 0), sizes)
    rows = pa.record_batch({"n": np.arange(len(groups)), "group": groups})
    cut, shards = sum(sizes[: len(sizes) // 2]), []
    for number, part in enumerate(filter(len, [rows[:cut], rows[cut:]])):
        blocks = in_blocks([part], rows.schema, block_rows, grouped=True)
        shards.append(write_shard(str(folder), "train", number, rows.schema, blocks))
    return SplitInfo(len(groups), 0, 0, block_rows, shards, max(sizes)), groups


def global_groups(folder, split, batch_size, ranks, seed, start=0):
    """Returns each step's groups, as the loss gets them."""
    loaders = (Loader(str(folder.parent), split, batch_size, r, ranks, True) for r in range(ranks))
    steps, sizes = [], set()
    for parts in zip(*(each.read(seed, start) for each in loaders), strict=True):
        by_number = {}
        for part in parts:
            sizes.add(len(part.table))
            assert part.groups.max() < ranks * len(part.table)
            for number, n in zip(part.groups[part.real], part.column("n")[part.real], strict=True):
                by_number.setdefault(number, []).append(int(n))
        steps.append(list(by_number.values()))
    assert len(sizes) == 1
    return steps


@pytest.mark.parametrize("seed", range(24))
def test_a_step_has_the_same_whole_groups_on_any_ranks_from_any_start(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(loader, "OVERLAPS_IN_LANE", 1)  # so that small batches have several lanes
    monkeypatch.setattr(loader, "MAX_GROUP_ROWS", 12)
    draw = np.random.default_rng(seed)
    sizes = draw.integers(1, draw.choice([2, 6, 13, 40]), draw.choice([1, 3, 40, 150])).tolist()
    batch_size, ranks = int(draw.choice([7, 30, 61, 200])), int(draw.integers(2, 6))
    split, groups = grouped_split(tmp_path, sizes, 14)
    alone = global_groups(tmp_path, split, batch_size, 1, (seed, 0))
    found = [group for step in alone for group in step]
    assert sorted(n for group in found for n in group) == list(range(len(groups)))
    for group in found:
        (name,) = set(groups[group])
        size = sizes[name - 1] if name else 1
        assert len(group) == size or size > min(12, batch_size) or len(sizes) == 1
    assert global_groups(tmp_path, split, batch_size, ranks, (seed, 0)) == alone
    middle = len(alone) // 2
    assert global_groups(tmp_path, split, batch_size, ranks, (seed, 0), middle) == alone[middle:]


def test_each_epoch_puts_other_groups_together(tmp_path):
    split, _ = grouped_split(tmp_path, [5] * 400, 500)
    first, second = (
        {group[0] for group in global_groups(tmp_path, split, 250, 1, (0, epoch))[0]}
        for epoch in (0, 1)
    )
    assert len(first & second) < 0.7 * len(first)


def test_an_id_that_a_group_shares_is_hidden_in_all_its_rows_or_in_none():
    groups, ids = np.arange(200).repeat(10), np.arange(2000, dtype=np.int32)
    rows = pa.record_batch({"ids:user": ids // 10 + 5, "ids:item": ids + 5})
    rows = hiding.hidden(rows, {"user": 0.3, "item": 0.3}, 0, groups, grouped=True)
    users, items = ((each.to_numpy() == UNKNOWN).reshape(200, 10).sum(1) for each in rows.columns)
    assert set(users) == {0, 10} and 2 < users.mean() < 4
    assert items.max() < 10 and 2.5 < items.mean() < 3.5


def test_files_of_10_10_and_1_rows_on_two_ranks(tmp_path):
    batches = global_batches(tmp_path, split_of(tmp_path, [10, 10, 1], 4), 4, 2, (0, 0))
    assert [len(batch) for batch in batches] == [4, 4, 4, 4, 4, 1]
    assert sorted(n for batch in batches for n in batch) == list(range(21))


def test_epochs_and_seeds_give_other_batches(tmp_path):
    split = split_of(tmp_path, [2000, 2000], 50)
    first = [
        set(global_batches(tmp_path, split, 200, 1, seed)[0]) for seed in [(0, 0), (0, 1), (1, 0)]
    ]
    assert len(first[0] & first[1]) < 70 and len(first[0] & first[2]) < 70


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_a_rank_reads_its_share(tmp_path, monkeypatch, ranks):
    split, read = split_of(tmp_path, [9000, 9100, 8900], 100), []
    block = ShardReader.block
    monkeypatch.setattr(
        ShardReader, "block", lambda file, number: read.append(number) or block(file, number)
    )
    for rank in range(ranks):
        read.clear()
        list(Loader(str(tmp_path), split, 2048, rank, ranks).read((0, 0)))
        assert 270 / ranks <= len(read) < 1.35 * 270 / ranks


@pytest.mark.parametrize("is_compiled", [True, False])
@pytest.mark.parametrize("seed", range(8))
def test_lists_and_bags_follow_their_rows(tmp_path, monkeypatch, is_compiled, seed):
    if not is_compiled:
        monkeypatch.setattr("xdeepfm.model.native.build.library", lambda name: None)
    draw = np.random.default_rng(seed)
    count, block_rows, batch_size = draw.integers(1, [3000, 200, 300]).tolist()
    lists = [draw.integers(0, 99, draw.choice([0, 1, 2, 5, 40])).tolist() for _ in range(count)]
    table = pa.table(
        {
            "n": np.arange(count),
            "label": draw.integers(0, 2, count, np.int8),
            "ids:a.b": pa.array(lists, pa.list_(pa.int32())),
            "weights:a.b": pa.array(
                [[v / 4 for v in own] for own in lists], pa.list_(pa.float32())
            ),
            "ids:empty": pa.array([[]] * count, pa.list_(pa.int32())),
            "ids:c": draw.integers(0, 99, count, np.int32),
            "value:c": draw.random(count, np.float32),
        }
    )
    pq.write_table(table, tmp_path / "0", block_rows)
    split, fields = (
        SplitInfo(count, 0, 0, block_rows, [ShardFile("0", count)]),
        ["c", "empty", "a.b"],
    )
    for rank in range(3):
        for rows in Loader(str(tmp_path), split, batch_size, rank, 3).read(
            (seed, 0), 0, ["value:c"]
        ):
            expected = table.drop_columns("value:c").take(rows.table["n"]).combine_chunks()
            rows.table.validate(full=True)
            assert rows.table.to_pydict() == expected.to_pydict()
            sent = CompactBags.of(rows.rows, InputLayout(fields, {"a.b": 3}, {}), pinned=False)
            found, table_rows = sent.to("cpu", False), expected.to_batches()[0]
            bags = joined([bags_of(table_rows, fields), places_of(table_rows, "a.b", 3)])
            assert found.values().tolist() == bags.ids.tolist()
            assert found.weights().tolist() == bags.weights.tolist()
            assert found.lengths().tolist() == bags.lengths.flatten().tolist()
            assert found.length_per_key() == bags.lengths.sum(1).tolist()
            # Only `a.b` has weights, and `c` has no lengths.
            weights = len(table_rows["weights:a.b"].flatten())
            assert sent.nbytes == 4 * (len(bags.ids) + weights + 5 * len(table_rows))


def test_batches_keep_their_order_and_a_failure_arrives_in_its_turn():
    def job(number):
        time.sleep(0.01 * (number % 3 == 0))
        return 1 / (9 - number)

    batches = prefetched((functools.partial(job, n) for n in range(20)), lambda seconds: None)
    assert list(itertools.islice(batches, 9)) == [1 / (9 - n) for n in range(9)]
    with pytest.raises(ZeroDivisionError):
        next(batches)
