"""Trains several configs in one torchrun launch, which saves the tests a start-up for each."""

import json
import os
import sys

if per_node := os.environ.get("STAND_IN_GPUS_PER_NODE"):
    from rigs import stand_in

    stand_in.become_gpus(int(per_node))

from xdeepfm.pipelines import storage
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.training import stages
from xdeepfm.pipelines.training.distributed.ranks import join_ranks

configs = [load_config(sys.argv[1], overrides) for overrides in json.loads(sys.argv[2])]
with join_ranks(configs[0].train) as ranks:
    for config in configs:
        storage.configure(config.storage)
        stages.train(config, ranks)
os._exit(0)
