"""FuxiCTR's and DeepCTR-Torch's xDeepFM, timed in the peers' own environment.

They get rows that are already in memory, the fused Adam, and no L2, dropout or gradient clipping.
"""

import itertools
import json
import sys
import types
from collections.abc import Callable

import numpy as np
import torch
from harness import BATCH, DIM, FIELDS, PAPER, SHAPES, TABLE_ROWS, seconds_per_row
from torch import Tensor, nn

LIBRARIES = ("fuxictr", "deepctr")
NAMES = [f"f{n}" for n in range(FIELDS)]


def skewed_ids(draw: np.random.Generator, shape: int | tuple[int, ...]) -> np.ndarray:
    """Draws ids that fall off as 1 / rank over ten million values, for each library to fold."""
    return (1e7 ** draw.random(shape)).astype(np.int64)


def _offline() -> None:
    """DeepCTR-Torch asks PyPI for its latest version when it is imported."""
    sys.modules["deepctr_torch.utils"] = types.SimpleNamespace(check_version=lambda _: None)


def cin(library: str, relu: bool) -> nn.Module:
    if library == "fuxictr":
        from fuxictr.pytorch.layers import CompressedInteractionNet

        return CompressedInteractionNet(FIELDS, PAPER)
    _offline()
    from deepctr_torch.layers import CIN

    layer = CIN(FIELDS, PAPER, "relu" if relu else "linear", split_half=relu)
    return nn.Sequential(layer, nn.Linear(sum(PAPER) - relu * sum(PAPER[:-1]) // 2, 1))


class FuxiXDeepFM(nn.Module):
    """FuxiCTR's wheel has the layers but not the model, so this wires them."""

    def __init__(
        self,
        maps: list[int],
        units: list[int],
        fields: dict[str, dict] | None = None,
        **mlp: object,
    ) -> None:
        from fuxictr.features import FeatureMap
        from fuxictr.pytorch import layers

        super().__init__()
        features = FeatureMap("bench", ".")
        usual = {"type": "categorical", "vocab_size": TABLE_ROWS // FIELDS}
        features.features.update(fields or dict.fromkeys(NAMES, usual))
        count = len(features.features)
        self.embeddings = layers.FeatureEmbedding(features, DIM)
        self.linear = layers.LogisticRegression(features)
        self.cin = layers.CompressedInteractionNet(count, maps)
        self.dnn = layers.MLP_Block(count * DIM, units, output_dim=1, **mlp)

    def forward(self, ids: Tensor) -> Tensor:
        return self.of_columns(dict(zip(NAMES, ids.unbind(1), strict=True)))

    def of_columns(self, columns: dict[str, Tensor]) -> Tensor:
        x = self.embeddings(columns)
        return (self.linear(columns) + self.cin(x) + self.dnn(x.flatten(1))).sigmoid()


def network(library: str, maps: list[int], units: list[int], device: str = "cpu") -> nn.Module:
    if library == "fuxictr":
        model = FuxiXDeepFM(maps, units)
    else:
        _offline()
        from deepctr_torch.inputs import SparseFeat
        from deepctr_torch.models import xDeepFM

        columns = [SparseFeat(name, TABLE_ROWS // FIELDS, DIM) for name in NAMES]
        model = xDeepFM(columns, columns, units, maps, False, "linear", device=device)
    for module in model.modules():
        if isinstance(module, nn.Embedding):  # their 1e-4 would give slow, subnormal gradients
            nn.init.normal_(module.weight, std=0.01)
    return model.to(device)


def whole(library: str, task: str, shape: str, batches: list[int]) -> dict[int, float]:
    """Seconds a row, by batch size, to `train` or to `score`."""
    model = network(library, *SHAPES[shape]).train(task == "train")
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def step_of(batch: int) -> Callable[[], object]:
        draw, count = np.random.default_rng(0), 4 * BATCH // batch + 2
        ids = torch.from_numpy(skewed_ids(draw, (count, batch, FIELDS)) % (TABLE_ROWS // FIELDS))
        labels = torch.from_numpy(draw.random((count, batch, 1)) < 0.26).float()
        batches = itertools.cycle(
            zip(ids.float() if library == "deepctr" else ids, labels, strict=True)
        )

        def train() -> None:
            ids, labels = next(batches)
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy(model(ids), labels).backward()
            optimizer.step()

        return train if task == "train" else torch.inference_mode()(lambda: model(next(batches)[0]))

    return {batch: seconds_per_row(step_of(batch), batch) for batch in batches}


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    print(json.dumps({"seconds": whole(*sys.argv[2:5], list(map(int, sys.argv[5:])))}))
