"""A short form of benchmarks/faults.py."""

import sys

from support import ROOT, command


def test_no_fault_harms_the_current_model_or_a_rerun():
    words = ["--faults=60", "--on-spark=3", "--jvm-kills=1"]  # each local step gets a fault
    done = command(sys.executable, ROOT / "benchmarks/faults.py", *words)
    assert "faults that did harm: 0 " in done.stdout and "kill with the JVM" in done.stdout
