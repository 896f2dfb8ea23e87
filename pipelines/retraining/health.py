"""Reads a day, measures it, and finds whether it is fit to train on."""

from typing import TYPE_CHECKING

from xdeepfm.configs.schema import Config, Data
from xdeepfm.pipelines.artifacts.lookups import StoredLookups
from xdeepfm.pipelines.artifacts.samples import ValueSample, write_samples
from xdeepfm.pipelines.artifacts.versions import Day, Registry, Version
from xdeepfm.pipelines.evaluation.comparison import Comparison
from xdeepfm.pipelines.evaluation.quality.baseline import Reference, Usual
from xdeepfm.pipelines.evaluation.quality.day_checks import LEAK, Examination, Fault
from xdeepfm.pipelines.evaluation.quality.leaks import MAIN_LABEL, Views, views_of
from xdeepfm.pipelines.evaluation.quality.profile import WHOLE_ROWS, Profile, other_columns
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.labels import check_binary
from xdeepfm.pipelines.readers.records import Records
from xdeepfm.pipelines.retraining import scores
from xdeepfm.pipelines.sources.raw_rows import REJECTED, FileSet, LabelledRows
from xdeepfm.pipelines.storage import Json

if TYPE_CHECKING:
    from xdeepfm.pipelines.scoring.predictor import Predictor

MOST_GROWTH = 1.5  # of the rows on which a leak is looked for, from the usual number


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

    signals = profile.signals.measures()
    if not (faults := _unreadable(profile, config.data.max_rejected)):
        comparable = _at_usual_size(profile, usual) or signals
        limits = config.retrain.checks
        faults = Examination(health, comparable, samples, references, usual, limits).faults()
    # If a day with an empty column or broken labels is forced, the next must not seem to leak.
    if not faults or any(fault.kind == LEAK for fault in faults):
        health["signals"] = signals
    health["faulty_columns"] = {name: fault.kind for fault in faults for name in fault.columns}
    write_samples(registry.day_folder(files.name), samples)
    return Day(files.name, files.stamp(), health, [fault.text for fault in faults])


def _read(
    config: Config, files: FileSet, models: list["Predictor"], draft: StoredLookups | None
) -> tuple[Profile, Comparison, float]:
    """Whole partitions, at random, until there are enough rows. Also returns the share of them."""
    data, enough = config.data, config.retrain.gate.rows
    raw = scores.raw_rows(
        data, Encoder(config.features, config.tasks), files, models, draft, other_columns(data)
    )
    profile, scored = Profile(raw), Comparison(len(models), data.group is not None)
    for read, number in enumerate(scores.partition_order(raw), 1):
        for rows in raw.read(number):
            profile.add(rows, _joined_views(models[0], rows, raw.data) if models else {})
            if models and scored.rows < enough:
                scores.add_scores(scored, models, rows, rows.split < REJECTED, raw.data)
        if profile.rows >= enough:
            return profile, scored, read / len(raw.partitions)
    return profile, scored, 1.0


def _joined_features(model: "Predictor") -> dict[str, str]:
    """Returns the column of each of a model's features that reads a side table."""
    joined = {name for names in model.bundle.lookups.joined.values() for name in names}
    columns = {name: kind.raw_column(name) for name, kind in model.encoder.kinds.items()}
    return {name: column for name, column in columns.items() if column and column in joined}


def _joined_views(model: "Predictor", rows: LabelledRows, data: Data) -> Views:
    if not (names := list(_joined_features(model))):
        return {}
    data = model.own_settings(data)
    records = Records(dict(rows.records.columns), rows.records.lines, 0)  # with its own problems
    parsed = model.encoder.parse(model.with_lookups(records, data, names), data, names)
    return views_of(model.encoder, parsed)


def _at_usual_size(profile: Profile, usual: Usual) -> Json | None:
    """Measures an unusually large day on fewer rows, since an id predicts better from more."""
    band = usual.band("signals", MAIN_LABEL, "rows")
    if band is None or len(profile.signals) <= MOST_GROWTH * band.high:
        return None
    return profile.signals.measures(int(MOST_GROWTH * band.high))


def _compare(
    health: Json, samples: dict[str, ValueSample], references: dict[str, Reference]
) -> None:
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
    for name, column in _joined_features(model).items():
        counts = model.counts[name]
        health["columns"].setdefault(column, {"missing": counts.missing / max(1, counts.rows)})


def _unreadable(profile: Profile, allowed: float) -> list[Fault]:
    total = profile.rows + profile.unreadable
    if profile.unreadable > allowed * total or not profile.rows:
        text = (
            f"{profile.unreadable:,} of {total:,} rows cannot be read, and data.max_rejected "
            f"allows a share of {allowed:g} (for example, {profile.first_problem})"
        )
        return [Fault(text if total else "it has no rows")]
    excess = profile.classes.excess(allowed)
    return [Fault(excess)] if excess else []
