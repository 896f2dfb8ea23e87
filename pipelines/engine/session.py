"""Gives a stage its Spark session: the caller's, one through Spark Connect, or a new one.

A caller's session, and this process's environment, are left as they were found. A property from
the config either takes effect or gets a warning. Its value may be a secret, and is never shown.
"""

import contextlib
import functools
import logging
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import urllib.request
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import pyspark
from pyspark.errors import AnalysisException
from pyspark.sql import SparkSession

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.configs.schema import CATALOG_FORMAT, Config, Spark
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.engine.base import MIN_OVERHEAD_MB, worker_megabytes
from xdeepfm.pipelines.engine.choice import SparkOnDemand
from xdeepfm.pipelines.engine.spark import sql_options, task_errors
from xdeepfm.pipelines.runtime import extras

log = logging.getLogger(__name__)
_DEFAULTS = {
    "spark.app.name": "xdeepfm",
    # A finished shuffle leaves the executors' disks only when the driver collects its garbage.
    "spark.cleaner.periodicGC.interval": "1min",
    # A task is one core's work, and the pools of NumPy and Arrow would fight the other tasks.
    "spark.executorEnv.OMP_NUM_THREADS": "1",
    "spark.ui.showConsoleProgress": "false",
}
# Spark's ports take no password by default, and in local mode no other machine needs them.
_LOOPBACK_ONLY = {
    "spark.connect.grpc.binding.address": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.host": "127.0.0.1",
    "spark.ui.enabled": "false",
}
_LOCAL_DEFAULTS = {**_LOOPBACK_ONLY, "spark.driver.memory": "2g"}
_LOCAL_TASK_ATTEMPTS = "3"
_MEMORY_KEYS = {
    f"spark.executor.{key}" for key in ("memoryOverhead", "memoryOverheadFactor", "pyspark.memory")
}
# Properties that are read before the driver's JVM runs any of the job.
_READ_AT_LAUNCH = re.compile(
    r"spark\.(driver\.(memory\w*|cores|extra\w+|defaultJavaOptions)|pyspark\.driver\.python"
    r"|jars(\..+)?|submit\..+|kerberos\.(keytab|principal))"
)
# In cluster mode, YARN or Kubernetes has also acted on these by then.
_READ_AT_CLUSTER_LAUNCH = re.compile(
    r"spark\.(files|archives|yarn\.(queue|tags|maxAppAttempts|(am|appMasterEnv|dist)\..+)"
    r"|kubernetes\.(namespace|driver.+))"
)
# A running session refuses most properties that it cannot change, but accepts and ignores these.
_READ_AT_START = re.compile(
    r"spark\.(app|driver|executor|executorEnv|hadoop|jars|kubernetes|local|ui|yarn)(\..+)?"
)
_SUBMIT_FLAGS = {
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
_CONNECT_PORT = 15002

# This module or PySpark sets these environment variables while a session lasts.
_ENVIRONMENT_VARIABLES = (
    "PYSPARK_PYTHON",
    "SPARK_AUTH_SOCKET_TIMEOUT",
    "SPARK_BUFFER_SIZE",
    "SPARK_CONNECT_MODE_ENABLED",
    "SPARK_LOCAL_IP",
)
_open_sessions: list[tuple[Spark, SparkSession]] = []  # the open `spark_session` blocks


@dataclass(frozen=True)
class JobNeeds:
    """What a job asks of a new session, where the user has not said otherwise."""

    catalog: bool = False  # the Hive metastore, which Spark's own shells use too
    features: int = 0

    @classmethod
    def of(cls, config: Config) -> "JobNeeds":
        formats = [config.data.format, *(join.format for join in config.data.joins.values())]
        return cls(CATALOG_FORMAT in formats, len(config.features))

    def properties(self, given: Mapping[str, str]) -> dict[str, str]:
        requested = {"spark.sql.catalogImplementation": "hive"} if self.catalog else {}
        worker = worker_megabytes(self.features)
        if worker > MIN_OVERHEAD_MB and not given.keys() & _MEMORY_KEYS:
            cores = int(given.get("spark.executor.cores", "1"))
            requested["spark.executor.memoryOverhead"] = f"{MIN_OVERHEAD_MB + cores * worker}m"
        return requested


@contextlib.contextmanager
def spark_session(
    settings: Spark, given: SparkSession | None = None, needs: JobNeeds | None = None
) -> Iterator[SparkSession]:
    """Yields a session. One that the caller gives or already has is left running afterwards."""
    _check_pyspark()
    if (
        _open_sessions
        and _open_sessions[-1][0] == settings
        and given in (None, _open_sessions[-1][1])
    ):
        # An enclosing stage has already applied these settings, or warned about them.
        with _naming_full_scratch(), task_errors():
            yield _open_sessions[-1][1]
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
            if is_connect(spark):  # pyspark.sql.functions picks its Column class by this variable
                os.environ["SPARK_CONNECT_MODE_ENABLED"] = "1"
            if master and not _is_master_of(spark, master):
                _warn_ignored("spark.master", spark)
            stack.enter_context(_properties_applied(spark, conf))
        elif remote and (remote.startswith("sc://") or not master):
            spark = _connect(remote)
            stack.callback(spark.stop)
            stack.enter_context(_properties_applied(spark, conf))
        else:
            spark = stack.enter_context(_new_session(master, conf, needs or JobNeeds()))
        _open_sessions.append((settings, spark))
        stack.callback(_open_sessions.remove, (settings, spark))
        with _explaining_missing_modules(), _naming_full_scratch(), task_errors():
            yield spark


@contextlib.contextmanager
def spark_on_demand(
    settings: Spark, given: SparkSession | None = None, needs: JobNeeds | None = None
) -> Iterator[SparkOnDemand]:
    """Defers starting Spark, which takes seconds, since a small or finished stage needs none."""
    with contextlib.ExitStack() as stack:
        get_spark = functools.cache(
            lambda: stack.enter_context(spark_session(settings, given, needs))
        )
        if _under_spark_submit():
            # YARN's cluster mode fails a job that starts no SparkContext, or none within 100 s.
            get_spark()
        is_configured = settings != Spark() or "SPARK_REMOTE" in os.environ
        yield SparkOnDemand(get_spark, is_configured or bool(given or _running_session()))


def check_mllib(spark: SparkSession) -> None:
    if is_connect(spark) and _pyspark_version() < (4, 0):
        raise UserError(
            "The model's trees are fitted by MLlib, which Spark 3.5 cannot run through Spark "
            "Connect. Use Spark 4, or preprocess with spark-submit."
        )


# Starting a session.


@contextlib.contextmanager
def _new_session(
    master: str | None, configured: Mapping[str, str], needs: JobNeeds
) -> Iterator[SparkSession]:
    if master and "SPARK_REMOTE" in os.environ:
        raise UserError("Both spark.master and SPARK_REMOTE are set. Keep one of them.")
    conf, defaults = dict(configured), dict(_DEFAULTS)
    if _under_spark_submit():
        launched = _launch_properties()
        submitted = launched["spark.master"]
        if master is None or _in_cluster_mode(launched):
            if master and _with_retries(master) != _with_retries(submitted):
                _warn_ignored("spark.master")
            master = submitted
        if master.startswith("local"):
            defaults |= _LOOPBACK_ONLY
        defaults = {key: value for key, value in defaults.items() if key not in launched}
    else:
        check_java()
        launched = _launch_properties() if pyspark.SparkContext._jvm else {}
        if (master or "local").startswith("local"):
            defaults |= _LOCAL_DEFAULTS
            os.environ["PYSPARK_PYTHON"] = sys.executable
            os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    if launched:
        defaults.pop("spark.driver.memory", None)
        conf = _changeable_properties(conf, launched)
    if "spark.pyspark.python" in conf:  # PySpark itself reads only the variable
        os.environ["PYSPARK_PYTHON"] = conf["spark.pyspark.python"]

    attempts = {**launched, **conf}.get("spark.task.maxFailures", _LOCAL_TASK_ATTEMPTS)
    conf["spark.master"] = _with_retries(master or "local[*]", attempts)
    requested = needs.properties({**launched, **conf})
    conf = defaults | {key: value for key, value in requested.items() if key not in launched} | conf
    spark = SparkSession.builder.config(map={**conf}).getOrCreate()
    try:
        if "spark.log.level" not in {**launched, **conf}:
            spark.sparkContext.setLogLevel("WARN")
        yield spark
    finally:
        spark.stop()
        if not launched:
            _forget_launch_properties(conf)


def _launch_properties() -> dict[str, str]:
    """Returns the running JVM's properties. PySpark has no public way to attach to it."""
    pyspark.SparkContext._ensure_initialized()
    return dict(pyspark.SparkConf().getAll())


def _forget_launch_properties(keys: Iterable[str]) -> None:
    """Clears properties from the JVM, which would pass them to every later session."""
    with contextlib.suppress(Exception):  # the JVM may have died
        system = pyspark.SparkContext._jvm.System  # type: ignore[union-attr]
        for key in keys:
            if key != "spark.app.name" and not _READ_AT_LAUNCH.fullmatch(key):
                system.clearProperty(key)
        system.setProperty("spark.master", "local[*]")


def _with_retries(master: str, attempts: str = _LOCAL_TASK_ATTEMPTS) -> str:
    """Adds task attempts to a local master, since local mode ignores spark.task.maxFailures."""
    local = re.fullmatch(r"local(?:\[(\d+|\*)\])?", master)
    return f"local[{local[1] or 1},{attempts}]" if local else master


def check_java() -> None:
    home = os.environ.get("JAVA_HOME")
    java = shutil.which(os.path.join(home, "bin", "java") if home else "java")
    fix = "Install Java 17 (apt install openjdk-17-jre-headless), or point JAVA_HOME at it."
    if java is None:
        place = f"JAVA_HOME ({home})" if home else "PATH"
        raise JobError(f"Spark needs Java, and {place} has none. {fix}")
    report = subprocess.run([java, "-version"], capture_output=True, text=True, check=False)
    found = re.search(r'version "(?:1\.)?(\d+)', report.stderr)
    if found is None:
        return
    version = int(found[1])
    if _pyspark_version() < (4, 0):
        # Spark 3.5 starts on Java 21, and then its Arrow cannot allocate memory.
        needed, fits = "8, 11 or 17", 8 <= version < 21
    else:
        needed, fits = "17 or later", version >= 17
    if not fits:
        raise JobError(
            f"Spark {pyspark.__version__} needs Java {needed}, and {java} is Java {version}. {fix}"
        )


def _pyspark_version() -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", pyspark.__version__)[:2])


def _check_pyspark() -> None:
    if _pyspark_version() < (3, 5):
        raise JobError(
            f"xdeepfm needs Spark 3.5 or later, and {os.path.dirname(pyspark.__file__)} is "
            f"{pyspark.__version__}. Use a newer cluster, or `pip install 'pyspark>=3.5'`."
        )


# Finding a running session, or connecting to one.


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
    return _with_retries(master) == _with_retries(str(spark.sparkContext.master))


def _address(remote: str) -> tuple[str, int]:
    """Returns the host and port of sc://host:port/;token=..., without the parameters."""
    found = re.match(r"sc://(\[[^\]]+\]|[^:/;]+)(?::(\d+))?(/|$)", remote)
    if found is None:
        raise UserError("A Spark Connect address is written sc://HOST:PORT/;name=value.")
    return found[1], int(found[2] or _CONNECT_PORT)


def _connect(remote: str) -> SparkSession:
    compression = ["zstandard"] if _pyspark_version() >= (4, 1) else []
    extras.require("connect", "Spark Connect", ["grpc", "grpc_status", "google.rpc", *compression])
    builder = SparkSession.builder.remote(remote)
    if not remote.startswith("sc://"):  # SPARK_REMOTE=local, for which PySpark starts a server
        return builder.config(map={**_LOOPBACK_ONLY}).getOrCreate()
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


def _under_spark_submit() -> bool:
    return "PYSPARK_GATEWAY_PORT" in os.environ


def _in_cluster_mode(launched: Mapping[str, str]) -> bool:
    """On Kubernetes a cluster-mode driver is started by a spark-submit in client mode."""
    in_a_pod = launched.get("spark.kubernetes.submitInDriver") == "true"
    return in_a_pod or launched.get("spark.submit.deployMode") == "cluster"


def is_connect(spark: SparkSession) -> bool:
    """Tests the class by its name, since importing it would need Spark Connect's packages."""
    return any(".connect." in kind.__module__ for kind in type(spark).__mro__)


# Applying the config's properties.


@contextlib.contextmanager
def _properties_applied(spark: SparkSession, conf: Mapping[str, str]) -> Iterator[None]:
    """Sets the properties that a running session can change, until the block ends."""
    with contextlib.ExitStack() as stack:
        for key, value in conf.items():
            if spark.conf.get(key, None) == value:
                continue
            if _READ_AT_START.fullmatch(key):
                _warn_ignored(key, spark)
                continue
            try:
                stack.enter_context(sql_options(spark, {key: value}, {}))
            except AnalysisException:  # a static option, or one of Spark's core
                _warn_ignored(key, spark)
        yield


def _warn_ignored(key: str, spark: SparkSession | None = None) -> None:
    """Warns that it is too late for a property, and says where to give it instead."""
    flag = _SUBMIT_FLAGS.get(key, f"--conf {key}=...")
    if spark is not None and key == "spark.master":
        cause = "a session with another master is running"
        fix = f"Stop that session, or start it with this master ({flag} or --remote)"
    elif spark is not None and is_connect(spark):
        cause, fix = "Spark Connect's server is running", f"Start the server with {flag}"
    elif spark is not None:
        cause = "the session is running"
        fix = f"Give it to SparkSession.builder.config, or give spark-submit {flag}"
    elif _under_spark_submit():
        cause, fix = "spark-submit has started the driver", f"Give spark-submit {flag}"
    else:
        cause = "this process has started Spark's JVM before"
        fix = f"Start a new process, or give spark-submit {flag}"
    log.warning("The config's %s has no effect, because %s. %s.", key, cause, fix)


def _changeable_properties(conf: Mapping[str, str], launched: Mapping[str, str]) -> dict[str, str]:
    """Returns the properties that a running JVM can still take, and warns about the others."""
    in_cluster = _in_cluster_mode(launched)
    kept = {}
    for key, value in conf.items():
        fixed = _READ_AT_LAUNCH.fullmatch(key) or (
            in_cluster and _READ_AT_CLUSTER_LAUNCH.fullmatch(key)
        )
        if not fixed:
            kept[key] = value
        elif launched.get(key) != value:
            _warn_ignored(key)
    return kept


# Restoring the process, and explaining errors.


@contextlib.contextmanager
def _process_restored() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in _ENVIRONMENT_VARIABLES:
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
def _explaining_missing_modules() -> Iterator[None]:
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
    """Tasks explain their own failures to write, so any other full disk is Spark's scratch."""
    try:
        yield
    except Exception as error:
        is_from_spark = type(error).__module__.startswith(("py4j", "pyspark"))
        if not (is_from_spark and (cause := storage.disk_error(error))):
            raise
        place = "Spark's scratch files, which are in /tmp unless spark.local.dir or TMPDIR is set"
        alternative = "point both of those at a larger one"
        raise storage.cannot_write(place, cause, alternative) from error
