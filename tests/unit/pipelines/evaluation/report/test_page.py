"""What a run tells its user: slices, TensorBoard's curves, the profiler's trace and the report."""

import html.parser
import json
import re
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score
from support import config_of, read_csv, write_csv
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import xdeepfm
from xdeepfm import Scorer
from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.training import monitor, stages


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        with open(path, encoding="utf-8") as file:
            self.feed(file.read())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_slices_equal_scikit_learns(train_here, trained_copy, clicks):
    _, metrics = train_here(trained_copy, "report.slices=[slot, price, history, item]")
    rows, slices = read_csv(clicks.test), metrics["test"]["slices"]
    p = Scorer(trained_copy).score(rows)
    labels, weights = (np.array([int(row[key]) for row in rows]) for key in ("clicked", "weight"))
    prices = np.array([float(row["price"] or "nan") for row in rows])
    knots = clicks.dataset.fields["price"].fitted["edges"]
    common = slices["history"][0]["value"]
    chosen = {
        ("slot", "slot_3"): [row["slot"] == "slot_3" for row in rows],
        ("price", f"below {knots[1]:g}"): prices < knots[1],
        ("price", f"from {knots[4]:g}, below {knots[5]:g}"): (knots[4] <= prices)
        & (prices < knots[5]),
        ("price", "(missing)"): np.isnan(prices),
        ("history", "(missing)"): [not row["history"] for row in rows],
        ("history", common): [f"{common}:" in row["history"] for row in rows],
    }
    for (field, value), mask in chosen.items():
        (found,) = (entry for entry in slices[field] if entry["value"] == value)
        given = {"sample_weight": weights[mask], "labels": [0, 1]}
        assert found["rows"] == sum(mask)
        assert found["logloss"] == pytest.approx(log_loss(labels[mask], p[mask], **given), abs=1e-5)
        if len(set(labels[mask])) == 2:
            assert found["auc"] == pytest.approx(roc_auc_score(labels[mask], p[mask], **given))
    for field in ("slot", "price", "item"):
        assert sum(entry["rows"] for entry in slices[field]) == len(rows)
    assert [entry["value"] for entry in slices["item"][20:]] == ["(other values)", "(unknown)"]


def test_a_hashed_field_cannot_be_sliced(clicks):
    with pytest.raises(UserError, match="neither a vocabulary nor buckets"):
        load_config(clicks.config, ["report.slices=[user]"])


def test_tensorboard_gets_each_point_once_across_a_resume(train_here, tmp_path):
    words = ["train.batch_size=100", "train.profile_steps=2"]
    with pytest.raises(JobError, match="Stopped by a signal"):
        train_here(tmp_path, *words, stop_requested=lambda: True)
    train_here(tmp_path, *words)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    history = json.loads((tmp_path / "training.json").read_text())["history"]
    assert [point.value for point in events.Scalars("valid/auc")] == pytest.approx(
        [entry["valid_auc"] for entry in history]
    )
    losses = events.Scalars("train/logloss")
    assert [point.step for point in losses] == [10, 20, 26, 30, 40, 50, 52]
    assert min(point.value for point in losses) > 0.4  # step 52 has three rows
    trace = json.loads((tmp_path / "profile/rank-0.json").read_text())["traceEvents"]
    assert sum(event.get("name", "").startswith("ProfilerStep") for event in trace) == 2


def test_the_learning_curve_stays_short_and_loses_nothing():
    curve, all_steps = [], range(10, 50_001, 10)
    for step in all_steps:
        monitor.add_to_curve(curve, step, 0.5 * step, step)
    steps, losses, rows = np.array(curve).T
    assert len(steps) == monitor.CURVE_POINTS and np.diff(steps).max() < 1500
    assert steps[-1] == 50_000 and rows.sum() == sum(all_steps) and (losses / rows == 0.5).all()


def test_users_text_stays_text_and_unused_cells_stay_out(one_rank, tmp_path):
    name, value, cell = '"><img src=x onerror=a()>', "</td><script>b()</script>", "{{ 7 * 7 }}<i>"
    rows = [
        {"label": at % 3 // 2, name: value if at % 2 else "plain", "n": at if at != 50 else cell}
        | {"email": f"private{at}@example.org"}
        for at in range(600)
    ]
    config = config_of(
        output=str(tmp_path / "<u>run"),
        data={"train": write_csv(tmp_path / "<s>.csv", rows)},
        features={name: {"kind": "categorical"}, "n": {"kind": "numeric"}},
        train={"epochs": 1, "device": "cpu"},
    )
    preprocess(config)
    stages.train(config, one_rank)
    page = Page(xdeepfm.export(config).report)
    assert all(text in page.text for text in (name, value, cell, "<u>run", "<s>.csv", "1 rejected"))
    assert "private" not in page.text  # the rejected row's other cells
    assert not page.tags & {"script", "i", "u", "s", "link"}
    assert not [key for key, _ in page.attributes if key.startswith("on") or key == "href"]
    sources = [text for key, text in page.attributes if key == "src"]
    assert len(sources) == 3 and all(text.startswith("data:image/svg") for text in sources)


def test_it_shows_chance_the_position_effect_and_the_blend(one_rank, tmp_path):
    task, odd_slot, draw = "<i>$\\like$", "<script>", np.random.default_rng(0)
    rows = [
        {"request": at // 3, "slot": [1, 2, odd_slot][at % 3], "item": draw.integers(5)}
        | {"label": int(draw.random() < 0.8 / (1 + at % 3)), task: draw.integers(2)}
        for at in range(1500)
    ]
    config = config_of(
        output=str(tmp_path / "run"),
        data={
            "train": write_csv(tmp_path / "log.csv", rows),
            "group": "request",
            "position": "slot",
        },
        features={"item": {}},
        tasks={task: {}},
        blend={"probability": 1, task: 2},
        model={"name": "lr"},
        train={"epochs": 1, "device": "cpu"},
    )
    preprocess(config)
    test = stages.train(config, one_rank)["test"]
    page = Page(xdeepfm.export(config).report)
    words = " ".join(page.text.split())
    for key in ("gauc", "ndcg", "mrr", "hit_rate"):
        assert re.search(rf"{test[key]:.4f} ± 0\.\d{{4}}{test[f'{key}_chance']:.4f}", words)
    assert f"1 × label + 2 × {task}." in words and f"Importance for {task}" in words  # noqa: RUF001
    assert odd_slot in words and not page.tags & {"script", "i"}
    charts = [text for key, text in page.attributes if key == "alt"]
    assert charts.count("Position effect") == 1 and charts.count("Change in GAUC") == 2


@pytest.mark.parametrize(("name", "towers"), [("lr", 1), ("deep_ffm", 3), ("dcn", 2)])
def test_other_models_get_a_report(name, towers, train_here, tmp_path):
    config, metrics = train_here(tmp_path, f"model.name={name}", "train.epochs=1")
    report = xdeepfm.export(config).report
    text = Page(report).text
    assert f"AUC of {metrics['test']['auc']:.4f}" in text and "CIN" not in text
    section = Path(report).read_text().partition('id="towers"')[2].partition("</table>")[0]
    shares = [int(share) for share in re.findall(r">(-?\d+)%<", section)]
    assert len(shares) == towers and sum(shares) == pytest.approx(100, abs=towers // 2)
