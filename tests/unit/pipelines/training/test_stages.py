import json
import os
import pickle
import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch
from rigs.kills import tensors
from sklearn.metrics import roc_auc_score
from support import assert_same_weights, flip_a_bit, probabilities, read_csv

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.configs.schema import Train
from xdeepfm.pipelines.artifacts import tensors as checkpoint_format
from xdeepfm.pipelines.artifacts.checkpoint import CheckpointSet, Progress
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.resume.schedule import Schedule
from xdeepfm.pipelines.scoring.files import predict
from xdeepfm.pipelines.scoring.predictor import Predictor
from xdeepfm.pipelines.training import stages, start, trainer
from xdeepfm.pipelines.training.data.batch import Batches
from xdeepfm.pipelines.training.evaluate import evaluate_split
from xdeepfm.pipelines.training.export import export

NOISY = [
    "model.dnn.dropout=0.3",
    "model.dnn.batch_norm=true",
    "train.wide.optimizer=ftrl",
    "train.eval_steps=4",
    "train.patience=99",
    "train.dense.lr=0.05",
]


def steps_in(output):
    return [
        each.step for series in CheckpointSet.all_in(str(output)) for each in series.checkpoints()
    ]


def by_hand(batches, rows, settings, average):
    """Logistic regression on one field with no bias, one weight at a time. FTRL is McMahan's."""
    w, n, z, m, v, mean, last = (np.zeros(rows) for _ in range(7))
    eps = settings.eps + (settings.damping / 251 if settings.optimizer == "adagrad" else 0)
    for t, (ids, labels, weights) in enumerate(batches, 1):
        errors = (1 / (1 + np.exp(-w[ids])) - labels) * weights
        for i in set(ids):
            g = errors[ids == i].sum()
            sigma = (np.sqrt(n[i] + g * g) - np.sqrt(n[i])) / settings.lr
            n[i] += g * g
            rate = settings.lr / (1 if settings.optimizer == "sgd" else np.sqrt(n[i]) + eps)
            if settings.optimizer == "adam":  # as torch.optim.SparseAdam
                m[i], v[i] = 0.9 * m[i] + 0.1 * g, 0.999 * v[i] + 0.001 * g * g
                rate = settings.lr * (1 - 0.999**t) ** 0.5 / (1 - 0.9**t)
                g, rate = m[i], rate / (np.sqrt(v[i]) + settings.eps)
            if settings.optimizer == "ftrl":
                z[i] += g - sigma * w[i]
                w[i] = (
                    0
                    if abs(z[i]) <= settings.l1
                    else -(z[i] - np.sign(z[i]) * settings.l1) / (1 / rate + settings.l2 * t)
                )
            else:
                w[i] = (w[i] - rate * g) / (1 + rate * settings.l2 * (t - last[i]))
            last[i] = t
        kept = ((t - 1) / t) ** (1 / average)
        mean = kept * mean + (1 - kept) * w
    return w, mean


@pytest.mark.parametrize("sharding", ["table_wise", "data_parallel"])
@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "rowwise_adagrad", "ftrl", "adam"])
@pytest.mark.parametrize("rates", ["the group's", "its own"])
def test_table_updates_match_a_step_by_step_reference(clicks, one_rank, optimizer, sharding, rates):
    overrides = [
        "model.name=lr",
        "model.linear.fields=item",
        "train.dense.optimizer=sgd",
        "train.dense.lr=1e-30",
        f"train.sharding={sharding}",
    ]
    wide = {
        "optimizer": optimizer,
        "lr": 0.5,
        "l2": 0.002,
        "damping": 2,
        "l1": 0.01 * (optimizer == "ftrl"),
        "eps": 1e-8 if optimizer == "sgd" else 0.01,
    }
    overrides += [f"train.wide.{key}={value}" for key, value in wide.items()]
    expected = load_config(clicks.config, overrides).train.wide
    if rates == "its own":  # beside a frozen table, whose weights stay 0
        overrides += ["model.linear.fields=[slot, item]", "train.wide={lr: 3, l2: 0.5}"]
        overrides += ["train.wide.features={item: {lr: 0.5, l2: 0.002}, slot: {frozen: true}}"]
    config = load_config(clicks.config, overrides)
    model, source = stages.build_model(config, clicks.dataset, one_rank, Progress())
    start.start_cold(model, clicks.dataset, config.seed)
    torch.nn.init.zeros_(model.network.bias)
    batches = list(source.training(0, source.steps("train")))
    for part in (batches[:6], batches[6:]):  # a validation in between must not disturb anything
        upcoming = iter(part)
        for _ in part:
            model.train_step(upcoming, rate=1)
        evaluate_split(model, source, "valid", top_k=10)
    found = {
        name.rsplit("/", 1)[1]: part.tensor[:, 0].numpy()
        for name, part in model.parts()
        if name.startswith("tables/wide/item")
    }
    plain = [
        (
            b.sparse.to(one_rank.device, False)["item"].values().numpy(),
            b.labels.numpy(),
            b.weights.numpy() / source.mean_weight / config.train.batch_size,
        )
        for b in batches
    ]
    weights, mean = by_hand(plain, len(found["weight"]), expected, config.train.average)
    np.testing.assert_allclose(found["weight"], weights, atol=1e-5)
    if optimizer == "ftrl":
        assert (
            0.05 < (weights == 0).mean() < 0.95 and ((found["weight"] == 0) == (weights == 0)).all()
        )
    else:
        np.testing.assert_allclose(found["average"], mean, atol=1e-5)


def test_l2_acts_on_tables_and_towers(train_here, tmp_path):
    norms = []
    for l2 in (0, 0.1):
        train_here(
            tmp_path / str(l2),
            *(f"train.{part}.l2={l2}" for part in ("deep", "wide", "dense")),
            "train.dense.lr=0.02",
        )
        found = tensors(tmp_path / str(l2))
        norms.append(
            [
                found[f"{name}/weight"].norm()
                for name in ("tables/deep/item", "tables/wide/item", "network/dnn.0.weight")
            ]
        )
    assert all(penalised < 0.7 * free for free, penalised in zip(*norms, strict=True))


def test_plateaus_cut_the_rate_and_then_stop():
    schedule = Schedule(Train(patience=4, plateau_patience=2, plateau_factor=0.5), rows=10**6)
    progress, seen = Progress(), []
    for auc in (0.6, 0.5, 0.7, 0.7, 0.6, 0.6, 0.6):
        progress.step += 1
        schedule.record_validation(progress, {"auc": auc, "logloss": 1})
        seen.append((progress.best_step, progress.rate, schedule.is_finished(progress)))
    assert seen == [(1, 1, False)] * 2 + [(3, 1, False)] * 2 + [(3, 0.5, False)] * 2 + [
        (3, 0.25, True)
    ]


def test_the_best_checkpoint_is_kept_and_exported(train_here, clicks, tmp_path):
    overfit = [
        "train.wide.l2=0",
        "train.deep.l2=0",
        "train.deep.lr=0.5",
        "train.dense.lr=0.02",
        "train.monitor=logloss",
        "train.plateau_factor=1",
    ]
    config, metrics = train_here(tmp_path, *overfit, "train.epochs=9", "train.checkpoint.keep=1")
    assert metrics["best_epoch"] == 1 and steps_in(tmp_path) == [40, 10]
    predict(export(config), clicks.valid, str(tmp_path / "p.csv"))
    rows, p = read_csv(clicks.valid), probabilities(tmp_path / "p.csv")
    labels, weights, items = (
        np.array([row[key] for row in rows]) for key in ("clicked", "weight", "item")
    )
    labels, weights = labels.astype(int), weights.astype(int)
    first = json.loads((tmp_path / "training.json").read_text())["history"][0]
    assert roc_auc_score(labels, p, sample_weight=weights) == pytest.approx(
        first["valid_auc"], abs=1e-5
    )

    groups = [mask for item in set(items) if 0 < labels[mask := items == item].mean() < 1]
    aucs = [roc_auc_score(labels[mask], p[mask], sample_weight=weights[mask]) for mask in groups]
    assert metrics["valid"]["gauc"] == pytest.approx(
        np.average(aucs, weights=[weights[mask].sum() for mask in groups])
    )
    assert metrics["valid"]["groups_left_out"] == len(set(items)) - len(groups) > 0


def test_stopping_and_continuing_changes_nothing(train_here, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_format, "BLOCK_VALUES", 1000)
    train_here(tmp_path / "unbroken", *NOISY)
    history = json.loads((tmp_path / "unbroken/training.json").read_text())["history"]
    assert history[-1]["rate"] < 1
    stops = []
    while len(stops) < 8:
        with pytest.raises(JobError, match="Run the same command to continue"):
            train_here(
                tmp_path / "broken", *NOISY, "train.checkpoint.steps=5", stop_requested=lambda: True
            )
        stops.append(steps_in(tmp_path / "broken")[0])
    assert stops == [4, 5, 8, 10, 12, 15, 16, 20]
    train_here(tmp_path / "broken", *NOISY)
    assert_same_weights(tmp_path / "broken", tmp_path / "unbroken", exact=True)
    resumed = json.loads((tmp_path / "broken/training.json").read_text())["history"]
    assert resumed == [pytest.approx(entry) for entry in history]


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("__0_0.distcp", flip_a_bit),
        (".metadata", os.remove),
        ("manifest.json", os.remove),
        ("manifest.json", flip_a_bit),
    ],
)
def test_a_damaged_checkpoint_is_passed_over(
    train_here, trained, trained_copy, monkeypatch, name, harm
):
    harm(trained_copy / "checkpoints/step-000000020" / name)
    restored, resume = [], start.resume
    monkeypatch.setattr(
        start, "resume", lambda model, found: restored.append(found.step) or resume(model, found)
    )
    train_here(trained_copy)
    assert restored[0] == 10
    assert_same_weights(trained_copy, trained, exact=True)


def test_a_checkpoints_index_runs_no_code(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(print))
    with pytest.raises(UserError, match=r"builtins\.print"):
        checkpoint_format.TensorReader(str(tmp_path))


def test_a_loss_that_is_not_finite_leaves_the_last_checkpoint(train_here, tmp_path, monkeypatch):
    batches = Batches.training

    def poisoned(source, first_step, last_step):
        for step, batch in enumerate(batches(source, first_step, last_step), 1):
            batch.labels[0] += torch.nan if step == 14 else 0
            yield batch

    monkeypatch.setattr(Batches, "training", poisoned)
    with pytest.raises(JobError, match="stopped being finite by step 14"):
        train_here(tmp_path, "train.checkpoint.steps=2")
    assert steps_in(tmp_path)[0] == 12 and all(
        tensor.isfinite().all() for tensor in tensors(tmp_path).values()
    )


def test_other_settings_are_refused_unless_overwriting(train_here, trained_copy):
    with pytest.raises(UserError, match=r"model.dim is 10 there and 5 here"):
        train_here(trained_copy, "model.dim=5")
    with pytest.raises(UserError, match=r"trained for 2 epochs, and train.epochs is 1"):
        train_here(trained_copy, "train.epochs=1")
    train_here(trained_copy, "model.dim=5", "overwrite=true", "train.epochs=1")
    assert steps_in(trained_copy) == [10]


def test_an_fnn_starts_from_its_fm(train_here, tmp_path, monkeypatch):
    starts, fit = [], trainer.fit

    def noting(model, *others):
        starts.append({name: part.tensor.clone() for name, part in model.parts()})
        fit(model, *others)

    monkeypatch.setattr(trainer, "fit", noting)
    train_here(tmp_path, "model.name=fnn", "train.epochs=1")
    fm = tensors(tmp_path / "fm")
    for table in ("tables/deep/item", "tables/wide/slot"):
        assert (
            starts[1][f"{table}/weight"].equal(fm[f"{table}/average"])
            and not starts[1][f"{table}/squares"].any()
        )


def test_bfloat16_trains_nearly_the_same_model(train_here, trained, tmp_path):
    _, metrics = train_here(tmp_path, "train.precision=bfloat16")
    expected = json.loads((trained / "metrics.json").read_text())["test"]
    assert 0 < abs(metrics["test"]["logloss"] - expected["logloss"]) < 1e-3
    with pytest.raises(UserError, match="tf32 needs GPUs"):
        train_here(tmp_path / "other", "train.precision=tf32")


@pytest.mark.parametrize("fused", [False, True])
def test_a_resumed_run_keeps_its_kernels(train_here, tmp_path, fused):
    train_here(tmp_path, "train.epochs=1", f"train.fused_cin={fused}")
    train_here(tmp_path)
    assert json.loads((tmp_path / "training.json").read_text())["fused"] is fused


def test_down_sampling_is_corrected(train_here, clicks, tmp_path):
    settings = ["data.keep_negatives=0.2", "dataset.url=null", "model.name=lr"]
    assert (
        preprocess(load_config(clicks.config, [f"output={tmp_path}", *settings])).rows[
            "sampled_out"
        ]
        > 1200
    )
    config, metrics = train_here(tmp_path, *settings)
    predict(export(config), clicks.train, str(tmp_path / "p.csv"))
    assert metrics["test"]["calibration"] == pytest.approx(1, abs=0.2)
    assert probabilities(tmp_path / "p.csv").mean() == pytest.approx(
        np.mean([int(row["clicked"]) for row in read_csv(clicks.train)]), rel=0.12
    )


def test_a_near_unique_column_gets_advice(train_here, clicks, tmp_path, caplog):
    settings = ["features.row={min_count: 1}", "dataset.url=null", "train.epochs=1"]
    preprocess(load_config(clicks.config, [f"output={tmp_path}", *settings]))
    train_here(tmp_path, *settings)
    assert (
        "row is nearly unique: 2,505 table rows (501.0 kB)" in caplog.text
        and "features.row.min_count" in caplog.text
    )


def test_a_bundle_stands_alone(trained, clicks, tmp_path):
    shutil.copytree(trained / "model", tmp_path / "bundle")
    model = Predictor(str(tmp_path / "bundle"))
    assert all(
        not table.flags.owndata and not table.flags.writeable for table in model.tables.values()
    )
    np.testing.assert_equal(
        safetensors.numpy.load_file(tmp_path / "bundle/tables.safetensors"), model.tables
    )
    manifest = json.loads((tmp_path / "bundle/manifest.json").read_text())
    (tmp_path / "bundle/manifest.json").write_text(json.dumps({**manifest, "format_version": 99}))
    with pytest.raises(UserError, match="format 99"):
        Predictor(str(tmp_path / "bundle"))


def test_a_small_gain_is_not_kept_if_a_larger_one_is_asked_for(train_here, trained, tmp_path):
    first, second = json.loads((trained / "training.json").read_text())["history"]
    assert 0 < second["valid_auc"] - first["valid_auc"] < 0.5
    config, metrics = train_here(tmp_path, "train.least_gain=0.5")
    assert metrics["best_epoch"] == 1
    assert Predictor(export(config)).bundle.source["step"] == metrics["best_step"]


def test_the_kernels_threads_change_a_model_only_by_rounding(
    train_here, trained, tmp_path, monkeypatch
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    train_here(tmp_path)
    assert_same_weights(tmp_path, trained)
