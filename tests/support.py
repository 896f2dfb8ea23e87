"""What several test files need."""

import contextlib
import csv
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from rigs.kills import tensors
from rigs.processes import kill_tree
from rigs.spark_classes import JAVA_OPTIONS

from xdeepfm.pipelines import readers as reading
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.dataset_files import vocabulary_parts
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.readers.files import list_files
from xdeepfm.pipelines.readers.records import ColumnRequest

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
SHARED = ROOT.parent / "shared" / "data"
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "SPARK_LOCAL_IP": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
    "SPARK_SUBMIT_OPTS": JAVA_OPTIONS,
}


def config_of(**tree):
    return load_config(tree)


def environment(**more):
    """Without the variables that the test process's own Spark and ranks have set."""
    own = ("PYSPARK_", "SPARK_", "RANK", "LOCAL_", "WORLD_SIZE", "MASTER_")
    kept = {key: value for key, value in os.environ.items() if not key.startswith(own)}
    return {**kept, **LOOPBACK, "PATH": f"{BIN}:{os.environ['PATH']}", **more}


def rigs_environment(**more):
    """Returns the variables of a process that imports from tests/rigs."""
    return environment(PYTHONPATH=str(ROOT / "tests"), **more)


def command(*words, status=0, env=None, cwd=None):
    words = [str(word) for word in words]
    done = subprocess.run(
        words, capture_output=True, text=True, env=env or environment(), cwd=cwd, timeout=600
    )
    assert done.returncode == status, f"{' '.join(words)}\n{done.stdout}\n{done.stderr}"
    return done


def job_warnings(done):
    """What a command wrote to stderr, but for its verdict on a model that was barely trained."""
    return [line for line in done.stderr.splitlines() if not line.startswith("Warning: The model ")]


def torchrun(ranks, *words):
    return [
        BIN / "torchrun",
        f"--nproc-per-node={ranks}",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        *words,
    ]


def train_all(ranks, config, runs, **variables):
    """Each run is a list of overrides. They share one launch."""
    words = torchrun(ranks, "-m", "rigs.many_runs", config, json.dumps(runs))
    return command(*words, env=rigs_environment(**variables))


def write_csv(path, rows, **options):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), **options)
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def read_raw(path, data, names):
    """A file's runs of rows, over all its pieces."""
    wanted = ColumnRequest(dict.fromkeys(names, "a test"), data.label)
    file_splits = [
        file_split
        for file in list_files([str(path)], "a test")
        for file_split in reading.file_splits(file, data)
    ]
    return [
        records for file_split in file_splits for records in reading.read(file_split, data, wanted)
    ]


def read_split(url, split):
    shards = StoredDataset.read(str(url)).splits[split].shards
    return pa.concat_tables(pq.read_table(Path(url) / shard.path) for shard in shards)


def read_vocabulary(url):
    """(count, id) by table and value"""
    parts = vocabulary_parts(StoredDataset.read(str(url)), ["table", "value", "count", "id"])
    rows = [row for part in parts for row in part.to_pylist()]
    return {(row["table"], row["value"]): (row["count"], row["id"]) for row in rows}


def assert_same_weights(found, expected, exact=False):
    tolerance = {"rtol": 0, "atol": 0} if exact else {"rtol": 1e-3, "atol": 2e-5}
    torch.testing.assert_close(tensors(found), tensors(expected), **tolerance)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def contents(folder):
    """Returns the content of every file, by its path within the folder."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def probabilities(path):
    return np.array([float(row["probability"] or "nan") for row in read_csv(path)])


def read_csv(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.05)
    return found


@contextlib.contextmanager
def running(words, log, env=None, cwd=None):
    """A process that writes to a log, and that ends with the block, as do its children."""
    with open(log, "a") as file:
        child = subprocess.Popen(
            [str(word) for word in words],
            stdout=file,
            stderr=file,
            env=env or environment(),
            cwd=cwd,
        )
    try:
        yield child
    finally:
        if child.poll() is None:
            kill_tree(child.pid)
        child.wait()


def program(name):
    """CI installs every program, so there a missing one is a failure."""
    path = shutil.which(name, path=f"{ROOT}/.tools/bin:{os.environ['PATH']}:/usr/sbin")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"{name} is not installed; see .ci/run"
        )
    return path


needs_root = pytest.mark.skipif(
    os.geteuid() != 0, reason="only root can make namespaces and mounts"
)
