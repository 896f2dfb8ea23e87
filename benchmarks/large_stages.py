"""The stages of the large benchmark. Each runs the product's own commands, as a user would.

The log is the second day of a retraining folder. A short first day gives the gate a current
version. A stage returns what it has found out, as JSON.
"""

import contextlib
import importlib.util
import json
import math
import multiprocessing
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import large_log
import numpy as np
import pyarrow.parquet as pq
from large_meter import folder_bytes
from rigs.processes import descendants, kill_tree
from rigs.server import Client

import xdeepfm.jobs
from xdeepfm.pipelines.artifacts.checkpoint import CheckpointSet
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.versions import Registry

FIRST_DATE, DATE = "2026-01-05", "2026-01-06"
EXECUTORS = NODES = 2
BATCH_ROWS, VALID, TEST = 8192, 0.005, 0.02
GATE_ROWS, FRESH_ROWS = 50_000, 200_000
REQUESTS, REQUEST_ROWS = 20, 100
SAVED_AFTER = 0.55  # this share of the epoch, so that there is one checkpoint before the last
KILLED_AFTER = 0.1  # an executor has finished this many tasks for each file of the log
POLL_SECONDS, PROGRESS_SECONDS = 0.05, 60
_OWN_LINE = re.compile(
    r"(Training|Tables|Continuing|The save|epoch|test:|Error|Promoted|  cand|  curr)"
)
Facts = dict[str, Any]


@dataclass
class Run:
    """The folder of the benchmark at one size."""

    folder: Path
    rows: int
    first_day_rows: int

    def __post_init__(self) -> None:
        self.config, self.scratch = self.folder / "config.yaml", self.folder / "scratch"
        self.registry = Registry(str(self.folder / "output"))

    @property
    def candidate(self) -> Path:
        return Path(self.registry.folder(self.registry.day(DATE).plan.name))

    def dataset(self) -> StoredDataset:
        return self.registry.dataset(self.candidate.name)

    def fresh_rows(self) -> large_log.Rows:
        """Draws rows that are in neither day's log."""
        return large_log.draw_rows(np.random.default_rng([2, 0]), min(self.rows, FRESH_ROWS))

    def write_config(self) -> None:
        batch = min(BATCH_ROWS, self.rows // 60)
        steps = math.ceil(SAVED_AFTER * self.rows / batch)
        default_l2 = {"l2": None}  # the preset's penalty is for a small sample
        tree = {
            "base": "criteo",
            "output": self.registry.output,
            "data": {
                "train": f"{self.folder}/log/{{date}}/*.tsv.zst",
                "split": {"valid": VALID, "test": TEST},
            },
            "dataset": {"min_count": 1},
            "model": {"dim": 12, "cin": {"layers": [8]}, "dnn": {"layers": [32], "dropout": 0}},
            "train": {
                "device": "cpu",
                "epochs": 1,
                "sharding": "table_wise",  # on CPUs, data-parallel tables take longer
                "batch_size": batch,
                "hide_ids": 0,  # so that every row leaves a trace, which the audit looks for
                "deep": {"lr": 0.05, **default_l2},
                "wide": {"lr": 0.05, **default_l2},
                "checkpoint": {"steps": steps, "minutes": None, "keep": 1},
            },
            "retrain": {"gate": {"rows": GATE_ROWS}},
        }
        self.config.write_text(json.dumps(tree, indent=2))

    def environment(self) -> dict[str, str]:
        inherited = ("PYSPARK_", "SPARK_", "RANK", "LOCAL_", "WORLD_SIZE", "MASTER_")
        return {key: text for key, text in os.environ.items() if not key.startswith(inherited)} | {
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "PYSPARK_PYTHON": sys.executable,
            "SPARK_HOME": str(_spark_home()),
            "SPARK_LOCAL_DIRS": str(self.scratch),
            "SPARK_LOCAL_IP": "127.0.0.1",
            "SPARK_MASTER_OPTS": "-Dspark.master.rest.enabled=false",
            "TMPDIR": str(self.scratch),
        }

    @contextlib.contextmanager
    def started(self, name: str, *words: object) -> Iterator["Process"]:
        """Starts a command, which ends with the block, as do its children."""
        process = Process(self.folder / "messages" / f"{name}.log", words, self.environment())
        try:
            yield process
        finally:
            process.kill()

    def xdeepfm(self, name: str, *words: object) -> None:
        with self.started(name, *_XDEEPFM, *words) as process:
            process.finish()


_XDEEPFM = sys.executable, "-m", "xdeepfm.jobs.cli"


class Process:
    """A command that writes to a log."""

    def __init__(self, log: Path, words: tuple[object, ...], environment: dict[str, str]) -> None:
        self.log, self._shown = log, 0
        log.parent.mkdir(exist_ok=True)
        with log.open("w") as file:
            self.child = subprocess.Popen(
                list(map(str, words)), stdout=file, stderr=file, env=environment, cwd=log.parent
            )

    def text(self) -> str:
        return self.log.read_text(errors="replace")

    def follow(self, until: Callable[[], object], *others: "Process") -> bool:
        """Shows the main messages until a condition holds, or returns False if the command ends.

        It raises an error if this command or one of the others fails.
        """
        while not until():
            statuses = {process: process.child.poll() for process in (self, *others)}
            lines = self.text().split("\n")[:-1]
            for line in filter(_OWN_LINE.match, lines[self._shown :]):
                print(f"  {line}", flush=True)
            self._shown = len(lines)
            for process, status in statuses.items():
                if status:
                    sys.exit(f"{process.text()[-4000:]}\nStatus {status}: see {process.log}")
            if statuses[self] == 0:
                return False
            time.sleep(POLL_SECONDS * (1 + len(lines) // 100))
        return True

    def finish(self, *others: "Process") -> None:
        self.follow(lambda: False, *others)

    def kill(self) -> None:
        if self.child.poll() is None:
            kill_tree(self.child.pid)
        self.child.wait()


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    """Calls a function in a process of its own, so that this one stays small."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _spark_home() -> Path:
    return Path(importlib.util.find_spec("pyspark").origin).parent


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def generate(run: Run) -> Facts:
    return in_new_process(large_log.generate, run.folder / "log" / DATE, run.rows)


def first_day(run: Run) -> Facts:
    """Promotes a small model, with which the gate will compare the large one."""
    if run.first_day_rows:
        in_new_process(large_log.generate, run.folder / "log" / FIRST_DATE, run.first_day_rows, 1)
        small = "train.batch_size=512", "data.split.valid=0.1", "data.split.test=0.1"
        run.xdeepfm("first-day", "retrain", run.config, *small, "--date", FIRST_DATE)
    return {"rows": run.first_day_rows}


def check(run: Run) -> Facts:
    """The day is accepted although it is far larger than the first, and starts cold."""
    words = "--date", DATE, "--stage", "check", "--accept", "--rebuild"
    run.xdeepfm("check", "retrain", run.config, *words)
    return {}


@contextlib.contextmanager
def _cluster(run: Run) -> Iterator[tuple[str, Process]]:
    """Starts a standalone master and a worker, and yields the master's address and the worker."""
    spark_class, port = _spark_home() / "bin/spark-class", _free_port()
    address, loopback = f"spark://127.0.0.1:{port}", ("--host", "127.0.0.1", "--webui-port", 0)
    master = "org.apache.spark.deploy.master.Master", *loopback, "--port", port
    worker = "org.apache.spark.deploy.worker.Worker", *loopback, "--cores", EXECUTORS
    worker += "--memory", f"{2 * EXECUTORS}g", "--work-dir", run.folder / "messages/executors"
    shutil.rmtree(worker[-1], ignore_errors=True)
    with run.started("spark-master", spark_class, *master) as first:
        first.follow(lambda: "ALIVE" in first.text())
        with run.started("spark-worker", spark_class, *worker, address) as second:
            yield address, second


class _Executors:
    """Follows the executors' own logs, which name each task as it starts and as it ends."""

    def __init__(self, run: Run, worker: Process) -> None:
        self.folder, self.worker = run.folder / "messages/executors", worker
        self.killed: Facts | None = None
        self._enough = max(2, round(KILLED_AFTER * run.rows / large_log.FILE_ROWS))
        self._next_line = time.monotonic() + PROGRESS_SECONDS

    def watch(self) -> None:
        if self.killed is None:
            self._kill_one_at_work()
        if time.monotonic() > self._next_line:
            self._next_line += PROGRESS_SECONDS
            stages = [stage for own in self._tasks("Finished").values() for stage in own]
            last = max(stages, default=0)
            print(f"  {stages.count(last)} tasks of Spark's stage {last} are done", flush=True)

    def _tasks(self, state: str) -> dict[str, list[int]]:
        """Returns the stage of each task that has reached a state, by executor."""
        pattern = rf"{state} task \S+ in stage (\d+)"
        return {
            log.parent.name: list(map(int, re.findall(pattern, log.read_text(errors="replace"))))
            for log in self.folder.glob("*/*/stderr")
        }

    def _kill_one_at_work(self) -> None:
        started = self._tasks("Running")
        for executor, finished in self._tasks("Finished").items():
            is_due = self._enough <= len(finished) < len(started.get(executor, []))
            if is_due and (pid := self._process_of(executor)):
                kill_tree(pid)
                self.killed = {"finished_tasks": len(finished), "stage": started[executor][-1]}
                print(f"  Killed executor {executor} after {len(finished)} tasks.", flush=True)
                return

    def _process_of(self, executor: str) -> int | None:
        for pid in descendants(self.worker.child.pid):
            with contextlib.suppress(OSError):
                if f"--executor-id\0{executor}\0" in Path(f"/proc/{pid}/cmdline").read_text():
                    return pid
        return None


def preprocess(run: Run) -> Facts:
    """An executor is killed in the middle of a task, and takes its finished tasks' output along."""
    properties = {
        "driver.host": "127.0.0.1",
        "driver.memory": "2g",
        "executor.cores": 1,
        "executor.memory": "2g",
        "ui.enabled": "false",
    }
    options = [f"--conf=spark.{key}={value}" for key, value in properties.items()]
    job = Path(xdeepfm.jobs.__file__).with_name("retrain.py")
    words = *options, job, run.config, "--date", DATE, "--stage", "preprocess"
    with _cluster(run) as (address, worker):
        submit, executors = _spark_home() / "bin/spark-submit", _Executors(run, worker)
        with run.started("preprocess", submit, f"--master={address}", *words) as driver:
            driver.follow(executors.watch, worker)
    return {
        "killed": executors.killed,
        "lost_executors": len(set(re.findall(r"Lost executor (\d+)", driver.text()))),
        "dataset_bytes": folder_bytes(Path(run.dataset().url)),
    }


@contextlib.contextmanager
def _nodes(run: Run, name: str) -> Iterator[list[Process]]:
    """Starts torchrun once for each node. The first has rank 0, which writes the messages."""
    launcher = sys.executable, "-m", "xdeepfm.jobs.torchrun", f"--nnodes={NODES}"
    meeting = "--master-addr=127.0.0.1", f"--master-port={_free_port()}", "--local-addr=127.0.0.1"
    job = "-m", "xdeepfm.jobs.retrain", run.config, "--date", DATE, "--stage", "train"
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                run.started(f"{name}-{node}", *launcher, *meeting, f"--node-rank={node}", *job)
            )
            for node in range(NODES)
        ]


def train(run: Run) -> Facts:
    """A node is killed after the first checkpoint. The job fails, and is then started again."""
    checkpoints, facts = CheckpointSet(str(run.candidate)), {}
    if not checkpoints.checkpoints():  # or else this stage is being continued
        with _nodes(run, "train") as (first, second):
            first.follow(checkpoints.checkpoints, second)
            second.kill()
            killed_at = time.monotonic()
            print("  Killed the second node.", flush=True)
            first.child.wait()
            facts["noticed_seconds"] = time.monotonic() - killed_at
    with _nodes(run, "resumed") as (first, second):
        started = time.monotonic()
        first.follow(lambda: "Continuing from" in first.text(), second)
        facts["restart_seconds"] = time.monotonic() - started
        first.finish(second)
        second.finish()
    resumed, last = (
        re.search(r"Continuing from step ([\d,]+)", first.text()),
        checkpoints.steps()[0],
    )
    return facts | {
        "resumed_step": int(resumed[1].replace(",", "")) if resumed else None,
        "last_step": last,
        "checkpoint_bytes": folder_bytes(Path(checkpoints.url(last))),
    }


def export(run: Run) -> Facts:
    run.xdeepfm("export", "export", run.candidate / "config.yaml")
    return {"bundle_bytes": folder_bytes(run.candidate / "model")}


def gate(run: Run) -> Facts:
    run.xdeepfm("gate", "retrain", run.config, "--date", DATE, "--stage", "gate")
    verdict = run.registry.current().gate
    return {
        "is_promoted": run.registry.current_name() == run.candidate.name,
        "rows": verdict["candidate"]["rows"],
        "candidate_auc": verdict["candidate"]["auc"],
        "current_auc": verdict["current"] and verdict["current"]["auc"],
    }


def _auc(labels: np.ndarray, scores: np.ndarray) -> float:
    negatives, positives = np.sort(scores[labels == 0]), scores[labels == 1]
    below = sum(np.searchsorted(negatives, positives, side).mean() for side in ("left", "right"))
    return float(below / 2 / len(negatives))


def _offline_scores(run: Run) -> np.ndarray:
    return pq.read_table(run.folder / "scores.parquet")["probability"].to_numpy()


def predict(run: Run) -> Facts:
    """Scores new rows, beside their true probabilities and the best model with no interactions."""
    rows, path = run.fresh_rows(), run.folder / "fresh.tsv"
    path.write_bytes(large_log.as_text(rows.table))
    run.xdeepfm("predict", "predict", run.registry.output, path, run.folder / "scores.parquet")
    additive = large_log.best_additive(rows)
    scores = {"model": _offline_scores(run), "true": rows.log_odds, "additive": additive}
    return {
        f"{name}_auc": _auc(rows.table["label"].to_numpy(), own) for name, own in scores.items()
    }


def serve(run: Run) -> Facts:
    rows = run.fresh_rows().table.drop_columns("label")[: REQUESTS * REQUEST_ROWS].to_pylist()
    port, started, scores, seconds = _free_port(), time.monotonic(), [], []
    words = "serve", run.registry.output, "--host=127.0.0.1", f"--port={port}"
    with run.started("serve", *_XDEEPFM, *words) as server:
        server.follow(lambda: "Listening on" in server.text())
        client = Client(port)
        server.follow(lambda: client.ask("/ready")[0] == 200)
        ready_seconds = time.monotonic() - started
        for start in range(0, len(rows), REQUEST_ROWS):
            asked = time.monotonic()
            status, answer = client.ask("/score", {"rows": rows[start : start + REQUEST_ROWS]})
            seconds.append(time.monotonic() - asked)
            if status != 200 or answer["version"] != run.candidate.name:
                sys.exit(f"The server answered with status {status}: {answer}")
            scores += answer["probability"]
        time.sleep(1.5)  # so that its memory and disk are sampled once more
    return {
        "ready_seconds": ready_seconds,
        "request_seconds": float(np.median(seconds)),
        "largest_difference": float(np.abs(scores - _offline_scores(run)[: len(rows)]).max()),
    }
