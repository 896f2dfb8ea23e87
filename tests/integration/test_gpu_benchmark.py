"""The GPU benchmark runs at its tiny size on a CPU, without Java and without the peers."""

import os
import re
import subprocess
import sys

import pytest
from support import ROOT


def benchmark(*arguments: str) -> subprocess.CompletedProcess[str]:
    """Runs it where no GPU is visible and where Spark could not start."""
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "JAVA_HOME": "/nonexistent"}
    command = [sys.executable, ROOT / "benchmarks" / "gpu.py", *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


def figure(pattern: str, text: str) -> float:
    """Returns the number that stands in the place of the pattern's `#`."""
    found = re.search(pattern.replace("#", r"([\d,.]+)"), text)
    assert found, f"{pattern!r} is not in:\n{text}"
    return float(found[1].replace(",", ""))


def test_the_tiny_size_prints_every_figure_of_every_case():
    done = benchmark("--size", "tiny", "--seconds", "900")
    assert done.returncode == 0, done.stdout + done.stderr
    header, *sections, _ = done.stdout.split("\n\n")
    assert re.search(r"torch \d.*torchrec \d.*fbgemm-gpu", header)
    assert "The peers are not timed" in header

    cases = {re.match(r".* \((\w+)\)", text)[1]: text for text in sections}
    assert list(cases) == ["paper", "narrow", "criteo_1tb", "dlrm"]
    for text in cases.values():
        assert figure("From memory: # rows/s", text) > 0
        assert figure("From Parquet: # rows/s", text) > 0
        assert 0 <= figure("Waiting for data: #%", text) <= 100
        # Operators nest, so their sum would pass 100% where their union does not.
        assert 0 < figure("CPU busy: #%", text) <= 100
        costs = [float(cost) for cost in re.findall(r"([\d.]+) ms  \S", text)]
        assert len(costs) == 8 and costs == sorted(costs, reverse=True) and costs[-1] > 0
    for name in ("criteo_1tb", "dlrm"):  # the tiny size divides the tables by 512
        assert figure("# GB of tables", cases[name]) * 512 == pytest.approx(15, rel=0.03)


def test_a_case_that_overruns_the_budget_is_reported_as_cut():
    done = benchmark("--size", "tiny", "--case", "narrow", "--seconds", "0")
    assert done.returncode == 1
    assert "(narrow)\n  xdeepfm was cut" in done.stdout


def test_the_full_size_is_refused_without_a_gpu():
    done = benchmark()
    assert done.returncode == 1
    assert "needs a GPU" in done.stderr and not done.stdout
