"""`init` finds how side tables join the log, and judges their columns like the log's own."""

import numpy as np
import pandas as pd
import pytest

import xdeepfm
from xdeepfm.pipelines.autoconfig import sampling

ROWS, USERS, VIDEOS, START = 1900, 90, 160, 1_700_000_000


def frames():
    draw = np.random.default_rng(0)
    user, video = 1 + draw.integers(USERS, size=ROWS), 1 + draw.integers(VIDEOS, size=ROWS)
    quality = draw.uniform(0.1, 0.7, VIDEOS + 1)
    log = {"click": (draw.random(ROWS) < quality[video]).astype(int), "user_id": user}
    log |= {"video_id": video, "shown_at": START + 900 * np.arange(ROWS)}
    users = {"user_id": 1 + np.arange(USERS), "country": draw.choice(list("abcd"), USERS)}
    videos = {"video_id": 1 + np.arange(VIDEOS), "topic": draw.choice(list("wxyz"), VIDEOS)}
    videos["quality"] = quality[1:].round(3)
    return pd.DataFrame(log), pd.DataFrame(users), pd.DataFrame(videos)


def keys_of(config):
    return {name: (join.key, join.table_key) for name, join in config.data.joins.items()}


def test_keys_match_rates_clashes_and_a_key_from_another_join(init):
    log, users, videos = frames()
    users = users.rename(columns={"user_id": "id"})[:70]
    videos = videos.assign(author_id=videos.video_id % 25, country=videos.topic + "!")
    videos["title"] = "No. " + videos.video_id.astype(str)
    videos["fans"] = np.random.default_rng(1).lognormal(9, 1, VIDEOS).astype(int)
    authors = pd.DataFrame({"authorId": range(25), "tier": list("abcde") * 5})
    config, text = init(log, authors=authors, users=users, videos=videos)
    assert list(keys_of(config).items()) == [
        ("users", (["user_id"], ["id"])),
        ("videos", (["video_id"], None)),
        ("authors", (["videos__author_id"], ["authorId"])),
    ]
    assert f"users:  # {log.user_id.isin(users.id).mean():.1%} of the sample's rows" in text
    assert {"country", "videos__country", "tier"} <= set(config.features)
    assert "videos__title" not in config.features and "by its values" not in text
    assert config.features["videos__fans"].kind == "numeric"
    assert xdeepfm.preprocess(config).rows["written"] == ROWS


def test_with_no_names_the_ids_that_span_the_table_are_its_key(init):
    log, users, videos = frames()
    config, text = init(log, header=False, a=users, b=videos[["topic", "video_id", "quality"]])
    assert keys_of(config) == {"a": (["c2"], ["c1"]), "b": (["c3"], ["c2"])}
    assert text.count("found by its values") == 2
    assert xdeepfm.preprocess(config).rows["written"] == ROWS


def test_two_columns_that_fit_are_not_guessed_between(init):
    log, users, _ = frames()
    log = log.assign(seller=log.user_id[::-1].to_numpy()).rename(columns={"user_id": "buyer"})
    error = init(log, people=users)
    assert all(word in error for word in ("'buyer'", "'seller'", "data.joins.people.key="))
    config, _ = init(log, "data.joins.people.key=seller", people=users)
    assert keys_of(config) == {"people": (["seller"], ["user_id"])}


def test_a_history_gets_as_of_and_no_later_row(init):
    log, _, videos = frames()
    draw = np.random.default_rng(1)
    prices = pd.concat([videos[["video_id"]]] * 3, ignore_index=True)
    prices["updated_at"] = START + 900 * draw.permutation(ROWS)[: len(prices)]
    prices["price"] = draw.uniform(1, 9, len(prices)).round(2)
    config, text = init(log, prices=prices)
    assert config.data.joins["prices"].as_of == "updated_at" and "price" in config.features
    first = log.video_id.map(prices.groupby("video_id").updated_at.min())
    assert f"{(first <= log.shown_at).mean():.1%} of the sample's rows have a match" in text
    assert xdeepfm.preprocess(config).rows["written"] == ROWS
    assert "data.time=COLUMN" in init(log.drop(columns="shown_at"), prices=prices)
    assert "as_of=COLUMN" in init(
        log,
        prices=prices.assign(seen_at=prices.updated_at + 5).rename(
            columns={"updated_at": "made_at"}
        ),
    )


def test_a_key_of_two_columns(init):
    log, users, videos = frames()
    tastes = users[["user_id"]].merge(pd.DataFrame({"topic": list("wxyz")}), how="cross")
    tastes["affinity"] = np.random.default_rng(1).random(len(tastes)).round(3)
    config, _ = init(log, videos=videos, tastes=tastes)
    assert keys_of(config)["tastes"] == (["user_id", "topic"], None)


def test_a_table_larger_than_the_sample_is_matched_in_full(init, monkeypatch):
    log, _, _ = frames()
    monkeypatch.setattr(sampling, "SAMPLE_BYTES", 60_000)
    users = pd.DataFrame({"user_id": np.random.default_rng(0).permutation(30_000)})
    _, text = init(log, users=users.assign(country=users.user_id % 4))
    assert "100.0% of the sample's rows have a match" in text


def test_joined_columns_that_leak(init):
    log, _, videos = frames()
    by_video = log.groupby("video_id").click
    totals = videos.assign(
        x=videos.video_id.map(by_video.mean()).round(3),
        y=videos.video_id.map(by_video.sum()),
        share_cnt=np.random.default_rng(1).poisson(40, VIDEOS),
    )
    log["row_id"] = [f"r{n}" for n in log.index]
    orders = pd.DataFrame({"row_id": log.row_id[log.click == 1][::3], "paid": 1.5}).assign(
        paid=lambda rows: 1.5 + rows.index % 7
    )
    config, text = init(log, totals=totals, orders=orders)
    assert {"topic", "quality"} == set(config.features) & {*totals, "paid"} - {"video_id"}
    assert text.count("computed from these rows' labels") == 2
    assert list(config.data.joins) == ["totals"]


def test_one_click_in_each_slate_makes_no_column_a_total(init):
    log, users, _ = frames()
    log["user_id"] = np.repeat(log.user_id[: ROWS // 4].to_numpy(), 4)
    log["click"] = log.groupby(log.index // 4).video_id.rank(method="first") == 1
    users["height"] = np.random.default_rng(1).normal(170, 9, USERS).round(1)
    assert "height" in init(log, users=users)[0].features


@pytest.mark.parametrize(
    ("change", "words", "message"),
    [
        (lambda t: pd.concat([t, t[:2]]), [], "several rows with user_id="),
        (lambda t: t.assign(user_id="u" + t.user_id.astype(str)), [], "no value matches"),
        (lambda t: t.assign(user_id=t.user_id + 900).add_prefix("x"), [], "table_key=TABLE_COL"),
        (lambda t: t, ["data.joins.user.key=user_id"], "are called: users"),
        (lambda t: t, ["data.joins.users.key=usr_id"], "Did you mean 'user_id'"),
        (lambda t: t, ["train.epochs=3"], "init does not take train.epochs"),
        (lambda t: t, ["--join", "absent.csv"], "absent.csv does not exist"),
    ],
)
def test_what_it_cannot_tell_is_explained(init, change, words, message):
    log, users, _ = frames()
    assert message in init(log, *words, users=change(users))
