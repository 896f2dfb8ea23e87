"""Keeps a past row from being scored with its own outcome.

A row with no time gets the newest lookups, which is right for a live request. A row that has a
label has happened already, so an aggregate of the label may have counted it.
"""

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Config, Data
from xdeepfm.configs.tasks import label_columns
from xdeepfm.pipelines.features.cells import text_and_lists, to_mask, to_text
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.lookups.plan import LookupPlan
from xdeepfm.pipelines.readers.records import Records
from xdeepfm.pipelines.readers.text_types import NOT_AVAILABLE


def outcome_columns(config: Config, plan: LookupPlan) -> list[str]:
    """Returns the label's column and the tasks', or none if no aggregate in use reads any."""
    has_any = bool(_label_aggregates(config, plan))
    return list(dict.fromkeys([config.data.label, *label_columns(config.tasks)])) if has_any else []


def refuse_untimed(config: Config, plan: LookupPlan, records: Records, source: str) -> None:
    """Refuses labelled rows that have no times. Among rows that have, such a row is rejected."""
    aggregates, data = _label_aggregates(config, plan), config.data
    if not aggregates:
        return
    is_timed = _has_value(records, str(data.time), data)
    labels = (_has_value(records, name, data) for name in outcome_columns(config, plan))
    has_own = np.logical_and.reduce([_has_value(records, name, data) for name in aggregates])
    at_fault = np.logical_or.reduce(list(labels)) & ~is_timed & ~has_own & records.readable()
    leak = f"data.aggregates.{aggregates[0]} would hold"
    if at_fault.any() and not is_timed.any():
        raise UserError(
            f"{source} has rows with a label and no {data.time!r}, so {leak} their own outcomes. "
            "Give them their time. To score them as of now, leave out the label."
        )
    reason = f"it has a label and no {data.time!r}, so {leak} its own outcome"
    records.problems.add(np.flatnonzero(at_fault), reason)


def _label_aggregates(config: Config, plan: LookupPlan) -> list[str]:
    of_labels = plan.of_labels(config.tasks)
    in_use = plan.dependencies_of(Encoder(config.features).columns()) if of_labels else []
    return [name for name in of_labels if any(name in each.outputs for each in in_use)]


def _has_value(records: Records, name: str, data: Data) -> np.ndarray:
    found = np.zeros(len(records), bool)
    text, lists = text_and_lists(records.columns.get(name, pa.nulls(len(records), pa.string())))
    if lists is not None:
        found |= to_mask(lists.is_valid())
    if text is not None:
        cells = to_text(text, name, data.missing)
        are_marks = [value.lower() in NOT_AVAILABLE for value in cells.values.to_pylist()]
        found |= cells.spread(~np.array(are_marks, bool), False)
    return found
