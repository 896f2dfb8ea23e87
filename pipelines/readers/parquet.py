from xdeepfm.pipelines.readers.columnar import Parquet as Parquet, open_parquet as open_parquet  # noqa
