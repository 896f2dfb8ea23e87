"""The Triton kernels run in the interpreter, and compile for real GPUs."""

import sys

from support import ROOT, command, environment

CHECK = ROOT / "tests/rigs/triton_check.py"


def test_the_triton_kernels_equal_the_definition_in_the_interpreter():
    done = command(sys.executable, CHECK, "compare", "cpu", env=environment(TRITON_INTERPRET="1"))
    assert done.stdout == "5 agree\n"


def test_the_triton_kernels_compile_for_sm_80_and_sm_90_with_no_spills(tmp_path):
    done = command(sys.executable, CHECK, "build", env=environment(TRITON_CACHE_DIR=str(tmp_path)))
    assert done.stdout == "50 built\n"
