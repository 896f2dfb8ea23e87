from xdeepfm.pipelines.storage import cannot_write as cannot_write
from xdeepfm.pipelines.storage import disk_error as disk_error
from xdeepfm.pipelines.storage import naming_full_disks as naming_full_disks

__all__ = ["cannot_write", "disk_error", "naming_full_disks"]
