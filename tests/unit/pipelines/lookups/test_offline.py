"""Joins and aggregates on the local engine: preprocessing, scoring and retraining."""

import json
import logging
import shutil
from copy import deepcopy

import numpy as np
import pyarrow as pa
import pytest
from rigs import shop, shop_run
from rigs.days import UNGATED, retrain
from rigs.shop_run import TEST_DAY, without
from support import (
    config_of,
    probabilities,
    read_split,
    read_vocabulary,
    write_csv,
)

import xdeepfm
from xdeepfm import Scorer, UserError
from xdeepfm.configs.schema import Split
from xdeepfm.jobs import cli
from xdeepfm.pipelines import readers
from xdeepfm.pipelines.artifacts.lookups import StoredLookups
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.engine.local import LocalEngine
from xdeepfm.pipelines.evaluation.metrics import sigmoid
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.lookups import offline
from xdeepfm.pipelines.lookups.columns import now
from xdeepfm.pipelines.lookups.ledger import LogListing
from xdeepfm.pipelines.lookups.options import UpdateOptions
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.retraining.versions import rollback
from xdeepfm.pipelines.scoring.predictor import Predictor
from xdeepfm.pipelines.sources.raw_rows import FileSet, RawRows
from xdeepfm.pipelines.training import stages
from xdeepfm.pipelines.training.export import export

ADDED = ["shelf", "size", "tags", "price", *shop.AGGREGATES]
without_spark = shop_run.without_spark
pytestmark = pytest.mark.usefixtures("without_spark")


@pytest.fixture(scope="module")
def run(one_rank, tmp_path_factory):
    return shop_run.trained(tmp_path_factory.mktemp("shop"), one_rank)


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run.output, tmp_path / "run")


def test_update_and_enrich_match_a_plain_loop_and_leave_their_arguments_alone(run, tmp_path):
    config = shop.config(run.folder, tmp_path)
    files = readers.list_files([f"{run.folder}/2026-*.csv"], "data.train", "csv")
    listing = LogListing()
    listing.add(FileSet("train", "train", files), "the test")
    raw = RawRows(config.data, Encoder(config.features), listing.sets)
    empty, options = StoredLookups(str(tmp_path)), UpdateOptions(now(), log=listing)
    with offline.open_log(LocalEngine(), raw, empty, empty.url) as rows:
        first = offline.update(empty, rows, options)
        before = deepcopy(first.store)
        second = offline.update(first.store, rows, options)
        enriched = offline.enrich(second.rows, second.store, run.dataset.lookups.priors)
        (batch,) = enriched.raw.batches(0, {"item": "the test"})
    assert (first.stats.new, second.stats.new) == (len(batch), 0)
    assert first.store == before and not empty.entries and not rows.applied and not raw.added.rounds
    assert StoredLookups.read(empty.url) is None
    for name in ("shelf", "price", "views", "ctr", "spent", "dwell", "age"):
        expected = [row[name] for day in run.by_hand for row in day]
        assert batch.records.columns[name].to_pylist() == pytest.approx(expected), name


def test_every_way_of_scoring_has_the_trainers_values(run, tmp_path):
    shards = read_split(run.dataset.url, "test").combine_chunks().to_batches()[0]
    trained = sigmoid(Predictor(str(run.output)).logits(shards))
    np.testing.assert_allclose(np.sort(run.scores), np.sort(trained), atol=1e-6)

    scorer, source = Scorer(run.output), f"{run.folder}/{shop.DATES[2]}.csv"
    assert sorted(scorer.columns) == ["item", "time", "user"]
    assert cli.main(["predict", str(run.output), source, f"{tmp_path}/p.csv"]) == 0
    np.testing.assert_allclose(probabilities(tmp_path / "p.csv"), run.scores, atol=1e-6)
    assert cli.main(["compare", source, str(run.output), "--json", f"{tmp_path}/c.json"]) == 0
    (compared,) = json.loads((tmp_path / "c.json").read_text())["metrics"]
    for key in ("logloss", "gauc", "ndcg", "mrr", "hit_rate"):
        assert compared[key] == pytest.approx(run.metrics["test"][key], abs=1e-5)

    slate = TEST_DAY[3:6]
    context = {name: slate[0][name] for name in ("user", "time")}
    for ranked in scorer.rank(context, [{"item": row["item"]} for row in slate]):
        assert ranked.probability == pytest.approx(run.scores[3 + ranked.candidate], abs=1e-6)
    ours, theirs = scorer.onnx_inputs(slate), scorer.onnx_inputs(run.by_hand[2][3:6])
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-5)


def test_a_rows_own_value_wins_and_an_absent_or_null_one_is_looked_up(run, copy):
    scorer, rows = Scorer(copy), run.by_hand[2][30:90]
    mixed = [
        row | dict.fromkeys(ADDED[at % 3 :: 3]) if at % 4 else without([row], *ADDED)[0]
        for at, row in enumerate(rows)
    ]
    for given in (mixed, pa.Table.from_pylist(mixed[1:] + mixed[:1]).take([59, *range(59)])):
        np.testing.assert_allclose(scorer.score(given), run.scores[30:90], atol=1e-6)
    whole = next(row for row in rows if all(row[name] for name in ADDED))
    for change in ({"ctr": 0.99}, {"price": "1"}, {"history": []}, {"shelf": "s9"}):
        own, same = scorer.score([without([whole], *ADDED)[0] | change, whole])
        assert abs(own - same) > 1e-6

    shutil.rmtree(copy / "lookups")
    assert Scorer(copy).score([whole]) == pytest.approx(scorer.score([whole]))
    with pytest.raises(UserError, match="needs its lookups"):
        Scorer(copy).score(TEST_DAY)


def test_a_scorer_warns_of_labelled_rows_with_no_time(run, caplog):
    scorer = Scorer(run.output)
    for absent, warns in ((["time", "clicked"], False), (["time"], True)):
        scorer.score(without(TEST_DAY[:3], *absent))
        assert ("their own outcomes" in caplog.text) == warns


def test_labelled_rows_with_no_time_are_not_scored_with_later_values(run, tmp_path, capsys):
    path = write_csv(tmp_path / "rows.csv", without(TEST_DAY, "time"))
    assert cli.main(["compare", path, str(run.output)]) == 2
    assert "no column 'time'" in capsys.readouterr().err
    assert cli.main(["predict", str(run.output), path, f"{tmp_path}/p.csv"]) == 2
    assert "rows with a label and no 'time'" in capsys.readouterr().err
    path = write_csv(tmp_path / "live.csv", without(TEST_DAY, "time", "clicked"))
    assert cli.main(["predict", str(run.output), path, f"{tmp_path}/p.csv"]) == 0


def test_the_report_shows_what_they_add(run):
    page = (run.output / "report.html").read_text()
    assert all(f'id="{name}"' in page for name in ("aggregates-effect", "joins", "new-ids"))
    assert "NDCG@10" in page


def test_retraining_day_by_day_has_the_values_of_one_pass(run, one_rank, tmp_path):
    words = [f"data.train={run.folder}/{{date}}.csv", "data.valid=null", "data.test=null"]
    words += ["data.split={by: time, valid: 0.2, test: 0.2}", "data.backfill=8h", *UNGATED]
    config, registry = shop.config(run.folder, tmp_path, *words), Registry(str(tmp_path))
    for date in (shop.DATES[0], shop.DATES[2]):  # the day between them still happened
        retrain(config, date, one_rank, force=True)
    first, last = (registry.dataset(name) for name in registry.versions())
    assert last.lookups.priors == first.lookups.priors
    by_hand = shop.by_hand(first.lookups.priors["ctr"])[2]
    before = (tmp_path / "lookups/manifest.json").read_text()
    for _ in range(2):
        scorer = Scorer(tmp_path)
        np.testing.assert_allclose(scorer.score(TEST_DAY), scorer.score(by_hand), atol=1e-6)
        rollback(registry, next(iter(registry.versions())))
    assert (tmp_path / "lookups/manifest.json").read_text() == before
    assert xdeepfm.refresh(config).rows == 0


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"item": 7, "shelf": "a"}, {"item": "7.0", "shelf": "b"}], r"repeats.*'7' \(2 rows\)"),
        ([{"item": 7, "User": "a"}], r"there already: 'User' \(in the log\)"),
        ([{"item": 7, "size": "large"}], r"for the key '7', column 'size': 'large' is not a num"),
    ],
)
def test_a_bad_side_table_is_refused_with_an_example(run, tmp_path, rows, message):
    path = write_csv(tmp_path / "items.csv", rows)
    with pytest.raises(UserError, match=message):
        preprocess(shop.config(run.folder, tmp_path / "run", f"data.joins.items.url={path}"))


def test_init_proposes_aggregates_that_run_and_a_random_split_is_warned_of(
    tmp_path, capsys, caplog
):
    rows = without([row for number in range(5) for row in shop.day_of(number)], "seconds")
    assert cli.main(["init", write_csv(tmp_path / "log.csv", rows), "--label", "clicked"]) == 0
    (tmp_path / "my.yaml").write_text(capsys.readouterr().out)
    logging.getLogger("xdeepfm").propagate = True
    config = xdeepfm.load_config(tmp_path / "my.yaml", [f"output={tmp_path}/run"])
    assert {"item_rate_24h", "item_age", "user_count_7d"} <= config.data.aggregates.keys()
    config.data.split = Split(by="hash")
    assert preprocess(config).fields["item_age"].missing_rate["train"] < 0.2
    assert "the splits are not by time" in caplog.text


def test_an_exact_id_is_the_same_in_a_feature_a_key_and_a_history(one_rank, tmp_path):
    """`version` is declared exact. `build` has no feature, and its file has both spellings."""
    versions = ["1.1", "1.10", "1.3", "1.4"]
    log = [
        {"at": 1709600400 + 60 * n, "user": f"u{n % 4}", "clicked": n % 3 // 2}
        | dict.fromkeys(["version", "build"], versions[n % 4])
        for n in range(2000)
    ]
    notes = [{"build": each, "note": f"note {each}"} for each in versions]
    data = {"train": write_csv(tmp_path / "log.csv", log), "label": "clicked", "time": "at"}
    data["joins"] = {"notes": {"url": write_csv(tmp_path / "notes.csv", notes), "key": "build"}}
    data["aggregates"] = {
        "views": {"kind": "count", "by": "version", "window": "2h"},
        "history": {"kind": "last", "by": "user", "of": "version", "length": 2},
    }
    features = {"version": {"exact": True}, "note": {}}
    features["views"] = {"kind": "numeric", "encoding": "edges", "edges": [29.5, 30.5]}
    features["history"] = {"kind": "sequence", "target": "version"}
    train = {"device": "cpu", "epochs": 1, "batch_size": 500}
    config = config_of(output=f"{tmp_path}/run", data=data, features=features, train=train)
    dataset = preprocess(config)
    stages.train(config, one_rank)
    row = {"version": "1.10", "build": "1.10", "user": "u1", "at": 1709672400}
    found, ids = Scorer(export(config)).onnx_inputs([row]), read_vocabulary(dataset.url)
    assert found["ids:views"].item() == 3  # the bucket of 30
    assert found["sequence:history"].tolist() == [[ids["version", "1.10"][1]] * 2]
    assert found["ids:note"].item() == ids["note", "note 1.10"][1]
