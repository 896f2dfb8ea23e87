"""The plans that TorchRec's planner is asked to place and rate.

Its own proposers offer several for each table, so their time grows with the square of the tables.
These are a few dozen however many there are.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torchrec.distributed.planner.types import Proposer, ShardingOption

Options = list[ShardingOption]
COUNTS = 7  # of tables to cut, from one to all


def _total_time(option: ShardingOption) -> float:
    return sum(shard.perf.total for shard in option.shards)


def _longest_time(option: ShardingOption) -> float:
    return max(shard.perf.total for shard in option.shards)


def _whole_first(option: ShardingOption) -> tuple[bool, float]:
    return option.sharding_type != "table_wise", _total_time(option)


def _proposals(tables: list[Options]) -> Iterator[Options]:
    """The largest few tables are cut by row, and the others all follow one rule."""
    tables = sorted(tables, key=lambda options: -options[0].tensor.numel())
    counts = sorted({0, *np.geomspace(1, len(tables), COUNTS).round().astype(int).tolist()})
    rules: list[Callable[[ShardingOption], Any]] = [_total_time, _longest_time, _whole_first]
    for rule, cut in itertools.product(rules, ("table_row_wise", "row_wise")):
        usual = [min(options, key=rule) for options in tables]
        for count in counts:
            first = [
                next((option for option in options if option.sharding_type == cut), otherwise)
                for options, otherwise in zip(tables[:count], usual, strict=False)
            ]
            yield first + usual[count:]


class FewProposals(Proposer):  # type: ignore[misc]
    def __init__(self, left_out: set[str]) -> None:
        self.left_out = left_out  # tables that are placed by hand

    def load(self, search_space: Options, enumerator: Any = None) -> None:
        tables: dict[str, Options] = {}
        for option in search_space:
            if option.name not in self.left_out:
                tables.setdefault(option.fqn, []).append(option)
        self._coming = _proposals(list(tables.values()))

    def propose(self) -> Options | None:
        return next(self._coming, None)

    def feedback(self, *outcome: Any, **details: Any) -> None:
        """No proposal depends on how the earlier ones fared."""
