"""Reads a day, measures it, and finds whether it is fit to train on."""

from typing import TYPE_CHECKING

from xdeepfm.configs.schema import Config
from xdeepfm.pipelines.artifacts.lookups import StoredLookups
from xdeepfm.pipelines.artifacts.samples import Sample, write_samples
from xdeepfm.pipelines.artifacts.versions import Day, Registry, Version
from xdeepfm.pipelines.evaluation.comparison import Comparison
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.labels import check_binary
from xdeepfm.pipelines.features.splits import REJECTED, FileSet
from xdeepfm.pipelines.io.storage import Json
from xdeepfm.pipelines.retraining import scores
from xdeepfm.pipelines.retraining.checks import Examination, Fault
from xdeepfm.pipelines.retraining.profile import WHOLE_ROWS, Profile, other_columns
from xdeepfm.pipelines.retraining.usual import Reference, Usual

if TYPE_CHECKING:
    from xdeepfm.pipelines.scoring.predictor import Predictor


def examine(
    config: Config,
    files: FileSet,
    registry: Registry,
    version: Version | None,
    draft: StoredLookups | None = None,
) -> Day:
    """Stores the day's samples. The version is scored on it, and must not have trained on it."""
    from xdeepfm.pipelines.scoring.predictor import Predictor  # a Spark machine needs no torch

    models, allow = [], [config.model.name, *config.retrain.allow]
    if version:
        models.append(Predictor(registry.folder(version.plan.name), draft=draft, allow=allow))
    profile, scored, share_read = _read(config, files, models, draft)
    check_binary(profile.negatives, config.data)

    samples, usual = profile.samples(), Usual(registry, files.name)
    found = {name: usual.reference(name, sample) for name, sample in samples.items()}
    references = {name: reference for name, reference in found.items() if reference}
    health: Json = {
        "bytes": files.size(),
        "rows": round((profile.rows + profile.unreadable) / share_read),
        "rows_read": profile.rows,
        "is_sampled": share_read < 1,
        "unreadable": profile.unreadable / max(1, profile.rows + profile.unreadable),
        **profile.measures(),
    }
    _compare(health, samples, references)
    if version and scored.rows:
        _add_model(health, models[0], scored, version)

    if not (faults := _unreadable(profile, config.data.max_rejected)):
        faults = Examination(health, samples, references, usual, config.retrain.checks).faults()
    health["faulty_columns"] = {name: fault.kind for fault in faults for name in fault.columns}
    write_samples(registry.day_folder(files.name), samples)
    return Day(files.name, files.stamp(), health, [fault.text for fault in faults])


def _read(
    config: Config, files: FileSet, models: list["Predictor"], draft: StoredLookups | None
) -> tuple[Profile, Comparison, float]:
    """Whole portions, at random, until there are enough rows. Also returns the share of them."""
    data, enough = config.data, config.retrain.gate.rows
    raw = scores.raw_rows(
        data, Encoder(config.features, config.tasks), files, models, draft, other_columns(data)
    )
    profile, scored = Profile(raw), Comparison(len(models), data.group is not None)
    for read, number in enumerate(scores.portion_order(raw), 1):
        for rows in raw.read(number):
            profile.add(rows)
            if models and scored.rows < enough:
                scores.add_scores(scored, models, rows, rows.split < REJECTED, raw.data)
        if profile.rows >= enough:
            return profile, scored, read / len(raw.portions)
    return profile, scored, 1.0


def _compare(health: Json, samples: dict[str, Sample], references: dict[str, Reference]) -> None:
    if rows := samples.get(WHOLE_ROWS):
        health["paired"] = float((rows.counts % 2 == 0).mean())
    for name, reference in references.items():
        sample, earlier = samples[name], reference.sample
        if name == WHOLE_ROWS:
            health["copied"] = sample.share_in(earlier)
        elif len(sample) > 1 or len(earlier) > 1:  # or else it may be the day's own name
            health["columns"][name] |= {
                "known": sample.share_in(earlier),
                "drift": max(0.0, 1 - sample.overlap(earlier)),
                "gap": reference.gap,
            }


def _add_model(health: Json, model: "Predictor", scored: Comparison, version: Version) -> None:
    """Only a model's lookups give the joined columns, so it says how often those are empty."""
    (metrics,) = scored.result()["metrics"]
    health |= {key: metrics[key] for key in ("auc", "gauc", "logloss") if key in metrics}
    if interval := metrics["auc_interval"]:
        health["model_skill"] = metrics["auc"] - 0.5
        health["model_skill_margin"] = interval[1] - metrics["auc"]
        health["model_record"] = version.gate["candidate"]["auc"] - 0.5
    joined = {name for names in model.bundle.lookups.joined.values() for name in names}
    for name, counts in model.counts.items():
        if (column := model.encoder.kinds[name].raw_column(name)) in joined:
            health["columns"].setdefault(column, {"missing": counts.missing / max(1, counts.rows)})


def _unreadable(profile: Profile, allowed: float) -> list[Fault]:
    total = profile.rows + profile.unreadable
    if profile.unreadable > allowed * total or not profile.rows:
        text = (
            f"{profile.unreadable:,} of {total:,} rows cannot be read, and data.max_rejected "
            f"allows a share of {allowed:g} (for example, {profile.first_problem})"
        )
        return [Fault(text if total else "it has no rows")]
    return []
