"""Archives the classes that Spark's JVM loads, which halves the CPU time of each later start.

The tests start dozens of JVMs. `make` runs this file once for each Spark, and a JVM that finds no
archive, or one made for other jars, just starts without it.
"""

import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

ARCHIVE = Path(sys.prefix) / f"spark-{version('pyspark')}-classes.jsa"
# A short job does not repay Java's optimiser or a concurrent collector.
SHORT_JOB = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xlog:disable"
JAVA_OPTIONS = f"{SHORT_JOB} -XX:SharedArchiveFile={ARCHIVE}"


def use_spark():
    """Does a little of what the tests do: SQL, Parquet, a shuffle and Python tasks."""
    from pyspark.sql import SparkSession

    spark = SparkSession.builder.config("spark.ui.enabled", "false").getOrCreate()
    spark.range(100).selectExpr("id", "string(id % 7) AS key").write.parquet("rows")
    spark.read.parquet("rows").createTempView("rows")
    rows = spark.sql("SELECT id, count(*) OVER (PARTITION BY key) AS n FROM rows").persist()
    shuffled = rows.repartition(2, "n").sortWithinPartitions("id")
    shuffled.mapInArrow(lambda batches: batches, rows.schema).rdd.map(len).treeReduce(max)
    spark.stop()


def write_archive():
    """Runs under spark-submit, which returns only when the JVM has exited and written its file."""
    home = Path(find_spec("pyspark").origin).parent
    variables = {
        "SPARK_HOME": str(home),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "PYSPARK_PYTHON": sys.executable,
        "SPARK_SUBMIT_OPTS": f"{SHORT_JOB} -XX:ArchiveClassesAtExit={ARCHIVE}",
    }
    words = [home / "bin/spark-submit", "--master", "local[2]", Path(__file__).absolute(), "job"]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            words, env=os.environ | variables, cwd=folder, capture_output=True, text=True
        )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)


if __name__ == "__main__":
    if sys.argv[1:] == ["job"]:
        use_spark()
    elif not ARCHIVE.exists():
        write_archive()
