"""Runs torchrun so that the ranks have time to save whenever it stops them.

It takes torchrun's arguments. torchrun applies `--shutdown-timeout` only when it gets a signal
itself. When it restarts the ranks because a node has joined, it kills them after 30 seconds.
"""

import os

from torch.distributed import run
from torch.distributed.elastic.agent.server.api import WorkerGroup
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.launcher import api

from xdeepfm.pipelines.training.distributed.launch import SAVE_SECONDS

JOIN_SECONDS = 600  # torchrun's own limit on the wait for the other nodes


class SavingAgent(LocalElasticAgent):
    def _stop_workers(self, worker_group: WorkerGroup) -> None:
        self._shutdown(timeout=self._shutdown_timeout)


def main() -> None:
    arguments = run.parse_args(None)
    if arguments.shutdown_timeout is None:
        arguments.shutdown_timeout = int(os.getenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", SAVE_SECONDS))
    # The new node must outwait the save. A later key wins, so the user's own setting still holds.
    patience = f"join_timeout={arguments.shutdown_timeout + JOIN_SECONDS}"
    arguments.rdzv_conf = ",".join(filter(None, [patience, arguments.rdzv_conf]))
    # With its shared store, torchrun tells the ranks' address only to the nodes of the first round.
    # A node that joins later waits for it in vain, and the whole job then fails.
    os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    api.LocalElasticAgent = SavingAgent  # type: ignore[attr-defined]
    run.run(arguments)


if __name__ == "__main__":
    main()
