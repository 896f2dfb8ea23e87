"""Gated experts: MMoE (Ma et al., KDD 2018) and PLE (Tang et al., RecSys 2020).

MMoE is one level of PLE in which no task has experts of its own.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from xdeepfm.configs.schema import Dnn, Experts
from xdeepfm.model.layers.mlp import MLP, Layers


class Level(nn.Module):
    """Maps a vector for each task, and a shared one, to the same.

    The last level has no shared output.
    """

    def __init__(self, inputs: int, tasks: int, own: int, config: Experts, is_last: bool) -> None:
        super().__init__()
        expert = Dnn(layers=config.layers, activation=config.activation, dropout=0)
        self.own_count = own
        self.shared = nn.ModuleList(Layers(inputs, expert) for _ in range(config.count))
        self.own = nn.ModuleList(Layers(inputs, expert) for _ in range(tasks * own))
        self.gates = nn.ModuleList(
            nn.Linear(inputs, own + config.count, bias=False) for _ in range(tasks)
        )
        self.shared_gate = (
            None if is_last else nn.Linear(inputs, tasks * own + config.count, bias=False)
        )

    def forward(self, by_task: Sequence[Tensor], x: Tensor) -> tuple[list[Tensor], Tensor]:
        count = self.own_count
        shared = [expert(x) for expert in self.shared]
        own = [expert(by_task[at // count]) for at, expert in enumerate(self.own)]
        mixed = [
            _mix(gate(by_task[task]), own[task * count : (task + 1) * count] + shared)
            for task, gate in enumerate(self.gates)
        ]
        return mixed, _mix(self.shared_gate(x), own + shared) if self.shared_gate else x


def _mix(scores: Tensor, outputs: Sequence[Tensor]) -> Tensor:
    """Maps the gates (B, experts) and each expert's (B, H) to (B, H)."""
    return (scores.softmax(1)[:, :, None] * torch.stack(list(outputs), 1)).sum(1)


class GatedExperts(nn.Module):
    """Maps (B, inputs) to (B, T) logits."""

    def __init__(self, inputs: int, tasks: int, sharing: str, config: Experts) -> None:
        super().__init__()
        levels, own = (config.levels, config.own) if sharing == "ple" else (1, 0)
        width = config.layers[-1]
        self.levels = nn.ModuleList(
            Level(width if at else inputs, tasks, own, config, is_last=at == levels - 1)
            for at in range(levels)
        )
        tower = Dnn(layers=config.tower, activation=config.activation, dropout=0)
        self.towers = nn.ModuleList(MLP(width, tower) for _ in range(tasks))

    def forward(self, x: Tensor) -> Tensor:
        by_task = [x] * len(self.towers)
        for level in self.levels:
            by_task, x = level(by_task, x)
        logits = [tower(own).logit() for tower, own in zip(self.towers, by_task, strict=True)]
        return torch.stack(logits, 1)
