"""Configs whose joins or aggregates cannot work."""

import pytest
from rigs import shop

from xdeepfm import UserError


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.time=null", "as_of needs data.time"),
        ("data.refresh=10", "Give a number and a unit"),
        ("data.aggregates.views.window=null", "views.window is not set"),
        ("data.aggregates.age.window=1h", "does not apply to `age`"),
        ("data.aggregates.views.by=clicked", "cannot be the label"),
        ("data.aggregates.views.by=age", "reads 'age', which data.aggregates.age makes"),
        ("features.views.kind=multi", "give it `kind: numeric`"),
        ("data.joins.prices={format: parquet, separator: x}", "prices.separator does not apply"),
        ("data.joins.other=null", "data.joins.other is empty"),
        ("train.hide_features=price", "no vocabulary of ids"),
    ],
)
def test_a_config_that_cannot_work_is_refused(override, message):
    with pytest.raises(UserError, match=message):
        shop.config("logs", "run", override)
