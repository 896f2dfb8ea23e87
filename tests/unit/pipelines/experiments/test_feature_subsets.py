"""What leaves a config with its features, and what stays."""

import pytest
import yaml

from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.experiments import feature_subsets as subsets

JOINED = {"items": ["seller", "price"], "sellers": ["country"], "users": ["age"]}
TREE = {
    "data": {
        "train": "log.csv",
        "time": "at",
        "missing": ["\\${none}"],
        "joins": {
            "items": {"url": "items.csv", "key": "item"},
            "sellers": {"url": "sellers.csv", "key": "seller"},
            "users": {"url": "users.csv", "key": "user"},
        },
        "aggregates": {
            "spent": {"kind": "sum", "of": "price", "by": "user", "window": "1d"},
            "views": {"by": "item", "window": "1d"},
        },
    },
    "features": {
        "user": {},
        "item": {},
        "age": {"kind": "numeric"},
        "country": {},
        "spent": {"kind": "numeric"},
        "views": {"kind": "numeric"},
        "history": {"kind": "sequence", "target": "item"},
        "friend": {"share": "user"},
        "both": {"kind": "cross", "of": ["friend", "age"]},
    },
    "tasks": {"like": {}},
    "model": {"cin": {"fields": ["user", "item", "country"]}},
    "train": {"hide_features": ["country", "item"], "deep": {"features": {"country": {"lr": 1}}}},
    "report": {"slices": ["views"]},
    "storage": {"s3": {"secret": "hunter2"}},
}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["item", "views", "country"], ["country"]),
        (["user", "friend", "age"], []),
        (["user", "friend", "both", "item", "history"], None),
    ],
)
def test_a_feature_stays_while_another_or_a_slice_depends_on_it(names, expected):
    assert subsets.removable(load_config(TREE), names) == (names if expected is None else expected)


@pytest.mark.parametrize(
    ("names", "lookups"),
    [
        (["spent"], ["items", "sellers", "users", "views"]),  # `sellers` takes its key from `items`
        (["country"], ["items", "users", "spent", "views"]),  # `spent` sums a column of `items`
        (["country", "spent", "age", "both"], ["views"]),
    ],
)
def test_the_lookups_that_nothing_reads_go_too(names, lookups):
    data = subsets.without_features(load_config(TREE), names, JOINED).data
    assert [*data.joins, *data.aggregates] == lookups


def test_the_text_has_the_users_keys_and_no_trace_of_a_dropped_feature():
    config = subsets.without_features(load_config(TREE), ["country"], JOINED)
    text = subsets.config_text(config)
    tree = yaml.safe_load(text)
    assert "country" not in text and "hunter2" not in text and "storage.s3.secret" in text
    assert tree["model"] == {"cin": {"fields": ["user", "item"]}}
    assert tree["train"] == {"hide_features": ["item"]}
    assert load_config(tree | {"storage": TREE["storage"]}) == config
