"""Whatever happens to a log, `refresh` gives what `--rebuild` and the plain loop give."""

import contextlib
import datetime
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule
from rigs import shop_run
from rigs.counted import AGGREGATES, DAY, HOUR, REFRESH, START, CountedLog, rows_between

from xdeepfm import UserError
from xdeepfm.configs.durations import SECOND
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.lookups import ledger, segments, writer

without_spark = shop_run.without_spark
pytestmark = pytest.mark.usefixtures("without_spark")
YEAR_2099 = 4_080_000_000
picks = st.integers(0, 99)


class Killed(BaseException):
    pass


def text_of(time):
    return str(datetime.datetime.fromtimestamp(time, datetime.UTC))


class ChangingLog(RuleBasedStateMachine):
    """The oldest file stays, and no file vanishes from the settled past, which is rotation."""

    def __init__(self):
        super().__init__()
        self.patch = pytest.MonkeyPatch()
        self.patch.setattr(segments, "SMALL_BYTES", 600)
        self.patch.setattr(writer, "PART_BYTES", 2000)
        self.log = CountedLog(Path(tempfile.mkdtemp()), self.patch)
        self.first = rows_between(START, START + DAY, 25)
        self.log.write("logs/first.csv", self.first)
        self.files, self.impossible, self.rewritten = {}, {}, set()
        self.has_removal, self.number = False, 0
        for age in (9, 5, 2):
            self.arrive(age, 6, None)
        self.refresh(None)

    def teardown(self):
        self.patch.undo()
        shutil.rmtree(self.log.folder)

    def _rows(self, age, count):
        self.number, end = self.number + 1, self.log.clock - age * HOUR
        return rows_between(end - 2 * HOUR, end, count, self.number)

    def _write(self, name, rows):
        self.files[name] = rows
        self.log.write(f"{self.log.train}/{name}", [*self.impossible.get(name, []), *rows])

    def _pick(self, pick, names=None):
        names = sorted(self.files if names is None else names)
        return names[pick % len(names)] if names else None

    def _unlink(self, name):
        (self.log.folder / self.log.train / name).unlink()
        return self.files.pop(name)

    @rule(
        age=st.sampled_from([0, 0, 1, 3, 6, 12]),
        count=st.integers(1, 8),
        wrong=st.sampled_from([None, None, "fast", 60, YEAR_2099]),
    )
    def arrive(self, age, count, wrong):
        rows, name = self._rows(age, count), f"{self.number}.csv"
        if wrong:
            time = self.log.clock + 2 * HOUR if wrong == "fast" else wrong
            self.impossible[name] = [rows[0] | {"time": time}]
        self._write(name, rows)

    @precondition(lambda self: self.files)
    @rule(pick=picks, age=st.sampled_from([0, 2, 10]), kept=st.sampled_from([0, 2, 99]))
    def append_or_replace(self, pick, age, kept):
        name = self._pick(pick)
        self.rewritten.add(name)
        kept = 99 if self.has_removal else kept  # a compacted file's settled rows must not vanish
        self._write(name, self.files[name][:kept] + self._rows(age, 3))

    @rule(pick=picks)
    def remove(self, pick):
        recent = self.log.clock - 7 * HOUR
        unchanged = self.files.keys() - self.rewritten
        names = [n for n in unchanged if max(row["time"] for row in self.files[n]) >= recent]
        if name := self._pick(pick, names):
            self._unlink(name)
            self.has_removal = True

    @rule(first=picks, second=picks)
    def compact(self, first, second):
        names = {self._pick(pick, self.files.keys() - self.rewritten) for pick in (first, second)}
        if None not in names:
            self.number, self.has_removal = self.number + 1, True
            self.rewritten.add(f"{self.number}.csv")
            self._write(f"{self.number}.csv", [r for n in sorted(names) for r in self._unlink(n)])

    @precondition(lambda self: not self.has_removal)
    @rule(minutes=st.sampled_from([10, 45, 120, 300]))
    def wait(self, minutes):
        if any(self.impossible.get(name) for name in self.files):
            self.refresh(None)  # a row that nothing saw while it was ahead is like any other
        self.log.clock += minutes * 60

    @precondition(lambda self: not (self.has_removal or self.rewritten or self.impossible))
    @rule()
    def move(self):
        old, self.log.train = self.log.train, f"{self.log.train}-moved"
        (self.log.folder / old).rename(self.log.folder / self.log.train)
        self.refresh(None)

    @rule(writes=st.integers(0, 8))
    def kill(self, writes):
        create, calls = storage.create, iter(range(99))

        def create_or_die(url, *args, **kwargs):
            if ".lock" not in url and next(calls) == writes:
                raise Killed
            return create(url, *args, **kwargs)

        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
            patch.setattr(storage, "create", create_or_die)
            self.log.refresh()

    @rule(hours_ago=st.sampled_from([None, None, None, 0, 2]))
    def refresh(self, hours_ago):
        log = self.log
        until = None if hours_ago is None else text_of(log.clock - hours_ago * HOUR)
        log.refresh(until=until)
        self.rewritten, self.has_removal = set(), False
        assert all(entry.until <= log.clock * SECOND for entry in log.stored().entries.values())
        log.assert_counts([*self.first, *(row for rows in self.files.values() for row in rows)])
        log.assert_equals_rebuild(until=until)
        in_use = {part.name for part in log.stored().parts()}
        assert {path.name for path in (log.folder / "run/lookups/parts").iterdir()} == in_use


TestChangingLog = ChangingLog.TestCase
TestChangingLog.settings = settings(
    max_examples=8, stateful_step_count=14, derandomize=True, deadline=None
)


@pytest.fixture
def log(tmp_path, monkeypatch):
    return CountedLog(tmp_path, monkeypatch)


def arrive(log, name, hours=2, count=30):
    """Lets time pass, and writes the rows of that time."""
    rows = rows_between(log.clock, log.clock + hours * HOUR, count)
    log.clock += hours * HOUR
    log.write(name, rows)
    return rows


def test_rows_with_impossible_times_are_rejected_alone_and_for_good(log, caplog):
    rows = arrive(log, "logs/0.csv", 6, 100)
    fast = rows[0] | {"time": log.clock + 10 * HOUR}
    written = [fast, *(rows[0] | {"time": time} for time in (60, YEAR_2099, YEAR_2099)), *rows]
    log.write("logs/0.csv", written)
    assert log.refresh().rows == 100
    assert "4 of the 104 rows read have an impossible time" in caplog.text
    assert log.time() <= log.clock
    log.assert_counts(rows)

    # The file is appended to once the clock has passed that row, and gains a true row just like it.
    later = [*rows_between(log.clock, log.clock + 11 * HOUR, 60), fast]
    log.clock += 11 * HOUR
    log.write("logs/0.csv", written + later)
    assert log.refresh().rows == 61
    log.assert_counts(rows + later)
    log.assert_equals_rebuild()


def test_a_row_just_ahead_of_the_clock_is_seen_once_its_time_has_come(log):
    rows = arrive(log, "logs/0.csv")
    rows.append(rows[0] | {"time": log.clock + 240})
    log.write("logs/0.csv", rows)
    for wait in (0, HOUR):
        log.clock += wait
        log.refresh()
        assert log.time() == min(log.clock, rows[-1]["time"] - 240 + REFRESH)
        log.assert_counts(rows)


@pytest.mark.parametrize("zone", [1, 8])
def test_a_log_in_local_time_is_refused_with_the_remedy(log, zone):
    rows = rows_between(START, log.clock, 1000)
    log.write("logs/0.csv", [row | {"time": row["time"] + zone * HOUR} for row in rows])
    with pytest.raises(UserError, match=r"ahead of the clock.*local time.*to_utc_timestamp"):
        log.refresh()
    assert log.stored() is None


def test_a_log_whose_times_start_at_zero_is_counted(log):
    log.write("logs/0.csv", rows := rows_between(0, DAY, 50))
    assert log.refresh().rows == len(rows)


def test_files_that_are_rotated_away_change_nothing_and_leave_the_ledger(log, caplog):
    rows = []
    for number in range(12):
        rows += arrive(log, f"logs/{number}.csv", 3)
        (log.folder / f"logs/{number - 5}.csv").unlink(missing_ok=True)
        assert log.refresh().rows == 30
    log.assert_counts(rows)  # the ages go back to the first file
    assert "no longer in the log" not in caplog.text
    store = log.stored()
    assert {len(ledger.read_ledger(store.url, entry)) for entry in store.entries.values()} == {5}

    (log.folder / "logs/10.csv").unlink()
    log.refresh()
    assert "30 rows that were counted are no longer in the log" in caplog.text


def test_other_files_add_to_the_log_and_a_copy_does_not(log):
    rows = arrive(log, "logs/0.csv")
    log.refresh()
    for name in ("1.csv", "2.csv", "2.csv"):  # each batch takes the place of the one before
        shutil.rmtree(log.folder / "incoming", ignore_errors=True)
        rows += (batch := arrive(log, f"incoming/{name}", 1))
        assert log.refresh(f"data.train={log.folder}/incoming").rows == 30
        log.assert_counts(rows)

    log.write("logs/1.csv", batch)  # the last batch joins the log
    assert log.refresh().rows == 0
    log.write("export.csv", rows)
    assert log.refresh(f"data.train={log.folder}/export.csv").rows == 0
    log.assert_counts(rows)


def test_a_moved_log_is_followed_through_changes_made_on_the_way(log):
    kept, _, corrected = (arrive(log, f"logs/{number}.csv") for number in range(3))
    log.refresh()
    (log.folder / "logs").rename(log.folder / "moved")
    log.train = "moved"
    (log.folder / "moved/1.csv").unlink()
    log.write("moved/2.csv", corrected[5:])
    log.refresh()
    log.assert_counts(kept + corrected[5:])


def test_a_refresh_writes_few_segments_and_keeps_few(log, monkeypatch):
    monkeypatch.setattr(segments, "SMALL_BYTES", 0)
    log.aggregates, log.backfill = {"age": AGGREGATES["age"]}, "3d"
    rows, written, known = [], [], set()
    for hour in range(60):
        rows += arrive(log, f"logs/{hour}.csv", 1, 12)
        log.refresh()
        (entry,) = log.stored().entries.values()
        new = [each for each in entry.segments if each.parts[0].name not in known]
        written.append(sum(each.end - each.start for each in new) / SECOND / HOUR)
        known |= {each.parts[0].name for each in new}
        assert len(entry.segments) <= 10
    assert sum(written[-30:]) / 30 < 6
    log.assert_counts(rows)


def test_a_damaged_segment_is_reported_and_rebuilt(log):
    rows = arrive(log, "logs/0.csv")
    log.refresh()
    part = next(iter(log.stored().entries.values())).timeline_parts()[0]
    (log.folder / "run/lookups/parts" / part.name).write_bytes(bytes(part.size))
    with pytest.raises(UserError, match="--rebuild"):
        log.refresh()
    log.refresh(rebuild=True)
    log.assert_counts(rows)
