"""The Scorer's and the server's times, promotions under load, and what smaller tables cost."""

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import latency
import numpy as np
from harness import SAME_FOR_ALL, Verdict, hardware, verdict
from models import files_of
from rigs.server import CLIENTS, add_version, server, under_promotions

import xdeepfm
from xdeepfm.pipelines.artifacts.versions import Registry

PROMOTIONS, PASSES, LOAD_SECONDS = 20, 5, 1.5


def as_messages(requests: list[dict]) -> list[bytes]:
    head = b"POST /rank HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b"
    return [head % (len(body), body) for each in requests for body in [json.dumps(each).encode()]]


def by_column(request: dict) -> dict:
    rows = request["candidates"]
    return request | {"candidates": {name: [row[name] for row in rows] for name in rows[0]}}


class LightClient:
    """Sends prepared messages, so that it takes little from the server's cores."""

    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def seconds(self, message: bytes) -> float:
        start, answer = time.perf_counter(), b""
        self.socket.sendall(message)
        while not answer.endswith(b"}\n"):
            answer += self.socket.recv(2**16) or sys.exit("The server closed the connection.")
        assert answer.startswith(b"HTTP/1.1 200"), answer
        return time.perf_counter() - start


@contextlib.contextmanager
def on_one_core() -> Iterator[None]:
    """Holds this process, and those that it starts, to one core. An idle one is slow to wake."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def over_http(folder: Path) -> list[Verdict]:
    """The servers take turns of ten requests, so a change in the machine's speed hits them all."""
    latency.export_models(folder)
    earlier, variables = latency.release(folder)
    requests = latency.rankings(folder)
    rows, columns = as_messages(requests), as_messages(list(map(by_column, requests)))
    watching = f"--log-requests={folder}/requests", f"--shadow={folder}/criteo"
    with (
        on_one_core(),
        server(earlier / "criteo", "--threads=1", **variables) as (_, before),
        server(folder / "criteo", "--threads=1") as (_, today),
        server(folder / "criteo/model", "--threads=1", *watching) as (_, watched),
    ):
        cases = {
            latency.RELEASE: (LightClient(before), rows),
            "rows": (LightClient(today), rows),
            "columns": (LightClient(today), columns),
            "rows, with a log and a shadow": (LightClient(watched), rows),
        }
        seconds = {name: [] for name in cases}
        for start in PASSES * list(range(0, len(requests), 10)):
            for name, (client, messages) in cases.items():
                seconds[name] += map(client.seconds, messages[start : start + 10])
            time.sleep(0.15)  # for the shadow to finish
    for name, own in seconds.items():
        median, slow = 1e3 * np.percentile(own, [50, 99])
        print(f"  {name}: {median:.1f} ms, 99th percentile {slow:.1f} ms")
    shares = {
        name: np.median(own) / np.median(seconds[latency.RELEASE]) for name, own in seconds.items()
    }
    return [
        verdict(
            f"A ranking in {name}, as a share of {latency.RELEASE}'s time", shares[name], most=1 / 3
        )
        for name in ("rows", "columns")
    ]


def workers(folder: Path) -> list[Verdict]:
    latency.export_models(folder)
    messages = as_messages(latency.rankings(folder))

    def rate(port: int) -> float:
        def ask_all(client: LightClient) -> int:
            count = 0
            while time.perf_counter() < start + LOAD_SECONDS:
                client.seconds(messages[count % len(messages)])
                count += 1
            client.socket.close()
            return count

        clients, start = [LightClient(port) for _ in range(CLIENTS)], time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as threads:
            return sum(threads.map(ask_all, clients)) / (time.perf_counter() - start)

    with (
        server(folder / "criteo", "--threads=1") as (_, one),
        server(folder / "criteo/model", "--threads=1", "--workers=2") as (_, two),
    ):
        rates = np.array([(rate(one), rate(two)) for _ in range(2 * PASSES)])
    print("  one worker: {:.0f} rankings a second; two: {:.0f}".format(*np.median(rates, 0)))
    return [
        verdict(
            "Two workers' rate, as a multiple of one's",
            np.median(rates[:, 1] / rates[:, 0]),
            least=1.8,
        )
    ]


def promotions(folder: Path) -> list[Verdict]:
    latency.export_models(folder)
    words = [f"output={folder}/other", "seed=1", "train.epochs=1"]
    xdeepfm.run(xdeepfm.load_config(folder / "criteo.yaml", words))
    output = folder / "promoted"
    for name in ("criteo", "other"):
        add_version(output, name, folder / name)
    Registry(str(output)).make_current("criteo")
    with server(output, "--workers=2") as (_, port):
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
        verdict(
            "int8's size, as a multiple of float32's", sizes["int8"] / sizes["float32"], most=1 / 3
        ),
        verdict("int8's change in AUC", abs(aucs["int8"] - aucs["float32"]), most=0.0005),
    ]


def main() -> None:
    parts = {
        "scorer": latency.times,
        "server": over_http,
        "workers": workers,
        "promotions": promotions,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", default=list(parts), choices=parts)
    parser.add_argument("--data", type=Path, help="as for models.py; adds the smaller tables")
    parser.add_argument("--folder", type=Path, help="keeps the models there, for another run")
    arguments = parser.parse_args()
    os.environ.update(SAME_FOR_ALL, GLOO_SOCKET_IFNAME="lo")
    print(hardware(), flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        folder = (arguments.folder or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        found = [each for name in arguments.only for each in parts[name](folder)]
        found += smaller_tables(folder, arguments.data) if arguments.data else []
    sys.exit(not all(found))


if __name__ == "__main__":
    main()
