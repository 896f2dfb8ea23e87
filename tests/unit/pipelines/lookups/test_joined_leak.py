"""The daily check finds a side table's column that starts to leak the label."""

import numpy as np
import pytest
from rigs.days import DATES, retrain
from support import config_of, write_csv

from xdeepfm.configs.errors import RefusedError
from xdeepfm.pipelines.engine.choice import SparkOnDemand
from xdeepfm.pipelines.retraining import planning

ROWS = 1000
NO_SPARK = SparkOnDemand(lambda: pytest.fail("The job asked for Spark."), is_chosen=False)


def test_a_joined_column_that_is_filled_in_after_the_click(one_rank, tmp_path):
    draw, visits = np.random.default_rng(0), []
    for day in range(3):
        items, numbers = draw.integers(20, size=ROWS), day * ROWS + np.arange(ROWS)
        labels = (draw.random(ROWS) < 0.1 + 0.02 * items).astype(int)
        rows = zip(labels, items, numbers, strict=True)
        write_csv(
            tmp_path / f"{DATES[day]}.csv",
            [{"label": y, "item": i, "visit": n} for y, i, n in rows],
        )
        depths = 1 + (labels if day == 2 else draw.permutation(labels))
        visits += [{"visit": n, "depth": d} for n, d in zip(numbers, depths, strict=True)]
    config = config_of(
        output=str(tmp_path / "out"),
        data={
            "train": f"{tmp_path}/{{date}}.csv",
            "joins": {
                "visits": {"url": write_csv(tmp_path / "visits.csv", visits), "key": "visit"}
            },
        },
        features={"item": {}, "depth": {}},
        model={"name": "lr"},
        train={"epochs": 1, "batch_size": 200, "device": "cpu"},
        retrain={"gate": {"auc": 1, "logloss": 9, "calibration": 9}},
    )
    retrain(config, DATES[0], one_rank)
    assert planning.check(config, DATES[1], get_spark=NO_SPARK).plan
    with pytest.raises(RefusedError, match="depth seems to leak the label") as raised:
        planning.check(config, DATES[2], get_spark=NO_SPARK)
    assert raised.value.status == 3
    assert planning.check(config, DATES[2], get_spark=NO_SPARK, accept=True).plan
