"""Measures the core-seconds and the scratch disk that a job takes, apart from starting Spark."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

from xdeepfm.pipelines.artifacts.usage import EngineUsage
from xdeepfm.pipelines.engine.base import Engine

POLL_SECONDS = 1


class Meter:
    usage: EngineUsage | None = None  # of the last job that ended, if its engine could tell

    @contextlib.contextmanager
    def measuring(self, engine: Engine) -> Iterator[None]:
        if (spark := getattr(engine, "spark", None)) is None:
            start = time.process_time()
            yield
            seconds = time.process_time() - start
            self.usage = EngineUsage(
                on_spark=False, cores=1, core_seconds=seconds, scratch_bytes=None
            )
            return

        # Only the JVM knows these figures. Spark Connect hides it, and a platform may restrict it.
        try:
            context = spark.sparkContext._jsc.sc()
            _, seconds_before, shuffled_before = _totals(context)
        except Exception:
            context = None
        if context is None:
            yield
            return
        started = time.time()
        with _cached_sizes(context) as cached:
            yield
        with contextlib.suppress(Exception):
            cores, seconds, shuffled = _totals(context)
            shuffled -= shuffled_before + _freed_bytes(spark, context, started)
            self.usage = EngineUsage(
                on_spark=True,
                cores=max(1, cores),
                core_seconds=seconds - seconds_before,
                scratch_bytes=shuffled + max(cached) - cached[0],
            )


def _totals(context: Any) -> tuple[int, float, int]:
    """Returns the live executors' cores, and all executors' task seconds and shuffled bytes."""
    context.listenerBus().waitUntilEmpty()
    store = context.statusStore()
    listed = store.executorList(False)
    # The list gives the driver's uptime as its tasks' time, and in local mode it runs them all.
    executors = [store.executorSummary(listed.apply(at).id()) for at in range(listed.size())]
    return (
        sum(each.maxTasks() for each in executors if each.isActive()),
        sum(each.totalDuration() for each in executors) / 1000,
        sum(each.totalShuffleWrite() for each in executors),
    )


def _freed_bytes(spark: Any, context: Any, since: float) -> int:
    """Returns what all recent queries but the largest have shuffled.

    A query's shuffles leave the disks soon after it ends, so in a long job they do not add up.
    """
    listed, by_query = spark._jsparkSession.sharedState().statusStore().executionsList(), []
    for at in reversed(range(listed.size())):
        if (query := listed.apply(at)).submissionTime() < 1000 * since:
            break
        by_query.append(set(map(int, query.stages().mkString(" ").split())))
    store = context.statusStore()
    sizes = {
        stage: store.lastStageAttempt(stage).shuffleWriteBytes() for stage in set().union(*by_query)
    }
    largest = max((sum(sizes[stage] for stage in stages) for stages in by_query), default=0)
    return int(sum(sizes.values()) - largest)


@contextlib.contextmanager
def _cached_sizes(context: Any) -> Iterator[list[int]]:
    """Yields a list that gains the bytes of cached rows, from before the block and during it."""
    sizes, ended = [], threading.Event()

    def add_size() -> None:
        with contextlib.suppress(Exception):  # the JVM may have died, which the job reports
            sizes.append(sum(each.diskSize() for each in context.getRDDStorageInfo()))

    def poll() -> None:
        while not ended.wait(POLL_SECONDS):
            add_size()

    add_size()
    threading.Thread(target=poll, daemon=True).start()
    try:
        yield sizes
    finally:
        ended.set()
