"""Models reach their AUC on the demo and on real sets, and find the effects that were planted."""

import itertools
import json
import re
import sys

import pytest
from pyarrow import parquet
from rigs.histories import matching_log
from sklearn.metrics import roc_auc_score
from support import (
    SHARED,
    command,
    probabilities,
    read_csv,
)

from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.preprocess import demo_log
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.training import stages

needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="the real data sets are not here")


def auc_of(output):
    return json.loads((output / "metrics.json").read_text())["test"]["auc"]


def test_the_demo_from_raw_rows_to_predictions(tmp_path):
    done = command("xdeepfm", "run", "demo", cwd=tmp_path)
    output = tmp_path / "runs/demo"
    assert done.stderr == "" and "2 CPU ranks" in done.stdout
    lines = done.stdout.splitlines()
    epochs = sum(line.startswith("epoch") for line in lines)
    assert epochs <= 8 and len(lines) - epochs < 13
    rows = read_csv(output / "generated/test.csv")
    labels = [int(row["clicked"]) for row in rows]
    assert (
        auc_of(output)
        > roc_auc_score(labels, [float(row["true_probability"]) for row in rows]) - 0.03
    )

    script = (
        "import sys; sys.modules.update(pyspark=None, torchrec=None, fbgemm_gpu=None);"
        "from xdeepfm.jobs.cli import main; sys.exit(main())"
    )
    command(
        sys.executable,
        "-c",
        script,
        "predict",
        output,
        output / "generated/test.csv",
        tmp_path / "p.csv",
    )
    assert roc_auc_score(labels, probabilities(tmp_path / "p.csv")) == pytest.approx(
        auc_of(output), abs=1e-5
    )

    report = (output / "report.html").read_text()
    planted = {
        frozenset(pair)
        for names in demo_log.SECOND_ORDER | demo_log.THIRD_ORDER
        for pair in itertools.combinations(names, 2)
    }
    for strongest in re.findall(r'class="strongest">(.*?)</p>', report, re.DOTALL):
        assert set(map(frozenset, re.findall(r"<b>(\w+) . (\w+)</b>", strongest))) == planted
    assert report.count('class="strongest"') == 2
    importance = report.partition('id="importance"')[2].partition("</table>")[0]
    assert re.findall(r'name">(\w+)', importance)[-1] == "browser"  # which has no effect

    before = auc_of(output)
    (output / "metrics.json").unlink()
    command("xdeepfm", "evaluate", output / "config.yaml", "train.nproc=1", cwd=tmp_path)
    assert auc_of(output) == pytest.approx(before, abs=1e-6)


@needs_shared
def test_adult(tmp_path):
    files = f"data.train={SHARED}/adult/adult.data", f"data.test={SHARED}/adult/adult.test"
    command("xdeepfm", "run", "adult", *files, f"output={tmp_path}", "train.epochs=4")
    assert auc_of(tmp_path) > 0.92
    assert StoredDataset.read(f"{tmp_path}/dataset").rows == {
        "read": 48842,
        "written": 48842,
        "rejected": 0,
        "sampled_out": 0,
    }


@needs_shared
def test_bank_marketing_from_init_alone(tmp_path):
    text = command("xdeepfm", "init", SHARED / "bank/bank-full.csv", "--label", "y").stdout
    assert "is it known before the outcome?" in next(
        line for line in text.splitlines() if "duration" in line
    )
    (tmp_path / "my.yaml").write_text(text)
    command("xdeepfm", "run", "my.yaml", "train.epochs=3", cwd=tmp_path)
    assert auc_of(tmp_path / "runs/bank_full") > 0.91


def test_each_order_of_model_finds_its_effects_in_the_demo(one_rank, tmp_path):
    config = load_config("demo", [f"output={tmp_path}"])
    demo_log.write_log(config.output, config.data.generate)
    preprocess(config)
    auc = {}
    for name in ("lr", "fm", "cin", "xdeepfm"):
        settings = [f"output={tmp_path}", f"model.name={name}", "overwrite=true"]
        auc[name] = stages.train(load_config("demo", settings), one_rank)["test"]["auc"]
    rows = demo_log.split_log(config.data.generate, "test")
    truth = roc_auc_score(rows["clicked"].to_numpy(), rows["true_probability"].to_numpy())
    print(auc, truth)
    assert auc["fm"] > auc["lr"] + 0.02
    assert min(auc["cin"], auc["xdeepfm"]) > (auc["fm"] + truth) / 2


def test_attention_finds_a_match_that_a_bag_does_not(one_rank, tmp_path):
    parquet.write_table(matching_log(60_000), tmp_path / "log.parquet")
    found = {}
    for kind, options in {
        "sequence": {"target": "item", "max_length": 30},
        "multi": {"share": "item", "pooling": "mean"},
    }.items():
        config = load_config({
            "output": tmp_path / kind, "train": {"epochs": 5},
            "data": {"format": "parquet", "train": tmp_path / "log.parquet"},
            "features": {"item": {}, "history": {"kind": kind, **options}},
        })  # fmt: skip
        preprocess(config)
        found[kind] = stages.train(config, one_rank)["test"]["auc"]
    assert found["sequence"] > 0.85 and found["multi"] < 0.7
