"""`init` turns further labels into tasks."""

import numpy as np
import pandas as pd
import pytest

import xdeepfm

ROWS = 1900


def outcomes():
    draw = np.random.default_rng(0)
    click = draw.random(ROWS) < 0.5
    like = click & (draw.random(ROWS) < 0.4)
    return pd.DataFrame(
        {
            "click": click.astype(int),
            "tab": draw.choice(list("abc"), ROWS),
            "tip": like * (draw.random(ROWS) < 0.5) * draw.integers(1, 90, ROWS),
            "Was Liked": np.where(like, "yes", np.where(click, "no", "")),
            "hid": np.where(draw.random(ROWS) < 0.2, "hidden", "kept"),
            "seen_ms": draw.lognormal(8, 1, ROWS).round(),
            "mood": draw.choice(["glad", "sad", "calm"], ROWS),
        }
    )


def test_kinds_conditions_and_their_order(init):
    log = outcomes()
    log["x"] = log.seen_ms / 1000
    log["y"] = np.where(log.hid == "hidden", 1 + log.index % 5, 0)
    labels = [f"--label={name}" for name in ("tip", "was liked", "hid", "seen_ms")]
    config, text = init(log, *labels)
    assert {name: (task.kind, task.given) for name, task in config.tasks.items()} == {
        "was_liked": ("binary", "click"),
        "hid": ("binary", None),
        "seen_ms": ("regression", None),
        "tip": ("regression", "was_liked"),
    }
    assert config.tasks["hid"].positive == ["hidden"]
    assert set(config.features) == {"tab", "mood"}
    assert "'x': for 'seen_ms', it gives away" in text
    assert xdeepfm.preprocess(config).rows["written"] == ROWS


def test_an_attribute_that_a_task_needs_stays(init):
    log = outcomes().assign(user_id=np.random.default_rng(1).integers(60, size=ROWS))
    log["member"] = log.user_id % 2
    log["saved"] = log.member * (log.index % 5 == 0)
    assert "member" in init(log, "--label=saved")[0].features


def test_what_is_declared_is_kept(init):
    words = ["--label=mood", "tasks.mood.positive=glad", "--label=tip", "tasks.tip.given=null"]
    config, _ = init(outcomes(), *words, "tasks.long={label: seen_ms, threshold: 3000}")
    assert sorted(config.tasks["mood"].negative) == ["calm", "sad"]
    assert config.tasks["tip"].given is None and config.tasks["long"].is_binary
    assert not {"mood", "tip", "seen_ms"} & set(config.features)


def test_an_outcome_with_exceptions_has_no_condition(init):
    log = outcomes()
    log["saved"] = (log["Was Liked"] == "yes") | (log.index % 80 == 0)
    config, text = init(log, "--label=saved")
    exceptions = (log.click[log.saved] == 0).mean()
    assert config.tasks["saved"].given is None
    assert f"{exceptions:.1%} of its events come without 'click'" in text


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("mood", "tasks.mood.positive=VALUE"),
        ("vote", "tasks.vote.kind=regression"),
        ("only", "An empty cell is an unknown label"),
        ("moood", "Did you mean 'mood'"),
        ("click", "given twice"),
    ],
)
def test_a_label_that_needs_explaining(init, label, message):
    log = outcomes().assign(vote=lambda rows: rows.index % 3 - 1)
    assert message in init(
        log.assign(only=log.click.where(log.vote > 0).replace(0, None)), "--label", label
    )
