"""The keys under `retrain`."""

from dataclasses import dataclass

from xdeepfm.configs.periods import Periods
from xdeepfm.configs.schema.gate import Checks, Gate
from xdeepfm.configs.schema.option import option


@dataclass
class Retrain:
    period: str = option(
        "1d",
        "The time that one run covers: `1d`, or a number of hours that divides a day. With hours, "
        "`--date` is given as `2026-03-31T14`.",
    )
    window: int = option(
        1,
        "The number of periods that a cold start trains on, ending at its date. A warm start "
        "learns the rows that its ancestors have not, as far back as this or `data.backfill`.",
        least=1,
        most=1000,
    )
    repeat_days: bool = option(
        False,
        "Whether a warm start trains again on rows in the window that its parent has already "
        "learned.",
    )
    replay_rows: int = option(
        131_072,
        "The size of each version's sample of the rows that it has learned. A warm start with "
        "fewer new rows than this adds older ones from the sample. Set to 0 to keep no sample.",
        least=0,
    )
    replay_ratio: float = option(
        4.0, "The most older rows that a warm start adds for each new row.", least=0
    )
    warm_steps: int | None = option(
        128,
        "A warm start trains for one epoch, and for more epochs if they fit in this many steps a "
        "day. If null, it trains as long as a cold start.",
        least=1,
    )
    warm_gain: float = option(
        0.02, "The value of `train.least_gain` during a warm start's further epochs.", least=0
    )
    on_change: str = option(
        "refuse",
        "What happens when a changed feature or architecture rules out a warm start.",
        choices=("refuse", "cold"),
    )
    rebuild_days: int | None = option(
        None,
        "If set, a run starts cold, with new vocabularies, this many days after the last cold "
        "start.",
        least=1,
    )
    growth: float = option(
        0.5,
        "In one run, a vocabulary may grow by this share of its size, or by `least_growth` values "
        "if that is more.",
        least=0,
    )
    least_growth: int = option(
        10_000,
        "The number of values by which even a small vocabulary may grow in one run.",
        least=0,
    )
    half_life_days: int | None = option(
        30,
        "The counts of values, and AdaGrad's sums, halve over this many days of data. If null, "
        "they do not decay.",
        least=1,
    )
    evict_days: int | None = option(
        60,
        "A value loses its id after this many days of data in which it does not occur. If null, "
        "no value is evicted.",
        least=1,
    )
    keep: int = option(
        7,
        "The number of versions that are kept in addition to the current version and its parent.",
        least=1,
    )
    keep_days: int = option(
        90,
        "The number of days whose records and logs are kept. They are always kept for the whole "
        "window.",
        least=28,
    )
    allow: list[str] = option(
        [],
        "The model classes of earlier versions that may be imported, in addition to `model.name`.",
    )
    checks: Checks = option(Checks())
    gate: Gate = option(Gate())

    @property
    def periods(self) -> Periods:
        return Periods.of(self.period)
