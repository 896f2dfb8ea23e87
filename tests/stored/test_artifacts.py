"""What a release stored still works: datasets, checkpoints, bundles, lookups and versions.

Each release's own code writes them and scores some rows. Today's code must give the same scores.
"""

import json
import shutil
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml
from stored import history, logs
from stored.history import VERSION_1, VERSION_2
from support import probabilities, read_csv, write_csv

import xdeepfm
from xdeepfm.pipelines.artifacts.lookups import counted_rows
from xdeepfm.pipelines.artifacts.versions import Registry

DATES = ["2026-03-01", "2026-03-02", "2026-03-03"]
DAY_ROWS = 3000
ROWS = logs.click_rows(200, day=9)  # with items that no model has seen, and later than any lookup
# The lookups of the second day do not change when later days are counted.
SECOND_DAY_ROWS = [row | {"time": str(int(row["time"]) - 8 * logs.DAY)} for row in ROWS]


@dataclass
class Case:
    commit: str
    features: dict
    data: dict
    tasks: dict | None = None
    has_lookups: bool = False


# No case names a split. What was stored with a default split keeps it when the default changes.
CASES = {
    f"{VERSION_1}-plain": Case(VERSION_1, logs.FEATURES, {}),
    f"{VERSION_2}-group": Case(
        VERSION_2,
        logs.FEATURES | logs.NEWER_FEATURES,
        {"group": "session"},
        tasks={"like": {"label": "liked"}},
    ),
    f"{VERSION_2}-time": Case(
        VERSION_2,
        {name: logs.FEATURES[name] for name in ("item", "slot", "price")} | logs.LOOKUP_FEATURES,
        {"time": "time", "refresh": "1h", "aggregates": logs.AGGREGATES},
        has_lookups=True,
    ),
}


@pytest.mark.parametrize("commit", history.RELEASES)
def test_the_cases_have_every_kind_and_encoding_of_the_release(commit):
    cases = [case for case in CASES.values() if case.commit == commit]
    features = [feature for case in cases for feature in case.features.values()]
    assert {each["kind"] for each in features} == history.choices(commit, "features.NAME.kind")
    encodings = history.choices(commit, "features.NAME.encoding")
    assert {each.get("encoding") for each in features} > encodings
    if commit != VERSION_1:
        kinds = {each["kind"] for c in cases for each in c.data.get("aggregates", {}).values()}
        assert kinds == history.choices(commit, "data.aggregates.NAME.kind")


def write_config(folder, case, **sections):
    # A ReLU, and AdaGrad with a small eps, would magnify differences in rounding.
    model = {"dnn": {"layers": [16], "activation": "silu"}, "cin": {"layers": [6, 4]}}
    sections["train"] |= {"device": "cpu", "deep": {"eps": 1e-3}, "wide": {"eps": 1e-3}}
    sections["data"] |= {"label": "clicked", "weight": "weight", "ids": ["request"], **case.data}
    if case.has_lookups:
        sections["data"]["joins"] = logs.write_joins(folder)
    if case.tasks:
        sections["tasks"] = case.tasks
    tree = {"output": str(folder / "output"), "features": case.features, "model": model, **sections}
    (folder / "config.yaml").write_text(yaml.safe_dump(tree, sort_keys=False))
    return folder / "config.yaml"


def saved_steps(output):
    manifests = output.glob("checkpoints/step-*/manifest.json")
    return sorted(int(path.parent.name.removeprefix("step-")) for path in manifests)


def write_times(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".lock" not in path.parts)
    return {path: path.stat().st_mtime_ns for path in files}


def predict(code, model, rows, result):
    code.run("predict", model, rows, result)
    return probabilities(result)


def assert_same_scores(found, expected):
    assert np.std(expected) > 0.05, "a model that has learned nothing would agree with any other"
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5, equal_nan=False)


@pytest.fixture(scope="module")
def runs():
    """The runs that have been written, by case, since two fixtures need one of them."""
    return {}


def write_run(name, runs, code_of, tmp_path_factory):
    """Has the release write a run that SIGTERM stops, and finish a copy of it."""
    if name in runs:
        return runs[name]
    case, folder = CASES[name], tmp_path_factory.mktemp("run")
    old = code_of(case.commit)
    stopped, finished, dataset = folder / "output", folder / "finished", folder / "dataset"
    log = write_csv(folder / "log.csv", logs.click_rows(6000))
    config = write_config(
        folder,
        case,
        data={"train": log, "keep_negatives": 0.8},
        dataset={"url": str(dataset), "shard_rows": 2000},
        train={"epochs": 2, "batch_size": 64, "eval_steps": 25, "patience": 99},
    )
    old.run("preprocess", config)
    assert "Spark worker" in old.roles()
    old.rank("train", config, stop_at=f"{stopped}/checkpoints/step-*/manifest.json", status=1)
    assert saved_steps(stopped)

    shutil.copytree(stopped, finished)
    old.rank("train", config, f"output={finished}")
    old.run("export", config, f"output={finished}")
    rows = write_csv(folder / "rows.csv", ROWS)
    runs[name] = SimpleNamespace(
        case=case,
        old=old,
        config=config,
        log=log,
        dataset=dataset,
        stopped=stopped,
        finished=finished,
        rows=rows,
        scores=predict(old, finished, rows, folder / "scores.csv"),
        results=read_csv(folder / "scores.csv"),
    )
    return runs[name]


@pytest.fixture(scope="module", params=CASES)
def run(request, runs, code_of, tmp_path_factory):
    return write_run(request.param, runs, code_of, tmp_path_factory)


@pytest.fixture(scope="module", params=[name for name in CASES if CASES[name].has_lookups])
def run_with_lookups(request, runs, code_of, tmp_path_factory):
    return write_run(request.param, runs, code_of, tmp_path_factory)


def test_its_dataset_is_up_to_date(run, today):
    before = write_times(run.dataset)
    assert "up to date" in today.run("preprocess", run.config)
    assert write_times(run.dataset) == before


def test_its_bundle_scores_the_same(run, today, tmp_path):
    bundle = shutil.copytree(run.finished / "model", tmp_path / "model")
    if run.case.has_lookups:
        shutil.copytree(run.finished / "lookups", tmp_path / "lookups")
    assert_same_scores(predict(today, run.finished, run.rows, tmp_path / "run.csv"), run.scores)
    assert_same_scores(predict(today, bundle, run.rows, tmp_path / "bundle.csv"), run.scores)
    scorer = xdeepfm.Scorer(str(bundle))
    assert_same_scores(scorer.score(ROWS), run.scores)
    for task in run.case.tasks or {}:
        found = [float(row[task]) for row in read_csv(tmp_path / "run.csv")]
        assert_same_scores(found, [float(row[task]) for row in run.results])


def test_its_finished_run_is_exported_again_with_no_training(run, today, tmp_path):
    output = shutil.copytree(run.finished, tmp_path / "output")
    before = write_times(output / "checkpoints")
    (output / "report.html").unlink()
    assert "The report is at" in today.run("export", run.config, f"output={output}")
    assert write_times(output / "checkpoints") == before
    assert_same_scores(xdeepfm.Scorer(str(output)).score(ROWS), run.scores)
    today.run("embeddings", output, "slot", tmp_path / "slots.parquet")
    assert "slot_3" in pq.read_table(tmp_path / "slots.parquet")["id"].to_pylist()


def test_its_stopped_run_continues_to_the_same_model(run, today, tmp_path):
    output = shutil.copytree(run.stopped, tmp_path / "output")
    before = saved_steps(output)
    best = json.loads((run.finished / "metrics.json").read_text())["best_step"]
    assert best > before[-1], "the model must come from the steps after the stop"
    # Starting again would give the same model too, but would leave an early checkpoint.
    saving = ["train.checkpoint.steps=19", "train.checkpoint.keep=99"]
    today.rank("train", run.config, f"output={output}", *saving)
    today.run("export", run.config, f"output={output}")
    added = set(saved_steps(output)) - set(before)
    assert before[-1] < min(added) <= before[-1] + 19
    assert_same_scores(predict(today, output, run.rows, tmp_path / "scores.csv"), run.scores)


def test_its_lookups_are_refreshed_to_the_same_values(run_with_lookups, today, tmp_path):
    """The release refreshes once. Then it and today's code each add a day to a copy."""
    run = run_with_lookups
    theirs = shutil.copytree(run.finished, tmp_path / "theirs")
    second, third = (write_csv(tmp_path / f"{n}.csv", logs.click_rows(500, n)) for n in (1, 2))
    run.old.run("refresh", run.config, f"output={theirs}", f"data.train={second}")
    ours = shutil.copytree(theirs, tmp_path / "ours")
    before = xdeepfm.Scorer(str(ours)).score(ROWS)
    assert_same_scores(before, predict(run.old, theirs, run.rows, tmp_path / "before.csv"))

    # Only the stored watermarks say that this copy of the second day has been counted.
    again = shutil.copy(second, tmp_path / "again.csv")
    offers = logs.write_joins(tmp_path, extra_discount=3)["offers"]["url"]
    changes = [f"data.train=[{again},{third}]", f"data.joins.offers.url={offers}"]
    run.old.run("refresh", run.config, f"output={theirs}", *changes)
    printed = today.run("refresh", run.config, f"output={ours}", *changes)
    assert "Of the 1,000 rows read, 500 were new" in printed
    expected = predict(run.old, theirs, run.rows, tmp_path / "after.csv")
    assert np.abs(expected - before).max() > 0.01
    assert_same_scores(xdeepfm.Scorer(str(ours)).score(ROWS), expected)


@pytest.fixture(scope="module", params=CASES)
def registry(request, code_of, tmp_path_factory):
    """The release's versions for two days, and the scores that it gives with each."""
    case, folder = CASES[request.param], tmp_path_factory.mktemp("registry")
    old, output = code_of(case.commit), folder / "output"
    logs.write_days(folder / "logs", DATES, DAY_ROWS)
    data = {"train": f"{folder}/logs/{{date}}/*.csv"}
    if case.commit == VERSION_1:  # the other cases cover the default split
        data["split"] = {"by": "time", "column": "time"}
    config = write_config(
        folder,
        case,
        data=data,
        # With no averaging, a version scores with the very weights that the next one starts from.
        train={"epochs": 1, "batch_size": 100, "average": 0},
        retrain={"gate": {"auc": 0.2, "logloss": 0.2, "calibration": 0.5}},
    )
    for date in DATES[:2]:
        old.retrain(config, "--date", date)
    first, second = names = sorted(path.name for path in (output / "versions").iterdir())
    rows = write_csv(folder / "rows.csv", SECOND_DAY_ROWS)
    scores = {n: predict(old, output / "versions" / n, rows, folder / f"{n}.csv") for n in names}
    assert np.abs(scores[first] - scores[second]).max() > 0.01
    return SimpleNamespace(
        case=case,
        config=config,
        output=output,
        rows=rows,
        first=first,
        second=second,
        scores=scores,
    )


@pytest.fixture
def output(registry, tmp_path):
    """A copy of the registry's folder, for a test to change."""
    return shutil.copytree(registry.output, tmp_path / "output")


def second_day_scores(folder):
    return xdeepfm.Scorer(str(folder)).score(SECOND_DAY_ROWS)


def test_its_versions_score_the_same(registry, today, tmp_path):
    folders = {name: registry.output / "versions" / name for name in registry.scores}
    for name, folder in (folders | {"current": registry.output}).items():
        expected = registry.scores[registry.second if name == "current" else name]
        found = predict(today, folder, registry.rows, tmp_path / f"{name}.csv")
        assert_same_scores(found, expected)
        assert_same_scores(second_day_scores(folder), expected)


def test_its_versions_are_listed_and_rolled_back(registry, output, today):
    versions, periods = today.run("versions", output).split("\n\n")
    first, second = versions.splitlines()[1:]
    assert [line.split()[:2] for line in periods.splitlines()[1:]] == [
        [date, "promoted"] for date in DATES[:2]
    ]
    assert first.split()[:2] == [registry.first, "cold"]
    assert second.split()[:3] == ["*", registry.second, "warm"] and registry.first in second
    assert json.loads(today.run("versions", output, "--json"))["rolled_back_at"] is None

    today.run("rollback", output)
    assert f"* {registry.first}" in today.run("versions", output)
    assert_same_scores(second_day_scores(output), registry.scores[registry.first])
    today.run("rollback", output, "--to", registry.second)
    assert_same_scores(second_day_scores(output), registry.scores[registry.second])


def test_its_last_day_is_not_run_again(registry, output, today):
    before = write_times(output / "versions")
    words = ["retrain", registry.config, f"output={output}", "--date", DATES[1]]
    assert today.run(*words, "--next").strip() == "done"
    today.run(*words)
    assert write_times(output / "versions") == before
    assert Registry(str(output)).current_name() == registry.second


def test_the_next_day_starts_warm_from_its_version(registry, output, today):
    """With learning all but off, only a model that took over every row scores as its parent."""
    frozen = [f"train.{part}.lr=1e-9" for part in ("dense", "deep", "wide")]
    today.retrain(registry.config, f"output={output}", *frozen, "--date", DATES[2])
    third = today.run("versions", output).splitlines()[3]
    assert third.startswith(f"* {DATES[2]}") and "warm" in third and registry.second in third
    assert_same_scores(second_day_scores(output), registry.scores[registry.second])

    versions = Registry(str(output))
    parent, child = map(versions.dataset, (registry.second, versions.current_name()))
    assert child.data.split == parent.data.split
    assert child.data.split.by == ("time" if registry.case.commit == VERSION_1 else "hash")
    if registry.case.has_lookups:
        assert list(counted_rows(str(output))[0]) == DATES

    today.run("rollback", output)
    assert f"* {registry.second}" in today.run("versions", output)
