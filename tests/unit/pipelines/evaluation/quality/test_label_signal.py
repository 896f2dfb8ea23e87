import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from xdeepfm.pipelines.evaluation.quality.label_signal import (
    CodedColumn,
    column_signal,
    held_out_effects,
    label_signal,
)


@pytest.mark.parametrize("seed", range(5))
def test_effects_equal_their_formula_in_loops(seed):
    draw = np.random.default_rng(seed)
    bags = [draw.integers(90, 96, draw.integers(4)).tolist() for _ in range(60)]
    labels, half = draw.random((2, 60)) < 0.4
    ids = np.array([value for bag in bags for value in bag])
    column = CodedColumn.of_ids(ids, np.array(list(map(len, bags))))

    bags = [bag or ["empty"] for bag in bags]

    def effect(value, row):
        others = [at for at in np.flatnonzero(half != half[row]) for v in bags[at] if v == value]
        return sum(labels[at] - labels.mean() for at in others) / (len(others) + 2)

    expected = [sum(effect(value, row) for value in bag) for row, bag in enumerate(bags)]
    assert held_out_effects(column, labels, half, prior=2) == pytest.approx(expected)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_number_scores_by_its_order_either_way(sign):
    draw = np.random.default_rng(0)
    labels = draw.random(3000) < 0.3
    numbers = draw.normal(size=3000) + 2 * labels
    signal = label_signal(CodedColumn.of_numbers(sign * numbers), labels)
    assert signal.auc == pytest.approx(roc_auc_score(labels, numbers))


def test_a_middle_range_and_a_missing_number_predict_but_a_row_id_does_not():
    numbers = np.random.default_rng(0).random(3000)
    labels = np.abs(numbers - 0.5) < 0.25
    for leaking in (numbers, np.where(labels, np.nan, numbers)):
        signal = label_signal(CodedColumn.of_numbers(leaking), labels)
        assert signal.auc > 0.99 and signal.r2 > 0.9
    signal = label_signal(CodedColumn.of_ids(np.arange(3000)), labels)
    assert (signal.auc, signal.r2) == (0.5, 0)


def test_a_column_is_as_strong_as_its_best_coding():
    labels = np.arange(3000) % 2 == 0
    codings = [CodedColumn.of_ids(np.arange(3000)), CodedColumn.of_numbers(labels.astype(float))]
    assert column_signal(codings, labels).auc == 1
    assert column_signal(codings[:1], labels).auc == column_signal([], labels).auc == 0.5
