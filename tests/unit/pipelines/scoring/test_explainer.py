import itertools
import json
import math

import jsonschema
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from rigs import shop, shop_run
from rigs.outcomes import OWN_MODEL, write_own_model

from xdeepfm import Scorer, UserError
from xdeepfm.configs.schema import Trees
from xdeepfm.pipelines.artifacts.dataset_files import write_trees
from xdeepfm.pipelines.features import background
from xdeepfm.pipelines.features.bags import bags_of
from xdeepfm.pipelines.features.forest import tree_settings
from xdeepfm.pipelines.networks.pooling import first_rows
from xdeepfm.pipelines.scoring.predictor import Predictor
from xdeepfm.pipelines.scoring.server import endpoints
from xdeepfm.pipelines.scoring.server.served_model import ServedModel
from xdeepfm.pipelines.training.export import export


@pytest.fixture(scope="module")
def scorer(trained):
    return Scorer(trained)


@pytest.fixture
def train(train_here, tmp_path):
    def trained(*overrides, allow=()):
        export(train_here(tmp_path / "run", "train.epochs=1", *overrides)[0])
        return Scorer(tmp_path / "run", allow=allow)

    return trained


def shares_of(scorer, row):
    """Returns the main task's shares, which must add up to the logit of the row's score."""
    found = scorer.explain([row])[0]["predictions"]["probability"]
    (probability,) = scorer.score([row])
    assert found["base"] + sum(found["shares"].values()) == pytest.approx(found["total"], abs=1e-12)
    assert found["total"] == pytest.approx(math.log(probability / (1 - probability)), abs=1e-5)
    assert found["prediction"] == pytest.approx(probability, abs=1e-6)
    return found["shares"]


def encoded(scorer, row):
    """Returns the background, followed by the row."""
    model = scorer._model
    stored = background.stored_among(model.arrays.network)
    own = scorer._requests.encode(scorer._requests.columns_of([row], "rows")).rows.columns
    return pa.record_batch(
        {key: pa.concat_arrays([stored[key].to_arrow(), own[key].to_arrow()]) for key in own}
    )


def test_the_shares_are_near_the_exact_shapley_values(scorer, rows):
    model, table = scorer._model, encoded(scorer, rows[1])
    names, last = list(model.config.features), background.ROWS
    subsets = np.array(list(itertools.product([False, True], repeat=len(names))))
    places = np.where(subsets[:, :, None], last, np.arange(last))
    mixed = {
        key: table[key].take(places[:, names.index(key.partition(":")[2])].ravel())
        for key in table.column_names
    }
    worth = model.logits(pa.record_batch(mixed)).reshape(-1, last).mean(1, dtype=float)
    exact = {}
    for name, has in zip(names, subsets.T, strict=True):
        weights = [1 / len(names) / math.comb(len(names) - 1, n) for n in subsets[~has].sum(1)]
        exact[name] = np.dot(weights, worth[has] - worth[~has])
    largest = max(map(abs, exact.values()))
    assert largest > 0.05
    assert shares_of(scorer, rows[1]) == pytest.approx(exact, abs=0.01 * largest)


def test_a_linear_models_share_is_its_term_less_the_mean_term(train, rows):
    used = ["item", "history", "price", "slot.x.price"]
    scorer = train("model.name=lr", f"model.linear.fields={json.dumps(used)}")
    model, table, shares = scorer._model, encoded(scorer, rows[1]), shares_of(scorer, rows[1])
    for name, start in first_rows(model.network.groups["wide"]).items():
        bags = bags_of(table, [name])
        terms = bags.weights * model.tables["wide"][start + bags.ids, 0]
        terms = np.bincount(np.arange(len(table)).repeat(bags.lengths[0]), terms, len(table))
        assert shares[name] == pytest.approx(terms[-1] - terms[:-1].mean(), abs=1e-6)
    assert [name for name, share in shares.items() if share] == used


def test_a_tree_gives_its_share_to_the_feature_that_it_splits(train, clicks, rows):
    inputs = [{"feature": "price", "use": "value"}, {"feature": "log price", "use": "value"}]
    stump = {"inputs": inputs, "depth": 1, "trees": [{"1": {"input": 0, "threshold": 0}}]}
    write_trees(clicks.dataset, tree_settings(Trees(count=1, depth=1)), stump)
    scorer = train("model.name=gbdt_lr", "model.trees={count: 1, depth: 1, keep_features: false}")
    shares = shares_of(scorer, rows[1])
    # No tree splits on a vector, so the LR keeps those.
    assert [name for name, share in shares.items() if abs(share) > 1e-7] == ["price", "image"]


def test_your_own_model_in_int8_is_explained(train, rows, tmp_path, monkeypatch):
    write_own_model(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    words = f"model.name={OWN_MODEL}", "export.tables=int8"
    assert any(shares_of(train(*words, allow=OWN_MODEL), rows[1]).values())


def test_a_row_is_explained_alike_in_any_company_and_form(scorer, trained, rows):
    alone = Scorer(trained).explain([rows[1]])
    assert scorer.explain([rows[0] | {"price": 3, "user": 7}, rows[1]])[1:] == alone
    assert scorer.explain(pd.DataFrame(rows[1:3]))[:1] == alone
    assert scorer.explain([]) == []
    with pytest.raises(UserError, match="In row 1, column 'price'"):
        scorer.explain([rows[0], rows[1] | {"price": "dear"}])


def test_it_says_what_each_feature_was_read_as(scorer):
    row = {"user": 7.0, "item": "new", "history": ["item_1", "newer"], "slot": None}
    row |= {"price": "9.50", "image": "[1, 0, 2]", "time": "2026-03-31T14:07:00"}
    (found,) = scorer.explain([row])
    assert {name: own["value"] for name, own in found["features"].items()} == {
        "user": "7", "item": "new", "history": ["item_1", "newer"], "slot": None, "price": 9.5,
        "log price": 9.5, "image": [1, 0, 2], "hour": "14", "slot.x.price": [None, 9.5],
    }  # fmt: skip
    unknown = {name: own["unknown"] for name, own in found["features"].items() if own["unknown"]}
    assert unknown == {"item": ["new"], "history": ["newer"]} and found["looked_up"] == {}


def test_it_gives_the_values_that_were_looked_up(one_rank, tmp_path):
    run = shop_run.trained(tmp_path, one_rank)
    at = next(at for at, row in enumerate(run.by_hand[2]) if row["history"] and row["spent"])
    row, by_hand = shop_run.TEST_DAY[at], run.by_hand[2][at]
    own, found = Scorer(run.output).explain([row | {"views": 1234}, row])
    assert found["looked_up"].keys() == shop.FEATURES.keys() - {"user", "item"}
    for name in ("shelf", "size", "price", "views", "ctr", "spent"):
        assert found["features"][name]["value"] == pytest.approx(by_hand[name])
    assert found["looked_up"]["shelf"] == by_hand["shelf"]
    assert found["looked_up"]["views"] == by_hand["views"]
    assert found["predictions"]["probability"]["prediction"] == pytest.approx(run.scores[at])
    assert "views" not in own["looked_up"] and own["features"]["views"]["value"] == 1234


def test_a_bundle_without_a_background_starts_from_missing_values(trained, rows, caplog):
    scorer = Scorer(trained)
    arrays = scorer._model.arrays.network
    for name in [name for name in arrays if name.startswith(background.PREFIX)]:
        del arrays[name]
    (empty,) = scorer.score([dict.fromkeys(rows[0])])
    base = scorer.explain(rows[:1])[0]["predictions"]["probability"]["base"]
    assert 1 / (1 + math.exp(-base)) == pytest.approx(empty, abs=1e-6)
    assert "no background rows" in caplog.text


def test_the_server_answers_as_it_says_and_bounds_the_work(scorer, trained, rows, monkeypatch):
    model = ServedModel(str(trained), ())
    described, answer = (
        endpoints.describe_api(model, False),
        endpoints.explain(model, {"rows": rows[:2]}).content,
    )
    assert answer["explanations"] == scorer.explain(rows[:2])
    operation = described["paths"]["/explain"]["post"]
    request, response = (
        part["content"]["application/json"]["schema"] | {"components": described["components"]}
        for part in (operation["requestBody"], operation["responses"]["200"])
    )
    jsonschema.validate({"rows": rows[:2]}, request)
    jsonschema.validate(json.loads(json.dumps(answer, allow_nan=False)), response)

    monkeypatch.setattr(Predictor, "scores", lambda *_: pytest.fail("It was scored."))
    most = request["properties"]["rows"]["oneOf"][0]["maxItems"]
    assert most == 50_000 // (128 * 10)
    with pytest.raises(UserError, match=f"the limit is {most}"):
        endpoints.explain(model, {"rows": rows[: most + 1]})
    with pytest.raises(UserError, match="Send fewer, or shorter lists"):
        endpoints.explain(model, {"rows": 5 * [rows[0] | {"history": 9000 * ["item_1"]}]})


def test_messages_spell_a_missing_value_as_the_caller_does(scorer, trained, rows):
    row = {key.replace("slot", "place"): value for key, value in rows[0].items()}
    with pytest.raises(UserError, match=r"in rows\. Give a missing value as None\.$"):
        scorer.explain([row])
    with pytest.raises(UserError, match=r"in rows\. Give a missing value as null\.$"):
        endpoints.explain(ServedModel(str(trained), ()), {"rows": [row]})
