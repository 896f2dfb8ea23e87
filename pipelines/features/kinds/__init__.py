"""Maps each value of `features.NAME.kind` to its class."""

from xdeepfm.pipelines.features.kinds import (
    categorical,
    cross,
    multi,
    numeric,
    times,
    vector,
)
from xdeepfm.pipelines.features.kinds.base import Kind

KINDS: dict[str, type[Kind]] = {
    "categorical": categorical.Categorical,
    "multi": multi.Multi,
    "sequence": multi.History,
    "numeric": numeric.Numeric,
    "vector": vector.Vector,
    "time": times.Time,
    "cross": cross.Cross,
}
