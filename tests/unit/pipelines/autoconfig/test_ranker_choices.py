"""`init` proposes `data.position` for the position in a slate, and for nothing else."""

import numpy as np
import pandas as pd
import pytest

import xdeepfm

ROWS = 1600
REQUEST, SLOT = np.divmod(np.arange(ROWS), 4)
DRAW = np.random.default_rng(0)
USER, ITEM = DRAW.integers(60, size=ROWS // 4)[REQUEST], DRAW.integers(50, size=ROWS)
LOG = pd.DataFrame({"click": DRAW.random(ROWS) < 0.5 / (1 + SLOT), "request_id": REQUEST})
LOG = LOG.assign(user_id=USER, item_id=ITEM)
JOBS = np.array(["nurse", "cook", "pilot", "clerk", "judge"])


@pytest.mark.parametrize(
    ("name", "cells", "has_requests"),
    [
        ("x", SLOT, True),
        ("slot", np.array(["hero", "upper", "lower", "footer"])[SLOT], True),
        ("position", 10 + 2 * SLOT, True),
        ("Display Position", 1 + SLOT, False),
        ("position", np.array(["top", "left", "right", "bottom"])[SLOT], False),
    ],
)
def test_a_position_in_a_slate(init, name, cells, has_requests):
    log = LOG if has_requests else LOG.drop(columns="request_id")
    config, _ = init(log.assign(**{name: cells}))
    assert config.data.position == name and set(config.features) == {"user_id", "item_id"}
    assert xdeepfm.preprocess(config).rows["written"] == ROWS


@pytest.mark.parametrize(
    "cells",
    [JOBS[DRAW.integers(5, size=ROWS)], JOBS[ITEM % 5], 1 + USER % 5, 1 + ITEM % 5, REQUEST % 3],
    ids=["titles", "the items' titles", "the users' codes", "the items' codes", "the page's"],
)
def test_another_kind_of_position_is_a_feature(init, cells):
    config, _ = init(LOG.assign(position=cells))
    assert config.data.position is None and "position" in config.features


def test_a_table_of_positions_is_not_joined(init):
    slots = pd.DataFrame({"slot": range(4), "style": list("aabc")})
    config, _ = init(LOG.assign(slot=SLOT), slots=slots)
    assert config.data.position == "slot" and not config.data.joins


def test_a_name_alone_decides_nothing(init):
    log = LOG.assign(position=np.random.default_rng(1).integers(5, size=ROWS))
    config, text = init(log)
    assert config.data.position is None and "data.position=position if it is one" in text
    assert init(log, "data.position=Position")[0].data.position == "position"
    assert "position" in init(log, "data.position=null")[0].features
