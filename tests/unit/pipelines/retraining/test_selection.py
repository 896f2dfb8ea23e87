"""Each accepted row is learned once, whatever the order of arrivals, refusals and rollbacks.

The files are empty and nothing is trained: only the records are real.
"""

import dataclasses
import json
import random
from collections import Counter
from pathlib import Path

import pytest
from support import config_of

from xdeepfm.configs.errors import RefusedError, UserError
from xdeepfm.pipelines.artifacts.ledger import ALL, BODY, HELD_OUT
from xdeepfm.pipelines.artifacts.versions import PROMOTED, REFUSED, Day, Registry, Version
from xdeepfm.pipelines.readers.files import MissingError
from xdeepfm.pipelines.retraining import measurement, outcomes, planning
from xdeepfm.pipelines.retraining.listings import planned_files

ROWS = 100  # in each file
PARTS = {ALL: (BODY, HELD_OUT), BODY: (BODY,), HELD_OUT: (HELD_OUT,)}
DAYS = [f"2026-03-{day:02}" for day in range(1, 32)]


@pytest.fixture(autouse=True)
def no_models(monkeypatch):
    """The checks refuse any set that has a file named `bad`, and every start but one is warm."""

    def check(config, files, *_):
        faults = ["it is bad"] * any("bad" in Path(file.url).name for file in files.files)
        return Day(files.name, files.fingerprint(), {"rows": ROWS * len(files.files)}, faults)

    monkeypatch.setattr(measurement, "check_day", check)
    monkeypatch.setattr(measurement, "check_late_files", check)
    monkeypatch.setattr(measurement, "is_too_small", lambda *_: False)
    monkeypatch.setattr(planning, "_warm_start_config", lambda c, _, parent, __: parent and c)
    monkeypatch.setattr(planning, "_adds_features", lambda *_: False)


class Log:
    def __init__(self, folder):
        self.folder, self.registry = folder, Registry(f"{folder}/out")
        self.lineages = {None: Counter()}  # by version: how often each part of a file was learned
        self.configure()

    def configure(self, path="{date}", **retrain):
        data = {"train": f"{self.folder}/log/{path}"}
        self.config = config_of(
            output=self.registry.output, data=data, features={"a": {}}, retrain=retrain
        )

    def write(self, period, *names, text=""):
        for name in names:
            path = self.folder / "log" / period.replace("T", "/") / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    def run(self, date, passes=True, **options):
        """Plans a date and plays the gate. Returns the parts of the files that it trained on."""
        day = planning.check(self.config, date, **options)
        if day.outcome or day.faults:
            return None
        plan, used = day.plan, Counter()
        for each in plan.inputs:
            for file in planned_files(self.registry, self.config.data, each).files:
                name = file.url.removeprefix(f"{self.folder}/log/")
                used.update((name, part) for part in PARTS[each.part])
        self.lineages[plan.name] = used + self.lineages[plan.parent if plan.warm else None]
        if passes:
            self.registry.write_version(Version(plan, 0, 0, {}, f"{len(self.lineages):05}"))
            self.registry.make_current(plan.name)
        day.outcome = PROMOTED if passes else REFUSED
        self.registry.write_day(day)
        return used

    def roll_back(self):
        self.registry.make_current(self.registry.current().plan.parent, is_rollback=True)

    def learned(self):
        return self.lineages[self.registry.current_name()]

    def files(self):
        return {name for name, _ in self.learned()}

    def rows(self, period):
        return outcomes.period_rows(self.registry.day(period), self.registry.current())


@pytest.fixture
def log(tmp_path):
    log = Log(tmp_path)
    log.write(DAYS[0], "a")
    log.run(DAYS[0])
    return log


def run_days(log, numbers, passes=True):
    for number in numbers:
        log.write(DAYS[number], "a")
        used = log.run(DAYS[number], passes)
    return used


@pytest.mark.parametrize("seed", range(25))
def test_every_accepted_row_is_learned_once(log, seed):
    """The whole history lies within the look-back, so only the stated causes keep a row out."""
    rng, written, excused, failures = random.Random(seed), {f"{DAYS[0]}/a"}, set(), Counter()

    def fail(used):
        failures.update({name[:10] for name, _ in used})

    used_by = {}
    for today in range(1, 7):
        for step in range(rng.randint(1, 4)):
            day = DAYS[today if rng.random() < 0.5 else rng.randint(0, today)]
            name = f"{'bad' if rng.random() < 0.08 else 'good'}-{today}-{step}"
            log.write(day, name)
            written.add(f"{day}/{name}")
            if "bad" in name:  # it takes along the files that are checked with it
                excused.add(day)
            if rng.random() < 0.6:
                passes = rng.random() < 0.7
                try:
                    used = log.run(DAYS[today], passes)
                except (MissingError, RefusedError):
                    continue
                if used:
                    used_by[log.registry.day(DAYS[today]).plan.name] = used
                    if not passes:
                        fail(used)
            plan = log.registry.current().plan
            if plan.parent and rng.random() < 0.1:
                excused.add(plan.date)
                fail(used_by[plan.name])
                log.roll_back()
                break
    rolled_back = {
        day.date
        for day in [*map(log.registry.day, DAYS[:7]), *outcomes.changed_by_rollbacks(log.registry)]
        if day and day.promotion and day.promotion.outcome == "rolled_back"
    } - log.registry.current().plan.ledger.entries.keys()
    run_days(log, [7])

    for name, lineage in log.lineages.items():
        assert max(lineage.values(), default=1) == 1, name
        assert not any("bad" in file for file, _ in lineage)
    for version in log.registry.versions().values():  # the gate's rows are new to both models
        own = [key for key in log.lineages[version.plan.name] if key[0][:10] == version.plan.date]
        assert {part for _, part in own} == {BODY}
    assert not any(file[:10] in rolled_back for file in log.files())
    owed = {file for file in written if file[:10] not in excused and failures[file[:10]] < 2}
    assert {(file, part) for file in owed for part in (BODY, HELD_OUT)} <= log.learned().keys()


def test_late_files_are_learned_and_counted_in_the_periods_record(log):
    run_days(log, [1, 2])
    log.write(DAYS[0], "b", "c")
    used = run_days(log, [3])
    assert {name for name, _ in used if DAYS[0] in name} == {f"{DAYS[0]}/b", f"{DAYS[0]}/c"}
    assert log.registry.current().plan.new_days == 1
    assert dataclasses.astuple(log.rows(DAYS[0])) == (300, 200, 300, 0, "")
    assert log.registry.day(DAYS[0]).health == {"rows": ROWS}


def test_a_refused_late_file_keeps_out_only_itself_until_it_is_corrected(log):
    log.write(DAYS[0], "bad")
    run_days(log, [1])
    log.write(DAYS[0], "b")
    run_days(log, [2])
    assert f"{DAYS[0]}/b" in log.files() and f"{DAYS[0]}/bad" not in log.files()
    assert (log.learned()[f"{DAYS[0]}/a", HELD_OUT], log.rows(DAYS[0]).left_out) == (1, ROWS)


def test_a_period_that_spoils_two_candidates_is_left_out_until_it_is_replaced(log, caplog):
    assert (f"{DAYS[1]}/a", HELD_OUT) in run_days(log, [1, 2], passes=False)
    run_days(log, [3])
    assert log.files() == {f"{DAYS[day]}/a" for day in (0, 2, 3)}
    assert "2 candidates" in log.rows(DAYS[1]).reason and f"{DAYS[1]} is left out" in caplog.text
    log.write(DAYS[1], "a", text="corrected")
    run_days(log, [4])
    assert f"{DAYS[1]}/a" in log.files() and log.rows(DAYS[1]).reason == ""


def test_late_files_do_not_end_a_rollback(log):
    run_days(log, [1])
    log.roll_back()
    log.write(DAYS[1], "b")
    run_days(log, [2])
    assert log.files() == {f"{DAYS[0]}/a", f"{DAYS[2]}/a"}


@pytest.mark.parametrize("new_name", ["a", "compacted"])
def test_rewritten_files_are_not_learned_again_but_later_ones_are(log, new_name):
    run_days(log, [1])
    (log.folder / "log" / DAYS[0] / "a").unlink()
    log.write(DAYS[0], new_name, text="longer")
    assert not any(DAYS[0] in name for name, _ in run_days(log, [2]))
    assert log.registry.current().plan.withdrawn == [DAYS[0]]
    log.write(DAYS[0], "b")
    assert {name for name, _ in run_days(log, [3]) if DAYS[0] in name} == {f"{DAYS[0]}/b"}


def test_what_lies_beyond_the_look_back_is_reported(log, caplog):
    log.write(DAYS[1], "a")
    log.write(DAYS[0], "b")
    run_days(log, [9])
    assert f"{DAYS[1]}/a" not in log.files() and "data.backfill" in log.rows(DAYS[1]).reason
    log.write(DAYS[0], "c", "d")
    run_days(log, [10])
    assert "2 of its files came further back" in log.rows(DAYS[0]).reason
    assert caplog.text.count(f"{DAYS[1]} is left out") == 1


def test_a_cold_start_learns_its_window_and_later_runs_stay_within_it(tmp_path):
    log = Log(tmp_path)
    for day in DAYS[:3]:
        log.write(day, "a")
    log.configure(window=2)
    log.run(DAYS[2])
    log.configure()
    run_days(log, [3])
    assert log.files() == {f"{day}/a" for day in DAYS[1:4]}


def test_a_history_keeps_each_outcome(log):
    run_days(log, [1])
    log.write(DAYS[1], "a", text="corrected")
    for _ in range(2):
        log.run(DAYS[1], passes=False)
    log.roll_back()
    run_days(log, [2, 3])
    history = [event.outcome for event in log.registry.day(DAYS[1]).history]
    assert history == ["promoted", "replaced", "refused", "rolled_back"]


def test_a_plan_grows_with_neither_the_files_nor_the_days(log):
    def size():
        return len(json.dumps(dataclasses.asdict(log.registry.current().plan)))

    run_days(log, range(1, 17))
    before = size()
    run_days(log, range(17, 20))
    log.write(DAYS[20], *map(str, range(1000)))
    log.run(DAYS[20])
    assert size() < before + 50 and log.rows(DAYS[1]).learned == ROWS
    assert not list(log.folder.glob(f"out/days/{DAYS[1]}/listings/*/*"))


def test_an_output_moves_from_days_to_hours_and_back(tmp_path):
    log, path = Log(tmp_path), "{date:%Y-%m-%d/%H}"
    for day in DAYS[:3]:
        for hour in ("00", "07", "23"):
            log.write(f"{day}T{hour}", "a")
    log.configure(path)
    assert len(log.run(DAYS[0])) == 3
    log.configure(path, period="1h")
    with pytest.raises(UserError, match="is past"):
        log.run(f"{DAYS[0]}T23")
    log.write(f"{DAYS[0]}T07", "late")
    log.run(f"{DAYS[1]}T07")
    assert log.registry.current().plan.new_days == 2 / 24
    log.configure(path)
    log.run(DAYS[2])
    assert len(log.files()) == 10 and set(log.learned().values()) == {1}
    assert len(log.learned()) == 2 * 10 - 3


def test_an_empty_hour_is_deferred_once_the_log_has_gone_past_it(tmp_path):
    log, hours = Log(tmp_path), [f"{DAYS[0]}T0{hour}" for hour in range(4)]
    log.configure("{date:%Y-%m-%d/%H}", period="1h")
    log.write(hours[0], "a")
    log.run(hours[0])
    with pytest.raises(MissingError):
        log.run(hours[1])
    log.write(hours[2], "a")
    assert log.run(hours[1]) is None and log.registry.day(hours[1]).outcome == "deferred"
    log.run(hours[2])
    log.write(hours[1], "a")
    log.write(hours[3], "a")
    log.run(hours[3])
    assert len(log.files()) == 4


@pytest.mark.parametrize("has_changed", [False, True])
def test_a_folder_of_the_earlier_format_learns_nothing_twice(tmp_path, has_changed):
    log = Log(tmp_path)
    log.write(DAYS[0], "a")
    log.write(DAYS[1], "a")
    log.write(DAYS[2], "a")
    files = planning.days.fetch(log.config, DAYS[2], None)
    name = f"{DAYS[2]}-abcdef"
    plan = {"name": name, "date": DAYS[2], "parent": None, "warm": True, "cold_date": DAYS[0]}
    plan["days"] = {DAYS[0]: "held", DAYS[2]: "body"}
    plan["stamps"] = {DAYS[0]: "0" * 16, DAYS[2]: files.fingerprint()}
    plan["counted"] = {DAYS[0]: ["body"]}
    content = {"plan": plan, "step": 0, "rows_seen": 0, "gate": {}, "created": ""}
    Path(folder := log.registry.folder(name)).mkdir(parents=True)
    Path(folder, "manifest.json").write_text(
        json.dumps({"kind": "version", "format_version": 2} | content)
    )
    log.registry.make_current(name)
    log.lineages[name] = Counter()
    if has_changed:
        log.write(DAYS[2], "b")
    expected = {(f"{DAYS[1]}/a", BODY), (f"{DAYS[1]}/a", HELD_OUT), (f"{DAYS[3]}/a", BODY)}
    if not has_changed:
        expected.add((f"{DAYS[2]}/a", HELD_OUT))
    assert run_days(log, [3]).keys() == expected
    log.write(DAYS[0], "late")
    assert (f"{DAYS[0]}/late", BODY) in run_days(log, [4])
