"""The two journeys that `make test` keeps: one through Spark, and one through torchrun."""

import json

import pytest
from sklearn.metrics import roc_auc_score
from support import assert_same_weights, command, probabilities, read_csv, read_split

from xdeepfm.jobs import cli
from xdeepfm.pipelines.artifacts.dataset import SPLITS, StoredDataset


def test_spark_builds_the_dataset_that_one_process_does(clicks, tmp_path):
    words = [f"output={tmp_path}", "dataset.url=null", "spark.master=local[2]"]
    assert "with Spark" in command("xdeepfm", "preprocess", clicks.config, *words).stdout
    built = StoredDataset.read(f"{tmp_path}/dataset")
    assert (built.rows, built.fields) == (clicks.dataset.rows, clicks.dataset.fields)
    for split in SPLITS:
        assert read_split(built.url, split).equals(read_split(clicks.url, split))


def test_two_ranks_train_and_export_the_model_that_one_does(clicks, trained, tmp_path):
    output, scores = tmp_path / "run", tmp_path / "scores.csv"
    words = [f"output={output}", "train.nproc=2", "train.sharding=row_wise"]
    assert "2 CPU ranks" in command("xdeepfm", "run", clicks.config, *words).stdout
    assert_same_weights(output, trained)

    assert cli.main(["predict", str(output), clicks.test, str(scores)]) == 0
    rows = read_csv(clicks.test)
    labels, weights = ([int(row[key]) for row in rows] for key in ("clicked", "weight"))
    auc = roc_auc_score(labels, probabilities(scores), sample_weight=weights)
    reported = json.loads((output / "metrics.json").read_text())["test"]["auc"]
    assert reported == pytest.approx(auc, abs=1e-5)
