"""A sweep's points, from its config and its command line."""

import itertools
import json
import math
from collections.abc import Sequence
from typing import Any

from xdeepfm.configs.errors import UserError

Point = dict[str, str]  # override text, by key
MAX_RUNS = 10_000


def split_overrides(overrides: Sequence[str]) -> tuple[list[str], dict[str, list[str]]]:
    """Overrides with one value, and each other key's values. Brackets and quotes hold commas in."""
    fixed, varied = [], {}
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
        if len(values) > 1 and all(values):
            varied[key] = list(dict.fromkeys(values))
        else:
            fixed.append(override)
    return fixed, varied


def points(grids: list[Any], varied: dict[str, list[str]], fixed: set[str]) -> list[Point]:
    """The config's grids, with the command line's keys in place of their own."""
    found: list[Point] = []
    for grid in grids or [{}]:
        if not isinstance(grid, dict) or not all(
            isinstance(values, list) and values for values in grid.values()
        ):
            raise UserError("sweep must hold `dotted.key: [values]` pairs.")
        texts = {
            key: [v if isinstance(v, str) else json.dumps(v) for v in values]
            for key, values in grid.items()
            if key not in fixed
        }
        texts |= varied
        if len(found) + math.prod(map(len, texts.values())) > MAX_RUNS:
            raise UserError(f"The sweep has over {MAX_RUNS:,} runs, which is the limit.")
        found += [
            dict(zip(texts, values, strict=True)) for values in itertools.product(*texts.values())
        ]
    if not any(found):
        raise UserError(
            "There is nothing to sweep. Give a key several values, as in model.dim=8,16."
        )
    return list({json.dumps(point): point for point in found}.values())
