"""Spark's tasks: their groups, their retries, and many of them."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from pyspark.sql import functions as F
from support import read_split, read_vocabulary
from unit.pipelines.engine import test_local
from unit.pipelines.preprocess.test_counting import scattered

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.pipelines.artifacts.dataset import SPLITS
from xdeepfm.pipelines.engine.base import check_visible
from xdeepfm.pipelines.engine.spark import SparkEngine, partitioning_key
from xdeepfm.pipelines.features.sketch import Sketch
from xdeepfm.pipelines.preprocess import counting, shards
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.preprocess.counting import SUMMARY_SCHEMA, Summary, SummaryTree
from xdeepfm.pipelines.readers import lines
from xdeepfm.pipelines.sources import partitions, raw_rows


class TestSparkEngine(test_local.EngineContract):
    @pytest.fixture
    def engine(self, spark):
        return SparkEngine(spark)


@pytest.mark.parametrize("count", [1, 7, 40, 300])
def test_each_group_gets_a_task_of_its_own(spark, count):
    spread = spark.range(count).repartition(count, partitioning_key(spark, "id", count))
    assert all(row[0] == row[1] for row in spread.select("id", F.spark_partition_id()).collect())


def test_summaries_add_up_in_order_through_a_tree(spark, monkeypatch):
    monkeypatch.setattr(counting, "TASK_MERGES", 3)
    monkeypatch.setattr(counting, "DRIVER_MERGES", 2)
    engine, tree = SparkEngine(spark), SummaryTree(10)

    def task(_):
        for n in reversed(range(10)):
            sketches, negatives = {"x": Sketch.of(np.array([n, n + 0.5]))}, Counter([str(n)])
            yield tree.send(Summary(sketches=sketches, values=n, negatives=negatives), n)

    found = tree.total(engine, engine.generate(1, task, SUMMARY_SCHEMA))
    assert found.values == 45 and found.sketches["x"].values.tolist() == [n / 2 for n in range(20)]
    assert list(found.negatives) == list("0123456789")


def test_a_transient_error_is_retried_and_bad_input_is_not(spark, tmp_path):
    def attempts(kind):
        marks = tmp_path / kind.__name__

        def task(number):
            with open(marks, "a") as file:
                file.write("x")
            if marks.read_text() == "x":
                raise kind("the first attempt fails")
            return 1

        return SparkEngine(spark).call(1, task), marks.read_text()

    assert attempts(JobError) == ([1], "xx")
    with pytest.raises(UserError, match="the first attempt fails"):
        attempts(UserError)
    assert (tmp_path / "UserError").read_text() == "x"


def test_outputs_that_are_not_shared_fail(spark, tmp_path):
    unshared = SparkEngine(spark, {}, str(tmp_path / "marker"))
    with pytest.raises(UserError, match="do not see the same files"):
        unshared.call(1, str)
    (tmp_path / "here").touch()
    check_visible(str(tmp_path), ["here"])
    with pytest.raises(UserError, match="do not see the same files"):
        check_visible(str(tmp_path), ["here", "train/elsewhere"])


def test_many_partitions_spans_and_slices_give_the_same_dataset(spark, tmp_path, monkeypatch):
    config = scattered(tmp_path / "log", [20] * 6 + [900])
    monkeypatch.setattr(lines, "FILE_SPLIT_BYTES", 8000)
    first = preprocess(config)
    rejects = Path(first.url, first.rejects).iterdir()
    found = [json.loads(line) for file in rejects for line in file.read_text().splitlines()]
    assert sorted((Path(each["file"]).name, each["line"]) for each in found) == [
        (f"{at:03}.csv", line) for at in range(7) for line in (3, 901 if at == 6 else 21)
    ]

    def in_small_steps(task):
        """A worker imports its own modules, so it makes the change itself."""

        def run(batches):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(raw_rows, "MAX_BATCH_ROWS", 50)
                patch.setattr(counting, "SPAN_BYTES", 3000)
                patch.setattr(shards, "BUFFER_BYTES", 3000)
                yield from task(batches)

        return run

    plain_map = SparkEngine.map
    monkeypatch.setattr(
        SparkEngine,
        "map",
        lambda self, frame, task, *schema: plain_map(self, frame, in_small_steps(task), *schema),
    )
    monkeypatch.setattr(shards, "SLICE_VALUES", 1000)
    monkeypatch.setattr(partitions, "PARTITION_BYTES", 2 * partitions.OPEN_BYTES)
    config.dataset.url = str(tmp_path / "again")
    second = preprocess(config)
    assert read_vocabulary(second.url) == read_vocabulary(first.url)
    assert all(
        read_split(second.url, split).equals(read_split(first.url, split)) for split in SPLITS
    )
    assert second.splits == first.splits
