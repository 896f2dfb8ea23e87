"""Lists the inputs of an estimate, and has the figures that are assumed where none is measured."""

from typing import NamedTuple

# These are the project's own figures from docs/benchmarks.md, all on CPUs. A value is one feature
# of one row, or one item of a list.
PROJECT = "the project's CPU benchmarks"
PREPROCESS_SECONDS_PER_VALUE = 0.6e-6  # of one core, on Spark
SPARK_OVER_LOCAL = 1.5  # the factor on the core-seconds of a job that ran without Spark
SPARK_START_SECONDS = 20
CORE_WARM_UP_SECONDS = 15  # in a core's first tasks, while Python imports and the JVM compiles
HEAP_BYTES_PER_CORE = 2**30
INPUT_BYTES_PER_VALUE, SHARD_BYTES_PER_VALUE = 6, 3
SCRATCH_BYTES_PER_VALUE, WORK_BYTES_PER_VALUE = 4, 3
VOCABULARY_BYTES_PER_ENTRY = 20
# For a row on one core: for each column of a value's embedding, and each weight of the towers.
TRAIN_SECONDS_PER_COLUMN, TRAIN_SECONDS_PER_WEIGHT = 60e-9, 30e-12
SCORING_OVER_TRAINING = 3  # in speed
UNSHARED_STEP = 0.2  # the share of a CPU's step that each rank repeats, whatever its rows
RANK_START_SECONDS, RANK_BYTES = 15, 0.9e9
# For each byte of a rank's tables and their state.
COPY_SECONDS_PER_BYTE, WRITE_SECONDS_PER_BYTE, LOAD_SECONDS_PER_BYTE = 0.75e-9, 3.2e-9, 2e-9
EXPORT_START_SECONDS, EXPORT_SECONDS_PER_BYTE = 10, 10e-9  # of the bundle
# Anything less than these says little about more.
TIMEABLE_BYTES, TIMEABLE_SECONDS, TIMEABLE_LOCAL_SECONDS = 50e6, 2, 0.5


class Input(NamedTuple):
    name: str
    value: str
    is_measured: bool
    source: str


class Inputs(list[Input]):
    def measured(self, name: str, value: str, source: str) -> None:
        self.append(Input(name, value, True, source))

    def assumed(self, name: str, value: str, source: str = PROJECT) -> None:
        self.append(Input(name, value, False, source))


def format_seconds(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 3600 else f"{seconds / 3600:,.1f} h"


def counted(count: float, noun: str) -> str:
    """Returns a number with its noun, such as "1 core" or "2,000 cores"."""
    number = f"{count:,.0f}" if count == int(count) else f"{count:,.1f}"
    return f"{number} {noun}{'s' * (count != 1)}"
