"""Each value of `features.NAME.kind`."""

from xdeepfm.pipelines.features.kinds import (
    categorical,
    cross,
    multi,
    numeric,
    sequence,
    times,
    vector,
)
from xdeepfm.pipelines.features.kinds.base import Kind

KINDS: dict[str, type[Kind]] = {
    "categorical": categorical.Categorical,
    "multi": multi.Multi,
    "sequence": sequence.History,
    "numeric": numeric.Numeric,
    "vector": vector.Vector,
    "time": times.Time,
    "cross": cross.Cross,
}
