"""Joins and aggregates on Spark. Most tests of lookups are unit tests on the local engine."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from rigs import counted, shop, shop_run
from rigs.shop_run import TEST_DAY, without
from support import (
    probabilities,
    read_split,
    write_csv,
)

import xdeepfm
from xdeepfm import Scorer, UserError
from xdeepfm.jobs import cli
from xdeepfm.pipelines.artifacts.lookups import StoredLookups, map_part
from xdeepfm.pipelines.engine.choice import SparkOnDemand
from xdeepfm.pipelines.lookups import segments, writer
from xdeepfm.pipelines.lookups.ledger import read_ledger
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.retraining.refresh import refresh
from xdeepfm.pipelines.scoring.server.reloading import CurrentModel


@pytest.fixture(scope="module")
def run(spark, one_rank, tmp_path_factory):
    return shop_run.trained(tmp_path_factory.mktemp("shop"), one_rank)


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run.output, tmp_path / "run")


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
    assert max(len(each.parts) for entry in entries for each in entry.segments) > 1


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
        server.try_reload()
        np.testing.assert_allclose(server.model.score(rows[:5]), run.scores[own[:5]], atol=1e-6)
        if period == 0:
            rows = rows[1:]  # the rebuild has stored the first, though it was not yet to be seen
        if period < 2:
            write_csv(stream / f"{period}.csv", rows)
            assert xdeepfm.refresh(config).rows == len(rows)
    assert "stale" not in caplog.text
    assert xdeepfm.refresh(config).rows == 0
    xdeepfm.export(
        shop.config(run.folder, copy, "data.keep_negatives=0.8", f"dataset.url={run.dataset.url}")
    )
    assert (
        len(list((copy / "lookups/parts").iterdir())) == len(shop.AGGREGATES) + 2 + 1
    )  # with the tables and the ledger

    with pytest.raises(UserError, match="no longer have"):
        scorer.score(shop.DAYS[1])
    scorer.score(without(TEST_DAY[:3], "time"))
    assert "The lookups are stale" in caplog.text


def test_scoring_on_spark_has_the_trainers_values_and_needs_the_time(run, tmp_path, capsys):
    predict = ["predict", "--spark", str(run.output)]
    assert cli.main([*predict, f"{run.folder}/{shop.DATES[2]}.csv", f"{tmp_path}/p.csv"]) == 0
    scores = probabilities(tmp_path / "p.csv/scores-0000000.csv")
    np.testing.assert_allclose(scores, run.scores, atol=1e-6)

    untimed = write_csv(tmp_path / "rows.csv", without(TEST_DAY, "time"))
    assert cli.main([*predict, untimed, f"{tmp_path}/untimed.csv"]) == 2
    assert "rows with a label and no 'time'" in capsys.readouterr().err


def test_refresh_stores_the_same_lookups_on_both_engines(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "PART_BYTES", shop_run.SMALL_PART_BYTES)
    monkeypatch.setattr(segments, "SMALL_BYTES", 3 * shop_run.SMALL_PART_BYTES)
    monkeypatch.setattr("xdeepfm.pipelines.retraining.refresh.now", lambda: 2 * 10**15)
    shop.write_files(tmp_path)
    local = SparkOnDemand(lambda: pytest.fail("The job asked for Spark."), is_chosen=False)
    found = []
    for name, get_spark in (("local", local), ("spark", lambda: spark)):
        for overrides in (["data.test=null"], []):  # the second refresh adds a day
            config = shop.config(tmp_path, tmp_path / name, *overrides)
            refresh(config, get_spark, None, rebuild=False, force=False, forget_snapshots=False)
        store = StoredLookups.read(f"{tmp_path}/{name}/lookups")
        entries = {
            key: replace(
                entry,
                parts=[map_part(store.url, part) for part in entry.timeline_parts()],
                segments=[each[:2] for each in entry.segments],
                ledger=read_ledger(store.url, entry),
            )
            for key, entry in store.entries.items()
        }
        found.append(replace(store, url="", entries=entries))
    assert found[0] == found[1]
    assert max(len(entry.parts) for entry in found[0].entries.values()) > 1


def test_a_querys_periods_are_counted_again_only_when_their_files_change(
    spark, tmp_path, monkeypatch, caplog
):
    log = counted.CountedLog(tmp_path, monkeypatch, "logs/{date}/*.csv", "1d")
    log.clock, query = counted.START + 2 * counted.DAY, "data.sql=SELECT * FROM log WHERE watch > 0"
    starts = [counted.START, counted.START + counted.DAY]
    first, second = (counted.rows_between(start, start + counted.DAY, 150) for start in starts)
    log.write("logs/2026-03-01/0.csv", first)
    log.write("logs/2026-03-02/0.csv", second[::2])
    log.refresh(query)
    log.write("logs/2026-03-02/1.csv", second[1::2])
    kept = [row for row in second if row["watch"]]
    assert log.refresh(query).rows == sum(row["watch"] > 0 for row in second[1::2])
    assert f"Of the {len(kept)} rows read" in caplog.text

    log.aggregates["days"] = {"kind": "count", "by": ["item"], "window": 2 * counted.DAY}
    assert log.refresh(query).rows == 0
    log.assert_counts([row for row in first if row["watch"]] + kept)
