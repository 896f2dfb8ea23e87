from xdeepfm.pipelines.artifacts.bundle import NARROWEST_INT8 as NARROWEST_INT8
from xdeepfm.pipelines.artifacts.bundle import StoredTable as StoredTable
from xdeepfm.pipelines.artifacts.bundle import table_arrays as table_arrays

__all__ = ["NARROWEST_INT8", "StoredTable", "table_arrays"]
