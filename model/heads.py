"""Turns the towers' outputs into a logit for each of the T tasks. The main task is the first."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Model
from xdeepfm.model.layers.experts import GatedExperts
from xdeepfm.model.layers.hidden import Hidden

# By name: a hidden vector, (B,) logits of the main task, or (B, T) logits of each.
Towers = Mapping[str, Hidden | Tensor]


def main_logits(towers: Towers) -> dict[str, Tensor]:
    """Returns each tower's (B, 1) logits, for a network with one task."""
    found = {name: _checked(name, output, 1) for name, output in towers.items()}
    return {
        name: output.logit()[:, None] if isinstance(output, Hidden) else output
        for name, output in found.items()
    }


def _checked(name: str, output: Hidden | Tensor, tasks: int) -> Hidden | Tensor:
    """Checks a tower's output.

    With several tasks, a single logit counts as a hidden vector of length 1.
    """
    if isinstance(output, Hidden):
        return output
    logits = output[:, None] if output.dim() == 1 else output
    if logits.dim() != 2 or logits.shape[1] not in (1, tasks):
        raise UserError(
            f"The tower {name!r} gives the shape {tuple(output.shape)}. Give a logit for each "
            "row, or Hidden(vector, head)."
        )
    return logits if logits.shape[1] == tasks else Hidden(logits)


class Heads(nn.Module):
    """Holds the other tasks' heads on each hidden vector, and any experts over those vectors."""

    def __init__(self, example: Towers, tasks: int, config: Model) -> None:
        super().__init__()
        self.tasks, self.places = tasks, {}
        self.others = nn.ParameterList()
        for name, given in example.items():
            if isinstance(output := _checked(name, given, tasks), Hidden):
                main = output.main_head().detach()
                heads = main.repeat(tasks - 1, 1)
                if output.head is not None:  # a head like the main one, but not the same
                    heads = torch.randn_like(heads) * main.square().mean().sqrt()
                self.places[name] = len(self.others)
                self.others.append(heads)
        self.mixed = {
            name: len(output.head)
            for name, output in example.items()
            if isinstance(output, Hidden) and output.head is not None and config.sharing != "shared"
        }
        self.experts = None
        if config.sharing != "shared":
            if not self.mixed:
                raise UserError(
                    f"model.sharing={config.sharing} needs a hidden vector, and no tower of "
                    f"{config.name} gives one with a head. Use model.sharing=shared."
                )
            width = sum(self.mixed.values())
            self.experts = GatedExperts(width, tasks, config.sharing, config.experts)

    def forward(self, towers: Towers) -> dict[str, Tensor]:
        """Returns the (B, T) logits of each tower, and of the experts."""
        logits, vectors = {}, []
        for name, given in towers.items():
            output = _checked(name, given, self.tasks)
            if isinstance(output, Hidden):
                if name in self.mixed:  # it is needed whole, so no cheaper way is of use
                    vectors.append(output.vector())
                    output = Hidden(vectors[-1], output.head)
                heads = torch.cat([output.main_head()[None], self.others[self.places[name]]])
                output = output.logits(heads)
            logits[name] = output
        if self.experts:
            logits["experts"] = self.experts(torch.cat(vectors, 1))
        return logits
