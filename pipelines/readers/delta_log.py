from xdeepfm.pipelines.readers.delta import find_table as find_table  # noqa
