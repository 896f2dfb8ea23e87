"""The gate stage: compares a candidate with the current model, and promotes or refuses it."""

import logging

from xdeepfm.configs.errors import RefusedError, UserError
from xdeepfm.configs.schema import RANKING_METRICS, Gate
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.bundle import find_bundle
from xdeepfm.pipelines.artifacts.dataset_files import read_moved_groups
from xdeepfm.pipelines.artifacts.results import (
    Metrics,
    PairedMetrics,
    Verdict,
    metric_interval,
    metric_value,
)
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.artifacts.versions import PROMOTED, REFUSED, Day, Plan, Version, timestamp
from xdeepfm.pipelines.evaluation.comparison import Comparison
from xdeepfm.pipelines.evaluation.metrics import Z95
from xdeepfm.pipelines.evaluation.ranking import describe_ranking
from xdeepfm.pipelines.evaluation.report import page
from xdeepfm.pipelines.evaluation.tasks import describe_task
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.resume import runs
from xdeepfm.pipelines.resume.datasets import open_dataset
from xdeepfm.pipelines.retraining import status, versions
from xdeepfm.pipelines.retraining.attempt import HELD_OUT, Attempt, require_same_current
from xdeepfm.pipelines.retraining.measurement import compare_on_day
from xdeepfm.pipelines.scoring import preflight
from xdeepfm.pipelines.scoring.compare import CommonTasks
from xdeepfm.pipelines.scoring.predictor import Predictor
from xdeepfm.pipelines.storage.lock import Lock
from xdeepfm.pipelines.tracking.tracker import send_export
from xdeepfm.pipelines.training.export import export

log = logging.getLogger(__name__)


def run_gate(attempt: Attempt, lock: Lock) -> None:
    """Promotes the candidate, or raises RefusedError.

    Every step can be repeated, so a run that is killed here finishes when it is run again.
    """
    registry, day, name = attempt.registry, attempt.day, attempt.plan.name
    verdict = registry.verdict(name)
    if verdict is None:
        verdict = _evaluate_candidate(attempt)
        registry.write_verdict(name, verdict)
    _log_verdict(verdict)
    _copy_report(RunFolder(registry.folder(name)), RunFolder(registry.output))
    day.reasons, day.gate = verdict["reasons"], status.main_gate_metrics(verdict)

    if day.reasons:
        versions.trim_refused(registry, name)
        day.outcome = REFUSED
        registry.write_day(day)
        send_export(attempt.config, None, _tracking_tags(day))
        raise RefusedError(
            f"The candidate for {day.date} is refused: {'; '.join(day.reasons)}. The current "
            "model stays."
        )
    _promote(attempt, verdict, lock)
    log.info("Promoted %s.", name)
    send_export(attempt.config, registry.output, _tracking_tags(day))


def _evaluate_candidate(attempt: Attempt) -> Verdict:
    """Exports the candidate, judges it on the day's test rows, and writes its report."""
    config, plan, registry = attempt.config, attempt.plan, attempt.registry
    dataset = open_dataset(config)
    last = runs.ConfiguredRun.of(config, dataset).final_checkpoint()
    if last is None:
        raise UserError(f"Training for {plan.date} has not finished. Run `--stage train` first.")
    draft, allow = attempt.lookups(), [config.model.name, *config.retrain.allow]
    candidate = Predictor(export(config), draft=draft, allow=allow)
    models = [candidate]
    if plan.parent:
        models.insert(0, Predictor(registry.folder(plan.parent), draft=draft, allow=allow))

    files = attempt.files(plan.date)
    files.cuts = dataset.cuts.get(plan.date, [])
    files.moved_groups = read_moved_groups(dataset, plan.date)
    limits = config.retrain.gate
    tasks = CommonTasks(models, config.data, config.train.top_k)
    scored = compare_on_day(
        config.data,
        Encoder(config.features, config.tasks),
        files,
        models,
        limits.rows,
        only_test=True,
        lookups=draft,
        top_k=config.train.top_k,
        tasks=tasks,
    )
    verdict = judge(scored, limits)
    if by_task := tasks.result().get("tasks"):
        verdict["tasks"] = by_task
        for name, task in by_task.items():
            verdict["reasons"] += (f"for {name}, {fault}" for fault in task_faults(task, limits))

    section = page.GateSection(plan, verdict, list(registry.versions().values()))
    page.write_report(config.output, dataset, candidate, section)
    new_rows = int(_share_of_new_days(plan) * dataset.splits["train"].rows)
    verdict["step"] = candidate.bundle.source["step"]
    verdict["rows_seen"] = last.progress.earlier_rows + new_rows
    return verdict


def _share_of_new_days(plan: Plan) -> float:
    """Estimates the share of the training rows that no earlier version has trained on."""
    return plan.new_days / max(1, sum(part != HELD_OUT for part in plan.days.values()))


def judge(scored: Comparison, limits: Gate) -> Verdict:
    """Judges the last of the compared models against the first, on the main task.

    A first version is the only model. It has to be calibrated, and better than chance.
    """
    result = scored.result()
    new, old = result["metrics"][-1], None
    reasons: list[str] = []
    verdict = Verdict(candidate=new, current=None, auc_difference=None, reasons=reasons)
    if new["auc_interval"] is None:
        reasons.append(f"its {new['rows']:,} held-out rows do not have both labels")
        return verdict
    if scored.models > 1:
        verdict["current"] = old = result["metrics"][0]
        verdict["auc_difference"] = result["differences"][0]["auc_interval"]
        reasons += _regressions(new, old, limits)
    elif new["auc_interval"][0] <= 0.5 - limits.auc:
        reasons.append(f"its AUC of {new['auc']:.4f} could be chance")
    relative_error = ((1 - new["positive_rate"]) / scored.positives) ** 0.5
    if _is_miscalibrated(new, old, limits.calibration + Z95 * relative_error):
        reasons.append(
            f"it predicts {new['calibration']:.2f} times the observed positives "
            "(retrain.gate.calibration)"
        )
    return verdict


def _regressions(new: Metrics, old: Metrics, limits: Gate) -> list[str]:
    """Describes each metric that is worse than the current model's by more than its limit."""
    faults = []
    for key, title in {"auc": "AUC", "logloss": "logloss", **RANKING_METRICS}.items():
        if (allowed := getattr(limits, key)) is None:
            continue
        value, before = metric_value(new, key), metric_value(old, key)
        if value is None or before is None:
            faults.append(f"no group of its held-out rows gives a {title} (retrain.gate.{key})")
        elif value > before + allowed if key == "logloss" else value < before - allowed:
            faults.append(
                f"its {title} is {value:.4f} against {before:.4f} (retrain.gate.{key} allows "
                f"{allowed:g} {'more' if key == 'logloss' else 'less'})"
            )
    return faults


def _is_miscalibrated(new: Metrics, old: Metrics | None, allowed: float) -> bool:
    """Returns whether the calibration is further from 1 than `allowed` and than the old model's."""
    if old and old["calibration"] is not None:
        allowed = max(allowed, abs(old["calibration"] - 1))
    return new["calibration"] is not None and abs(new["calibration"] - 1) > allowed


def task_faults(task: PairedMetrics, limits: Gate) -> list[str]:
    """Returns the reasons to refuse the candidate for a task other than the main one."""
    new, faults = task["metrics"][-1], []
    old = task["metrics"][0] if len(task["metrics"]) > 1 else None
    if new["calibration"] is None:  # the held-out rows cannot measure this task
        return []
    rmse, mean = new.get("rmse"), new.get("mean")
    if rmse is not None and mean:
        relative_error = rmse / abs(mean) / new["rows"] ** 0.5
        if old and old["rmse"] is not None and rmse > old["rmse"] * (1 + limits.rmse):
            faults.append(
                f"its RMSE is {rmse:.5g} against {old['rmse']:.5g} (retrain.gate.rmse allows "
                f"{limits.rmse:.1%} more)"
            )
    else:
        relative_error = ((1 - new["positive_rate"]) / new["positive_rate"] / new["rows"]) ** 0.5
        if old:
            faults += _significant_regressions(new, old, task["differences"][0], limits)
    if _is_miscalibrated(new, old, limits.calibration + Z95 * relative_error):
        faults.append(
            f"it predicts {new['calibration']:.2f} times what was observed "
            "(retrain.gate.calibration)"
        )
    return faults


def _significant_regressions(
    new: Metrics, old: Metrics, differences: Metrics, limits: Gate
) -> list[str]:
    """Describes regressions that are also beyond chance, since other tasks' outcomes are rare."""
    faults = []
    for key, title, worse in (("auc", "AUC", -1), ("logloss", "logloss", 1)):
        difference, interval = metric_value(differences, key), metric_interval(differences, key)
        is_significant = interval is not None and all(worse * end > 0 for end in interval)
        if is_significant and difference is not None and worse * difference > getattr(limits, key):
            value, before = metric_value(new, key), metric_value(old, key)
            faults.append(f"its {title} is {value:.4f} against {before:.4f} (retrain.gate.{key})")
    return faults


def _promote(attempt: Attempt, verdict: Verdict, lock: Lock) -> None:
    registry, name = attempt.registry, attempt.plan.name
    # The verdict may be from an earlier run, and was reached with the draft lookups.
    faults = preflight.model_faults(find_bundle(registry.folder(name)), [attempt.config.model.name])
    preflight.refuse_faults(
        faults, f"The promotion of {name}", registry.candidate_remedy(name), False
    )

    step, rows_seen = verdict.pop("step"), verdict.pop("rows_seen")
    if registry.version(name) is None:
        versions.trim_promoted(registry, name, step)
    with registry.switching() as switch:
        require_same_current(registry, attempt.plan)  # a rollback may have come at any moment
        if registry.version(name) is None:
            registry.write_version(Version(attempt.plan, step, rows_seen, verdict, timestamp()))
        lock.check()
        switch.check()
        registry.make_current(name)
        attempt.day.outcome = PROMOTED
        registry.write_day(attempt.day)


def _log_verdict(verdict: Verdict) -> None:
    log.info(f"On {verdict['candidate']['rows']:,} rows that neither model was trained on:")
    for role, metrics in (("candidate", verdict["candidate"]), ("current", verdict["current"])):
        if metrics and metrics["auc"] is not None:
            log.info(
                f"  {role:<9} AUC {metrics['auc']:.4f}, logloss {metrics['logloss']:.4f}, "
                f"calibration {metrics['calibration']:.3f}{describe_ranking(metrics)}"
            )
    if interval := verdict["auc_difference"]:
        log.info("  The difference in AUC is between {:+.4f} and {:+.4f} (95%).".format(*interval))
    for name, task in verdict.get("tasks", {}).items():
        for role, metrics in zip(("candidate", "current"), task["metrics"][::-1], strict=False):
            log.info(f"  {role:<9} at {name}: {describe_task(metrics)}")


def _tracking_tags(day: Day) -> dict[str, str]:
    return {"date": day.date, "outcome": str(day.outcome), "reasons": "; ".join(day.reasons)}


def _copy_report(source: RunFolder, target: RunFolder) -> None:
    if storage.exists(source.report_url):
        storage.write_text(target.report_url, storage.read_bytes(source.report_url).decode())
        log.info("The report is at %s", target.report_url)
