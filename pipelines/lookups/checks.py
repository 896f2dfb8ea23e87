"""TEMPORARY"""

from xdeepfm.pipelines.lookups.plan import check_lookups, check_reading

__all__ = ["check_lookups", "check_reading"]
