"""Decides from two models' scores on the same rows whether a candidate does harm.

A candidate's *loss* in a metric is how much worse it is than the current model. It counts only if
it is over its limit and too large to be chance. So few rows do not refuse a healthy candidate, and
on many rows the limit alone decides.

Losses that pass one by one could add up, so each verdict carries two cumulative sums (Page's CUSUM)
for each metric. One is in the metric's unit, and says whether the total is over the limit. The
other is in standard errors, and says whether it could be chance.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import NormalDist

from xdeepfm.configs.schema import RANKING_METRICS, Gate
from xdeepfm.pipelines.artifacts.results import (
    CumulativeLoss,
    Metrics,
    PairedMetrics,
    Verdict,
    metric_interval,
    metric_value,
)
from xdeepfm.pipelines.evaluation.comparison import Comparison
from xdeepfm.pipelines.evaluation.metrics import Z95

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
_MAIN_TASK = ""  # stands in for its name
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
    scored: Comparison,
    limits: Gate,
    tasks: Mapping[str, PairedMetrics] | None = None,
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
    if tasks:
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
            verdict["auc_difference"] = result["differences"][0]["auc_interval"]
            verdict["reasons"] += _unmeasured_rankings(new, limits)
        elif new["auc_interval"][0] <= 0.5 - limits.auc:
            verdict["reasons"].append(f"its AUC of {new['auc']:.4f} could be chance")
        _judge_tasks(verdict, {_MAIN_TASK: result, **(tasks or {})}, limits, earlier or {})
    return verdict


def _judge_tasks(
    verdict: Verdict,
    tasks: Mapping[str, PairedMetrics],
    limits: Gate,
    earlier: Mapping[str, CumulativeLoss],
) -> None:
    """Adds each task's faults to the verdict. A candidate that has none gets the new sums."""
    losses = [loss for name, task in tasks.items() for loss in _losses(name, task, limits)]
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
    old, new = task["metrics"][0], task["metrics"][-1]
    if not task["differences"] or (new["calibration"] is None and "rmse" not in new):
        return
    for metric in _TITLES:
        limit, interval = getattr(limits, metric), metric_interval(task["differences"][0], metric)
        value, before = metric_value(new, metric), metric_value(old, metric)
        if limit is None or interval is None or value is None or before is None:
            continue
        unit = (before or 1.0) if metric == "rmse" else 1.0
        size = (value - before if metric in _LOWER_IS_BETTER else before - value) / unit
        standard_error = (interval[1] - interval[0]) / (2 * Z95) / unit
        yield _Loss(name, metric, value, before, size, standard_error, _draws(new, metric), limit)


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
