import json
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from rigs.days import DATES, GENERATED, UNGATED, ids_of, retrain, write_day
from rigs.kills import tensors
from support import contents, read_csv, read_vocabulary

import xdeepfm
from xdeepfm.configs.errors import JobError, RefusedError, UserError
from xdeepfm.jobs import cli
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.retraining import cycle, days, planning
from xdeepfm.pipelines.retraining.measurement import compare_on_day
from xdeepfm.pipelines.scoring.predictor import Predictor
from xdeepfm.pipelines.training import trainer
from xdeepfm.pipelines.training.evaluate import evaluate_split

ROWS = 6000
SMALL = [
    "train.epochs=2",
    "train.batch_size=200",
    "train.device=cpu",
    "model.dnn.layers=[16]",
    "model.cin.layers=[4]",
    "train.wide.optimizer=ftrl",
    "dataset.min_count=3",
    "retrain.half_life_days=null",
    "retrain.warm_steps=400",
]


def words_for(logs, output, *overrides):
    return [*GENERATED, *SMALL, f"data.train={logs}/{{date}}.csv", f"output={output}", *overrides]


@pytest.fixture(scope="module")
def replayed(one_rank, tmp_path_factory):
    """Days 1, 2 and 4 are good, and day 3's labels are shuffled. Days 5 and 6 have not been run."""
    logs, output = tmp_path_factory.mktemp("logs"), tmp_path_factory.mktemp("replayed")
    for day in range(6):
        write_day(logs, day, ROWS, shuffled=day == 2)
    for date in DATES[:4]:
        retrain(
            load_config(
                "demo",
                words_for(logs, output, *UNGATED, f"retrain.window={3 if date == DATES[3] else 1}"),
            ),
            date,
            one_rank,
        )
    registry = Registry(str(output))
    return SimpleNamespace(
        logs=logs,
        output=output,
        registry=registry,
        folders=[registry.folder(name) for name in registry.versions()],
    )


@pytest.fixture
def own(replayed, tmp_path):
    """A copy of the registry, and a config for it."""
    shutil.copytree(replayed.output, tmp_path / "out")
    registry = Registry(str(tmp_path / "out"))
    return SimpleNamespace(
        registry=registry,
        config=lambda *more: load_config("demo", words_for(replayed.logs, tmp_path / "out", *more)),
    )


def test_good_days_are_promoted_and_a_bad_one_stays_out(replayed):
    plans = [version.plan for version in replayed.registry.versions().values()]
    assert [(plan.warm, plan.days) for plan in plans] == [
        (False, {DATES[0]: "body"}),
        (True, {DATES[0]: "held", DATES[1]: "body"}),
        (True, {DATES[1]: "held", DATES[3]: "body"}),
    ]
    assert [plan.epochs for plan in plans] == [None, 2, 2]
    assert [plan.parent for plan in plans] == [None, plans[0].name, plans[1].name]
    assert "labels may be broken" in replayed.registry.day(DATES[2]).faults[0]
    assert Predictor(str(replayed.output)).bundle.url == f"{replayed.folders[-1]}/model"


def test_vocabularies_grow_and_each_row_is_counted_once(replayed):
    first, last = (StoredDataset.read(f"{folder}/dataset") for folder in replayed.folders[::2])
    assert ids_of(replayed.folders[0]).items() < ids_of(replayed.folders[-1]).items()
    assert first.fields["price"].fitted == last.fields["price"].fitted
    users = {
        value: entry
        for (table, value), entry in read_vocabulary(f"{replayed.folders[-1]}/dataset").items()
        if table == "user"
    }
    assert (
        sum(count for count, _ in users.values())
        == 3 * ROWS - last.splits["valid"].rows - last.splits["test"].rows
    )
    assert sorted(number for count, number in users.values() if count >= 3) == list(
        range(2, last.fields["user"].table_rows)
    )
    daily = [
        Counter(row["user"] for row in read_csv(replayed.logs / f"{DATES[day]}.csv"))
        for day in (0, 1, 3)
    ]
    assert any(
        number and all(counts[user] == 1 for counts in daily) for user, (_, number) in users.items()
    )


def test_versions_are_compared_oldest_first(replayed, tmp_path):
    words = [f"{replayed.logs}/{DATES[4]}.csv", replayed.registry.output, "--versions"]
    assert cli.main(["compare", *words, "--json", str(tmp_path / "c.json")]) == 0
    result = json.loads((tmp_path / "c.json").read_text())
    assert result["models"] == sorted(replayed.registry.versions()) and result["differences"]


def test_the_gate_scores_the_rows_that_were_held_out(replayed):
    version = replayed.registry.current()
    trained = json.loads(Path(replayed.folders[-1], "metrics.json").read_text())["test"]
    assert version.gate["candidate"]["rows"] == version.gate["current"]["rows"] == trained["rows"]
    assert version.gate["candidate"]["auc"] == pytest.approx(trained["auc"], abs=1e-5)
    low, high = version.gate["auc_difference"]
    assert (low + high) / 2 == pytest.approx(
        version.gate["candidate"]["auc"] - version.gate["current"]["auc"], abs=1e-5
    )


def test_a_warm_start_keeps_the_state_and_moves_no_prediction(own, one_rank, monkeypatch):
    parent, start, fit = own.registry.folder(own.registry.current_name()), {}, trainer.fit

    def spy(model, batches, *others):
        start.update({name: part.tensor.clone() for name, part in model.parts()})
        start["test"] = evaluate_split(model, batches, "test", top_k=10)
        fit(model, batches, *others)

    monkeypatch.setattr(trainer, "fit", spy)
    before = read_vocabulary(f"{parent}/dataset")
    retrain(own.config(*UNGATED, "retrain.growth=0", "retrain.least_growth=25"), DATES[4], one_rank)
    assert start["test"]["logloss"] == pytest.approx(
        own.registry.current().gate["current"]["logloss"], abs=1e-6
    )
    old = tensors(parent)
    for name in ("tables/deep/user/squares", "tables/wide/user/residual"):
        assert start[name].equal(torch.cat([old[name], torch.zeros(25, old[name].shape[1])]))
    assert start["network/cin.head/exp_avg_sq"].equal(
        old["network/cin.head/exp_avg_sq"]
    ) and before == read_vocabulary(f"{parent}/dataset")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[: text.index("\n", len(text) // 5)], "rows, where"),
        (lambda text: text.replace("\n0,", "\n1,", ROWS // 3), "positive rate"),
        (lambda text: text.replace("site_", "web_"), "values of site are unknown"),
    ],
)
def test_a_day_that_looks_wrong_is_refused_unless_forced(own, replayed, tmp_path, change, message):
    logs = shutil.copytree(replayed.logs, tmp_path / "logs")
    path = logs / f"{DATES[4]}.csv"
    path.write_text(change(path.read_text()))
    config = own.config(f"data.train={logs}/{{date}}.csv", "retrain.window=2")
    with pytest.raises(RefusedError, match=message):
        planning.check(config, DATES[4])
    assert DATES[4] not in planning.check(config, DATES[5]).plan.days
    planning.check(config, DATES[4], force=True)
    assert DATES[4] in planning.check(config, DATES[5]).plan.days


def test_a_day_that_is_missing_or_unfinished(own, tmp_path):
    config = own.config(f"data.train={tmp_path}/{{date:%m/%d}}", "retrain.checks.marker=_SUCCESS")
    for make, message in [
        ("", "does not exist"),
        ("a.csv", "has no _SUCCESS"),
        ("_temporary", "_temporary is there"),
    ]:
        if make:
            (tmp_path / "03/05").mkdir(parents=True, exist_ok=True)
            (tmp_path / "03/05" / make).touch()
        with pytest.raises(UserError, match=message):
            planning.check(config, DATES[4])
    (tmp_path / "03/05/_temporary").rename(tmp_path / "03/05/_SUCCESS")
    assert len(days.fetch(config, DATES[4], None).files) == 1 and own.registry.day(DATES[4]) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.dim=8", "model.dim is 10 there and 8 here"),
        ("features.browser.hash_buckets=9", "features.browser"),
        ("model.name=gbdt_lr", "gbdt_lr"),
    ],
)
def test_a_changed_model_is_refused_or_starts_cold(own, change, message):
    config = own.config(change) if "gbdt" not in change else own.config()
    config.model.name = "gbdt_lr" if "gbdt" in change else config.model.name
    with pytest.raises(UserError, match=message):
        planning.check(config, DATES[4])
    config.retrain.on_change = "cold"
    assert not planning.check(config, DATES[4]).plan.warm


def test_a_window_is_trained_on_again_only_if_asked(own):
    words = ["retrain.window=5", "retrain.repeat_days=true", "retrain.warm_steps=59"]
    plan = planning.check(own.config(*words), DATES[4]).plan
    assert plan.days == {DATES[0]: "all", DATES[1]: "all", DATES[3]: "all", DATES[4]: "body"}
    assert plan.epochs == 1
    plan = planning.check(own.config("retrain.window=5"), DATES[5]).plan
    assert plan.days == {DATES[3]: "held", DATES[4]: "all", DATES[5]: "body"}


def test_a_warm_start_keeps_a_further_epoch_only_for_a_clear_gain(replayed):
    kept = []
    for folder in replayed.folders[1:]:
        first, second = json.loads(Path(folder, "training.json").read_text())["history"]
        is_clear = second["valid_auc"] - first["valid_auc"] > 0.02
        kept.append(json.loads(Path(folder, "metrics.json").read_text())["best_epoch"])
        assert kept[-1] == (2 if is_clear else 1) and second["rate"] == 1
    assert 1 in kept


def test_rebuilds_can_be_scheduled(own):
    assert [
        planning.check(own.config("retrain.rebuild_days=5", "model.dnn.dropout=0"), date).plan.warm
        for date in DATES[4:6]
    ] == [True, False]


def test_the_current_model_is_scored_even_if_a_column_has_gone(own, replayed, tmp_path):
    (tmp_path / f"{DATES[4]}.csv").write_text(
        (replayed.logs / f"{DATES[4]}.csv").read_text().replace('"browser"', '"agent"')
    )
    config = own.config(f"data.train={tmp_path}/{{date}}.csv", "features.browser=null")
    files = days.fetch(config, DATES[4], None)
    models = [Predictor(config.output)]
    scored = compare_on_day(
        config.data, Encoder(config.features), files, models, ROWS, only_test=False
    )
    assert scored.rows == ROWS


def test_a_refused_model_changes_nothing_and_missed_days_are_caught_up(
    own, replayed, one_rank, capfd
):
    current, strict = own.registry.current_name(), "retrain.gate.auc=-0.4"
    retrain(own.config(strict), DATES[4], one_rank)
    assert "its AUC is" in capfd.readouterr().out and own.registry.current_name() == current
    words = ["retrain", "demo", *words_for(replayed.logs, own.registry.output, strict)]
    assert (
        cli.main([*words, "--date", DATES[4]]) == 3 and "is refused" not in capfd.readouterr().out
    )
    assert cli.main([*words, "--date", DATES[3]]) == 0 and "nothing to do" in capfd.readouterr().out

    assert cli.main(["rollback", own.registry.output]) == 0
    attempted = []

    def stop(attempt):
        attempted.append(attempt.plan.date)
        raise RefusedError("not trained")

    cycle.catch_up(own.config(), DATES[5], stop)
    assert attempted == [DATES[4]]  # day 3 was refused, and day 4 has been promoted once
    retrain(own.config(*UNGATED, "retrain.keep=1"), DATES[5], one_rank)
    assert [name[:10] for name in own.registry.versions()] == [DATES[1], DATES[5]]
    capfd.readouterr()
    assert (
        cli.main(["versions", own.registry.output]) == 0
        and f"* {DATES[5]}" in capfd.readouterr().out
    )


def test_a_run_killed_at_any_stage_continues(own, one_rank, monkeypatch):
    config, current = own.config(*UNGATED), own.registry.current_name()

    def die(*_):
        raise KeyboardInterrupt

    places = [
        "training.trainer.evaluate_split",
        "retraining.gate.judge",
        "artifacts.versions.Registry.write_version",
        "artifacts.versions.Registry.make_current",
    ]
    for place in places:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(f"xdeepfm.pipelines.{place}", die)
            retrain(config, DATES[4], one_rank)
        assert own.registry.current_name() == current
    with own.registry.lock(), pytest.raises(JobError, match="Another job"):
        retrain(config, DATES[4], one_rank)
    assert retrain(config, DATES[4], one_rank) == 0 and own.registry.current().plan.date == DATES[4]


def test_pruning_leaves_what_is_not_ours(own, one_rank):
    versions, oldest = Path(own.registry.output, "versions"), own.registry.names()[0]
    theirs = [
        versions / "2020-notes/a.txt",
        versions / "2020-01-01-abcdef/model/weights.bin",
        versions / oldest / "model/notes.txt",
    ]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    retrain(own.config(*UNGATED, "retrain.keep=1"), DATES[4], one_rank)
    assert [path.read_text() for path in theirs] == ["mine"] * 3
    assert list(contents(versions / oldest)) == ["model/notes.txt"]


def test_a_finished_runs_output_is_refused(replayed, trained_copy, capfd):
    before = contents(trained_copy)
    words = words_for(replayed.logs, trained_copy)
    assert cli.main(["retrain", "demo", *words, "--date", DATES[0]]) == 2
    assert "holds a run, whose model the first version would hide" in capfd.readouterr().err
    assert contents(trained_copy) == before


def test_a_run_is_refused_among_versions(own, clicks):
    with pytest.raises(UserError, match="holds the versions"):
        xdeepfm.train(load_config(clicks.config, [f"output={own.registry.output}"]))


def test_a_key_that_a_version_lacks_does_not_stop_a_warm_start(own):
    checkpoint = own.registry.checkpoint(own.registry.current())
    del checkpoint.settings["model"]["product"], checkpoint.settings["model"]["cin"]["bias"]
    checkpoint.write_manifest()
    assert planning.check(own.config(), DATES[4]).plan.warm
    with pytest.raises(UserError, match=r"model\.cin\.bias is false there and true here"):
        planning.check(own.config("model.cin.bias=true"), DATES[4])


def test_a_warm_start_keeps_the_shape_that_the_config_leaves_unset(own, one_rank, caplog):
    config = own.config(*UNGATED)
    config.model.dim = config.unset["model", "dim"] = 12  # as if that were now the default
    retrain(config, DATES[4], one_rank)
    assert own.registry.current().plan.date == DATES[4] and own.registry.current().plan.warm
    assert Predictor(config.output).config.model.dim == 10
    assert "keeps model.dim=10" in caplog.text


def test_of_two_overlapping_runs_only_one_promotes(own, one_rank):
    config = own.config(*UNGATED)
    planning.check(config, DATES[5])
    retrain(config, DATES[4], one_rank)
    with pytest.raises(UserError, match="current version has changed"):
        cycle.retrain(config, DATES[5], print, ["gate"])
