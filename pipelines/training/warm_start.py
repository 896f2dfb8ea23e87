"""Starts a model from an earlier one. What is unchanged keeps its weights and optimiser state."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from xdeepfm.configs.schema import Config
from xdeepfm.model.axes import Label
from xdeepfm.model.network import Network
from xdeepfm.model.positions import PositionEffects
from xdeepfm.pipelines.artifacts.checkpoint import Progress
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.dataset_files import read_freed, read_vectors
from xdeepfm.pipelines.artifacts.positions import PositionInfo
from xdeepfm.pipelines.artifacts.tensors import TensorPart, TensorParts, TensorReader
from xdeepfm.pipelines.artifacts.versions import Parent
from xdeepfm.pipelines.features.bags import UNKNOWN
from xdeepfm.pipelines.features.positions import position_indices
from xdeepfm.pipelines.networks.build import earlier_network, require_same_towers
from xdeepfm.pipelines.training.distributed.sharded_model import ShardedModel
from xdeepfm.pipelines.training.optim import initial
from xdeepfm.pipelines.training.resizing import Resizing, RowShape

log = logging.getLogger(__name__)
Axes = Mapping[int, Sequence[Label]]  # of one weight, by dimension
Resizings = Mapping[tuple[str, str], Resizing]  # by the new model's group and table
_SQUARES = ("exp_avg_sq", "sum")  # Adam's and AdaGrad's
_BIAS = ("network/bias/weight", "network/bias/average")
_EFFECTS = "network/position_effects.weight"


def start_warm(
    model: ShardedModel, parent: Parent, progress: Progress, dataset: StoredDataset, config: Config
) -> None:
    """Fills a model with its parent's exported weights and optimiser state.

    Averaging starts anew.
    """
    reader, earlier = TensorReader(parent.checkpoint.url), earlier_network(config, parent)
    require_same_towers(earlier, reader)
    model.clear_tables()
    parts = model.parts()
    towers = [(name, part) for name, part in parts if name.startswith("network/")]
    towers = [(name, part) for name, part in towers if not name.startswith(_EFFECTS)]
    # Another machine might choose other signs for the components, so one rank fits them all.
    resizings = model.ranks.from_leader(
        lambda: _resizings(model.network, earlier, reader), model.ranks.background
    )
    carry_towers(_set_projections(towers, resizings), model.network, earlier, reader)
    # Sampling negatives at another rate moves the odds that training sees.
    shift = math.log(parent.dataset.data.keep_negatives / dataset.data.keep_negatives)
    for name, part in towers:
        if name in _BIAS:
            part.tensor[0] += shift
    if earlier.position_effects:
        _carry_positions(model, earlier.position_effects, reader, parent.dataset, dataset)
    elif dataset.positions:
        _set_effects(model, _observed_effects(dataset.positions, len(model.network.bias)))
    tables = [(name, part) for name, part in parts if name.startswith("tables/")]
    TableCarrier(model.network, earlier, reader, dataset, config, resizings).carry(tables)
    if half_life := config.retrain.half_life_days:
        _age_sums(model, 0.5 ** ((dataset.days - parent.dataset.days) / half_life))
    model.optimizer.set_position(progress)


def _resizings(network: Network, earlier: Network, reader: TensorReader) -> Resizings:
    """Fits a conversion for each of the parent's tables whose columns change."""
    found = {}
    for name, group in network.tower_groups.items():
        for table in group.tables() if group.optimizer == "deep" else ():
            old, new = RowShape.of(earlier, name, table), RowShape.of(network, name, table)
            if old and new and (old.vectors, old.width) != (new.vectors, new.width):
                weights = reader.exported(f"tables/{old.group}/{table}")
                found[new.group, table] = Resizing.fit(old, new, network.dim, reader, weights)
                if old.width != new.width:
                    log.info(f"The table of {table} goes from {old.width} to {new.width} wide.")
    return found


def _set_projections(towers: TensorParts, resizings: Resizings) -> TensorParts:
    """Fills the projections of the tables whose width changes, and returns the other parts."""
    fitted = {
        each.new.projection: each.projection
        for each in resizings.values()
        if each.new.width != each.old.width
    }
    others = []
    for path, part in towers:
        owner, state = path.rsplit("/", 1)
        if owner not in fitted:
            others.append((path, part))
        elif state in ("weight", "average"):
            part.tensor.copy_(fitted[owner])
    return others


def _carry_positions(
    model: ShardedModel,
    earlier: PositionEffects,
    reader: TensorReader,
    parent: StoredDataset,
    dataset: StoredDataset,
) -> None:
    """Gives each position the effect that the parent gave it, so that no prediction moves.

    A model that drops `data.position` starts as the parent at its mean effect.
    """
    weight, squares = earlier.weight.detach(), torch.empty(earlier.weight.shape)
    reader.load(
        [
            (reader.exported(_EFFECTS), TensorPart.whole(weight)),
            (f"{_EFFECTS}/exp_avg_sq", TensorPart.whole(squares)),
        ]
    )
    keys = np.array([each["key"] for each in dataset.positions])
    indices = position_indices(parent.positions, keys) if len(keys) else [len(parent.positions)]
    _set_effects(model, earlier.effects().detach()[indices])
    for name, part in model.parts():
        if name == f"{_EFFECTS}/exp_avg_sq":
            part.tensor.copy_(torch.cat([squares, squares.mean(0, keepdim=True)])[indices])
        elif name == f"{_EFFECTS}/step":
            reader.load([(name, part)])


def _observed_effects(positions: Sequence[PositionInfo], tasks: int) -> Tensor:
    """Returns the main task's log-odds at each position, less those of all rows, as (P, T).

    The parent's embeddings have learned where their ids were shown. Next to them, effects that
    started at zero would find little left to learn, and a short run would end before they had.
    """
    rows, positives = torch.tensor([[each["rows"], each["positives"]] for each in positions]).T
    rate = positives.sum() / rows.sum()
    # One more positive, among as many rows as it takes, keeps a position with none finite.
    log_odds = ((positives + 1) / (rows + 1 / rate)).logit(1e-6) - rate.logit(1e-6)
    return torch.nn.functional.pad(log_odds[:, None], (0, tasks - 1))


def _set_effects(model: ShardedModel, effects: Tensor) -> None:
    for name, part in model.parts():
        if name in _BIAS:  # it holds the top position's effect
            part.tensor.add_(effects[0].to(part.tensor))
        elif name in (f"{_EFFECTS}/weight", f"{_EFFECTS}/average"):
            part.tensor.copy_(effects - effects[0])


def _age_sums(model: ShardedModel, share: float) -> None:
    """Shrinks AdaGrad's sums.

    They only grow, so over the months its steps would fall to nothing.
    """
    for tables in model.optimizer.tables:
        if "squares" in tables.state and "residual" not in tables.state:  # FTRL's hold its weights
            tables.state["squares"] *= share
    for state in model.optimizer.dense.state.values():
        if "sum" in state:
            state["sum"] *= share


@dataclass
class TableCarrier:
    """Carries the tables over in a warm start.

    A new value was unknown until now, so its row starts as the unknown row, and no prediction
    moves. So does a row that eviction has freed. Only a value with a pretrained vector starts as
    that vector. A new table starts at zero, unless a gain holds its field at zero.
    """

    network: Network
    earlier: Network
    reader: TensorReader
    dataset: StoredDataset
    config: Config
    resizings: Resizings

    def carry(self, parts: TensorParts) -> None:
        wanted, loaded = [], []
        for path, part in parts:
            owner, state = path.rsplit("/", 1)
            _, group, table = owner.split("/", 2)
            if state == "last_step":
                continue
            feeds = self.network.groups[group].feeds
            if (old_group := self.earlier.group_of(table, feeds)) is None:
                if state == "weight":
                    self._start_new_table(path, part, group, table)
                continue
            is_weight, owner = state in ("weight", "average"), f"tables/{old_group}/{table}"
            source = self.reader.exported(owner) if is_weight else f"{owner}/{state}"
            first_row = torch.zeros_like(part.tensor[:1])  # the state of a new row is zero
            unknown = TensorPart(first_row, (UNKNOWN, part.offsets[1]), part.size)
            resizing = self.resizings.get((group, table))
            if resizing and state == "weight" and resizing.old.vectors != resizing.new.vectors:
                initial.randomise(path, part, self.config.train.deep.init, self.config.seed)
            if state == "squares" and self.config.train.deep.optimizer == "rowwise_adagrad":
                state = "row_squares"
            for each in (part, unknown) if is_weight else (part,):
                if resizing:
                    resizing.load(self.reader, source, state, each)
                else:
                    wanted.append((source, each))
            loaded.append((path, part, table, self.reader.rows(source), first_row))
        self.reader.load(wanted)

        freed: dict[str, np.ndarray] = {}
        for path, part, table, rows, first_row in loaded:
            if table not in freed:
                freed = {table: self._freed(table)}
            places = freed[table] - part.offsets[0]
            places = places[(places >= 0) & (places < len(part.tensor))]
            part.tensor[max(0, rows - part.offsets[0]) :] = first_row
            part.tensor[torch.from_numpy(places).long()] = first_row
            if path == f"tables/{self.network.group_of(table)}/{table}/weight":
                initial.copy_vectors(table, part, self._new_vectors(table, rows, freed[table]))

    def _start_new_table(self, path: str, part: TensorPart, group: str, table: str) -> None:
        own = self.network.groups[group]
        if own.feeds == "deep" and all(member.has_gain for member in own.tables()[table]):
            initial.randomise(path, part, self.config.train.deep.init, self.config.seed)
            initial.copy_vectors(table, part, read_vectors(self.dataset, table))

    def _freed(self, table: str) -> np.ndarray:
        path = self.dataset.freed.get(self.dataset.fields[table].table)
        return read_freed(self.dataset.url_of(path)) if path else np.zeros(0, np.int32)

    def _new_vectors(
        self, table: str, rows: int, freed: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for ids, vectors in read_vectors(self.dataset, table):
            is_new = (ids >= rows) | np.isin(ids, freed)
            yield ids[is_new], vectors[is_new]


def carry_towers(
    parts: TensorParts, network: Network, earlier: Network, reader: TensorReader
) -> None:
    """Carries the towers' weights over. Where fields come or go, each entry follows its field.

    The weights that read a new field stay as they were initialised, since its table of zeros would
    otherwise get no gradient. Any other new entry starts at zero.
    """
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
        reader.load([(stored, TensorPart.whole(values))])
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
    """Names each weight by its field and not its position, so that fields may change."""
    names = {name: name for name in network.state_dict()}
    prefixes = {module: prefix for prefix, module in network.named_modules()}
    for module, (_, field) in network.field_modules.items():
        prefix = prefixes[module]
        place = prefix.rpartition(".")[0]
        names |= {f"{prefix}.{own}": f"{place}[{field}].{own}" for own in module.state_dict()}
    return names


def _axes(network: Network) -> dict[str, Axes]:
    names = {id(weight): name for name, weight in network.state_dict(keep_vars=True).items()}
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
    """Zeroes the new entries that start at zero, and the old ones, which are filled afterwards."""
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
