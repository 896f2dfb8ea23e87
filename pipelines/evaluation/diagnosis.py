"""Warns when a trained model looks bad, with the likely cause and what to try.

A figure raises a warning only if its whole interval is beyond the threshold, so that a small split
raises no false alarm. docs/evaluation.md lists them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from xdeepfm.pipelines.artifacts.checkpoint import Progress
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.results import Interval, Metrics, as_logged
from xdeepfm.pipelines.evaluation.metrics import Z95
from xdeepfm.pipelines.evaluation.quality.coverage import CoverageGap, describe_gaps, gaps_in_split

SPLIT_NAMES = {"valid": "validation", "test": "test"}
NEAR_CHANCE = 0.56  # an AUC or a GAUC is no better than chance if its interval ends below this
MIN_GROUPS = 5  # fewer groups give no usable interval
# A model is no better than a constant if the share of the loss that it saves is surely under the
# first of these, or may be 0 and is surely under the second.
NO_GAIN, LITTLE_GAIN = 0.002, 0.01
MAX_CALIBRATION_FACTOR = 1.25  # in either direction
CALIBRATION_ERRORS = 3  # standard errors, since every task, split and kind of new id is tested
MIN_NEW_ID_SHARE = 0.01  # of a split's rows, for their calibration to matter
MAX_CALIBRATION_ERROR = 0.1  # the mean distance between predicted and observed rates
# A leak is suspected if the model has this AUC, and one feature gives this share of AUC - 0.5.
LEAK_AUC, LEAK_SHARE = 0.9, 0.97
# A model overfits if validation keeps less than this share of training's AUC - 0.5, and the two
# AUCs are this far apart.
OVERFIT_SHARE, OVERFIT_GAP = 0.6, 0.1
# Any of these shows that training stopped too soon.
RECENT_AUC_GAIN = 0.005  # over the last fifth of training
RECENT_LOSS_FALL = 0.03  # as a share, from the middle third of training to the last
MIN_STEPS = 50
HEAVY_WEIGHT = 50  # a mean weight above this suggests that a quantity was read as a weight


@dataclass
class Evidence:
    """What is known about a model at the end of its training."""

    dataset: StoredDataset
    metrics: Mapping[str, Metrics]  # for "valid", "train_sample" and perhaps "test"
    progress: Progress
    ran_out_of_epochs: bool
    # These return a figure for each feature. They read rows, so they are called only if needed.
    single_feature_aucs: Callable[[], Mapping[str, float]]
    mean_weights: Callable[[], Mapping[str, float]]

    def splits(self) -> dict[str, Metrics]:
        return {split: self.metrics[split] for split in SPLIT_NAMES if split in self.metrics}

    def gaps(self, split: str) -> list[CoverageGap]:
        return gaps_in_split(self.dataset.fields, split, self.metrics[split]["rows"])


def diagnose(evidence: Evidence) -> list[str]:
    """Returns the warnings, the most serious first."""
    warnings = [
        _on_first_split(_one_class, evidence),
        _no_better_than_chance(evidence) or _on_first_split(_too_few_rows, evidence),
        _on_first_split(_miscalibrated, evidence)
        or _on_first_split(_new_ids_miscalibrated, evidence),
        _suspected_leak(evidence),
        *(_weak_task(evidence, name) for name in evidence.dataset.tasks),
        *_coverage_gaps(evidence),
        *_training_length(evidence),
    ]
    return [warning for warning in warnings if warning]


def _on_first_split(check: Callable[[Evidence, str], str | None], evidence: Evidence) -> str | None:
    """Returns the check's warning for the first split that has one."""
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
    """Returns a warning about the split on which the model does worst."""
    splits = {split: own for split, own in evidence.splits().items() if own["auc"] is not None}
    group = evidence.dataset.data.group
    ranking = {split: _ranking_fault(metrics, group) for split, metrics in splits.items()}
    constant = {split: _constant_fault(metrics) for split, metrics in splits.items()}
    faulty = [s for s in splits if ranking[s]] or [s for s in splits if constant[s]]
    if not faulty:
        return None
    split = min(faulty, key=lambda split: splits[split].get("gauc") or splits[split]["auc"] or 0)
    faults = " and ".join(filter(None, (ranking[split], constant[split])))
    cause = _likely_cause(evidence, split, ranks_badly=bool(ranking[split]))
    return f"On the {SPLIT_NAMES[split]} rows the model {faults}. {cause}"


def _too_few_rows(evidence: Evidence, split: str) -> str | None:
    """Says that no split shows the model to beat chance, though none shows that it does not."""
    intervals = {name: _auc_interval(metrics) for name, metrics in evidence.splits().items()}
    if not (own := intervals[split]) or any(ends and ends[0] > 0.5 for ends in intervals.values()):
        return None
    metrics = evidence.metrics[split]
    return (
        f"The {metrics['rows']:,} {SPLIT_NAMES[split]} rows are too few to tell whether the model "
        f"beats chance: its AUC of {metrics['auc']:.3f} could be anything from {own[0]:.2f} to "
        f"{own[1]:.2f}. Evaluate it on more rows."
    )


def _auc_interval(metrics: Metrics) -> Interval | None:
    """Returns the AUC's interval, or chance's own spread around it if that is wider.

    DeLong's interval is far too narrow if a class has only a few rows.
    """
    auc, interval, rate = metrics["auc"], metrics["auc_interval"], metrics["positive_rate"]
    if auc is None or interval is None:
        return None
    margin = Z95 / (12 * metrics["rows"] * rate * (1 - rate)) ** 0.5
    return [max(0.0, min(interval[0], auc - margin)), min(1.0, max(interval[1], auc + margin))]


def _ranking_fault(metrics: Metrics, group: str | None) -> str | None:
    def against_chance(interval: Interval | None) -> str | None:
        if not interval or interval[0] > 0.5 or interval[1] > NEAR_CHANCE:
            return None
        return "below chance" if interval[1] < 0.5 else "no better than chance"

    gauc = metrics.get("gauc")
    if metrics.get("groups", 0) >= MIN_GROUPS and (how := against_chance(metrics["gauc_interval"])):
        return f"ranks {how} within each {group} (GAUC {gauc:.3f}, where 0.5 is chance)"
    if how := against_chance(_auc_interval(metrics)):
        return f"ranks {how} (AUC {metrics['auc']:.3f})"
    return None


def _gains_nothing(least: float, most: float) -> bool:
    return most < (LITTLE_GAIN if least <= 0 else NO_GAIN)


def _constant_fault(metrics: Metrics) -> str | None:
    logloss, normalized = metrics["logloss"], metrics["normalized_entropy"]
    interval = metrics["normalized_entropy_interval"]
    if not (normalized and interval) or not _gains_nothing(1 - interval[1], 1 - interval[0]):
        return None
    return (
        f"is no better than a constant prediction (logloss {logloss:.4f}, against "
        f"{logloss / normalized:.4f})"
    )


def _likely_cause(evidence: Evidence, split: str, ranks_badly: bool) -> str:
    metrics = evidence.metrics[split]
    if cause := _heavy_weights_cause(evidence) or _coverage_cause(evidence, split):
        return cause
    if not ranks_badly and _calibration_fault(metrics):
        return _calibration_cause(evidence, split)
    if _is_overfitted(evidence.metrics["train_sample"], metrics):
        return (
            "What it learned from the training rows does not hold there. Raise dataset.min_count, "
            "add features whose values recur over time, and check that the splits are alike."
        )
    if ranks_badly and (_auc_interval(metrics) or [0.5])[0] > 0.5:
        return (
            "It tells groups apart, but not the rows within one. Add features that differ within "
            "a group, such as those of the item."
        )
    return (
        "Its features may say nothing about the label. Check that the labels are joined to the "
        "right rows and that each feature has the right kind, or add better features."
    )


def _coverage_cause(evidence: Evidence, split: str) -> str | None:
    gaps = [gap for gap in evidence.gaps(split) if gap.has_risen()]
    if not gaps:
        return None
    gap = max(gaps, key=lambda gap: gap.share - gap.training_share)
    if not gap.is_unknown:
        return (
            f"The likely cause is that {gap.feature} is missing in {gap.share:.0%} of those rows. "
            "Check its source."
        )
    return (
        f"The likely cause is that {gap.share:.0%} of the values of {gap.feature} there are "
        "unknown to the model, and what it learned about the old values does not carry over. Add "
        "features that describe a new value, such as its age, category or recent rate."
    )


def _heavy_weights_cause(evidence: Evidence) -> str | None:
    for name, weight in evidence.mean_weights().items():
        if weight > HEAVY_WEIGHT:
            return (
                f"The likely cause is {name}, whose values have weights of about {weight:,.0f}. "
                "If that is a quantity, give it `kind: numeric`; otherwise scale the weights."
            )
    return None


def _calibration_noise(metrics: Metrics) -> float:
    """Returns the standard error of the logarithm of the calibration, which must not be None."""
    low, high = metrics["calibration_interval"] or (0, 0)
    return float(np.log(high / low) / (2 * Z95)) if low else 0.0


def _is_off_in_total(metrics: Metrics) -> bool:
    if (ratio := metrics["calibration"]) is None:
        return False
    factor = MAX_CALIBRATION_FACTOR * np.exp(CALIBRATION_ERRORS * _calibration_noise(metrics))
    return not 1 / factor <= ratio <= factor


def _calibration_fault(metrics: Metrics) -> str | None:
    if metrics["calibration"] is None:
        return None
    if _is_off_in_total(metrics):
        return f"it predicts {metrics['calibration']:.2f} times as many positives as there are"
    predicted, observed = np.array(metrics["calibration_curve"]).T
    error = np.abs(predicted - observed).mean()
    noise_in_bin = metrics["positive_rate"] * _calibration_noise(metrics) * len(predicted) ** 0.5
    if error > MAX_CALIBRATION_ERROR + 1.5 * noise_in_bin:
        return f"its probabilities are {error:.2f} from the observed rates, on average"
    return None


def _calibration_cause(evidence: Evidence, split: str) -> str:
    dataset = evidence.dataset
    training, evaluated = dataset.splits["train"], dataset.splits[split]
    negatives = (training.rows - training.positives) / dataset.data.keep_negatives
    training_rate = training.positives / (training.positives + negatives)
    rate = evaluated.positives / evaluated.rows
    if not 1 / 1.15 < rate / training_rate < 1.15:
        return (
            f"{rate:.1%} of those rows are positive, against {training_rate:.1%} in training. If "
            "negatives were sampled beforehand, leave that to data.keep_negatives; otherwise train "
            "on rows that are more like these."
        )
    return _coverage_cause(evidence, split) or (
        "The model is overconfident or underconfident. Try train.monitor=logloss, with more epochs "
        "or a larger train.deep.l2."
    )


def _miscalibrated(evidence: Evidence, split: str) -> str | None:
    if not (fault := _calibration_fault(evidence.metrics[split])):
        return None
    cause = _heavy_weights_cause(evidence) or _calibration_cause(evidence, split)
    return f"The model is far off in calibration on the {SPLIT_NAMES[split]} rows: {fault}. {cause}"


def _new_ids_miscalibrated(evidence: Evidence, split: str) -> str | None:
    """Returns a warning about the first feature whose new ids are far off in calibration."""
    metrics = evidence.metrics[split]
    for name, by_age in metrics.get("new_ids", {}).items():
        new = by_age.get("new")
        if new and new["rows"] >= MIN_NEW_ID_SHARE * metrics["rows"] and _is_off_in_total(new):
            ratio = new["calibration"] or 0
            return (
                f"In the {new['rows'] / metrics['rows']:.0%} of {SPLIT_NAMES[split]} rows whose "
                f"{name} is new to the model, it predicts {ratio:.2f} times as many positives as "
                f"there are, so it scores those rows too {'low' if ratio < 1 else 'high'}. Add "
                "features that describe a new value, such as its age, category or recent rate, or "
                "train on fresher rows."
            )
    return None


def _weak_task(evidence: Evidence, name: str) -> str | None:
    for split, metrics in evidence.splits().items():
        on_all_rows = metrics["tasks"][name]
        # On all rows, a conditional task would get credit for predicting its condition.
        task, fault = on_all_rows.get("given", on_all_rows), None
        r2 = task.get("r2")
        if r2 is not None:
            if _gains_nothing(*task["r2_interval"] or (r2, r2)):
                fault = f"it is no better than a constant prediction (R² {r2:.3f})"
        elif task.get("auc") is not None:
            ranking = _ranking_fault(task, evidence.dataset.data.group)
            fault = f"it {ranking}" if ranking else _calibration_fault(on_all_rows)
        else:
            return (
                f"The {SPLIT_NAMES[split]} rows cannot measure the task {name}: its label is "
                "missing or the same in all of them. Check that its labels have arrived."
            )
        if fault:
            return (
                f"The model is poor at the task {name} on the {SPLIT_NAMES[split]} rows: {fault}. "
                f"Check its label, raise tasks.{name}.weight, or add features that predict it."
            )
    return None


def _suspected_leak(evidence: Evidence) -> str | None:
    auc, interval = evidence.metrics["valid"]["auc"], _auc_interval(evidence.metrics["valid"])
    if not (auc and interval) or interval[0] < LEAK_AUC or len(evidence.dataset.fields) < 2:
        return None
    aucs = evidence.single_feature_aucs()
    name, alone = max(aucs.items(), key=lambda item: item[1], default=("", 0.5))
    if alone - 0.5 < LEAK_SHARE * (auc - 0.5):
        return None
    return (
        f"{name} alone gives an AUC of {alone:.3f}, nearly all of the model's {auc:.3f}. It may "
        "leak the label. If it is not known before the outcome, leave it out."
    )


def _coverage_gaps(evidence: Evidence) -> list[str]:
    warnings, reported = [], set()
    for split in evidence.splits():
        gaps = evidence.gaps(split)
        new = [gap for gap in gaps if (gap.feature, gap.is_unknown) not in reported]
        reported |= {(gap.feature, gap.is_unknown) for gap in gaps}
        warnings += describe_gaps(new, f"in the {SPLIT_NAMES[split]} rows")
    return warnings


def _is_overfitted(training: Metrics, held_out: Metrics) -> bool:
    """Compares the least that the training AUC may be with the most that the held-out one may."""
    seen, unseen = training["auc_interval"], _auc_interval(as_logged(held_out))
    if not (seen and unseen):
        return False
    keeps_little = unseen[1] - 0.5 < OVERFIT_SHARE * (seen[0] - 0.5)
    return bool(keeps_little and seen[0] - unseen[1] > OVERFIT_GAP)


def _training_length(evidence: Evidence) -> list[str]:
    """Returns the warnings that training went on too long or stopped too soon, without conflict."""
    progress, metrics = evidence.progress, evidence.metrics
    is_overfitted = _is_overfitted(metrics["train_sample"], metrics["valid"])
    improvement = None
    if evidence.ran_out_of_epochs and progress.best_step == progress.step:
        if any(entry["step"] <= 0.8 * progress.step for entry in progress.history):
            improvement = _rising_auc(progress, as_logged(metrics["valid"]))
        elif not is_overfitted:  # an overfitted model's training loss falls too
            improvement = _falling_loss(progress, evidence.dataset)

    warnings = []
    if is_overfitted:
        advice = (
            "It memorises rare values, or the rows have changed between the two. Raise "
            "dataset.min_count or train.deep.l2."
            if improvement
            else "It overfits, or the rows have changed between the two. Raise dataset.min_count "
            "or train.deep.l2, or validate sooner with train.eval_steps."
        )
        warnings.append(
            f"The model is far better on training rows (AUC {metrics['train_sample']['auc']:.3f}) "
            f"than on validation rows ({as_logged(metrics['valid'])['auc']:.3f}). {advice}"
        )
    if improvement:
        warnings.append(
            f"The model was still improving when it stopped: {improvement}. Raise train.epochs, "
            "and the run continues from here; or lower train.batch_size, for more steps."
        )
    return warnings


def _rising_auc(progress: Progress, valid: Metrics) -> str | None:
    """Compares the last validation with the latest one in the first four fifths of training."""
    before = [entry for entry in progress.history if entry["step"] <= 0.8 * progress.step][-1]
    earlier, last = before["valid_auc"], progress.history[-1]["valid_auc"]
    if earlier is None or last is None or last - earlier < RECENT_AUC_GAIN:
        return None
    if earlier > (_auc_interval(valid) or [0])[0]:
        return None
    return (
        f"its validation AUC rose from {earlier:.4f} to {last:.4f} since epoch "
        f"{before['epoch']:.3g}"
    )


def _falling_loss(progress: Progress, dataset: StoredDataset) -> str | None:
    """Judges a run that has no earlier validation by its length and its training loss."""
    if progress.earlier_steps:  # a warm start has little left to learn
        return None
    if progress.step < MIN_STEPS:
        return f"it took only {progress.step} steps"
    steps, losses, rows = np.array(progress.curve).T
    thirds = np.ceil(3 * steps / progress.step)
    middle, last = (losses[thirds == third].sum() / rows[thirds == third].sum() for third in (2, 3))
    # A row's loss varies about as much as it would for a constant prediction.
    rate = dataset.splits["train"].positives / dataset.splits["train"].rows
    deviation = (rate * (1 - rate)) ** 0.5 * max(1, abs(np.log(rate / (1 - rate))))
    if last + Z95 * deviation * (6 / rows.sum()) ** 0.5 > (1 - RECENT_LOSS_FALL) * middle:
        return None
    return f"its training loss fell from {middle:.4f} to {last:.4f} in the last third"
