"""Runs in a process of its own, since Triton chooses its interpreter when it is imported."""

import itertools
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from xdeepfm.model import CIN
from xdeepfm.model.cin import gpu

SHARED_BYTES = 99 * 1024  # the least that a block gets on any GPU from sm_80 on


def interpret():
    torch.manual_seed(0)
    cases = [
        (9, [5], {}, None),
        (7, [140, 4], {"bias": True}, "top"),
        (11, [6, 20, 3], {}, "top_two"),
        (5, [36, 34, 6, 2], {"rank": 2}, None),
        (6, [8, 6, 4], {"activation": "tanh", "split_half": True}, None),
    ]
    for fields, sizes, options, order in cases:
        cin, x = CIN(fields, sizes, **options), torch.randn(45, fields, 3, requires_grad=True)
        cin.kernels, inputs = gpu.KERNELS, [x, *cin.parameters()]
        found, expected = (
            [value, *torch.autograd.grad(value.square().sum(), inputs)]
            for value in (cin(x, order), cin.definition(x))
        )
        for a, b in zip(found, expected, strict=True):
            assert (a - b).norm() < 1e-5 * b.norm(), (fields, sizes)
    print(len(cases), "agree")


def build():
    kernels = (gpu.forward_kernel, gpu.weight_kernel, gpu.input_kernel)
    forms = [("fp32", "highest"), ("fp32", "high"), ("bf16", "high")]
    cases = list(itertools.product(kernels, (80, 90), forms))
    for kernel, architecture, (dtype, precision) in cases:
        torch.set_float32_matmul_precision(precision)
        constants = gpu.constants(kernel, 404, 820, 40, 40)  # the paper's size, folded
        types = {"left": "*i64", "right": "*i64", "sums": "*fp32"}
        types |= dict.fromkeys(["n", "a_rows", "b_rows"], "i32")
        types |= dict.fromkeys(constants, "constexpr")
        signature = {name: types.get(name, f"*{dtype}") for name in kernel.arg_names}
        built = triton.compile(
            ASTSource(kernel, signature, constants), GPUTarget("cuda", architecture, 32)
        )
        assert built.asm["cubin"] and "mma" in built.asm["ptx"]
        assert built.metadata.shared <= SHARED_BYTES, (kernel, dtype, built.metadata.shared)
    print(len(cases), "built")


{"interpret": interpret, "build": build}[sys.argv[1]]()
