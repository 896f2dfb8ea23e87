"""Proposes aggregates for a log that has a time: those of the ids that change most."""

import numpy as np

from xdeepfm.configs.schema import Aggregate, Data
from xdeepfm.pipelines.autoconfig.guess import Guess
from xdeepfm.pipelines.autoconfig.roles import share_moved
from xdeepfm.pipelines.autoconfig.times import DAY, HOUR
from xdeepfm.pipelines.features.cells import Text
from xdeepfm.pipelines.readers.records import simplify

LEAST_ROWS, LEAST_IDS, LEAST_ROWS_AN_ID = 2000, 30, 5
BUSY_ROWS_AN_HOUR = 200
LEAST_PERIODS = 20  # of `data.refresh`, that the log spans
MOST_MOVED = 0.05  # half the share of rows at which preprocessing refuses a label's aggregate
TURNOVER = 0.05  # the share of the newest rows' ids that are new, from which an age is proposed


def propose_aggregates(guesses: dict[str, Guess], rows: float, data: Data) -> dict[str, str]:
    """Sets them in `data`, adds their features to `guesses`, and returns comments by key."""
    if data.time is None or rows < LEAST_ROWS:
        return {}
    seconds = guesses[data.time].seconds
    assert seconds is not None
    turnovers = {
        name: _turnover(guess.ids, seconds)
        for name, guess in guesses.items()
        if guess.ids and guess.features.get(name, {}).get("kind") == "categorical"
        if LEAST_IDS <= len(guess.ids.values) <= rows / LEAST_ROWS_AN_ID
    }
    if not turnovers or not (periods := _periods(seconds, rows)):
        return {}
    data.refresh, *windows = periods

    taken = set(
        map(simplify, [data.label, *guesses, *(n for g in guesses.values() for n in g.features)])
    )
    # Training rows would see the labels of the old rows that are held out with their groups.
    has_rates = share_moved(guesses, data) <= MOST_MOVED
    keys = sorted(turnovers, key=lambda name: -turnovers[name])[:2]
    for key, own_windows in zip(keys, (windows, windows[1:]), strict=False):
        proposed = {
            f"{key}_{kind}_{window}": Aggregate(kind, [key], window=window)
            for kind in (("count", "rate") if has_rates else ("count",))
            for window in own_windows
        }
        if turnovers[key] > TURNOVER:
            proposed[f"{key}_age"] = Aggregate("age", [key])
        for name, aggregate in proposed.items():
            if simplify(name) not in taken:
                data.aggregates[name] = aggregate
                guesses[name] = Guess({name: {"kind": "numeric"}})
    return {
        "refresh": "how often you will run `xdeepfm refresh` for the model in service",
        "aggregates": "of earlier rows; set data.label_delay if labels arrive late"
        if has_rates
        else "of earlier rows; no label rates, since they would show held-out groups' labels",
    }


def _turnover(ids: Text, seconds: np.ndarray) -> float:
    """The share of the newest fifth of the rows whose id is in no earlier row."""
    is_late = seconds >= np.nanquantile(seconds, 0.8)
    return float(np.isin(ids.index[is_late], ids.index[~is_late], invert=True).mean())


def _periods(seconds: np.ndarray, rows: float) -> tuple[str, str, str] | None:
    """`data.refresh`, a short window and a long one. None if the log spans too little."""
    known = seconds[~np.isnan(seconds)]
    span = np.ptp(np.quantile(known, [0.01, 0.99]))
    if not (known % DAY).any():
        period, choice = DAY, ("1d", "7d", "30d")
    elif (known % HOUR).any() and rows * HOUR > BUSY_ROWS_AN_HOUR * span:
        period, choice = HOUR // 6, ("10m", "1h", "24h")
    else:
        period, choice = HOUR, ("1h", "24h", "7d")
    return choice if span >= LEAST_PERIODS * period else None
