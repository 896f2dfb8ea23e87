"""A small dataset is built without Spark, and is the one that Spark builds."""

import contextlib

import pytest
from support import contents, read_csv, write_csv

from xdeepfm.pipelines.artifacts.dataset import Ageing
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.engine import local
from xdeepfm.pipelines.engine.session import SparkOnDemand, spark_on_demand
from xdeepfm.pipelines.preprocess import build, summary, vocabulary
from xdeepfm.pipelines.readers import list_files
from xdeepfm.pipelines.sources.raw_rows import FileSet


def no_spark():
    raise AssertionError("Spark was asked for")


def built(clicks, folder, get_spark, *words, **options):
    config = load_config(clicks.config, [f"dataset.url={folder}", *words])
    dataset = build.preprocess(config, get_spark, **options)
    files = contents(folder).items()
    return dataset, {k: v for k, v in files if ".lock" not in k and "seconds" not in k}


@pytest.mark.parametrize("case", ["plain", "by time, with rejects", "with a parent"])
def test_the_dataset_is_sparks_byte_for_byte(spark, clicks, tmp_path, monkeypatch, case):
    words, options = [], {}
    if case == "by time, with rejects":
        monkeypatch.setattr(summary, "DRIVER_MERGES", 1)
        monkeypatch.setattr(vocabulary, "RANGE_BYTES", 2**13)
        rows = read_csv(clicks.train)
        rows[7]["price"] = "cheap"
        words = [f"data.train={write_csv(tmp_path / 'log.csv', rows)}", "data.valid=null"]
        words += ["data.split={by: time, column: time, test: 0}"]
    if case == "with a parent":
        sets = [
            FileSet(split, split, list_files([path], "a test", "csv"))
            for split, path in (
                ("train", clicks.test),
                ("valid", clicks.valid),
                ("test", clicks.train),
            )
        ]
        options = {
            "sets": sets,
            "parent": clicks.dataset,
            "ageing": Ageing(days=3, half_life_days=2),
        }
    _, by_spark = built(clicks, tmp_path / "a", lambda: spark, *words, **options)
    _, here = built(clicks, tmp_path / "b", SparkOnDemand(no_spark, False), *words, **options)
    assert here == by_spark and len(here) > 4


@pytest.mark.parametrize("limit", ["MOST_FILE_BYTES", "MOST_FRAME_BYTES"])
def test_spark_takes_over_from_a_size(spark, clicks, tmp_path, monkeypatch, caplog, limit):
    monkeypatch.setattr(local, limit, 100_000)
    dataset, _ = built(clicks, tmp_path / "a", SparkOnDemand(lambda: spark, False))
    assert "with Spark" in caplog.text and dataset.fields == clicks.dataset.fields


def test_a_spark_that_is_named_or_running_is_used(spark, clicks, monkeypatch):
    def is_chosen(*words):
        with contextlib.ExitStack() as stack:
            return stack.enter_context(
                spark_on_demand(load_config(clicks.config, words).spark)
            ).is_chosen

    assert is_chosen()
    monkeypatch.setattr("xdeepfm.pipelines.engine.session._running_session", lambda: None)
    assert is_chosen("spark.master=local") and not is_chosen()
