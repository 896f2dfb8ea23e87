"""Starts `xdeepfm serve`, asks it, and switches its model under load."""

import contextlib
import http.client
import itertools
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

import xdeepfm
from rigs.processes import kill_tree
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.scoring.server.metrics import Metrics
from xdeepfm.pipelines.scoring.server.reloading import CurrentModel
from xdeepfm.pipelines.scoring.server.statistics import Statistics

CLIENTS = 4


class Client:
    """It keeps one connection open."""

    def __init__(self, port: int, token: str | None = None) -> None:
        self.connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}

    def ask(self, path: str, body: object = None) -> tuple[int, dict | str]:
        content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        self.connection.request("GET" if body is None else "POST", path, content, self.headers)
        return self.answer()

    def answer(self) -> tuple[int, dict | str]:
        response = self.connection.getresponse()
        self.request_id = response.getheader("X-Request-Id")
        text, is_json = response.read().decode(), "json" in response.getheader("Content-Type")
        return response.status, json.loads(text) if is_json else text


@contextlib.contextmanager
def server(output: Path, *words: str, **variables: str) -> Iterator[tuple[subprocess.Popen, int]]:
    """`xdeepfm serve` on a free port. Its messages go to a log beside the output."""
    command = [sys.executable, "-m", "xdeepfm.jobs.cli", "serve", output, "--port=0", *words]
    log = Path(f"{output}.log")
    with log.open("w") as file:
        child = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | variables)
    try:
        while "Listening on" not in (shown := log.read_text()):
            assert child.poll() is None, log.read_text()
            time.sleep(0.05)
        yield child, int(shown.partition("Listening on")[2].split()[0].rpartition(":")[2])
    finally:
        if child.poll() is None:
            kill_tree(child.pid)
        child.wait()


def by_name_and_labels(families) -> dict[tuple[str, ...], float]:
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
    }


def samples(client: Client) -> dict[tuple[str, ...], float]:
    return by_name_and_labels(text_string_to_metric_families(client.ask("/metrics")[1]))


def metrics_of(current: CurrentModel) -> dict[tuple[str, ...], float]:
    """What a server would export for a model that is followed in this process."""
    own = Statistics(is_load_failing=current.is_failing, model=current.model.state())
    return by_name_and_labels(Metrics([own]).collect())


def add_version(output: Path, name: str, run: Path) -> None:
    shutil.copytree(run / "model", output / "versions" / name / "model")


def under_promotions(output: Path, port: int, request: dict, count: int) -> Counter:
    """Switches between the output's versions while clients rank. Counts the answers by kind."""
    registry, done = Registry(str(output)), threading.Event()
    names = sorted(path.name for path in (output / "versions").iterdir())
    expected = {
        name: [each.probability for each in xdeepfm.Scorer(registry.folder(name)).rank(**request)]
        for name in names
    }
    assert not np.allclose(*list(expected.values())[:2], atol=1e-4)

    def keep_asking() -> Counter:
        client, body, found = Client(port), json.dumps(request).encode(), Counter()
        while not done.is_set():
            status, answer = client.ask("/rank", body)
            if status != 200:
                found["failed"] += 1
                continue
            given = [each["probability"] for each in answer["ranking"]]
            is_whole = np.allclose(given, expected[answer["version"]], rtol=0, atol=1e-6)
            found[answer["version"] if is_whole else "mixed"] += 1
        return found

    with ThreadPoolExecutor(CLIENTS) as clients:
        asking, watcher = [clients.submit(keep_asking) for _ in range(CLIENTS)], Client(port)
        try:
            first = names.index(registry.current_name()) + 1
            for name in itertools.islice(itertools.cycle(names), first, first + count):
                registry.make_current(name)
                deadline = time.monotonic() + 60
                while watcher.ask("/ready")[1]["version"] != name:
                    assert time.monotonic() < deadline, f"{name} was never served"
                    time.sleep(0.05)
        finally:
            done.set()
        return sum((each.result() for each in asking), Counter())
