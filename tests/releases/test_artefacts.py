"""What a release wrote still works: datasets, unfinished runs, bundles and versions."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from releases.history import RELEASES, Release
from releases.logs import FEATURES, click_rows, write_days
from support import ROOT, command, environment, probabilities, running, wait_until, write_csv

import xdeepfm

pytestmark = pytest.mark.releases
DATES = ["2026-03-01", "2026-03-02", "2026-03-03"]
ROWS = click_rows(200, day=9)  # with items that no model has seen
IN_ONE_PROCESS = """
import json, sys
from xdeepfm.jobs.cli import main
for words in json.loads(sys.argv[1]):
    if status := main(words):
        sys.exit(status)
"""


class Code:
    """Runs one source tree's commands, and checks that no other tree's code takes part."""

    def __init__(self, root, log):
        self.root, self.log = root, log
        path = f"{root / '.package'}:{Path(__file__).with_name('spy')}"
        self.env = environment(PYTHONPATH=path, IMPORTS_LOG=str(log))

    def run(self, *commands, through=()):
        """The commands share a process, to save imports. `through` names other processes that
        must have been seen to load the code."""
        words = json.dumps(commands, default=str)
        done = command(sys.executable, "-c", IN_ONE_PROCESS, words, env=self.env)
        self.check_imports(through)
        return done.stdout

    def check_imports(self, through):
        imports = [json.loads(line) for line in self.log.read_text().splitlines()]
        self.log.unlink()
        assert {role for role, _ in imports} >= {"command", *through}
        assert [file for _, file in imports if not Path(file).is_relative_to(self.root)] == []


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    return Release(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def old(release):
    return Code(release.root, release.root / "imports.jsonl")


@pytest.fixture
def new(tmp_path):
    return Code(ROOT, tmp_path / "imports.jsonl")


@pytest.fixture(scope="module")
def features(release):
    """Those that the release has, which must be all that it has."""
    keys = release.keys()
    kinds, encodings = keys["features.NAME.kind"], keys["features.NAME.encoding"]
    known = {
        name: feature
        for name, feature in FEATURES.items()
        if feature["kind"] in kinds.choices
        and feature.get("encoding", encodings.default) in encodings.choices
    }
    assert {feature["kind"] for feature in known.values()} == set(kinds.choices)
    assert {feature.get("encoding") for feature in known.values()} >= set(encodings.choices)
    return known


def write_config(folder, features, **sections):
    # A ReLU, and AdaGrad with a small eps, would magnify differences in rounding.
    model = {"dnn": {"layers": [16], "activation": "silu"}, "cin": {"layers": [6, 4]}}
    sections["train"] |= {"device": "cpu", "deep": {"eps": 1e-3}, "wide": {"eps": 1e-3}}
    sections["data"] |= {"label": "clicked", "weight": "weight", "ids": ["request"]}
    tree = {"output": str(folder / "output"), "features": features, "model": model, **sections}
    (folder / "config.yaml").write_text(yaml.safe_dump(tree, sort_keys=False))
    return folder / "config.yaml"


def saved_steps(output):
    manifests = output.glob("checkpoints/step-*/manifest.json")
    return sorted(int(path.parent.name.removeprefix("step-")) for path in manifests)


def write_times(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def assert_same_scores(found, expected):
    assert np.std(expected) > 0.05, "a model that has learned nothing would agree with any other"
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5, equal_nan=False)


@pytest.fixture(scope="module")
def run(old, features, tmp_path_factory):
    """The release's run, stopped by SIGTERM, and a copy of it that the release has finished."""
    folder = tmp_path_factory.mktemp("run")
    stopped, finished, dataset = folder / "output", folder / "finished", folder / "dataset"
    config = write_config(
        folder,
        features,
        data={"train": write_csv(folder / "log.csv", click_rows(9000)), "keep_negatives": 0.8},
        dataset={"url": str(dataset), "shard_rows": 2000},
        train={"epochs": 2, "batch_size": 64, "eval_steps": 25, "patience": 99},
    )
    old.run(["preprocess", config], through=["Spark worker"])
    with running(["xdeepfm", "train", config], folder / "train.log", old.env) as job:
        wait_until(lambda: saved_steps(stopped) or job.poll() is not None)
        job.terminate()
        assert job.wait(120) == 1 and saved_steps(stopped), (folder / "train.log").read_text()
    old.check_imports(["rank"])

    shutil.copytree(stopped, finished)
    rows = write_csv(folder / "rows.csv", ROWS)
    old.run(
        ["run", config, f"output={finished}"],
        ["predict", finished, rows, folder / "scores.csv"],
        through=["rank"],
    )
    return SimpleNamespace(
        config=config,
        dataset=dataset,
        stopped=stopped,
        finished=finished,
        rows=rows,
        scores=probabilities(folder / "scores.csv"),
    )


def test_its_dataset_is_up_to_date(run, new):
    before = write_times(run.dataset)
    assert "up to date" in new.run(["preprocess", run.config])
    assert write_times(run.dataset) == before


def test_its_bundle_scores_the_same(run, new, tmp_path):
    bundle = shutil.copytree(run.finished / "model", tmp_path / "bundle")
    new.run(
        ["predict", run.finished, run.rows, tmp_path / "run.csv"],
        ["predict", bundle, run.rows, tmp_path / "bundle.csv"],
    )
    assert_same_scores(probabilities(tmp_path / "run.csv"), run.scores)
    assert_same_scores(probabilities(tmp_path / "bundle.csv"), run.scores)
    assert_same_scores(xdeepfm.Scorer(str(bundle)).score(ROWS), run.scores)


def test_its_stopped_run_continues_to_the_same_model(run, new, tmp_path):
    before = saved_steps(run.stopped)
    best = json.loads((run.finished / "metrics.json").read_text())["best_step"]
    assert best > before[-1], "the model must come from the steps after the stop"
    # Starting again would give the same model too, but would leave an early checkpoint.
    saving = ["train.checkpoint.steps=19", "train.checkpoint.keep=99"]
    new.run(
        ["run", run.config, *saving],
        ["predict", run.stopped, run.rows, tmp_path / "scores.csv"],
        through=["rank"],
    )
    added = set(saved_steps(run.stopped)) - set(before)
    assert before[-1] < min(added) <= before[-1] + 19
    assert_same_scores(probabilities(tmp_path / "scores.csv"), run.scores)


@pytest.fixture(scope="module")
def registry(old, features, tmp_path_factory):
    """The release's versions for two days, and the scores that it gives with each."""
    folder = tmp_path_factory.mktemp("registry")
    output = folder / "output"
    write_days(folder / "logs", DATES, 3000)
    config = write_config(
        folder,
        features,
        data={"train": f"{folder}/logs/{{date}}/*.csv", "split": {"by": "time", "column": "time"}},
        # With no averaging, a version scores with the very weights that the next one starts from.
        train={"epochs": 1, "batch_size": 100, "average": 0},
        retrain={"gate": {"auc": 0.2, "logloss": 0.2, "calibration": 0.5}},
    )
    days = [["retrain", config, "--date", date] for date in DATES[:2]]
    old.run(*days, through=["Spark worker", "rank"])
    first, second = names = sorted(path.name for path in (output / "versions").iterdir())
    rows = write_csv(folder / "rows.csv", ROWS)
    old.run(*(["predict", output / "versions" / n, rows, folder / f"{n}.csv"] for n in names))
    scores = {name: probabilities(folder / f"{name}.csv") for name in names}
    assert np.abs(scores[first] - scores[second]).max() > 0.01
    return SimpleNamespace(
        config=config, output=output, rows=rows, first=first, second=second, scores=scores
    )


@pytest.fixture
def output(registry, tmp_path):
    """A copy of the registry's folder, for a test to change."""
    return shutil.copytree(registry.output, tmp_path / "output")


def test_its_versions_score_the_same(registry, new, tmp_path):
    folders = {name: registry.output / "versions" / name for name in registry.scores}
    folders["current"] = registry.output
    new.run(*(["predict", f, registry.rows, tmp_path / f"{n}.csv"] for n, f in folders.items()))
    for name, folder in folders.items():
        expected = registry.scores[registry.second if name == "current" else name]
        assert_same_scores(probabilities(tmp_path / f"{name}.csv"), expected)
        assert_same_scores(xdeepfm.Scorer(str(folder)).score(ROWS), expected)


def test_its_versions_are_listed_and_rolled_back(registry, output, new):
    first, second = new.run(["versions", output]).splitlines()[1:]
    assert first.split()[:2] == [registry.first, "cold"]
    assert second.split()[:3] == ["*", registry.second, "warm"] and registry.first in second

    assert f"* {registry.first}" in new.run(["rollback", output], ["versions", output])
    assert_same_scores(xdeepfm.Scorer(str(output)).score(ROWS), registry.scores[registry.first])
    new.run(["rollback", output, "--to", registry.second])
    assert_same_scores(xdeepfm.Scorer(str(output)).score(ROWS), registry.scores[registry.second])


def test_the_next_day_starts_warm_from_its_version(registry, output, new):
    """With learning all but off, only a model that took over every row scores as its parent."""
    frozen = [f"train.{part}.lr=1e-9" for part in ("dense", "deep", "wide")]
    in_spark = "spark.master=local[2]"  # so small a day would be built without it
    new.run(
        ["retrain", registry.config, f"output={output}", *frozen, in_spark, "--date", DATES[2]],
        through=["Spark worker", "rank"],
    )
    third = new.run(["versions", output]).splitlines()[3]
    assert third.startswith(f"* {DATES[2]}") and "warm" in third and registry.second in third
    assert_same_scores(xdeepfm.Scorer(str(output)).score(ROWS), registry.scores[registry.second])
    new.run(["rollback", output])
    assert f"* {registry.second}" in new.run(["versions", output])
