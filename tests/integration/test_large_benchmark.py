"""A short form of benchmarks/large.py: a standalone cluster and two nodes, with a kill in each."""

import json
import sys

from rigs.spark_classes import JAVA_OPTIONS
from support import ROOT, command, environment

ROWS = 20_000


def test_a_log_becomes_a_served_model_although_an_executor_and_a_node_die(tmp_path):
    script = sys.executable, ROOT / "benchmarks/large.py"
    words = *script, tmp_path, f"--rows={ROWS}", "--first-day-rows=0"
    done = command(*words, env=environment(JAVA_TOOL_OPTIONS=JAVA_OPTIONS))
    assert "Executors lost: 1 " in done.stdout and "MISSED" not in done.stdout

    results = json.loads((tmp_path / str(ROWS) / "results.json").read_text())
    assert results["audit"]["rows"] == ROWS
    assert 0 < results["train"]["resumed_step"] < results["train"]["last_step"]
    assert results["train"]["memory_bytes"] > results["train"]["process_bytes"] > 0
    assert results["train"]["disk_bytes"] > results["train"]["checkpoint_bytes"] > 0
