"""The keys under `retrain`."""

from dataclasses import dataclass

from xdeepfm.configs.schema.option import option


@dataclass
class Checks:
    marker: str | None = option(
        None, "A day is finished once this file, such as `_SUCCESS`, is beside its data."
    )
    least_size: float = option(
        0.5, "The fewest bytes, as a share of the recent days' median.", least=0, most=1
    )
    label_change: float = option(
        1.5, "The largest factor between a day's positive rate and that median.", least=1
    )
    unknown_rise: float = option(
        0.25, "The largest rise in a feature's share of unknown values.", least=0, most=1
    )
    least_skill: float = option(
        0.5,
        "The share of its recorded AUC above 0.5 that the current model must keep.",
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
    window: int = option(1, "Days trained on, ending at the date.", least=1, most=1000)
    on_change: str = option(
        "refuse",
        "When the features or the architecture rule out a warm start.",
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
    keep: int = option(7, "Versions kept, besides the current one and its parent.", least=1)
    allow: list[str] = option([], "Classes of earlier versions that may run, besides `model.name`.")
    checks: Checks = option(Checks(), "")
    gate: Gate = option(Gate(), "")
