"""`xdeepfm refresh`: counts what has changed in a log and reads the side tables again."""

import logging
from dataclasses import dataclass, replace

from xdeepfm.configs.checks import require
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Config
from xdeepfm.pipelines.artifacts.bundle import Bundle
from xdeepfm.pipelines.artifacts.lookups import StoredLookups, folder_in, locked
from xdeepfm.pipelines.artifacts.staged import remove_all_staged
from xdeepfm.pipelines.engine.choice import GetSpark
from xdeepfm.pipelines.lookups.columns import format_time, now
from xdeepfm.pipelines.lookups.event_scan import LogStats
from xdeepfm.pipelines.lookups.options import UpdateOptions
from xdeepfm.pipelines.retraining import days, status
from xdeepfm.pipelines.retraining.live_log import LiveLog, retention_of
from xdeepfm.pipelines.retraining.lookups import LookupUpdate, current_bundle

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Refreshed:
    url: str
    rows: int  # how many rows were new
    time: int | None  # the time up to which all aggregates are complete, if there are any


def refresh(
    config: Config,
    get_spark: GetSpark,
    until: int | None,
    rebuild: bool,
    force: bool,
    forget_snapshots: bool,
) -> Refreshed:
    data, url = config.data, folder_in(config.output)
    require(
        data.has_lookups,
        "The config has no data.joins or data.aggregates, so there is nothing to refresh.",
    )
    require(
        bool(data.train) or not data.aggregates, "data.train is not set. It names the log to count."
    )
    bundle = current_bundle(config.output)
    options = UpdateOptions(
        now(),
        retention_of(config),
        until,
        marker=config.retrain.checks.marker,
        force=force,
        rebuild=rebuild,
        forget_snapshots=forget_snapshots,
    )

    with locked(url, rebuild) as (served, lock):
        options = replace(options, now=now())  # the lock may have taken a while
        store = _without_aggregates(served, bundle) if rebuild else served
        live_log = LiveLog(config, bundle, served, get_spark)
        if days.has_date(data):
            end = options.now if until is None else min(until, options.now)
            live_log.search_to_time(end, until is not None, store)
            date = live_log.newest_period(end)
            options = replace(options, date=date, dated=days.with_date(data, date))
        elif live_log.aggregates:
            live_log.search_splits()
        store, stats = LookupUpdate(config, live_log, served, options, get_spark).run(store)
        _check_unreadable(stats, live_log, data.max_rejected)
        lock.check()
        store.publish()
        remove_all_staged(url)
    status.publish_after_refresh(config.output)

    entries = (store.entries.get(each.fingerprint) for each in live_log.aggregates)
    complete_until = min((entry.until for entry in entries if entry), default=None)
    if complete_until is None:
        log.info("The lookups at %s are up to date.", url)
    else:
        log.info(
            f"Of the {stats.rows():,} rows read, {stats.new:,} were new. The lookups at "
            f"{url} have what was known at {format_time(complete_until)}."
        )
    return Refreshed(url, stats.new, complete_until)


def _without_aggregates(served: StoredLookups, bundle: Bundle | None) -> StoredLookups:
    """Returns the starting point of a rebuild. Side tables stay, as their past cannot be reread."""
    tables = {key: entry for key, entry in served.entries.items() if entry.stamp}
    dataset = served.dataset or (bundle.source["dataset"] if bundle else None)
    return replace(served, entries=tables, dataset=dataset, sources=None, row_columns=None)


def _check_unreadable(stats: LogStats, live_log: LiveLog, max_rejected: float) -> None:
    """Rows that the checks have already refused do not hold up the rest of the log."""
    unreadable = {key: each.unreadable for key, each in stats.read.items() if each.unreadable}
    if not unreadable:
        return
    inputs = live_log.listing().inputs
    examples = "".join(f"\n  {example}" for example in stats.examples)
    summary = f"{sum(unreadable.values()):,} of the {stats.rows():,} rows cannot be read"
    unchecked = sum(rows for key, rows in unreadable.items() if not inputs[key].is_withheld)
    if unchecked > max_rejected * stats.rows():
        raise UserError(
            f"{summary}, and data.max_rejected allows a share of {max_rejected:g}. The lookups "
            f"stay as they were. For example:{examples}"
        )
    log.warning(f"{summary}, and are not counted. For example:{examples}")
