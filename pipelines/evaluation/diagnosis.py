"""Warns when a trained model looks bad, with the likely cause and what to try.

Each threshold allows for sampling noise, so that a small split raises no false alarm.
docs/report.md lists them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from xdeepfm.pipelines.artifacts.checkpoint import Progress
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.results import Metrics
from xdeepfm.pipelines.evaluation.quality.coverage import describe_gaps, gaps_in_split

SPLIT_NAMES = {"valid": "validation", "test": "test"}
MAX_NORMALIZED_ENTROPY = 0.998
MAX_CALIBRATION_FACTOR = 1.25  # in either direction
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


def diagnose(evidence: Evidence) -> list[str]:
    """Returns the warnings, the most serious first."""
    warnings = [
        _on_first_split(_one_class, evidence),
        _no_better_than_chance(evidence),
        _on_first_split(_miscalibrated, evidence),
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


def _ranking_fault(metrics: Metrics, group: str | None) -> str | None:
    def against_chance(lowest: float, highest: float) -> str | None:
        if lowest > 0.5:
            return None
        return "below chance" if highest < 0.5 else "no better than chance"

    gauc = metrics.get("gauc")
    if gauc is not None and (how := against_chance(*metrics["gauc_interval"] or [gauc, gauc])):
        return f"ranks {how} within each {group} (GAUC {gauc:.3f}, where 0.5 is chance)"
    if metrics["auc_interval"] and (how := against_chance(*metrics["auc_interval"])):
        return f"ranks {how} (AUC {metrics['auc']:.3f})"
    return None


def _constant_fault(metrics: Metrics) -> str | None:
    logloss, normalized = metrics["logloss"], metrics["normalized_entropy"]
    if normalized is None or normalized < MAX_NORMALIZED_ENTROPY:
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
    lowest, highest = metrics["auc_interval"] or (0.5, 0.5)
    if ranks_badly and lowest > 0.5:
        return (
            "It tells groups apart, but not the rows within one. Add features that differ within "
            "a group, such as those of the item."
        )
    if ranks_badly and highest > 0.6:
        return f"{metrics['rows']:,} rows may be too few to tell. Evaluate it on more rows."
    return (
        "Its features may say nothing about the label. Check that the labels are joined to the "
        "right rows and that each feature has the right kind, or add better features."
    )


def _coverage_cause(evidence: Evidence, split: str) -> str | None:
    gaps = [gap for gap in gaps_in_split(evidence.dataset.fields, split) if gap.has_risen()]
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


def _calibration_fault(metrics: Metrics) -> str | None:
    rate, rows, ratio = metrics["positive_rate"], metrics["rows"], metrics["calibration"]
    if ratio is None:
        return None
    noise = 3 * ((1 - rate) / (rate * rows)) ** 0.5
    if not 1 / MAX_CALIBRATION_FACTOR - noise <= ratio <= MAX_CALIBRATION_FACTOR + noise:
        return f"it predicts {ratio:.2f} times as many positives as there are"
    predicted, observed = np.array(metrics["calibration_curve"]).T
    error = np.abs(predicted - observed).mean()
    if error > MAX_CALIBRATION_ERROR + (rate * (1 - rate) * len(predicted) / rows) ** 0.5:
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


def _weak_task(evidence: Evidence, name: str) -> str | None:
    for split, metrics in evidence.splits().items():
        on_all_rows = metrics["tasks"][name]
        # On all rows, a conditional task would get credit for predicting its condition.
        task, fault = on_all_rows.get("given", on_all_rows), None
        r2 = task.get("r2")
        if r2 is not None:
            if r2 < 1 - MAX_NORMALIZED_ENTROPY:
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
    auc = evidence.metrics["valid"]["auc"]
    if auc is None or auc < LEAK_AUC or len(evidence.dataset.fields) < 2:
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
        gaps = gaps_in_split(evidence.dataset.fields, split)
        new = [gap for gap in gaps if (gap.feature, gap.is_unknown) not in reported]
        reported |= {(gap.feature, gap.is_unknown) for gap in gaps}
        warnings += describe_gaps(new, f"in the {SPLIT_NAMES[split]} rows")
    return warnings


def _is_overfitted(training: Metrics, held_out: Metrics) -> bool:
    if training["auc"] is None or held_out["auc"] is None or held_out["auc_interval"] is None:
        return False
    keeps_little = held_out["auc"] - 0.5 < OVERFIT_SHARE * (training["auc"] - 0.5)
    return bool(keeps_little and training["auc"] - held_out["auc_interval"][1] > OVERFIT_GAP)


def _training_length(evidence: Evidence) -> list[str]:
    """Returns the warnings that training went on too long or stopped too soon, without conflict."""
    progress, metrics = evidence.progress, evidence.metrics
    is_overfitted = _is_overfitted(metrics["train_sample"], metrics["valid"])
    improvement = None
    if evidence.ran_out_of_epochs and progress.best_step == progress.step:
        if any(entry["step"] <= 0.8 * progress.step for entry in progress.history):
            improvement = _rising_auc(progress)
        elif not is_overfitted:  # an overfitted model's training loss falls too
            improvement = _falling_loss(progress)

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
            f"than on validation rows ({metrics['valid']['auc']:.3f}). {advice}"
        )
    if improvement:
        warnings.append(
            f"The model was still improving when it stopped: {improvement}. Raise train.epochs, "
            "and the run continues from here; or lower train.batch_size, for more steps."
        )
    return warnings


def _rising_auc(progress: Progress) -> str | None:
    """Compares the last validation with the latest one in the first four fifths of training."""
    before = [entry for entry in progress.history if entry["step"] <= 0.8 * progress.step][-1]
    earlier, last = before["valid_auc"], progress.history[-1]["valid_auc"]
    if earlier is None or last is None or last - earlier < RECENT_AUC_GAIN:
        return None
    return (
        f"its validation AUC rose from {earlier:.4f} to {last:.4f} since epoch "
        f"{before['epoch']:.3g}"
    )


def _falling_loss(progress: Progress) -> str | None:
    """Judges a run that has no earlier validation by its length and its training loss."""
    if progress.earlier_steps:  # a warm start has little left to learn
        return None
    if progress.step < MIN_STEPS:
        return f"it took only {progress.step} steps"
    steps, losses, rows = np.array(progress.curve).T
    thirds = np.ceil(3 * steps / progress.step)
    middle, last = (losses[thirds == third].sum() / rows[thirds == third].sum() for third in (2, 3))
    if last > (1 - RECENT_LOSS_FALL) * middle:
        return None
    return f"its training loss fell from {middle:.4f} to {last:.4f} in the last third"
