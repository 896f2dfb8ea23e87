from xdeepfm.pipelines.readers.records import MAX_BATCH_ROWS as RUN_ROWS
from xdeepfm.pipelines.readers.records import rebatch as in_runs

__all__ = ["RUN_ROWS", "in_runs"]
