from xdeepfm.pipelines.evaluation.ranking import HELD_BYTES as HELD_BYTES
from xdeepfm.pipelines.evaluation.ranking import GroupSpill as GroupSpill
