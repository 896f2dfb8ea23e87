"""Says when a trained model is bad, with the likely cause and what to try.

docs/report.md gives the thresholds. Each allows for chance, so that a small split raises no alarm.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from xdeepfm.pipelines.artifacts.checkpoint import Progress
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.evaluation.quality.coverage import describe_gaps, gaps_in_split
from xdeepfm.pipelines.storage import Json

SPLIT_NAMES = {"valid": "validation", "test": "test"}
NO_GAIN = 0.998  # in normalized entropy
CALIBRATION = 1.25  # a factor, either way
CURVE_ERROR = 0.1  # the mean distance between predicted and observed rates
HIGH_AUC, NEARLY_ALL = 0.9, 0.97
KEPT_SKILL, OVERFIT_GAP = 0.6, 0.1
RECENT_GAIN = 0.005  # in AUC, over the last fifth of training
RECENT_FALL = 0.03  # of the training loss, from the middle third to the last
FEW_STEPS = 50
HEAVY_WEIGHT = 50


@dataclass
class Evidence:
    dataset: StoredDataset
    metrics: Json  # by split, and of `train_sample`
    progress: Progress  # at the end of training
    ran_out_of_epochs: bool
    # By feature. These read rows, so they are called only when needed.
    aucs_alone: Callable[[], Mapping[str, float]]
    mean_weights: Callable[[], Mapping[str, float]]

    def splits(self) -> dict[str, Json]:
        return {split: self.metrics[split] for split in SPLIT_NAMES if split in self.metrics}


def diagnose(evidence: Evidence) -> list[str]:
    """The gravest first."""
    found = [
        _first_of(_one_class, evidence),
        _no_better_than_chance(evidence),
        _first_of(_miscalibrated, evidence),
        _one_feature(evidence),
        *(_weak_task(evidence, name) for name in evidence.dataset.tasks),
        *_gaps(evidence),
        _overfitted(evidence),
        _still_improving(evidence),
    ]
    return [warning for warning in found if warning]


def _first_of(check: Callable[[Evidence, str], str | None], evidence: Evidence) -> str | None:
    return next(filter(None, (check(evidence, split) for split in evidence.splits())), None)


def _one_class(evidence: Evidence, split: str) -> str | None:
    if evidence.metrics[split]["auc"] is not None:
        return None
    return (
        f"The {SPLIT_NAMES[split]} rows all have one label, so they cannot show whether the model "
        "ranks well. They may be too few, or their labels may not have arrived yet. Change "
        f"data.split, or give data.{split}."
    )


def _no_better_than_chance(evidence: Evidence) -> str | None:
    """Of the split on which it does worst."""
    splits = {split: own for split, own in evidence.splits().items() if own["auc"] is not None}
    group = evidence.dataset.data.group
    ranking = {split: _ranking_fault(own, group) for split, own in splits.items()}
    constant = {split: _constant_fault(own) for split, own in splits.items()}
    faulty = [s for s in splits if ranking[s]] or [s for s in splits if constant[s]]
    if not faulty:
        return None
    split = min(faulty, key=lambda split: splits[split].get("gauc") or splits[split]["auc"])
    faults = " and ".join(filter(None, (ranking[split], constant[split])))
    cause = _cause(evidence, split, ranks_badly=bool(ranking[split]))
    return f"On the {SPLIT_NAMES[split]} rows the model {faults}. {cause}"


def _ranking_fault(metrics: Json, group: str | None) -> str | None:
    if (gauc := metrics.get("gauc")) is not None:
        lowest = metrics["gauc_interval"][0] if metrics["gauc_interval"] else gauc
        if lowest <= 0.5:
            how = "below chance" if gauc < 0.5 else "no better than chance"
            return f"ranks {how} within each {group} (GAUC {gauc:.3f}, where 0.5 is chance)"
    lowest, highest = metrics["auc_interval"]
    if lowest > 0.5:
        return None
    how = "below chance" if highest < 0.5 else "no better than chance"
    return f"ranks {how} (AUC {metrics['auc']:.3f})"


def _constant_fault(metrics: Json) -> str | None:
    if metrics["normalized_entropy"] < NO_GAIN:
        return None
    logloss = metrics["logloss"]
    constant = logloss / metrics["normalized_entropy"]
    return (
        f"is no better than a constant prediction (logloss {logloss:.4f}, against {constant:.4f})"
    )


def _cause(evidence: Evidence, split: str, ranks_badly: bool) -> str:
    metrics = evidence.metrics[split]
    if cause := _heavy_bag(evidence) or _largest_gap(evidence, split):
        return cause
    if not ranks_badly and _calibration_fault(metrics):
        return _calibration_cause(evidence, split)
    if _is_overfitted(evidence.metrics["train_sample"], metrics):
        return (
            "What it learned from the training rows does not hold there. Raise dataset.min_count, "
            "add features that last, and check that the splits are alike."
        )
    if metrics["auc_interval"][0] > 0.5 and ranks_badly:
        return (
            "It tells groups apart, but not the rows within one. Add features that differ within "
            "a group, such as those of the item."
        )
    if metrics["auc_interval"][1] > 0.6 and ranks_badly:
        return f"{metrics['rows']:,} rows may be too few to tell. Give it more."
    return (
        "Its features may say nothing about the label. Check that labels and rows are joined "
        "rightly and that each feature has the right kind, or add better features."
    )


def _largest_gap(evidence: Evidence, split: str) -> str | None:
    gaps = [gap for gap in gaps_in_split(evidence.dataset.fields, split) if gap.has_risen()]
    if not gaps:
        return None
    gap = max(gaps, key=lambda gap: gap.share - gap.in_training)
    if not gap.is_unknown:
        return (
            f"The likely cause is that {gap.feature} is missing in {gap.share:.0%} of them. Check "
            "its source."
        )
    return (
        f"The likely cause is that {gap.share:.0%} of the values of {gap.feature} there are "
        "unknown to it: what it learned about the old ones does not carry over. Add features that "
        "describe a new value, such as its age, category or recent rate."
    )


def _heavy_bag(evidence: Evidence) -> str | None:
    for name, weight in evidence.mean_weights().items():
        if weight > HEAVY_WEIGHT:
            return (
                f"The likely cause is {name}, whose values have weights of about {weight:,.0f}. "
                "If that is a quantity, give it `kind: numeric`; otherwise scale the weights."
            )
    return None


def _calibration_fault(metrics: Json) -> str | None:
    if metrics["auc"] is None:
        return None
    rate, rows, ratio = metrics["positive_rate"], metrics["rows"], metrics["calibration"]
    chance = 3 * ((1 - rate) / (rate * rows)) ** 0.5
    if not 1 / CALIBRATION - chance <= ratio <= CALIBRATION + chance:
        return f"it predicts {ratio:.2f} times as many positives as there are"
    predicted, observed = np.array(metrics["calibration_curve"]).T
    error = np.abs(predicted - observed).mean()
    if error > CURVE_ERROR + (rate * (1 - rate) * len(predicted) / rows) ** 0.5:
        return f"its probabilities are {error:.2f} from the observed rates, on average"
    return None


def _calibration_cause(evidence: Evidence, split: str) -> str:
    dataset = evidence.dataset
    training, own = dataset.splits["train"], dataset.splits[split]
    negatives = (training.rows - training.positives) / dataset.data.keep_negatives
    usual, rate = training.positives / (training.positives + negatives), own.positives / own.rows
    if not 1 / 1.15 < rate / usual < 1.15:
        return (
            f"{rate:.1%} of those rows are positive, against {usual:.1%} in training. If negatives "
            "were sampled beforehand, leave that to data.keep_negatives; otherwise train on rows "
            "that are more like these."
        )
    return _largest_gap(evidence, split) or (
        "It is too sure of itself, or not sure enough. Try train.monitor=logloss, with more epochs "
        "or a larger train.deep.l2."
    )


def _miscalibrated(evidence: Evidence, split: str) -> str | None:
    if not (fault := _calibration_fault(evidence.metrics[split])):
        return None
    cause = _heavy_bag(evidence) or _calibration_cause(evidence, split)
    return f"The model is far off in calibration on the {SPLIT_NAMES[split]} rows: {fault}. {cause}"


def _weak_task(evidence: Evidence, name: str) -> str | None:
    """A conditional task is judged where its condition happened, or it would borrow that skill."""
    for split, metrics in evidence.splits().items():
        whole = metrics["tasks"][name]
        own, fault = whole.get("given", whole), None
        if own.get("auc") is None and own.get("r2") is None:
            return (
                f"The {SPLIT_NAMES[split]} rows cannot measure the task {name}: its label is "
                "missing or the same in all of them. Check that its labels have arrived."
            )
        if "r2" in own and own["r2"] < 1 - NO_GAIN:
            fault = f"it is no better than a constant prediction (R² {own['r2']:.3f})"
        elif "auc" in own and (ranking := _ranking_fault(own, evidence.dataset.data.group)):
            fault = f"it {ranking}"
        elif "auc" in own:
            fault = _calibration_fault(whole)
        if fault:
            return (
                f"The model is poor at the task {name} on the {SPLIT_NAMES[split]} rows: {fault}. "
                f"Check its label, raise tasks.{name}.weight, or add features that bear on it."
            )
    return None


def _one_feature(evidence: Evidence) -> str | None:
    auc = evidence.metrics["valid"]["auc"]
    if auc is None or auc < HIGH_AUC or len(evidence.dataset.fields) < 2:
        return None
    name, alone = max(evidence.aucs_alone().items(), key=lambda item: item[1], default=("", 0.5))
    if alone - 0.5 < NEARLY_ALL * (auc - 0.5):
        return None
    return (
        f"{name} alone gives an AUC of {alone:.3f}, nearly all of the model's {auc:.3f}. It may "
        "leak the label. If it is not known before the outcome, leave it out."
    )


def _gaps(evidence: Evidence) -> list[str]:
    warnings, named = [], set()
    for split in evidence.splits():
        gaps = gaps_in_split(evidence.dataset.fields, split)
        new = [gap for gap in gaps if (gap.feature, gap.is_unknown) not in named]
        named |= {(gap.feature, gap.is_unknown) for gap in gaps}
        warnings += describe_gaps(new, f"in the {SPLIT_NAMES[split]} rows")
    return warnings


def _is_overfitted(training: Json, other: Json) -> bool:
    if training["auc"] is None or other["auc"] is None:
        return False
    at_best = other["auc_interval"][1]
    keeps_little = other["auc"] - 0.5 < KEPT_SKILL * (training["auc"] - 0.5)
    return bool(keeps_little and training["auc"] - at_best > OVERFIT_GAP)


def _overfitted(evidence: Evidence) -> str | None:
    training, valid = evidence.metrics["train_sample"], evidence.metrics["valid"]
    if not _is_overfitted(training, valid):
        return None
    return (
        f"The model is far better on training rows (AUC {training['auc']:.3f}) than on validation "
        f"rows ({valid['auc']:.3f}). It overfits, or the rows have changed between the two. Raise "
        "dataset.min_count or train.deep.l2, or validate sooner with train.eval_steps."
    )


def _still_improving(evidence: Evidence) -> str | None:
    progress = evidence.progress
    if not evidence.ran_out_of_epochs or progress.best_step != progress.step:
        return None
    earlier = [entry for entry in progress.history if entry["step"] <= 0.8 * progress.step]
    sign = _gain(earlier[-1], progress.history[-1]) if earlier else _falling_loss(progress)
    if not sign:
        return None
    return (
        f"The model was still improving when it stopped: {sign}. Raise train.epochs, and the run "
        "continues from here; or lower train.batch_size, for more steps."
    )


def _gain(before: Json, last: Json) -> str | None:
    if last["valid_auc"] is None or last["valid_auc"] - before["valid_auc"] < RECENT_GAIN:
        return None
    return (
        f"its validation AUC rose from {before['valid_auc']:.4f} to {last['valid_auc']:.4f} since "
        f"epoch {before['epoch']:.3g}"
    )


def _falling_loss(progress: Progress) -> str | None:
    """For a run with no earlier validation to go by. A warm start has little left to learn."""
    if progress.earlier_steps:
        return None
    if progress.step < FEW_STEPS:
        return f"it took only {progress.step} steps"
    steps, losses, rows = np.array(progress.curve).T
    thirds = np.ceil(3 * steps / progress.step)
    middle, last = (losses[thirds == at].sum() / rows[thirds == at].sum() for at in (2, 3))
    if last > (1 - RECENT_FALL) * middle:
        return None
    return f"its training loss fell from {middle:.4f} to {last:.4f} in the last third"
