"""How a stage gets its Spark session, and what it leaves behind. These run on each Spark."""

import json
import os
import sys
import threading
import warnings

import pyspark
import pytest
from support import command, free_port, rigs_environment

import xdeepfm
from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.configs.loader import dump_config
from xdeepfm.configs.schema import Spark
from xdeepfm.pipelines.engine import session
from xdeepfm.pipelines.engine.session import spark_session
from xdeepfm.pipelines.engine.spark import sql_options

SECRET = "not-a-real-secret"


def options_of(spark):
    return dict(spark.sql("SET").collect())


def test_a_callers_session_and_process_are_left_as_they_were(clicks, spark, tmp_path):
    def state():
        stored = spark.sparkContext._jsc.getPersistentRDDs().keySet()
        views = spark.sql("SHOW VIEWS").collect()
        return options_of(spark), set(stored), views, dict(os.environ), list(warnings.filters)

    config = {"base": clicks.config, "output": tmp_path, "dataset": {"url": None}}
    config["spark"] = {"conf": {"spark.sql.adaptive.enabled": "false"}}
    with sql_options(spark, {"spark.sql.shuffle.partitions": "7"}, {}):
        with warnings.catch_warnings(record=True) as shown:
            warnings.simplefilter("always")
            before = state()
            xdeepfm.preprocess(config, spark=spark)
            assert state() == before
        assert not [warning for warning in shown if "pandas" in str(warning.message)]
    assert "spark.sql.shuffle.partitions" not in options_of(spark)


def test_the_configs_properties_apply_for_the_stage_or_get_a_warning(spark, caplog):
    applied = {"spark.sql.session.timeZone": "Asia/Tokyo", "fs.s3a.secret.key": SECRET}
    ignored = {
        "spark.driver.memory": "--driver-memory",
        "spark.sql.extensions": "--conf spark.sql.extensions=",  # static
        "spark.task.cpus": "--conf spark.task.cpus=",  # of Spark's core
        "spark.hadoop.fs.s3a.secret.key": "--conf spark.hadoop.fs.s3a.secret.key=",
    }
    conf = applied | dict.fromkeys(ignored, SECRET) | {"spark.ui.enabled": "false"}
    before = options_of(spark)
    settings = Spark(master="yarn", conf=conf)
    with pytest.raises(KeyError), spark_session(settings, spark), spark_session(settings):
        assert {key: spark.conf.get(key) for key in applied} == applied
        raise KeyError
    assert options_of(spark) == before
    ignored = {"spark.master": "--master", **ignored}
    for (key, flag), message in zip(ignored.items(), caplog.messages, strict=True):
        assert f"{key} has no effect" in message and flag in message and SECRET not in message


def test_the_same_master_gets_no_warning(spark, caplog):
    with spark_session(Spark(conf={"spark.master": "local[2]"})) as found:
        assert found.sparkContext is spark.sparkContext and not caplog.messages


def test_a_bad_value_is_refused_by_its_key(spark):
    conf = {"spark.sql.ansi.enabled": "true", "spark.sql.shuffle.partitions": SECRET}
    before = options_of(spark)
    with pytest.raises(UserError, match=r"spark\.sql\.shuffle\.partitions") as raised:
        spark_session(Spark(conf=conf), spark).__enter__()
    assert SECRET not in str(raised.value) and options_of(spark) == before


def test_another_thread_does_not_stop_the_callers_session(spark):
    def stage():
        with spark_session(Spark()):
            pass

    thread = threading.Thread(target=stage)
    thread.start()
    thread.join()
    assert spark.range(3).count() == 3


def test_local_mode_tries_a_failed_task_again(spark):
    def fail_at_first(batches):
        if pyspark.TaskContext.get().attemptNumber() < 2:
            raise OSError("a passing error")
        yield from batches

    assert spark.range(3, numPartitions=1).mapInArrow(fail_at_first, "id long").count() == 3


def test_executors_without_a_package_get_one_line(spark):
    def task(batches):
        import a_package_that_is_not_there  # noqa: F401

        yield from batches

    message = "executors has no a_package_that_is_not_there.*--archives"
    with pytest.raises(JobError, match=message), spark_session(Spark(), spark):
        spark.range(1, numPartitions=1).mapInArrow(task, "id long").count()


@pytest.mark.parametrize(
    ("spark_version", "java", "needed"),
    [
        ("3.5.1", "1.8.0_392", None),
        ("3.5.1+amzn.0", "11.0.2", None),
        ("3.5.1", "21.0.1", "Java 8, 11 or 17"),
        ("4.0.0", "11.0.2", "Java 17 or later"),
        ("4.0.0", "21.0.1", None),
    ],
)
def test_java_is_checked_by_sparks_version(tmp_path, monkeypatch, spark_version, java, needed):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/java").write_text(f"#!/bin/sh\necho 'openjdk version \"{java}\"' >&2\n")
    (tmp_path / "bin/java").chmod(0o755)
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    monkeypatch.setattr(pyspark, "__version__", spark_version)
    if needed is None:
        session.check_java()
    else:
        with pytest.raises(JobError, match=needed):
            session.check_java()


def test_an_old_spark_is_refused(monkeypatch):
    monkeypatch.setattr(pyspark, "__version__", "3.4.4")
    with pytest.raises(JobError, match=r"needs Spark 3\.5 or later.* is 3\.4\.4"):
        spark_session(Spark()).__enter__()


def test_connect_names_what_is_missing_and_never_its_token(monkeypatch):
    monkeypatch.setattr(session, "_running_session", lambda: None)
    monkeypatch.setattr(session.urllib.request, "getproxies", dict)
    address = f"127.0.0.1:{free_port()}"
    master = f"sc://{address}/;token={SECRET};user_id=me"
    with pytest.raises(JobError, match=f"No Spark Connect server answers at {address} ") as raised:
        spark_session(Spark(master=master)).__enter__()
    saved = dump_config(xdeepfm.load_config({"base": "demo", "spark": {"master": master}}))
    assert address in saved and SECRET not in saved + str(raised.value)

    monkeypatch.setitem(sys.modules, "grpc_status", None)
    with pytest.raises(JobError, match=r"needs grpc_status.*xdeepfm's connect extra"):
        spark_session(Spark(master=master)).__enter__()


TWO_SESSIONS = """
import json, os, signal
from rigs.processes import listening_addresses
from xdeepfm.configs.schema import Spark
from xdeepfm.pipelines.engine.session import spark_session

before = dict(os.environ), signal.getsignal(signal.SIGINT)
first = {"spark.driver.memory": "600m", "spark.sql.shuffle.partitions": "3"}
second = {"spark.driver.memory": "700m", "spark.task.maxFailures": "5"}
for conf in (first, second):
    with spark_session(Spark(conf=conf)) as spark:
        assert set(listening_addresses(os.getpid())) <= {"127.0.0.1", "::1"}
        print(json.dumps([spark.conf.get(key) for key in ("spark.master", *first)]))
    assert (dict(os.environ), signal.getsignal(signal.SIGINT)) == before
"""


def test_a_session_of_its_own_leaves_nothing_to_the_next():
    env = rigs_environment()
    del env["SPARK_LOCAL_IP"]
    done = command(sys.executable, "-c", TWO_SESSIONS, env=env)
    first, second = map(json.loads, done.stdout.splitlines())
    assert first == ["local[*,3]", "600m", "3"] and second == ["local[*,5]", "600m", "200"]
    assert done.stderr.count("spark.driver.memory has no effect") == 1


def test_trees_are_refused_through_connect_on_spark_3(spark, monkeypatch):
    monkeypatch.setattr(pyspark, "__version__", "3.5.1")
    session.check_mllib(spark)
    monkeypatch.setattr(session, "is_connect", lambda spark: True)
    with pytest.raises(UserError, match="Use Spark 4, or preprocess with spark-submit"):
        session.check_mllib(spark)
