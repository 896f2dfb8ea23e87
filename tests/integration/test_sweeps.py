"""`xdeepfm sweep`, through torchrun."""

import json

from support import (
    read_csv,
)

from xdeepfm.jobs import cli
from xdeepfm.pipelines.config import load_config


def auc_of(output):
    return json.loads((output / "metrics.json").read_text())["test"]["auc"]


def test_a_sweep_shares_datasets_and_resumes(clicks, tmp_path, capfd):
    words = [
        "sweep",
        clicks.config,
        f"output={tmp_path}",
        "dataset.url=null",
        "train.epochs=1",
        "model.name=lr",
        "dataset.min_count=1,5",
    ]
    assert cli.main(words) == 0
    (first, second), datasets = (
        sorted((tmp_path / "runs").iterdir()),
        list((tmp_path / "dataset").glob("*/manifest.json")),
    )
    (second / "metrics.json").unlink()  # as if interrupted
    capfd.readouterr()
    assert cli.main(words) == 0
    shown = capfd.readouterr().out
    assert shown.count("already finished") == 1 and "Reading" not in shown and len(datasets) == 2
    rows = read_csv(tmp_path / "results.csv")
    assert sorted(float(row["test_auc"]) for row in rows) == sorted(map(auc_of, (first, second)))
    assert (
        float(rows[0]["valid_auc"]) >= float(rows[1]["valid_auc"])
        and (tmp_path / "results.png").stat().st_size
    )
    assert cli.main(["compare", str(clicks.test), str(tmp_path / rows[0]["folder"])]) == 0


def test_part_of_a_grid_trains_nothing_again_and_the_table_keeps_all(clicks, tmp_path, capfd):
    words = ["sweep", clicks.config, f"output={tmp_path}", "dataset.url=null", "train.epochs=1"]
    assert cli.main([*words, "model.name=lr,fm", "sweep=[{seed: [0]}]"]) == 0
    whole = read_csv(tmp_path / "results.csv")
    capfd.readouterr()
    assert cli.main([*words, "model.name=lr", "sweep=[{seed: [0]}]"]) == 0
    assert "Training" not in capfd.readouterr().out and read_csv(tmp_path / "results.csv") == whole

    assert cli.main([*words, "model.name=lr", "train.wide.lr=0.5", "sweep=[{seed: [0]}]"]) == 0
    found = {
        (row["model.name"], row["train.wide.lr"]) for row in read_csv(tmp_path / "results.csv")
    }
    defaults = {
        (name, str(load_config(clicks.config, [f"model.name={name}"]).train.wide.lr))
        for name in ("lr", "fm")
    }
    assert found == {*defaults, ("lr", "0.5")}
