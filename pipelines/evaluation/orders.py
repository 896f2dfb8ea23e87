"""Combines the metrics of the several orders that one model can put the same rows in.

A model with `data.position` has two predictions for a logged row. The one for its logged position
says how likely the label was, so it gives the logloss and the calibration. The one for no position
is what scoring ranks by, so it gives the ranking metrics. A model with a blend has a third order.
"""

from typing import Any, TypeVar, cast

from xdeepfm.configs.schema import RANKING_METRICS
from xdeepfm.pipelines.artifacts.results import Metrics, PairedMetrics, select_metrics
from xdeepfm.pipelines.evaluation.ranking import describe_ranking

WITH_POSITION, BLENDED, BLENDED_ALIKE = "with_position", "blended", "blended_alike"
ORDER_TITLES = {
    WITH_POSITION: "with the logged position",
    BLENDED: "ranked by the blend",
    BLENDED_ALIKE: "ranked by the candidate's blend",
}
_ORDER_KEYS = (
    *("auc", "auc_interval", "pr_auc", "groups", "groups_left_out", "top_k"),
    *("rows", "positive_rate"),
    *(name + suffix for name in RANKING_METRICS for suffix in ("", "_interval", "_chance")),
)
Result = TypeVar("Result")


def order_metrics(metrics: Metrics) -> Metrics:
    """Returns the metrics that depend only on the order of the rows, and the rows' counts."""
    return select_metrics(metrics, *_ORDER_KEYS)


def join_positions(logged: Result, unplaced: Result) -> Result:
    """Joins the results of the predictions with the logged position and without any.

    They are `Metrics`, or records that hold some. In each, the ranking metrics become those without
    the position, and the others move to `with_position`.
    """

    def join(first: Any, second: Any) -> Any:
        if isinstance(first, list) and first and isinstance(first[0], dict):
            return list(map(join, first, second))
        if not isinstance(first, dict):
            return first
        joined = {key: join(value, second[key]) for key, value in first.items()}
        if isinstance(first.get("auc", {}), float | None):  # and not a feature named so
            own, other = (order_metrics(cast(Metrics, each)) for each in (first, second))
            joined |= {**other, WITH_POSITION: own}
        return joined

    return cast(Result, join(logged, unplaced))


def in_order(paired: PairedMetrics, order: str) -> PairedMetrics | None:
    """Returns a comparison's ranking metrics in another order, or None if it has no such order."""
    if order not in paired["metrics"][0]:
        return None
    return {
        "metrics": [cast(Metrics, each.get(order)) for each in paired["metrics"]],
        "differences": [cast(Metrics, each.get(order)) for each in paired["differences"]],
    }


def describe_orders(metrics: Metrics) -> list[str]:
    """Returns a line for each other order that the rows were measured in."""
    return [
        f"{title}: {describe_ranking(cast(Metrics, metrics.get(order)))}"
        for order, title in ORDER_TITLES.items()
        if order in metrics
    ]
