"""The Scorer's and the server's times, promotions under load, and what smaller tables cost."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import latency
import numpy as np
from harness import SAME_FOR_ALL, Verdict, hardware, verdict
from models import files_of
from rigs.server import CLIENTS, Client, add_version, server, under_promotions

import xdeepfm
from xdeepfm.pipelines.artifacts.versions import Registry

PROMOTIONS, PASSES = 20, 5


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
    parts = {"scorer": latency.times, "server": over_http, "promotions": promotions}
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
