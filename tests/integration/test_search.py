"""`xdeepfm sweep` with a budget, through torchrun."""

from support import read_csv

from xdeepfm.jobs import cli
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.experiments import search


def test_a_poor_trial_stops_early_and_stays_stopped(clicks, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(search, "LEAST_FINISHED", 1)
    fixed = ["model.name=lr", "train.epochs=3", "train.monitor=logloss", "dataset.url=null"]
    fixed += ["train.wide.lr=1e-7"]  # Only the numeric features learn.
    rate = load_config(clicks.config, fixed).train.dense.lr
    words = ["sweep", clicks.config, f"output={tmp_path}", *fixed, f"train.dense.lr=1e-7,{rate}"]
    assert cli.main([*words, "--trials", "2"]) == 0
    best, poor = rows = read_csv(tmp_path / "results.csv")
    assert (best["stopped_early"], poor["stopped_early"]) == ("False", "True")
    assert "Trial 2 was stopped at epoch 2" in capfd.readouterr().out
    assert (tmp_path / best["folder"] / "model").exists() and (tmp_path / "factors.png").exists()

    assert cli.main([*words, "--trials", "3"]) == 0
    shown = capfd.readouterr().out
    assert "Training" not in shown and "No untried setting is left" in shown
    assert read_csv(tmp_path / "results.csv") == rows
