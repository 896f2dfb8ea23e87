from xdeepfm.pipelines.readers.delta import table_location as table_location  # noqa
