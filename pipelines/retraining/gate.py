"""The gate stage: compares a candidate with the current model, and promotes or refuses it."""

import logging

from xdeepfm.configs.errors import RefusedError, UserError
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.bundle import find_bundle
from xdeepfm.pipelines.artifacts.dataset_files import read_moved_groups
from xdeepfm.pipelines.artifacts.results import CumulativeLoss, Metrics, Verdict
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.artifacts.versions import (
    DEFERRED,
    PROMOTED,
    REFUSED,
    Day,
    Version,
    timestamp,
)
from xdeepfm.pipelines.evaluation.blends import blend_weights
from xdeepfm.pipelines.evaluation.model_comparison import ModelComparison
from xdeepfm.pipelines.evaluation.orders import describe_orders
from xdeepfm.pipelines.evaluation.report import page
from xdeepfm.pipelines.evaluation.tasks import describe_task
from xdeepfm.pipelines.evaluation.verdict import carried_losses, judge
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.resume import runs
from xdeepfm.pipelines.resume.datasets import open_dataset
from xdeepfm.pipelines.retraining import status, versions
from xdeepfm.pipelines.retraining.attempt import Attempt, require_same_current
from xdeepfm.pipelines.retraining.measurement import compare_on_day, min_class_rows
from xdeepfm.pipelines.scoring import preflight
from xdeepfm.pipelines.scoring.predictor import Predictor
from xdeepfm.pipelines.storage.lock import Lock
from xdeepfm.pipelines.tracking.tracker import send_export
from xdeepfm.pipelines.training.export import export

log = logging.getLogger(__name__)
_CUMULATIVE_REMEDY = (
    " Versions are promoted again once candidates stop losing. To undo the losses, roll back or "
    "add --rebuild. To put up with them, add --accept."
)


def run_gate(attempt: Attempt, lock: Lock) -> None:
    """Promotes the candidate, defers it for lack of held-out rows, or raises RefusedError.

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
    if "losses" in verdict:  # the next candidate needs them, even if this one is removed
        day.gate["losses"] = verdict["losses"]
        day.gate["is_cumulative"] = verdict.get("is_cumulative", False)

    if day.reasons:
        versions.trim_refused(registry, name)
        day.outcome = DEFERRED if verdict.get("is_deferred") else REFUSED
        registry.write_day(day)
        send_export(attempt.config, None, _tracking_tags(day))
        outcome = f"The candidate for {day.date} is {day.outcome}: {'; '.join(day.reasons)}."
        if day.outcome == DEFERRED:
            log.info("%s The current model stays, and a later run learns these rows.", outcome)
            return
        remedy = _CUMULATIVE_REMEDY if verdict.get("is_cumulative") else ""
        raise RefusedError(f"{outcome} The current model stays.{remedy}")
    _promote(attempt, verdict, lock)
    log.info("Promoted %s.", name)
    send_export(attempt.config, registry.output, _tracking_tags(day))


def _evaluate_candidate(attempt: Attempt) -> Verdict:
    """Exports the candidate, judges it on the period's test rows, and writes its report."""
    config, plan, registry = attempt.config, attempt.plan, attempt.registry
    dataset = open_dataset(config)
    last = runs.ConfiguredRun.of(config, dataset).final_checkpoint()
    if last is None:
        raise UserError(f"Training for {plan.date} has not finished. Run `--stage train` first.")
    draft, allow = attempt.lookups(), [config.model.name, *config.retrain.allow]
    warm_from = registry.folder(plan.parent) if plan.warm and plan.parent else None
    candidate = Predictor(export(config, parent=warm_from), draft=draft, allow=allow)
    models = [candidate]
    if plan.parent:
        models.insert(0, Predictor(registry.folder(plan.parent), draft=draft, allow=allow))

    files = attempt.files(plan.date)
    files.cuts = dataset.cuts.get(plan.date, [])
    files.moved_groups = read_moved_groups(dataset, plan.date)
    limits = config.retrain.gate
    scored = compare_on_day(
        config.data,
        Encoder(config.features, config.tasks),
        files,
        models,
        limits.rows,
        only_test=True,
        lookups=draft,
        top_k=config.train.top_k,
        is_gate=True,
    )
    parent = registry.existing_version(plan.parent) if plan.parent else None
    earlier = _earlier_losses(attempt, parent) if parent else {}
    _log_changes(scored)
    verdict = judge(scored, limits, earlier, min_class_rows(parent, plan.date))

    section = page.GateSection(plan, verdict, list(registry.versions().values()))
    page.write_report(config.output, dataset, candidate, section)
    new_rows = int(plan.new_share * dataset.fresh_rows)
    verdict["step"] = candidate.bundle.source["step"]
    verdict["rows_seen"] = last.progress.earlier_rows + new_rows
    return verdict


def _earlier_losses(attempt: Attempt, parent: Version) -> dict[str, CumulativeLoss]:
    """Returns the losses that the candidate's own are added to.

    They are the parent's, so a rollback also takes them back. `--accept` clears them, and so does a
    cold start that ends a line of warm ones, since it inherits none of their weights.
    """
    plan, registry = attempt.plan, attempt.registry
    if attempt.day.is_new_normal or (parent.plan.warm and not plan.warm):
        return {}
    inherited = parent.gate.get("losses", {})
    for date in reversed(registry.dates()):
        day = registry.day(date) if parent.plan.date < date < plan.date else None
        if day and day.is_new_normal:
            return {}
        if day and day.plan and day.gate and "losses" in day.gate:
            is_sibling = day.outcome == REFUSED and day.plan.parent == plan.parent
            return carried_losses(inherited, day.gate["losses"] if is_sibling else {})
    return inherited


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


def _log_changes(scored: ModelComparison) -> None:
    """Says how the models are made comparable, if their positions or blends differ."""
    if scored.borrowers:
        log.info("Only one model has data.position, so both are judged with its effect.")
    old, new = scored.configs[0], scored.configs[-1]
    if new.blend and blend_weights(old) != blend_weights(new):
        log.info(
            "The blend has changed, so both models are judged by the new one."
            if scored.judged_blend
            else "The blend is not judged, since the current model lacks one of its tasks."
        )


def _log_verdict(verdict: Verdict) -> None:
    def log_metrics(role: str, task: str, metrics: Metrics) -> None:
        log.info(f"  {role:<9} {task}{describe_task(metrics)}")
        for line in describe_orders(metrics):
            log.info(f"  {'':<9} {line}")

    log.info(f"On {verdict['candidate']['rows']:,} rows that neither model was trained on:")
    for role, metrics in (("candidate", verdict["candidate"]), ("current", verdict["current"])):
        if metrics and metrics["auc"] is not None:
            log_metrics(role, "", metrics)
    if interval := verdict["auc_difference"]:
        how = " with the logged position" if "with_position" in verdict["candidate"] else ""
        low, high = interval
        log.info(f"  The difference in AUC{how} is between {low:+.4f} and {high:+.4f} (95%).")
    for name, task in verdict.get("tasks", {}).items():
        for role, metrics in zip(("candidate", "current"), task["metrics"][::-1], strict=False):
            log_metrics(role, f"at {name}: ", metrics)


def _tracking_tags(day: Day) -> dict[str, str]:
    return {"date": day.date, "outcome": str(day.outcome), "reasons": "; ".join(day.reasons)}


def _copy_report(source: RunFolder, target: RunFolder) -> None:
    if storage.exists(source.report_url):
        storage.write_text(target.report_url, storage.read_bytes(source.report_url).decode())
        log.info("The report is at %s", target.report_url)
