"""The Scorer's and the server's times, promotions under load, and what smaller tables cost."""

import argparse
import contextlib
import http.client
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import latency
import numpy as np
from harness import SAME_FOR_ALL, Verdict, hardware, verdict
from models import files_of

import xdeepfm
from xdeepfm.pipelines.artifacts.versions import Registry

PROMOTIONS, CLIENTS, PASSES = 20, 4, 5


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
        child.kill()
        child.wait()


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


def over_http(folder: Path) -> list[Verdict]:
    latency.export_models(folder)
    requests, scorer = latency.rankings(folder), xdeepfm.Scorer(folder / "criteo")
    bodies, direct, served = [json.dumps(each).encode() for each in requests], [], []
    with server(folder / "criteo") as (_, port):
        client = Client(port)
        for request, body in PASSES * list(zip(requests, bodies, strict=True)):
            start = time.perf_counter()
            scorer.rank(**request)
            middle = time.perf_counter()
            assert client.ask("/rank", body)[0] == 200
            direct.append(middle - start)
            served.append(time.perf_counter() - middle)

        def ask_all(_: int) -> None:
            own = Client(port)
            assert all(own.ask("/rank", body)[0] == 200 for body in 2 * bodies)

        start = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as clients:
            list(clients.map(ask_all, range(CLIENTS)))
        rate = 2 * CLIENTS * len(bodies) / (time.perf_counter() - start)
    print(
        f"  the Scorer: {np.median(direct) * 1e3:.1f} ms; the server: {np.median(served) * 1e3:.1f}"
        f" ms, 99th percentile {np.percentile(served, 99) * 1e3:.1f} ms; {rate:.0f} requests a "
        f"second from {CLIENTS} clients"
    )
    return [verdict("The server over the Scorer", np.median(served) / np.median(direct), most=1.5)]


def promotions(folder: Path) -> list[Verdict]:
    latency.export_models(folder)
    words = [f"output={folder}/other", "seed=1", "train.epochs=1"]
    xdeepfm.run(xdeepfm.load_config(folder / "criteo.yaml", words))
    output = folder / "promoted"
    for name in ("criteo", "other"):
        add_version(output, name, folder / name)
    Registry(str(output)).make_current("criteo")
    with server(output) as (_, port):
        found = under_promotions(output, port, latency.rankings(folder)[0], PROMOTIONS)
    print(f"  {found.total():,} requests: {dict(found)}")
    return [verdict("Requests failed or mixed", found["failed"] + found["mixed"], most=0)]


def smaller_tables(folder: Path, data: Path) -> list[Verdict]:
    """On the Criteo sample at width 16, by the test rows."""
    files, sizes, aucs = files_of(data, "criteo"), {}, {}
    tree = {"base": "criteo", "data": files, "output": f"{folder}/wide", "model": {"dim": 16}}
    for dtype in ("float32", "float16", "int8"):
        model = xdeepfm.run(tree | {"export": {"tables": dtype}}).model
        sizes[dtype] = next(Path(model).rglob("tables.safetensors")).stat().st_size
        result = folder / f"{dtype}.json"
        words = ["compare", files["test"], model, "--json", result]
        subprocess.run([sys.executable, "-m", "xdeepfm.jobs.cli", *words], check=True)
        aucs[dtype] = json.loads(result.read_text())["metrics"][0]["auc"]
        print(f"  {dtype}: {sizes[dtype]:,} bytes, test AUC {aucs[dtype]:.6f}")
    return [
        verdict("int8's size over float32's", sizes["int8"] / sizes["float32"], most=1 / 3),
        verdict("int8's change in AUC", abs(aucs["int8"] - aucs["float32"]), most=0.0005),
    ]


def main() -> None:
    parts = {"scorer": latency.beside_first_release, "server": over_http, "promotions": promotions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", default=list(parts), choices=parts)
    parser.add_argument("--data", type=Path, help="as for models.py; adds the smaller tables")
    arguments = parser.parse_args()
    os.environ.update(SAME_FOR_ALL, GLOO_SOCKET_IFNAME="lo")
    print(hardware(), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        found = [each for name in arguments.only for each in parts[name](Path(folder))]
        found += smaller_tables(Path(folder), arguments.data) if arguments.data else []
    sys.exit(not all(found))


if __name__ == "__main__":
    main()
