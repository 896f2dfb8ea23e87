from xdeepfm.pipelines.artifacts.dataset_files import ROW_HASH as ROW_HASH
from xdeepfm.pipelines.artifacts.dataset_files import StagedRows as StagedRows
from xdeepfm.pipelines.artifacts.dataset_files import remove_all_staged as remove_all
from xdeepfm.pipelines.artifacts.dataset_files import remove_staged as remove
from xdeepfm.pipelines.artifacts.dataset_files import staged_folder as folder_for
from xdeepfm.pipelines.artifacts.dataset_files import write_staged_part as write_part

__all__ = ["ROW_HASH", "StagedRows", "folder_for", "remove", "remove_all", "write_part"]
