from xdeepfm.pipelines.readers.columnar import Orc as Orc  # noqa
