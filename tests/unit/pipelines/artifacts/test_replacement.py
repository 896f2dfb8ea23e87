"""Whatever goes wrong, the user's files and the last good result stay."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import assert_same_weights, config_of, contents, flip_a_bit, read_csv, write_csv

import xdeepfm
from xdeepfm import Scorer, UserError, load_config
from xdeepfm.configs.errors import JobError
from xdeepfm.jobs import cli
from xdeepfm.pipelines.artifacts import bundle, dataset_files
from xdeepfm.pipelines.artifacts.checkpoint import CheckpointSet
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.tensors import TensorReader
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.preprocess.counting import SummaryTree
from xdeepfm.pipelines.resume.datasets import locked_dataset
from xdeepfm.pipelines.scoring import predictor
from xdeepfm.pipelines.storage import lock, ownership
from xdeepfm.pipelines.training import start, trainer
from xdeepfm.pipelines.training.export import export

SLOW = ["train.deep.lr=0.001", "train.wide.lr=0.01", "train.monitor=logloss"]


@pytest.fixture
def scores(clicks):
    rows = read_csv(clicks.test)[:50]
    return lambda output: Scorer(output).score(rows).tolist()


@pytest.fixture(scope="module")
def one_epoch(train_here, tmp_path_factory):
    """An exported run, which a second epoch improves on."""
    output = tmp_path_factory.mktemp("one-epoch")
    xdeepfm.export(train_here(output, "train.epochs=1", *SLOW)[0])
    return output


def interrupt(*_, **__):
    raise KeyboardInterrupt


@pytest.mark.parametrize("overwrite", ["false", "true"])
@pytest.mark.parametrize(
    "path",
    [
        "config.yaml",
        "metrics.json",
        "report.html",
        "model",
        "model/weights.bin",
        "model/manifest.json",
        "model/network.safetensors",
        "checkpoints/step-000000001/weights.pt",
        "tensorboard/events.out.tfevents.1.host",
    ],
)
def test_someone_elses_files_are_refused(clicks, tmp_path, capfd, path, overwrite):
    (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / path).write_text("mine")
    for command in ("run", "train", "export"):
        assert (
            cli.main([command, clicks.config, f"output={tmp_path}", f"overwrite={overwrite}"]) == 2
        )
        assert "was not written by xdeepfm" in capfd.readouterr().err
    assert contents(tmp_path) == {path: b"mine"}


def test_someone_elses_folder_is_no_place_for_a_dataset(clicks, tmp_path):
    (tmp_path / "0123456789abcdef").mkdir()
    (tmp_path / "0123456789abcdef/notes.txt").write_text("mine")
    with pytest.raises(UserError, match="was not written by xdeepfm"):
        xdeepfm.preprocess(
            load_config(clicks.config, [f"dataset.url={tmp_path}", "overwrite=true"])
        )
    assert list(contents(tmp_path)) == ["0123456789abcdef/notes.txt"]


def test_files_among_ours_outlive_a_replacement(train_here, trained_copy, scores):
    theirs = ["notes.txt", "model/card.md", "checkpoints/step-000000020/why.txt", "tensorboard/a"]
    for path in theirs:
        (trained_copy / path).write_text("mine")
    before = scores(trained_copy)
    export(train_here(trained_copy, "model.dim=4", "overwrite=true")[0])
    found = contents(trained_copy)
    assert [found[path] for path in theirs] == [b"mine"] * 4 and scores(trained_copy) != before
    assert CheckpointSet(str(trained_copy)).checkpoints() == []
    assert sum(path.endswith("tables.safetensors") for path in found) == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model.dim=4", "train.precision=tf32"], "tf32 needs GPUs"),
        (["train.dense.optimizer=sgd", "train.dense.lr=1e30"], "finite"),
    ],
)
def test_a_failed_overwrite_leaves_the_run(train_here, trained, trained_copy, words, message):
    with pytest.raises(UserError, match=message):
        train_here(trained_copy, "overwrite=true", *words)
    kept = {path: text for path, text in contents(trained).items() if ".lock" not in path}
    assert kept.items() <= contents(trained_copy).items()


def test_a_stopped_overwrite_continues_and_only_then_replaces(
    train_here, trained, trained_copy, tmp_path, scores
):
    words = "model.dim=4", "overwrite=true"
    with pytest.raises(JobError, match="Stopped by a signal"):
        train_here(trained_copy, *words, stop_requested=lambda: True)
    export(train_here(trained_copy)[0])  # the old run is still whole, and still goes by its config
    assert scores(trained_copy) == scores(trained)
    train_here(trained_copy, *words)
    train_here(tmp_path / "unbroken", *words)
    assert_same_weights(trained_copy, tmp_path / "unbroken", exact=True)
    assert (
        len([each for each in CheckpointSet.all_in(str(trained_copy)) if each.checkpoints()]) == 1
    )


def test_more_epochs_leave_the_model_and_its_report(train_here, one_epoch, tmp_path, scores):
    output = shutil.copytree(one_epoch, tmp_path / "run")
    config, metrics = train_here(output, *SLOW)
    assert metrics["best_epoch"] == 2 and scores(output) == scores(one_epoch)
    assert (output / "report.html").read_bytes() == (one_epoch / "report.html").read_bytes()
    assert f"{metrics['test']['auc']:.4f}" in Path(xdeepfm.export(config).report).read_text()
    assert scores(output) != scores(one_epoch)


@pytest.mark.parametrize(
    ("owner", "name", "switched"),
    [
        (np, "ascontiguousarray", False),
        (bundle.ManifestFormat, "write", False),
        (ownership, "remove", True),
    ],
)
def test_a_killed_export_leaves_a_model(
    train_here, one_epoch, tmp_path, scores, monkeypatch, owner, name, switched
):
    output, before = shutil.copytree(one_epoch, tmp_path / "run"), scores(one_epoch)
    config, _ = train_here(output, *SLOW)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, interrupt)
        export(config)
    assert (scores(output) != before) == switched
    export(config)
    assert scores(output) != before and len(contents(output / "model")) == 4


def test_a_scorer_rides_out_an_export(trained_copy, clicks, scores, monkeypatch):
    config = load_config(clicks.config, [f"output={trained_copy}"])
    before, opened = scores(trained_copy), Scorer(trained_copy)
    found = [bundle.find_bundle(str(trained_copy))]  # as if its manifest was read just too early
    export(config)
    monkeypatch.setattr(
        predictor, "find_bundle", lambda url: found.pop() if found else bundle.find_bundle(url)
    )
    assert scores(trained_copy) == before == opened.score(read_csv(clicks.test)[:50]).tolist()


def test_a_corrupt_best_checkpoint_costs_only_itself(train_here, tmp_path, monkeypatch, caplog):
    words = ["train.deep.lr=0.5", "train.dense.lr=0.02", "train.deep.l2=0", "train.wide.l2=0"]
    words += ["train.monitor=logloss", "train.patience=9", "train.checkpoint.keep=2"]
    _, metrics = train_here(tmp_path, *words, "train.epochs=3")
    assert metrics["best_step"] == 10 and CheckpointSet(str(tmp_path)).steps() == [30, 20, 10]
    flip_a_bit(tmp_path / "checkpoints/step-000000010/__0_0.distcp")
    monkeypatch.setattr(start, "start_cold", interrupt)
    config, metrics = train_here(tmp_path, *words, "train.epochs=3")
    assert metrics["best_step"] in (20, 30) and CheckpointSet(str(tmp_path)).steps() == [30, 20, 10]
    assert "best checkpoint, of step 10, is damaged" in caplog.text
    assert bundle.find_bundle(export(config)).source["step"] == metrics["best_step"]
    train_here(tmp_path, *words, "train.epochs=4")
    assert CheckpointSet(str(tmp_path)).steps()[0] == 40


def test_a_checkpoint_from_python_3_13_opens(trained_copy):
    index = trained_copy / "checkpoints/step-000000020/.metadata"
    content = pickle.dumps(pickle.loads(index.read_bytes()), protocol=2)
    assert b"cpathlib" in content
    index.write_bytes(content.replace(b"cpathlib\n", b"cpathlib._local\n"))
    assert TensorReader(str(index.parent)).rows("tables/deep/item/weight") > 100


def small_log(tmp_path, prefix="u"):
    rows = [{"label": n % 2, "user": f"{prefix}{n % 50}"} for n in range(300)]
    path = write_csv(tmp_path / "log.csv", rows)
    return config_of(output=str(tmp_path / "run"), data={"train": path}, features={"user": {}})


def test_a_dataset_is_not_rebuilt_under_a_trainer(train_here, clicks, tmp_path, monkeypatch):
    place = f"dataset.url={shutil.copytree(clicks.url, tmp_path / 'dataset')}"
    other = load_config(clicks.config, [place, "dataset.min_count=3", "overwrite=true"])
    fit, refusals = trainer.fit, []

    def rebuilding(*given):
        with pytest.raises(JobError, match="Another job is reading") as refusal:
            preprocess(other)
        refusals.append(refusal)
        fit(*given)

    monkeypatch.setattr(trainer, "fit", rebuilding)
    train_here(tmp_path / "run", place)
    assert len(refusals) == 1
    assert preprocess(other).fingerprint != clicks.dataset.fingerprint


def test_a_build_keeps_out_readers_and_builders(tmp_path):
    config = small_log(tmp_path)
    preprocess(config)
    with locked_dataset(config), locked_dataset(config), pytest.raises(JobError, match="reading"):
        lock.building(config.dataset_url).__enter__()
    with lock.building(config.dataset_url):
        with pytest.raises(JobError, match="Another job is working"):
            locked_dataset(config).__enter__()
        config.overwrite, config.dataset.min_count = True, 3
        with pytest.raises(JobError, match="Another job is working"):
            preprocess(config)


def test_an_input_replaced_between_the_passes_is_noticed(tmp_path, monkeypatch):
    config, total = small_log(tmp_path), SummaryTree.total
    old = preprocess(config)
    status = os.stat(config.data.train[0])

    def replacing(*given):
        found = total(*given)
        small_log(tmp_path, prefix="v")  # of the same size, and as `cp -p` would date it
        os.utime(config.data.train[0], ns=(status.st_atime_ns, status.st_mtime_ns))
        return found

    monkeypatch.setattr(SummaryTree, "total", replacing)
    config.overwrite, config.dataset.min_count = True, 3
    with pytest.raises(UserError, match=r"log\.csv.*changed"):
        preprocess(config)
    assert StoredDataset.read(config.dataset_url) == old
    assert all(Path(old.url_of(shard.path)).exists() for shard in old.splits["train"].shards)


def test_a_signed_url_stays_out_of_the_rejects(tmp_path):
    source = "https://127.0.0.1/log.csv?X-Amz-Signature=hunter2"
    dataset_files.write_rejects(
        str(tmp_path), 0, 0, [dataset_files.Reject(source, 3, "why", "a,b")]
    )
    (text,) = contents(tmp_path).values()
    assert json.loads(text)["file"] == "https://127.0.0.1/log.csv"
