"""The options of an update of the lookups."""

from dataclasses import dataclass, field

from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.lookups.ledger import LogListing


@dataclass(frozen=True)
class UpdateOptions:
    """What an update reads and keeps. The defaults count a whole log, and drop nothing."""

    now: int
    retention: int | None = None  # how far before the last update a row can still be looked up
    until: int | None = None  # the log is complete up to this time, which the lookups then have
    log: LogListing = field(default_factory=LogListing)  # the inputs that the log has now
    labels: frozenset[str] = frozenset()  # the columns that are the labels of tasks
    # Retraining gives the start of the oldest period that it trains on. The lookups must reach back
    # to it, and their time does not go back.
    trains_from: int | None = None
    date: str | None = None  # in a retraining folder, the date that fills in {date}
    dated: Data | None = None  # the `data` section with that date filled in
    marker: str | None = None  # the file that marks a side table as finished, if not _SUCCESS
    force: bool = False  # accept a side table that has lost its marker, or a log that is ahead
    rebuild: bool = False  # verify the stored side tables, and decide again which ids are exact
    forget_snapshots: bool = False  # keep only the present state of each side table

    @property
    def is_retraining(self) -> bool:
        return self.trains_from is not None
