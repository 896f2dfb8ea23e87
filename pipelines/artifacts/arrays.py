from xdeepfm.pipelines.artifacts.bundle import BlockedArray as BlockedArray
from xdeepfm.pipelines.artifacts.bundle import arrays_in as arrays_in
from xdeepfm.pipelines.artifacts.bundle import write_arrays as write_arrays

__all__ = ["BlockedArray", "arrays_in", "write_arrays"]
