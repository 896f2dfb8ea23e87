"""The CIN at the paper's size, forward and backward.

With `--device cuda` it is timed against its own outer-product form, and needs only torch and
Triton:  PYTHONPATH=.package python benchmarks/cin.py --device cuda
"""

import argparse
import json
import math
import sys
from collections.abc import Callable

import peers
import torch
from harness import (
    BATCH,
    DIM,
    FIELDS,
    PAPER,
    Verdict,
    measure,
    own_memory,
    seconds_per_row,
    verdict,
)

PEER_BATCHES = (16, 32, 64, 128, 256)


def _step(layer: Callable, parameters: list, batch: int, device: str, halved: bool) -> Callable:
    x = torch.randn(batch, FIELDS, DIM, device=device, requires_grad=True)

    def step() -> None:
        with torch.autocast(device, torch.bfloat16, halved):
            total = layer(x).sum()
        torch.autograd.grad(total, [x, *parameters])[-1].sum().item()  # waits for a GPU

    return step


def _ours(relu: bool) -> torch.nn.Module:
    from xdeepfm.model import CIN

    return CIN(FIELDS, PAPER, activation="relu" if relu else "identity", split_half=relu)


def one(library: str, case: str, *batches: str) -> dict:
    """Seconds for BATCH rows at each batch size, and the memory gained."""
    cin = (
        peers.cin(library, case == "relu") if library in peers.LIBRARIES else _ours(case == "relu")
    )
    if case == "bfloat16":
        from xdeepfm.model.cin.tuning import proven_kernels

        with torch.autocast("cpu", torch.bfloat16):
            cin.kernels = proven_kernels(cin, BATCH, DIM)
    before, seconds = own_memory("VmRSS"), {}
    for batch in map(int, batches):
        step = _step(cin, list(cin.parameters()), batch, "cpu", case == "bfloat16")
        seconds[batch] = BATCH * seconds_per_row(step, batch)
    return {"seconds": seconds, "bytes": own_memory("VmHWM") - before}


def gemm_rate() -> dict:
    """The best GFLOP/s of MKL and oneDNN, over a few large squares."""
    from xdeepfm.model.layers.gemm import onednn_matmul

    def rate(product: Callable, size: int) -> float:
        a = torch.randn(size, size)
        return 2 * size**2 / seconds_per_row(lambda: product(a, a), size) / 1e9

    products = {"torch.mm": torch.mm, "oneDNN": onednn_matmul}
    return {name: max(rate(each, n) for n in (768, 1536, 2304)) for name, each in products.items()}


def _flops() -> float:
    """Counts the work of the fold, and of each monomial of the quartic once, without padding."""
    from xdeepfm.model.cin.folded import multiply_adds

    fold = multiply_adds([FIELDS + 1, *(maps + 2 for maps in PAPER[:-1])], 0)["quartic"]
    return 3 * 2 * (fold + BATCH * DIM * math.comb(FIELDS + 4, 4))


def on_cpu(peer_python: str) -> list[Verdict]:
    from xdeepfm.pipelines.training.precision import has_bfloat16

    def run(library: str, case: str, *batches: int, plain: bool = False) -> tuple[float, int]:
        python = peer_python if library in peers.LIBRARIES else sys.executable
        found = measure(python, __file__, library, case, *batches, CC="false" if plain else "cc")
        batch, seconds = min(found["seconds"].items(), key=lambda item: item[1])
        print(
            f"  CIN, {case}, {library}{' with no compiler' * plain}, batch {batch}: "
            f"{seconds:.3f} s for {BATCH:,} rows, {found['bytes'] / 1e6:,.0f} MB",
            flush=True,
        )
        return seconds, found["bytes"]

    peer = min(run(library, "float32", *PEER_BATCHES)[0] for library in peers.LIBRARIES)
    (ours, memory), full = run("xdeepfm", "float32", BATCH), run("fuxictr", "float32", BATCH)
    rates = measure(sys.executable, __file__, "gemm")["rates"]
    print(f"  GFLOP/s: the CIN {_flops() / ours / 1e9:.0f}, square products {rates}")
    run("xdeepfm", "float32", BATCH, plain=True)
    relu_peer, relu_full = run("deepctr", "relu", *PEER_BATCHES), run("deepctr", "relu", BATCH)
    relu = run("xdeepfm", "relu", BATCH)
    found = [
        verdict("CIN", min(peer, full[0]) / ours, least=35, speed=True),
        verdict("CIN, share of GEMM rate", _flops() / ours / 1e9 / max(rates.values()), least=0.75),
        verdict("CIN, share of memory", memory / full[1], most=0.1),
        verdict("CIN, ReLU", min(relu_peer[0], relu_full[0]) / relu[0], least=1.25, speed=True),
        verdict("CIN, ReLU, share of memory", relu[1] / relu_full[1], most=0.2),
    ]
    if not has_bfloat16(torch.device("cpu")):
        print("CIN, bfloat16: not timed, as this processor has no bfloat16")
        return found
    halved = run("xdeepfm", "bfloat16", BATCH)[0]
    return [*found, verdict("CIN, bfloat16", peer / halved, least=25, speed=True)]


def against_definition(device: str, batch: int) -> list[Verdict]:
    from xdeepfm.model.cin.kernels import TORCH
    from xdeepfm.model.cin.tuning import proven_kernels

    cin, found = _ours(False).to(device), []
    for precision in ("float32", "tf32", "bfloat16") if device == "cuda" else ("float32",):
        torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
        halved = precision == "bfloat16"
        with torch.autocast(device, torch.bfloat16, halved):
            cin.kernels = proven_kernels(cin, batch, DIM)
        slow, fast = (
            batch
            * seconds_per_row(_step(form, list(cin.parameters()), batch, device, halved), batch)
            for form in (cin.definition, cin)
        )
        kernels = "PyTorch's" if cin.kernels is TORCH else "fused"
        print(f"  {precision}: {slow * 1e3:.2f} ms against {fast * 1e3:.2f} on {kernels} kernels")
        found.append(
            verdict(
                f"CIN, as a multiple of its outer-product form, {precision}", slow / fast, least=10
            )
        )
    return found


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        torch.set_flush_denormal(True)
        print(json.dumps({"rates": gemm_rate()} if sys.argv[2] == "gemm" else one(*sys.argv[2:])))
    else:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
        parser.add_argument("--batch", type=int, default=BATCH)
        sys.exit(not all(against_definition(**vars(parser.parse_args()))))
