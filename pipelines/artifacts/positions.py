"""The record of a position, which the manifests of datasets and bundles both hold."""

from typing import TypedDict


class PositionInfo(TypedDict):
    """A value of `data.position` with its own effect, or a range of rare numbers that share one.

    The first in a list is the top position, at which every row is scored.
    """

    name: str
    key: float  # see features/positions.py. A range has the key of its first number
    rows: int  # training rows
    positives: int
