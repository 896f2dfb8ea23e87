"""Retraining goes on after corrupt days, rollbacks and replaced files, and shows how it went."""

import gzip
import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.csv
import pytest
import torch
import yaml
from prometheus_client.parser import text_string_to_metric_families
from rigs.days import DATES, add_days, retrain
from rigs.kills import tensors
from support import contents, flip_a_bit, read_vocabulary

import xdeepfm
from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.jobs import cli
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.dataset_files import read_freed
from xdeepfm.pipelines.artifacts.versions import Day, Registry
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.preprocess.demo_log import click_log
from xdeepfm.pipelines.retraining import cycle, planning, versions
from xdeepfm.pipelines.retraining.versions import rollback
from xdeepfm.pipelines.sources import partitions
from xdeepfm.pipelines.training import stages, trainer

ROWS = 1500
SETTINGS = {
    "features": {"item": {}, "slot": {}, "price": {"kind": "numeric"}},
    "model": {"name": "fm", "dim": 4},
    "train": {"epochs": 1, "batch_size": 300, "device": "cpu"},
    "retrain": {"gate": {"auc": 1, "logloss": 9, "calibration": 9}},
}


def day_text(day, part=None, change=lambda rows: rows):
    """About 0.7% of each class cannot be read, which is within the limit."""
    sink = pyarrow.BufferOutputStream()
    rows = click_log(ROWS, part=day if part is None else part)
    pyarrow.csv.write_csv(change(rows.select(["clicked", "item", "slot", "site", "price"])), sink)
    unreadable = (b"%d,item_1,slot_1,site_1,free\n" % label for label in [1] * 2 + [0] * 8)
    return sink.getvalue().to_pybytes() + b"".join(unreadable)


def write(folder, day, text=None, name="a"):
    (folder / DATES[day]).mkdir(parents=True, exist_ok=True)
    path = folder / DATES[day] / f"{name}.csv.gz"
    path.write_bytes(gzip.compress(text or day_text(day)))
    return path


@pytest.fixture(scope="module")
def two_days(one_rank, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bad-days") / "now"
    data = {"train": f"{folder}/{{date}}/*.csv.gz", "label": "clicked"}
    for day in range(5):
        write(folder, day)
    (folder / "ads.yaml").write_text(
        yaml.safe_dump(SETTINGS | {"output": f"{folder}/out", "data": data})
    )
    for date in DATES[:2]:
        retrain(load_config(folder / "ads.yaml"), date, one_rank)
    return folder, shutil.copytree(folder, folder.with_name("saved"))


@pytest.fixture
def own(two_days, one_rank):
    """Two days have been promoted. It is in the same place each time, which the stamps go by."""
    folder, saved = two_days
    shutil.rmtree(folder)
    shutil.copytree(saved, folder)
    registry = Registry(f"{folder}/out")

    def config(*words):
        return load_config(folder / "ads.yaml", words)

    def train(attempt):
        stages.train(attempt.config, one_rank, parent=attempt.parent())

    def run(day, *words, **options):
        cycle.retrain(config(*words), DATES[day], train, **options)
        return registry.current().plan

    first, second = registry.versions()
    return SimpleNamespace(**locals())


def truncate(path):
    path.write_bytes(path.read_bytes()[:-2000])


def test_a_corrupt_day_and_a_missing_one_hold_up_no_later_one(own, caplog):
    truncate(write(own.folder, 2))
    shutil.rmtree(own.folder / DATES[3])
    with pytest.raises(UserError, match=r"a\.csv\.gz") as raised:
        own.run(2)
    assert raised.value.status == 2
    cycle.catch_up(own.config("retrain.window=3"), DATES[4], own.train)
    assert own.run(4, "retrain.window=3").days == {DATES[1]: "held", DATES[4]: "body"}
    assert f"{DATES[2]} is skipped" in caplog.text and f"{DATES[2]} is left out" in caplog.text


def test_a_corrupt_file_that_the_check_did_not_read(own, monkeypatch):
    monkeypatch.setattr(partitions, "PARTITION_BYTES", 1)
    truncate(write(own.folder, 2, day_text(2, 20), "b"))
    words = ["retrain.window=2", "retrain.gate.rows=1000", "retrain.checks.least_size=0"]
    assert DATES[2] in planning.check(own.config(*words), DATES[3]).plan.days
    assert own.run(3, *words).days == {DATES[1]: "held", DATES[3]: "body"}


def test_a_day_that_fails_twice_is_passed_over(own):
    def diverge(attempt):
        raise JobError("The loss stopped being finite")

    with pytest.raises(JobError):
        cycle.catch_up(own.config(), DATES[3], diverge)
    cycle.catch_up(own.config(), DATES[3], diverge)
    assert own.run(3).date == DATES[3]


def test_a_rollback_holds_until_it_is_lifted_or_a_later_day_passes(own):
    rollback(own.registry, None)
    assert own.run(1).name == own.first and cycle.next_stage(own.config(), DATES[1]) == "done"
    assert not xdeepfm.retrain(own.config(), DATES[1]).promoted
    assert planning.check(own.config("retrain.window=2"), DATES[2]).plan.days == {
        DATES[0]: "held",
        DATES[2]: "body",
    }
    assert own.run(1, force=True).name == own.second
    rollback(own.registry, None)
    assert own.run(2).parent == own.first and not own.registry.rolled_back_at()


@pytest.mark.parametrize("is_rolled_back", [False, True])
def test_a_day_is_redone_from_its_parent_once_its_files_are_replaced(own, is_rolled_back):
    if is_rolled_back:
        rollback(own.registry, None)
    write(own.folder, 1, day_text(1, 11))
    assert cycle.next_stage(own.config(), DATES[1]) == "check"
    plan = own.run(1)
    assert (plan.date, plan.parent) == (DATES[1], own.first) and plan.name != own.second
    assert list(own.registry.versions())[-1] == plan.name and own.run(1) == plan


def test_replacing_a_promoted_day_with_a_broken_one_changes_nothing(own):
    write(own.folder, 1, day_text(1, change=lambda rows: rows[:600]))
    for _ in range(2):
        with pytest.raises(UserError, match="is refused") as raised:
            own.run(1)
    assert raised.value.status == 3 and own.registry.current_name() == own.second


def test_a_rollback_during_a_run_wins(own, monkeypatch):
    trim = versions.trim_promoted

    def roll_back_at_the_last_moment(*arguments):
        trim(*arguments)
        assert cli.main(["rollback", own.registry.output]) == 0

    with monkeypatch.context() as patch, pytest.raises(UserError, match="nothing is promoted"):
        patch.setattr(versions, "trim_promoted", roll_back_at_the_last_moment)
        own.run(2)
    assert list(own.registry.versions()) == [own.first, own.second]
    assert own.registry.current_name() == own.first
    assert cycle.next_stage(own.config(), DATES[2]) == "check" and own.run(2).parent == own.first


def test_a_rollback_to_a_version_that_cannot_score_is_refused(own):
    tables = Path(own.registry.folder(own.first), "model/tables.safetensors")
    content = tables.read_bytes()
    header = 8 + int.from_bytes(content[:8], "little")
    tables.write_bytes(content[:header] + b"\xff" * (len(content) - header))
    with pytest.raises(UserError, match=r"cannot score.*tables.safetensors is damaged.*checksum"):
        rollback(own.registry, None)
    tables.unlink()
    with pytest.raises(UserError, match=r"cannot score.* damaged or gone"):
        rollback(own.registry, None)
    assert own.registry.current_name() == own.second


@pytest.mark.parametrize("kept", [0, 40])
def test_a_truncated_pointer_is_named_and_mended_by_a_rollback(own, capfd, kept):
    output = own.registry.output
    for name in ("current", "last_run", f"days/{DATES[0]}"):
        path = Path(output, name, "manifest.json")
        path.write_bytes(path.read_bytes()[:kept])
    for command in (
        ["rollback", output],
        ["retrain", f"{own.folder}/ads.yaml", "--date", DATES[2]],
    ):
        assert cli.main(command) == 2
        assert re.search(r"current/manifest\.json is damaged.*--to NAME", capfd.readouterr().err)
    assert cli.main(["versions", output]) == 0 and own.second in capfd.readouterr().out
    assert cli.main(["rollback", output, "--to", own.second]) == 0
    assert own.registry.current_name() == own.second


def test_damage_between_the_stages_is_named_and_its_remedy_works(own):
    own.run(2, stages=["check", "preprocess"])
    folder = Path(own.registry.folder(own.registry.day(DATES[2]).plan.name))
    truncate(next(folder.rglob("train/part-*.parquet")))
    assert cycle.next_stage(own.config(), DATES[2]) == "preprocess"

    def damage_the_candidate(registry, name, verdict):
        write_verdict(registry, name, verdict)
        flip_a_bit(folder / "model/tables.safetensors")

    write_verdict = Registry.write_verdict
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Registry, "write_verdict", damage_the_candidate)
        with pytest.raises(UserError, match=f"tables.safetensors is damaged.*delete {folder}"):
            own.run(2)
    assert own.registry.current_name() == own.second
    shutil.rmtree(folder)
    assert own.run(2).name == folder.name


def test_next_names_each_stage_in_turn(own, capfd):
    for stage in (*cycle.STAGES, "done"):
        before = contents(own.registry.output)
        assert (
            cli.main(["retrain", str(own.folder / "ads.yaml"), "--date", DATES[2], "--next"]) == 0
        )
        assert capfd.readouterr().out.splitlines()[-1] == stage
        assert contents(own.registry.output) == before
        own.run(2, stages=[stage])


def test_an_accepted_unit_gets_new_edges(own):
    def in_cents(rows):
        return rows.set_column(4, "price", [rows["price"].to_numpy() * 100])

    write(own.folder, 2, day_text(2, change=in_cents))
    plan = own.run(2, accept=True)
    old, new = (
        own.registry.dataset(name).fields["price"].fitted for name in (own.second, plan.name)
    )
    assert plan.warm and plan.days == {DATES[2]: "body"}
    assert np.median(new["edges"]) / np.median(old["edges"]) == pytest.approx(100, rel=0.1)


def test_a_full_table_gives_evicted_rows_to_new_items(own, monkeypatch):
    def new_items(rows):
        items = [item if item < "item_2" else f"new_{item}" for item in rows["item"].to_pylist()]
        return rows.set_column(1, "item", [items])

    def spy(model, *others):
        start.update({name: part.tensor.clone() for name, part in model.parts()})
        fit(model, *others)

    full = own.registry.dataset(own.second).fields["item"].table_rows
    words = [
        f"features.item.max_size={full - 2}",
        "retrain.evict_days=1",
        "retrain.half_life_days=1",
    ]
    rows, start, fit = click_log(200).to_pylist(), {}, trainer.fit
    before = xdeepfm.Scorer(own.registry.output).score(rows)
    monkeypatch.setattr(trainer, "fit", spy)
    write(own.folder, 2, day_text(2, change=new_items))
    parent = own.registry.folder(own.run(2, *words, accept=True).name)
    write(own.folder, 3, day_text(3, change=new_items))
    dataset = own.registry.dataset(own.run(3, *words).name)

    old, new = (
        {value: entry for (table, value), entry in read_vocabulary(url).items() if table == "item"}
        for url in (f"{parent}/dataset", dataset.url)
    )
    ids = [number for _, number in new.values() if number]
    freed = read_freed(dataset.url_of(dataset.freed["item"])).tolist()
    assert len(set(ids)) == len(ids) == full - 2 - dataset.fields["item"].free_rows
    assert dataset.fields["item"].table_rows == full and "item_20" in old.keys() - new.keys()
    assert new["new_item_20"][1] in freed and new["item_1"][1] == old["item_1"][1]

    weights = tensors(parent)
    for table in ("tables/deep/item", "tables/wide/item"):
        for state in ("weight", "average"):
            assert (start[f"{table}/{state}"][freed] == weights[f"{table}/average"][1]).all()
        assert (
            not start[f"{table}/squares"][freed].any() and weights[f"{table}/squares"][freed].any()
        )
        kept = old["item_1"][1]
        torch.testing.assert_close(
            start[f"{table}/squares"][kept], weights[f"{table}/squares"][kept] / 2
        )
    assert (xdeepfm.Scorer(own.registry.folder(own.second)).score(rows) == before).all()
    slots = [
        sum(c for (t, _), (c, _) in read_vocabulary(u).items() if t == "slot")
        for u in (f"{parent}/dataset", dataset.url)
    ]
    assert slots[1] == pytest.approx(slots[0] / 2 + dataset.fresh_rows, abs=8)


def test_old_records_logs_and_candidates_are_pruned(own):
    logs = Path(own.registry.output, "logs")
    logs.mkdir(exist_ok=True)
    (logs / "2020-01-01-mine.log").touch()
    samples = Path(own.registry.day_folder(DATES[0]), "samples.parquet").read_bytes()
    for back in range(1, 40):
        date = add_days(DATES[0], -back)
        own.registry.write_day(Day(date, "", {}, ["broken"]))
        Path(own.registry.day_folder(date), "samples.parquet").write_bytes(samples)
        (logs / f"{date}-retrain.log").touch()
    words = ["retrain.keep_days=28", "retrain.keep=1", "retrain.gate.auc=-1"]
    for day in (2, 3):
        with pytest.raises(UserError, match="The candidate"):
            own.run(day, *words)
    assert [name[:10] for name in own.registry.names()] == [*DATES[:2], DATES[3]]
    assert len(own.registry.dates()) == 28 and len(list(logs.iterdir())) == 24 + 1
    assert len(list(logs.parent.glob("days/*/samples.parquet"))) == 21


def test_an_operator_sees_versions_refusals_and_late_days(own, capfd):
    def shown(*flags):
        capfd.readouterr()
        assert cli.main(["versions", own.registry.output, *flags]) == 0
        return capfd.readouterr().out

    def gauges(text):
        samples = [each for gauge in text_string_to_metric_families(text) for each in gauge.samples]
        assert all(each.labels["output"] == own.registry.output for each in samples)
        return {(each.name, each.labels.get("outcome")): each.value for each in samples}

    write(own.folder, 2, day_text(2).replace(b"free", b"<script>") + b"1,a,b,c,<script>\n" * 900)
    for day in (2, 7):
        with pytest.raises(UserError):
            own.run(day)
    found = json.loads(shown("--json"))
    assert found["current"] == own.second and found["last_run"]["outcome"] == "late"
    assert [day["outcome"] for day in found["days"]] == ["promoted", "promoted", "refused"]
    assert found["days"][2]["refused_by"] == "check"
    assert f"{DATES[2]} was refused: 910 of 2,410 rows cannot be read" in shown()

    for text in (shown("--prometheus"), Path(own.registry.output, "metrics.prom").read_text()):
        values = gauges(text)
        assert values["xdeepfm_last_run_outcome", "late"] == 1
        assert values["xdeepfm_days_refused", None] == 1
        assert 0 <= values["xdeepfm_model_age_seconds", None] < 86400
        assert values["xdeepfm_rolled_back", None] == 0
    rollback(own.registry, None)
    page = Path(own.registry.output, "status.html").read_text()
    assert page.count("<img") >= 6 and "&lt;script&gt;" in page and "<script>" not in page
    assert "by a rollback" in page and f"{DATES[1]} was rolled back" in shown()


def test_a_version_is_still_ours_whichever_file_fails_to_be_removed(own, monkeypatch):
    def remove_file(url):
        if url.endswith("/.metadata"):
            raise JobError("out of reach")
        original(url)

    original = storage.remove_file
    with monkeypatch.context() as patch, pytest.raises(JobError):
        patch.setattr(storage, "remove_file", remove_file)
        own.registry.remove(own.first)
    own.registry.remove(own.first)
    assert own.registry.names() == [own.second]


def test_someone_elses_status_page_stays(own):
    page = Path(own.registry.output, "status.html")
    page.write_text("mine")
    own.run(1)
    rollback(own.registry, None)
    assert page.read_text() == "mine"
