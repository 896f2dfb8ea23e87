"""TEMPORARY"""

from xdeepfm.pipelines.lookups.table_checks import TableChange as Change
from xdeepfm.pipelines.lookups.table_checks import TableState

__all__ = ["Change", "TableState"]
