"""The keys under `retrain`."""

from dataclasses import dataclass

from xdeepfm.configs.schema.option import option


@dataclass
class Checks:
    marker: str | None = option(
        None,
        "If set, a day counts as complete only once a file of this name, such as `_SUCCESS`, lies "
        "beside its data.",
    )
    least_size: float = option(
        0.7,
        "The minimum number of rows, as a share of the usual number for such a day.",
        least=0,
        most=1,
    )
    label_change: float = option(
        1.5, "The largest allowed factor between a day's positive rate and the usual rate.", least=1
    )
    unknown_rise: float = option(
        0.25,
        "The largest allowed rise in a column's share of values that did not occur the day "
        "before. Set to 1 to disable this check and the swapped-column check.",
        least=0,
        most=1,
    )
    missing_rise: float = option(
        0.25, "The largest allowed rise in a column's share of empty cells.", least=0, most=1
    )
    repeat_rise: float = option(
        0.15,
        "The largest allowed rise in the share of rows that duplicate another row of that day or "
        "the day before.",
        least=0,
        most=1,
    )
    unit_change: float | None = option(
        2.0,
        "The largest allowed factor between a numeric column's typical magnitude and its usual "
        "magnitude. Set to null to disable this check.",
        least=1,
    )
    least_skill: float = option(
        0.5,
        "How well the columns must predict the labels: the minimum AUC above 0.5, as a share of "
        "the usual AUC above 0.5.",
        least=0,
        most=1,
    )
    leak_rise: float = option(
        0.1,
        "The largest allowed rise in the share of a label's variance that one column alone "
        "explains. That column's AUC may rise by 1.5 times as much. Set to 1 to disable this "
        "check.",
        least=0,
        most=1,
    )


@dataclass
class Gate:
    auc: float = option(
        0.002,
        "How far the candidate's AUC may be below the current model's. For a first version, it is "
        "how far the AUC's interval may be below 0.5.",
    )
    logloss: float = option(
        0.002, "How far the candidate's logloss may be above the current model's."
    )
    gauc: float | None = option(
        None,
        "How far the candidate's GAUC may be below the current model's. If null, GAUC is not "
        "checked.",
    )
    ndcg: float | None = option(
        None,
        "How far the candidate's NDCG may be below the current model's. If null, NDCG is not "
        "checked.",
    )
    mrr: float | None = option(
        None,
        "How far the candidate's MRR may be below the current model's. If null, MRR is not "
        "checked.",
    )
    hit_rate: float | None = option(
        None,
        "How far the candidate's hit rate may be below the current model's. If null, the hit rate "
        "is not checked.",
    )
    rmse: float = option(
        0.01, "The share by which a regression task's RMSE may be above the current model's."
    )
    calibration: float = option(
        0.1,
        "How far the candidate's ratio of predicted to observed positives may be from 1, beyond "
        "what chance explains.",
        least=0,
    )
    rows: int = option(
        2_000_000,
        "The approximate maximum number of rows that the gate and the checks score.",
        least=100,
    )


@dataclass
class Retrain:
    window: int = option(
        1, "The number of days that a run may train on, ending at its date.", least=1, most=1000
    )
    repeat_days: bool = option(
        False,
        "Whether a warm start trains again on rows in the window that its parent has already "
        "learned.",
    )
    warm_steps: int | None = option(
        256,
        "A warm start trains for one epoch, and for more epochs if they fit in this many steps. "
        "If null, it trains as long as a cold start.",
        least=1,
    )
    warm_gain: float = option(
        0.02, "The value of `train.least_gain` during a warm start's further epochs.", least=0
    )
    on_change: str = option(
        "refuse",
        "What happens when a changed feature or architecture rules out a warm start.",
        choices=("refuse", "cold"),
    )
    rebuild_days: int | None = option(
        None,
        "If set, a run starts cold, with new vocabularies, this many days after the last cold "
        "start.",
        least=1,
    )
    growth: float = option(
        0.5,
        "In one run, a vocabulary may grow by this share of its size, or by `least_growth` values "
        "if that is more.",
        least=0,
    )
    least_growth: int = option(
        10_000,
        "The number of values by which even a small vocabulary may grow in one run.",
        least=0,
    )
    half_life_days: int | None = option(
        30,
        "The counts of values, and AdaGrad's sums, halve over this many days of data. If null, "
        "they do not decay.",
        least=1,
    )
    evict_days: int | None = option(
        60,
        "A value loses its id after this many days of data in which it does not occur. If null, "
        "no value is evicted.",
        least=1,
    )
    keep: int = option(
        7,
        "The number of versions that are kept in addition to the current version and its parent.",
        least=1,
    )
    keep_days: int = option(
        90,
        "The number of days whose records and logs are kept. They are always kept for the whole "
        "window.",
        least=28,
    )
    allow: list[str] = option(
        [],
        "The model classes of earlier versions that may be imported, in addition to `model.name`.",
    )
    checks: Checks = option(Checks())
    gate: Gate = option(Gate())
