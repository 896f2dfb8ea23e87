from xdeepfm.pipelines.engine.base import check_visible as check_visible
from xdeepfm.pipelines.preprocess.data_checks import try_files as try_files
