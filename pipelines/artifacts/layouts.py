from xdeepfm.pipelines.artifacts.owned import ADDED_COLUMNS as ADDED_COLUMNS
from xdeepfm.pipelines.artifacts.owned import BUILD as BUILD
from xdeepfm.pipelines.artifacts.owned import BUILD_NAME as BUILD_NAME
from xdeepfm.pipelines.artifacts.owned import BUNDLE as BUNDLE
from xdeepfm.pipelines.artifacts.owned import CHECKPOINT as CHECKPOINT
from xdeepfm.pipelines.artifacts.owned import CHECKPOINTS as CHECKPOINTS
from xdeepfm.pipelines.artifacts.owned import CURVE_FILES as CURVE_FILES
from xdeepfm.pipelines.artifacts.owned import CURVES as CURVES
from xdeepfm.pipelines.artifacts.owned import DATASET as DATASET
from xdeepfm.pipelines.artifacts.owned import DATE as DATE
from xdeepfm.pipelines.artifacts.owned import DAY as DAY
from xdeepfm.pipelines.artifacts.owned import DAY_LOGS as DAY_LOGS
from xdeepfm.pipelines.artifacts.owned import DAY_SAMPLES as DAY_SAMPLES
from xdeepfm.pipelines.artifacts.owned import GENERATED as GENERATED
from xdeepfm.pipelines.artifacts.owned import LOOKUP_PARTS as LOOKUP_PARTS
from xdeepfm.pipelines.artifacts.owned import LOOKUPS as LOOKUPS
from xdeepfm.pipelines.artifacts.owned import LOOKUPS_NAME as LOOKUPS_NAME
from xdeepfm.pipelines.artifacts.owned import PRETRAINING as PRETRAINING
from xdeepfm.pipelines.artifacts.owned import REGISTRY as REGISTRY
from xdeepfm.pipelines.artifacts.owned import REPORT as REPORT
from xdeepfm.pipelines.artifacts.owned import RUN as RUN
from xdeepfm.pipelines.artifacts.owned import SHARDS as SHARDS
from xdeepfm.pipelines.artifacts.owned import SIDE_REJECTS as SIDE_REJECTS
from xdeepfm.pipelines.artifacts.owned import SPARK_RESULT as SPARK_RESULT
from xdeepfm.pipelines.artifacts.owned import STAGED_NAME as STAGED_NAME
from xdeepfm.pipelines.artifacts.owned import STAGED_ROWS as STAGED_ROWS
from xdeepfm.pipelines.artifacts.owned import STAGED_SETS as STAGED_SETS
from xdeepfm.pipelines.artifacts.owned import STATUS as STATUS
from xdeepfm.pipelines.artifacts.owned import SWEEP as SWEEP
from xdeepfm.pipelines.artifacts.owned import TRAINING_STATE as TRAINING_STATE
from xdeepfm.pipelines.artifacts.owned import TRIAL_NAME as TRIAL_NAME
from xdeepfm.pipelines.artifacts.owned import TRIAL_ROWS as TRIAL_ROWS
from xdeepfm.pipelines.artifacts.owned import TRIAL_ROWS_NAME as TRIAL_ROWS_NAME
from xdeepfm.pipelines.artifacts.owned import VERSION as VERSION
from xdeepfm.pipelines.artifacts.owned import VERSION_NAME as VERSION_NAME

__all__ = [
    "ADDED_COLUMNS",
    "BUILD",
    "BUILD_NAME",
    "BUNDLE",
    "CHECKPOINT",
    "CHECKPOINTS",
    "CURVES",
    "CURVE_FILES",
    "DATASET",
    "DATE",
    "DAY",
    "DAY_LOGS",
    "DAY_SAMPLES",
    "GENERATED",
    "LOOKUPS",
    "LOOKUPS_NAME",
    "LOOKUP_PARTS",
    "PRETRAINING",
    "REGISTRY",
    "REPORT",
    "RUN",
    "SHARDS",
    "SIDE_REJECTS",
    "SPARK_RESULT",
    "STAGED_NAME",
    "STAGED_ROWS",
    "STAGED_SETS",
    "STATUS",
    "SWEEP",
    "TRAINING_STATE",
    "TRIAL_NAME",
    "TRIAL_ROWS",
    "TRIAL_ROWS_NAME",
    "VERSION",
    "VERSION_NAME",
]
