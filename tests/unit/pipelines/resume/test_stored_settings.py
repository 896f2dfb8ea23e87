"""What this release stores still holds when a later one changes a default or an encoding."""

import pytest
from support import assert_same_weights

import xdeepfm
from xdeepfm import UserError, load_config
from xdeepfm.configs.models import MODELS, ModelSpec
from xdeepfm.pipelines.artifacts.checkpoint import CheckpointSet
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.features import encoder
from xdeepfm.pipelines.preprocess import job
from xdeepfm.pipelines.scoring.predictor import Predictor
from xdeepfm.pipelines.training import stages


def change_defaults(monkeypatch, *defaults):
    spec = MODELS["xdeepfm"]
    monkeypatch.setitem(MODELS, "xdeepfm", ModelSpec(spec.network, spec.towers, defaults))


def test_a_resumed_run_keeps_the_defaults_that_it_started_with(
    train_here, trained, clicks, tmp_path, monkeypatch, caplog
):
    train_here(tmp_path, "train.epochs=1")
    change_defaults(monkeypatch, "model.dim=6", "train.dense.lr=0.5", "dataset.min_count=9")
    config, _ = train_here(tmp_path)
    assert config.model.dim == 6 and "keeps its own model.dim=10" in caplog.text
    assert_same_weights(tmp_path, trained, exact=True)
    assert xdeepfm.preprocess(config).rows == clicks.dataset.rows
    assert Predictor(xdeepfm.export(config).model).config.model.dim == 10

    with pytest.raises(UserError, match="does not match the config"):
        train_here(tmp_path, "model.dim=6")


def test_a_value_assigned_in_python_counts_as_set(trained_copy, clicks, one_rank):
    config = load_config(clicks.config, [f"output={trained_copy}"])
    config.model.dim = 6
    with pytest.raises(UserError, match=r"model\.dim is 10 there and 6 here"):
        stages.train(config, one_rank)


def test_overwriting_takes_todays_defaults(train_here, trained_copy, monkeypatch):
    change_defaults(monkeypatch, "model.dim=6")
    config, _ = train_here(trained_copy, "overwrite=true")
    assert Predictor(xdeepfm.export(config).model).config.model.dim == 6


def test_a_key_that_a_checkpoint_lacks_means_the_old_behaviour(
    train_here, trained, tmp_path, monkeypatch
):
    train_here(tmp_path, "train.epochs=1")
    for checkpoint in CheckpointSet(str(tmp_path)).checkpoints():
        del checkpoint.settings["model"]["embedding_dropout"]
        checkpoint.write_manifest()
    change_defaults(monkeypatch, "model.embedding_dropout=0.5")
    train_here(tmp_path)
    assert_same_weights(tmp_path, trained, exact=True)


def test_a_dataset_of_another_encoding_is_out_of_date(
    train_here, clicks, tmp_path, monkeypatch, caplog
):
    today, place = encoder.ENCODING_VERSION, f"dataset.url={tmp_path}/dataset"
    begun, fresh = (
        load_config(clicks.config, [f"output={tmp_path / name}", place]) for name in "ab"
    )
    xdeepfm.preprocess(begun)
    train_here(begun.output, place, "train.epochs=1")
    assert StoredDataset.read(begun.dataset_url).encoding_version == today

    for module in (encoder, job):
        monkeypatch.setattr(module, "ENCODING_VERSION", today + 1)
    for config in (fresh, begun):
        caplog.clear()
        xdeepfm.preprocess(config)
        assert "out of date, since its encoding is version" in caplog.text
        assert StoredDataset.read(begun.dataset_url).encoding_version == today
    train_here(begun.output, place)
    assert CheckpointSet(begun.output).checkpoints()[0].step == 20  # of two epochs

    fresh.overwrite = True
    xdeepfm.preprocess(fresh)
    assert StoredDataset.read(begun.dataset_url).encoding_version == today + 1
