"""Tracking, against a real MLflow server on loopback."""

import socket
import urllib.request

import numpy as np
import pandas as pd
import pytest
from support import ROOT, environment, free_port, running, wait_until

import xdeepfm
from xdeepfm.pipelines.tracking import tracker


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("mlflow"), free_port()
    words = [ROOT / ".tools/mlflow/bin/mlflow", "server", "--host=127.0.0.1", f"--port={port}"]
    words += ["--workers=1", f"--backend-store-uri=sqlite:///{folder}/runs.db"]
    env = environment(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
    env["PATH"] = f"{ROOT}/.tools/mlflow/bin:{env['PATH']}"

    def answers():
        assert child.poll() is None, (folder / "log").read_text()
        try:
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health").status == 200
        except OSError:
            return False

    with running(words, folder / "log", env, folder) as child:
        wait_until(answers)
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def mlflow(uri, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    import mlflow

    return mlflow


def runs_of(mlflow, experiment):
    return mlflow.search_runs(experiment_names=[experiment], output_format="list")


def steps(mlflow, run, name):
    history = mlflow.MlflowClient().get_metric_history(run.info.run_id, name)
    return sorted(point.step for point in history)


def test_a_resumed_run_is_one_run_and_its_model_scores(
    mlflow, uri, train_here, clicks, tmp_path, monkeypatch
):
    monkeypatch.setattr(tracker, "SEND_SECONDS", 0.01)
    words = [f"mlflow.uri={uri.replace('//', '//me:hunter2@')}", "mlflow.experiment=it's ours"]
    seen = []

    def stop_once_seen():
        if len(seen) == 1:  # the first curve's point arrives while training goes on
            wait_until(lambda: "it's ours" in [e.name for e in mlflow.search_experiments()])
            wait_until(lambda: [r for r in runs_of(mlflow, "it's ours") if r.data.metrics])
        seen.append(True)
        return len(seen) > 1

    with pytest.raises(xdeepfm.UserError, match="Stopped by a signal"):
        train_here(tmp_path, *words, stop_requested=stop_once_seen)
    assert [run.info.status for run in runs_of(mlflow, "it's ours")] == ["FAILED"]
    config, metrics = train_here(tmp_path, *words, "train.epochs=3")
    xdeepfm.export(config)

    (run,) = runs_of(mlflow, "it's ours")
    assert run.info.status == "FINISHED" and run.data.tags["train.epochs"] == "3"
    assert run.data.params["model.cin.layers"] == "[6, 4]"
    assert run.data.metrics["best/test/auc"] == metrics["test"]["auc"]
    assert steps(mlflow, run, "valid/auc") == steps(mlflow, run, "train/logloss") == [10, 20, 30]
    files = f"runs:/{run.info.run_id}"
    assert (
        mlflow.artifacts.load_text(f"{files}/report.html") == (tmp_path / "report.html").read_text()
    )
    saved = mlflow.artifacts.load_text(f"{files}/config.yaml")
    assert "hash_buckets: 97" in saved and "hunter2" not in saved + str(run)

    frame = pd.read_csv(clicks.test).iloc[::-1]
    found = mlflow.pyfunc.load_model(f"{files}/model").predict(frame)
    np.testing.assert_allclose(found["probability"], xdeepfm.Scorer(tmp_path).score(frame))
    assert found.index.equals(frame.index)


@pytest.mark.parametrize("fault", ["closed", "silent"])
def test_training_outlives_the_tracker_and_export_catches_up(
    fault, mlflow, uri, train_here, tmp_path, caplog, monkeypatch
):
    with socket.create_server(("127.0.0.1", 0)) as listener, monkeypatch.context() as patch:
        patch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
        port = listener.getsockname()[1] if fault == "silent" else free_port()
        words = f"mlflow.uri=http://me:hunter2@127.0.0.1:{port}", f"mlflow.experiment={fault}"
        config, metrics = train_here(tmp_path, *words)
        assert caplog.text.count("did not take this run") == 1
        assert xdeepfm.export(config).report
    ours = [record.getMessage() for record in caplog.records if record.name.startswith("xdeepfm")]
    assert "hunter2" not in str(ours)
    config.mlflow.uri = uri
    xdeepfm.export(config)
    (run,) = runs_of(mlflow, fault)
    assert run.info.status == "FINISHED" and steps(mlflow, run, "valid/auc") == [10, 20]
    assert run.data.metrics["best/valid/logloss"] == metrics["valid"]["logloss"]


def test_a_promoted_day_is_logged_with_its_lookups(mlflow, uri, spark, tmp_path):
    draw = np.random.default_rng(0)
    items = pd.DataFrame({"item": range(50), "topic": np.arange(50) % 5})
    log = pd.DataFrame({"user": draw.integers(0, 9, 3000), "item": draw.integers(0, 50, 3000)})
    log["label"] = (draw.random(3000) < 0.1 + 0.15 * (log["item"] % 5)).astype(int)
    items.to_csv(tmp_path / "items.csv", index=False)
    log.to_csv(tmp_path / "2026-03-01.csv", index=False)
    join = {"url": f"{tmp_path}/items.csv", "key": "item"}
    tree = {
        "output": f"{tmp_path}/ads",
        "data": {"train": f"{tmp_path}/{{date}}.csv", "joins": {"items": join}},
        "features": {"user": {}, "topic": {}},
        "model": {"name": "lr"},
        "train": {"epochs": 3, "batch_size": 100},
        "mlflow": {"uri": uri, "experiment": "daily"},
    }
    result = xdeepfm.retrain(tree, "2026-03-01", spark=spark)
    (run,) = runs_of(mlflow, "daily")
    assert run.info.run_name == result.version and run.data.tags["outcome"] == "promoted"
    found = mlflow.pyfunc.load_model(f"runs:/{run.info.run_id}/model").predict(log)
    np.testing.assert_allclose(found["probability"], xdeepfm.Scorer(tree["output"]).score(log))
