"""Gives a stage its Spark session: the caller's, one through Spark Connect, or a new one.

A caller's session, and this process's environment, are left as they were found. A property from
the config either takes effect or gets a warning.
"""

import contextlib
import functools
import os
import re
import signal
import socket
import threading
import urllib.request
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pyspark
from pyspark.sql import SparkSession

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.configs.schema import Spark
from xdeepfm.pipelines.engine.choice import SparkOnDemand as SparkOnDemand
from xdeepfm.pipelines.engine.new_session import (
    LOOPBACK_ONLY,
    JobNeeds,
    pyspark_version,
    started,
    with_retries,
)
from xdeepfm.pipelines.engine.properties import (
    is_connect,
    properties_applied,
    under_spark_submit,
    warn_ignored,
)
from xdeepfm.pipelines.engine.spark import task_errors
from xdeepfm.pipelines.runtime import extras
from xdeepfm.pipelines.storage import disks

BATCH_ROWS = "spark.sql.execution.arrow.maxRecordsPerBatch"
SQL = {
    # A vocabulary may be far larger than Spark's estimate of it.
    "spark.sql.autoBroadcastJoinThreshold": "-1",
    "spark.sql.join.preferSortMergeJoin": "false",
}
_CONNECT_PORT = 15002

# Set, while a session lasts, by this module or by PySpark.
_VARIABLES = (
    "PYSPARK_PYTHON",
    "SPARK_AUTH_SOCKET_TIMEOUT",
    "SPARK_BUFFER_SIZE",
    "SPARK_CONNECT_MODE_ENABLED",
    "SPARK_LOCAL_IP",
)
_open: list[tuple[Spark, SparkSession]] = []  # the blocks of `spark_session`, outermost first


@contextlib.contextmanager
def spark_session(
    settings: Spark, given: SparkSession | None = None, needs: JobNeeds | None = None
) -> Iterator[SparkSession]:
    """A session that the caller gives, or already has, is left running. Any other is stopped."""
    _check_pyspark()
    if _open and _open[-1][0] == settings and given in (None, _open[-1][1]):
        # This is a stage within a stage: the settings are in force, or have been warned of.
        with _naming_full_scratch(), task_errors():
            yield _open[-1][1]
        return

    conf = dict(settings.conf)
    named = [settings.master, conf.pop("spark.remote", None), conf.pop("spark.master", None)]
    masters = {master for master in named if master}
    if len(masters) > 1:
        raise UserError("spark.master and spark.conf name different masters. Keep spark.master.")
    master = masters.pop() if masters else None

    with contextlib.ExitStack() as stack:
        stack.enter_context(_process_restored())
        remote = master or os.environ.get("SPARK_REMOTE")
        if spark := given or _running_session():
            if is_connect(spark):  # by this, pyspark.sql.functions chooses its kind of column
                os.environ["SPARK_CONNECT_MODE_ENABLED"] = "1"
            if master and not _is_master_of(spark, master):
                warn_ignored("spark.master", spark)
            stack.enter_context(properties_applied(spark, conf))
        elif remote and (remote.startswith("sc://") or not master):
            spark = _connect(remote)
            stack.callback(spark.stop)
            stack.enter_context(properties_applied(spark, conf))
        else:
            spark = stack.enter_context(started(master, conf, needs or JobNeeds()))
        _open.append((settings, spark))
        stack.callback(_open.remove, (settings, spark))
        with _naming_bare_executors(), _naming_full_scratch(), task_errors():
            yield spark


@contextlib.contextmanager
def spark_on_demand(
    settings: Spark, given: SparkSession | None = None, needs: JobNeeds | None = None
) -> Iterator[SparkOnDemand]:
    """Spark takes seconds to start, and a finished stage does not need it."""
    with contextlib.ExitStack() as stack:
        get_spark = functools.cache(
            lambda: stack.enter_context(spark_session(settings, given, needs))
        )
        if under_spark_submit():
            # YARN's cluster mode fails a job that starts no SparkContext, or none within 100 s.
            get_spark()
        is_named = settings != Spark() or "SPARK_REMOTE" in os.environ
        yield SparkOnDemand(get_spark, is_named or bool(given or _running_session()))


def check_mllib(spark: SparkSession) -> None:
    if is_connect(spark) and pyspark_version() < (4, 0):
        raise UserError(
            "The model's trees are fitted by MLlib, which Spark 3.5 cannot run through Spark "
            "Connect. Use Spark 4, or preprocess with spark-submit."
        )


def _check_pyspark() -> None:
    if pyspark_version() < (3, 5):
        raise JobError(
            f"xdeepfm needs Spark 3.5 or later, and {os.path.dirname(pyspark.__file__)} is "
            f"{pyspark.__version__}. Use a newer cluster, or `pip install 'pyspark>=3.5'`."
        )


@contextlib.contextmanager
def _process_restored() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in _VARIABLES:
            if name in os.environ:
                stack.callback(os.environ.update, {name: os.environ[name]})
            else:
                stack.callback(os.environ.pop, name, None)
        if threading.current_thread() is threading.main_thread():
            # PySpark takes over Ctrl-C, and does not give it back when it stops.
            stack.callback(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
        stack.enter_context(warnings.catch_warnings())
        # PySpark checks pandas for any Arrow task, although no row here passes through it.
        warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
        yield


@contextlib.contextmanager
def _naming_bare_executors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # A task's error arrives as the text of its traceback.
        missing = re.search(r"ModuleNotFoundError: No module named '(\w+)", str(error))
        if missing is None:
            raise
        raise JobError(
            f"The Python of Spark's executors has no {missing[1]}. Install xdeepfm there, or ship "
            "an environment with --archives, as docs/cluster.md shows."
        ) from error


@contextlib.contextmanager
def _naming_full_scratch() -> Iterator[None]:
    """A task has explained any failure to write its output, so this one is of scratch space."""
    try:
        yield
    except Exception as error:
        is_sparks = type(error).__module__.startswith(("py4j", "pyspark"))
        if not (is_sparks and (cause := disks.disk_error(error))):
            raise
        place = "Spark's scratch files, which are in /tmp unless spark.local.dir or TMPDIR is set"
        alternative = "point both of those at a larger one"
        raise disks.cannot_write(place, cause, alternative) from error


def _running_session() -> SparkSession | None:
    if active := SparkSession.getActiveSession():
        return active
    # A session is active only in its own thread, and a caller may have just a SparkContext.
    context_class = getattr(pyspark, "SparkContext", None)  # Connect's own client has none
    if context_class and context_class._active_spark_context:
        return SparkSession.builder.getOrCreate()
    return None


def _is_master_of(spark: SparkSession, master: str) -> bool:
    if is_connect(spark):
        return master.startswith("sc://") and _address(master)[0] == spark.client.host
    return with_retries(master) == with_retries(str(spark.sparkContext.master))


def _address(remote: str) -> tuple[str, int]:
    """The host and port of sc://host:port/;token=..., without the parameters."""
    found = re.match(r"sc://(\[[^\]]+\]|[^:/;]+)(?::(\d+))?(/|$)", remote)
    if found is None:
        raise UserError("A Spark Connect address is written sc://HOST:PORT/;name=value.")
    return found[1], int(found[2] or _CONNECT_PORT)


def _connect(remote: str) -> SparkSession:
    compression = ["zstandard"] if pyspark_version() >= (4, 1) else []
    extras.require("connect", "Spark Connect", ["grpc", "grpc_status", "google.rpc", *compression])
    builder = SparkSession.builder.remote(remote)
    if not remote.startswith("sc://"):  # SPARK_REMOTE=local, for which PySpark starts a server
        return builder.config(map={**LOOPBACK_ONLY}).getOrCreate()
    host, port = _address(remote)
    # The client would try for ten minutes in silence. A proxy may reach what this machine cannot.
    if not urllib.request.getproxies().keys() & {"grpc", "http", "https"}:
        try:
            socket.create_connection((host.strip("[]"), port), timeout=30).close()
        except OSError as error:
            raise JobError(
                f"No Spark Connect server answers at {host}:{port} ({error}). Start it, or "
                "correct spark.master or SPARK_REMOTE."
            ) from None
    return builder.create()
