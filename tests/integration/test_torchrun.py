"""jobs/torchrun.py, with a second node that joins while the first is at work."""

import sys

from support import free_port, running, wait_until

# The launcher, with torchrun's own 30 seconds cut to one so that the test need not outwait them.
LAUNCHER = """
import signal
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from xdeepfm.jobs import torchrun
assert LocalElasticAgent._shutdown.__defaults__ == (signal.SIGTERM, 30)
LocalElasticAgent._shutdown.__defaults__ = (signal.SIGTERM, 1)
torchrun.main()
"""
RANK = """
[ "$WORLD_SIZE" = 1 ] || exit 0
trap 'sleep 4; touch saved; exit 1' TERM
touch started
while :; do sleep 0.1; done
"""


def test_the_ranks_finish_a_slow_save_when_a_node_joins(tmp_path):
    port = free_port()

    def node(number):
        words = [
            *(sys.executable, "-c", LAUNCHER, "--nnodes=1:2", "--local-addr=127.0.0.1"),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"),
            f"--rdzv-conf=is_host={int(number == 0)},last_call_timeout=3",
            *("--no-python", "bash", "-c", RANK),
        ]
        return running(words, tmp_path / f"{number}.log", cwd=tmp_path)

    with node(0) as first:
        wait_until((tmp_path / "started").exists)
        with node(1) as second:
            assert (first.wait(180), second.wait(180)) == (0, 0)
    assert (tmp_path / "saved").exists()
