"""The CIN's parameters, and the choice of how to evaluate them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from xdeepfm.configs.schema import Cin
from xdeepfm.model.cin import compiled, folded
from xdeepfm.model.cin.definition import Layer, outer_product_form
from xdeepfm.model.cin.kernels import TORCH, Evaluate, Kernels
from xdeepfm.model.cin.products import pair_count
from xdeepfm.model.cin.tiled import layer_by_layer
from xdeepfm.model.layers.mlp import ACTIVATIONS

# Values held at once: about the size of a CPU's cache, and enough to fill a GPU.
TILE_VALUES = {"cpu": 2**21, "cuda": 2**27}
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

    @classmethod
    def from_config(cls, num_fields: int, config: Cin) -> "CIN":
        options = {
            key: value for key, value in vars(config).items() if key not in ("fields", "layers")
        }
        return cls(num_fields, config.layers, **options)

    def layers(self) -> list[Layer]:
        weights = list(self.weights) or [
            u @ v.mT for u, v in zip(self.left, self.right, strict=True)
        ]
        biases = list(self.biases) or [None] * len(weights)
        heads = self.head.split(self._pooled)[1:]
        return [Layer(*parts) for parts in zip(weights, biases, heads, self._passed, strict=True)]

    def definition(self, x: Tensor) -> Tensor:
        """The same value as `forward`, by the paper's outer products."""
        return outer_product_form(x, self.layers(), self.activation) + self._pooled_input(x)

    def freeze(self) -> None:
        """Folds once, for scoring. Later changes to the parameters have no effect."""
        with torch.no_grad():
            self._frozen = self._prepare(2**16, self.head.dtype, None)

    def forward(self, x: Tensor, order: str | None = None) -> Tensor:
        """`order` names one of `folded.multiply_adds`; the default is the cheapest."""
        if x.dim() != 3 or x.shape[1] != self.num_fields:
            raise ValueError(f"Expected (batch, {self.num_fields}, dim), not {tuple(x.shape)}.")
        rows, _, dim = x.shape
        device = x.device.type
        x = x.to(self.head.dtype)
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        with torch.autocast(device, enabled=False):
            evaluate, height, dtype = self._frozen or self._prepare(rows * dim, dtype, order)
            fields = (pad(x, (0, 0, 0, 1), value=1) if self._folds else x).to(dtype)
            tile = max(1, max(512, TILE_VALUES.get(device, 2**21) // height) // dim)
            whole = torch.compiler.is_exporting() or rows <= tile
            tiles = [fields] if whole else fields.tensor_split(-(-rows // tile))
            logits = [evaluate(part.transpose(0, 1).flatten(1).contiguous()) for part in tiles]
            return torch.cat(logits).view(rows, dim).sum(1, dtype=x.dtype) + self._pooled_input(x)

    @property
    def _folds(self) -> bool:
        return isinstance(self.activation, nn.Identity)

    def _prepare(self, columns: int, dtype: torch.dtype, order: str | None) -> Prepared:
        m, layers, kernels = self.num_fields, self.layers(), self.kernels
        if kernels is None:
            compilable = self.head.is_cpu and dtype == torch.float32
            kernels = (compiled.kernels() if compilable else None) or TORCH
        dtype = kernels.dtype or dtype
        if self._folds:
            weights = folded.chain(layers)
            order = order or folded.cheapest(weights, columns, kernels)
            evaluate = folded.fold(weights, order, dtype, kernels)
            multiplied = self._passed[: -2 if order == "top" else -3]
        else:
            evaluate = layer_by_layer(layers, self.activation, dtype, kernels)
            multiplied = self._passed
        if kernels.holds_products:
            return evaluate, max([pair_count(m), *(m * size for size in multiplied)]), dtype
        return evaluate, m if order == "quartic" else max(m, *self.layer_sizes), dtype

    def _pooled_input(self, x: Tensor) -> Tensor | int:
        return x.sum(2) @ self.head[: self.num_fields] if self._pooled[0] else 0
