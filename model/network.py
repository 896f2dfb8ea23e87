"""The base class of all networks, which declare tables and add up their towers' logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.own_models import read_options
from xdeepfm.configs.schema import Model, Tower
from xdeepfm.model.axes import FieldAxis
from xdeepfm.model.fields import DENSE, Field, InputLayout, Inputs, TableGroup, View
from xdeepfm.model.heads import Heads, Towers, main_logits
from xdeepfm.model.layers.attention import TargetAttention
from xdeepfm.model.layers.gains import Gains
from xdeepfm.model.layers.projection import Projection, TableProjection, TableProjections
from xdeepfm.model.positions import PositionEffects
from xdeepfm.model.tasks import TaskSpec

PROJECTED_DEVIATION = {"wide": 0.0, "deep": 0.01}  # at the start, as a table's rows have
FieldModule = Projection | TableProjection | TargetAttention


class Network(nn.Module):
    """A subclass asks for its inputs in `build`, and returns its towers' outputs from `towers`."""

    @dataclass
    class Options:
        """A user's subclass declares its own, and finds `model.options` in `self.options`."""

    sections: ClassVar[Sequence[str]] = ("linear", "dnn")  # under `model`, that a user's reads
    reads_dense = False

    def __init__(
        self, config: Model, fields: Sequence[Field], tasks: Sequence[TaskSpec] = ()
    ) -> None:
        """Builds the network. `tasks` lists the tasks besides the main one."""
        super().__init__()
        self.fields, self.tasks, self.dim = list(fields), list(tasks), config.dim
        self.dense_fields = [member.name for member in fields if member.numeric]
        self.tower_groups: dict[str, TableGroup] = {}  # as the towers read them, once projected
        self.groups: dict[str, TableGroup] = {}  # as they are stored and looked up
        self.options: Any = read_options(type(self), config.options)
        self.bias = nn.Parameter(torch.zeros(1 + len(tasks)))
        self.embedding_dropout = nn.Dropout(config.embedding_dropout)
        self.position_effects: PositionEffects | None = None  # added for `data.position`
        self.build(config)
        self.dense_widths = dict.fromkeys(self.dense_fields, 1)
        self.projections, self.sequence_attention = nn.ModuleDict(), nn.ModuleDict()
        # Those that belong to one field: its group's name, and its own.
        self.field_modules: dict[FieldModule, tuple[str, str]] = {}
        self._project_vectors()
        self._attend_to_sequences()
        self._project_tables()
        embedded = self.tower_groups["deep"].fields if "deep" in self.tower_groups else []
        self.gains = Gains(embedded) if any(member.has_gain for member in embedded) else None
        self.task_heads = Heads(self._example(), len(self.bias), config) if tasks else None

    # What a subclass writes, and what it calls

    def build(self, config: Model) -> None:
        raise UserError(f"{type(self).__name__} must define build(self, config).")

    def towers(self, inputs: Inputs) -> Towers:
        raise UserError(f"{type(self).__name__} must define towers(self, inputs).")

    def field_axes(self) -> list[FieldAxis]:
        """Returns the axes of the towers' weights that change when a field is added or removed."""
        return []

    def field_readers(self) -> dict[str, View]:
        """Returns, by attribute name, the view that each CIN or MLP reads unchanged.

        See scoring.py.
        """
        return {}

    def choose(
        self,
        tower: Tower | None = None,
        crosses: bool = False,
        least: int = 1,
        without_ids: bool = False,
    ) -> list[Field]:
        """Returns a tower's fields.

        Only a tower that reads dense values can use fields without ids.
        """
        by_name = {member.name: member for member in self.fields}
        chosen = [by_name[name] for name in (tower and tower.fields) or []]
        chosen = chosen or [member for member in self.fields if crosses or not member.cross]
        chosen = [member for member in chosen if member.rows or without_ids]
        if len(chosen) < least:
            raise UserError(
                f"This model pairs fields, so it needs at least {least}, not {len(chosen)}."
            )
        return chosen

    def first_order(self, tower: Tower | None = None, crosses: bool = True) -> View:
        """Returns a view of the (B, m, T) first-order weights, one for each task."""
        return self.view("wide", TableGroup(len(self.bias), "wide"), self.choose(tower, crosses))

    def embeddings(self, fields: Sequence[Field]) -> View:
        """Returns a view of the (B, m, D) embeddings, which all towers share."""
        return self.view("deep", TableGroup(self.dim, "deep", shared=True), fields)

    def numbers(self, fields: Sequence[Field]) -> View:
        """Returns a view of the (B, n) standardised values of the numeric fields among these."""
        names = [member.name for member in fields if member.numeric]
        self.reads_dense |= bool(names)
        return View(DENSE, [self.dense_fields.index(name) for name in names], names=names)

    def view(self, name: str, empty: TableGroup, fields: Sequence[Field]) -> View:
        if not fields:
            return View(name, [], empty.width)
        group = self.tower_groups.setdefault(name, empty)
        group.fields += [member for member in fields if member not in group.fields]
        places = [group.fields.index(member) for member in fields]
        return View(name, places, group.width, [member.name for member in fields])

    # What training and scoring call

    def forward(self, inputs: Inputs) -> Tensor:
        """Returns the (B,) logits of the main task."""
        return self.outputs(inputs)[:, 0]

    def outputs(self, inputs: Inputs) -> Tensor:
        """Returns the (B, T) outputs of all tasks. tasks.py turns them into scores."""
        return sum(self.tower_logits(inputs).values(), self.bias)

    def at_positions(self, outputs: Tensor, positions: Tensor | None) -> Tensor:
        """Moves `outputs`, which hold at the top position, to these (B,) indices of positions."""
        if self.position_effects is None or positions is None:
            return outputs
        return self.position_effects(outputs, positions)

    def tower_logits(self, inputs: Inputs) -> dict[str, Tensor]:
        """Returns each tower's (B, T) logits."""
        fields = dict(inputs)
        for name, group in self.tower_groups.items():
            if name in self.table_projections:
                fields[name] = self.table_projections[name](inputs)
            if name in self.sequence_attention:
                fields[name] = self._pool_sequences(name, fields)
            if name in self.projections:
                for projection in self.projections[name].children():
                    fields[name] = projection(fields[name], inputs[DENSE])
            if self.gains and name == "deep":
                fields[name] = self.gains(fields[name])
            if group.optimizer == "deep" and self.training:
                fields[name] = self.embedding_dropout(fields[name])
        towers = self.towers(fields)
        return self.task_heads(towers) if self.task_heads else main_logits(towers)

    def input_layout(self) -> InputLayout:
        bags, attended = set(), set()
        for group in self.groups.values():
            bags |= {member for member in group.fields if not group.attends(member)}
            attended |= {member for member in group.fields if group.attends(member)}
        return InputLayout(
            [member.name for member in self.fields if member in bags],
            {member.name: member.sequence for member in self.fields if member in attended},
            self.dense_widths if self.reads_dense else {},
        )

    def group_of(self, table: str, tower_group: str = "deep") -> str | None:
        """Returns the name of the group that stores a table, or None if there is no such table."""
        return self._table_groups.get((tower_group, table))

    def all_field_axes(self) -> list[FieldAxis]:
        axes = [*self.field_axes(), *([self.gains.field_axis()] if self.gains else [])]
        for module, (group, name) in self.field_modules.items():
            axes += module.field_axes(name, self.tower_groups[group].column_labels(name))
        return axes

    # Fields that are more than a sum of rows

    def _project_vectors(self) -> None:
        for member in self.fields:
            groups = {name: own for name, own in self.tower_groups.items() if member in own.fields}
            if not (member.projected and groups):
                continue
            start = self._read_dense(member.name, member.projected)
            for name, group in groups.items():
                if name not in self.projections:
                    self.projections[name] = nn.ModuleList()
                values, place = slice(start, start + member.projected), group.fields.index(member)
                projection = Projection(
                    values, place, group.width, PROJECTED_DEVIATION[group.optimizer]
                )
                cast(nn.ModuleList, self.projections[name]).append(projection)
                self.field_modules[projection] = name, member.name

    def _attend_to_sequences(self) -> None:
        by_name = {member.name: member for member in self.fields}
        self._length_places: dict[str, int] = {}
        for name, group in self.tower_groups.items():
            if sequences := list(filter(group.attends, group.fields)):
                self.view(name, group, list({by_name[str(s.target)]: s for s in sequences}))
                attentions = {
                    TargetAttention(member.sequence, group.width): (name, member.name)
                    for member in sequences
                }
                self.sequence_attention[name] = nn.ModuleList(attentions)
                self.field_modules.update(attentions.items())
            for member in sequences:
                if member.name not in self._length_places:
                    self._length_places[member.name] = self._read_dense(member.name, 1)

    def _project_tables(self) -> None:
        self.table_projections = nn.ModuleDict()
        self._table_groups: dict[tuple[str, str], str] = {}
        names = [member.name for member in self.fields]
        for name, joined in self.tower_groups.items():
            groups = joined.by_width(name, self.dim)
            self.groups |= groups
            for own, group in groups.items():
                self._table_groups |= {(name, table): own for table in group.tables()}
            if list(groups) != [name]:
                projections = TableProjections(joined, groups, names, self.dim)
                self.table_projections[name] = projections
                for table, projection in projections.by_table.items():
                    self.field_modules[projection] = name, table

    def _pool_sequences(self, name: str, inputs: Inputs) -> Tensor:
        """Pools each history's positions, from (B, bags, width) to (B, fields, width)."""
        fields = self.tower_groups[name].fields
        parts = inputs[name].split([member.sequence or 1 for member in fields], 1)
        by_name = {member.name: part for member, part in zip(fields, parts, strict=True)}
        sequences = (member for member in fields if member.sequence)
        attentions = self.sequence_attention[name].children()
        for member, attention in zip(sequences, attentions, strict=True):
            target = by_name[str(member.target)][:, 0]
            lengths = inputs[DENSE][:, self._length_places[member.name]]
            by_name[member.name] = attention(by_name[member.name], target, lengths)[:, None]
        return torch.cat(list(by_name.values()), 1)

    def _read_dense(self, name: str, width: int) -> int:
        """Adds a field to the dense input, and returns where its values start."""
        start = sum(self.dense_widths.values())
        self.dense_widths[name], self.reads_dense = width, True
        return start

    @torch.no_grad()
    def _example(self) -> Towers:
        """Runs the towers on zeros, to find the widths of their hidden vectors."""
        groups = self.tower_groups.items()
        inputs = {name: torch.zeros(2, len(group.fields), group.width) for name, group in groups}
        towers = self.eval().towers(
            inputs | {DENSE: torch.zeros(2, sum(self.dense_widths.values()))}
        )
        self.train()
        return towers
