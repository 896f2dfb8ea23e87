"""Plans, saves and initial values, for models that are too large to make here."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import assert_same_weights
from torchrec.distributed import comm

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.pipelines.artifacts import tensors
from xdeepfm.pipelines.artifacts.checkpoint import CheckpointSet, Progress
from xdeepfm.pipelines.artifacts.tensors import TensorPart, TensorReader
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.features.hashing import hash_name
from xdeepfm.pipelines.runtime import memory
from xdeepfm.pipelines.storage.lock import Lock
from xdeepfm.pipelines.training import saver
from xdeepfm.pipelines.training.distributed import limits, sharding
from xdeepfm.pipelines.training.distributed.sizing import Cluster, SizedModel, describe
from xdeepfm.pipelines.training.optim import initial


def plan(*words, gpus=8):
    config = load_config("criteo_1tb", list(words))
    return describe(config, SizedModel.largest(config).place(Cluster(gpus, 8, 80e9, 2e12)))


BY_COLUMN = "train.sharding=column_wise", "train.deep.optimizer=adagrad"
FFM = "model.name=ffm", "model.dim=54", *(f"features.C{n}.max_size=99" for n in range(1, 27))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (FFM, r"2,052 wide on a GPU.*column_wise on 2 GPUs"),
        (["model.dim=1024"], "It does not fit. The tables"),
        (["model.dim=1024", *BY_COLUMN], "It does not fit. The tables"),
        ([f"model.cin.layers={[4096] * 32}"], "It does not fit. The towers.*largest is cin"),
    ],
)
def test_what_gpus_could_not_run_is_refused_at_planning(words, message):
    with pytest.raises(UserError, match=message):
        plan(*words)


def test_a_batch_that_fbgemm_cannot_number_is_refused():
    features = {f"f{n}": {"hash_buckets": 9} for n in range(256)}
    tree = {"features": features, "model": {"name": "lr"}, "train": {"batch_size": 2**23}}
    with pytest.raises(UserError, match="256 lookups for each of 8,388,608 rows"):
        SizedModel.largest(load_config(tree)).place(Cluster(1, 8, 8e13, 2e12))


def test_a_wide_table_may_be_cut_by_column():
    assert "column_wise" in plan(*FFM, *BY_COLUMN)


def test_towers_that_cannot_fit_are_refused_before_they_are_made(train_here, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "rank_bytes", lambda topology: 20e9)
    with pytest.raises(UserError, match=r"The towers.* take [\d,.]+ GB"):
        train_here(tmp_path, f"model.cin.layers={[4096] * 32}")


def test_more_fields_bring_no_more_proposals(monkeypatch):
    counts, propose = [], sharding._proposals
    monkeypatch.setattr(
        sharding, "_proposals", lambda t: counts.append(len(list(propose(t)))) or propose(t)
    )
    for fields in (20, 80):
        features = {f"f{n}": {"hash_buckets": 10 * 3 ** (n % 9)} for n in range(fields)}
        SizedModel.largest(load_config({"features": features})).place(Cluster(4, 2, 80e9, 2e12))
    assert counts[0] == counts[1] < 50


@pytest.mark.parametrize("cores", [1, 5])
def test_initial_values_are_the_first_releases_on_any_cores_and_shards(monkeypatch, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores))
    size, table = (20_000, 6), torch.zeros(20_000, 6)
    for rows in (slice(0, 5000), slice(5000, 20_000)):
        for columns in (slice(0, 4), slice(4, 6)):
            initial.randomise(
                "t", TensorPart(table[rows, columns], (rows.start, columns.start), size), 0.5, 7
            )
    streams = (np.random.default_rng([7, hash_name("t"), at]) for at in range(0, 20_000, 4096))
    expected = np.concatenate([each.standard_normal((4096, 6), np.float32) for each in streams])
    expected[1] = 0
    np.testing.assert_array_equal(table, expected[:20_000] / 2)


@pytest.fixture
def saving(one_rank, tmp_path):
    with Lock(str(tmp_path)) as lock:
        options = load_config({"features": {"a": {}}}).train.checkpoint
        yield saver.CheckpointSaver(CheckpointSet(str(tmp_path)), {}, options, one_rank, lock)


@pytest.mark.parametrize("has_room", [True, False])
def test_a_save_has_the_values_of_its_own_step(saving, monkeypatch, has_room):
    may_write, write, values = threading.Event(), tensors.write_tensors, torch.ones(9, 3)
    monkeypatch.setattr(saver, "free_host_bytes", lambda: 10**9 if has_room else 0)
    monkeypatch.setattr(
        tensors, "write_tensors", lambda *a: (may_write.wait(30 if has_room else 0.3), write(*a))
    )
    saving.save([("t", TensorPart.whole(values))], Progress(step=1), also=lambda: None)
    values.zero_()
    if has_room:  # training has gone on, and is not stopped for another save meanwhile
        saving.options.minutes = 1e-9
        assert not saving.checkpoint_set.steps() and not saving.is_overdue()
    may_write.set()
    saving.wait_on_all_ranks()
    (checkpoint,) = saving.checkpoint_set.checkpoints()
    TensorReader(checkpoint.url).load([("t", TensorPart.whole(values))])
    assert values.eq(1).all() and not checkpoint.damaged()


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_weights_that_are_not_finite_make_no_checkpoint(saving, value):
    saving.save(
        [("t", TensorPart.whole(torch.tensor([1, value, 2])))], Progress(1), also=lambda: None
    )
    with pytest.raises(JobError, match="t is no longer finite"):
        saving.wait_on_all_ranks()
    assert not saving.checkpoint_set.checkpoints()


@pytest.mark.parametrize(
    ("line", "folder", "limit", "stat"),
    [
        ("0::/pod/box", "pod", "memory.max", "anon 300\nfile 500\nshmem 100\nanon_thp 7\n"),
        ("4:memory:/a", "memory", "memory.limit_in_bytes", "total_rss 400\ntotal_cache 9\n"),
    ],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, line, folder, limit, stat):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / limit).write_text("1000\n")
    (tmp_path / folder / "memory.stat").write_text(stat)
    (tmp_path / "own").write_text(f"3:cpu:/\n{line}\n")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "PROCESS_CGROUPS", tmp_path / "own")
    assert (memory.host_bytes(), memory.free_host_bytes()) == (1000, 600)


@pytest.mark.parametrize("optimizer", ["adagrad", "rowwise_adagrad", "sgd"])
def test_the_c_kernels_train_as_fbgemm_and_arrow_do(train_here, tmp_path, monkeypatch, optimizer):
    words = [f"train.deep.optimizer={optimizer}", "train.deep.features.item.l2=0.01"]
    words += ["train.deep.eps=1e-8"] if optimizer == "sgd" else []
    train_here(tmp_path / "compiled", *words)
    monkeypatch.setattr("xdeepfm.model.native.build.library", lambda name: None)
    train_here(tmp_path / "plain", *words)
    assert_same_weights(tmp_path / "compiled", tmp_path / "plain")


@pytest.mark.parametrize(
    ("needs", "fits"),
    [
        ([("a", 500, 1000), ("a", 10, 1000)], True),  # twice the larger shard would not fit
        ([("a", 590, 1000), ("a", 20, 1000)], False),  # the small shard's rank waits too
        ([("a", 500, 1000), ("b", 500, 1000)], True),
        ([("a", 10, 1000), ("b", 500, 800)], False),
    ],
)
def test_all_ranks_copy_or_all_wait_for_the_disk(needs, fits, monkeypatch):
    everyones = [saver.CopyNeed(*need) for need in needs]
    for own in everyones:
        monkeypatch.setattr("socket.gethostname", lambda own=own: own.machine)
        monkeypatch.setattr(saver, "free_host_bytes", lambda own=own: own.free)

        def gather(value, group, own=own):
            return [value if each is own else each for each in everyones]

        ranks = SimpleNamespace(device=torch.device("cpu"), background=None, gather=gather)
        assert saver.CheckpointSaver(None, {}, None, ranks, None)._has_room(own.size) == fits


def test_torchrecs_node_groups_get_the_timeout(train_here, tmp_path):
    groups = comm.intra_and_cross_node_pg()  # as a table that is cut over one node's ranks does
    train_here(tmp_path, "train.timeout=77", "train.epochs=1")
    for group in groups:
        assert group._get_backend(torch.device("cpu")).options._timeout.total_seconds() == 77


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job", "job/memory.events"), ("4:memory:/job", "memory/memory.oom_control")],
)
def test_the_kernels_kills_for_memory_are_counted(line, file, tmp_path, monkeypatch):
    (tmp_path / "own").write_text(line)
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "PROCESS_CGROUPS", tmp_path / "own")
    assert memory.oom_kills() == 0
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).write_text("oom 9\noom_kill_disable 0\noom_kill 2\n")
    assert memory.oom_kills() == 2
