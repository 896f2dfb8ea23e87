"""Sorts rows into timelines and stores those, a range of keys in each task."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from xdeepfm.pipelines.artifacts import lookups as stored
from xdeepfm.pipelines.engine import exchange
from xdeepfm.pipelines.engine.exchange import MESSAGES, Targets
from xdeepfm.pipelines.engine.spark import Batches, Engine
from xdeepfm.pipelines.lookups.timelines import part_of

PART_BYTES = 2**24  # of rows, which a task holds several times over as it sorts them
Parts = list[stored.Part]


@dataclass
class Timeline:
    """One that is to be made."""

    schema: pa.Schema  # of the rows that are sent for it
    size: int  # their bytes
    # Is given the rows that are sent for a range of keys, and that range's earlier ones.
    build: Callable[[pa.RecordBatch, list[pa.RecordBatch]], pa.RecordBatch]
    earlier: Parts = field(default_factory=list)  # files whose rows it takes in too,
    rows_in: Callable[[pa.RecordBatch], pa.RecordBatch] = lambda timeline: timeline  # by this


def store(
    engine: Engine, url: str, timelines: Sequence[Timeline], sent: DataFrame | None
) -> list[Parts]:
    """`sent` has messages whose `lookup` is a place in `timelines`. Returns each one's files."""
    sizes = [each.size + sum(file.size for file in each.earlier) for each in timelines]
    targets = Targets([exchange.power_of_two(size / PART_BYTES) for size in sizes])

    def write(target: int, messages: Batches) -> Batches:
        number, part = targets.place(target)
        timeline, parts = timelines[number], targets.counts[number]
        rows = [pa.RecordBatch.from_pylist([], timeline.schema)]
        rows += [each for _, each in exchange.unpacked(messages)]
        count, earlier = len(timeline.earlier), []
        for file in timeline.earlier[part * count // parts : -(-(part + 1) * count // parts)]:
            old = timeline.rows_in(stored.map_part(url, file))
            earlier.append(old.filter(part_of(old["key"].to_numpy(), parts) == part))
        built = timeline.build(pa.concat_batches(rows), earlier)
        yield exchange.account(target, stored.write_part(url, built))

    # Each task is sent an empty message, since one that gets no rows has a file to write too.
    empty = engine.spark.range(targets.total, numPartitions=1).select(
        F.col("id").cast("int").alias("target")
    )
    write = exchange.reporting_bad_input(write)
    if sent is None:
        written = engine.for_each(targets.total, lambda target: write(target, iter([])), MESSAGES)
    else:
        dealt = _dealt(engine, sent.where("blob is not null"), targets)
        messages = dealt.unionByName(empty, allowMissingColumns=True)
        written = engine.for_each_group(messages, ["target"], targets.total, write, MESSAGES)
    files = exchange.accounts(written)
    return [
        files[first : first + count]
        for first, count in zip(targets.firsts, targets.counts, strict=False)
    ]


def _dealt(engine: Engine, sent: DataFrame, targets: Targets) -> DataFrame:
    if max(targets.counts) == 1:
        return sent.withColumn("target", F.col("lookup"))

    def deal(batches: Batches) -> Batches:
        for batch in batches:
            by_lookup: dict[int, list[pa.RecordBatch]] = {}
            for address, rows in exchange.unpacked([batch]):
                by_lookup.setdefault(address["lookup"], []).append(rows)
            for number, own in by_lookup.items():
                rows = pa.concat_batches(own)
                parts = part_of(rows["key"].to_numpy(), targets.counts[number])
                order = np.argsort(parts, kind="stable")
                yield exchange.packed(rows.take(order), targets.firsts[number] + parts[order])

    return engine.map(sent, deal, MESSAGES)
