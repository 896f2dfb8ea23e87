"""Compares a candidate with the current model, and promotes it if it is good."""

import logging

from xdeepfm.configs.errors import RefusedError, UserError
from xdeepfm.configs.schema import RANKING_METRICS, Gate
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.bundle import find_bundle
from xdeepfm.pipelines.artifacts.dataset_files import read_moved_groups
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
from xdeepfm.pipelines.retraining import history, status
from xdeepfm.pipelines.retraining.attempt import Attempt
from xdeepfm.pipelines.retraining.scores import score_rows
from xdeepfm.pipelines.scoring import preflight
from xdeepfm.pipelines.scoring.predictor import Predictor
from xdeepfm.pipelines.scoring.together import CommonTasks
from xdeepfm.pipelines.storage import Json
from xdeepfm.pipelines.storage.lock import Lock
from xdeepfm.pipelines.tracking.tracker import send_export
from xdeepfm.pipelines.training.export import export

log = logging.getLogger(__name__)


def compare(scored: Comparison, limits: Gate) -> Json:
    """The candidate is the last model. A first version has only chance and calibration to beat."""
    result = scored.result()
    new = result["metrics"][-1]
    reasons: list[str] = []
    verdict: Json = {"candidate": new, "current": None, "auc_difference": None, "reasons": reasons}
    if new["auc"] is None:
        reasons.append(f"its {new['rows']:,} held-out rows do not have both labels")
        return verdict
    error = abs(new["calibration"] - 1)
    allowed = limits.calibration + Z95 * ((1 - new["positive_rate"]) / scored.positives) ** 0.5
    if scored.models > 1:
        verdict["current"] = old = result["metrics"][0]
        verdict["auc_difference"] = result["differences"][0]["auc_interval"]
        allowed = max(allowed, abs(old["calibration"] - 1))
        if new["auc"] < old["auc"] - limits.auc:
            reasons.append(
                f"its AUC is {new['auc']:.4f} against {old['auc']:.4f} (retrain.gate.auc allows "
                f"{limits.auc:g} less)"
            )
        if new["logloss"] > old["logloss"] + limits.logloss:
            reasons.append(
                f"its logloss is {new['logloss']:.4f} against {old['logloss']:.4f} "
                f"(retrain.gate.logloss allows {limits.logloss:g} more)"
            )
        reasons += _ranking_faults(new, old, limits)
    elif new["auc_interval"][0] <= 0.5 - limits.auc:
        reasons.append(f"its AUC of {new['auc']:.4f} could be chance")
    if error > allowed:
        reasons.append(
            f"it predicts {new['calibration']:.2f} times the observed positives "
            "(retrain.gate.calibration)"
        )
    return verdict


def _ranking_faults(new: Json, old: Json, limits: Gate) -> list[str]:
    faults = []
    for key, name in RANKING_METRICS.items():
        if (allowed := getattr(limits, key)) is None:
            continue
        if new[key] is None:
            faults.append(f"no group of its held-out rows gives a {name} (retrain.gate.{key})")
        elif new[key] < old[key] - allowed:
            faults.append(
                f"its {name} is {new[key]:.4f} against {old[key]:.4f} (retrain.gate.{key} allows "
                f"{allowed:g} less)"
            )
    return faults


def task_faults(task: Json, limits: Gate) -> list[str]:
    """Other outcomes are often rare, so a binary task must be worse beyond chance as well."""
    old, new, faults = task["metrics"][0], task["metrics"][-1], []
    if new["calibration"] is None:
        return []
    if "rmse" in new:
        chance = new["rmse"] / abs(new["mean"]) / new["rows"] ** 0.5
        if new["rmse"] > old["rmse"] * (1 + limits.rmse) and old is not new:
            faults.append(
                f"its RMSE is {new['rmse']:.5g} against {old['rmse']:.5g} (retrain.gate.rmse "
                f"allows {limits.rmse:.1%} more)"
            )
    else:
        chance = ((1 - new["positive_rate"]) / new["positive_rate"] / new["rows"]) ** 0.5
    for gaps in task["differences"]:
        for key, name, worse in (("auc", "AUC", -1), ("logloss", "logloss", 1)):
            is_clear = all(worse * bound > 0 for bound in gaps[f"{key}_interval"] or [0])
            if is_clear and worse * gaps[key] > getattr(limits, key):
                faults.append(
                    f"its {name} is {new[key]:.4f} against {old[key]:.4f} (retrain.gate.{key})"
                )
    allowed = limits.calibration + Z95 * chance
    if old is not new:
        allowed = max(allowed, abs(old["calibration"] - 1))
    if abs(new["calibration"] - 1) > allowed:
        faults.append(
            f"it predicts {new['calibration']:.2f} times what was observed "
            "(retrain.gate.calibration)"
        )
    return faults


def _judge(attempt: Attempt) -> Json:
    config, plan, registry = attempt.config, attempt.plan, attempt.registry
    dataset = open_dataset(config)
    last = runs.last_of_finished(config, dataset)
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
    scored = score_rows(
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
    verdict = compare(scored, limits) | tasks.result()
    for name, task in verdict.get("tasks", {}).items():
        verdict["reasons"] += (f"for {name}, {fault}" for fault in task_faults(task, limits))
    retraining = {"plan": plan, "gate": verdict, "versions": registry.versions()}
    page.write_report(config.output, dataset, candidate, retraining)
    rows_seen = last.progress.earlier_rows + int(_new_share(plan) * dataset.splits["train"].rows)
    return verdict | {"step": candidate.bundle.source["step"], "rows_seen": rows_seen}


def _new_share(plan: Plan) -> float:
    """Of the training rows: those of days that earlier versions had not seen."""
    return plan.new_days / max(1, sum(part != "held" for part in plan.days.values()))


def _describe(verdict: Json) -> None:
    log.info(f"On {verdict['candidate']['rows']:,} rows that neither model was trained on:")
    for name in ("candidate", "current"):
        if (metrics := verdict[name]) and metrics["auc"] is not None:
            log.info(
                f"  {name:<9} AUC {metrics['auc']:.4f}, logloss {metrics['logloss']:.4f}, "
                f"calibration {metrics['calibration']:.3f}{describe_ranking(metrics)}"
            )
    if interval := verdict["auc_difference"]:
        log.info("  The difference in AUC is between {:+.4f} and {:+.4f} (95%).".format(*interval))
    for name, task in verdict.get("tasks", {}).items():
        for role, metrics in zip(("candidate", "current"), task["metrics"][::-1], strict=False):
            log.info(f"  {role:<9} at {name}: {describe_task(metrics)}")


def gate(attempt: Attempt, lock: Lock) -> None:
    """Each step can be repeated, so a run that is killed here finishes when it is run again."""
    registry, day, name = attempt.registry, attempt.day, attempt.plan.name
    verdict = registry.verdict(name)
    if verdict is None:
        verdict = _judge(attempt)
        registry.write_verdict(name, verdict)
    _describe(verdict)
    _copy_report(RunFolder(registry.folder(name)), RunFolder(registry.output))
    step, rows_seen, day.reasons = verdict.pop("step"), verdict.pop("rows_seen"), verdict["reasons"]

    day.gate = status.gate_figures(verdict)
    if day.reasons:
        history.trim_refused(registry, name)
        day.outcome = REFUSED
        registry.write_day(day)
        send_export(attempt.config, None, _tags(day))
        raise RefusedError(
            f"The candidate for {day.date} is refused: {'; '.join(day.reasons)}. The current "
            "model stays."
        )

    _try_before_serving(attempt)
    if registry.version(name) is None:
        history.trim_promoted(registry, name, step)
    with registry.switching() as switch:
        attempt.require_same_current()  # a rollback may have come at any moment
        if registry.version(name) is None:
            registry.write_version(Version(attempt.plan, step, rows_seen, verdict, timestamp()))
        lock.check()
        switch.check()
        registry.make_current(name)
        day.outcome = PROMOTED
        registry.write_day(day)
    log.info("Promoted %s.", name)
    send_export(attempt.config, registry.output, _tags(day))


def _try_before_serving(attempt: Attempt) -> None:
    """The gate judged the candidate with the draft lookups, perhaps in an earlier run."""
    registry, name = attempt.registry, attempt.plan.name
    faults = preflight.model_faults(find_bundle(registry.folder(name)), [attempt.config.model.name])
    preflight.admit(faults, f"The promotion of {name}", registry.candidate_remedy(name), False)


def _tags(day: Day) -> Json:
    return {"date": day.date, "outcome": day.outcome, "reasons": "; ".join(day.reasons)}


def _copy_report(source: RunFolder, target: RunFolder) -> None:
    if storage.exists(source.report_url):
        storage.write_text(target.report_url, storage.read_bytes(source.report_url).decode())
        log.info("The report is at %s", target.report_url)
