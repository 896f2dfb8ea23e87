"""The faults for which a day is refused. Each compares a measure with what is usual."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from xdeepfm.configs.schema import Checks
from xdeepfm.pipelines.artifacts import migrations
from xdeepfm.pipelines.artifacts.samples import ValueSample
from xdeepfm.pipelines.evaluation.metrics import Z95
from xdeepfm.pipelines.evaluation.quality.baseline import Reference, Usual
from xdeepfm.pipelines.evaluation.quality.leaks import MAIN_LABEL
from xdeepfm.pipelines.evaluation.quality.profile import WHOLE_ROWS
from xdeepfm.pipelines.storage import Json

LEAST_SKILL = 0.02  # AUC above 0.5, below which a measure of skill says nothing
# The 95% margins by which a fall in skill is beyond chance. With counts, each half of the rows both
# teaches and is scored, which makes the result vary more than its margin says.
SKILL_MARGINS = {"skill": 3.3, "group_skill": 3.3, "model_skill": 2.0}
FEW_ROWS = 100  # fewer may all be empty, or all come twice, by chance
# What was wrong with a column. After the last two, a number's scaler and edges no longer fit.
EMPTY, NEW_VALUES, COPIED, SWAPPED, UNIT = "empty", "new_values", "copied", "swapped", "unit"
LEAK = "leak"
# The standard errors by which a rise in a column's AUC or R² is beyond chance.
AUC_ERRORS, R2_ERRORS = 3.0, 4.5
GIVES_AWAY = 0.95  # the AUC from which a column with no earlier measure may be a leak


@dataclass(frozen=True)
class Fault:
    text: str
    columns: tuple[str, ...] = ()
    kind: str = ""


@dataclass
class Examination:
    health: Json
    signals: Json  # as `SignalSample` measures them
    samples: Mapping[str, ValueSample]
    references: Mapping[str, Reference]
    usual: Usual
    limits: Checks

    def faults(self) -> list[Fault]:
        found = list(self._swaps())
        swapped = {name for fault in found for name in fault.columns}
        for name in self.health["columns"]:
            own = itertools.chain(self._empty(name), self._unit(name), self._new_values(name))
            if name not in swapped:
                found += itertools.islice(own, 1)
        found += self._rate()
        repeats = list(self._repeats())
        # A row's repeat predicts its label, and a swapped column predicts as the other one did.
        leaks = [] if repeats and not found else list(self._leaks(swapped))
        if not found:  # a broken column or label would set these off too, under the wrong name
            found += [*repeats, *self._skill()]
        return [*leaks, *found, *self._size()]

    def _size(self) -> Iterator[Fault]:
        unit = migrations.day_size_unit(self.usual.band("rows") is not None)
        size, band = self.health[unit], self.usual.band(unit)
        if band is None or not self.limits.least_size:
            return
        share = self.limits.least_size ** (2 if band.is_guess else 1)
        if size < min(share * band.low, band.low - band.spread):
            yield Fault(f"it has {size:,} {unit}, where {band.low:,.0f} are usual")
        # In a part of a large day, a row's repeat may not have been read.
        if self.health["is_sampled"] and size > max(
            band.high / share**1.5, band.high + band.spread
        ):
            yield Fault(
                f"it has {size:,} {unit}, where {band.high:,.0f} are usual, so some may be there "
                "twice"
            )

    def _repeats(self) -> Iterator[Fault]:
        rise, repeated = self.limits.repeat_rise, self.health["repeated"]
        if rise == 1 or WHOLE_ROWS not in self.samples:
            return
        counts, band = self.samples[WHOLE_ROWS].counts, self.usual.band("repeated")
        was_doubled = self.usual.band("paired")
        if self.health["paired"] > 0.95 and len(counts) >= FEW_ROWS:
            if not (was_doubled and was_doubled.high > 0.95):
                yield Fault("its rows are there twice")
        elif band and repeated > band.high + max(rise, band.spread):
            yield Fault(
                f"{repeated:.0%} of its rows repeat another, where {band.high:.0%} is usual"
            )

        # Rows that are alike by chance are about twice as common between days as within one.
        copied, band = self.health.get("copied", 0), self.usual.band("copied")
        if copied > max(3 * repeated, band.high + band.spread if band else 0) + rise:
            date = self.references[WHOLE_ROWS].date
            yield Fault(f"{copied:.0%} of its rows are also in {date}", (WHOLE_ROWS,), COPIED)

    def _rate(self) -> Iterator[Fault]:
        rate, band = self.health["positive_rate"], self.usual.band("positive_rate")
        if rate in (0, 1):
            yield Fault("it does not have rows of both labels")
        elif band:
            chance = Z95 * (band.high * (1 - band.high) / self.health["rows_read"]) ** 0.5
            factor = self.limits.label_change
            least = min(band.low / factor, band.low - band.spread)
            most = max(band.high * factor, band.high + band.spread)
            most = min(most, 1 - (1 - band.high) / factor**3)  # where the negatives are rarer
            if not least - chance <= rate <= most + chance:
                usual = band.low if rate < least else band.high
                text = f"its positive rate is {rate:.2%}, where {usual:.2%} is usual"
                is_one_class = rate < usual / 5 or 1 - rate < (1 - usual) / 5
                yield Fault(
                    f"nearly all its labels are of one class: {text}" if is_one_class else text
                )

    def _skill(self) -> Iterator[Fault]:
        """The current model may be stale, so it decides alone only where counts predict nothing."""
        health, share = self.health, self.limits.least_skill
        if not share:
            return
        if health.get("model_skill", 0) + 2 * health.get("model_skill_margin", 0) < -0.1:
            yield Fault(
                f"the current model scores AUC {health['auc']:.3f} on it, so the labels may be "
                "the wrong way round"
            )
            return
        bands = {key: self.usual.band(key) for key in ("skill", "group_skill", "model_skill")}
        usual = {key: band.low for key, band in bands.items() if band}
        usual.setdefault("model_skill", health.get("model_record", 0))
        usual = {key: low for key, low in usual.items() if key in health and low > LEAST_SKILL}
        fallen = [key for key, low in usual.items() if health[key] < share * low]
        is_beyond_chance = any(
            health[key] < usual[key] - SKILL_MARGINS[key] * health[f"{key}_margin"]
            for key in fallen
        )
        if is_beyond_chance and (fallen != ["model_skill"] or len(usual) == 1):
            key = fallen[0]
            who = "the current model scores" if key == "model_skill" else "its columns predict"
            yield Fault(
                f"{who} {'GAUC' if key == 'group_skill' else 'AUC'} {0.5 + health[key]:.3f}, where "
                f"{0.5 + usual[key]:.3f} is usual, so the labels may be broken or shuffled"
            )

    def _leaks(self, excused: set[str]) -> Iterator[Fault]:
        """Names each column that alone predicts a label far better than it used to, once."""
        named = set(excused)
        for label, signals in self.signals.items() if self.limits.leak_rise < 1 else ():
            for name in signals["columns"]:
                if name not in named and (evidence := self._leak_evidence(label, name)):
                    named.add(name)
                    whose = "the label" if label == MAIN_LABEL else f"the label of {label}"
                    yield Fault(f"{name} seems to leak {whose}: alone it {evidence}", (name,), LEAK)

    def _leak_evidence(self, label: str, name: str) -> str | None:
        """A weak leak in all rows shows in the AUC, and a plain one in a few rows in the R²."""
        signals, rise = self.signals[label], self.limits.leak_rise
        own, rows = signals["columns"][name], signals["rarer_class"]
        auc, r2 = (self.usual.band("signals", label, "columns", name, key) for key in ("auc", "r2"))
        usual_rows = self.usual.band("signals", label, "rarer_class")
        error = (1 / rows + 1 / (usual_rows.low if usual_rows else rows)) ** 0.5

        def exceeds(value: float, limit: float, errors: float = AUC_ERRORS) -> bool:
            """The error of a share's arcsine depends only on the rows that it was measured on."""
            angles = [2 * math.asin(min(1.0, share) ** 0.5) for share in (value, limit)]
            return angles[0] - angles[1] > errors * error

        if not (auc and r2):  # the column is new, or earlier days were checked by an older release
            best = self._best_earlier_auc() if label == MAIN_LABEL else None
            if best and own["auc"] >= GIVES_AWAY and exceeds(own["auc"], best + 1.5 * rise):
                return f"scores AUC {own['auc']:.3f}, where all columns together scored {best:.3f}"
            return None
        if exceeds(own["auc"], auc.high + max(1.5 * rise, auc.spread)):
            return f"scores AUC {own['auc']:.3f}, where {auc.high:.3f} is usual"
        allowed = max(rise, r2.spread, min(r2.high, (1 - r2.high) / 2))
        if exceeds(own["r2"], r2.high + allowed, R2_ERRORS):
            return f"explains {own['r2']:.0%} of its variance, where {r2.high:.0%} is usual"
        return None

    def _best_earlier_auc(self) -> float | None:
        """Returns the AUC of all columns together, by earlier days' counts or by the model."""
        if (band := self.usual.band("skill")) is None:
            return None
        return 0.5 + max(0.0, band.high, self.health.get("model_record", 0.0))

    def _empty(self, name: str) -> Iterator[Fault]:
        missing = self.health["columns"][name]["missing"]
        band, rise = self.usual.band("columns", name, "missing"), self.limits.missing_rise
        if band is None or rise == 1:
            return
        is_gone = missing == 1 and (1 - band.high) * self.health["rows_read"] > FEW_ROWS
        if is_gone or missing > band.high + max(rise, band.spread):
            text = f"{name} is empty in {missing:.0%} of its rows, where {band.high:.0%} is usual"
            yield Fault(text, (name,), EMPTY)

    def _unit(self, name: str) -> Iterator[Fault]:
        own, band = self.health["columns"][name], self.usual.band("columns", name, "log_size")
        if not (band and "log_size" in own and self.limits.unit_change):
            return
        allowed = max(math.log(self.limits.unit_change), band.spread) + 4 * own["log_size_error"]
        change = own["log_size"] - min(max(own["log_size"], band.low), band.high)
        if abs(change) > allowed:
            text = (
                f"the numbers in {name} are {math.exp(min(abs(change), 700)):,.1f} times "
                f"{'larger' if change > 0 else 'smaller'} than usual, as if in another unit"
            )
            yield Fault(text, (name,), UNIT)

    def _new_values(self, name: str) -> Iterator[Fault]:
        own, rise = self.health["columns"][name], self.limits.unknown_rise
        if rise == 1 or "known" not in own or "spelling" not in own:
            return
        reference, known = self.references[name], own["known"]
        band, gaps = (self.usual.band("columns", name, key) for key in ("known", "gap"))
        text = f"{1 - known:.0%} of the values of {name} are unknown from {reference.date}"
        if band and gaps:
            expected = band.low ** max(1, reference.gap / gaps.low)  # values leave day by day
            is_fault = known < expected - max(rise, band.spread)
            is_fault |= expected >= 0.1 and known < expected / 10
            text += f", where {1 - expected:.0%} is usual"
        else:  # this may be a column such as a session's id, whose values are all new each day
            is_category = len(self.samples[name]) < min(1000, self.health["rows_read"] / 100)
            is_fault = known < 0.02 and (is_category or own["spelling"] != reference.spelling)
        if is_fault:
            hint = ", as if in a new spelling" if known < 0.02 else ""
            yield Fault(text + hint, (name,), NEW_VALUES)

    def _swaps(self) -> Iterator[Fault]:
        """Two columns, each of which is much more like the other's earlier values than its own."""
        columns = self.health["columns"]
        unlike = {}
        for name, own in columns.items():
            band = self.usual.band("columns", name, "drift")
            if own.get("drift", 0) > (band.high + min(0.1, (1 - band.high) / 2) if band else 0.1):
                unlike[name] = 1 - own["drift"]

        def is_like(name: str, other: str) -> bool:
            overlap = self.samples[name].overlap(self.references[other].sample)
            return overlap > 3 * unlike[name] + 0.02 or 1 - overlap < (1 - unlike[name]) / 3

        for first, second in itertools.combinations(unlike, 2):
            if self.limits.unknown_rise < 1 and is_like(first, second) and is_like(second, first):
                text = f"the columns {first} and {second} seem to be swapped"
                yield Fault(text, (first, second), SWAPPED)
