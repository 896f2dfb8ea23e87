"""A short form of benchmarks/faults.py."""

import sys

from support import ROOT, command


def test_no_fault_harms_the_current_model_or_a_rerun():
    done = command(sys.executable, ROOT / "benchmarks/faults.py", "--faults=24", "--real-kills=2")
    assert "faults that did harm: 0 " in done.stdout and "real kill" in done.stdout
