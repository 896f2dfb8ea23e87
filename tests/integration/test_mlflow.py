"""Tracking, against a real MLflow server on loopback."""

import json
import os
import socket
import sys
import sysconfig
import urllib.request
from importlib.metadata import version

import numpy as np
import pandas as pd
import pytest
from support import ROOT, command, environment, free_port, running, wait_until

import xdeepfm
from xdeepfm.pipelines.artifacts.bundle import find_bundle
from xdeepfm.pipelines.tracking import tracker
from xdeepfm.pipelines.training import stages
from xdeepfm.pipelines.training.export import export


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
    found = mlflow.pyfunc.load_model(f"{files}/model").predict(frame.astype({"slot": str}))
    np.testing.assert_allclose(found["probability"], xdeepfm.Scorer(tmp_path).score(frame))
    assert found.index.equals(frame.index)

    config.blend = {"probability": 2}
    xdeepfm.export(config)
    blended = mlflow.pyfunc.load_model(f"{files}/model").predict(frame.astype({"slot": str}))
    np.testing.assert_allclose(blended["score"], 2 * found["probability"])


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
    config.mlflow.uri, upload, timeouts = uri, mlflow.MlflowClient.log_artifacts, []

    def noting_the_timeout(*arguments):
        timeouts.append(os.environ.get("MLFLOW_HTTP_REQUEST_TIMEOUT"))
        upload(*arguments)

    monkeypatch.setattr(mlflow.MlflowClient, "log_artifacts", noting_the_timeout)
    xdeepfm.export(config)
    assert timeouts == [None]  # so the library's own applies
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
    found = mlflow.pyfunc.load_model(f"runs:/{run.info.run_id}/model").predict(log.astype(str))
    np.testing.assert_allclose(found["probability"], xdeepfm.Scorer(tree["output"]).score(log))


@pytest.fixture(scope="module")
def saved(one_rank, tmp_path_factory):
    """An MLflow model whose ids a float or an integer would change, and rows with their scores."""
    folder, draw = tmp_path_factory.mktemp("saved"), np.random.default_rng(0)
    users, zips = draw.integers(0, 4, 2000), draw.integers(0, 2, 2000)
    log = {"user": 2**62 + users, "zip": np.array(["01001", "1001"])[zips], "age": 20 + users}
    log["label"] = (draw.random(2000) < 0.1 + 0.15 * users + 0.3 * zips).astype(int)
    pd.DataFrame(log).to_csv(folder / "log.csv", index=False)
    tree = {
        "output": f"{folder}/ads",
        "data": {"train": f"{folder}/log.csv"},
        "features": {"user": {}, "zip": {}, "age": {"kind": "numeric"}},
        "model": {"name": "lr"},
        "train": {"epochs": 1, "batch_size": 100, "device": "cpu"},
    }
    config = xdeepfm.load_config(tree)
    xdeepfm.preprocess(config)
    stages.train(config, one_rank)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        from xdeepfm.pipelines.tracking import pyfunc

        pyfunc.save(find_bundle(export(config)), config.output, f"{folder}/model")
        rows = [{"user": str(2**62 + n), "zip": "01001", "age": 20} for n in range(3)]
        rows += [rows[0] | {"zip": "1001"}, rows[0] | {"user": None}]
        scores = xdeepfm.Scorer(config.output).score(rows)
        assert len(set(scores)) == len(rows)
        yield folder / "model", rows, scores


def test_mlflows_server_keeps_ids_as_they_were_sent(saved):
    from mlflow.pyfunc import load_model, scoring_server

    path, rows, scores = saved
    model, frame = load_model(str(path)), pd.DataFrame(rows)
    schema = model.metadata.get_input_schema()
    numbers = [row | {"user": row["user"] and int(row["user"])} for row in rows]
    for kind, body in (
        ("text/csv", frame.to_csv(index=False)),
        ("application/json", json.dumps({"dataframe_records": rows})),
        ("application/json", json.dumps({"inputs": numbers})),
        ("application/json", json.dumps({"instances": numbers})),
    ):
        answer = scoring_server.invocations(body, kind, model, schema)
        found = [each["probability"] for each in json.loads(answer.response)["predictions"]]
        assert found == pytest.approx(scores, abs=1e-7), body
    np.testing.assert_allclose(model.predict(frame)["probability"], scores)
    rounded = {"dataframe_records": numbers}  # MLflow makes floats of these ids
    with pytest.raises(xdeepfm.UserError, match="column 'user'"):
        model.predict(scoring_server.infer_and_parse_data(rounded, schema))


def test_the_requirements_install_the_models_own_xdeepfm(saved, tmp_path):
    """The other requirements come from this environment, without its link to the checkout."""
    path, rows, scores = saved
    lines = (path / "requirements.txt").read_text().splitlines()
    for name, pinned in (line.split("==") for line in lines if "==" in line):
        assert name == "xdeepfm" or version(name).startswith(pinned)  # so they fit together
    (path / "own.txt").write_text("\n".join(x for x in lines if "xdeepfm" in x or "wheels" in x))
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile"]
    command(*pip, "--target", tmp_path / "new", "-r", path / "own.txt", cwd=tmp_path)
    script = (
        "import json, sys, mlflow.pyfunc, xdeepfm; model = mlflow.pyfunc.load_model(sys.argv[1]); "
        "print(xdeepfm.__file__, *model.predict(json.loads(sys.argv[2]))['probability'])"
    )
    env = environment(PYTHONPATH=f"{tmp_path}/new:{sysconfig.get_path('purelib')}")
    done = command(sys.executable, "-Sc", script, path, json.dumps(rows), env=env, cwd=tmp_path)
    module, *found = done.stdout.split()
    assert module.startswith(f"{tmp_path}/new/")
    assert list(map(float, found)) == pytest.approx(scores, abs=1e-7)
