"""The checks for which a day's data can be refused. Each compares a measure with the baseline.

docs/checks.md describes them.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from xdeepfm.configs.schema import Checks
from xdeepfm.pipelines.artifacts.manifests import day_size_unit
from xdeepfm.pipelines.artifacts.results import DayHealth, LabelSignals
from xdeepfm.pipelines.artifacts.versions import ValueSketch
from xdeepfm.pipelines.evaluation.metrics import Z95
from xdeepfm.pipelines.evaluation.quality.baseline import Baseline, ReferenceDay, measure_at
from xdeepfm.pipelines.evaluation.quality.label_signal import MAIN_LABEL
from xdeepfm.pipelines.evaluation.quality.profile import WHOLE_ROWS

# The kinds of fault that a column can have. They are stored in a day's record.
EMPTY, NEW_VALUES, COPIED = "empty", "new_values", "copied"
SWAPPED, UNIT, LEAK = "swapped", "unit", "leak"

FEW_ROWS = 100  # fewer rows than this may all be empty, or all occur twice, by chance
MIN_SIGNAL = 0.02  # a usual AUC - 0.5 below this is too weak for a fall to mean anything
# For each measure of label signal, the number of 95% margins by which a fall is significant. The
# first two vary more than their margins say, since each half of the rows also scores the other.
SIGNIFICANT_MARGINS = {"skill": 3.3, "group_skill": 3.3, "model_skill": 2.0}
# The number of standard errors by which a rise in one column's AUC or R² is significant.
AUC_ERRORS, R2_ERRORS = 3.0, 4.5
NEW_COLUMN_LEAK_AUC = 0.95  # the AUC from which a column with no earlier measure may be a leak


@dataclass(frozen=True)
class Fault:
    text: str  # completes "The data for DATE is refused: "
    columns: tuple[str, ...] = ()
    kind: str = ""


@dataclass
class DayChecks:
    """Runs every check on one day's measures."""

    health: DayHealth
    signals: Mapping[str, LabelSignals]
    samples: Mapping[str, ValueSketch]
    references: Mapping[str, ReferenceDay]
    baseline: Baseline
    limits: Checks

    def faults(self) -> list[Fault]:
        """Returns the day's faults, without those that are only symptoms of another."""
        faults = list(self._swapped_columns())
        swapped = {name for fault in faults for name in fault.columns}
        for name in self.health["columns"]:
            if name not in swapped:
                fault = self._emptied(name) or self._changed_unit(name) or self._new_values(name)
                faults += [fault] if fault else []
        faults += self._positive_rate()
        duplicates = list(self._duplicates())
        # A row's duplicate predicts its label, and a swapped column predicts as the other one did.
        leaks = [] if duplicates and not faults else list(self._leaks(swapped))
        if not faults:  # a broken column or label would also trip these, under the wrong name
            faults += [*duplicates, *self._label_signal()]
        return [*leaks, *faults, *self._size()]

    def _size(self) -> Iterator[Fault]:
        unit = day_size_unit(self.baseline.range("rows") is not None)
        size, usual = measure_at(self.health, unit), self.baseline.range(unit)
        if size is None or usual is None or not self.limits.least_size:
            return
        share = self.limits.least_size ** (2 if usual.is_guess else 1)
        if size < min(share * usual.low, usual.low - usual.spread):
            yield Fault(f"it has {size:,} {unit}, where {usual.low:,.0f} are usual")
        # If only a sample of the day was read, its duplicates may be in the files that were not.
        largest = max(usual.high / share**1.5, usual.high + usual.spread)
        if self.health["is_sampled"] and size > largest:
            yield Fault(
                f"it has {size:,} {unit}, where {usual.high:,.0f} are usual, so some may be there "
                "twice"
            )

    def _duplicates(self) -> Iterator[Fault]:
        rise, repeated = self.limits.repeat_rise, self.health["repeated"]
        if rise == 1 or WHOLE_ROWS not in self.samples:
            return
        usual, usually_paired = self.baseline.range("repeated"), self.baseline.range("paired")
        if self.health["paired"] > 0.95 and len(self.samples[WHOLE_ROWS]) >= FEW_ROWS:
            if not (usually_paired and usually_paired.high > 0.95):
                yield Fault("its rows are there twice")
        elif usual and repeated > usual.high + max(rise, usual.spread):
            yield Fault(
                f"{repeated:.0%} of its rows repeat another, where {usual.high:.0%} is usual"
            )

        # Rows that are equal by chance are about twice as common between days as within one.
        copied, usual = self.health.get("copied", 0), self.baseline.range("copied")
        if copied > max(3 * repeated, usual.high + usual.spread if usual else 0) + rise:
            date = self.references[WHOLE_ROWS].date
            yield Fault(f"{copied:.0%} of its rows are also in {date}", (WHOLE_ROWS,), COPIED)

    def _positive_rate(self) -> Iterator[Fault]:
        rate, usual = self.health["positive_rate"], self.baseline.range("positive_rate")
        if rate in (0, 1):
            yield Fault("it does not have rows of both labels")
        elif usual:
            noise = Z95 * (usual.high * (1 - usual.high) / self.health["rows_read"]) ** 0.5
            factor = self.limits.label_change
            lowest = min(usual.low / factor, usual.low - usual.spread)
            highest = max(usual.high * factor, usual.high + usual.spread)
            highest = min(highest, 1 - (1 - usual.high) / factor**3)  # if negatives are the rarer
            if not lowest - noise <= rate <= highest + noise:
                nearest = usual.low if rate < lowest else usual.high
                text = f"its positive rate is {rate:.2%}, where {nearest:.2%} is usual"
                if rate < nearest / 5 or 1 - rate < (1 - nearest) / 5:
                    text = f"nearly all its labels are of one class: {text}"
                yield Fault(text)

    def _label_signal(self) -> Iterator[Fault]:
        """Finds labels that are inverted, or that the columns no longer predict."""
        health, share = self.health, self.limits.least_skill
        if not share:
            return
        if health.get("model_skill", 0) + 2 * health.get("model_skill_margin", 0) < -0.1:
            yield Fault(
                f"the current model scores AUC {health['auc']:.3f} on it, so the labels may be "
                "the wrong way round"
            )
            return

        usable, fallen, is_significant = 0, [], False
        for key, margins in SIGNIFICANT_MARGINS.items():
            signal, usual = measure_at(health, key), self._usual_signal(key)
            if signal is None or usual <= MIN_SIGNAL:
                continue
            usable += 1
            if signal < share * usual:
                fallen.append((key, signal, usual))
                margin = measure_at(health, f"{key}_margin") or 0
                is_significant |= signal < usual - margins * margin
        if not is_significant:
            return
        key, signal, usual = fallen[0]
        # The current model may be stale, so it decides alone only if the columns predict nothing.
        if key != "model_skill" or usable == 1:
            subject = {
                "skill": "its columns predict its labels with AUC",
                "group_skill": "its columns predict its labels with GAUC",
                "model_skill": "the current model scores AUC",
            }[key]
            yield Fault(
                f"{subject} {0.5 + signal:.3f}, where {0.5 + usual:.3f} is usual, so the labels "
                "may be broken or shuffled"
            )

    def _usual_signal(self, key: str) -> float:
        if usual := self.baseline.range(key):
            return usual.low
        return self.health.get("model_record", 0) if key == "model_skill" else 0

    def _leaks(self, exempt: set[str]) -> Iterator[Fault]:
        """Yields one fault for each column that alone predicts a label far better than before."""
        if self.limits.leak_rise >= 1:
            return
        done = set(exempt)
        for label, signals in self.signals.items():
            for name in signals["columns"]:
                if name not in done and (evidence := self._leak_evidence(label, name)):
                    done.add(name)
                    whose = "the label" if label == MAIN_LABEL else f"the label of {label}"
                    yield Fault(f"{name} seems to leak {whose}: alone it {evidence}", (name,), LEAK)

    def _leak_evidence(self, label: str, name: str) -> str | None:
        """Describes a significant rise in a column's signal, if there is one.

        A weak leak in all the rows shows in the AUC, and a strong one in a few rows in the R².
        """
        signals, rise = self.signals[label], self.limits.leak_rise
        auc, r2 = signals["columns"][name]["auc"], signals["columns"][name]["r2"]
        usual_auc = self.baseline.range("signals", label, "columns", name, "auc")
        usual_r2 = self.baseline.range("signals", label, "columns", name, "r2")
        rows = signals["rarer_class"]
        usual_rows = self.baseline.range("signals", label, "rarer_class")
        standard_error = (1 / rows + 1 / (usual_rows.low if usual_rows else rows)) ** 0.5

        def exceeds(value: float, limit: float, errors: float = AUC_ERRORS) -> bool:
            # After the arcsine transform, a share's error depends only on the number of rows.
            angles = [2 * math.asin(min(1.0, share) ** 0.5) for share in (value, limit)]
            return angles[0] - angles[1] > errors * standard_error

        if not (usual_auc and usual_r2):  # a new column, or an older release checked earlier days
            best = self._best_earlier_auc() if label == MAIN_LABEL else None
            if best and auc >= NEW_COLUMN_LEAK_AUC and exceeds(auc, best + 1.5 * rise):
                return f"scores AUC {auc:.3f}, where all columns together scored {best:.3f}"
            return None
        if exceeds(auc, usual_auc.high + max(1.5 * rise, usual_auc.spread)):
            return f"scores AUC {auc:.3f}, where {usual_auc.high:.3f} is usual"
        allowed = max(rise, usual_r2.spread, min(usual_r2.high, (1 - usual_r2.high) / 2))
        if exceeds(r2, usual_r2.high + allowed, R2_ERRORS):
            return f"explains {r2:.0%} of the label's variance, where {usual_r2.high:.0%} is usual"
        return None

    def _best_earlier_auc(self) -> float | None:
        """Returns the better of the earlier days' label signal and the current model's AUC."""
        if (usual := self.baseline.range("skill")) is None:
            return None
        return 0.5 + max(0.0, usual.high, self.health.get("model_record", 0.0))

    def _emptied(self, name: str) -> Fault | None:
        missing, rise = self.health["columns"][name]["missing"], self.limits.missing_rise
        usual = self.baseline.range("columns", name, "missing")
        if usual is None or rise == 1:
            return None
        is_gone = missing == 1 and (1 - usual.high) * self.health["rows_read"] > FEW_ROWS
        if is_gone or missing > usual.high + max(rise, usual.spread):
            text = f"{name} is empty in {missing:.0%} of its rows, where {usual.high:.0%} is usual"
            return Fault(text, (name,), EMPTY)
        return None

    def _changed_unit(self, name: str) -> Fault | None:
        column, factor = self.health["columns"][name], self.limits.unit_change
        usual = self.baseline.range("columns", name, "log_size")
        if not (usual and "log_size" in column and factor):
            return None
        allowed = max(math.log(factor), usual.spread) + 4 * column["log_size_error"]
        change = column["log_size"] - min(max(column["log_size"], usual.low), usual.high)
        if abs(change) > allowed:
            text = (
                f"the numbers in {name} are {math.exp(min(abs(change), 700)):,.1f} times "
                f"{'larger' if change > 0 else 'smaller'} than usual, as if in another unit"
            )
            return Fault(text, (name,), UNIT)
        return None

    def _new_values(self, name: str) -> Fault | None:
        column, rise = self.health["columns"][name], self.limits.unknown_rise
        if rise == 1 or "known" not in column or "spelling" not in column:
            return None
        reference, known = self.references[name], column["known"]
        usual = self.baseline.range("columns", name, "known")
        usual_gap = self.baseline.range("columns", name, "gap")
        text = f"{1 - known:.0%} of the values of {name} are unknown from {reference.date}"
        if usual and usual_gap:
            # Values drop out of use day by day, so fewer are known from an older reference day.
            expected = usual.low ** max(1, reference.days_ago / usual_gap.low)
            is_fault = known < expected - max(rise, usual.spread)
            is_fault |= expected >= 0.1 and known < expected / 10
            text += f", where {1 - expected:.0%} is usual"
        else:  # this may be a column such as a session id, whose values are all new each day
            is_category = len(self.samples[name]) < min(1000, self.health["rows_read"] / 100)
            is_fault = known < 0.02 and (is_category or column["spelling"] != reference.spelling)
        hint = ", as if in a new spelling" if known < 0.02 else ""
        return Fault(text + hint, (name,), NEW_VALUES) if is_fault else None

    def _swapped_columns(self) -> Iterator[Fault]:
        """Finds two columns that each resemble the other's earlier values more than their own."""
        if self.limits.unknown_rise >= 1:
            return
        own_overlap = {}  # for each column that has drifted unusually far
        for name, column in self.health["columns"].items():
            usual = self.baseline.range("columns", name, "drift")
            limit = usual.high + min(0.1, (1 - usual.high) / 2) if usual else 0.1
            if column.get("drift", 0) > limit:
                own_overlap[name] = 1 - column["drift"]

        def resembles(name: str, other: str) -> bool:
            overlap = self.samples[name].overlap(self.references[other].sample)
            own = own_overlap[name]
            return overlap > 3 * own + 0.02 or 1 - overlap < (1 - own) / 3

        for first, second in itertools.combinations(own_overlap, 2):
            if resembles(first, second) and resembles(second, first):
                text = f"the columns {first} and {second} seem to be swapped"
                yield Fault(text, (first, second), SWAPPED)
