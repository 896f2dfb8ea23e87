from xdeepfm.pipelines.sources.partitions import AddedColumns as AddedColumns
