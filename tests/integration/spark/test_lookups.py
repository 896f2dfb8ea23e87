"""Joins and aggregates through Spark, scoring, `refresh` and retraining."""

import json
import logging
import shutil
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from rigs import shop
from rigs.days import UNGATED, retrain
from support import probabilities, read_split, write_csv

import xdeepfm
from xdeepfm import Scorer, UserError
from xdeepfm.configs.schema import Split
from xdeepfm.jobs import cli
from xdeepfm.pipelines.artifacts.lookups import StoredLookups
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.evaluation.metrics import sigmoid
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.preprocess.lookups import storing
from xdeepfm.pipelines.retraining.rollback import rollback
from xdeepfm.pipelines.scoring.predictor import Predictor
from xdeepfm.pipelines.serving.current import CurrentModel
from xdeepfm.pipelines.training import stages

TEST_DAY = shop.DAYS[2]
ADDED = ["shelf", "size", "tags", "price", *shop.AGGREGATES]


@pytest.fixture(scope="module")
def run(spark, one_rank, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    shop.write_files(folder)
    config = shop.config(folder, folder / "run", "data.keep_negatives=0.8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(storing, "PART_BYTES", 10_000)  # so that some lookups have several parts
        dataset = preprocess(config)
    metrics = stages.train(config, one_rank)
    xdeepfm.export(config)
    return SimpleNamespace(
        folder=folder,
        output=folder / "run",
        dataset=dataset,
        metrics=metrics,
        by_hand=shop.by_hand(dataset.lookups.priors["ctr"]),
        scores=Scorer(folder / "run").score(TEST_DAY),
    )


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run.output, tmp_path / "run")


def without(rows, *names):
    return [{key: value for key, value in row.items() if key not in names} for row in rows]


def test_the_dataset_is_that_of_rows_joined_and_counted_by_hand(run, tmp_path):
    for date, rows in zip(shop.DATES, run.by_hand, strict=True):
        write_csv(tmp_path / f"{date}.csv", rows)
    plain = shop.config(tmp_path, tmp_path / "run", "data.keep_negatives=0.8", lookups=False)
    expected = preprocess(plain)
    for split in expected.splits:
        ours, theirs = read_split(run.dataset.url, split), read_split(expected.url, split)
        assert ours.schema == theirs.schema
        for name in ours.column_names:
            if name.startswith("value:") or not name.endswith((":spent", ":dwell")):
                for own, other in zip(
                    ours[name].to_pylist(), theirs[name].to_pylist(), strict=True
                ):
                    assert own == pytest.approx(other, abs=1e-5), name

    counted = [row["clicked"] for row in run.by_hand[0] if row["shelf"]]
    assert run.dataset.lookups.priors == {"ctr": pytest.approx(np.mean(counted))}
    matched = [row["shelf"] is not None for rows in run.by_hand for row in rows]
    assert run.dataset.lookups.match_rates["items"] == pytest.approx(np.mean(matched))
    entries = StoredLookups.read(f"{run.output}/lookups").entries.values()
    assert max(len(entry.parts) for entry in entries) > 1


def test_every_way_of_scoring_has_the_trainers_values(run, tmp_path):
    shards = read_split(run.dataset.url, "test").combine_chunks().to_batches()[0]
    trained = sigmoid(Predictor(str(run.output)).logits(shards))
    np.testing.assert_allclose(np.sort(run.scores), np.sort(trained), atol=1e-6)

    scorer, source = Scorer(run.output), f"{run.folder}/{shop.DATES[2]}.csv"
    assert sorted(scorer.columns) == ["item", "time", "user"]
    for result, flags in (("one.csv", []), ("spark.csv", ["--spark"])):
        assert cli.main(["predict", *flags, str(run.output), source, f"{tmp_path}/{result}"]) == 0
    for path in (tmp_path / "one.csv", tmp_path / "spark.csv/scores-0000000.csv"):
        np.testing.assert_allclose(probabilities(path), run.scores, atol=1e-6)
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


def test_a_day_replayed_through_refresh_scores_as_in_training(run, copy, tmp_path, caplog):
    stream = tmp_path / "stream"
    stream.mkdir()
    config = shop.config(run.folder, copy, f"data.test={stream}", "data.backfill=8h")
    in_order = sorted(range(len(TEST_DAY)), key=lambda at: TEST_DAY[at]["time"])
    write_csv(stream / "first.csv", [TEST_DAY[in_order[0]]])  # its slate is cut in two
    scorer = Scorer(copy)
    scorer.score(TEST_DAY[:1])
    server = CurrentModel(str(copy), allow=())
    server.load()
    caplog.clear()  # its trial row has today's time

    xdeepfm.refresh(config, until=shop.DATES[2], rebuild=True)
    for period in range(3):
        end = shop.START + 2 * shop.DAY + (period + 1) * shop.REFRESH
        own = [at for at in in_order if end - shop.REFRESH <= TEST_DAY[at]["time"] < end]
        rows = [TEST_DAY[at] for at in own]
        np.testing.assert_allclose(scorer.score(rows), run.scores[own], atol=1e-6)
        server.look()
        np.testing.assert_allclose(server.model.score(rows[:5]), run.scores[own[:5]], atol=1e-6)
        if period == 0:
            delayed = [row for row in shop.DAYS[1] if row["time"] % shop.DAY >= 23 * shop.HOUR]
            assert xdeepfm.refresh(config).rows == 1 + len(delayed)
            rows = rows[1:]
        if period < 2:
            write_csv(stream / f"{period}.csv", rows)
            assert xdeepfm.refresh(config).rows == len(rows)
    assert "stale" not in caplog.text
    assert xdeepfm.refresh(config).rows == 0
    xdeepfm.export(
        shop.config(run.folder, copy, "data.keep_negatives=0.8", f"dataset.url={run.dataset.url}")
    )
    assert len(list((copy / "lookups/parts").iterdir())) == len(shop.AGGREGATES) + 2

    with pytest.raises(UserError, match="no longer have"):
        scorer.score(shop.DAYS[1])
    scorer.score(without(TEST_DAY[:3], "time"))
    assert "The lookups are stale" in caplog.text


def test_labelled_rows_with_no_time_are_not_scored_with_later_values(run, tmp_path, capsys):
    path = write_csv(tmp_path / "rows.csv", without(TEST_DAY, "time"))
    assert cli.main(["compare", path, str(run.output)]) == 2
    assert "no column 'time'" in capsys.readouterr().err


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
    spark, tmp_path, capsys, caplog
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
