"""Click and ranking models at scale."""

from typing import TYPE_CHECKING, Any

from xdeepfm.configs.errors import UserError

if TYPE_CHECKING:
    from xdeepfm.pipelines.scoring.scorer import Scorer

__all__ = ["Scorer", "UserError"]


def __getattr__(name: str) -> Any:
    """`Scorer` needs torch, which a Spark cluster does not have."""
    if name != "Scorer":
        raise AttributeError(f"module 'xdeepfm' has no attribute {name!r}")
    from xdeepfm.pipelines.scoring.scorer import Scorer

    return Scorer
