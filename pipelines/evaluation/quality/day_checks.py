"""The checks for which a period's data can be refused. Each compares a measure with the baseline.

Those on its totals are in totals.py. docs/retraining.md describes them all.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from xdeepfm.configs.schema import Checks
from xdeepfm.pipelines.artifacts.results import DayHealth, LabelSignals
from xdeepfm.pipelines.artifacts.versions import ValueSketch
from xdeepfm.pipelines.evaluation.quality.baseline import Baseline, ReferenceDay, measure_at
from xdeepfm.pipelines.evaluation.quality.label_signal import MAIN_LABEL
from xdeepfm.pipelines.evaluation.quality.profile import WHOLE_ROWS
from xdeepfm.pipelines.evaluation.quality.totals import FEW_ROWS, SIGMAS, TotalChecks, draws

# The kinds of fault that a column can have. They are stored in a day's record.
EMPTY, NEW_VALUES, COPIED = "empty", "new_values", "copied"
SWAPPED, UNIT, LEAK = "swapped", "unit", "leak"

MIN_SIGNAL = 0.02  # a usual AUC - 0.5 below this is too weak for a fall to mean anything
# For each measure of label signal, the number of 95% margins by which a fall is significant. The
# first two vary more than their margins say, since each half of the rows also scores the other.
SIGNIFICANT_MARGINS = {"skill": 3.3, "group_skill": 3.3, "model_skill": 2.0}
# The number of standard errors by which a rise in one column's AUC or R² is significant.
AUC_ERRORS, R2_ERRORS = 3.0, 4.5
NEW_COLUMN_LEAK_AUC = 0.95  # the AUC from which a column with no earlier measure may be a leak
HOURLY_KNOWN_PRIOR = 0.1  # the assumed standard deviation of an hour's share of known values


@dataclass(frozen=True)
class Fault:
    text: str  # completes "The data for DATE is refused: "
    columns: tuple[str, ...] = ()
    kind: str = ""


@dataclass
class DayChecks:
    """Runs every check on one period's measures."""

    health: DayHealth
    signals: Mapping[str, LabelSignals]
    samples: Mapping[str, ValueSketch]
    references: Mapping[str, ReferenceDay]
    baseline: Baseline
    limits: Checks
    trusts_model: bool = True  # False if aggregates may show the model the period's own labels

    def faults(self) -> list[Fault]:
        """Returns the period's faults, without those that are only symptoms of another."""
        faults = list(self._swapped_columns())
        swapped = {name for fault in faults for name in fault.columns}
        for name in self.health["columns"]:
            if name not in swapped:
                fault = self._emptied(name) or self._changed_unit(name) or self._new_values(name)
                faults += [fault] if fault else []
        totals = TotalChecks(self.health, self.baseline, self.limits)
        faults += map(Fault, totals.labels(self.trusts_model))
        duplicates = list(self._duplicates(totals))
        # A row's duplicate predicts its label, and a swapped column predicts as the other one did.
        leaks = [] if duplicates and not faults else list(self._leaks(swapped))
        if not faults:  # a broken column or label would also trip these, under the wrong name
            # Shuffled labels leave groups without positives too, so they are looked for first.
            labels = list(self._label_signal()) or map(Fault, totals.groups_without_positives())
            faults += [*duplicates, *labels]
        return [*leaks, *faults, *map(Fault, totals.size())]

    def _duplicates(self, totals: TotalChecks) -> Iterator[Fault]:
        if self.limits.repeat_rise == 1 or WHOLE_ROWS not in self.samples:
            return
        yield from map(Fault, totals.repeats(len(self.samples[WHOLE_ROWS])))
        if reference := self.references.get(WHOLE_ROWS):
            yield from (Fault(text, (WHOLE_ROWS,), COPIED) for text in totals.copies(reference))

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

        # Columns predict less from fewer rows, so they cannot be held to larger periods' signal.
        rows = self.baseline.range("rows_read")
        is_smaller = rows and rows.is_rough and health["rows_read"] < 0.7 * rows.low
        usable, fallen, is_significant = 0, [], False
        for key, margins in SIGNIFICANT_MARGINS.items():
            signal, usual = measure_at(health, key), self._usual_signal(key)
            if signal is None or usual <= MIN_SIGNAL or (is_smaller and key != "model_skill"):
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
        count = draws(self.health)
        is_gone = missing == 1 and (1 - usual.high) * count > FEW_ROWS
        if is_gone or missing > usual.high + max(rise, usual.spread, _chance(0.5, count, count)):
            text = f"{name} is empty in {missing:.0%} of its rows, where {usual.high:.0%} is usual"
            return Fault(text, (name,), EMPTY)
        return None

    def _changed_unit(self, name: str) -> Fault | None:
        column, factor = self.health["columns"][name], self.limits.unit_change
        usual = self.baseline.range("columns", name, "log_size")
        if not (usual and "log_size" in column and factor):
            return None
        error = column["log_size_error"] * (self.health["rows_read"] / draws(self.health)) ** 0.5
        allowed = max(math.log(factor) * (3 if usual.is_rough else 1), usual.spread) + 4 * error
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
        is_respelt = column["spelling"] != _spelling(reference.health, name)
        if usual and usual_gap and not usual.is_rough:
            # Values drop out of use over time, so fewer are known from an older reference.
            expected = usual.low ** max(1, reference.periods_ago / max(1, usual_gap.low))
            chance = _chance(0.5, draws(self.health), draws(reference.health))
            if self.baseline.is_hourly:
                chance = math.hypot(chance, SIGMAS * usual.deviation(HOURLY_KNOWN_PRIOR))
            is_fault = known < expected - max(rise, usual.spread, chance)
            if expected >= 0.1 and known < expected / 10:
                is_fault |= is_respelt or not self.baseline.is_hourly
            text += f", where {1 - expected:.0%} is usual"
        else:
            # This may be a column such as a session id, whose values are all new each day. Even
            # one with few values may depend on the time of day.
            is_category = len(self.samples[name]) < min(1000, self.health["rows_read"] / 100)
            is_fault = known < 0.02 and (
                is_respelt or (is_category and not self.baseline.is_hourly)
            )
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
            counts = draws(self.health), draws(self.references[other].health)
            if overlap - own < _chance((overlap + own) / 2, *counts):
                return False
            return overlap > 3 * own + 0.02 or 1 - overlap < (1 - own) / 3

        for first, second in itertools.combinations(own_overlap, 2):
            if resembles(first, second) and resembles(second, first):
                text = f"the columns {first} and {second} seem to be swapped"
                yield Fault(text, (first, second), SWAPPED)


def _chance(share: float, count: int, other_count: int) -> float:
    """Returns the largest difference that chance explains between two samples' shares."""
    return SIGMAS * float(max(0.0, share * (1 - share)) * (1 / count + 1 / other_count)) ** 0.5


def _spelling(health: DayHealth, column: str) -> str | None:
    return health.get("columns", {}).get(column, {}).get("spelling")
