"""Infers a config step by step, tries it on the sample, and writes it as commented YAML."""

import json
import math
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.loader import non_default_values
from xdeepfm.configs.schema import MAX_FIELDS, Data
from xdeepfm.configs.syntax import escape_references
from xdeepfm.pipelines import readers
from xdeepfm.pipelines.autoconfig.column_types import detect_decimal_mark, profile_column
from xdeepfm.pipelines.autoconfig.leaks import leave_out_leaks
from xdeepfm.pipelines.autoconfig.profiles import Profiles, rejects_too_many, to_feature
from xdeepfm.pipelines.autoconfig.roles import assign_time_and_group, leave_out_ranker_choices
from xdeepfm.pipelines.autoconfig.sampling import choose_positive_class, draw_sample, read_labels
from xdeepfm.pipelines.autoconfig.settings import Setting, choose_sizes, propose_aggregates
from xdeepfm.pipelines.features.cells import is_list, to_lists
from xdeepfm.pipelines.features.classes import FEWEST_REJECTED
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.readers.records import Records
from xdeepfm.pipelines.sources.raw_rows import TEST, TRAIN, VALID, FileSet, RawRows, is_staged

FEW_ROWS = 2000  # so few rows may leave a split empty, or the training rows with one class
MAX_SPLIT_SEEDS = 20


def infer_config(
    pattern: str, data: Data, no_header: bool = False, format: str | None = None
) -> str:
    """Returns the text of a config. `data` holds the user's flags, and is filled in on the way."""
    sample = draw_sample(pattern, data, no_header, format)
    _check_feature_count(len(sample.columns), pattern)
    has_decimal_option = not data.in_catalog and "decimal" in readers.FORMATS[data.format].options
    if has_decimal_option and not data.decimal:
        data.decimal = None if data.sql else detect_decimal_mark(sample.columns, data)
    comments = {"positive": choose_positive_class(sample.columns[data.label], data)}
    labels, is_labelled = read_labels(sample.columns[data.label], data)
    columns = {name: column.filter(is_labelled) for name, column in sample.columns.items()}

    sampled_share = len(is_labelled) / sample.total_rows
    profiles = {
        name: profile_column(name, column, labels, data, sampled_share)
        for name, column in columns.items()
        if name != data.label
    }
    leave_out_leaks(profiles, labels)
    comments |= assign_time_and_group(profiles, labels, data)
    leave_out_ranker_choices(profiles, labels, data)
    sizes = choose_sizes(profiles, sample.total_rows, sampled_share)
    is_unreadable = _try_features(profiles, columns, labels, data)

    left_out = [
        f"{name!r}: {'; '.join(profile.notes)}"
        for name, profile in profiles.items()
        if not profile.features
    ]
    left_out += sample.notes
    feature_count = sum(len(profile.features) for profile in profiles.values())
    if not feature_count:
        raise UserError(f"No column of {pattern} can be a feature. {'; '.join(left_out[:8])}")
    _check_feature_count(feature_count, pattern)
    _choose_split_seed(profiles, sample.total_rows, data)
    comments |= propose_aggregates(profiles, sample.total_rows, data)
    comments |= _allow_rejects(sample.rejected_share, is_labelled, is_unreadable, labels, data)
    row_ids = [name for name, each in profiles.items() if each.is_row_id and name != "probability"]
    data.ids = row_ids[:1]
    comments |= {
        "train": "valid and test are split off it",
        "label": f"{labels.mean():.1%} of the sample is positive",
        "ids": "`predict` copies these to its result",
    }
    title = f"# Inferred from {len(labels):,} rows. Train with: xdeepfm run THIS_FILE"
    return f"{title}\n{_config_text(data, comments, profiles, left_out, sizes)}"


def _check_feature_count(count: int, pattern: str) -> None:
    if count > MAX_FIELDS:
        raise UserError(
            f"{pattern} has columns for {count:,} features, and a config holds at most "
            f"{MAX_FIELDS:,}."
        )


def _try_features(
    profiles: Profiles, columns: dict[str, pa.Array], labels: np.ndarray, data: Data
) -> np.ndarray:
    """Parses the sample as preprocessing will, and leaves out the features that it would refuse.

    Returns a mask of the rows that the remaining features reject.
    """
    count, seconds = len(labels), profiles[data.time].seconds if data.time else None
    rejected = np.zeros(count, bool) if seconds is None else np.isnan(seconds)
    for name, profile in profiles.items():
        encoder = Encoder({key: to_feature(options) for key, options in profile.features.items()})
        if index_columns := encoder.columns().keys() - columns.keys():  # a libffm field's numbers
            if _other_fields_use(index_columns, name, columns):
                profile.leave_out("it holds numbers under indexes that other fields use too")
            continue
        records = Records(columns, np.arange(count), count)
        try:
            encoder.check(data.label)
            parsed = encoder.parse(records, data)
        except UserError as error:
            profile.leave_out(str(error).rstrip("."))
            continue
        if rejects_too_many(unreadable := ~records.readable(), labels):
            reason = next(iter(records.problems.values())).removeprefix(f"column {name!r}: ")
            profile.leave_out(
                f"it cannot be read in {unreadable[labels].mean():.1%} of the positive rows and "
                f"{unreadable[~labels].mean():.1%} of the negative ones: {reason!r}"
            )
        elif not all(cells.present() for cells in parsed.values()):
            profile.leave_out("it is empty")
        else:
            rejected |= unreadable
    return rejected


def _other_fields_use(index_columns: set[str], field: str, columns: dict[str, pa.Array]) -> bool:
    """Returns whether another field has one of the indexes, which `index_7` would read as well."""
    indexes = pa.array([name.removeprefix("index_") for name in index_columns])
    others = (cells for name, cells in columns.items() if name != field and is_list(cells))
    return any(pc.is_in(to_lists(cells).items, indexes).true_count for cells in others)


def _choose_split_seed(profiles: Profiles, total_rows: float, data: Data) -> None:
    """For a small log, finds a seed that gives every split rows, and training both classes."""
    if total_rows > FEW_ROWS or data.effective_split.by == "time" or is_staged(data):
        return
    features = {
        name: to_feature(options)
        for profile in profiles.values()
        for name, options in profile.features.items()
    }
    files = FileSet("train", "train", readers.list_files(data.train or [], "FILE", data.format))
    for seed in range(MAX_SPLIT_SEEDS):
        data.split.seed = seed
        raw = RawRows(data, Encoder(features), [files])
        batches = [batch for number in range(len(raw.partitions)) for batch in raw.read(number)]
        splits = np.concatenate([batch.split for batch in batches])
        labels = np.concatenate([batch.columns["label"] for batch in batches])
        if {VALID, TEST} <= set(splits.tolist()) and len(set(labels[splits == TRAIN])) == 2:
            return
    raise UserError(f"{len(splits):,} rows are too few to train, validate and test on.")


def _allow_rejects(
    malformed_share: float,
    is_labelled: np.ndarray,
    is_unreadable: np.ndarray,
    labels: np.ndarray,
    data: Data,
) -> dict[str, str]:
    """Raises `data.max_rejected` if the sample comes near it, and returns a comment for that key.

    `is_labelled` covers the rows that were not malformed, and `is_unreadable` the labelled ones.
    """
    overall = malformed_share + 1 - is_labelled.mean() * (1 - is_unreadable.mean())
    classes = is_unreadable[labels], is_unreadable[~labels]
    in_worst_class = max((c.mean() for c in classes if c.sum() >= FEWEST_REJECTED), default=0.0)
    share = max(overall, in_worst_class)
    if share <= 0.7 * data.max_rejected:
        return {}
    data.max_rejected = min(1.0, math.ceil(130 * share + 0.5) / 100)
    cause = "have no label" if is_labelled.mean() < 1 - overall / 2 else "cannot be read"
    comment = f"{overall:.1%} of the sample's rows {cause}, and are left out"
    if in_worst_class > overall:
        comment += f"; they are {in_worst_class:.1%} of one class"
    return {"max_rejected": comment}


def _config_text(
    data: Data,
    data_comments: dict[str, str],
    profiles: Profiles,
    left_out: list[str],
    other_settings: list[Setting],
) -> str:
    """Writes the YAML by hand, since PyYAML cannot write comments."""
    (pattern,) = data.train or []
    settings = {"format": data.format, "train": pattern, "label": data.label}
    for key, value in non_default_values(data).items():
        if key != "aggregates":
            settings.setdefault(key, value)
    lines = [f"output: runs/{_run_name(pattern, data.in_catalog)}", "data:"]
    lines += [_line(key, value, data_comments.get(key, "")) for key, value in settings.items()]
    if data.aggregates:
        lines.append(f"  aggregates:  # {data_comments['aggregates']}")
        for name, aggregate in data.aggregates.items():
            options = {"kind": aggregate.kind, **non_default_values(aggregate)}
            lines.append(f"  {_line(name, options, '')}")
    lines += _features_section(profiles)
    if left_out:
        lines += ["# Left out:", *(f"#   {_on_one_line(note)}" for note in left_out)]
    for setting in other_settings:
        lines += [f"{setting.section}:", _line(setting.key, setting.value, setting.comment)]
    return "\n".join(lines)


def _run_name(pattern: str, in_catalog: bool) -> str:
    name = pattern.rstrip("/").rsplit("/", 1)[-1]
    stem = name if in_catalog else name.split(".")[0]
    return re.sub(r"\W+", "_", stem).strip("_") or "model"


def _features_section(profiles: Profiles) -> list[str]:
    lines, taken = ["features:"], set(profiles)
    for column, profile in profiles.items():
        comment = "; ".join(profile.notes)
        for proposed_name, options in profile.features.items():
            name = proposed_name
            while name != column and name in taken:  # the log may have a `seen_hour` beside `seen`
                name, options = f"{name}_", {"column": proposed_name, **options}
            taken.add(name)
            lines.append(_line(name, options, comment))
            comment = ""
    return lines


def _on_one_line(comment: str) -> str:
    """Escapes control characters, so that a line break in a quoted cell cannot end a comment."""
    return comment if comment.isprintable() else repr(comment)[1:-1]


def _line(key: str, value: object, comment: str) -> str:
    line = f"  {_flow_yaml(key)}: {_flow_yaml(escape_references(value))}"
    return f"{line}  # {_on_one_line(comment)}" if comment else line


def _flow_yaml(value: object) -> str:
    """Writes a value on one line, with quotes only where YAML might read it as something else."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_flow_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow_yaml, value))}]"
    text = str(value)
    is_keyword = re.fullmatch("null|true|false|yes|no|on|off", text, re.IGNORECASE)
    if re.fullmatch(r"[A-Za-z_/][\w./*-]*", text) and not is_keyword:
        return text
    return json.dumps(value, ensure_ascii=not text.isprintable())
