"""Features whose values a model has mostly not learned, or that have mostly gone missing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdeepfm.pipelines.artifacts.dataset import FieldInfo
from xdeepfm.pipelines.features.kinds.base import Counts

MOSTLY = 0.5
# Rare values are unknown in training too, and some columns are mostly empty by nature. The model
# has learned what that means, so only a rise is a fault, or nearly nothing being known.
RISE, NEARLY_ALL = 0.25, 0.95
LEAST_ROWS = 20
MOST_NAMED = 5


@dataclass(frozen=True)
class Gap:
    feature: str
    is_unknown: bool  # or else missing
    share: float
    in_training: float

    def has_risen(self) -> bool:
        return self.share > self.in_training + RISE


def gaps_in_split(fields: Mapping[str, FieldInfo], split: str) -> list[Gap]:
    return [
        gap
        for name, info in fields.items()
        for gap in _gaps(name, info, info.unknown_rate[split], info.missing_rate[split])
    ]


def gaps_at_scoring(fields: Mapping[str, FieldInfo], counts: Mapping[str, Counts]) -> list[Gap]:
    return [
        gap
        for name, own in counts.items()
        if own.rows >= LEAST_ROWS
        for gap in _gaps(
            name, fields[name], own.unknown / max(1, own.values), own.missing / own.rows
        )
    ]


def _gaps(name: str, info: FieldInfo, unknown: float, missing: float) -> list[Gap]:
    both = [
        Gap(name, True, unknown, info.unknown_rate["train"]),
        Gap(name, False, missing, info.missing_rate["train"]),
    ]
    return [
        gap
        for gap in both
        if (gap.share > MOSTLY and gap.has_risen()) or (gap.is_unknown and gap.share > NEARLY_ALL)
    ]


def describe_gaps(gaps: Sequence[Gap], where: str) -> list[str]:
    """One warning for each cause. `where` is a phrase such as "in validation"."""
    risen = [gap for gap in gaps if gap.has_risen()]
    by_cause = {
        "unknown": [gap for gap in risen if gap.is_unknown],
        "unique": [gap for gap in gaps if gap not in risen],
        "missing": [gap for gap in risen if not gap.is_unknown],
    }
    advice = {
        "unknown": "Such values are new since training, or are spelt in another way there. Train "
        "on fresher rows, or add features that describe them, such as a category or an age.",
        "unique": "Nearly every row has a value of its own, as with a row id, so nothing can be "
        "learned from it. Leave it out, or use `kind: numeric` if it is a quantity.",
        "missing": "The column may have been renamed, or is no longer filled. Check its source.",
    }
    warnings = []
    for cause, own in by_cause.items():
        if own:
            named = [
                f"{gap.feature} ({gap.share:.0%}, against {gap.in_training:.0%} in training)"
                for gap in own[:MOST_NAMED]
            ]
            if len(own) > MOST_NAMED:
                named.append(f"and {len(own) - MOST_NAMED} more")
            state = "missing" if cause == "missing" else "unknown to the model"
            verb = "is" if len(own) == 1 else "are"
            warnings.append(f"{', '.join(named)} {verb} mostly {state} {where}. {advice[cause]}")
    return warnings
