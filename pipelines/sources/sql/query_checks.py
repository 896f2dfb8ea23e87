from xdeepfm.pipelines.sources.query_checks import check_names as check_names
from xdeepfm.pipelines.sources.query_checks import check_rejected_classes as check_rejected_classes
