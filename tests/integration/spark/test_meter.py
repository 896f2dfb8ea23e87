"""What a job on Spark is recorded to have used."""

from pyspark.sql import functions as F

from xdeepfm.pipelines.engine.meter import Meter
from xdeepfm.pipelines.engine.spark import SparkEngine

ROWS = 200_000


def test_scratch_is_that_of_the_largest_query_with_all_its_shuffles(spark):
    def shuffle(rows, times):
        """Each shuffle moves 8 random bytes a row, and a little more."""
        frame = spark.range(rows).select(F.xxhash64("id").alias("key"))
        for _ in range(times):
            frame = frame.repartition(2, "key").mapInArrow(lambda batches: batches, frame.schema)
        assert frame.count() == rows

    def scratch(*queries):
        meter = Meter()
        with meter.measuring(SparkEngine(spark)):
            for query in queries:
                shuffle(*query)
        assert meter.usage["core_seconds"] > 0 and meter.usage["cores"] == 2
        return meter.usage["scratch_bytes"]

    several, one = scratch((ROWS, 1), (ROWS, 2), (ROWS, 1)), scratch((ROWS, 1))
    assert 8 * ROWS < one < 24 * ROWS
    assert 1.9 < several / one < 2.1
