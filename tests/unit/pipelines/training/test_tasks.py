"""Several labels and a history, from raw rows to scores."""

import json
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rigs.outcomes import CONFIG, outcome_rows
from sklearn.metrics import log_loss, mean_squared_error, r2_score, roc_auc_score
from support import assert_same_weights, read_csv, read_split, read_vocabulary, write_csv

import xdeepfm
from xdeepfm.configs.errors import UserError
from xdeepfm.jobs import cli
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.features.bags import Bag, EncodedRows, as_arrow, places_of
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.scoring.server import endpoints
from xdeepfm.pipelines.scoring.server.served_model import ServedModel
from xdeepfm.pipelines.training import stages


@pytest.fixture(scope="module")
def run(outcomes, one_rank, tmp_path_factory):
    words = ["model.sharing=ple", "train.epochs=6", "train.dense.lr=0.01"]
    config = load_config(outcomes.config, [f"output={tmp_path_factory.mktemp('tasks')}", *words])
    metrics = stages.train(config, one_rank)
    xdeepfm.export(config)
    return config.output, metrics


def column(rows, name):
    return np.array([float(row[name] or "nan") for row in rows])


def test_each_task_is_learned_and_calibrated_despite_sampling_and_missing_labels(run):
    _, metrics = run
    test = metrics["test"]
    like, watch, skip = (test["tasks"][name] for name in CONFIG["tasks"])
    assert test["auc"] > 0.75 and like["given"]["auc"] > 0.72 and skip["auc"] > 0.7
    assert watch["given"]["r2"] > 0.25 and like["gauc"] > 0.7
    for own in (test, like, like["given"], watch, watch["given"], skip):
        assert own["calibration"] == pytest.approx(1, abs=0.08)
    assert not [warning for warning in metrics["warnings"] if "task" in warning]


def test_the_metrics_are_those_of_predicts_columns(run, outcomes, tmp_path):
    output, metrics = run
    for _ in range(2):  # an earlier result with tasks is replaced
        assert cli.main(["predict", output, outcomes.test, str(tmp_path / "p.csv")]) == 0
    rows, found = read_csv(outcomes.test), read_csv(tmp_path / "p.csv")
    assert list(found[0]) == ["row", "probability", "like", "watch", "skip"]
    tasks, clicked = metrics["test"]["tasks"], column(rows, "clicked") == 1

    known = np.array([row["skipped"] != "NA" for row in rows])
    skipped, p = np.array([row["skipped"] == "Skipped" for row in rows]), column(found, "skip")
    assert tasks["skip"]["rows"] == known.sum() < len(rows)
    assert tasks["skip"]["auc"] == pytest.approx(roc_auc_score(skipped[known], p[known]), abs=1e-5)
    assert tasks["skip"]["logloss"] == pytest.approx(log_loss(skipped[known], p[known]), abs=1e-5)

    liked, p = column(rows, "liked"), column(found, "like") / column(found, "probability")
    known = ~np.isnan(liked)
    assert (p < 1).all() and tasks["like"]["rows"] == (known | ~clicked).sum()
    assert tasks["like"]["given"]["logloss"] == pytest.approx(
        log_loss(liked[known], p[known]), abs=1e-5
    )

    watched, p = column(rows, "watch_ms"), column(found, "watch")
    assert tasks["watch"]["rmse"] == pytest.approx(mean_squared_error(watched, p) ** 0.5, rel=1e-5)
    assert tasks["watch"]["r2"] == pytest.approx(r2_score(watched, p), abs=1e-5)


def test_the_scorer_onnx_and_a_blend_agree(run, outcomes, trained, tmp_path):
    output, rows = run[0], read_csv(outcomes.test)[:60]
    scorer = xdeepfm.Scorer(output)
    predicted = scorer.predict(rows)
    assert cli.main(["onnx", output, str(tmp_path / "m.onnx")]) == 0
    by_onnx = xdeepfm.Scorer(output, onnx=tmp_path / "m.onnx").predict(rows)
    with pytest.raises(UserError, match="was not written from the model at"):
        xdeepfm.Scorer(trained, onnx=tmp_path / "m.onnx")
    alone = [scorer.predict([row]) for row in rows[:10]]
    for name, values in predicted.items():
        np.testing.assert_allclose(by_onnx[name], values, rtol=1e-4)
        np.testing.assert_allclose([own[name][0] for own in alone], values[:10], rtol=1e-4)

    context, items = {"user": "u3", "history": ["i1", "i2"]}, [{"item": f"i{n}"} for n in range(9)]
    each = scorer.predict([context | item for item in items])
    expected = each["probability"] - 2 * each["skip"] + 1e-4 * each["watch"]
    ranked = scorer.rank(context, items, blend={"clicked": 1, "skip": -2, "watch": 1e-4})
    assert [own.candidate for own in ranked] == np.argsort(-expected).tolist()
    assert ranked[0].score == pytest.approx(expected.max(), abs=1e-5)
    assert {at for at, _ in scorer.rank(context, items, top_k=2)} == {1, 2}
    with pytest.raises(UserError, match=r"no task 'lik'\. Did you mean 'like'"):
        scorer.rank(context, items, blend={"lik": 1})


@pytest.mark.parametrize("shared", [["user", "history"], ["item"], ["item", "history"]])
def test_the_server_ranks_as_it_scores_each_task(run, outcomes, shared):
    model, rows = ServedModel(run[0], ()), read_csv(outcomes.test)[:40]
    context = {"user": "u3", "item": "i4", "history": ["i1", "i2"]}
    context = {key: context[key] for key in shared}
    candidates = [{key: row[key] for key in model.columns if key not in shared} for row in rows]
    scored = endpoints.score(model, {"rows": [context | each for each in candidates]}).content
    request = {"context": context, "candidates": candidates, "blend": {"like": 1}}
    ranked = endpoints.rank(model, request).content

    in_order = sorted(ranked["ranking"], key=lambda each: each["candidate"])
    for name in CONFIG["tasks"]:
        found = [each["tasks"][name] for each in in_order]
        np.testing.assert_allclose(found, scored["tasks"][name], rtol=1e-4)
    paths = endpoints.describe_api(model, needs_token=False)["paths"]
    for path, answer in {"/score": scored, "/rank": ranked}.items():
        schema = paths[path]["post"]["responses"]["200"]["content"]["application/json"]["schema"]
        jsonschema.validate(json.loads(json.dumps(answer, allow_nan=False)), schema)


def test_a_file_that_is_no_graph_is_refused(run, tmp_path):
    (tmp_path / "m.onnx").write_text("not a graph")
    with pytest.raises(UserError, match="Cannot open the ONNX file"):
        xdeepfm.Scorer(run[0], onnx=tmp_path / "m.onnx")


def test_the_report_and_compare_show_each_task(run, outcomes, tmp_path, capsys):
    output, metrics = run
    tasks, page = metrics["test"]["tasks"], Path(output, "report.html").read_text()
    for figure in (tasks["like"]["given"]["auc"], tasks["skip"]["auc"]):
        assert f"{figure:.4f}" in page
    assert (
        cli.main(["compare", outcomes.test, output, output, "--json", str(tmp_path / "c.json")])
        == 0
    )
    assert "Task watch" in capsys.readouterr().out
    compared = json.loads((tmp_path / "c.json").read_text())["tasks"]
    for name, key in (("like", "auc"), ("like", "gauc"), ("watch", "rmse"), ("skip", "logloss")):
        assert compared[name]["metrics"][1][key] == pytest.approx(tasks[name][key], rel=1e-4)
    assert compared["watch"]["differences"] == [{"rmse": 0, "rmse_interval": [0, 0]}]


def test_a_run_resumes_exactly_and_a_new_weight_is_another_run(outcomes, one_rank, tmp_path):
    def train(name, *words):
        words = [
            f"output={tmp_path / name}",
            "model.sharing=mmoe",
            "train.deep.optimizer=adam",
            *words,
        ]
        stages.train(load_config(outcomes.config, words), one_rank)

    train("whole")
    train("parts", "train.epochs=1")
    train("parts")
    assert_same_weights(tmp_path / "parts", tmp_path / "whole", exact=True)
    with pytest.raises(UserError, match=r"task_weights.like is 0.5 there and 2"):
        train("parts", "tasks.like.weight=2")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["tasks.like.given=skip"], "neither data.label nor a binary task that is listed before"),
        (["tasks.skip.given=watch"], "neither data.label nor a binary task"),
        (["tasks.watch.threshold=3"], "applies only to a binary task"),
        (["tasks.probability.label=x"], "two columns called 'probability'"),
        (["features.liked.kind=numeric"], "features.liked reads the label of tasks.like"),
        (["model.name=lr", "model.sharing=mmoe"], "needs a hidden vector, and lr has none"),
        (["model.experts.count=2"], "needs mmoe or ple"),
        (["model.sharing=mmoe", "model.experts.levels=3"], "applies only to ple"),
        (
            [*(f"tasks.{name}=null" for name in CONFIG["tasks"]), "model.sharing=ple"],
            "needs `tasks`",
        ),
        (["features.history.target=null"], "target is not set"),
        (["features.history.target=history"], "must name a categorical or multi"),
        (["features.history.share=user"], "share must be 'item'"),
        (["features.history.pooling=mean"], "does not apply to a sequence"),
        (["features.history.max_length=5000"], "at most 1,000"),
        (["features.user.share=history"], "with a table of its own"),
        (["train.deep.features.history.frozen=true"], "belongs on 'item'"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_contradictions_are_refused(words, message):
    with pytest.raises(UserError, match=message):
        load_config(CONFIG, words)


def test_labels_that_teach_nothing_or_contradict_their_condition_are_named(tmp_path, caplog):
    rows = outcome_rows(300, 0)
    for row in rows[:50]:
        row["liked"] = 1
    path = write_csv(tmp_path / "log.csv", [row | {"empty": "", "same": 7} for row in rows])
    words = [f"data.train={path}", f"output={tmp_path}/run"]
    for task, message in (
        ("{label: empty}", "no training row has a value in the column 'empty'"),
        ("{label: same, kind: regression}", "the label is 7 in every training row"),
    ):
        with pytest.raises(UserError, match=message):
            preprocess(load_config(CONFIG, [*words, f"tasks.other={task}"]))
    unclicked = sum(not row["clicked"] for row in rows[:50])
    assert f"{unclicked} rows have liked without clicked" in caplog.text


def test_a_sequence_is_as_long_as_the_aggregate_that_it_reads():
    last = "data.aggregates.history={kind: last, by: user, of: item, length: 80}"
    config = load_config(CONFIG, ["data.time=at", last, "features.history.max_length=null"])
    assert config.features["history"].max_length == 80


def test_a_sequence_keeps_its_newest_values_in_order(outcomes):
    names = {
        id: value
        for (table, value), (_, id) in read_vocabulary(outcomes.url).items()
        if table == "item"
    }
    stored = read_split(outcomes.url, "test")["ids:history"].to_pylist()
    written = [row["history"].split("|")[-5:] for row in read_csv(outcomes.test)]
    assert sorted("|".join(map(names.get, ids)) for ids in stored) == sorted(map("|".join, written))


@given(st.lists(st.lists(st.integers(2, 99), max_size=4), min_size=2), st.integers(0, 1))
def test_each_place_is_a_bag_of_one_id_or_none(histories, start):
    ids = np.array([id for history in histories for id in history], int)
    bag = Bag(ids, np.array(list(map(len, histories))))
    rows = as_arrow(EncodedRows(bag.columns("h"), len(histories))).slice(start)
    padded = [[None] * (4 - len(history)) + history for history in histories[start:]]
    by_place = [history[place] for place in range(4) for history in padded]
    bags = places_of(rows, "h", 4)
    assert bags.ids.tolist() == [id for id in by_place if id]
    assert bags.lengths.ravel().tolist() == [int(id is not None) for id in by_place]
