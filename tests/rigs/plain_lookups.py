"""Joins and aggregates as docs/lookups.md defines them, one row and one event at a time."""

import math


def aggregate(row, log, options, refresh, prior=None):
    """Times are seconds. `options` has the config's keys, with durations as seconds."""
    keys = [row[name] for name in options["by"]]
    kind, of, where = options["kind"], options.get("of"), options.get("where")
    if None in keys:
        return [] if kind == "last" else None
    end = math.floor(row["time"] / refresh) * refresh - options.get("delay", 0)
    events = [
        each
        for each in log
        if [each[name] for name in options["by"]] == keys and each["time"] < end
        if (of is None or each[of] is not None) and (where is None or (each[where] or 0) > 0)
    ]
    events.sort(key=lambda each: (each["time"], str(each[of]) if of else ""))

    if kind in ("age", "last"):
        remembered = []
        for each in events:
            if remembered and each["time"] - remembered[-1]["time"] > options["horizon"]:
                remembered = []
            remembered.append(each)
        is_idle = remembered and remembered[-1]["time"] < end - options["horizon"]
        events = [] if is_idle else remembered
    if "window" in options:
        events = [each for each in events if each["time"] >= end - options["window"]]

    if kind == "age":
        return row["time"] - events[0]["time"] if events else None
    if kind == "last":
        return [str(each[of]) for each in events[-options["length"] :]]
    if kind == "count":
        return len(events)
    total = sum(each[of] for each in events)
    if kind == "rate":
        return (total + options["smoothing"] * prior) / (len(events) + options["smoothing"])
    if kind == "mean":
        return total / len(events) if events else None
    return total


def as_of(row, table, key, time):
    """The newest of a table's rows that was there at the row's time."""
    there = [
        each
        for each in table
        if row[key] is not None and each[key] == row[key] and each[time] <= row["time"]
    ]
    return max(there, key=lambda each: each[time], default=None)


def as_config(options):
    durations = ("window", "horizon", "delay")
    return {key: f"{value}s" if key in durations else value for key, value in options.items()}
