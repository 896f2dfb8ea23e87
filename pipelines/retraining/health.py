"""Whether a day is fit to train on, judged by the days before it and by the current model."""

import statistics

from xdeepfm.configs.schema import Checks, Config
from xdeepfm.pipelines.artifacts.dataset import FieldInfo
from xdeepfm.pipelines.artifacts.lookups import StoredLookups
from xdeepfm.pipelines.artifacts.versions import Day, Registry
from xdeepfm.pipelines.evaluation.metrics import Z95
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.splits import FileSet
from xdeepfm.pipelines.io.storage import Json
from xdeepfm.pipelines.retraining.scores import score_rows

RECENT_DAYS = 7


def examine(
    config: Config,
    date: str,
    files: FileSet,
    registry: Registry,
    draft: StoredLookups | None = None,
) -> Day:
    from xdeepfm.pipelines.scoring.predictor import Predictor  # a Spark machine needs no torch

    current, limits = registry.current(), config.retrain.checks
    models, allow = [], [config.model.name, *config.retrain.allow]
    if current:
        models.append(Predictor(registry.folder(current.plan.name), draft=draft, allow=allow))
    encoder = Encoder(config.features, config.tasks)
    enough_rows = config.retrain.gate.rows
    scored = score_rows(
        config.data, encoder, files, models, enough_rows, only_test=False, lookups=draft
    )
    rows = scored.rows
    accepted = [day for day in registry.days_before(date, 4 * RECENT_DAYS) if not day.faults]
    recent = [day.health for day in accepted[:RECENT_DAYS]]

    health: Json = {
        "bytes": files.size(),
        "positive_rate": scored.positives / max(1, rows),
    }
    faults = _size_and_label_faults(health, rows, recent, limits)
    if current and rows:
        (model,) = models
        rates = {name: own.unknown / max(1, own.values) for name, own in model.counts.items()}
        (metrics,) = scored.result()["metrics"]
        health |= {"unknown_rates": rates, "auc": metrics["auc"]}
        faults += _unknown_value_faults(rates, recent, model.bundle.fields, limits)
        faults += _skill_faults(metrics, current.gate["candidate"]["auc"], limits)
    return Day(date, files.stamp(), health, faults)


def _size_and_label_faults(
    health: Json, rows: int, recent: list[Json], limits: Checks
) -> list[str]:
    size, rate, faults = health["bytes"], health["positive_rate"], []
    if rate in (0, 1):
        faults.append("it does not have rows of both labels")
    if not recent:
        return faults
    usual_size = statistics.median(day["bytes"] for day in recent)
    if size < limits.least_size * usual_size:
        faults.append(f"it has {size:,} bytes, where {usual_size:,.0f} are usual")
    usual = statistics.median(day["positive_rate"] for day in recent)
    chance = Z95 * (usual * (1 - usual) / max(1, rows)) ** 0.5
    if not usual / limits.label_change - chance <= rate <= usual * limits.label_change + chance:
        faults.append(f"its positive rate is {rate:.2%}, where {usual:.2%} is usual")
    return faults


def _unknown_value_faults(
    rates: dict[str, float], recent: list[Json], fields: dict[str, FieldInfo], limits: Checks
) -> list[str]:
    earlier, faults = [day.get("unknown_rates", {}) for day in recent], []
    for name, rate in rates.items():
        seen = [day[name] for day in earlier if name in day]
        usual = statistics.median(seen) if seen else fields[name].unknown_rate["test"]
        if rate > usual + limits.unknown_rise:
            faults.append(
                f"{rate:.0%} of the values of {name} are unknown, where {usual:.0%} is usual"
            )
    return faults


def _skill_faults(metrics: Json, record: float, limits: Checks) -> list[str]:
    """`record` is the AUC with which the current model passed the gate."""
    if not (metrics["auc"] and limits.least_skill):
        return []
    if metrics["auc_interval"][1] - 0.5 >= limits.least_skill * (record - 0.5):
        return []
    return [
        f"the current model scores AUC {metrics['auc']:.3f} on it, against its record of "
        f"{record:.3f}, so the labels may be broken"
    ]
