"""The types of retraining's status, as `xdeepfm versions --json` prints it.

Scripts read these keys, so they keep their names. docs/retraining.md describes them.
"""

from collections.abc import Iterable
from typing import TypedDict

from xdeepfm.pipelines.artifacts.results import DayHealth, GateMetrics, Metrics


class VersionStatus(TypedDict):
    name: str
    date: str
    period_hours: int
    is_current: bool
    start: str  # "warm" or "cold"
    parent: str | None
    created: str
    candidate: Metrics  # its own metrics at its gate
    parent_metrics: Metrics | None


class RowCounts(TypedDict):
    """What has become of one period's rows."""

    arrived: int
    late: int  # came after the period was first checked
    learned: int  # by the current version or its ancestors
    left_out: int  # of training
    reason: str | None  # why rows are left out, even if nobody has read how many
    is_estimate: bool  # whether the four above come from a sample
    # These are None unless the aggregates have a record of the period.
    counted: int | None
    counted_late: int | None  # came when the aggregates had already passed their time
    impossible_times: int | None  # not counted, for that reason
    labels_withheld: int | None  # counted without their labels, since the checks refused them


class OutcomeStatus(TypedDict):
    """One thing that happened to a period."""

    outcome: str
    time: str | None
    version: str | None
    refused_by: str | None
    causes: list[str]
    gate: GateMetrics | None


class DayStatus(TypedDict):
    date: str
    outcome: str
    refused_by: str | None  # "check" or "gate"
    causes: list[str]
    version: str | None
    is_new_normal: bool
    health: DayHealth
    gate: GateMetrics | None
    rows: RowCounts
    history: list[OutcomeStatus]  # oldest first


class LastRunStatus(TypedDict):
    date: str
    outcome: str  # "promoted", "refused", "deferred", "late" or "failed"
    message: str
    finished: str


class RegistryStatus(TypedDict):
    output: str
    period_hours: int
    current: str | None
    rolled_back_at: str | None
    aggregates_time: str | None  # they have what was known then
    last_run: LastRunStatus | None
    versions: list[VersionStatus]
    days: list[DayStatus]


def total_rows(days: Iterable[DayStatus], key: str) -> int | None:
    """Adds up one of the row counts. Returns None if no period has it."""
    counts = [day["rows"][key] for day in days]  # type: ignore[literal-required]
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def left_out_by_reason(days: Iterable[DayStatus]) -> dict[str, list[DayStatus]]:
    """Returns the periods that have rows left out of training, grouped by the reason."""
    found: dict[str, list[DayStatus]] = {}
    for day in days:
        if reason := day["rows"]["reason"]:
            found.setdefault(reason, []).append(day)
    return found
