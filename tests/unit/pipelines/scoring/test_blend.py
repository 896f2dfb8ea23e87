"""A stored blend, from the config to every way of scoring."""

import json
import shutil

import jsonschema
import numpy as np
import onnxruntime
import pytest
from support import read_csv, write_csv

from xdeepfm import Scorer, UserError, load_config
from xdeepfm.pipelines.artifacts.bundle import find_bundle
from xdeepfm.pipelines.scoring.files import predict
from xdeepfm.pipelines.scoring.onnx import write_onnx
from xdeepfm.pipelines.scoring.server import endpoints
from xdeepfm.pipelines.scoring.server.reloading import CurrentModel
from xdeepfm.pipelines.scoring.server.served_model import ServedModel
from xdeepfm.pipelines.tracking import pyfunc
from xdeepfm.pipelines.training import stages, trainer
from xdeepfm.pipelines.training.export import export

WORDS = ["train.epochs=1", "model.name=deepfm"]
BLEND = "blend={clicked: 1, skip: -2, watch: 0.0001}"
CONTEXT, ITEMS = {"user": "u3", "history": ["i1", "i2"]}, [{"item": f"i{n}"} for n in range(9)]
ROWS = [CONTEXT | item for item in ITEMS]


@pytest.fixture(scope="module")
def run(outcomes, one_rank, tmp_path_factory):
    output = tmp_path_factory.mktemp("blend")
    config = load_config(outcomes.config, [f"output={output}", *WORDS, BLEND])
    stages.train(config, one_rank)
    export(config)
    return config.output


def by_hand(each):
    return (
        np.array(each["probability"]) - 2 * np.array(each["skip"]) + np.array(each["watch"]) / 1e4
    )


def test_the_scorer_and_the_server_use_it_unless_given_another(run):
    model = ServedModel(run, ())
    predicted = model.predict(ROWS)
    expected = by_hand(predicted)
    assert (
        list(predicted)
        == list(model.predict([]))
        == ["probability", "like", "watch", "skip", "score"]
    )
    np.testing.assert_allclose(predicted["score"], expected)
    assert model.score(ROWS).tolist() == predicted["probability"].tolist()
    ranked, plain = model.rank(CONTEXT, ITEMS), model.rank(CONTEXT, ITEMS, blend={"probability": 1})
    assert [each.candidate for each in ranked] == np.argsort(-expected).tolist()
    assert [each.candidate for each in plain] == np.argsort(-predicted["probability"]).tolist()
    assert [each.candidate for each in plain] != [each.candidate for each in ranked]

    answers = {
        "/score": endpoints.score(model, {"rows": ROWS}).content,
        "/rank": endpoints.rank(model, {"context": CONTEXT, "candidates": ITEMS}).content,
        "/explain": endpoints.explain(model, {"rows": ROWS[:1]}).content,
    }
    np.testing.assert_allclose(answers["/score"]["score"], expected)
    assert list(answers["/score"]["tasks"]) == model.tasks
    assert answers["/rank"]["ranking"][0]["score"] == pytest.approx(expected.max(), abs=1e-5)
    described = endpoints.describe_api(model, needs_token=False)
    for path, answer in answers.items():
        response = described["paths"][path]["post"]["responses"]["200"]
        schema = response["content"]["application/json"]["schema"]
        assert set(schema["required"]) == answer.keys()
        schema = schema | {"components": described["components"]}
        jsonschema.validate(json.loads(json.dumps(answer, allow_nan=False)), schema)


def test_each_task_and_the_score_are_explained(run):
    scorer = Scorer(run)
    predicted, found = scorer.predict(ROWS[1:2]), scorer.explain(ROWS[1:2])[0]["predictions"]
    assert list(found) == list(predicted)
    for name, (value,) in predicted.items():
        total = value if name in ("watch", "score") else np.log(value / (1 - value))
        own = found[name]
        assert own["prediction"] == pytest.approx(value, rel=1e-5, abs=1e-6)
        assert own["base"] + sum(own["shares"].values()) == pytest.approx(total, rel=1e-5, abs=1e-5)


def test_onnx_and_mlflow_give_the_score(run, tmp_path):
    write_onnx(run, graph := str(tmp_path / "m.onnx"))
    scorer, by_onnx = Scorer(run), Scorer(run, onnx=graph)
    expected = scorer.predict(ROWS)
    (found,) = onnxruntime.InferenceSession(graph).run(["score"], scorer.onnx_inputs(ROWS))
    for scores in (found, by_onnx.predict(ROWS)["score"]):
        np.testing.assert_allclose(scores, by_hand(expected), atol=1e-5)
    first, second = (each.explain(ROWS[:1])[0]["predictions"] for each in (scorer, by_onnx))
    for name, own in first.items():
        assert second[name]["shares"] == pytest.approx(own["shares"], rel=1e-3, abs=1e-4)
    assert pyfunc._signature(find_bundle(run)).outputs.input_names() == list(expected)
    assert list(pyfunc._load_pyfunc(run).predict(ROWS)) == list(expected)


def test_another_blend_needs_no_training(run, outcomes, one_rank, tmp_path, monkeypatch):
    output, result = str(shutil.copytree(run, tmp_path / "run")), str(tmp_path / "p.csv")
    source = write_csv(tmp_path / "rows.csv", read_csv(outcomes.test)[:20])
    served = CurrentModel(output, ())
    served.load()

    def columns(*words):
        config = load_config(outcomes.config, [f"output={output}", *WORDS, *words])
        if words:
            stages.train(config, one_rank)
        export(config)
        served.load()
        predict(output, source, result)
        rows = read_csv(result)
        return {name: [float(row[name]) for row in rows] for name in list(rows[0])[1:]}

    monkeypatch.setattr(trainer, "fit", lambda *_: pytest.fail("It trained again."))
    predict(output, source, result)
    liked = columns("blend={like: 2}")
    assert liked.pop("score") == [2 * each for each in liked["like"]]
    best = served.model.rank(CONTEXT, ITEMS)[0]
    assert best.score == 2 * best.tasks["like"]
    with pytest.raises(UserError, match="not an earlier result"):
        columns()  # a model with no blend cannot tell that `score` from one that a user added
    assert "score" in read_csv(result)[0]
    (tmp_path / "p.csv").unlink()
    assert columns() == liked
    assert served.model.rank(CONTEXT, ITEMS)[0]._fields == ("candidate", "probability")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["blend={lik: 1}"], r"no task 'lik'\. Did you mean 'like'\?"),
        (["blend={buy: 1}"], r"Choose from: probability, like, watch, skip\.$"),
        (["blend={like: .nan}"], "like"),
        (["blend={like: much}"], "like"),
        (["blend={like: 0, probability: 0}"], "every weight is 0"),
        ([BLEND, "tasks.score.label=liked"], "so does tasks.score"),
        ([BLEND, "data.ids=[score]"], "so does data.ids"),
    ],
)
def test_a_bad_blend_is_refused_with_the_config(outcomes, words, message):
    with pytest.raises(UserError, match=message):
        load_config(outcomes.config, words)


def test_without_a_blend_the_name_score_is_free(outcomes):
    assert "score" in load_config(outcomes.config, ["tasks.score.label=liked"]).tasks
