"""TEMPORARY"""

from xdeepfm.pipelines.lookups.side_tables import source_fingerprint as stamp

__all__ = ["stamp"]
