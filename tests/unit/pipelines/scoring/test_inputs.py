"""A labelled row with no time is not scored with aggregates that hold its own outcome."""

import numpy as np
import pyarrow as pa
import pytest
from support import config_of

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.lookups.plan import LookupPlan
from xdeepfm.pipelines.readers.records import Records
from xdeepfm.pipelines.scoring.inputs import ModelInputs

NOON = "2026-03-01T12:00"


def rejected(aggregate, **columns):
    data = {"time": "at", "aggregates": {"x": {"by": "item", "window": "1h", **aggregate}}}
    config = config_of(data=data, features={"x": {"kind": "numeric"}}, tasks={"like": {}})
    count = len(next(iter(columns.values())))
    records = Records({name: pa.array(c) for name, c in columns.items()}, np.arange(count), count)
    inputs = ModelInputs(config.data, config.features, config.tasks, LookupPlan(config.data, {}))
    inputs.reject_label_leaks(records, "rows.csv")
    return list(records.problems)


@pytest.mark.parametrize("aggregate", [{"kind": "rate"}, {"where": "label"}, {"where": "like"}])
def test_past_rows_need_their_time(aggregate):
    for columns in ({"label": [1, 0]}, {"like": ["0", ""]}, {"label": [1, 0], "at": ["", None]}):
        with pytest.raises(UserError, match=r"rows.csv has rows with a label and no 'at'"):
            rejected(aggregate, **columns)
    assert rejected(aggregate, label=["1", "0", "", "0"], at=[NOON, "", "", "NaT"]) == [1, 3]


def test_rows_that_cannot_see_their_own_outcomes_are_scored():
    assert rejected({"kind": "rate"}, item=["a"]) == []
    assert rejected({"kind": "rate"}, label=["", "?", None]) == []
    assert rejected({"kind": "rate"}, label=[1], x=[0.25]) == []
    assert rejected({"kind": "count"}, label=[1]) == []
