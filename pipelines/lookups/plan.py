"""A config's lookups, in the order in which they run."""

from collections.abc import Iterable, Mapping, Sequence

from xdeepfm.configs.schema import Data, Task
from xdeepfm.configs.tasks import label_columns
from xdeepfm.pipelines.lookups import aggregates
from xdeepfm.pipelines.lookups.base import Lookup
from xdeepfm.pipelines.lookups.joins import SideTable

AGGREGATES: dict[str, type[aggregates.Aggregation]] = {
    "count": aggregates.Count,
    "sum": aggregates.Sum,
    "mean": aggregates.Mean,
    "rate": aggregates.Rate,
    "age": aggregates.Age,
    "last": aggregates.Last,
}


def role_columns(data: Data) -> dict[str, str]:
    """Those that must be the log's own, each with its key."""
    by_key = {
        "label": data.label,
        "weight": data.weight,
        "group": data.group,
        "split.column": data.split.column,
        "time": data.time,
    }
    roles = {column: f"data.{key}" for key, column in by_key.items() if column}
    return dict.fromkeys(data.ids, "data.ids") | roles


class LookupPlan:
    def __init__(self, data: Data, joined: Mapping[str, Sequence[str]]) -> None:
        """`joined` has the columns that each join adds."""
        self.joins = [
            SideTable(name, join, joined.get(name, ()), data.time is not None)
            for name, join in data.joins.items()
        ]
        self.aggregates = [
            AGGREGATES[aggregate.kind](name, aggregate, data)
            for name, aggregate in data.aggregates.items()
        ]
        self.lookups: list[Lookup] = [*self.joins, *self.aggregates]
        self.outputs = frozenset(name for each in self.lookups for name in each.outputs)

    def dependencies_of(self, columns: Iterable[str]) -> list[Lookup]:
        """Those that give these columns, and those that give their keys."""
        wanted, found = set(columns), []
        for lookup in reversed(self.lookups):
            if wanted.intersection(lookup.outputs):
                wanted.update(lookup.keys)
                found.append(lookup)
        return found[::-1]

    def of_labels(self, tasks: Mapping[str, Task]) -> list[str]:
        """Returns the names of the aggregates that read the label, or a task's."""
        labels = label_columns(tasks).keys()
        return [
            each.name for each in self.aggregates if each.reads_label or labels & {*each.reads()}
        ]

    def rounds(self, lookups: Iterable[Lookup]) -> list[list[Lookup]]:
        """Each needs only the columns of earlier rounds. The aggregates all share one."""
        chosen = set(lookups)
        rounds: list[list[Lookup]] = []
        ready_in: dict[str, int] = {}  # by column: the first round that can read it
        groups: list[Sequence[Lookup]] = [*([join] for join in self.joins), self.aggregates]
        for group in groups:
            if own := [each for each in group if each in chosen]:
                number = max(ready_in.get(name, 0) for each in own for name in each.reads())
                if number == len(rounds):
                    rounds.append(own)
                else:
                    rounds[number] += own
                ready_in |= {name: number + 1 for each in own for name in each.outputs}
        return rounds
