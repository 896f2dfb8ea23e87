"""Turns what a user says of their machines into a cluster that holds the tables."""

from dataclasses import dataclass

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.training.distributed.limits import PLAN_HINT, TablesTooLargeError
from xdeepfm.pipelines.training.distributed.sizing import MAX_RANKS, Cluster, Placement, SizedModel
from xdeepfm.pipelines.training.memory import format_bytes

GPUS_PER_NODE, GPU_BYTES, HOST_BYTES = 8, 80e9, 1000e9


@dataclass(frozen=True)
class Hardware:
    """The machines to plan for. The plan chooses whatever is None."""

    device: str | None = None  # "cpu" or "cuda", in place of `train.device`
    executors: int | None = None
    executor_cores: int | None = None
    ranks: int | None = None
    ranks_per_node: int | None = None
    gpu_bytes: float | None = None
    host_bytes: float | None = None  # of a node
    rows_per_second: float | None = None  # that one rank trains

    def gpus(self) -> Cluster:
        """Returns the cluster of GPUs, which has one GPU if their number is open."""
        per_node, host_bytes = self.ranks_per_node or GPUS_PER_NODE, self.host_bytes or HOST_BYTES
        return Cluster(self.ranks or 1, per_node, self.gpu_bytes or GPU_BYTES, host_bytes)

    def cpus(self, usual_ranks: int, usual_per_node: int) -> Cluster:
        per_node = self.ranks_per_node or usual_per_node
        cluster = Cluster(self.ranks or 1, per_node, None, self.host_bytes or HOST_BYTES)
        return cluster if self.ranks else cluster.with_at_least(usual_ranks)


def place(model: SizedModel, cluster: Cluster, may_grow: bool) -> Placement:
    """Places the tables. If they do not fit, the error suggests widths with which they do."""
    if cluster.ranks > MAX_RANKS:
        raise UserError(f"--world-size must be at most {MAX_RANKS:,}.")
    try:
        return model.place_on_enough(cluster) if may_grow else model.place(cluster)
    except TablesTooLargeError as error:
        refusal = str(error).removesuffix(f" {PLAN_HINT}")
        suggestion = model.suggest_widths(cluster)
        if suggestion is None:
            raise UserError(f"{refusal} No widths would make them fit.") from None
        widths, placement = suggestion
        settings = [f"features.{name}.dim={dim}" for name, dim in sorted(widths.items())]
        size = format_bytes(placement.table_bytes.sum())
        raise UserError(
            f"{refusal}\n\nWith these widths they take {size}, and the planner places them:\n\n"
            f"  {' '.join(settings)}"
        ) from None
