"""Spark and the local engine replay the same older rows, and keep the same sample."""

import pytest
from rigs.days import DATES, GENERATED, write_day
from support import contents

from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.engine.choice import SparkOnDemand
from xdeepfm.pipelines.preprocess import replay
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.readers import list_files
from xdeepfm.pipelines.sources import partitions
from xdeepfm.pipelines.sources.raw_rows import FileSet


def test_both_engines_write_the_same_bytes(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(partitions, "PARTITION_BYTES", 1)  # a task for each file
    local = SparkOnDemand(lambda: pytest.fail("The job asked for Spark."), is_chosen=False)
    for day in range(4):
        write_day(tmp_path, day, 500)

    def built(name, get_spark, days, parent):
        paths = [f"{tmp_path}/{DATES[day]}.csv" for day in days]
        words = [f"output={tmp_path / name}", f"data.train={paths[0]}", "retrain.replay_rows=1200"]
        sets = [FileSet(DATES[days[-1]], "train", list_files(paths, "the log", "csv"))]
        config = load_config("demo", [*GENERATED, *words])
        return preprocess(config, get_spark, sets, parent, replay=replay.Replay())

    parent, found = built("first", local, [0, 1], None), []
    for name, get_spark in (("local", local), ("spark", lambda: spark)):
        dataset = built(name, get_spark, [2, 3], parent)
        assert dataset.replay and dataset.rows["replayed"] == 1200 - dataset.fresh_rows
        files = contents(tmp_path / name / "dataset").items()
        found.append({path: data for path, data in files if path.endswith(".parquet")})
    assert found[0] == found[1]
