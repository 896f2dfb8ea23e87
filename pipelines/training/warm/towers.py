"""The towers' weights in a warm start. Where fields come or go, each place follows its field."""

import logging
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from xdeepfm.model.axes import Label
from xdeepfm.model.network import Network
from xdeepfm.pipelines.artifacts.tensors import Part, Parts, TensorReader

log = logging.getLogger(__name__)
Axes = Mapping[int, Sequence[Label]]  # of one weight, by dimension
_SQUARES = ("exp_avg_sq", "sum")  # Adam's and AdaGrad's


def carry_towers(parts: Parts, network: Network, earlier: Network, reader: TensorReader) -> None:
    """The weights that read a new field stay as they were initialised, since its table of zeros
    would otherwise get no gradient. Any other new place starts at zero."""
    earlier_names = {key: name for name, key in _lasting_names(earlier).items()}
    sources = {name: earlier_names.get(key) for name, key in _lasting_names(network).items()}
    axes, earlier_axes = _axes(network), _axes(earlier)
    silent = _embedded(network) - _embedded(earlier)
    shapes = {name: value.shape for name, value in network.state_dict().items()}
    unchanged, lost = [], set()
    for path, part in parts:
        _, name, state = path.split("/")
        is_weight, own = state in ("weight", "average"), axes.get(name, {})
        if is_weight:
            _zero_new_places(part.tensor, own, silent)
        if (source := sources[name]) is None:
            continue
        old, owner = earlier_axes.get(source, {}), f"network/{source}"
        if not _can_follow(shapes[name], own, reader.shape(f"{owner}/weight"), old):
            lost.add(name)
            continue
        stored = reader.exported(owner) if is_weight else f"{owner}/{state}"
        if own == old or not part.tensor.dim():
            unchanged.append((stored, part))
            continue
        values = part.tensor.new_empty(reader.shape(stored))
        reader.load([(stored, Part.whole(values))])
        if state in _SQUARES:  # from zero, a new place's first steps would be far too long
            part.tensor.fill_(values.mean())
        _copy_kept_places(part.tensor, own, values, old)
    reader.load(unchanged)
    if lost:
        log.warning(
            "The features have changed, and %s does not say which fields these weights read, so "
            "they start anew: %s.",
            type(network).__name__,
            ", ".join(sorted(lost)),
        )


def _lasting_names(network: Network) -> dict[str, str]:
    """By weight: its name, with a field's own module named after the field and not its place."""
    names = {name: name for name in network.state_dict()}
    prefixes = {module: prefix for prefix, module in network.named_modules()}
    for module, (_, field) in network.field_modules.items():
        prefix = prefixes[module]
        place = prefix.rpartition(".")[0]
        names |= {f"{prefix}.{own}": f"{place}[{field}].{own}" for own in module.state_dict()}
    return names


def _axes(network: Network) -> dict[str, Axes]:
    names = {id(weight): name for name, weight in network.named_parameters()}
    found: dict[str, dict[int, Sequence[Label]]] = {}
    for axis in network.all_field_axes():
        assert axis.weight.shape[axis.dim] == len(axis.labels)
        found.setdefault(names[id(axis.weight)], {})[axis.dim] = list(axis.labels)
    return dict(found)


def _embedded(network: Network) -> set[str]:
    groups = (group for group in network.groups.values() if group.optimizer == "deep")
    return {member.name for group in groups for member in group.fields}


def _can_follow(shape: Sequence[int], axes: Axes, old_shape: Sequence[int], old: Axes) -> bool:
    others = (dim for dim in range(len(shape)) if dim not in axes)
    return axes.keys() == old.keys() and all(shape[dim] == old_shape[dim] for dim in others)


def _zero_new_places(weight: Tensor, axes: Axes, silent: set[str]) -> None:
    """And the old places too, which are filled afterwards."""
    if not axes:
        return
    stays = torch.zeros_like(weight, dtype=torch.bool)
    for dim, labels in axes.items():
        own = [label.is_from_tables and bool(label.fields & silent) for label in labels]
        stays.movedim(dim, 0)[torch.tensor(own, device=weight.device)] = True
    for dim, labels in axes.items():
        own = [not label.is_from_tables for label in labels]
        stays.movedim(dim, 0)[torch.tensor(own, device=weight.device)] = False
    weight.mul_(stays)


def _copy_kept_places(target: Tensor, axes: Axes, values: Tensor, old: Axes) -> None:
    places = [torch.arange(size) for size in target.shape]
    for dim, labels in axes.items():
        earlier = {label: at for at, label in enumerate(old[dim])}
        kept = [at for at, label in enumerate(labels) if label in earlier]
        places[dim] = torch.tensor(kept, dtype=torch.long)
        sources = torch.tensor([earlier[labels[at]] for at in kept], dtype=torch.long)
        values = values.index_select(dim, sources.to(values.device))
    target[torch.meshgrid(*places, indexing="ij")] = values
