"""The gate within the cycle: losses that add up over versions, and hours too quiet to judge."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from rigs.days import DATES
from support import config_of

from xdeepfm.configs.errors import RefusedError
from xdeepfm.pipelines.artifacts.versions import DEFERRED, PROMOTED, Registry
from xdeepfm.pipelines.evaluation.comparison import Comparison
from xdeepfm.pipelines.evaluation.report import page
from xdeepfm.pipelines.preprocess.demo_log import click_log
from xdeepfm.pipelines.retraining import cycle, status
from xdeepfm.pipelines.retraining.versions import rollback
from xdeepfm.pipelines.training import stages


def runner(folder, ranks, **retrain):
    """Returns the registry, and a function that writes a period's rows and runs it."""
    config = config_of(
        output=f"{folder}/out",
        data={
            "train": f"{folder}/{{date:%Y-%m-%dT%H}}.parquet",
            "format": "parquet",
            "label": "clicked",
        },
        features={"item": {}, "slot": {}},
        model={"name": "lr"},
        train={"epochs": 1, "batch_size": 1000, "device": "cpu"},
        retrain=retrain,
    )

    def train(attempt):
        stages.train(attempt.config, ranks, parent=attempt.parent())

    def run(period, rows=1000, **options):
        path = folder / f"{(period + 'T00')[:13]}.parquet"
        if not path.exists():
            pq.write_table(click_log(rows, part=len(list(folder.iterdir()))), path)
        cycle.retrain(config, period, train, **options)

    return Registry(config.output), run


def test_losses_add_up_along_the_ancestry_and_each_way_out_works(tmp_path, one_rank, monkeypatch):
    def a_little_worse(comparison, *slice_names):
        result = measure(comparison, *slice_names)
        for difference in result["differences"]:
            result["metrics"][1]["logloss"] = result["metrics"][0]["logloss"] + 0.0015
            difference["logloss_interval"] = [0.0014, 0.0016]
        return result

    def versions_in_sum():
        return registry.current().gate["losses"]["logloss"]["versions"]

    measure = Comparison.result
    monkeypatch.setattr(Comparison, "result", a_little_worse)
    monkeypatch.setattr(page, "write_report", lambda *_: None)
    monkeypatch.setattr(status, "publish", lambda *_: None)
    registry, run = runner(tmp_path, one_rank, gate={"auc": 1, "calibration": 9})
    run(DATES[0])
    run(DATES[1])
    for date in DATES[2:4]:
        with pytest.raises(RefusedError, match=r"worsened by 0.0030 over 2 versions.*--accept"):
            run(date)
    run(DATES[3], accept=True)
    assert (registry.current().plan.date, versions_in_sum()) == (DATES[3], 1)
    run(DATES[4], rebuild=True)
    assert versions_in_sum() == 1
    rollback(registry, next(iter(registry.versions())))
    run(DATES[5])
    assert (registry.current().plan.date, versions_in_sum()) == (DATES[5], 1)


def test_a_quiet_hour_is_deferred_and_learned_with_the_next(tmp_path, one_rank):
    registry, run = runner(tmp_path, one_rank, period="1h", gate={"auc": 1, "calibration": 9})
    hours = [f"{DATES[1]}T{hour:02}" for hour in range(4)]
    for hour, rows in zip(hours, [1500, 10, 250, 1500], strict=True):
        run(hour, rows)
    days = [registry.day(hour) for hour in hours]
    assert [day.outcome for day in days] == [PROMOTED, DEFERRED, DEFERRED, PROMOTED]
    assert days[1].gate is None and "too few to judge it" in days[2].reasons[0]
    assert list(registry.current().plan.days) == hours


def test_a_candidate_may_add_a_position_and_change_its_blend(tmp_path, one_rank, caplog):
    """The old ranker put low items first, though the odd ones are the better."""

    def run(date, blend, **data):
        draw, rows = np.random.default_rng(int(date[-2:])), 12_000
        items = draw.integers(20, size=rows)
        slots = (items + 5 * draw.normal(size=rows)).reshape(-1, 6).argsort().argsort().ravel()
        columns = {"item": items, "slot": slots, "request": np.arange(rows) // 6}
        columns["clicked"] = draw.logistic(size=rows) < items % 2 - 0.7 * slots
        columns["like"] = draw.logistic(size=rows) < items % 3 - 2
        pq.write_table(pa.table(columns), tmp_path / f"{date}.parquet")
        data |= {"train": f"{tmp_path}/{{date}}.parquet", "label": "clicked", "group": "request"}
        config = config_of(
            output=f"{tmp_path}/out",
            data=data | {"format": "parquet"},
            features={"item": {}},
            tasks={"like": {}},
            blend=blend,
            model={"name": "lr"},
            train={"epochs": 3, "batch_size": 500, "device": "cpu", "wide": {"lr": 0.3}},
            retrain={"gate": {"gauc": 0.002}},
        )

        def train(attempt):
            stages.train(attempt.config, one_rank, parent=attempt.parent())

        cycle.retrain(config, date, train, rebuild=True)
        return Registry(config.output).current()

    run(DATES[0], {"probability": 1})
    version = run(DATES[1], {"probability": 1, "like": 2}, position="slot")
    new, old = version.gate["candidate"], version.gate["current"]
    assert version.plan.date == DATES[1] and "the blend.gauc" in version.gate["losses"]
    assert new["gauc"] < old["gauc"] - 0.02 and new["blended"]["gauc"] < old["blended"]["gauc"]
    assert new["with_position"]["gauc"] == pytest.approx(old["with_position"]["gauc"], abs=0.01)
    assert new["calibration"] == pytest.approx(1, abs=0.1)
    assert "The blend has changed" in caplog.text
