"""Runs in a process of its own, since Triton chooses its interpreter when it is imported."""

import itertools
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from xdeepfm.model import CIN
from xdeepfm.model.cin import gpu
from xdeepfm.pipelines.training.optim import triton_lazy

SHARED_BYTES = 99 * 1024  # the least that a block gets on any GPU from sm_80 on


def compare(device):
    torch.manual_seed(0)
    cases = [
        (9, [5], {}, None),
        (7, [140, 4], {"bias": True}, "top"),
        (11, [6, 20, 3], {}, "top_two"),
        (5, [36, 34, 6, 2], {"rank": 2}, None),
        (6, [8, 6, 4], {"activation": "tanh", "split_half": True}, None),
    ]
    if device == "cuda":
        cases += [(39, [200, 200, 200], {}, None), (39, [200, 200, 200, 20], {}, None)]
    for fields, sizes, options, order in cases:
        cin = CIN(fields, sizes, **options).to(device)
        x = torch.randn(45, fields, 3).to(device).requires_grad_()
        cin.kernels, inputs = gpu.KERNELS, [x, *cin.parameters()]
        found, expected = (
            [value, *torch.autograd.grad(value.square().sum(), inputs)]
            for value in (cin(x, order), cin.definition(x))
        )
        for a, b in zip(found, expected, strict=True):
            assert (a - b).norm() < (1e-5 if device == "cpu" else 1e-4) * b.norm(), (fields, sizes)
    print(len(cases), "agree")


def compiled_without_spills(kernel, constants, types, architecture, aligned, options=None):
    """A launch tells the compiler which arguments are multiples of 16. Tensors always are."""
    signature = {
        name: "constexpr" if name in constants else types(name) for name in kernel.arg_names
    }
    hints = {
        (at,): [["tt.divisibility", 16]]
        for at, (name, kind) in enumerate(signature.items())
        if kind.startswith("*") or name in aligned
    }
    source, target = (
        ASTSource(kernel, signature, constants, hints),
        GPUTarget("cuda", architecture, 32),
    )
    built = triton.compile(source, target, options)
    with tempfile.NamedTemporaryFile() as file:
        file.write(built.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    case = kernel.__name__, constants, architecture, aligned, usage
    assert re.search(r"STACK:0 .*LOCAL:0 ", usage), case
    assert built.metadata.shared <= SHARED_BYTES, case
    return built


def build():
    # Maps, products, and the rows of their two factors: the paper's size folded, its middle layer,
    # the narrow model, and the most that the kernels take.
    paper, *others = (
        (404, 820, 40, 40),
        (202, 8080, 202, 40),
        (18, 820, 40, 40),
        (256, 2**16, 256, 256),
    )
    forms = [
        (paper, "fp32", "high", ["n"]),
        (paper, "bf16", "high", ["n"]),
        (paper, "fp32", "highest", []),
    ]
    forms += [(shape, "fp32", "highest", ["n"]) for shape in (paper, *others)]
    kernels, count = (gpu.forward_kernel, gpu.weight_kernel, gpu.input_kernel), 0
    for kernel, architecture, form in itertools.product(kernels, (80, 90), forms):
        shape, dtype, precision, aligned = form
        torch.set_float32_matmul_precision(precision)
        types = {"left": "*i64", "right": "*i64", "sums": "*fp32"}
        types |= dict.fromkeys(["n", "a_rows", "b_rows"], "i32")
        built = compiled_without_spills(
            kernel,
            gpu.constants(kernel, *shape),
            lambda name, t=types, d=dtype: t.get(name, f"*{d}"),
            architecture,
            aligned,
            gpu.LAUNCH,
        )
        assert "mma" in built.asm["ptx"]
        count += 1

    types = {"looked_up": "*i64", "shards": "*i64", "missed": "*i32", "last_step": "*i32"}
    types |= dict.fromkeys(["count", "step", "averaged_to"], "i32")
    types |= dict.fromkeys(["power", "lr", "eps"], "fp32")
    for architecture, width in itertools.product((80, 90), (4, 128)):
        for kernel, own in (
            (triton_lazy.visit_kernel, {"AVERAGES": True}),
            (triton_lazy.shrink_kernel, {"SQUARES": width}),
        ):
            constants = triton_lazy.constants(width) | own
            compiled_without_spills(
                kernel, constants, lambda name: types.get(name, "*fp32"), architecture, []
            )
            count += 1
    print(count, "built")


{"compare": compare, "build": build}[sys.argv[1]](*sys.argv[2:])
