"""Joins a network to its tables and its loss, as for one device. sharding.py spreads it out."""

from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torchrec.modules.embedding_configs import DataType, EmbeddingBagConfig
from torchrec.modules.embedding_modules import EmbeddingBagCollection
from torchrec.sparse.jagged_tensor import KeyedTensor

from xdeepfm.model import listwise, tasks
from xdeepfm.model.fields import DENSE, Inputs, Reordered
from xdeepfm.model.network import Network
from xdeepfm.pipelines.training.data.batch import Batch

Output = tuple[Tensor, tuple[Tensor, Tensor, Batch]]  # the loss, and (main loss, outputs, batch)


class TowersAndLoss(nn.Module):
    """Runs everything after the tables.

    TorchRec's pipeline traces around this module, not into it.
    """

    def __init__(self, network: Network, padded: Mapping[str, int]) -> None:
        super().__init__()
        self.network, self.padded = network, dict(padded)
        self.bags = {name: list(group.bags()) for name, group in network.groups.items()}
        self.loss_scale = 1.0
        self.ranking_loss = 0.0  # the weight of the listwise loss
        self.shift = 0.0  # undoes the down-sampling
        self.trains_in_bfloat16 = False
        self.graphed: Callable[[Inputs], Tensor] | None = None  # `network.outputs`, for training

    def forward(self, pooled: dict[str, KeyedTensor], batch: Batch) -> Output:
        inputs = {DENSE: batch.dense}
        for name, group in self.network.groups.items():
            # Sharded tables give their fields in an order that depends on the plan.
            order = {field: at for at, field in enumerate(pooled[name].keys())}
            places = tuple(order[bag] for bag in self.bags[name])
            vectors = pooled[name].values().unflatten(1, (-1, self.padded[name]))
            inputs[name] = Reordered.apply(vectors[:, :, : group.width].contiguous(), places)
        in_bfloat16 = self.trains_in_bfloat16 and self.training
        if self.graphed and self.training:
            outputs = self.graphed(inputs).float()
        else:
            with torch.autocast(batch.dense.device.type, torch.bfloat16, in_bfloat16):
                outputs = self.network.outputs(inputs).float()
        shown = self.network.at_positions(outputs, batch.positions)
        loss = binary_cross_entropy_with_logits(
            shown[:, 0], batch.labels, batch.weights, reduction="sum"
        )
        total = loss
        if batch.tasks is not None:
            predicted = tasks.scores(shown, self.network.tasks, self.shift)[:, 1:]
            total = loss + tasks.loss(predicted, batch.tasks[0], batch.tasks[1], self.network.tasks)
        if batch.groups is not None:
            total = total + self.ranking_loss * self._listwise_loss(shown, batch, batch.groups)
        return total * self.loss_scale, (loss.detach(), outputs.detach(), batch)

    def _listwise_loss(self, outputs: Tensor, batch: Batch, groups: Tensor) -> Tensor:
        """Returns the loss of the global batch, since a group may lie on several ranks.

        Only this rank's outputs get a gradient.
        """
        targets = torch.stack([batch.labels, batch.weights])[:, :, None]
        if batch.tasks is not None:
            targets = torch.cat([targets, batch.tasks], 2)
        rows = torch.cat([outputs, *targets, groups[:, None].double()], 1)  # (B, 3T + 1)
        if dist.get_world_size() > 1:
            by_rank = [torch.empty_like(rows) for _ in range(dist.get_world_size())]
            dist.all_gather(by_rank, rows.detach())
            by_rank[dist.get_rank()] = rows
            rows = torch.cat(by_rank)
        outputs, labels, weights = rows[:, :-1].chunk(3, 1)
        groups = rows[:, -1].long()
        return listwise.loss(outputs, labels, weights, groups, self.network.tasks, self.shift)


class TrainingModel(nn.Module):
    """Holds the tables, which start on the meta device.

    Each is named by its group and its position.
    """

    def __init__(self, network: Network, padded: Mapping[str, int], float16: bool) -> None:
        super().__init__()
        self.towers = TowersAndLoss(network, padded)
        self.tables = nn.ModuleDict()
        for name, group in network.groups.items():
            configs = [
                EmbeddingBagConfig(
                    name=f"{name}_{number}",
                    num_embeddings=members[0].rows,
                    embedding_dim=padded[name],
                    feature_names=list(group.bags(members)),
                    data_type=DataType.FP16 if float16 else DataType.FP32,
                    init_fn=lambda weight: weight,  # each shard is filled once it exists
                )
                for number, members in enumerate(group.tables().values())
            ]
            self.tables[name] = EmbeddingBagCollection(
                configs, is_weighted=True, device=torch.device("meta")
            )

    def forward(self, batch: Batch) -> Output:
        return self.towers(
            {name: tables(batch.sparse) for name, tables in self.tables.items()}, batch
        )
