"""Builds a model's network for a dataset's fields, and says which of their ids it looks up."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Config, Feature, Model
from xdeepfm.configs.schema.model import FIELD_LISTS
from xdeepfm.configs.stored import with_stored_defaults
from xdeepfm.configs.tasks import task_conditions
from xdeepfm.model.fields import Field, InputLayout, TableGroup, place_names
from xdeepfm.model.network import Network
from xdeepfm.model.positions import PositionEffects
from xdeepfm.model.registry import network_class
from xdeepfm.model.tasks import TaskSpec
from xdeepfm.pipelines.artifacts.dataset import FieldInfo, StoredDataset, TaskInfo
from xdeepfm.pipelines.artifacts.positions import PositionInfo
from xdeepfm.pipelines.artifacts.versions import Parent
from xdeepfm.pipelines.features.bags import Bags, Encoded, bags_of, joined, places_of
from xdeepfm.pipelines.features.encoder import Encoder

if TYPE_CHECKING:  # scoring imports this file, and reads no checkpoints
    from xdeepfm.pipelines.artifacts.tensors import TensorReader


def network_for(config: Config, dataset: StoredDataset) -> Network:
    tasks = task_specs(config, dataset.task_infos)
    features = with_widths(dataset.features, config.widths)
    return build_network(
        config.model, features, dataset.fields, config.seed, tasks, dataset.positions
    )


def with_widths(features: Mapping[str, Feature], widths: Mapping[str, int]) -> dict[str, Feature]:
    """Returns the features with these values of `dim`, which a dataset does not store."""
    return {name: replace(feature, dim=widths.get(name)) for name, feature in features.items()}


def earlier_network(config: Config, parent: Parent) -> Network:
    """Builds the network of a warm start's parent: today's settings, with the parent's fields."""
    model, stored = (
        copy.deepcopy(config.model),
        with_stored_defaults(parent.checkpoint.settings)["model"],
    )
    for name, section in vars(model).items():
        for key in FIELD_LISTS:
            if hasattr(section, key):
                setattr(section, key, stored[name][key])
    dataset, tasks = parent.dataset, task_specs(config, parent.dataset.task_infos)
    features = with_widths(dataset.features, parent.checkpoint.settings.get("widths", {}))
    return build_network(model, features, dataset.fields, config.seed, tasks, dataset.positions)


def task_specs(config: Config, infos: Mapping[str, TaskInfo]) -> list[TaskSpec]:
    given = task_conditions(config.tasks, config.data.label)
    return [
        TaskSpec(name, task.is_binary, task.weight, given[name], info.mean, info.deviation)
        for name, task in config.tasks.items()
        for info in [infos.get(name, TaskInfo(1, 0, 1))]  # `xdeepfm plan` may have no dataset
    ]


def build_network(
    model: Model,
    features: Mapping[str, Feature],
    infos: Mapping[str, FieldInfo],
    seed: int = 0,
    tasks: Sequence[TaskSpec] = (),
    positions: Sequence[PositionInfo] = (),
) -> Network:
    """Builds a seeded network, and leaves the caller's random state as it was."""
    fields = []
    for name, kind in Encoder(features).kinds.items():
        inputs, info = kind.model_inputs(name), infos[name]
        fields.append(
            Field(
                name,
                info.table,
                info.table_rows,
                numeric=inputs.dense,
                continuous=inputs.continuous,
                cross=inputs.linear_only,
                projected=inputs.projected,
                sequence=inputs.sequence,
                target=inputs.target,
                has_gain=info.has_gain,
                dim=_table_width(info.table, features[info.table], infos[info.table]),
            )
        )
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        network = network_class(model.name)(model, fields, tasks)
    if positions:
        rows = [each["rows"] for each in positions]
        network.position_effects = PositionEffects(rows, len(network.bias))
    return network


def _table_width(name: str, feature: Feature, info: FieldInfo) -> int | None:
    """Returns the width that a feature or its pretrained vectors give its table, if any."""
    pretrained = info.pretrained.get("width") if info.pretrained else None
    if pretrained and feature.dim not in (None, pretrained):
        raise UserError(
            f"features.{name}.vectors are {pretrained} wide, and features.{name}.dim is "
            f"{feature.dim}. Leave it out, and the table takes the vectors' width."
        )
    return feature.dim or pretrained


def require_same_towers(network: Network, reader: "TensorReader") -> None:
    """Refuses weights of other shapes.

    The config matches, but a user's own class may have been edited.
    """
    wanted = {f"network/{name}/weight": tuple(v.shape) for name, v in network.state_dict().items()}
    stored = {
        name: reader.shape(name)
        for name in reader.names()
        if name.startswith("network/") and name.endswith("/weight")
    }
    for name in sorted(wanted.keys() | stored.keys()):
        if wanted.get(name) != stored.get(name):
            raise UserError(
                f"{type(network).__name__} has changed since {reader.url} was saved: its "
                f"{name.split('/')[1]} has the shape {stored.get(name)} there and "
                f"{wanted.get(name)} now. Choose another output, or start anew."
            )


def bag_names(layout: InputLayout) -> list[str]:
    places = (place_names(name, length) for name, length in layout.sequences.items())
    return [*layout.bags, *itertools.chain(*places)]


def group_bags(rows: Encoded, group: TableGroup, fields: Sequence[Field] | None = None) -> Bags:
    """Gathers the bags of a group's fields, in the order of `group.bags(fields)`."""
    parts = []
    for is_attended, members in itertools.groupby(fields or group.fields, group.attends):
        if is_attended:
            parts += [places_of(rows, member.name, member.sequence) for member in members]
        else:
            parts.append(bags_of(rows, [member.name for member in members]))
    return joined(parts)
