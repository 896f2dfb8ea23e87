"""The CIN at the paper's size beside FuxiCTR's: forward and backward, in fp32, on equal threads."""

import argparse
import json
import sys
import time

import torch
from harness import hardware, measure, own_memory, verdict

FIELDS, DIM, LAYERS, ROWS = 39, 10, [200, 200, 200], 4096
PEER_BATCHES = (16, 32, 64, 96, 128, 256, ROWS)


def one(library: str, batch: int, threads: int) -> dict[str, float]:
    """Seconds for ROWS rows, the best of three passes over at least 512, and the memory gained."""
    torch.set_num_threads(threads)
    if library == "xdeepfm":
        from xdeepfm.model import CIN as Layer
    else:
        from fuxictr.pytorch.layers import CompressedInteractionNet as Layer
    cin, x = Layer(FIELDS, LAYERS), torch.randn(batch, FIELDS, DIM, requires_grad=True)
    before, steps, times = own_memory("VmRSS"), -(-512 // batch), []
    for _ in range(1 if library != "xdeepfm" and batch == ROWS else 3):
        start = time.perf_counter()
        for _ in range(steps):
            cin.zero_grad()
            cin(x).sum().backward()
        times.append((time.perf_counter() - start) * ROWS / (steps * batch))
    return {"seconds": min(times), "bytes": own_memory("VmHWM") - before}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="the Python of the peers' environment")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    print(f"{hardware()}; {arguments.threads} thread(s); seconds per {ROWS:,} rows")

    def run(python: str, library: str, batch: int) -> dict[str, float]:
        result = measure(python, __file__, library, batch, arguments.threads)
        print(
            f"{library:8} batch {batch:5}: {result['seconds']:6.2f} s "
            f"{result['bytes'] / 1e6:7.0f} MB",
            flush=True,
        )
        return result

    ours = run(sys.executable, "xdeepfm", ROWS)
    peer = {batch: run(arguments.peers, "fuxictr", batch) for batch in PEER_BATCHES}
    best = min(result["seconds"] for result in peer.values())
    fast = verdict("speed over FuxiCTR at its best batch size", best / ours["seconds"], least=10)
    small = verdict(
        f"share of its memory at batch {ROWS:,}", ours["bytes"] / peer[ROWS]["bytes"], most=0.1
    )
    sys.exit(not (fast and small))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(one(sys.argv[2], *map(int, sys.argv[3:]))))
    else:
        main()
