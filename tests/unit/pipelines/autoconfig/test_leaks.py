"""`init` leaves out outcomes and the old ranker's choices, and keeps what is known beforehand."""

import numpy as np
import pandas as pd
import pytest
import yaml

from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.autoconfig.inference import infer_config
from xdeepfm.pipelines.preprocess.demo_log import click_log

ROWS = 4000
SPELLINGS = {
    "plain": str,
    "upper": str.upper,
    "camel": lambda name: name.title().replace("_", ""),
    "spaced": lambda name: name.title().replace("_", " "),
    "joined": lambda name: name.upper().replace("_", ""),
}


def infer(frame, tmp_path, spell=str):
    """Returns the columns that features read, and the reason for each other, by plain name."""
    plain = {spell(name): name for name in frame}
    frame.set_axis(list(plain), axis=1).to_csv(tmp_path / "a.csv", index=False)
    text = infer_config(str(tmp_path / "a.csv"), Data(label=next(iter(plain))))
    read = {each.get("column", name) for name, each in yaml.safe_load(text)["features"].items()}
    notes = (line[5:].split("': ", 1) for line in text.splitlines() if line.startswith("#   '"))
    return {plain[name] for name in read & plain.keys()}, {plain[n]: why for n, why in notes}


def nameless(frame):
    return lambda name: f"c{list(frame).index(name)}"


def videos():
    """A log with KuaiRand's columns, where a click is a play of 7 seconds or of the whole video."""
    draw = np.random.default_rng(0)
    user, video, tab = (draw.integers(size, size=ROWS) for size in (150, 200, 5))
    duration = draw.lognormal(10, 1, 200).astype(int)[video]
    interest = draw.normal(0, 0.5, 150)[user] + draw.normal(0, 0.5, 200)[video] + 0.1 * tab
    play = np.exp(8.3 + interest + draw.normal(size=ROWS)).astype(int)

    def event(rate):
        return draw.random(ROWS) < rate * np.minimum(play / 10_000, 4) ** 1.5

    honest = {
        "user_id": user,
        "video_id": video,
        "tab": tab,
        "duration_ms": duration,
        "is_rand": draw.random(ROWS) < 0.1,
        "is_video_author": user % 5 == 0,
        "follow_user_num": draw.lognormal(4, 1, 150).astype(int)[user],
        "like_cnt": draw.lognormal(6, 1, 200).astype(int)[video],
    }
    outcomes = {"play_time_ms": play, "long_view": play >= np.minimum(duration, 18_000)}
    outcomes |= {name: event(0.04) for name in ("is_like", "is_comment", "is_profile_enter")}
    outcomes["comment_stay_time"] = outcomes["is_comment"] * draw.integers(500, 9000, ROWS)
    outcomes["profile_stay_time"] = outcomes["is_profile_enter"] * draw.integers(500, 9000, ROWS)
    # Nothing in the data shows that these are outcomes.
    unrelated = {n: draw.random(ROWS) < 0.01 for n in ("is_follow", "is_forward", "is_hate")}
    label = {"is_click": play >= np.minimum(duration, 7000)}
    return pd.DataFrame(label | honest | outcomes | unrelated).astype(int), honest, unrelated


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_video_logs_other_outcomes_in_any_spelling(tmp_path, spelling):
    frame, honest, _ = videos()
    kept, reasons = infer(frame, tmp_path, SPELLINGS[spelling])
    assert kept == set(honest) and set(reasons) == set(frame) - {"is_click", *honest}


def test_a_video_logs_other_outcomes_by_the_data_alone(tmp_path):
    frame, honest, unrelated = videos()
    assert infer(frame, tmp_path, nameless(frame))[0] == {*honest, *unrelated}


def slates():
    """A log of slates of four, which the old ranker sorted by its score."""
    draw = np.random.default_rng(0)
    request, position = np.divmod(np.arange(ROWS), 4)
    chances = draw.dirichlet([2] * 30)
    item = draw.choice(30, ROWS, p=chances)
    frame = {
        "click": draw.random(ROWS) < 0.4 / (1 + position),
        "timestamp": 1_700_000_000 + 9 * request,
        "item_id": item,
        "user_feature_0": draw.choice(list("abcd"), ROWS // 4)[request],
        "user_item_affinity_0": draw.random(ROWS).round(3),
        "review_score": draw.random(30).round(2)[item],
        "rank": draw.permutation(30)[item],  # in sales
        "banner_pos": draw.integers(3, size=ROWS),
        "position": 1 + position,
        "propensity_score": chances[item],
        "model_score": -np.sort(draw.normal(size=(ROWS // 4, 4))).ravel(),
    }
    return pd.DataFrame(frame).sample(frac=1, random_state=0)


@pytest.mark.parametrize("spelling", [*SPELLINGS, None])
def test_what_the_old_ranker_chose(tmp_path, spelling):
    frame = slates()
    if spelling:  # a time that no two rows share leaves only the names to go by
        frame["timestamp"] = 1_700_000_000 + 3 * np.arange(ROWS)
    kept, reasons = infer(frame, tmp_path, SPELLINGS[spelling] if spelling else nameless(frame))
    chosen = {"position", "propensity_score", "model_score"}
    assert {name for name, reason in reasons.items() if "old ranker" in reason} == chosen
    assert kept - {"timestamp"} == set(frame) - {"click", "timestamp", *chosen}


def test_the_demos_slot_is_a_feature_and_its_true_probability_is_none(tmp_path):
    frame = click_log(ROWS).to_pandas()
    assert set(infer(frame, tmp_path)[1]) == {"true_probability"}


def pairs(draw):
    label, before = draw.random(ROWS) < 0.3, draw.integers(0, 90_000, ROWS)
    first, second, third = draw.integers(2, size=(3, ROWS))
    length, shown = draw.lognormal(10, 2, ROWS), draw.integers(500, size=ROWS)
    watched = length * draw.uniform(0.5 * label, 0.5 + 0.5 * label)
    return {
        "difference": (label, {"x": before, "y": before + label}),
        "ratio": (label, {"x": length, "y": watched}),
        "equality": (label, {"x": shown, "y": np.where(label, shown, draw.permutation(shown))}),
        "either but not both": (first != second, {"x": first, "y": second}),
        "three flags": ((first + second + third) % 2 == 0, {"x": first, "y": second, "z": third}),
        "a balance": (label, {"x": before, "y": shown * 99, "z": before + shown * 99 - label}),
    }


@pytest.mark.parametrize("case", pairs(np.random.default_rng(0)))
def test_columns_that_give_the_label_away_only_together(tmp_path, case):
    draw = np.random.default_rng(1)
    label, together = pairs(draw)[case]
    honest = {"a": label + draw.normal(size=ROWS), "b": draw.choice(list("abc"), ROWS)}
    kept, reasons = infer(pd.DataFrame({"label": label} | together | honest), tmp_path)
    assert kept == set(honest) and all("together with" in reasons[name] for name in together)


def test_of_two_such_columns_the_items_own_stays(tmp_path):
    draw = np.random.default_rng(0)
    item, label = draw.integers(200, size=ROWS), draw.random(ROWS) < 0.3
    length = draw.lognormal(10, 2, 200)[item]
    watched = length * draw.uniform(0.5 * label, 0.5 + 0.5 * label)
    frame = pd.DataFrame({"label": label, "item": item, "x": length, "y": watched})
    assert infer(frame, tmp_path)[0] == {"item", "x"}


def test_strong_honest_features_stay(tmp_path):
    draw = np.random.default_rng(0)
    label = draw.random(ROWS) < 0.3
    honest = {name: 1.9 * label + draw.normal(size=ROWS) for name in "abc"}
    assert infer(pd.DataFrame({"label": label} | honest), tmp_path)[0] == set(honest)
