"""The commands, as a user types them."""

import contextlib
import sys

import pytest
from support import (
    command,
    environment,
)

from xdeepfm.configs.errors import JobError
from xdeepfm.jobs import cli
from xdeepfm.pipelines.runtime.extras import check_fbgemm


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
    monkeypatch.setattr("xdeepfm.pipelines.runtime.extras._fbgemm_builds", lambda: builds)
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
        texts = [parser.description, *(action.help for action in parser._actions[1:])]  # not -h
        assert all(text[0].isupper() and text.endswith(".") for text in texts), texts


def test_plan_places_the_tables_or_says_why_not(capfd):
    assert cli.main(["plan", "criteo_1tb", "--world-size", "8"]) == 0
    shown = capfd.readouterr().out
    assert "deep C20" in shown and "39,979,773" in shown and "pooled vectors" in shown
    assert cli.main(["plan", "criteo_1tb", "--world-size", "8", "--gpu-memory", "16"]) == 2
    refusal, *_, widths = capfd.readouterr().err.splitlines()
    assert "It does not fit" in refusal and "features.C20.dim=" in widths
    smaller = ["--world-size", "8", "--gpu-memory", "16", *widths.split()]
    assert cli.main(["plan", "criteo_1tb", *smaller]) == 0
    cached = ["train.host_cache=0.2", "train.average=0", "train.deep.l2=0", "train.wide.l2=0"]
    assert cli.main(["plan", "criteo_1tb", "--world-size", "8", "--gpu-memory", "16", *cached]) == 0


@pytest.mark.parametrize(
    ("text", "count"),
    [("100M", 10**8), ("4b", 4 * 10**9), ("1.1k", 1100), ("2,500", 2500), ("4e9", 4 * 10**9)],
)
def test_plan_reads_counts_as_people_write_them(text, count):
    assert cli.parse(["plan", "demo", "--rows", text]).rows == count


@pytest.mark.parametrize("text", ["", "M", "0", "1.5", "nan", "inf", "4 billion", "1e99"])
def test_plan_refuses_other_counts(text, capsys):
    with pytest.raises(SystemExit):
        cli.parse(["plan", "demo", "--rows", text])
    assert "is not a count such as" in capsys.readouterr().err
