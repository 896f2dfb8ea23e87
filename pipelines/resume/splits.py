"""Lets a folder keep the split that it was started with, where today's default is another."""

import copy
import logging
from dataclasses import replace

from xdeepfm.configs.schema import Config, Data

log = logging.getLogger(__name__)


def with_stored_split(config: Config, stored: Data, place: str | None = None) -> Config:
    """Returns the config with the stored value for each key of the split that it leaves unset.

    Rows that a model has trained on would otherwise be held out. A time or a group that `stored`
    lacks is new, and takes today's default. The user is told only if `place` is given.
    """
    own, today = config.data.split, config.data.effective_split
    kept: dict[str, str] = {}
    split = replace(own)
    if own.by is None and today.by == "time" and stored.time and stored.split.by == "hash":
        split.by, kept["by"] = "hash", "hash"
    cut_its_groups = stored.group and not stored.split.whole_groups
    if own.whole_groups is None and today.whole_groups and cut_its_groups:
        split.whole_groups, kept["whole_groups"] = False, "false"
    if not kept:
        return config
    if place:
        log.warning(
            "%s keeps its own %s, which the config leaves unset. A new output takes the default.",
            place,
            " and ".join(f"data.split.{key}={value}" for key, value in kept.items()),
        )
    result = copy.deepcopy(config)
    result.data.split = split
    return result
