"""The status of a folder whose records are written by hand."""

import json
import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from xdeepfm.configs.periods import Periods, start_of
from xdeepfm.pipelines.artifacts.ledger import BODY, Input, Learned, Ledger
from xdeepfm.pipelines.artifacts.lookups import PeriodCounts
from xdeepfm.pipelines.artifacts.versions import (
    PROMOTED,
    REFUSED,
    Day,
    LateRows,
    Plan,
    Registry,
    Version,
)
from xdeepfm.pipelines.evaluation.report import status as page
from xdeepfm.pipelines.retraining import status

HOURS = Periods.of("1h").between("2026-03-01T00", "2026-03-06T23")
MARKUP = '<script>"x"</script>'


def gate(auc):
    return {"candidate": {"auc": auc, "logloss": 0.5, "calibration": 1.0}, "current": None}


def plan_for(period, **more):
    inputs = [Input(period, BODY, "f", hours=1)]
    return Plan(f"{period}-abcdef", period, None, False, period, inputs, **more)


def write_day(registry, period, rows=100, faults=(), **more):
    columns = {MARKUP: {"drift": 0.1}}
    health = {"rows": rows, "positive_rate": 0.2, "auc": 0.7, "columns": columns}
    day = Day(period, "f", health, list(faults), hours=1, **more)
    registry.write_day(day)
    return day


def promote(registry, period, entries):
    plan = plan_for(period, ledger=Ledger(entries))
    registry.write_version(Version(plan, 1, 1, gate(0.7), "2026-03-07T00:00:00+00:00"))
    registry.make_current(plan.name)


@pytest.fixture
def registry(tmp_path, monkeypatch):
    """Has an hour with late rows, a refused one, and one that was promoted at its second try."""
    registry = Registry(str(tmp_path))
    write_day(registry, HOURS[0], outcome=PROMOTED, late=[LateRows("l", 30, [])])
    write_day(registry, HOURS[1], 40, faults=[f"bad {MARKUP}"])
    refusal = {"outcome": REFUSED, "reasons": ["its AUC fell"], "gate": gate(0.6123)}
    day = write_day(registry, HOURS[2], plan=plan_for(HOURS[2]), **refusal)
    day.outcome, day.reasons, day.gate = PROMOTED, [], gate(0.7456)
    registry.write_day(day)
    held = Learned(["f"], 100, is_held=True, held_rows=20)
    promote(registry, HOURS[2], {HOURS[0]: Learned(["f", "l"], 130), HOURS[2]: held})
    counts = {
        HOURS[0]: PeriodCounts(arrived=135, late=35, counted=133, impossible=2, withheld=0),
        HOURS[3]: PeriodCounts(arrived=7, late=0, counted=7, impossible=0, withheld=0),
    }
    monkeypatch.setattr(status, "counted_rows", lambda _: (counts, start_of(HOURS[4])))
    return registry


def gauges(text):
    samples = (each for family in text_string_to_metric_families(text) for each in family.samples)
    return {(s.name.removeprefix("xdeepfm_"), s.labels.get("state")): s.value for s in samples}


def test_each_period_shows_what_became_of_its_rows_and_all_its_outcomes(registry):
    found = json.loads(json.dumps(status.summary(registry)))
    keys = ("arrived", "late", "learned", "left_out", "counted")
    assert [(day["outcome"], *map(day["rows"].get, keys)) for day in found["days"]] == [
        ("promoted", 135, 35, 130, 0, 133),
        ("refused", 40, 0, 0, 40, None),
        ("promoted", 100, 0, 80, 0, None),
        ("not_run", 7, 0, 0, 0, 7),
    ]
    history = [(e["outcome"], e["gate"]["candidate"]["auc"]) for e in found["days"][2]["history"]]
    assert history == [("refused", 0.6123), ("promoted", 0.7456)]

    text = status.as_text(found)
    assert re.search(rf"{HOURS[0]} +promoted +135 +35 +130 +0 +133\n", text)
    assert f"{HOURS[2]} had earlier been refused." in text
    assert f"40 rows of {HOURS[1]} (its data was refused)" in text
    assert "2 rows with an impossible time" in text


def test_the_files_hold_each_gauge_once_and_show_a_users_text_as_text(registry):
    status.publish(registry)
    folder = Path(registry.output)
    runs, lookups = (gauges((folder / f"{n}.prom").read_text()) for n in ("metrics", "lookups"))
    assert not runs.keys() & lookups.keys()
    assert gauges(status.prometheus(status.summary(registry))).keys() == {*runs, *lookups}
    assert runs["model_data_timestamp_seconds", None] == start_of(HOURS[3]) / 1e6
    assert (runs["rows", "left_out"], runs["periods_left_out", None]) == (40, 1)
    assert lookups["aggregates_timestamp_seconds", None] == start_of(HOURS[4]) / 1e6
    assert lookups["rows_with_impossible_times", None] == 2

    html = (folder / "status.html").read_text()
    assert "<script" not in html and '"x"' not in html and "bad &lt;script&gt;" in html
    assert all(part in html for part in ("its AUC fell", "0.6123", "0.7456", "data was refused"))


def test_a_refresh_updates_its_gauges_without_reading_any_period(registry, monkeypatch):
    monkeypatch.delattr(Registry, "day")
    path = Path(registry.output, "lookups.prom")
    for counted_until in HOURS[4:6]:
        monkeypatch.setattr(status, "counted_rows", lambda _, t=counted_until: ({}, start_of(t)))
        status.publish_after_refresh(registry.output)
    assert (
        gauges(path.read_text())["aggregates_timestamp_seconds", None] == start_of(HOURS[5]) / 1e6
    )
    path.write_text("mine")
    status.publish_after_refresh(registry.output)
    assert path.read_text() == "mine"


def test_many_hours_are_charted_and_added_up_by_day(tmp_path, monkeypatch):
    registry, drawn = Registry(str(tmp_path)), {}
    for number, hour in enumerate(HOURS):
        write_day(registry, hour, number, outcome=PROMOTED)
    promote(registry, HOURS[-1], {})
    blank = page.rendering.Chart("", "")
    monkeypatch.setattr(page, "_chart", lambda t, _, __, lines: drawn.update({t: lines}) or blank)
    html = page.status_page(status.summary(registry))
    assert drawn["Rows"]["arrived"] == [sum(range(day * 24, day * 24 + 24)) for day in range(6)]
    unfolded = re.sub(r"<details>.*?</details>", "", html, flags=re.DOTALL)
    assert unfolded.count(">promoted") == 24 and html.count(">promoted") == len(HOURS)
