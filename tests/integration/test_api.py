"""The Python API, as a notebook uses it."""

import datetime
import json
import logging
import os
import pty
import signal
import subprocess
import sys
import termios
from pathlib import Path

import pytest
from rigs.days import DATES
from support import (
    BIN,
    assert_same_weights,
    command,
    environment,
    read_csv,
    write_csv,
)

import xdeepfm

IN_A_KERNEL = """
import json, sys
from jupyter_client.manager import run_kernel

shown = []
def note(message):
    shown.append(message["content"].get("text") or "".join(message["content"].get("traceback", [])))

with run_kernel() as kernel:
    for cell in json.loads(sys.argv[1]):
        reply = kernel.execute_interactive(cell, output_hook=note, timeout=500)
        assert reply["content"]["status"] == "ok", "".join(shown)
print("".join(shown))
"""


def test_two_runs_on_two_ranks_in_one_notebook_kernel(clicks, trained, tmp_path):
    """Spark starts and stops twice too, and an error in between leaves the kernel running."""
    cells = [
        f"import xdeepfm; source = {clicks.config!r}",
        "def run(name): return xdeepfm.run(xdeepfm.load_config(source, "
        "[f'output={name}', 'dataset.url=null', 'train.nproc=2']))",
        "first = run('a')",
        "try: xdeepfm.train(xdeepfm.load_config(source, ['output=c', 'train.precision=tf32']))\n"
        "except xdeepfm.UserError as error: print('Caught:', error)",
        "second = run('b')",
        "assert first.metrics == second.metrics and first.dataset.rows == second.dataset.rows",
    ]
    shown = command(sys.executable, "-c", IN_A_KERNEL, json.dumps(cells), cwd=tmp_path).stdout
    assert shown.count("on 2 CPU ranks") == shown.count("The report is at") == 2, shown
    assert "Caught: " in shown and "tf32 needs GPUs" in shown
    assert_same_weights(tmp_path / "b", trained)


def test_each_stage_gives_a_typed_result_and_leaves_the_process_as_it_was(
    clicks, spark, tmp_path, caplog
):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    options = spark.conf.getAll
    config = {"base": clicks.config, "output": tmp_path, "dataset": {"url": None}}
    config["features"] = {"row": {"min_count": 1}}

    dataset = xdeepfm.preprocess(config, spark=spark)
    assert dataset == xdeepfm.PreprocessResult(
        str(tmp_path / "dataset"), clicks.dataset.rows, {"train": 2503, "valid": 401, "test": 603}
    )
    trained = xdeepfm.train(config)
    assert "row is nearly unique" in caplog.text  # a rank's warning
    assert isinstance(trained, xdeepfm.TrainResult) and trained.metrics["test"]["rows"] == 603
    assert xdeepfm.evaluate(config) == trained
    exported = xdeepfm.export(config)
    assert f"{trained.metrics['test']['auc']:.4f}" in Path(exported.report).read_text()
    assert len(xdeepfm.Scorer(exported.model).score(read_csv(clicks.test))) == 603

    assert spark.range(3).count() == 3 and spark.conf.getAll == options
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers
    assert logging.getLogger("xdeepfm").handlers == []


def test_retraining(spark, tmp_path):
    """On the first day the slot decides the label, and on the second nothing does."""
    for date, label in zip(DATES, (lambda n: n % 2, lambda n: n // 2 % 2), strict=False):
        rows = [{"label": label(n), "slot": n % 2} for n in range(2000)]
        write_csv(tmp_path / f"{date}.csv", rows)
    config = {
        "output": f"{tmp_path}/out",
        "data": {"train": f"{tmp_path}/{{date}}.csv"},
        "features": {"slot": {}},
        "model": {"name": "lr"},
        "train": {"epochs": 1, "batch_size": 100, "device": "cpu"},
    }

    planned = xdeepfm.retrain(config, DATES[0], stage="check")
    assert (planned.promoted, planned.current, planned.gate) == (False, None, None)
    done = xdeepfm.retrain(config, datetime.date.fromisoformat(DATES[0]), spark=spark)
    assert done.promoted and done.version == done.current == planned.version
    assert done.gate["candidate"]["auc"] == 1
    assert xdeepfm.retrain(config, DATES[0]) == done

    for date, status, message in (
        (DATES[1], 3, "labels may be broken"),
        (DATES[2], 2, "does not exist"),
        ("1.3.2026", 2, "not a date"),
    ):
        with pytest.raises(xdeepfm.UserError, match=message) as raised:
            xdeepfm.retrain(config, date)
        assert raised.value.status == status


def test_a_terminal_gets_a_bar(clicks, tmp_path):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (30, 100))
    words = [
        BIN / "xdeepfm",
        "train",
        clicks.config,
        f"output={tmp_path}",
        "train.batch_size=50",
        "train.epochs=1",
    ]
    subprocess.run(words, stdout=terminal, env=environment(), check=True)
    shown = os.read(screen, 2**16).decode()
    assert "\repoch 1" in shown and "/51" in shown and "valid AUC" in shown
