"""A small dataset is built without Spark, and is the one that Spark builds."""

import contextlib
import hashlib
import shutil

import pytest
from rigs import shop, shop_run
from support import contents, read_csv, write_csv

from xdeepfm.pipelines.artifacts.dataset import Ageing
from xdeepfm.pipelines.artifacts.usage import read_preprocess_usage
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.engine.choice import SparkOnDemand
from xdeepfm.pipelines.engine.session import spark_on_demand
from xdeepfm.pipelines.lookups import writer
from xdeepfm.pipelines.preprocess import build, counting, dataset_lookups, vectors, vocabulary
from xdeepfm.pipelines.readers import list_files
from xdeepfm.pipelines.sources.raw_rows import FileSet


def no_spark():
    raise AssertionError("Spark was asked for")


def lasting_files(folder):
    """Returns the files that do not depend on when or how fast the job ran."""
    files = contents(folder).items()
    return {path: data for path, data in files if ".lock" not in path and "seconds" not in path}


def with_parts_named_by_content(files):
    """A part of the lookups gets a random name, which its manifest lists."""
    for path in [path for path in files if "lookups/parts/" in path]:
        folder, name = path.split("parts/")
        digest = hashlib.sha256(files[path]).hexdigest()
        files[f"{folder}parts/{digest}"] = files.pop(path)
        manifest = f"{folder}manifest.json"
        files[manifest] = files[manifest].replace(name.encode(), digest.encode())
    return files


def built(clicks, folder, get_spark, *words, **options):
    config = load_config(clicks.config, [f"dataset.url={folder}", *words])
    dataset = build.preprocess(config, get_spark, **options)
    return dataset, lasting_files(folder)


@pytest.mark.parametrize(
    "case", ["plain", "by time, with rejects", "with a parent", "with vectors"]
)
def test_the_dataset_is_sparks_byte_for_byte(spark, clicks, tmp_path, monkeypatch, case):
    words, options = [], {}
    if case == "by time, with rejects":
        monkeypatch.setattr(counting, "DRIVER_MERGES", 1)
        monkeypatch.setattr(vocabulary, "RANGE_BYTES", 2**13)
        rows = read_csv(clicks.train)
        rows[7]["price"] = "cheap"
        words = [f"data.train={write_csv(tmp_path / 'log.csv', rows)}", "data.valid=null"]
        words += ["data.split={by: time, column: time, test: 0}"]
    if case == "with vectors":
        monkeypatch.setattr(vectors, "MATCH_BYTES", 2**13)
        lines = (f"item_{n % 500} {' '.join([str(n)] * 10)}\n" for n in range(600, 0, -1))
        (tmp_path / "vectors.txt").write_text("".join(lines))
        words = [f"features.item.vectors={tmp_path}/vectors.txt"]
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
    dataset, by_spark = built(clicks, tmp_path / "a", lambda: spark, *words, **options)
    _, here = built(clicks, tmp_path / "b", SparkOnDemand(no_spark, False), *words, **options)
    assert here == by_spark and len(here) > 4
    engine = read_preprocess_usage(dataset)["engine"]
    assert engine["on_spark"] and engine["cores"] == 2 and engine["core_seconds"] > 0


def test_joins_and_aggregates_are_sparks_byte_for_byte(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "PART_BYTES", shop_run.SMALL_PART_BYTES)
    monkeypatch.setattr(dataset_lookups, "now", lambda: 2 * 10**15)
    shop.write_files(tmp_path)
    config, found = shop.config(tmp_path, tmp_path / "run"), []
    for get_spark in (lambda: spark, SparkOnDemand(no_spark, False)):
        build.preprocess(config, get_spark)
        found.append(with_parts_named_by_content(lasting_files(config.dataset_url)))
        shutil.rmtree(tmp_path / "run")
    assert found[0] == found[1]
    assert sum("lookups/parts/" in path for path in found[0]) > len(shop.AGGREGATES) + 2


@pytest.mark.parametrize("limit", ["choice.MAX_LOCAL_INPUT_BYTES", "local.MAX_FRAME_BYTES"])
def test_spark_takes_over_from_a_size(spark, clicks, tmp_path, monkeypatch, caplog, limit):
    monkeypatch.setattr(f"xdeepfm.pipelines.engine.{limit}", 100_000)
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
