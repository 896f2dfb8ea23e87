"""Another Spark gives what the newest one gives in local mode."""

import os
import re
import sys
from pathlib import Path

import pyspark
import pytest
from support import (
    ROOT,
    command,
    contents,
    environment,
    free_port,
    probabilities,
    running,
    wait_until,
)

import xdeepfm
from xdeepfm.jobs import cli


def assert_same_dataset(found, expected):
    """Byte for byte: the manifest, shards, vocabularies and trees."""
    found, expected = stored(found), stored(expected)
    assert found.keys() == expected.keys()
    assert [name for name in found if found[name] != expected[name]] == []


def stored(url):
    files = contents(url)
    assert "manifest.json" in files and any("trees" in name for name in files)
    varying = re.compile(r"^\.lock/|/seconds\.json$")
    return {name: content for name, content in files.items() if not varying.search(name)}


def assert_scores_as_one_machine_does(result, trained, clicks):
    expected = result.with_name("expected.csv")
    assert cli.main(["predict", str(trained), clicks.test, str(expected)]) == 0
    found = probabilities(result / "scores-0000000.csv")
    assert found == pytest.approx(probabilities(expected), abs=1e-6)


def with_trees(folder):
    return [f"output={folder}", "dataset.url=null", "model.name=gbdt_lr"]


@pytest.mark.spark
def test_an_earlier_spark_builds_the_newests_dataset_and_trees(clicks, trees, tmp_path):
    newest = environment(PYTHONPATH=str(ROOT / ".package"))
    script = "import pyspark; print(pyspark.__version__)"
    version = command(sys.executable, "-c", script, env=newest).stdout.strip()
    assert version != pyspark.__version__, "`make test-spark` puts an earlier Spark on the path."

    command("xdeepfm", "preprocess", clicks.config, *with_trees(tmp_path / "newest"), env=newest)
    assert_same_dataset(clicks.url, tmp_path / "newest/dataset")


@pytest.mark.spark
def test_an_earlier_spark_scores(trained, clicks, tmp_path):
    assert cli.main(["predict", "--spark", str(trained), clicks.test, f"{tmp_path}/a.csv"]) == 0
    assert_scores_as_one_machine_does(tmp_path / "a.csv", trained, clicks)


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    """The address of a Spark Connect server."""
    home = Path(pyspark.__file__).parent
    if not list(home.glob("jars/spark-connect_*.jar")):
        pytest.skip("Spark 3.5's pip package has no Connect server")
    folder, port = tmp_path_factory.mktemp("connect"), free_port()
    words = [
        home / "bin/spark-submit",
        "--class=org.apache.spark.sql.connect.service.SparkConnectServer",
        "--master=local[2]",
        "--conf=spark.ui.enabled=false",
        "--conf=spark.connect.grpc.binding.address=127.0.0.1",
        f"--conf=spark.connect.grpc.binding.port={port}",
    ]
    env = environment(PYSPARK_PYTHON=sys.executable, SPARK_HOME=str(home))
    with running(words, folder / "log", env, cwd=folder):
        wait_until(lambda: "Spark Connect server started" in (folder / "log").read_text())
        yield f"sc://127.0.0.1:{port}"


def test_connect_builds_the_same_dataset_and_trees(remote, clicks, tmp_path):
    options = [f"spark.master={remote}", "spark.conf={spark.executor.memory: 3g}"]
    no_java = environment(JAVA_HOME=str(tmp_path))
    words = ["preprocess", clicks.config, *with_trees(tmp_path / "run"), *options]
    done = command("xdeepfm", *words, env=no_java)
    (warning,) = done.stderr.splitlines()
    assert "spark.executor.memory has no effect" in warning and "server" in warning
    xdeepfm.preprocess(xdeepfm.load_config(clicks.config, with_trees(tmp_path / "local")))
    assert_same_dataset(tmp_path / "run/dataset", tmp_path / "local/dataset")


def test_connect_scores_through_spark_remote(remote, trained, clicks, tmp_path):
    env = environment(SPARK_REMOTE=remote, JAVA_HOME=str(tmp_path))
    command("xdeepfm", "predict", "--spark", trained, clicks.test, tmp_path / "a.csv", env=env)
    assert_scores_as_one_machine_does(tmp_path / "a.csv", trained, clicks)


def test_a_callers_connect_session_is_left_as_it_was(remote, clicks, tmp_path, caplog):
    from pyspark.sql.connect.session import SparkSession

    conf = {"spark.sql.adaptive.enabled": "false", "spark.sql.extensions": "a.static.Option"}
    config = {"base": clicks.config, "output": tmp_path, "dataset": {"url": None}}
    config["spark"] = {"master": remote, "conf": conf}
    with SparkSession(remote) as spark:
        spark.conf.set("spark.sql.shuffle.partitions", "7")
        before = spark.conf.getAll, spark.sql("SHOW VIEWS").collect(), dict(os.environ)
        assert xdeepfm.preprocess(config, spark=spark).rows == clicks.dataset.rows
        assert (spark.conf.getAll, spark.sql("SHOW VIEWS").collect(), dict(os.environ)) == before
    (warning,) = [message for message in caplog.messages if "has no effect" in message]
    assert "spark.sql.extensions" in warning
