"""TEMPORARY"""

from xdeepfm.pipelines.lookups.columns import NO_KEY, NO_TIME
from xdeepfm.pipelines.lookups.columns import ParsedColumns as Cells

__all__ = ["NO_KEY", "NO_TIME", "Cells"]
