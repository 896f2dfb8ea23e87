"""The keys under `retrain.checks` and `retrain.gate`."""

from dataclasses import dataclass

from xdeepfm.configs.schema.option import option


@dataclass
class Checks:
    marker: str | None = option(
        None,
        "If set, a period counts as complete only once a file of this name, such as `_SUCCESS`, "
        "lies beside its data.",
    )
    least_size: float = option(
        0.7,
        "The minimum number of rows, as a share of the usual number for such a period.",
        least=0,
        most=1,
    )
    label_change: float = option(
        1.2,
        "The factor by which the odds of a positive label may always fall below the usual odds. "
        "They may rise by its cube. The limits are wider if the log is small or varies much.",
        least=1,
    )
    unknown_rise: float = option(
        0.25,
        "The largest allowed rise in a column's share of values that did not occur in the "
        "period before. Set to 1 to disable this check and the swapped-column check.",
        least=0,
        most=1,
    )
    missing_rise: float = option(
        0.25, "The largest allowed rise in a column's share of empty cells.", least=0, most=1
    )
    repeat_rise: float = option(
        0.03,
        "The rise that is always allowed in the share of rows that duplicate another row of that "
        "period or the one before. The limit is wider if the log is small or varies much.",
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
        "How far the candidate's AUC may be below the current model's, at once or added up over "
        "versions. As with the next six keys, a loss that could be chance is allowed too, and a "
        "negative limit demands a gain. For a first version, it is how far the AUC's interval may "
        "be below 0.5.",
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
