# ruff: noqa
from xdeepfm.pipelines.sources.tables import (
    FrameSource as FrameSource,
    open_source as opened,
    open_catalog_tables,
)
from xdeepfm.pipelines.sources.typed_files import PARTITION as PARTITION, column_hints as needs_of


def of_tables(engine, names, key):  # type: ignore
    return open_catalog_tables(engine.spark, names, key)
