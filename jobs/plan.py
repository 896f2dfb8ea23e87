"""Runs TorchRec's planner for a described cluster."""

import argparse
import os

from xdeepfm.jobs.console import redirect_logs
from xdeepfm.pipelines.config import config_to_run
from xdeepfm.pipelines.runtime.extras import check_fbgemm


def run(arguments: argparse.Namespace) -> None:
    config = config_to_run(arguments.config, arguments.overrides)
    with redirect_logs(os.devnull):
        import torch

        check_fbgemm(torch.cuda.is_available())
        from xdeepfm.pipelines.training.distributed.sizing import Cluster, describe

        cluster = Cluster(
            arguments.world_size,
            arguments.gpus_per_node,
            arguments.gpu_memory * 1e9,
            arguments.host_memory * 1e9,
        )
        print(describe(config, cluster))
