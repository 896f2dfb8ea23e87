import json
import random

import numpy as np
import pandas as pd
import pytest
from support import write_csv

import xdeepfm
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.jobs import cli
from xdeepfm.pipelines.autoconfig import sampling
from xdeepfm.pipelines.autoconfig.inference import infer_config
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.readers.delimited import Csv


def inferred(path, label="label", no_header=False, **options):
    text = infer_config(str(path), Data(label=label, **options), no_header)
    (path.parent / "my.yaml").write_text(text)
    return load_config(str(path.parent / "my.yaml")), text


def test_kinds_and_what_is_left_out(tmp_path):
    draw, rows = random.Random(0), []
    for n in range(600):
        bought = draw.random() < 0.3
        rows.append(
            {
                "line": n,
                "Outcome": "bought" if bought else "left",
                "userId": draw.randrange(40),
                "zip": f"0{draw.randrange(9)}",
                "price": f"{draw.random() * 90:.2f}".replace(".", ","),
                "tags": "|".join(draw.sample("abcdef", 2)),
                "seen": (f"{draw.randint(1, 28)}/03/2024 {draw.randrange(24)}:00"),
                "country": "NO",
                "unused": "",
                "paid": bought * (1 + n % 7),
                "a: b #${c}": draw.choice("xy"),
            }
        )
    write_csv(tmp_path / "a.csv", rows, delimiter=";")
    config, text = inferred(tmp_path / "a.csv", "outcome")
    assert {name: feature.kind for name, feature in config.features.items()} == {
        "userId": "categorical",
        "zip": "categorical",
        "price": "numeric",
        "tags": "multi",
        "seen_hour": "time",
        "seen_weekday": "time",
        "a: b #${c}": "categorical",
    }
    data = config.data
    assert (data.separator, data.decimal, data.label, data.positive, data.ids) == (
        ";",
        ",",
        "Outcome",
        ["bought"],
        ["line"],
    )
    assert config.features["seen_hour"].format == "%d/%m/%Y %H:%M"
    for note in (
        "'line': nearly every row",
        "'country': it is constant",
        "'unused': it is empty",
        "'paid': it gives away",
    ):
        assert note in text


def test_a_file_sorted_by_its_label(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLE_BYTES", 4000)
    (tmp_path / "a").write_text("".join(f"{int(n > 4000)}\tc{n % 7}\n" for n in range(5000)))
    config, _ = inferred(tmp_path / "a", "c1", no_header=True)
    assert (config.data.columns, list(config.features)) == (["c1", "c2"], ["c2"])


@pytest.mark.parametrize(
    ("line", "format", "kinds"),
    [
        (
            lambda n: f"{n % 2} 0:{n % 5}:1 2:7:0.5 2:{n % 3}:1",
            "libffm",
            {"0": "multi", "2": "multi"},
        ),
        (
            lambda n: f"{n % 2} {n % 5}:1 {9 + n % 3}:1",
            "libsvm",
            {"1": "categorical", "2": "categorical"},
        ),
        (lambda n: f"{n % 2} 3:{n % 7}.5", "libsvm", {"index_3": "numeric"}),
        (
            lambda n: json.dumps(
                {"label": n % 2 == 0, "geo": {"city": "abc"[n % 3]}, "tags": [n % 5]}
            ),
            "jsonl",
            {"geo.city": "categorical", "tags": "multi"},
        ),
    ],
)
def test_formats_are_recognised(tmp_path, line, format, kinds):
    (tmp_path / "a").write_text("\n".join(map(line, range(300))))
    config, _ = inferred(tmp_path / "a")
    assert (
        config.data.format,
        {name: feature.kind for name, feature in config.features.items()},
    ) == (format, kinds)


def test_a_label_that_needs_explaining(tmp_path):
    write_csv(tmp_path / "a.csv", [{"label": n % 5, "x": "abc"[n % 3]} for n in range(90)])
    with pytest.raises(UserError, match=r"not binary.*--threshold"):
        inferred(tmp_path / "a.csv")
    with pytest.raises(UserError, match="Did you mean 'label'"):
        inferred(tmp_path / "a.csv", "lable")
    assert inferred(tmp_path / "a.csv", threshold=3)[0].data.threshold == 3


def log(rows=4000, seed=0):
    """No name says what a column is."""
    draw = np.random.default_rng(seed)
    user, item = draw.integers(1, 300, rows), draw.integers(1, 120, rows)
    price, age = draw.lognormal(6, 1, rows).round(), draw.integers(18, 80, rows)
    logit = draw.normal(size=300)[user] + draw.normal(size=120)[item] + (age - 50) / 20
    label = draw.random(rows) < 1 / (1 + np.exp(1 - logit))
    return pd.DataFrame({"label": label.astype(int), "a": user, "b": item, "c": price, "d": age})


def from_frame(frame, tmp_path):
    frame.to_csv(tmp_path / "a.csv", index=False)
    return inferred(tmp_path / "a.csv")


def kinds_of(config):
    return {name: feature.kind for name, feature in config.features.items()}


@pytest.mark.parametrize("seed", range(5))
def test_codes_and_quantities_are_told_apart_with_no_names(tmp_path, seed):
    frame = log(seed=seed)
    popularity = np.random.default_rng(seed).lognormal(0, 1.5, 200)
    frame["e"] = np.random.default_rng(seed).choice(
        200, len(frame), p=popularity / popularity.sum()
    )
    config, text = from_frame(frame, tmp_path)
    codes, quantities = dict.fromkeys("abe", "categorical"), dict.fromkeys("cd", "numeric")
    assert kinds_of(config) == codes | quantities
    assert "e: {kind: categorical}  # close call" in text and "b: {kind: categorical}\n" in text


@pytest.mark.parametrize("names", [("shown_at", "impression_id"), ("t", "r")])
def test_the_time_the_request_and_other_outcomes(tmp_path, names):
    frame, (time, request) = log(), names
    frame[request] = 5000 + frame.index // 8
    frame[time] = 1_700_000_000 + frame.index // 8 * 3000
    frame["born"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(frame.a, "D")
    frame["x"] = frame.label * (frame.index % 10 == 0)
    frame["y"] = (frame.label | (frame.index % 4 > 0)).astype(bool)
    frame["z"] = (frame.index % 50).where((frame.label == 1) & (frame.index % 3 == 0))
    frame["w"] = [[b] if label else [999] for b, label in zip(frame.b, frame.label, strict=True)]
    config, text = from_frame(frame, tmp_path)
    assert (config.data.time, config.data.group) == names and "split:" not in text
    of_times = {f"{time}_hour", f"{time}_weekday", "born_weekday"}
    assert set(config.features) == {*"abcd", *of_times, *config.data.aggregates}
    assert {tuple(each.by) for each in config.data.aggregates.values()} == {("a",), ("b",)}
    assert text.count("another outcome") == 3 and "it lists the row's 'b'" in text
    given = load_config(tmp_path / "my.yaml", ["data.valid=v.csv", "data.test=t.csv"])
    assert given.data.split_column is None


IDS_OF_FEW_ROWS = {
    "even": lambda draw, rows: draw.integers(1, 900, rows),
    "a dozen": lambda draw, rows: draw.choice(12, rows, p=draw.dirichlet([3] * 12)),
    "ranked": lambda draw, rows: draw.zipf(1.3, rows) % 5000,
    "scattered": lambda draw, rows: draw.choice(draw.lognormal(9, 1.5, 40).astype(int), rows),
    "in blocks": lambda draw, rows: draw.integers(200, size=rows) + draw.choice([1000, 9000], rows),
}


@pytest.mark.parametrize("rows", [120, 400])
@pytest.mark.parametrize("seed", range(3))
def test_whole_numbers_of_few_rows_are_ids_without_evidence_of_a_quantity(tmp_path, rows, seed):
    draw = np.random.default_rng(seed)
    ids = {name: values(draw, rows) for name, values in IDS_OF_FEW_ROWS.items()}
    ids |= {name: draw.lognormal(4, 0.5, rows).astype(int) for name in ("customer", "BRAND")}
    label = draw.random(rows) < 0.4
    quantities = {
        "skewed": draw.lognormal(6, 1, rows).astype(int),
        "Unit Price": draw.integers(1, 900, rows),
    }
    config, _ = from_frame(pd.DataFrame({"label": label} | ids | quantities), tmp_path)
    expected = dict.fromkeys(ids, "categorical") | dict.fromkeys(quantities, "numeric")
    assert kinds_of(config) == expected


def test_sessions_that_last_stay_whole_and_get_no_label_rates(tmp_path):
    frame = log()
    frame["shown_at"] = 1_700_000_000 + 400 * frame.index
    frame["session_id"] = np.random.default_rng(1).integers(1500, size=len(frame))
    config, text = from_frame(frame, tmp_path)
    assert (config.data.time, config.data.group) == ("shown_at", "session_id")
    assert "split:" not in text
    assert {each.kind for each in config.data.aggregates.values()} == {"count"}


def test_a_column_that_would_cost_many_of_the_clicks_is_left_out(tmp_path):
    frame = log().assign(label=lambda rows: rows.label * (rows.index % 30 == 0))
    frame["c"] = frame.c.astype(str).mask(frame.label.eq(1) & (frame.index < 1000), "9.5 EUR")
    config, text = from_frame(frame, tmp_path)
    assert "c" not in config.features and config.data.max_rejected == 0.01
    assert "of the positive rows and 0.0% of the negative ones" in text


@pytest.mark.parametrize("mark", [",", "|"])
@pytest.mark.parametrize("lengths", [[2], [1, 2], [1] * 20 + [2], [1, 2, 3]])
def test_lists_of_numbers_get_their_separator(tmp_path, mark, lengths):
    frame, draw = log(600), np.random.default_rng(0)
    lists = [1 + draw.choice(45, draw.choice(lengths), replace=False) for _ in frame.index]
    frame["e"] = [mark.join(map(str, items)) for items in lists]
    frame["f"] = draw.random(len(frame)).round(2)
    config, _ = from_frame(frame, tmp_path)
    assert (config.features["e"].kind, config.features["e"].separator) == ("multi", mark)
    assert config.data.decimal is None and config.features["f"].kind == "numeric"


def test_a_short_weighted_list_gets_both_separators(tmp_path):
    cells = [("a:1", "b:2", "c:1", "a:1;b:2", "b:2;c:1", "a:1;c:1")[n % 6] for n in range(600)]
    feature = from_frame(log(600).assign(e=cells), tmp_path)[0].features["e"]
    assert (feature.separator, feature.weight_separator) == (";", ":")


@pytest.mark.parametrize(
    "cell",
    [
        lambda n: f"{n % 89},{n % 97:02}",
        lambda n: f"{n % 10},{n // 10 % 10}",
        lambda n: f"{n % 60},{(99, 50, 95)[n % 7 % 3]}",
        lambda n: ("1", "1,5", "2", "2,5", "3", "4,5", "5")[n % 7],
    ],
)
def test_decimal_commas_are_no_lists(tmp_path, cell):
    frame = log(600).drop(columns="c").assign(e=list(map(cell, range(600))))
    config, _ = from_frame(frame, tmp_path)
    assert (config.data.decimal, config.features["e"].kind) == (",", "numeric")


def test_a_log_sorted_by_user_has_no_request(tmp_path):
    config, _ = from_frame(log().sort_values("a"), tmp_path)
    assert config.data.group is None and "a" in config.features


def test_lists_padding_and_vectors(tmp_path):
    frame, draw = log(), np.random.default_rng(0)
    histories = [draw.integers(1, 40, draw.integers(1, 5)).tolist() for _ in frame.index]
    frame["printed"] = histories
    frame["padded"] = ["|".join(map(str, [*items, 0, 0, 0, 0][:5])) for items in histories]
    frame["image"] = list(draw.normal(size=(len(frame), 12)))
    frame["nested"] = [[items] for items in histories]
    config, text = from_frame(frame, tmp_path)
    assert list(kinds_of(config).values())[4:] == ["multi", "multi", "vector"]
    assert {name: f.missing for name, f in config.features.items() if f.missing} == {
        "padded": ["0"]
    }
    assert "nested too deeply" in text


def test_sizes_follow_the_estimated_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(Csv, "estimate_rows", lambda *_: 2e9)
    frame = log().assign(user_id=np.random.default_rng(0).integers(500_000, size=4000))
    config, _ = from_frame(frame, tmp_path)
    assert (config.dataset.min_count, config.train.batch_size) == (10, 16_384)
    assert [name for name, f in config.features.items() if f.hash_buckets] == ["user_id"]


def test_a_libffm_field_of_one_index_is_a_number(tmp_path):
    lines = [f"{row.label} 0:{row.a}:1 2:500:{row.c:g}" for row in log().itertuples()]
    (tmp_path / "a").write_text("\n".join(lines))
    assert kinds_of(inferred(tmp_path / "a")[0]) == {"0": "multi", "2": "numeric"}


def test_a_separator_that_must_be_named(tmp_path, capfd):
    log().to_csv(tmp_path / "a", sep="~", index=False, header=False)
    words = ["init", str(tmp_path / "a"), "--no-header", "--label", "c5"]
    assert cli.main(words) == 2 and "--separator" in capfd.readouterr().err
    assert cli.main([*words[:-1], "c1", "--separator", "~"]) == 0
    assert "columns: [c1, c2, c3, c4, c5]" in capfd.readouterr().out


AWKWARD = {
    "few rows": lambda frame: frame[:14],
    "four days": lambda frame: frame.assign(day=[f"2024-03-0{1 + n % 4}" for n in frame.index]),
    "a request on many days": lambda frame: frame.assign(
        day=[f"2024-03-0{1 + n % 4}" for n in frame.index], query_id=frame.index // 20
    ),
    "a few unreadable positives": lambda frame: frame.assign(
        c=frame.c.astype(str).mask(frame.label.cumsum().le(3) & frame.label.eq(1), "9.5 EUR")
    ),
    "rounded requests": lambda frame: frame.assign(request_id=2.0**60 + frame.index // 4 * 1e6),
    "lists with commas": lambda frame: frame.assign(tag=[f"{a % 9},{9 + a % 7}" for a in frame.a]),
    "unlabelled rows": lambda frame: frame.assign(label=frame.label.where(frame.index % 9 > 0)),
    "types": lambda frame: frame.assign(
        lists=[[[1], [2]]] * len(frame),
        structs=[[{"id": "a", "kind": "b"}]] * len(frame),
        durations=pd.to_timedelta(frame.d, "s"),
        raw=[bytes([255, n % 9]) for n in frame.index],
        long=[list(range(20_000 if n == 5 else n % 3)) for n in frame.index],
    ),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_its_config_is_never_refused(tmp_path, case):
    AWKWARD[case](log(600)).to_parquet(tmp_path / "a.parquet")
    config, _ = inferred(tmp_path / "a.parquet")
    config.output = str(tmp_path / "run")
    assert len(xdeepfm.preprocess(config).splits) == 3
    assert (config.data.effective_split.by == "time") == ("days" in case)
