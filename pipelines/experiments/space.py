"""Reads what a sweep varies: the lists and ranges on the command line and under `sweep`."""

import dataclasses
import itertools
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdeepfm.configs.checks import require
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Config
from xdeepfm.configs.syntax import leaves

Point = dict[str, str]  # the text of each varied key's value
MAX_RUNS = 10_000
_NUMBER = r"-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"(log:)?({_NUMBER})\.\.({_NUMBER})")


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, both included."""

    low: float
    high: float
    is_log: bool = False
    is_whole: bool = False

    def text(self, value: float) -> str:
        """Returns a value to three digits, which is finer than a search can tell values apart."""
        scale = min(self.high - self.low, value if self.is_log else math.inf)
        digits = 0 if self.is_whole else 2 - math.floor(math.log10(scale))
        return f"{min(max(round(value, digits), self.low), self.high):.15g}"

    def __contains__(self, text: str) -> bool:
        return bool(re.fullmatch(_NUMBER, text)) and self.low <= float(text) <= self.high


Grid = dict[str, list[str] | Range]


def split_overrides(overrides: Sequence[str]) -> tuple[list[str], Grid]:
    """Returns the overrides that have one value, and the values of each varied key.

    Commas separate values, except inside brackets or quotes.
    """
    fixed: list[str] = []
    varied: Grid = {}
    for override in overrides:
        key, _, text = override.partition("=")
        values, depth, quote = [""], 0, ""
        for character in text:
            if character == "," and not depth and not quote:
                values.append("")
                continue
            if character in "'\"" and quote in ("", character):
                quote = "" if quote else character
            depth += 0 if quote else (character in "[{") - (character in "]}")
            values[-1] += character
        if _RANGE.fullmatch(text) or (len(values) > 1 and all(values)):
            varied[key] = _values(key, values)
        else:
            fixed.append(override)
    return fixed, varied


def read_grids(section: list[Any], fixed: list[str], varied: Grid) -> list[Grid]:
    """Returns the grids of the `sweep` section. A key on the command line replaces a grid's."""
    fixed_keys, grids = {text.partition("=")[0] for text in fixed}, []
    for grid in section or [{}]:
        if not isinstance(grid, dict) or not all(
            (isinstance(values, list) and values) or _RANGE.fullmatch(str(values))
            for values in grid.values()
        ):
            raise UserError(
                "sweep must hold `dotted.key: [values]` or `dotted.key: LOW..HIGH` pairs."
            )
        own = {key: _values(key, values) for key, values in grid.items() if key not in fixed_keys}
        grids.append(own | varied)
    require(
        any(grids),
        "There is nothing to sweep. Give a key several values, as in model.dim=8,16, or a range, "
        "as in model.dim=4..32.",
    )
    require(
        not any("output" in grid or "dataset.url" in grid for grid in grids),
        "A sweep chooses its runs' output and dataset.url, so they cannot be varied.",
    )
    return grids


def _values(key: str, given: list[Any] | str) -> list[str] | Range:
    values = given if isinstance(given, list) else [given]
    texts = [value if isinstance(value, str) else json.dumps(value) for value in values]
    matches = [match for match in map(_RANGE.fullmatch, texts) if match]
    if not matches:
        return list(dict.fromkeys(texts))
    require(len(texts) == 1, f"{key} takes a list of values or one range, and not both.")
    require(key != "seed", "A seed is not searched for. List the seeds, as in seed=0,1,2.")
    log, low, high = matches[0].groups()
    span = Range(float(low), float(high), is_log=bool(log))
    require(
        0 < span.high - span.low < math.inf,
        f"{key}={texts[0]} is not a range. Write two finite numbers, with the lower one first.",
    )
    require(span.low > 0 or not log, f"{key}={texts[0]}: a log range must start above 0.")
    return span


def listed_values(values: list[str] | Range) -> list[str]:
    """Returns the values of a list, or the two ends of a range."""
    return values if isinstance(values, list) else [f"{values.low:.15g}", f"{values.high:.15g}"]


def first_point(grid: Grid) -> Point:
    return {key: listed_values(values)[0] for key, values in grid.items()}


def with_key_types(grid: Grid, config: Config) -> Grid:
    """Makes a range whole if its key takes whole numbers. `config` has the grid's first point."""
    loaded, typed = dict(leaves(dataclasses.asdict(config))), dict(grid)
    for key, values in grid.items():
        if isinstance(values, Range):
            value = loaded.get(key)
            kind = type(value[0] if isinstance(value, list) else value)  # such as a single layer
            require(kind in (int, float), f"{key} is not a number. List its values, as in a,b.")
            typed[key] = dataclasses.replace(values, is_whole=kind is int)
    return typed


def grid_points(grids: list[Grid]) -> list[Point]:
    """Returns every combination of each grid's values, once."""
    points: list[Point] = []
    for grid in grids:
        lists = [listed_values(values) for values in grid.values()]
        require(
            len(points) + math.prod(map(len, lists)) <= MAX_RUNS,
            f"The sweep has over {MAX_RUNS:,} runs, which is the limit. Search it with --trials.",
        )
        points += [dict(zip(grid, values, strict=True)) for values in itertools.product(*lists)]
    return list({json.dumps(point): point for point in points}.values())


def as_overrides(point: Point) -> list[str]:
    return [f"{key}={value}" for key, value in point.items()]
