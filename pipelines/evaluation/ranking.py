"""How well each group's rows are ordered: GAUC, NDCG, MRR and the hit rate.

Rows with the same score count as in a random order, so no figure depends on the order of the rows.
"""

from dataclasses import dataclass, field

import numpy as np

from xdeepfm.configs.schema import RANKING_METRICS
from xdeepfm.pipelines.evaluation.groups import GroupMean
from xdeepfm.pipelines.evaluation.metrics import auc_by_group
from xdeepfm.pipelines.lookups.timelines import is_first, places_in_runs
from xdeepfm.pipelines.storage import Json

ByGroup = dict[str, tuple[np.ndarray, np.ndarray]]  # by metric: each group's value and weight


def by_group(
    groups: np.ndarray, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray, top_k: int
) -> ByGroup:
    """A value is NaN where a group cannot give one."""
    kept = weights > 0
    found = _by_place(groups[kept], logits[kept], labels[kept], weights[kept], top_k)
    return {"gauc": auc_by_group(groups, logits, labels, weights), **found}


def _by_place(
    groups: np.ndarray, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray, top_k: int
) -> ByGroup:
    order = np.lexsort((-logits, groups))
    groups, logits, labels = groups[order], logits[order], labels[order].astype(np.int64)
    starts_group, starts_tie = is_first(groups), is_first(groups, logits)
    group, tie = np.cumsum(starts_group) - 1, np.cumsum(starts_tie) - 1
    place, ahead_in_tie = places_in_runs(starts_group), places_in_runs(starts_tie)  # from 0

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(group, values)

    positives = total(labels)
    tied, tied_positives = np.bincount(tie)[tie], np.bincount(tie, labels).astype(np.int64)[tie]
    discounts = (place < top_k) / np.log2(place + 2)
    gains, best = (
        total(discounts * tied_positives / tied),
        total(discounts * (place < positives[group])),
    )

    # The chance that each place has the group's first positive.
    earlier = np.cumsum(labels) - labels
    before_tie = earlier[starts_tie][tie] - earlier[starts_group][group]
    left = tied - ahead_in_tie - 1  # places of the tie after this one
    can_be = (before_tie == 0) & (tied_positives > 0) & (left >= tied_positives - 1)
    chance = np.zeros(len(place))
    log_factorials = np.append(0, np.cumsum(np.log(np.arange(1, tied.max(initial=0) + 1))))

    def log_choices(count: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        return log_factorials[count] - log_factorials[chosen] - log_factorials[count - chosen]

    chance[can_be] = np.exp(
        log_choices(left[can_be], tied_positives[can_be] - 1)
        - log_choices(tied[can_be], tied_positives[can_be])
    )
    values = {
        "ndcg": gains / np.where(best > 0, best, 1),
        "mrr": total(chance / (place + 1)),
        "hit_rate": total(chance * (place < top_k)),
    }
    mean_weights = total(weights[order]) / np.bincount(group)
    return {
        name: (np.where(positives > 0, own, np.nan), mean_weights) for name, own in values.items()
    }


@dataclass
class RankingMeans:
    """Each metric's mean over groups."""

    means: dict[str, GroupMean] = field(
        default_factory=lambda: {name: GroupMean() for name in RANKING_METRICS}
    )

    def add(self, found: ByGroup) -> None:
        for name, (values, weights) in found.items():
            self.means[name].add(values, weights)

    def intervals(self) -> Json:
        found: Json = {}
        for name, own in self.means.items():
            found |= {name: own.mean(), f"{name}_interval": own.interval()}
        return found

    def metrics(self, top_k: int) -> Json:
        aucs = self.means["gauc"]
        counts = {"groups": aucs.groups, "groups_left_out": aucs.left_out, "top_k": top_k}
        return self.intervals() | counts


def metric_name(key: str, top_k: int) -> str:
    return (
        f"{RANKING_METRICS[key]}@{top_k}" if key in ("ndcg", "hit_rate") else RANKING_METRICS[key]
    )


def describe_ranking(metrics: Json) -> str:
    """Each figure that there is, after a comma."""
    return "".join(
        f", {metric_name(key, metrics.get('top_k', 0))} {metrics[key]:.4f}"
        for key in RANKING_METRICS
        if metrics.get(key) is not None
    )
