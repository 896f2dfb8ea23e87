"""The steps from a sample of raw rows to a config."""

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import MAX_FIELDS, Data
from xdeepfm.pipelines.autoconfig import trial
from xdeepfm.pipelines.autoconfig.aggregates import propose_aggregates
from xdeepfm.pipelines.autoconfig.columns import find_decimal, guess_column
from xdeepfm.pipelines.autoconfig.config_text import config_text
from xdeepfm.pipelines.autoconfig.label import choose_classes, read_labels
from xdeepfm.pipelines.autoconfig.outcomes import leave_out_outcomes
from xdeepfm.pipelines.autoconfig.ranker import leave_out_ranker_choices
from xdeepfm.pipelines.autoconfig.roles import assign_roles
from xdeepfm.pipelines.autoconfig.sample import draw_sample
from xdeepfm.pipelines.autoconfig.sizes import choose_sizes
from xdeepfm.pipelines.features.classes import FEWEST_REJECTED
from xdeepfm.pipelines.readers import FORMATS


def infer_config(
    pattern: str, data: Data, no_header: bool = False, format: str | None = None
) -> str:
    """`data` holds what the user gave, and is filled in with what is found."""
    sample = draw_sample(pattern, data, no_header, format)
    _require_few_enough(len(sample.columns), pattern)
    if not data.in_catalog and "decimal" in FORMATS[data.format].options and not data.decimal:
        data.decimal = None if data.sql else find_decimal(sample.columns, data)
    positive_note = choose_classes(sample.columns[data.label], data)
    labels, labelled = read_labels(sample.columns[data.label], data)
    sample.columns = {name: column.filter(labelled) for name, column in sample.columns.items()}

    sampled = len(labelled) / sample.rows
    guesses = {
        name: guess_column(name, column, labels, data, sampled)
        for name, column in sample.columns.items()
        if name != data.label
    }
    leave_out_outcomes(guesses, labels)
    comments = assign_roles(guesses, labels, data)
    leave_out_ranker_choices(guesses, labels, data)
    sizes = choose_sizes(guesses, sample.rows, sampled)
    unreadable = trial.try_features(guesses, sample, labels, data)

    left_out = [
        f"{name!r}: {'; '.join(guess.notes)}"
        for name, guess in guesses.items()
        if not guess.features
    ]
    left_out += sample.notes
    features = sum(len(guess.features) for guess in guesses.values())
    if not features:
        raise UserError(f"No column of {pattern} can be a feature. {'; '.join(left_out[:8])}")
    _require_few_enough(features, pattern)
    trial.try_split(guesses, sample.rows, data)
    comments |= propose_aggregates(guesses, sample.rows, data)

    rejected = sample.rejected + 1 - labelled.mean() * (1 - unreadable.mean())
    classes = (
        own for own in (unreadable[labels], unreadable[~labels]) if own.sum() >= FEWEST_REJECTED
    )
    of_a_class = max((own.mean() for own in classes), default=0.0)
    if trial.allow_rejects(max(rejected, of_a_class), data):
        cause = "have no label" if labelled.mean() < 1 - rejected / 2 else "cannot be read"
        comments["max_rejected"] = f"{rejected:.1%} of the sample's rows {cause}, and are left out"
        if of_a_class > rejected:
            comments["max_rejected"] += f"; they are {of_a_class:.1%} of one class"
    row_ids = [name for name, guess in guesses.items() if guess.is_row_id and name != "probability"]
    data.ids = row_ids[:1]
    comments |= {
        "train": "valid and test are split off it",
        "label": f"{labels.mean():.1%} of the sample is positive",
        "positive": positive_note,
        "ids": "`predict` copies these to its result",
    }
    title = f"# Inferred from {len(labels):,} rows. Train with: xdeepfm run THIS_FILE"
    return f"{title}\n{config_text(data, comments, guesses, left_out, sizes)}"


def _require_few_enough(count: int, pattern: str) -> None:
    if count > MAX_FIELDS:
        raise UserError(
            f"{pattern} has columns for {count:,} features, and a config holds at most "
            f"{MAX_FIELDS:,}."
        )
