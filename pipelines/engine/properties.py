"""Spark's properties: sets them for a block, and warns of those that cannot take effect.

A value may be a secret, and is never shown.
"""

import contextlib
import logging
import os
import re
from collections.abc import Iterator, Mapping

from pyspark.errors import AnalysisException, IllegalArgumentException
from pyspark.sql import SparkSession

from xdeepfm.configs.errors import UserError

log = logging.getLogger(__name__)
# Properties that are read before the driver's JVM runs any of the job.
READ_AT_LAUNCH = re.compile(
    r"spark\.(driver\.(memory\w*|cores|extra\w+|defaultJavaOptions)|pyspark\.driver\.python"
    r"|jars(\..+)?|submit\..+|kerberos\.(keytab|principal))"
)
# In cluster mode, YARN or Kubernetes has also acted on these by then.
_READ_AT_CLUSTER_LAUNCH = re.compile(
    r"spark\.(files|archives|yarn\.(queue|tags|maxAppAttempts|(am|appMasterEnv|dist)\..+)"
    r"|kubernetes\.(namespace|driver.+))"
)
# A running session refuses most properties that it cannot change. These it takes, and ignores.
_READ_AT_START = re.compile(
    r"spark\.(app|driver|executor|executorEnv|hadoop|jars|kubernetes|local|ui|yarn)(\..+)?"
)
_FLAGS = {
    "spark.master": "--master",
    "spark.driver.memory": "--driver-memory",
    "spark.driver.extraClassPath": "--driver-class-path",
    "spark.driver.extraJavaOptions": "--driver-java-options",
    "spark.driver.extraLibraryPath": "--driver-library-path",
    "spark.archives": "--archives",
    "spark.files": "--files",
    "spark.jars": "--jars",
    "spark.jars.packages": "--packages",
    "spark.submit.deployMode": "--deploy-mode",
    "spark.submit.pyFiles": "--py-files",
}


@contextlib.contextmanager
def sql_options(
    spark: SparkSession, options: Mapping[str, str], configured: Mapping[str, str]
) -> Iterator[None]:
    """Sets options for a block, each to the config's value if it has one."""
    # `conf.get` may give an unset option's default, and Spark 3.5 has no `conf.getAll`.
    were_set = {row.key for row in spark.sql("SET").collect()} if options else set()
    with contextlib.ExitStack() as stack:
        for key, value in options.items():
            before = spark.conf.get(key) if key in were_set else None
            try:
                spark.conf.set(key, configured.get(key, value))
            except IllegalArgumentException:  # whose text holds the value
                raise UserError(f"spark.conf: Spark refuses the value of {key}.") from None
            if before is None:
                stack.callback(spark.conf.unset, key)
            else:
                stack.callback(spark.conf.set, key, before)
        yield


def under_spark_submit() -> bool:
    return "PYSPARK_GATEWAY_PORT" in os.environ


def in_cluster_mode(launched: Mapping[str, str]) -> bool:
    """On Kubernetes, such a driver is started by a spark-submit in client mode."""
    in_a_pod = launched.get("spark.kubernetes.submitInDriver") == "true"
    return in_a_pod or launched.get("spark.submit.deployMode") == "cluster"


def is_connect(spark: SparkSession) -> bool:
    """Importing Spark Connect's own class would need its packages."""
    return any(".connect." in kind.__module__ for kind in type(spark).__mro__)


@contextlib.contextmanager
def properties_applied(spark: SparkSession, conf: Mapping[str, str]) -> Iterator[None]:
    """Sets, for a block, those of the config's properties that a running session can change."""
    with contextlib.ExitStack() as stack:
        for key, value in conf.items():
            if spark.conf.get(key, None) == value:
                continue
            if _READ_AT_START.fullmatch(key):
                warn_ignored(key, spark)
                continue
            try:
                stack.enter_context(sql_options(spark, {key: value}, {}))
            except AnalysisException:  # a static option, or one of Spark's core
                warn_ignored(key, spark)
        yield


def warn_ignored(key: str, spark: SparkSession | None = None) -> None:
    """Says where else to give a property: to the session that runs, or else to the JVM."""
    flag = _FLAGS.get(key, f"--conf {key}=...")
    if spark is not None and key == "spark.master":
        cause = "a session with another master is running"
        fix = f"Stop that session, or start it with this master ({flag} or --remote)"
    elif spark is not None and is_connect(spark):
        cause, fix = "Spark Connect's server is running", f"Start the server with {flag}"
    elif spark is not None:
        cause = "the session is running"
        fix = f"Give it to SparkSession.builder.config, or give spark-submit {flag}"
    elif under_spark_submit():
        cause, fix = "spark-submit has started the driver", f"Give spark-submit {flag}"
    else:
        cause = "this process has started Spark's JVM before"
        fix = f"Start a new process, or give spark-submit {flag}"
    log.warning("The config's %s has no effect, because %s. %s.", key, cause, fix)


def still_open(conf: Mapping[str, str], launched: Mapping[str, str]) -> dict[str, str]:
    """The properties that a JVM which is already running can still take."""
    in_cluster = in_cluster_mode(launched)
    kept = {}
    for key, value in conf.items():
        fixed = READ_AT_LAUNCH.fullmatch(key) or (
            in_cluster and _READ_AT_CLUSTER_LAUNCH.fullmatch(key)
        )
        if not fixed:
            kept[key] = value
        elif launched.get(key) != value:
            warn_ignored(key)
    return kept
