"""The commands, as a user types them."""

import contextlib
import itertools
import json
import os
import pty
import re
import subprocess
import sys
import termios
import zipfile

import pytest
from sklearn.metrics import roc_auc_score
from support import (
    BIN,
    ROOT,
    SHARED,
    command,
    environment,
    probabilities,
    read_csv,
)

from xdeepfm.configs.errors import JobError
from xdeepfm.jobs import cli
from xdeepfm.pipelines import generate
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.io.extras import check_fbgemm

needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="the real data sets are not here")


def auc_of(output):
    return json.loads((output / "metrics.json").read_text())["test"]["auc"]


@pytest.mark.quality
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
        for names in generate.SECOND_ORDER | generate.THIRD_ORDER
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


@pytest.mark.quality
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


@pytest.mark.quality
@needs_shared
def test_bank_marketing_from_init_alone(tmp_path):
    text = command("xdeepfm", "init", SHARED / "bank/bank-full.csv", "--label", "y").stdout
    assert "is it known before the outcome?" in next(
        line for line in text.splitlines() if "duration" in line
    )
    (tmp_path / "my.yaml").write_text(text)
    command("xdeepfm", "run", "my.yaml", "train.epochs=3", cwd=tmp_path)
    assert auc_of(tmp_path / "runs/bank_full") > 0.91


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


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "train.epoch=1"], "Did you mean 'train.epochs'"),
        (["run", "data.train=nowhere.csv"], "data.train: nowhere.csv does not exist"),
        (
            ["run", "dataset.url=null", "data.label=click"],
            "has no column 'click', which data.label needs",
        ),
        (["run", "dataset.url=null", "data.label=weight"], "is not a binary label"),
        (["run", "dataset.min_count=3"], "dataset.min_count is 2 there and 3 here"),
        (
            ["train", "features.slot=null", "features.site.kind=categorical", "features.slot={}"],
            "features.site.kind",
        ),
        (["train", "data.valid=other.csv"], "data.valid"),
        (["train", "dataset.url=null"], "no finished dataset"),
        (["train", "model.name=gbdt_lr", "model.trees.count=7"], "trees are not fitted"),
        (["export"], "no validated checkpoint"),
    ],
)
def test_bad_input_gets_status_2_and_its_name(clicks, tmp_path, capfd, words, message):
    assert cli.main([words[0], clicks.config, f"output={tmp_path}", *words[1:]]) == 2
    error = capfd.readouterr().err
    assert message in error and "Traceback" not in error


def test_a_missing_java_gets_one_line(tmp_path):
    done = command(
        "xdeepfm",
        "preprocess",
        "demo",
        "data.generate=100",
        "spark.master=local",
        status=1,
        cwd=tmp_path,
        env=environment(JAVA_HOME=str(tmp_path)),
    )
    assert len(done.stderr.splitlines()) == 1 and "Install Java 17" in done.stderr


def test_the_wrong_fbgemm_gets_one_line(tmp_path, monkeypatch):
    for name in ("fbgemm_gpu", "fbgemm_gpu_cpu"):
        (tmp_path / f"{name}-1.8.0.dist-info").mkdir()
        (tmp_path / f"{name}-1.8.0.dist-info/METADATA").write_text(
            f"Name: {name}\nVersion: 1.8.0\n"
        )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(
        JobError, match=r"has fbgemm-gpu and fbgemm-gpu-cpu. Run `make -B install DEVICE="
    ):
        check_fbgemm(has_gpu=False)


@pytest.mark.parametrize(
    ("builds", "has_gpu", "device", "is_refused"),
    [
        ({"fbgemm-gpu-cpu": "1.8.0"}, True, "auto", True),
        ({"fbgemm-gpu": "1.8.0+cpu"}, True, "cuda", True),
        ({"fbgemm-gpu-cpu": "1.8.0"}, True, "cpu", False),
        ({"fbgemm-gpu": "1.8.0"}, True, "auto", False),
        ({"fbgemm-gpu": "1.8.0"}, False, "cpu", True),
    ],
)
def test_fbgemms_build_must_suit_the_device(monkeypatch, builds, has_gpu, device, is_refused):
    monkeypatch.setattr("xdeepfm.pipelines.io.extras._fbgemm_builds", lambda: builds)
    with pytest.raises(JobError, match="machine needs") if is_refused else contextlib.nullcontext():
        check_fbgemm(has_gpu, device)


def test_help_imports_neither_torch_nor_spark():
    script = (
        "import sys; sys.modules.update(torch=None, pyspark=None); from xdeepfm.jobs.cli import "
        "main; main(['--help'])"
    )
    assert "preprocess" in command(sys.executable, "-c", script).stdout


def test_every_command_and_argument_has_help():
    (commands,) = cli.build_parser()._subparsers._group_actions
    for parser in commands.choices.values():
        assert parser.description and all(action.help for action in parser._actions)


def test_spark_submit_scores_as_one_machine_does(trained, clicks, tmp_path):
    options = ["--master=local[2]", "--conf=spark.ui.enabled=false"]
    command(
        "spark-submit", *options, ROOT / "jobs/predict.py", trained, clicks.test, tmp_path / "a.csv"
    )
    assert cli.main(["predict", str(trained), clicks.test, str(tmp_path / "b.csv")]) == 0
    found = probabilities(tmp_path / "a.csv/scores-0000000.csv")
    assert found == pytest.approx(probabilities(tmp_path / "b.csv"), abs=1e-6)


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


def test_plan_places_the_tables_or_says_why_not(capfd):
    assert cli.main(["plan", "criteo_1tb", "--world-size", "8"]) == 0
    shown = capfd.readouterr().out
    assert "deep C20" in shown and "39,979,773" in shown and "pooled vectors" in shown
    assert cli.main(["plan", "criteo_1tb", "--world-size", "8", "--gpu-memory", "16"]) == 2
    assert "It does not fit" in capfd.readouterr().err
    cached = ["train.host_cache=0.2", "train.average=0", "train.deep.l2=0", "train.wide.l2=0"]
    assert cli.main(["plan", "criteo_1tb", "--world-size", "8", "--gpu-memory", "16", *cached]) == 0


def test_the_wheel_holds_every_file(wheel):
    folders = ("configs", "jobs", "model", "pipelines")
    sources = {
        f"xdeepfm/{path.relative_to(ROOT)}"
        for name in folders
        for path in (ROOT / name).rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }
    assert sources <= set(zipfile.ZipFile(wheel).namelist())
