"""Starts Spark in this process, or under spark-submit."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import pyspark
from pyspark.sql import SparkSession

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.configs.schema import CATALOG_FORMAT, Config
from xdeepfm.pipelines.engine.properties import (
    READ_AT_LAUNCH,
    in_cluster_mode,
    still_open,
    under_spark_submit,
    warn_ignored,
)
from xdeepfm.pipelines.engine.base import read_batch_bytes as run_bytes

_DEFAULTS = {
    "spark.app.name": "xdeepfm",
    # A task is one core's work, and the pools of NumPy and Arrow would fight the other tasks.
    "spark.executorEnv.OMP_NUM_THREADS": "1",
    "spark.ui.showConsoleProgress": "false",
}
# Spark's ports take no password by default, and in local mode no other machine needs them.
LOOPBACK_ONLY = {
    "spark.connect.grpc.binding.address": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.host": "127.0.0.1",
    "spark.ui.enabled": "false",
}
_LOCAL = {**LOOPBACK_ONLY, "spark.driver.memory": "2g"}
_LOCAL_ATTEMPTS = "3"  # at a task
LEAST_OVERHEAD_MB = 384  # Spark's own, within which a Python worker stays for a few features
FEW_FEATURES = 40
_MEMORY_OVER_RUN = 32  # a worker's peak grows by about this many times the size of a run of rows
_MEMORY_KEYS = {
    f"spark.executor.{key}" for key in ("memoryOverhead", "memoryOverheadFactor", "pyspark.memory")
}


@dataclass(frozen=True)
class JobNeeds:
    """What a job asks of a new session, where the user has not said otherwise."""

    catalog: bool = False  # the Hive metastore, which Spark's own shells use too
    features: int = 0

    @classmethod
    def of(cls, config: Config) -> "JobNeeds":
        formats = [config.data.format, *(join.format for join in config.data.joins.values())]
        return cls(CATALOG_FORMAT in formats, len(config.features))

    def worker_megabytes(self) -> int:
        excess = max(0, run_bytes(self.features) - run_bytes(FEW_FEATURES))
        return LEAST_OVERHEAD_MB + _MEMORY_OVER_RUN * excess // 2**20

    def properties(self, given: Mapping[str, str]) -> dict[str, str]:
        asked = {"spark.sql.catalogImplementation": "hive"} if self.catalog else {}
        worker = self.worker_megabytes()
        if worker > LEAST_OVERHEAD_MB and not given.keys() & _MEMORY_KEYS:
            cores = int(given.get("spark.executor.cores", "1"))
            asked["spark.executor.memoryOverhead"] = f"{LEAST_OVERHEAD_MB + cores * worker}m"
        return asked


@contextlib.contextmanager
def started(
    master: str | None, configured: Mapping[str, str], needs: JobNeeds
) -> Iterator[SparkSession]:
    if master and "SPARK_REMOTE" in os.environ:
        raise UserError("Both spark.master and SPARK_REMOTE are set. Keep one of them.")
    conf, defaults = dict(configured), dict(_DEFAULTS)
    if under_spark_submit():
        launched = _launch_properties()
        submitted = launched["spark.master"]
        if master is None or in_cluster_mode(launched):
            if master and with_retries(master) != with_retries(submitted):
                warn_ignored("spark.master")
            master = submitted
        if master.startswith("local"):
            defaults |= LOOPBACK_ONLY
        defaults = {key: value for key, value in defaults.items() if key not in launched}
    else:
        check_java()
        launched = _launch_properties() if pyspark.SparkContext._jvm else {}
        if (master or "local").startswith("local"):
            defaults |= _LOCAL
            os.environ["PYSPARK_PYTHON"] = sys.executable
            os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    if launched:
        defaults.pop("spark.driver.memory", None)
        conf = still_open(conf, launched)
    if "spark.pyspark.python" in conf:  # PySpark itself reads only the variable
        os.environ["PYSPARK_PYTHON"] = conf["spark.pyspark.python"]

    attempts = {**launched, **conf}.get("spark.task.maxFailures", _LOCAL_ATTEMPTS)
    conf["spark.master"] = with_retries(master or "local[*]", attempts)
    asked = needs.properties({**launched, **conf})
    conf = defaults | {key: value for key, value in asked.items() if key not in launched} | conf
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
    """What the running JVM was started with. PySpark has no public way to attach to it."""
    pyspark.SparkContext._ensure_initialized()
    return dict(pyspark.SparkConf().getAll())


def _forget_launch_properties(keys: Iterable[str]) -> None:
    """The JVM outlives its session, and would hand these to every later one in this process."""
    with contextlib.suppress(Exception):  # the JVM may have died
        system = pyspark.SparkContext._jvm.System  # type: ignore[union-attr]
        for key in keys:
            if key != "spark.app.name" and not READ_AT_LAUNCH.fullmatch(key):
                system.clearProperty(key)
        system.setProperty("spark.master", "local[*]")


def with_retries(master: str, attempts: str = _LOCAL_ATTEMPTS) -> str:
    """Local mode ignores spark.task.maxFailures, and tries a task once unless its master says."""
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
    if pyspark_version() < (4, 0):
        # Spark 3.5 starts on Java 21, and then its Arrow cannot allocate memory.
        needed, fits = "8, 11 or 17", 8 <= version < 21
    else:
        needed, fits = "17 or later", version >= 17
    if not fits:
        raise JobError(
            f"Spark {pyspark.__version__} needs Java {needed}, and {java} is Java {version}. {fix}"
        )


def pyspark_version() -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", pyspark.__version__)[:2])
