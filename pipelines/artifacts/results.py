"""The types of the results that are stored as JSON: metrics, comparisons and retraining's records.

Their keys are part of the stored formats, so they keep their names. docs/evaluation.md and
docs/architecture.md describe them.
"""

from typing import NotRequired, TypedDict, cast

Interval = list[float]  # the lower and upper ends of a 95% confidence interval


class Metrics(TypedDict, total=False):
    """One model's metrics on one set of rows. A metric is None if the rows cannot give it."""

    rows: int
    calibration: float | None  # the mean prediction divided by the mean label
    calibration_interval: Interval | None  # for a binary label

    # For a binary label.
    auc: float | None
    auc_interval: Interval | None
    logloss: float
    positive_rate: float
    pr_auc: float | None
    normalized_entropy: float | None
    normalized_entropy_interval: Interval | None
    calibration_curve: list[list[float]]  # the mean prediction and positive rate in each bin

    # For a binary label, if the rows have groups. A `_chance` is the mean of all possible orders.
    gauc: float | None
    gauc_interval: Interval | None
    gauc_chance: float | None
    ndcg: float | None
    ndcg_interval: Interval | None
    ndcg_chance: float | None
    mrr: float | None
    mrr_interval: Interval | None
    mrr_chance: float | None
    hit_rate: float | None
    hit_rate_interval: Interval | None
    hit_rate_chance: float | None
    groups: int
    groups_left_out: int  # these have only one class, and so no AUC
    top_k: int

    # For a regression task.
    rmse: float | None
    rmse_interval: Interval | None  # only for a difference between two models
    mae: float | None
    r2: float | None
    r2_interval: Interval | None
    mean: float | None

    # The AUC and the groups' metrics above order the rows by the task's own prediction, with no
    # position. These hold the same metrics for other orders.
    with_position: "Metrics"  # by the prediction for the logged position
    blended: "Metrics"  # by the model's own blend
    blended_alike: "Metrics"  # at the gate: by the candidate's blend, with any logged position

    # The same metrics for other tasks, and for parts of the rows.
    tasks: dict[str, "Metrics"]
    given: "Metrics"  # a conditional task, on the rows where its condition happened
    new_ids: dict[str, dict[str, "Metrics"]]  # by feature, and then "new" or "known"
    slices: dict[str, list["Metrics"]]  # by feature
    value: str  # the name of a slice


class BlendPoint(TypedDict):
    """How each task's ranking changes when one weight of the blend is set to `weight`."""

    weight: float
    changes: dict[str, float | None]  # by task
    intervals: dict[str, Interval | None]  # of those changes


class BlendTradeoffs(TypedDict):
    """What each task's ranking gains and loses as each weight moves, on validation rows."""

    weights: dict[str, float]  # the blend that the changes are measured from
    rows: int
    metric: str  # "gauc", or "auc" if the rows have no groups
    base: dict[str, float | None]  # by task, that metric under `weights`
    curves: dict[str, list[BlendPoint]]  # by the task whose weight moves


class FeatureImportance(TypedDict):
    value: float
    interval: Interval | None


class TaskImportance(TypedDict):
    """How much worse one task's predictions become when each feature is shuffled between rows."""

    metric: str  # "logloss", which rises by the value, or "r2", which falls by it
    rows: int
    loss: float  # before any shuffle: the logloss, or 1 - R²
    features: dict[str, FeatureImportance]  # the most important first


class RunMetrics(TypedDict):
    """The content of metrics.json."""

    valid: Metrics
    test: NotRequired[Metrics]
    train_sample: Metrics
    blend: NotRequired[BlendTradeoffs]  # for a model with several tasks
    importance: NotRequired[dict[str, TaskImportance]]  # by task; the export adds it
    best_step: int
    best_epoch: float
    warnings: list[str]


def metric_value(metrics: Metrics, name: str) -> float | None:
    """Returns a metric whose name is known only at run time, or None if it is absent."""
    return cast(float | None, metrics.get(name))


def metric_interval(metrics: Metrics, name: str) -> Interval | None:
    return cast(Interval | None, metrics.get(f"{name}_interval"))


def metric_chance(metrics: Metrics, name: str) -> float | None:
    """Returns what random scores would get in a ranking metric, on the same groups."""
    return metric_value(metrics, f"{name}_chance")


def as_logged(metrics: Metrics) -> Metrics:
    """Returns the metrics by which to choose between models: those with any logged position.

    Logged labels favour the rows that were shown first. Measured without the position, a model that
    mistakes its effect for the rows' own would beat one that does not.
    """
    return metrics | metrics.get("with_position", {})


def select_metrics(metrics: Metrics, *names: str) -> Metrics:
    """Returns a copy with only the named metrics, in that order. Absent ones are skipped."""
    return cast(Metrics, {name: metrics.get(name) for name in names if name in metrics})


def metrics_by_split(metrics: RunMetrics) -> dict[str, Metrics]:
    """Returns the validation metrics, and the test metrics if the run has a test split."""
    return {"valid": metrics["valid"]} | ({"test": metrics["test"]} if "test" in metrics else {})


class PairedMetrics(TypedDict):
    """Several models' metrics on the same rows."""

    metrics: list[Metrics]  # by model
    differences: list[Metrics]  # each later model's metrics minus the first model's
    value: NotRequired[str]  # the name of a slice


class ComparisonResult(PairedMetrics):
    slices: dict[str, list[PairedMetrics]]  # by feature
    tasks: NotRequired[dict[str, PairedMetrics]]


class DifferingRow(TypedDict):
    request: str | None
    row: str | None
    prediction: str  # the one that differs most: `probability`, or a task's name
    served: float
    offline: float


class ServedDifferences(TypedDict):
    rows: int
    differing: int
    largest: float
    listed: list[DifferingRow]  # the first ones


class ServedCheck(TypedDict):
    """How one model's scores in a request log compare with those that it gives offline."""

    version: str
    as_logged: ServedDifferences  # with the looked-up values that the log has
    looked_up_again: ServedDifferences | None  # None if it has none


class ComparisonReport(ComparisonResult):
    """The file that `xdeepfm compare --json` writes."""

    kind: str
    format_version: int
    models: list[str]
    rows: int
    rejected: int
    group: str | None
    served: list[ServedCheck]  # for each model, if the rows are from a request log
    warnings: list[str]


class CumulativeLoss(TypedDict):
    """How much worse one metric has become along a version's ancestry."""

    loss: float  # the sum of the versions' losses since it was last 0, less an allowance for chance
    versions: int  # the number of versions in that sum
    evidence: float  # a like sum in standard errors, which includes refused candidates


class GateMetrics(TypedDict):
    """The two models' metrics at the gate. A day's record keeps only the main ones."""

    candidate: Metrics
    current: Metrics | None  # None if the candidate would be the first version
    # By metric, such as "auc" or "like.auc". Absent unless the candidate passed on its own rows.
    losses: NotRequired[dict[str, CumulativeLoss]]
    is_cumulative: NotRequired[bool]  # True if those losses refused it


class Verdict(GateMetrics):
    """The gate's decision on a candidate."""

    auc_difference: Interval | None
    reasons: list[str]  # why the candidate is refused; empty if it passed
    is_deferred: NotRequired[bool]  # True if the only reason is that there were too few rows
    tasks: NotRequired[dict[str, PairedMetrics]]
    # Only gate.json has these two. A version's manifest has them beside its verdict.
    step: NotRequired[int]
    rows_seen: NotRequired[int]


class ColumnHealth(TypedDict, total=False):
    """One column's measures on one day."""

    missing: float  # the share of rows in which it is empty
    spelling: str  # the commonest mix of character classes in its values
    log_size: float  # the mean of log |x| over its numbers
    log_size_error: float  # the standard error of that mean
    # These compare it with an earlier day.
    known: float  # the share of its cells whose value that day also has
    drift: float  # the total variation distance between the two days' distributions
    gap: int  # the number of periods between the two


class ColumnSignal(TypedDict):
    """How well one column alone predicts a label."""

    auc: float
    r2: float


class LabelSignals(TypedDict):
    """How well each column alone predicts one label on one day."""

    rows: int
    rarer_class: int  # the number of rows in the smaller class
    columns: dict[str, ColumnSignal]


class DayHealth(TypedDict, total=False):
    """What the data checks measured on one day. It is empty if the day could not be read."""

    bytes: int
    rows: int  # an estimate if the day was sampled
    rows_read: int
    is_sampled: bool
    groups: int  # among the rows that were read
    positive_groups: float  # the share of those groups that have a positive row
    baseline_start: str  # the latest earlier period that was accepted as a lasting change
    unreadable: float  # this and the next four are shares of the rows
    positive_rate: float
    repeated: float  # rows that repeat another row of the day
    paired: float  # distinct rows that occur an even number of times
    copied: float  # rows that are also in the day before
    columns: dict[str, ColumnHealth]
    faulty_columns: dict[str, str]  # the kind of each one's fault
    signals: dict[str, LabelSignals]  # by the label's config key

    # The label signal of all columns together, as AUC - 0.5 and GAUC - 0.5. A margin is half of a
    # 95% interval.
    skill: float
    skill_margin: float
    group_skill: float
    group_skill_margin: float

    # The current model's metrics on the day.
    auc: float | None
    gauc: float | None
    logloss: float
    calibration: float
    odds_gap: float  # the log odds of the observed positive rate, less those of the predicted one
    model_skill: float  # its AUC - 0.5
    model_skill_margin: float
    model_record: float  # its AUC - 0.5 at its own gate
