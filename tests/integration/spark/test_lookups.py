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
from support import (
    config_of,
    contents,
    flip_a_bit,
    probabilities,
    read_split,
    read_vocabulary,
    write_csv,
)

import xdeepfm
from xdeepfm import Scorer, UserError
from xdeepfm.configs.schema import Split
from xdeepfm.jobs import cli
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.lookups import StoredLookups
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.evaluation.metrics import sigmoid
from xdeepfm.pipelines.features.bags import MISSING
from xdeepfm.pipelines.lookups.batch import storing
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.retraining import cycle
from xdeepfm.pipelines.retraining.rollback import rollback
from xdeepfm.pipelines.scoring.predictor import Predictor
from xdeepfm.pipelines.scoring.server.current import CurrentModel
from xdeepfm.pipelines.scoring.server.metrics import Metrics
from xdeepfm.pipelines.training import stages
from xdeepfm.pipelines.training.export import export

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


def test_a_scorer_warns_of_labelled_rows_with_no_time(run, caplog):
    scorer = Scorer(run.output)
    for absent, warns in ((["time", "clicked"], False), (["time"], True)):
        scorer.score(without(TEST_DAY[:3], *absent))
        assert ("their own outcomes" in caplog.text) == warns


def test_labelled_rows_with_no_time_are_not_scored_with_later_values(run, tmp_path, capsys):
    path = write_csv(tmp_path / "rows.csv", without(TEST_DAY, "time"))
    assert cli.main(["compare", path, str(run.output)]) == 2
    assert "no column 'time'" in capsys.readouterr().err
    for flags in ([], ["--spark"]):
        assert cli.main(["predict", *flags, str(run.output), path, f"{tmp_path}/p.csv"]) == 2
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


ITEMS = [{"item": n, "category": "wxyz"[n % 4], "price": 5 + n % 40} for n in range(300)]
RECODED = [row | {"category": "wxyz"[(row["item"] + 1) % 4]} for row in ITEMS]
RENAMED = [without([row], "price")[0] | {"list_price": row["price"]} for row in ITEMS]
REQUESTS = [{"item": n} for n in range(300)]


def item_log(day):
    draw = np.random.default_rng(day)
    return [
        {"time": shop.START + day * shop.DAY + 40 * n, "item": item}
        | {"clicked": int(draw.random() < 0.1 + 0.25 * (item % 4))}
        for n, item in enumerate(draw.integers(0, 300, 2000).tolist())
    ]


def items_config(folder, *overrides):
    data = {"train": f"{folder}/{shop.DATES[0]}.csv", "label": "clicked", "time": "time"}
    data["joins"] = {"items": {"url": f"{folder}/items", "key": "item"}}
    tree = {"output": f"{folder}/run", "data": data, "model": {"name": "lr"}}
    tree["features"] = {"category": {}, "price": {"kind": "numeric"}}
    tree["train"] = {"device": "cpu", "epochs": 1, "batch_size": 100}
    return xdeepfm.load_config(tree, overrides)


def write_items(folder, rows):
    write_csv(folder / "items/part-0.csv", rows)


@pytest.fixture(scope="module")
def saved_items(spark, one_rank, tmp_path_factory):
    folder = tmp_path_factory.mktemp("items") / "now"
    (folder / "items").mkdir(parents=True)
    (folder / "items/_SUCCESS").touch()
    write_items(folder, ITEMS)
    for day, date in enumerate(shop.DATES[:2]):
        write_csv(folder / f"{date}.csv", item_log(day))
    preprocess(config := items_config(folder))
    stages.train(config, one_rank)
    export(config)
    return folder, shutil.copytree(folder, folder.with_name("saved"))


@pytest.fixture
def items(saved_items):
    """A run with one side table. It is in the same place each time, which the stamps go by."""
    folder, saved = saved_items
    shutil.rmtree(folder)
    return shutil.copytree(saved, folder)


def test_a_broken_or_unfinished_side_table_is_refused_and_the_lookups_stay(items):
    config, before = items_config(items), contents(items / "run/lookups/parts")
    scores = Scorer(items / "run").score(REQUESTS)
    new_keys = [row | {"item": f"sku-{row['item']}"} for row in ITEMS]
    for rows, cause in ((new_keys, "0% of a sample"), (RENAMED, "column 'price'.*list_price")):
        write_items(items, rows)
        with pytest.raises(UserError, match=f"{cause}.*--force") as raised:
            xdeepfm.refresh(config)
        assert raised.value.status == 3

    (items / "items/_SUCCESS").rename(items / "items/_temporary")
    with pytest.raises(UserError, match=r"unfinished: .*_temporary is there"):
        xdeepfm.refresh(config)
    (items / "items/_temporary").unlink()
    with pytest.raises(UserError, match=r"unfinished: .* has no _SUCCESS"):
        xdeepfm.refresh(config)
    assert contents(items / "run/lookups/parts") == before
    assert Scorer(items / "run").score(REQUESTS).tolist() == scores.tolist()

    xdeepfm.refresh(config, force=True)
    found = Scorer(items / "run").onnx_inputs(REQUESTS)
    assert set(found["ids:price"][:, 0]) == {MISSING} and len(np.unique(found["ids:category"])) == 4


def test_an_unreadable_row_costs_itself_and_past_rows_keep_their_snapshot(items, caplog):
    def categories(scorer, rows):
        return scorer.onnx_inputs(rows)["ids:category"][:, 0].tolist()

    scorer, past = Scorer(items / "run"), [row | {"time": shop.START} for row in REQUESTS]
    old, dataset = categories(scorer, REQUESTS), StoredDataset.read(f"{items}/run/dataset")
    trained = read_split(dataset.url, "train").sort_by("ids:category")["ids:category"]
    write_items(items, [RECODED[0] | {"price": "ask us"}, *RECODED[1:]])
    xdeepfm.refresh(items_config(items))
    assert "1 of the table's 300 rows cannot be read" in caplog.text
    assert categories(scorer, REQUESTS) == [MISSING, *old[2:], old[0]]
    assert categories(scorer, past) == old

    again = preprocess(items_config(items, "overwrite=true"))
    assert again.fingerprint != dataset.fingerprint and again.lookups.match_rates == {"items": 1}
    assert read_split(again.url, "train").sort_by("ids:category")["ids:category"] == trained
    assert read_vocabulary(again.url) == read_vocabulary(items.with_name("saved") / "run/dataset")
    xdeepfm.refresh(items_config(items), forget_snapshots=True)
    assert categories(scorer, past) == categories(scorer, REQUESTS)


def test_damaged_lookups_are_refused_tried_again_and_rebuilt(items):
    def metric(name):
        return Metrics(server).registry.get_sample_value(f"xdeepfm_{name}")

    server, manifest = CurrentModel(f"{items}/run", allow=()), items / "run/lookups/manifest.json"
    server.load()
    scores = server.model.score(REQUESTS).tolist()
    write_items(items, RECODED)
    xdeepfm.refresh(items_config(items))
    (part,) = (items / "run/lookups/parts").iterdir()
    content = part.read_bytes()
    flip_a_bit(part)
    server.look()
    assert metric("serving_load_failing") == metric("lookup_load_failures_total") == 1
    assert server.model.score(REQUESTS).tolist() == scores
    with pytest.raises(UserError, match=f"{part.name} is damaged.*--rebuild"):
        xdeepfm.refresh(items_config(items))

    part.write_bytes(content)
    server.look()
    newer = server.model.score(REQUESTS).tolist()
    assert metric("serving_load_failing") == 0 and newer != scores
    part.write_bytes(b"")
    manifest.write_bytes(b"")
    assert server.model.score(REQUESTS).tolist() == newer
    xdeepfm.refresh(items_config(items), rebuild=True)
    assert Scorer(items / "run").score(REQUESTS).tolist() == newer


def test_retraining_refuses_a_cut_table_and_keeps_each_days_own(items, one_rank, capsys):
    """The log has no time here, so a row's day decides its snapshot."""
    words = [f"data.train={items}/{{date}}.csv", f"output={items}/daily", "data.time=null"]
    config = items_config(items, *words, *UNGATED, "retrain.window=2", "retrain.repeat_days=true")
    registry = Registry(config.output)
    retrain(config, shop.DATES[0], one_rank)
    before = contents(items / "daily/lookups/parts")
    write_items(items, ITEMS[:3])
    retrain(config, shop.DATES[1], one_rank)
    assert "has 3 keys, where it had 300" in capsys.readouterr().out
    assert registry.day(shop.DATES[1]).faults and contents(items / "daily/lookups/parts") == before

    write_items(items, ITEMS[:270])
    assert cycle.next_stage(config, shop.DATES[1]) == "check"
    cycle.retrain(config, shop.DATES[1], print, ["check", "preprocess"])
    unmatched = sum(row["item"] >= 270 for row in item_log(1))
    dataset = registry.dataset(registry.day(shop.DATES[1]).plan.name)
    assert dataset.lookups.match_rates["items"] == pytest.approx(1 - unmatched / 4000)


def test_an_exact_id_is_the_same_in_a_feature_a_key_and_a_history(spark, one_rank, tmp_path):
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
