"""Says which times a row can really have. A row with any other time has a broken clock."""

from xdeepfm.configs.durations import DAY

IMPOSSIBLE = "the time is impossible, or far outside the row's period (see data.backfill)"
EARLIEST = 365 * DAY  # a clock that was never set, or one read in the wrong unit, gives 1970
LEEWAY = DAY  # a log may be in local time, and a client's clock may be fast
CLOCK_SKEW = DAY // 24  # by which a row's time may follow the writing of its file
REAL_DATES = 3652 * DAY  # a log whose times are before 1980 counts them from an origin of its own


def possible_times(
    now: int,
    start: int | None = None,
    end: int | None = None,
    backfill: int = 7 * DAY,
    arrival: int | None = None,
) -> tuple[int, int]:
    """Returns the first possible time and the first impossible one, in microseconds since 1970.

    `start` and `end` are those of the period in whose files the rows lie, if there is one. A log
    that is filed by arrival may hold rows that are up to `backfill` older than their period.
    `arrival` is the time at which the rows were written, if it is known.
    """
    low = EARLIEST if start is None else max(EARLIEST, start - max(backfill, LEEWAY))
    high = (now if end is None else min(now, end)) + LEEWAY
    return low, high if arrival is None else min(high, arrival + CLOCK_SKEW)
