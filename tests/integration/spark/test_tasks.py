"""Spark's tasks: their groups, their retries, and many of them."""

import json
from pathlib import Path

import numpy as np
import pytest
from pyspark.sql import functions as F
from support import read_split, read_vocabulary
from unit.pipelines.engine.test_blobs import scattered

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.pipelines.artifacts.dataset import SPLITS
from xdeepfm.pipelines.engine import spark as tasks
from xdeepfm.pipelines.engine.spark import Engine
from xdeepfm.pipelines.features.sketch import Sketch
from xdeepfm.pipelines.preprocess import checks, shards, summary, survey
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.preprocess.summary import SUMMARY, Summary
from xdeepfm.pipelines.readers import lines
from xdeepfm.pipelines.sources import partitions, raw_rows


@pytest.mark.parametrize("count", [1, 7, 40])
def test_each_group_gets_a_task_of_its_own(spark, count):
    spread = spark.range(count).repartition(count, tasks._own_partition("id", count))
    assert all(row[0] == row[1] for row in spread.select("id", F.spark_partition_id()).collect())


def test_summaries_add_up_in_order_through_a_tree(spark, monkeypatch):
    monkeypatch.setattr(summary, "TASK_MERGES", 3)
    monkeypatch.setattr(summary, "DRIVER_MERGES", 2)

    def total(error_from):
        def task(_):
            for n in reversed(range(10)):
                sketches = {"x": Sketch.of(np.array([n, n + 0.5]))}
                error = f"partition {n}" if n >= error_from else None
                yield Summary(sketches=sketches, values=n, error=error).to_rows(n)

        own = Engine(spark, {})
        return summary.total(own, own.for_each(1, task, tasks.in_sql(SUMMARY)), 10)

    found = total(error_from=99)
    assert found.values == 45 and found.sketches["x"].values.tolist() == [n / 2 for n in range(20)]
    with pytest.raises(UserError, match=r"^partition 4$"):
        total(error_from=4)


def test_a_passing_error_is_retried_and_bad_input_is_not(spark, tmp_path):
    def attempts(kind):
        marks = tmp_path / kind.__name__

        def task(number):
            with open(marks, "a") as file:
                file.write("x")
            if marks.read_text() == "x":
                raise kind("the first attempt fails")
            yield Summary(values=1).to_rows(number)

        own = Engine(spark, {})
        frame = own.for_each(1, summary.reporting_bad_input(task), tasks.in_sql(SUMMARY))
        return summary.total(own, frame, 1).values, marks.read_text()

    assert attempts(JobError) == (1, "xx")
    with pytest.raises(UserError, match="the first attempt fails"):
        attempts(UserError)
    assert (tmp_path / "UserError").read_text() == "x"


def test_outputs_that_are_not_shared_fail(spark, tmp_path):
    unshared = Engine(spark, {}, str(tmp_path / "marker"))
    with pytest.raises(UserError, match="do not see the same files"), tasks.task_errors():
        unshared.for_each(1, lambda _: iter([]), "n long").collect()
    (tmp_path / "here").touch()
    checks.check_visible(str(tmp_path), ["here"])
    with pytest.raises(UserError, match="do not see the same files"):
        checks.check_visible(str(tmp_path), ["here", "train/elsewhere"])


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
                patch.setattr(raw_rows, "RUN_ROWS", 50)
                patch.setattr(survey, "SPAN_BYTES", 3000)
                patch.setattr(shards, "HELD_BYTES", 3000)
                yield from task(batches)

        return run

    plain_map = Engine.map
    monkeypatch.setattr(
        Engine,
        "map",
        lambda self, frame, task, schema: plain_map(self, frame, in_small_steps(task), schema),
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
