"""Chooses the engine for a job: this process for a small input, and Spark otherwise."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from xdeepfm.configs.schema import Config
from xdeepfm.pipelines.engine.base import Engine
from xdeepfm.pipelines.engine.local import LocalEngine, TooLargeError

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from xdeepfm.pipelines.engine.spark import SparkEngine

T = TypeVar("T")
GetSpark = Callable[[], "SparkSession"]
MAX_LOCAL_INPUT_BYTES = 2**24  # up to this size, Spark would take longer to start than the job


@dataclass
class SparkOnDemand:
    """A `GetSpark` that starts its session only when it is first called."""

    get: GetSpark
    is_chosen: bool  # whether the user has configured Spark, or has a session running

    def __call__(self) -> "SparkSession":
        return self.get()


def run_job(
    job: Callable[[Engine], T],
    config: Config,
    get_spark: GetSpark,
    input_bytes: int,
    needs_spark: bool = False,
    shared_file: str | None = None,
) -> T:
    """Runs a job on the engine that suits it, and returns what the job returns.

    `needs_spark` says that the job runs a query, or reads a DataFrame or a catalog table. Small
    files can expand to more than this process should hold. The job is then called a second time,
    with Spark, so it must start from a clean state each time.
    """
    may_avoid_spark = isinstance(get_spark, SparkOnDemand) and not get_spark.is_chosen
    if may_avoid_spark and not needs_spark and input_bytes <= MAX_LOCAL_INPUT_BYTES:
        with contextlib.suppress(TooLargeError):
            return job(LocalEngine())
    return job(spark_engine(config, get_spark, shared_file))


def spark_engine(
    config: Config, get_spark: GetSpark, shared_file: str | None = None
) -> "SparkEngine":
    """Returns the engine for work that only Spark can do, and starts Spark if necessary."""
    from xdeepfm.pipelines.engine.spark import SparkEngine

    return SparkEngine(get_spark(), config.storage, shared_file, config.spark.conf)
