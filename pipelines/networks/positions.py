"""Applies and describes the effects that a network has learned for `data.position`."""

from collections.abc import Sequence
from typing import TypedDict

import pyarrow as pa
import torch
from torch import Tensor

from xdeepfm.configs.tasks import PROBABILITY
from xdeepfm.model.network import Network
from xdeepfm.model.tasks import scores
from xdeepfm.pipelines.artifacts.positions import PositionInfo
from xdeepfm.pipelines.features.positions import POSITION, position_indices


class PositionEffect(TypedDict):
    name: str
    rows: int  # training rows
    observed: float  # their rate of positives, over the top position's
    learned: dict[str, float]  # by task: see `describe_effects`


def describe_effects(
    network: Network, positions: Sequence[PositionInfo], keep_negatives: float
) -> list[PositionEffect]:
    """Says what each position does to one and the same row, which is as good as the average one.

    For a binary task, `learned` is the row's probability there over that at the top position. For
    a regression it is the difference, in the label's units.
    """
    if network.position_effects is None:
        return []
    rows, positives = torch.tensor([[each["rows"], each["positives"]] for each in positions]).T
    rates = positives / (positives + (rows - positives) / keep_negatives)
    means = [(positives.sum() / rows.sum()).item(), *(task.mean for task in network.tasks)]
    is_binary = torch.tensor([True, *(task.is_binary for task in network.tasks)])
    effects = network.position_effects.effects().detach().cpu()
    average = torch.where(is_binary, torch.tensor(means).logit(1e-6), 0) - effects[-1]
    found = scores(average + effects[:-1], network.tasks, torch.tensor(keep_negatives).log().item())
    learned = torch.where(is_binary, found.sigmoid() / found[0].sigmoid(), found - found[0])
    names = [PROBABILITY, *(task.name for task in network.tasks)]
    return [
        PositionEffect(
            name=each["name"],
            rows=each["rows"],
            observed=(rate / rates[0].clamp(1e-9)).item(),
            learned=dict(zip(names, own, strict=True)),
        )
        for each, rate, own in zip(positions, rates, learned.tolist(), strict=True)
    ]


def at_logged_positions(
    network: Network, positions: Sequence[PositionInfo], rows: pa.RecordBatch, outputs: Tensor
) -> Tensor:
    """Moves the network's outputs for a shard's rows to the positions where they were shown."""
    if not positions:
        return outputs
    indices = position_indices(positions, rows[POSITION].to_numpy())
    return network.at_positions(outputs, torch.from_numpy(indices))
