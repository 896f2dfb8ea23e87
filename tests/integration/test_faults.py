"""What a cluster does to a job."""

import os
import shutil
import signal

import numpy as np
import pytest
import torch
from rigs.kills import drill, tensors
from rigs.processes import descendants, kill_tree, listening_addresses
from support import BIN, command, environment, needs_root, running, wait_until

from xdeepfm.configs.errors import JobError
from xdeepfm.jobs import cli
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.checkpoint import CheckpointSet
from xdeepfm.pipelines.artifacts.tensors import TensorPart, write_tensors
from xdeepfm.pipelines.scoring.predictor import Predictor
from xdeepfm.pipelines.storage import lock
from xdeepfm.pipelines.storage.lock import Lock

LONG = [
    "train.nproc=2",
    "train.epochs=9999",
    "train.patience=9999",
    "train.batch_size=16",
    "train.checkpoint.steps=20",
]


def whole_steps(output):
    return [
        found.progress.step
        for found in CheckpointSet(str(output)).checkpoints()
        if not found.damaged()
    ]


def test_a_short_drill(clicks, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", environment())
    difference, _ = drill(tmp_path, [clicks.config, "train.batch_size=40"], kills=2, seed=0)
    assert difference == 0


def test_a_job_keeps_to_loopback_refuses_a_second_and_saves_on_sigterm(clicks, tmp_path, capfd):
    words = [
        "train",
        clicks.config,
        f"output={tmp_path}",
        *LONG,
        "train.checkpoint.steps=null",
        "train.batch_size=2",
    ]
    env = environment()
    del env["GLOO_SOCKET_IFNAME"]
    with running([BIN / "xdeepfm", *words], tmp_path / "log", env) as job:
        wait_until(lambda: "Training xdeepfm" in (tmp_path / "log").read_text())
        assert set(listening_addresses(job.pid)) == {"127.0.0.1"}
        assert cli.main(["run", *words[1:]]) == 1
        assert "Another job is working" in capfd.readouterr().err
        job.terminate()
        assert job.wait(30) == 1
    (step,) = whole_steps(tmp_path)
    assert f"saved at step {step}." in (tmp_path / "log").read_text().splitlines()[-1]


@pytest.mark.parametrize(
    ("fault", "message"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "cut off")]
)
def test_a_lost_peer_stops_the_rest(clicks, tmp_path, fault, message):
    with running(
        [BIN / "xdeepfm", "train", clicks.config, f"output={tmp_path}", *LONG, "train.timeout=8"],
        tmp_path / "log",
    ) as job:
        wait_until(lambda: CheckpointSet(str(tmp_path)).checkpoints())
        _, _, survivor, supervisor, lost = descendants(job.pid)
        os.kill(lost, fault)
        wait_until(lambda: not lock.is_running(survivor), 30)
        if fault == signal.SIGSTOP:
            kill_tree(supervisor)  # as torchrun would, after its shutdown timeout
        assert job.wait(45) == 1
    assert message in (tmp_path / "log").read_text().splitlines()[-1] and whole_steps(tmp_path)


def test_a_corrupt_shard_stops_all_ranks(clicks, trained_copy, tmp_path):
    dataset = shutil.copytree(clicks.url, tmp_path / "dataset")
    shard = dataset / clicks.dataset.splits["train"].shards[1].path
    content = bytearray(shard.read_bytes())
    content[100:104] = b"\xff\xfe\xfd\xfc"
    shard.write_bytes(content)
    done = command(
        "xdeepfm",
        "train",
        clicks.config,
        f"output={trained_copy}",
        f"dataset.url={dataset}",
        "train.nproc=2",
        "train.epochs=3",
        status=2,
    )
    assert f"{shard} is damaged" in done.stderr and whole_steps(trained_copy)[0] == 20


@pytest.fixture
def disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    command("mount", "-t", "tmpfs", "-o", "size=3m", "tmpfs", folder)
    yield folder
    command("umount", folder)


@needs_root
def test_a_full_disk_stops_all_ranks(clicks, disk):
    words = ["train", clicks.config, f"output={disk}", *LONG, "train.checkpoint.keep=99"]
    on_one_disk = environment(TMPDIR=str(disk))
    done = command("xdeepfm", *words, status=1, env=on_one_disk)
    message = done.stderr.splitlines()[-1]
    assert f"Cannot write {disk}/" in message and "No space left on device. Free" in message
    assert "Traceback" not in done.stderr and whole_steps(disk)


@needs_root
def test_a_large_tensor_names_the_full_disk(one_rank, disk):
    parts = [("table", TensorPart.whole(torch.ones(10**6, 2)))]
    with pytest.raises(JobError, match="No space left"), storage.writing(str(disk)):
        write_tensors(str(disk), parts, one_rank.background)


def test_a_silent_holder_loses_the_lock_and_is_fenced_off(tmp_path, monkeypatch):
    monkeypatch.setenv("XDEEPFM_LEASE_SECONDS", "0.5")
    monkeypatch.setattr(lock._Lease, "_beat", lambda self: None)
    with Lock(str(tmp_path)) as silent, Lock(str(tmp_path)) as successor:
        successor.check()
        with pytest.raises(JobError, match="Lost the lock"):
            silent.check()


def test_half_precision_tables_and_traffic(clicks, trained, tmp_path):
    options = ["train.table_dtype=float16", "train.communication=float16", "train.nproc=2"]
    command("xdeepfm", "run", clicks.config, f"output={tmp_path}", *options)
    found, expected = (Predictor(str(output)).tables["deep"] for output in (tmp_path, trained))
    assert 0 < np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)
    assert tensors(tmp_path)["tables/deep/item/weight"].dtype == torch.float16


def test_a_lock_that_failed_to_be_taken_is_not_held(tmp_path, monkeypatch):
    def fail(url):
        raise JobError("out of reach")

    monkeypatch.setenv("XDEEPFM_LEASE_SECONDS", "0.5")
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.05)
    for _ in range(2):
        with Lock(str(tmp_path)):
            pass
    with monkeypatch.context() as patch, pytest.raises(JobError, match="out of reach"):
        patch.setattr(lock.storage, "remove_file", fail)
        Lock(str(tmp_path)).acquire()
    with Lock(str(tmp_path)) as taken:
        taken.check()
