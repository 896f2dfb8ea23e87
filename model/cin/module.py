"""Holds the CIN's parameters, and chooses how to evaluate them."""

import copy
import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from xdeepfm.configs.schema import Cin
from xdeepfm.model import devices
from xdeepfm.model.axes import FieldAxis, of_fields, of_no_field
from xdeepfm.model.cin import compiled, fallback, folded, moments, tiled
from xdeepfm.model.cin.context import CubicInContext, QuarticInContext
from xdeepfm.model.cin.definition import Layer, outer_product_form, pooled_maps
from xdeepfm.model.cin.kernels import TORCH, TRACEABLE, Evaluate, Kernels
from xdeepfm.model.cin.products import pair_count
from xdeepfm.model.cin.quartic import GradientHook
from xdeepfm.model.layers.hidden import Hidden
from xdeepfm.model.layers.mlp import ACTIVATIONS
from xdeepfm.model.native import build
from xdeepfm.model.native.build import needs_plain_operators

# Values held at once: about the size of a CPU's cache, and enough to fill a GPU.
CPU_TILE_VALUES, GPU_TILE_VALUES = 2**21, 2**28
SCORED_COLUMNS = 2**16  # so many that the cost of folding, which scoring pays once, counts little
COSTED_ROWS = 4096  # the batch for which the ways to serve several heads are compared
FEWEST_SAVED = 2**18  # values that the ranks need not exchange, to repay one more collective
# A function of a tile of columns, the most values that it holds for a column, and its dtype.
Prepared = tuple[Evaluate, int, torch.dtype]


class CIN(nn.Module):
    """Compressed Interaction Network (Lian et al., KDD 2018), from (B, m, D) to (B,) logits.

    `weights[k]` is (H_k, H_{k-1}, m), and `head` has one output weight for each pooled map. With
    `split_half`, a layer passes its first half on and pools its second; the last pools all. With
    `rank`, each map's weights are `left[k][h] @ right[k][h].T` and `weights` is empty. With
    `pool_input`, the first m entries of `head` weigh the pooled input.
    """

    def __init__(
        self,
        num_fields: int,
        layer_sizes: Sequence[int],
        *,
        activation: str = "identity",
        bias: bool = False,
        split_half: bool = False,
        rank: int | None = None,
        pool_input: bool = False,
    ) -> None:
        super().__init__()
        if num_fields < 1 or not layer_sizes or min(layer_sizes) < 1:
            raise ValueError(
                "A CIN needs at least one field, one layer, and one map in each layer."
            )
        if split_half and any(size % 2 for size in layer_sizes[:-1]):
            raise ValueError("split_half needs an even size for every layer but the last.")
        if activation not in ACTIVATIONS:
            raise ValueError(
                f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}."
            )
        self.num_fields, self.layer_sizes = num_fields, list(layer_sizes)
        self.activation = ACTIVATIONS[activation]()
        self._passed = [size // 2 if split_half else size for size in layer_sizes[:-1]] + [0]
        pooled = [*self._passed[:-1], layer_sizes[-1]]
        self._pooled = [num_fields if pool_input else 0, *pooled]
        self.weights, self.left, self.right, self.biases = (nn.ParameterList() for _ in range(4))
        for size, inputs in zip(layer_sizes, [num_fields, *self._passed], strict=False):
            deviation = (inputs * num_fields) ** -0.5
            if rank is None:
                self.weights.append(torch.randn(size, inputs, num_fields) * deviation)
            else:
                scale = (deviation / rank**0.5) ** 0.5
                self.left.append(torch.randn(size, inputs, rank) * scale)
                self.right.append(torch.randn(size, num_fields, rank) * scale)
            if bias:
                self.biases.append(torch.zeros(size))
        self.head = nn.Parameter(torch.randn(sum(self._pooled)) * sum(self._pooled) ** -0.5)
        self.kernels: Kernels | None = None  # None is compiled C for float32 on a CPU, else PyTorch
        self._frozen: Prepared | None = None
        self._one_row: CubicInContext | None = None  # a single row is its own context
        self._in_context: CubicInContext | None = None
        self._average: GradientHook | None = None  # see `average_folded_gradient`
        self._shared_order: str | None = None

    @classmethod
    def from_config(cls, num_fields: int, config: Cin) -> "CIN":
        options = {
            key: value for key, value in vars(config).items() if key not in ("fields", "layers")
        }
        return cls(num_fields, config.layers, **options)

    def layers(self, head: Tensor | None = None) -> list[Layer]:
        weights = list(self.weights) or [
            u @ v.mT for u, v in zip(self.left, self.right, strict=True)
        ]
        biases = list(self.biases) or [None] * len(weights)
        heads = (self.head if head is None else head).split(self._pooled)[1:]
        return [Layer(*parts) for parts in zip(weights, biases, heads, self._passed, strict=True)]

    def field_axes(self, names: Sequence[str]) -> list[FieldAxis]:
        fields = of_fields(names)
        axes = [FieldAxis(weight, 2, fields) for weight in self.weights]
        axes += [FieldAxis(right, 1, fields) for right in self.right]
        axes.append(FieldAxis((self.weights or self.left)[0], 1, fields))
        if self._pooled[0]:
            axes.append(FieldAxis(self.head, 0, [*fields, *of_no_field(sum(self._pooled[1:]))]))
        return axes

    def definition(self, x: Tensor) -> Tensor:
        """Computes the same value as `forward`, by the paper's outer products."""
        logits = outer_product_form(x, self.layers(), self.activation)
        return logits + self._pooled_input(x, self.head)

    def freeze(self) -> None:
        """Folds the layers once, for scoring. Later changes to the parameters have no effect."""
        with torch.no_grad():
            self._frozen = self._prepare(self.layers(), SCORED_COLUMNS, self.head.dtype, None)
        self._one_row = self._cubic_in_context([True] * self.num_fields)

    def in_context(self, is_shared: Sequence[bool], dim: int) -> "CIN":
        """Returns a copy of a frozen CIN for rows in which the shared fields are all equal."""
        if not (self._frozen and self._folds and any(is_shared)):
            return self
        (whole, height, dtype), twin = self._frozen, copy.copy(self)
        twin._in_context = self._cubic_in_context(is_shared)
        with torch.no_grad():
            layers, (kernels, _) = self.layers(), self._kernels(dtype)
            if kernels.quartic and folded.cheapest(layers, SCORED_COLUMNS, kernels) == "quartic":
                coefficients = folded.polynomial(layers).to(dtype)
                quartic = QuarticInContext(coefficients, kernels.quartic, whole, is_shared, dim)
                twin._frozen = quartic, height, dtype
        return twin

    @torch.no_grad()
    def _cubic_in_context(self, is_shared: Sequence[bool]) -> CubicInContext | None:
        """Returns None unless the CIN is best scored as a cubic in C."""
        layers, (kernels, dtype) = self.layers(), self._kernels(self.head.dtype)
        if self.kernels or not self._folds or dtype != torch.float32:
            return None
        if folded.cheapest(layers, SCORED_COLUMNS, kernels) != "cubic":
            return None
        if (library := build.library("frozen")) is None:
            return None
        return CubicInContext(folded.polynomial(layers), is_shared, library)

    def average_folded_gradient(
        self, average: GradientHook, rows: int, dim: int, tasks: int
    ) -> bool:
        """Makes ranks average the gradient of the polynomial, if that is worthwhile, and says so.

        A large CIN has far fewer monomials than weights, and the fold's backward pass is linear. So
        each rank then finds the averaged gradient of `weights` with no further exchange. All ranks
        must give the same `rows`, and train only through `forward` and `logits`.
        """
        monomials = math.comb(self.num_fields + len(self.layer_sizes) + 1, self.num_fields)
        saved = sum(weight.numel() for weight in self.weights) - tasks * monomials
        if not self._folds or saved < tasks * FEWEST_SAVED or not self._folds_each(tasks, dim):
            return False
        kernels, _ = self._kernels(self.head.dtype)
        order = folded.cheapest(self.layers(), rows * dim, kernels)
        if kernels.polynomial(order):
            self._average, self._shared_order = average, order
        return self._average is not None

    def forward(self, x: Tensor, order: str | None = None) -> Tensor:
        """Returns (B,) logits.

        `order` is a key of `folded.multiply_adds`, and by default the cheapest.
        """
        if self._frozen and torch.is_inference_mode_enabled():  # so no derivative can be asked for
            x = self._checked(x)
            cubic = self._one_row if x.shape[0] == 1 else self._in_context if len(x) else None
            logits = cubic(x) if cubic else self._sum_columns(self._frozen, x)
            return logits + self._pooled_input(x, self.head) if self._pooled[0] else logits
        return self._logit(self._checked(x), self.head, order)

    def hidden(self, x: Tensor) -> Hidden:
        """Returns the CIN's output as a tower's.

        The pooled maps are computed only if they are needed.
        """
        return _LazyMaps(self, x)

    def pooled(self, x: Tensor) -> Tensor:
        """Returns the (B, len(head)) vector that the head reads."""
        assert not (self._average and torch.is_grad_enabled()), "No rank would average this."
        x, layers = self._checked(x), self.layers()

        def fast(dtype: torch.dtype) -> Tensor:
            kernels, dtype = self._kernels(dtype)
            evaluate = tiled.pooled_maps(layers, self.activation, dtype, kernels)
            height = self._height(kernels, self._passed[: -2 if self._folds else None])
            return torch.cat([evaluate(tile) for tile in _tiles(x.to(dtype), height)]).to(x.dtype)

        maps = self._evaluate(fast, pooled_maps, x, layers)
        return torch.cat([x.sum(2), maps], 1) if self._pooled[0] else maps

    def logits(self, x: Tensor, heads: Tensor) -> Tensor:
        """Returns (B, T) logits for (T, len(head)) heads.

        It takes the cheapest of three ways: the pooled maps, a fold for each head, or, when
        training two layers on a CPU, the moments of moments.py.
        """
        x, costs = self._checked(x), self._costs(x.shape[-1])
        if self._folds and "cubic" in costs and self._can_use_moments(x):
            cost = COSTED_ROWS * moments.multiply_adds(self.num_fields, x.shape[2], len(heads))
            if cost < min(len(heads) * min(costs.values()), costs["top"]):
                return self._logits_by_moments(x, heads)
        if self._folds and self._folds_each(len(heads), x.shape[2]):
            return torch.stack([self._logit(x, head, None) for head in heads], 1)
        return self.pooled(x) @ heads.T

    def _costs(self, dim: int) -> dict[str, int]:
        return folded.multiply_adds([self.num_fields, *self._passed[:-1]], COSTED_ROWS * dim)

    def _folds_each(self, heads: int, dim: int) -> bool:
        """Says whether a fold for each head costs less than the pooled maps."""
        costs = self._costs(dim)
        return heads * min(costs.values()) < costs["top"]

    def _can_use_moments(self, x: Tensor) -> bool:
        if not torch.is_grad_enabled() or needs_plain_operators([x, *self.parameters()]):
            return False
        return self._kernels(x.dtype)[0].cubic is not None and moments.is_built()

    def _logits_by_moments(self, x: Tensor, heads: Tensor) -> Tensor:
        by_head = [self.layers(head) for head in heads]
        with torch.autocast("cpu", enabled=False):
            cubics = torch.stack([folded.polynomial(layers, self._average) for layers in by_head])
            values = moments.cubics(cubics.float(), pad(x, (0, 0, 0, 1), value=1).float())
        definition = functools.partial(outer_product_form, activation=self.activation)
        logits = [
            fallback.with_any_derivative(value, definition, x, layers) + self._pooled_input(x, head)
            for value, layers, head in zip(values.to(x.dtype).T, by_head, heads, strict=True)
        ]
        return torch.stack(logits, 1)

    def _checked(self, x: Tensor) -> Tensor:
        if not torch.jit.is_tracing() and (x.dim() != 3 or x.shape[1] != self.num_fields):
            raise ValueError(f"Expected (batch, {self.num_fields}, dim), not {tuple(x.shape)}.")
        return x.to(self.head.dtype)

    def _logit(self, x: Tensor, head: Tensor, order: str | None) -> Tensor:
        layers, (rows, _, dim) = self.layers(head), x.shape

        def fast(dtype: torch.dtype) -> Tensor:
            frozen = self._frozen if head is self.head else None
            if self._folds and len(layers) == 2 and not frozen and self._can_use_moments(x):
                cheapest = folded.cheapest(layers, rows * dim, self._kernels(dtype)[0])
                if (order or self._shared_order or cheapest) == "cubic":
                    coefficients = folded.polynomial(layers, self._average)
                    return moments.cubic(coefficients.float(), x.float()).to(x.dtype)
            return self._sum_columns(frozen or self._prepare(layers, rows * dim, dtype, order), x)

        return self._evaluate(fast, outer_product_form, x, layers) + self._pooled_input(x, head)

    def _sum_columns(self, prepared: Prepared, x: Tensor) -> Tensor:
        (evaluate, height, dtype), (rows, _, dim) = prepared, x.shape
        tiles = _tiles(x.to(dtype), height)
        logits = [evaluate(tiled.as_columns(tile, self._folds)) for tile in tiles]
        joined = logits[0] if len(logits) == 1 else torch.cat(logits)
        return joined.view(rows, dim).sum(1, dtype=x.dtype)

    def _evaluate(
        self,
        fast: Callable[[torch.dtype], Tensor],
        slow: Callable[[Tensor, Sequence[Layer], nn.Module], Tensor],
        x: Tensor,
        layers: Sequence[Layer],
    ) -> Tensor:
        """Runs the fast path or the definition, which agree.

        `fast` is given the precision to use.
        """
        if self.kernels is not TRACEABLE and needs_plain_operators([x, *self.parameters()]):
            return slow(x, layers, self.activation)
        device = x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        with torch.autocast(device, enabled=False):
            value = fast(dtype)
        return fallback.with_any_derivative(
            value, lambda x, layers: slow(x, layers, self.activation), x, layers
        )

    @property
    def _folds(self) -> bool:
        return isinstance(self.activation, nn.Identity)

    def _kernels(self, dtype: torch.dtype) -> tuple[Kernels, torch.dtype]:
        kernels = self.kernels
        if kernels is None:
            compilable = devices.is_cpu(self.head) and dtype == torch.float32
            kernels = (compiled.kernels() if compilable else None) or TORCH
        return kernels, kernels.dtype or dtype

    def _prepare(
        self, layers: Sequence[Layer], columns: int, dtype: torch.dtype, order: str | None
    ) -> Prepared:
        kernels, dtype = self._kernels(dtype)
        if not self._folds:
            evaluate = tiled.layer_by_layer(layers, self.activation, dtype, kernels)
            return evaluate, self._height(kernels, self._passed), dtype
        order = order or self._shared_order or folded.cheapest(layers, columns, kernels)
        height = self._height(kernels, self._passed[: -2 if order == "top" else -3])
        if order in ("cubic", "quartic") and not kernels.holds_products:
            height = self.num_fields
        return folded.fold(layers, order, dtype, kernels, self._average), height, dtype

    def _height(self, kernels: Kernels, multiplied: Sequence[int]) -> int:
        """Returns the most values held for one column.

        `multiplied` has the maps that meet the fields.
        """
        m = self.num_fields
        if kernels.holds_products:
            return max([pair_count(m), *(m * size for size in multiplied)])
        return max(m, *self.layer_sizes)

    def _pooled_input(self, x: Tensor, head: Tensor) -> Tensor | int:
        return x.sum(2) @ head[: self.num_fields] if self._pooled[0] else 0


def _tiles(x: Tensor, height: int) -> Sequence[Tensor]:
    rows, _, dim = x.shape
    values = CPU_TILE_VALUES if devices.is_cpu(x) else GPU_TILE_VALUES
    tile = max(1, max(512, values // height) // dim)
    whole = torch.compiler.is_exporting() or rows <= tile
    return [x] if whole else x.tensor_split(-(-rows // tile))


class _LazyMaps(Hidden):
    def __init__(self, cin: CIN, x: Tensor) -> None:
        self.cin, self.x, self.head = cin, x, cin.head

    def vector(self) -> Tensor:
        return self.cin.pooled(self.x)

    def logit(self) -> Tensor:
        return self.cin(self.x)

    def logits(self, heads: Tensor) -> Tensor:
        return self.cin.logits(self.x, heads)
