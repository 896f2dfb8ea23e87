"""Which of the label's values are positive."""

from collections import Counter

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.features.cells import ColumnContext, single, to_text
from xdeepfm.pipelines.features.classes import ClassCounts
from xdeepfm.pipelines.features.labels import canonical, check_binary, to_labels
from xdeepfm.pipelines.readers.records import Problems, Records
from xdeepfm.pipelines.readers.text_types import NOT_AVAILABLE


def choose_classes(column: pa.Array, data: Data) -> str:
    """Sets `data.positive` or `data.negative` where the label needs it, and says how it chose."""
    source = ColumnContext(data.label, data, Problems())
    to_labels(column, source)
    counts = _value_counts(column, data.label)
    missing = len(column) - counts.total()
    unreadable = len(source.problems) - missing
    if data.positive:
        if len(counts) > 2:
            positive = canonical(data.positive[0])
            data.negative = [value for value, _ in counts.most_common(100) if value != positive]
    elif data.threshold is None and unreadable > 0.01 * len(column):
        if len(counts) != 2:
            raise UserError(
                f"The label {data.label!r} is not binary: it holds {_commonest(counts)}. "
                "Add --positive VALUE or --threshold X."
            )
        rarer, _ = counts.most_common()[1]
        data.positive = [rarer]
        return f"the rarer of {_commonest(counts)}"
    return ""


def read_labels(column: pa.Array, data: Data) -> tuple[np.ndarray, np.ndarray]:
    """The labels that can be read, and a mask of their rows."""
    source = ColumnContext(data.label, data, Problems())
    labels, negatives = to_labels(column, source)
    check_binary(negatives, data)
    readable = np.ones(len(labels), bool)
    readable[list(source.problems)] = False
    labels = labels[readable]
    if labels.all() or not labels.any():
        values = _commonest(_value_counts(column, data.label)) or "nothing"
        raise UserError(f"The label {data.label!r} has one class in the sample: it holds {values}.")
    records = Records({data.label: column}, np.arange(len(column)), len(column), source.problems)
    if excess := ClassCounts.of(records, data, {}).excess(data.max_rejected):
        raise UserError(f"{excess}. Add --positive VALUE or --threshold X.")
    return labels, readable


def _value_counts(column: pa.Array, name: str) -> Counter[str]:
    text = to_text(single(column, ColumnContext(name, Data(), Problems()))[0], name)
    values = map(canonical, text.values.take(text.index[text.index >= 0]).to_pylist())
    return Counter(value for value in values if value not in NOT_AVAILABLE)


def _commonest(counts: Counter[str]) -> str:
    values = [repr(value[:30]) for value, _ in counts.most_common(6)]
    if len(counts) > len(values):
        values.append("...")
    return ", ".join(values)
