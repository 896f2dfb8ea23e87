"""Reads a sample of a period's rows, to profile and check them or to compare models on them."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from xdeepfm.configs.durations import DAY
from xdeepfm.configs.periods import start_of
from xdeepfm.configs.schema import Config, Data, Train
from xdeepfm.pipelines.artifacts.lookups import StoredLookups
from xdeepfm.pipelines.artifacts.results import DayHealth, LabelSignals
from xdeepfm.pipelines.artifacts.versions import Day, Registry, ValueSketch, Version, write_sketches
from xdeepfm.pipelines.evaluation.model_comparison import ModelComparison
from xdeepfm.pipelines.evaluation.quality.baseline import Baseline, ReferenceDay
from xdeepfm.pipelines.evaluation.quality.day_checks import LEAK, DayChecks, Fault
from xdeepfm.pipelines.evaluation.quality.label_signal import MAIN_LABEL, ColumnViews, feature_views
from xdeepfm.pipelines.evaluation.quality.profile import (
    WHOLE_ROWS,
    DayProfile,
    extra_profile_columns,
)
from xdeepfm.pipelines.evaluation.quality.totals import TotalChecks, log_odds
from xdeepfm.pipelines.evaluation.verdict import MIN_CLASS_ROWS
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.labels import check_binary
from xdeepfm.pipelines.lookups.plan import LookupPlan
from xdeepfm.pipelines.readers.records import Records
from xdeepfm.pipelines.scoring.compare import as_compared, position_columns, score_together
from xdeepfm.pipelines.sources.partitions import AddedColumns
from xdeepfm.pipelines.sources.raw_rows import REJECTED, TEST, FileSet, LabelledRows, RawRows

if TYPE_CHECKING:  # a Spark machine imports this module, and may have no torch
    from xdeepfm.pipelines.scoring.predictor import Predictor

MAX_SIGNAL_GROWTH = 1.5  # leaks are looked for in at most this many times the usual number of rows
WANTED_CLASS_ROWS = 10  # with fewer held-out rows of a class, even a broken candidate may pass
_MODEL_MEASURES = (
    *("auc", "gauc", "logloss", "calibration", "odds_gap"),
    *("model_skill", "model_skill_margin", "model_record"),
)


def check_day(
    config: Config,
    files: FileSet,
    registry: Registry,
    version: Version | None,
    draft: StoredLookups | None = None,
) -> Day:
    """Measures and checks a period, stores its value samples, and returns its record.

    The version is scored on the rows only if it is from before them. A later one may have trained
    on them, so the record then keeps what was measured when the period first came.
    """
    is_later = version is not None and version.plan.date >= files.name
    baseline = Baseline(registry, files.name, config.retrain.periods)
    health, faults, samples = _check(
        config, files, registry, None if is_later else version, draft, baseline
    )
    if is_later and (before := registry.day(files.name)) and not before.faults:
        kept = {key: value for key, value in before.health.items() if key in _MODEL_MEASURES}
        health.update(cast(DayHealth, kept))
    if baseline.start:
        health["baseline_start"] = baseline.start
    write_sketches(registry.day_folder(files.name), samples)
    return Day(files.name, files.fingerprint(), health, [fault.text for fault in faults])


def check_late_files(
    config: Config,
    late: FileSet,
    registry: Registry,
    draft: StoredLookups | None = None,
    is_repeat: bool = False,
) -> Day:
    """Checks files that came after their period was checked, and returns a record, not to be kept.

    They may be any part of the period, so their size is not checked, and the limits are wide. With
    `is_repeat` they were rewritten, and so may hold rows that the period already had.
    """
    # The current model helps to find broken labels, unless its lookups may not reach back so far.
    version = None if draft or config.data.has_lookups else registry.current()
    periods = config.retrain.periods
    baseline = Baseline(registry, late.name, periods, is_partial=True, with_own=not is_repeat)
    health, faults, _ = _check(config, late, registry, version, draft, baseline)
    return Day(late.name, late.fingerprint(), health, [fault.text for fault in faults])


def min_class_rows(parent: Version | None, date: str) -> int:
    """Returns how many held-out rows of each class it takes to judge a period's candidate.

    Waiting for more rows costs little while the current version is fresh. After a day the gate
    makes do with what there is, or a small log would never get a new version.
    """
    is_fresh = parent and start_of(date) - start_of(parent.plan.date) < DAY
    return WANTED_CLASS_ROWS if is_fresh else MIN_CLASS_ROWS


def is_too_small(config: Config, day: Day) -> bool:
    """Returns whether an hour has so few rows of a class that the gate would surely defer it."""
    if config.retrain.periods.per_day == 1 or "rows" not in day.health:
        return False
    rate = day.health["positive_rate"]
    held_out = day.health["rows"] * min(rate, 1 - rate) * config.data.split.test
    return held_out < max(
        MIN_CLASS_ROWS, min_class_rows(Registry(config.output).current(), day.date) / 2
    )


def _check(
    config: Config,
    files: FileSet,
    registry: Registry,
    version: Version | None,
    draft: StoredLookups | None,
    baseline: Baseline,
) -> tuple[DayHealth, list[Fault], dict[str, ValueSketch]]:
    """Returns the files' measures, their faults and their value samples."""
    from xdeepfm.pipelines.scoring.predictor import Predictor

    data, model = config.data, None
    if version:
        allow = [config.model.name, *config.retrain.allow]
        model = Predictor(registry.folder(version.plan.name), draft=draft, allow=allow)
    encoder, models = Encoder(config.features, config.tasks), [model] if model else []
    raw = _open_rows(data, encoder, files, models, draft, extra_profile_columns(data))
    profile, scored, share_read = _profile_and_score(raw, model, config.retrain.gate.rows)
    check_binary(profile.negatives, data)

    samples = profile.samples()
    references = {
        name: reference
        for name, sample in samples.items()
        if (reference := baseline.reference_day(name, sample, or_day_before=name == WHOLE_ROWS))
    }
    health: DayHealth = {
        "bytes": files.size(),
        "rows": round((profile.rows + profile.unreadable) / share_read),
        "rows_read": profile.rows,
        "is_sampled": share_read < 1,
        "unreadable": profile.unreadable / max(1, profile.rows + profile.unreadable),
        **profile.measures(),
    }
    _add_drift(health, samples, references)
    if model and version and scored.rows:
        _add_model_metrics(health, model, scored, version)

    signals = profile.column_signals.measures()
    limits = config.retrain.checks
    if not (profile.rows or profile.unreadable) and (baseline.is_hourly or baseline.is_partial):
        faults = list(map(Fault, TotalChecks(health, baseline, limits).size()))
    elif not (faults := _unreadable_rows(profile, data.max_rejected)):
        comparable = _signals_at_usual_size(profile, baseline) or signals
        faults = DayChecks(
            health, comparable, samples, references, baseline, limits, not data.aggregates
        ).faults()
    # A day with an empty column or broken labels has weak signals. If it were forced and they were
    # stored, the next day would seem to leak.
    if not faults or any(fault.kind == LEAK for fault in faults):
        health["signals"] = signals
    health["faulty_columns"] = {name: fault.kind for fault in faults for name in fault.columns}
    return health, faults, samples


def _profile_and_score(
    raw: RawRows, model: "Predictor | None", enough_rows: int
) -> tuple[DayProfile, ModelComparison, float]:
    """Reads whole partitions until there are enough rows. Also returns the share that it read."""
    profile = DayProfile(raw)
    scored = ModelComparison([as_compared(model)] if model else [], raw.data, all_tasks=False)
    for partitions_read, number in enumerate(_shuffled_partitions(raw), 1):
        for rows in raw.read(number):
            profile.add(rows, _joined_views(model, rows, raw.data) if model else {})
            if model and scored.rows < enough_rows:
                _add_scores(scored, [model], rows, rows.split < REJECTED, raw.data)
        if profile.rows >= enough_rows:
            return profile, scored, partitions_read / len(raw.partitions)
    return profile, scored, 1.0


def _joined_features(model: "Predictor") -> dict[str, str]:
    """Maps each of a model's features that reads a side table to its column."""
    joined = {name for names in model.bundle.lookups.joined.values() for name in names}
    columns = {name: kind.raw_column(name) for name, kind in model.encoder.kinds.items()}
    return {name: column for name, column in columns.items() if column and column in joined}


def _joined_views(model: "Predictor", rows: LabelledRows, data: Data) -> ColumnViews:
    if not (names := list(_joined_features(model))):
        return {}
    data = model.with_model_settings(data)
    # A copy, so that a problem with a joined cell does not reject the row in the profile.
    records = Records(dict(rows.records.columns), rows.records.lines, 0)
    parsed = model.encoder.parse(model.with_lookups(records, data, names), data, names)
    return feature_views(model.encoder, parsed)


def _signals_at_usual_size(
    profile: DayProfile, baseline: Baseline
) -> dict[str, LabelSignals] | None:
    """Measures an unusually large day on fewer rows, since an id predicts better from more rows."""
    usual = baseline.range("signals", MAIN_LABEL, "rows")
    if usual is None or len(profile.column_signals) <= MAX_SIGNAL_GROWTH * usual.high:
        return None
    return profile.column_signals.measures(int(MAX_SIGNAL_GROWTH * usual.high))


def _add_drift(
    health: DayHealth, samples: Mapping[str, ValueSketch], references: Mapping[str, ReferenceDay]
) -> None:
    """Adds the measures that come from the value samples of the day and of its reference days."""
    if rows := samples.get(WHOLE_ROWS):
        health["paired"] = float((rows.counts % 2 == 0).mean())
    for name, reference in references.items():
        sample, earlier = samples[name], reference.sample
        if name == WHOLE_ROWS:
            health["copied"] = sample.share_in(earlier)
        elif len(sample) > 1 or len(earlier) > 1:  # a column with one value a day may be the date
            column = health["columns"][name]
            column["known"] = sample.share_in(earlier)
            column["drift"] = max(0.0, 1 - sample.overlap(earlier))
            column["gap"] = reference.periods_ago


def _add_model_metrics(
    health: DayHealth, model: "Predictor", scored: ModelComparison, version: Version
) -> None:
    (metrics,) = scored.result()["metrics"]
    auc, interval = metrics["auc"], metrics["auc_interval"]
    health["auc"] = auc
    if "gauc" in metrics:
        health["gauc"] = metrics["gauc"]
    health["logloss"] = metrics["logloss"]
    if (calibration := metrics["calibration"]) is not None:
        rate, rows = metrics["positive_rate"], metrics["rows"]
        health["calibration"] = calibration
        health["odds_gap"] = log_odds(rate, rows) - log_odds(min(1.0, calibration * rate), rows)
    if auc is not None and interval:
        auc_at_gate = version.gate["candidate"]["auc"]
        assert auc_at_gate is not None  # the gate promotes no candidate without one
        health["model_skill"], health["model_skill_margin"] = auc - 0.5, interval[1] - auc
        health["model_record"] = auc_at_gate - 0.5
    # Only the model's lookups give the joined columns, so it knows how often those are empty.
    for name, column in _joined_features(model).items():
        counts = model.counts[name]
        health["columns"].setdefault(column, {"missing": counts.missing / max(1, counts.rows)})


def _unreadable_rows(profile: DayProfile, max_rejected: float) -> list[Fault]:
    total = profile.rows + profile.unreadable
    if not total:
        return [Fault("it has no rows")]
    if profile.unreadable > max_rejected * total or not profile.rows:
        text = (
            f"{profile.unreadable:,} of {total:,} rows cannot be read, and data.max_rejected "
            f"allows a share of {max_rejected:g} (for example, {profile.first_problem})"
        )
        return [Fault(text)]
    excess = profile.classes.excess(max_rejected)
    return [Fault(excess)] if excess else []


def compare_on_day(
    data: Data,
    encoder: Encoder,
    files: FileSet,
    models: Sequence["Predictor"],
    enough_rows: int,
    only_test: bool,
    lookups: StoredLookups | None = None,
    top_k: int = Train.top_k,
    is_gate: bool = False,
) -> ModelComparison:
    """Scores the models on a day's rows that all of them can read, until there are enough.

    With `is_gate`, the other tasks are compared too, and `encoder` must read their labels.
    """
    raw = _open_rows(data, encoder, files, models, lookups)
    compared = list(map(as_compared, models))
    comparison = ModelComparison(compared, data, top_k, all_tasks=is_gate, is_gate=is_gate)
    for rows in (rows for number in _shuffled_partitions(raw) for rows in raw.read(number)):
        chosen = rows.split == TEST if only_test else rows.split < REJECTED
        _add_scores(comparison, models, rows, chosen, raw.data)
        if comparison.rows >= enough_rows:
            break
    return comparison


def _open_rows(
    data: Data,
    encoder: Encoder,
    files: FileSet,
    models: Sequence["Predictor"],
    lookups: StoredLookups | None,
    extra_columns: Iterable[str] = (),
) -> RawRows:
    """Returns a reader that keeps every negative row, and the columns that the models need."""
    data = dataclasses.replace(data, keep_negatives=1.0)
    columns = {
        *extra_columns,
        *position_columns(models),
        *(column for model in models for column in model.inputs.columns.required),
    }
    raw = RawRows(data, encoder, [files], columns)
    # Joined columns are left missing here, so that each model looks them up for itself.
    entries = [lookups.entries[join.fingerprint] for join in LookupPlan(data, {}).joins if lookups]
    joined = (name for entry in entries for name in entry.columns)
    raw.added = AddedColumns(raw.added.names.union(joined))
    return raw


def _shuffled_partitions(raw: RawRows) -> list[int]:
    return np.random.default_rng(0).permutation(len(raw.partitions)).tolist()


def _add_scores(
    comparison: ModelComparison,
    models: Sequence["Predictor"],
    rows: LabelledRows,
    chosen: np.ndarray,
    data: Data,
) -> None:
    columns = {name: column.filter(chosen) for name, column in rows.records.columns.items()}
    records = Records(columns, rows.records.lines[chosen], 0)
    scores = score_together(models, records, data)
    labelled = {name: values[chosen] for name, values in rows.columns.items()}
    comparison.add(scores, records.readable(), labelled)
