"""Replays the towers' forward and backward passes as CUDA graphs, each of which is one launch."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from xdeepfm.model.fields import DENSE, Inputs
from xdeepfm.model.network import Network

log = logging.getLogger(__name__)
Outputs = Callable[[Inputs], Tensor]
TOLERANCE = 1e-2


class _Positional(nn.Module):
    """Wraps a network to take tensors by position, as a graph requires."""

    def __init__(self, network: Network, names: Sequence[str]) -> None:
        super().__init__()
        self.network, self.names = network, names

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.network.outputs(dict(zip(self.names, inputs, strict=True)))


def captured(network: Network, rows: int, in_bfloat16: bool) -> Outputs | None:
    """Captures `network.outputs` for batches of this size, or returns None if a replay differs.

    Call this before DistributedDataParallel hooks the weights, and before any thread uses the GPU.
    """
    device, draw = network.bias.device, torch.Generator().manual_seed(0)
    buffers = [buffer.clone() for buffer in network.buffers()]  # the trial steps move batch norm's
    names = [*network.groups, DENSE]
    try:
        with torch.autocast(device.type, torch.bfloat16, in_bfloat16, cache_enabled=False):
            graphed: Any = torch.cuda.make_graphed_callables(
                _Positional(network, names), _example(network, rows, draw), allow_unused_input=True
            )
            inputs = _example(network, rows, draw)
            found, expected = (
                _trial(form, network, inputs) for form in (graphed, _Positional(network, names))
            )
        if not (found - expected).norm() <= TOLERANCE * expected.norm():
            raise ArithmeticError("a replay differs from the plain pass")
    except Exception as error:  # a capture fails in many ways, and training needs none
        log.warning("The towers run without CUDA graphs: %s", error)
        return None
    finally:
        for buffer, before in zip(network.buffers(), buffers, strict=True):
            buffer.copy_(before)
    return lambda inputs: graphed(*(inputs[name] for name in names))


def _example(network: Network, rows: int, draw: torch.Generator) -> tuple[Tensor, ...]:
    device, shapes = (
        network.bias.device,
        [(len(g.bags()), g.width) for g in network.groups.values()],
    )
    vectors = [0.1 * torch.randn(rows, *shape, generator=draw) for shape in shapes]
    dense = torch.ones(rows, sum(network.input_layout().dense_widths.values()), device=device)
    return *(each.to(device).requires_grad_() for each in vectors), dense


def _trial(form: Callable[..., Tensor], network: Network, inputs: Sequence[Tensor]) -> Tensor:
    """Returns the outputs and the gradients, end to end, under a fixed dropout."""
    torch.manual_seed(0)
    outputs = form(*inputs).float()
    wanted = [each for each in (*inputs, *network.parameters()) if each.requires_grad]
    grads = torch.autograd.grad(outputs.square().mean(), wanted, materialize_grads=True)
    return torch.cat(
        [outputs.detach().flatten() / outputs.numel() ** 0.5, *(grad.flatten() for grad in grads)]
    )
