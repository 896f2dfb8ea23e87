"""The keys under `retrain`."""

from dataclasses import dataclass

from xdeepfm.configs.schema.option import option


@dataclass
class Checks:
    marker: str | None = option(
        None, "A day is finished once this file, such as `_SUCCESS`, is beside its data."
    )
    least_size: float = option(
        0.7, "The fewest rows, as a share of what is usual for such a day.", least=0, most=1
    )
    label_change: float = option(
        1.5, "The largest factor between a day's positive rate and the usual one.", least=1
    )
    unknown_rise: float = option(
        0.25,
        "The largest rise in a column's share of values that the day before lacks. 1 does not "
        "look, nor for swapped columns.",
        least=0,
        most=1,
    )
    missing_rise: float = option(
        0.25, "The largest rise in a column's share of empty cells.", least=0, most=1
    )
    repeat_rise: float = option(
        0.15,
        "The largest rise in the share of rows that repeat another, of that day or the one before.",
        least=0,
        most=1,
    )
    unit_change: float | None = option(
        2.0,
        "The largest factor between a number's typical size and the usual one. Null does not look.",
        least=1,
    )
    least_skill: float = option(
        0.5,
        "How well the columns must predict the labels, as a share of the usual AUC above 0.5.",
        least=0,
        most=1,
    )
    leak_rise: float = option(
        0.1,
        "The largest rise in the share of a label's variance that one column alone explains. That "
        "column's AUC may rise by 1.5 times as much. Set to 1 to disable this check.",
        least=0,
        most=1,
    )


@dataclass
class Gate:
    auc: float = option(
        0.002,
        "How far the candidate's AUC may be below the current model's, or a first version's "
        "interval below 0.5.",
    )
    logloss: float = option(0.002, "How far its logloss may be above.")
    gauc: float | None = option(None, "How far its GAUC may be below. Null does not look.")
    ndcg: float | None = option(None, "The same for NDCG.")
    mrr: float | None = option(None, "The same for MRR.")
    hit_rate: float | None = option(None, "The same for the hit rate.")
    rmse: float = option(0.01, "The share by which a regression task's RMSE may be above.")
    calibration: float = option(
        0.1, "How far its predicted over observed positives may be from 1, beyond chance.", least=0
    )
    rows: int = option(
        2_000_000, "About the most rows that the gate and the checks score.", least=100
    )


@dataclass
class Retrain:
    window: int = option(
        1, "The days that a run may train on, ending at the date.", least=1, most=1000
    )
    repeat_days: bool = option(
        False, "Whether a warm start trains again on the window's rows that its parent has learned."
    )
    warm_steps: int | None = option(
        256,
        "A warm start trains one epoch, and more if they fit in this many steps. Null trains as a "
        "cold start does.",
        least=1,
    )
    warm_gain: float = option(0.02, "Its `train.least_gain`, for those further epochs.", least=0)
    on_change: str = option(
        "refuse",
        "When a changed feature or architecture rules out a warm start.",
        choices=("refuse", "cold"),
    )
    rebuild_days: int | None = option(
        None,
        "Start cold, with new vocabularies, this many days after the last cold start.",
        least=1,
    )
    growth: float = option(
        0.5,
        "A vocabulary grows by at most this share in a run, or by `least_growth` values.",
        least=0,
    )
    least_growth: int = option(10_000, "Lets a small vocabulary grow.", least=0)
    half_life_days: int | None = option(
        30,
        "Counts of values, and AdaGrad's sums, halve in this many days of data. Null keeps them.",
        least=1,
    )
    evict_days: int | None = option(
        60, "A value loses its id after this many days of data without it. Null never.", least=1
    )
    keep: int = option(7, "Versions kept, besides the current one and its parent.", least=1)
    keep_days: int = option(90, "Days whose records and logs are kept, or the window.", least=28)
    allow: list[str] = option([], "Classes of earlier versions that may run, besides `model.name`.")
    checks: Checks = option(Checks(), "")
    gate: Gate = option(Gate(), "")
