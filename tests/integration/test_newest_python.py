"""The job on the newest supported Python, whose files must also open on the one that runs this."""

import shutil

import numpy as np
import yaml
from stored.logs import FEATURES, click_rows
from support import BIN, ROOT, command, environment, probabilities, write_csv

from xdeepfm import Scorer

NEWEST = ROOT / ".venv-newest" / "bin"


def test_a_run_trains_resumes_and_scores_and_its_checkpoint_opens_here(tmp_path):
    assert NEWEST.exists(), f"There is no {NEWEST}. `make test-integration` makes it."
    assert command(NEWEST / "python", "--version").stdout.startswith("Python 3.13.")
    rows = click_rows(200, day=1)
    write_csv(tmp_path / "rows.csv", rows)
    config = {
        "output": "newest",
        "data": {"train": write_csv(tmp_path / "log.csv", click_rows(3000)), "label": "clicked"},
        "features": FEATURES,
        "dataset": {"url": "dataset"},
        # A ReLU, and AdaGrad with a small eps, would magnify differences in rounding.
        "model": {"dnn": {"layers": [16], "activation": "silu"}, "cin": {"layers": [6, 4]}},
        "train": {"device": "cpu", "batch_size": 200, "deep": {"eps": 1e-3}, "wide": {"eps": 1e-3}},
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))

    def xdeepfm(folder, *words):
        env = environment(PYTHONPATH=str(ROOT / ".package"))
        env["PATH"] = f"{folder}:{env['PATH']}"
        return command(folder / "xdeepfm", *words, env=env, cwd=tmp_path).stdout

    xdeepfm(NEWEST, "run", "config.yaml", "train.epochs=1")
    after_one_epoch = Scorer(str(tmp_path / "newest")).score(rows)
    shutil.copytree(tmp_path / "newest", tmp_path / "here")
    for folder, output in ((NEWEST, "newest"), (BIN, "here")):
        resumed = xdeepfm(folder, "run", "config.yaml", "train.epochs=2", f"output={output}")
        assert "Continuing from step" in resumed
    xdeepfm(NEWEST, "predict", "newest", "rows.csv", "scores.csv")

    scores = probabilities(tmp_path / "scores.csv")
    assert np.abs(scores - after_one_epoch).max() > 0.01
    for output in ("newest", "here"):
        found = Scorer(str(tmp_path / output)).score(rows)
        np.testing.assert_allclose(found, scores, rtol=0, atol=1e-5, equal_nan=False)
