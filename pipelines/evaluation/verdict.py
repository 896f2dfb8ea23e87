"""Decides from two models' scores on the same rows whether a candidate does harm.

A candidate's *loss* in a metric is how much worse it is than the current model. It counts only if
it is over its limit and too large to be chance. So few rows do not refuse a healthy candidate, and
on many rows the limit alone decides.

Losses that pass one by one could add up, so each verdict carries two cumulative sums (Page's CUSUM)
for each metric. One is in the metric's unit, and says whether the total is over the limit. The
other is in standard errors, and says whether it could be chance.

Rankings are judged with any logged position, since logged labels favour a model that mistakes the
position's effect for the rows' own. A blend is judged as a whole, since it trades tasks by design.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from xdeepfm.configs.schema import RANKING_METRICS, Gate
from xdeepfm.configs.tasks import PROBABILITY
from xdeepfm.pipelines.artifacts.results import (
    CumulativeLoss,
    Metrics,
    PairedMetrics,
    Verdict,
    as_logged,
    metric_interval,
    metric_value,
)
from xdeepfm.pipelines.evaluation.metrics import Z95
from xdeepfm.pipelines.evaluation.model_comparison import ModelComparison
from xdeepfm.pipelines.evaluation.orders import BLENDED, BLENDED_ALIKE, in_order

# The shares of candidates as good as their parents that one comparison, and the cumulative sums,
# may refuse. Each is divided among all the metrics that are judged.
FALSE_ALARMS, CUMULATIVE_FALSE_ALARMS = 0.005, 0.01
# The standard errors that are taken off each loss before it is added. A CUSUM is quickest to find
# a steady loss of twice this size.
ALLOWANCE = 0.25
# How far the evidence may rise above its threshold. This bounds how long a false alarm lasts, and
# yet one lucky candidate does not end a true one.
HEADROOM = 3.0
MIN_CLASS_ROWS = 2  # a class with fewer rows gives no standard error
_TITLES = {"auc": "AUC", "logloss": "logloss", "rmse": "RMSE", **RANKING_METRICS}
_MAIN_TASK, _BLEND = "", "the blend"  # these stand in for a task's name
_LOWER_IS_BETTER = ("logloss", "rmse")


@dataclass(frozen=True)
class _Loss:
    """How much worse the candidate is in one metric. An RMSE's loss is a share of the old RMSE."""

    task: str
    metric: str
    new: float
    old: float
    size: float
    standard_error: float
    draws: float  # the number of independent draws from which that error was estimated
    limit: float

    @property
    def key(self) -> str:
        return f"{self.task}.{self.metric}" if self.task else self.metric

    @property
    def z_score(self) -> float:
        """The loss as a normal deviate, by Wallace's approximation to Student's t."""
        if not self.size or self.draws < 2:
            return 0.0
        t, freedom = self.size / max(self.standard_error, 1e-12), self.draws - 1
        z = (freedom * math.log1p(t**2 / freedom)) ** 0.5 * (8 * freedom + 1) / (8 * freedom + 3)
        return math.copysign(z, t)

    def is_harm(self, significant: float) -> bool:
        """Returns whether this loss alone refuses. A negative limit demands a gain on any rows."""
        return self.size > self.limit and (self.limit < 0 or self.z_score > significant)

    def added_to(self, earlier: CumulativeLoss | None, threshold: float) -> CumulativeLoss:
        earlier = earlier or {"loss": 0.0, "versions": 0, "evidence": 0.0}
        loss = max(0.0, earlier["loss"] + self.size - ALLOWANCE * self.standard_error)
        evidence = max(0.0, earlier["evidence"] + self.z_score - ALLOWANCE)
        return {
            "loss": loss,
            "versions": earlier["versions"] + 1 if loss else 0,
            "evidence": min(evidence, threshold + HEADROOM),
        }

    def describe(self) -> str:
        spec = ".5g" if self.metric == "rmse" else ".4f"
        return self._reason(f"is {self.new:{spec}} against {self.old:{spec}}")

    def describe_total(self, total: CumulativeLoss) -> str:
        amount = format(total["loss"], ".1%" if self.metric == "rmse" else ".4f")
        if total["versions"] == 1:
            return self._reason(f"is worse by {amount}, as earlier candidates' was too")
        return self._reason(f"has worsened by {amount} over {total['versions']} versions")

    def _reason(self, finding: str) -> str:
        limit = format(self.limit, ".1%" if self.metric == "rmse" else "g")
        direction = "more" if self.metric in _LOWER_IS_BETTER else "less"
        allowed = f"retrain.gate.{self.metric} allows {limit} {direction}"
        return _for_task(self.task, f"its {_TITLES[self.metric]} {finding} ({allowed})")


def judge(
    scored: ModelComparison,
    limits: Gate,
    earlier: Mapping[str, CumulativeLoss] | None = None,
    min_class_rows: int = MIN_CLASS_ROWS,
) -> Verdict:
    """Judges the last of the compared models against the first.

    A first version is the only model. It has to be calibrated, and better than chance. A later one
    is deferred if a class has fewer than `min_class_rows`. `earlier` are the losses so far.
    """
    result = scored.result()
    new, old = result["metrics"][-1], result["metrics"][0] if scored.models > 1 else None
    verdict = Verdict(candidate=new, current=old, auc_difference=None, reasons=[])
    if tasks := result.get("tasks", {}):
        verdict["tasks"] = dict(tasks)
    rarer_class = min(scored.positives, scored.rows - scored.positives)
    if old and (rarer_class < min_class_rows or new["auc"] is None):
        verdict["is_deferred"] = True
        verdict["reasons"].append(
            f"its {scored.rows:,} held-out rows, {scored.positives:,} of them positive, are too "
            "few to judge it"
        )
    elif new["auc_interval"] is None:
        verdict["reasons"].append(f"its {new['rows']:,} held-out rows do not have both labels")
    else:
        if old:
            verdict["auc_difference"] = as_logged(result["differences"][0])["auc_interval"]
            verdict["reasons"] += _unmeasured_rankings(new, limits)
        elif _could_be_chance(new, limits.auc):
            verdict["reasons"].append(f"its AUC of {new['auc']:.4f} could be chance")
        by_task = {_MAIN_TASK: result, **tasks}
        losses = [loss for name, task in by_task.items() for loss in _losses(name, task, limits)]
        if scored.models - 1 in scored.borrowers:  # it would lose just for not knowing the position
            losses = [loss for loss in losses if loss.metric not in _LOWER_IS_BETTER]
        losses += _blend_losses({PROBABILITY: result, **tasks}, scored.judged_blend, limits)
        _judge_tasks(verdict, by_task, losses, limits, earlier or {})
    return verdict


def _could_be_chance(metrics: Metrics, limit: float) -> bool:
    """Looks at the AUC without any position, which alone would lift a useless model above 0.5."""
    return (metrics["auc_interval"] or [0])[0] <= 0.5 - limit


def _judge_tasks(
    verdict: Verdict,
    tasks: Mapping[str, PairedMetrics],
    losses: Sequence[_Loss],
    limits: Gate,
    earlier: Mapping[str, CumulativeLoss],
) -> None:
    """Adds each task's faults to the verdict. A candidate that has none gets the new sums."""
    tests, reasons = max(2, len(losses)), verdict["reasons"]
    significant = NormalDist().inv_cdf(1 - FALSE_ALARMS / tests)
    reasons += (loss.describe() for loss in losses if loss.is_harm(significant))
    for name, task in tasks.items():
        if _is_miscalibrated(task, limits.calibration, significant):
            ratio = task["metrics"][-1]["calibration"]
            text = f"it predicts {ratio:.2f} times what was observed (retrain.gate.calibration)"
            reasons.append(_for_task(name, text))
    if reasons or not losses:
        return

    # With no true loss, the evidence is over h for a share exp(-2 * ALLOWANCE * h) of the time.
    threshold = math.log(tests / CUMULATIVE_FALSE_ALARMS) / (2 * ALLOWANCE)
    verdict["losses"] = totals = dict(earlier)  # a rare task is not measured in every period
    for loss in losses:
        totals[loss.key] = total = loss.added_to(earlier.get(loss.key), threshold)
        if total["evidence"] > threshold and total["loss"] > max(0.0, loss.limit):
            reasons.append(loss.describe_total(total))
            verdict["is_cumulative"] = True


def carried_losses(
    parent: Mapping[str, CumulativeLoss], refused: Mapping[str, CumulativeLoss]
) -> dict[str, CumulativeLoss]:
    """Returns the sums for a candidate, from its parent's and from the last refused candidate's.

    A refused candidate's loss is in no version, but it is evidence. If it were forgotten, every
    lucky candidate would pass, and the losses would go on.
    """
    totals = dict(parent)
    for key, total in refused.items():
        inherited = parent.get(key, {"loss": 0.0, "versions": 0, "evidence": 0.0})
        totals[key] = {**inherited, "evidence": total["evidence"]}
    return totals


def _losses(name: str, task: PairedMetrics, limits: Gate) -> Iterator[_Loss]:
    """Yields a loss for each metric that has a limit, and that the rows can measure."""
    old, new = as_logged(task["metrics"][0]), as_logged(task["metrics"][-1])
    if not task["differences"] or ("auc" in new and new["auc"] is None):
        return
    difference = as_logged(task["differences"][0])
    for metric in _TITLES:
        limit, interval = getattr(limits, metric), metric_interval(difference, metric)
        value, before = metric_value(new, metric), metric_value(old, metric)
        if limit is None or interval is None or value is None or before is None:
            continue
        unit = (before or 1.0) if metric == "rmse" else 1.0
        size = (value - before if metric in _LOWER_IS_BETTER else before - value) / unit
        standard_error = (interval[1] - interval[0]) / (2 * Z95) / unit
        yield _Loss(name, metric, value, before, size, standard_error, _draws(new, metric), limit)


def _blend_losses(
    tasks: Mapping[str, PairedMetrics], weights: Mapping[str, float], limits: Gate
) -> Iterator[_Loss]:
    """Yields a loss for each ranking metric: its mean over the tasks, in the blend's order.

    A task counts by its weight times its label's spread. For binary tasks, the mean AUC then
    measures how well the rows are ranked by the same blend of their labels. A task with a negative
    weight counts as 1 less its metric.
    """
    by_metric: dict[str, list[tuple[float, _Loss]]] = {}
    for name, weight in weights.items():
        own = tasks[name]["metrics"][-1]
        ranked = in_order(tasks[name], BLENDED_ALIKE) or in_order(tasks[name], BLENDED)
        if ranked is None or not (spread := _label_spread(own)):
            continue
        for loss in _losses(_BLEND, ranked, limits):
            if weight < 0:
                loss = replace(loss, new=1 - loss.new, old=1 - loss.old, size=-loss.size)
            by_metric.setdefault(loss.metric, []).append((abs(weight) * spread, loss))
    for terms in by_metric.values():
        shares, losses = zip(*terms, strict=True)
        # The mean of the standard errors is an upper bound on the standard error of the mean.
        figures = [
            (each.new, each.old, each.size, each.standard_error, each.draws) for each in losses
        ]
        new, old, size, error, draws = np.average(figures, 0, shares).tolist()
        yield _Loss(_BLEND, losses[0].metric, new, old, size, error, draws, losses[0].limit)


def _label_spread(metrics: Metrics) -> float:
    """Returns how much more of a label the top rows have for a given gain in its AUC."""
    if "rmse" not in metrics:
        return metrics["positive_rate"] * (1 - metrics["positive_rate"])
    rmse, r2 = metrics["rmse"], metrics["r2"]
    if not rmse or r2 is None or r2 >= 1:
        return 0.0
    return float(rmse / (2 * math.pi * (1 - r2)) ** 0.5)  # as for a normal label, split at its mean


def _draws(metrics: Metrics, metric: str) -> float:
    """Returns how many draws a metric's error depends on. The rarer class supplies most of it."""
    if metric in RANKING_METRICS:
        return metrics["groups"]
    if metric == "rmse":
        return metrics["rows"]
    rate = metrics["positive_rate"]
    rarer_class = min(rate, 1 - rate) * metrics["rows"]
    return round(rarer_class if metric == "auc" else 2 * rarer_class)


def _unmeasured_rankings(new: Metrics, limits: Gate) -> Iterator[str]:
    for metric, title in RANKING_METRICS.items():
        if getattr(limits, metric) is not None and metric_value(new, metric) is None:
            yield f"no group of its held-out rows gives a {title} (retrain.gate.{metric})"


def _is_miscalibrated(task: PairedMetrics, limit: float, significant: float) -> bool:
    """Returns whether the calibration is further from 1 than allowed, and than the old model's."""
    *others, new = task["metrics"]
    if (ratio := new["calibration"]) is None:
        return False
    rmse, mean = new.get("rmse"), new.get("mean")
    if rmse is not None and mean:
        error = chance_error = rmse / abs(mean) / new["rows"] ** 0.5
    else:
        error = ((1 - new["positive_rate"]) / new["positive_rate"] / new["rows"]) ** 0.5
        # If the model is right, the number of positives varies with what it predicts.
        chance_error = error * min(max(1.0, ratio), 4.0) ** 0.5
    allowed = max(limit + Z95 * error, significant * chance_error)
    if others and (before := others[0]["calibration"]) is not None:
        allowed = max(allowed, abs(before - 1))
    return abs(ratio - 1) > allowed


def _for_task(task: str, reason: str) -> str:
    return f"for {task}, {reason}" if task else reason
