from xdeepfm.pipelines.storage.stores import check_spelling as check_spelling
from xdeepfm.pipelines.storage.stores import protocol as protocol
from xdeepfm.pipelines.storage.stores import url_of_path as beside

__all__ = ["beside", "check_spelling", "protocol"]
