"""Finds features whose values are mostly unknown to a model, or mostly missing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdeepfm.pipelines.artifacts.dataset import FieldInfo
from xdeepfm.pipelines.evaluation.metrics import Z95
from xdeepfm.pipelines.features.kinds.base import Counts

# Rare values are unknown in training too, and some columns are mostly empty by nature. The model
# has learned what that means, so a share above MOSTLY is reported only if it has risen by RISE
# since training. So is a feature with NEARLY_ALL of its values unknown, even in training.
MOSTLY, RISE, NEARLY_ALL = 0.5, 0.25, 0.95
MIN_ROWS = 20
MAX_FEATURES_NAMED = 5


@dataclass(frozen=True)
class CoverageGap:
    feature: str
    is_unknown: bool  # False if the values are missing rather than unknown
    share: float
    training_share: float

    def has_risen(self) -> bool:
        return self.share > self.training_share + RISE


def gaps_in_split(fields: Mapping[str, FieldInfo], split: str, rows: int) -> list[CoverageGap]:
    return [
        gap
        for name, info in fields.items()
        for gap in _gaps(name, info, info.unknown_rate[split], info.missing_rate[split], rows)
    ]


def gaps_at_scoring(
    fields: Mapping[str, FieldInfo], counts: Mapping[str, Counts]
) -> list[CoverageGap]:
    gaps = []
    for name, count in counts.items():
        if count.rows >= MIN_ROWS:
            unknown, missing = count.unknown / max(1, count.values), count.missing / count.rows
            gaps += _gaps(name, fields[name], unknown, missing, count.rows)
    return gaps


def _gaps(
    name: str, info: FieldInfo, unknown: float, missing: float, rows: int
) -> list[CoverageGap]:
    """Returns the gaps that would remain if each share were at the low end of its 95% interval."""
    gaps = []
    for is_unknown, share, rates in (
        (True, unknown, info.unknown_rate),
        (False, missing, info.missing_rate),
    ):
        least = share - Z95 * (share * (1 - share) / rows) ** 0.5
        is_row_id = is_unknown and min(least, rates["train"]) > NEARLY_ALL
        if least > max(MOSTLY, rates["train"] + RISE) or is_row_id:
            gaps.append(CoverageGap(name, is_unknown, share, rates["train"]))
    return gaps


def describe_gaps(gaps: Sequence[CoverageGap], where: str) -> list[str]:
    """Returns one warning for each likely cause. `where` is a phrase such as "at scoring"."""
    causes = [
        (
            [gap for gap in gaps if gap.has_risen() and gap.is_unknown],
            "Such values are new since training, or are spelt in another way there. Train on "
            "fresher rows, or add features that describe them, such as a category or an age.",
        ),
        (
            [gap for gap in gaps if not gap.has_risen()],
            "Nearly every row has a value of its own, as with a row id, so nothing can be learned "
            "from it. Leave it out, or use `kind: numeric` if it is a quantity.",
        ),
        (
            [gap for gap in gaps if gap.has_risen() and not gap.is_unknown],
            "The column may have been renamed, or is no longer filled. Check its source.",
        ),
    ]
    return [f"{_summarise(found)} {where}. {advice}" for found, advice in causes if found]


def _summarise(gaps: Sequence[CoverageGap]) -> str:
    names = [
        f"{gap.feature} ({gap.share:.0%}, against {gap.training_share:.0%} in training)"
        for gap in gaps[:MAX_FEATURES_NAMED]
    ]
    if len(gaps) > MAX_FEATURES_NAMED:
        names.append(f"and {len(gaps) - MAX_FEATURES_NAMED} more")
    verb = "is" if len(gaps) == 1 else "are"
    state = "unknown to the model" if gaps[0].is_unknown else "missing"
    return f"{', '.join(names)} {verb} mostly {state}"
