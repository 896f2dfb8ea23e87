from xdeepfm.pipelines.sources.partitions import RowBatch as RowBatch
