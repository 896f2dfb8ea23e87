"""Evaluates one CIN layer on one tile of columns.

The layer's products are formed, used and dropped, and formed again in the backward pass. The D
columns of an embedding never mix, so x is (m, n): n columns from any rows of the batch.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from xdeepfm.model import devices
from xdeepfm.model.layers.gemm import matmul


def pair_count(m: int) -> int:
    return m * (m + 1) // 2


@functools.cache
def pair_index(m: int, device: torch.device) -> Tensor:
    """Returns (2, pairs): the fields j and k of each pair."""
    with torch.inference_mode(False):
        return torch.triu_indices(m, m, device=device)


@functools.cache
def _pair_masks(m: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Returns (2, m, pairs), with 1 where a field is a pair's j, and where it is its k."""
    with torch.inference_mode(False):
        return (pair_index(m, device)[:, None] == torch.arange(m, device=device)[:, None]).to(dtype)


@functools.cache
def outer_index(inputs: int, m: int, device: torch.device) -> Tensor:
    """Returns (2, inputs * m): the map and the field of each product."""
    with torch.inference_mode(False):
        places = torch.arange(inputs * m, device=device)
        return torch.stack([places // m, places % m])


@functools.cache
def _pair_of_cell(m: int, device: torch.device) -> Tensor:
    """Returns, for each (j, k), the position of the pair {j, k}."""
    with torch.inference_mode(False):
        j, k = pair_index(m, device)
        places = torch.empty(m, m, dtype=torch.long, device=device)
        places[j, k] = places[k, j] = torch.arange(len(j), device=device)
        return places.flatten()


def symmetrise(weight: Tensor) -> Tensor:
    """Maps (H, m, m) to (H, pairs). x_j x_k and x_k x_j are one product, so their weights add."""
    maps, m, _ = weight.shape
    return weight.new_zeros(maps, pair_count(m)).index_add_(
        1, _pair_of_cell(m, weight.device), weight.flatten(1)
    )


def pairs(x: Tensor) -> Tensor:
    """Returns x_j x_k for j <= k, in the order of j and then k."""
    m = len(x)
    if not devices.is_cpu(x):
        j, k = pair_index(m, x.device)
        return x.index_select(0, j).mul_(x.index_select(0, k))
    products = x.new_empty(pair_count(m), x.shape[1])
    for j, rows in enumerate(products.split(list(range(m, 0, -1)))):
        torch.mul(x[j:], x[j], out=rows)
    return products


def pairs_backward(x: Tensor, grad: Tensor) -> Tensor:
    """Returns the gradient of x from that of `pairs(x)`, which is overwritten."""
    if not devices.is_cpu(x):  # `index_add` would sum in a different order each time
        (j, k), (is_j, is_k) = pair_index(len(x), x.device), _pair_masks(len(x), x.device, x.dtype)
        grad_x = is_j @ x.index_select(0, k).mul_(grad)
        return grad_x.addmm_(is_k, grad.mul_(x.index_select(0, j)))
    grad_x = torch.zeros_like(x)
    for j, rows in enumerate(grad.split(list(range(len(x), 0, -1)))):
        grad_x[j:].addcmul_(rows, x[j])
        grad_x[j].add_(rows.mul_(x[j:]).sum(0))
    return grad_x


class _Quadratic(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, x: Tensor) -> Tensor:
        ctx.save_for_backward(weight, x)
        return matmul(weight, pairs(x))

    @staticmethod
    @torch.no_grad()
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        weight, x = ctx.saved_tensors
        return matmul(grad, pairs(x).T), pairs_backward(x, matmul(weight.T, grad))


class _Bilinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, maps: Tensor, x: Tensor) -> Tensor:
        ctx.save_for_backward(weight, maps, x)
        return matmul(weight.flatten(1), (maps[:, None] * x).flatten(0, 1))

    @staticmethod
    @torch.no_grad()
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weight, maps, x = ctx.saved_tensors
        outer = maps[:, None] * x  # (H', m, n)
        grad_weight = matmul(grad, outer.flatten(0, 1).T).view_as(weight)
        grad_outer = matmul(weight.flatten(1).T, grad).view_as(outer)
        grad_maps = torch.mul(grad_outer, x, out=outer).sum(1)
        return grad_weight, grad_maps, grad_outer.mul_(maps[:, None]).sum(0)


def quadratic(weight: Tensor, x: Tensor) -> Tensor:
    """Maps weights (H, pairs) and fields (m, n) to (H, n)."""
    return _Quadratic.apply(weight, x)


def bilinear(weight: Tensor, maps: Tensor, x: Tensor) -> Tensor:
    """Maps weights (H, H', m), maps (H', n) and fields (m, n) to (H, n)."""
    return _Bilinear.apply(weight, maps, x)
