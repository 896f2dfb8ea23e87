"""Kills ranks and nodes at random moments, and compares each run's end with an unbroken run's.

Two torchrun agents on this machine are the nodes. torchrun replaces a dead rank. After a dead node
the same command is started again, as a scheduler would.
"""

import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from rigs.processes import descendants, kill_tree
from xdeepfm.pipelines.artifacts.checkpoint import CheckpointSet
from xdeepfm.pipelines.artifacts.tensors import TensorPart, TensorReader

NOISE = ["model.dnn.dropout=0.2", "model.dnn.batch_norm=true"]
# A ReLU's kink and a tiny eps both magnify rounding.
SMOOTH = [
    "model.dnn.dropout=0",
    "model.dnn.activation=silu",
    "train.deep.eps=0.001",
    "train.wide.eps=0.001",
]
SAVE_STEPS = 7


def tensors(output: object) -> dict[str, torch.Tensor]:
    """Everything in a run's newest checkpoint."""
    reader = TensorReader(CheckpointSet.all_in(str(output))[0].checkpoints()[0].url)
    stored = reader.read_metadata().state_dict_metadata
    found = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype)
        for name, entry in stored.items()
    }
    reader.load([(name, TensorPart.whole(tensor)) for name, tensor in found.items()])
    return found


class Job:
    def __init__(self, output: Path, words: Sequence[str]) -> None:
        self.output, self.log = output, output.with_suffix(".log")
        self.words = [
            *words,
            f"output={output}",
            f"train.checkpoint.steps={SAVE_STEPS}",
            "train.patience=999",
        ]
        self.agents: list[subprocess.Popen] = []

    def start(self, nodes: int) -> None:
        self.stop()
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        for node in range(nodes):
            launcher = [
                sys.executable,
                "-P",
                "-m",
                "torch.distributed.run",
                f"--nnodes={nodes}",
                "--max-restarts=99",
                "--rdzv-backend=c10d",
                f"--rdzv-endpoint=127.0.0.1:{port}",
                "--local-addr=127.0.0.1",
                f"--rdzv-conf=is_host={int(node == 0)}",
                "-m",
                "xdeepfm.jobs.train",
            ]
            with self.log.open("a") as log:
                self.agents.append(
                    subprocess.Popen([*launcher, *self.words], stdout=log, stderr=log, env=env)
                )

    def stop(self) -> None:
        for agent in self.agents:
            if agent.poll() is None:
                kill_tree(agent.pid)
            agent.wait()
        self.agents = []

    def saving(self) -> bool:
        steps = CheckpointSet(str(self.output)).steps()
        return (
            bool(steps)
            and not Path(CheckpointSet(str(self.output)).url(steps[0]), "manifest.json").exists()
        )

    def reach(self, step: int) -> None:
        """Returns as a save at or after a step begins."""
        deadline = time.monotonic() + 300
        while max(CheckpointSet(str(self.output)).steps(), default=0) < step:
            self._require(
                time.monotonic() < deadline and all(agent.poll() is None for agent in self.agents)
            )
            time.sleep(0.002)

    def finish(self) -> None:
        self._require(not any(agent.wait(600) for agent in self.agents))

    def _require(self, healthy: bool) -> None:
        if not healthy:
            raise RuntimeError(f"The job failed or stalled:\n{self.log.read_text()[-6000:]}")


def run(job: Job, steps: int, kills: int, draw: random.Random, resize: bool) -> int:
    """Returns how many kills fell during a save."""
    torn, nodes = 0, 2
    try:
        job.start(nodes)
        kinds = ["rank", "node"] * kills
        for number, step in enumerate(sorted(draw.sample(range(1, steps - 6 * SAVE_STEPS), kills))):
            job.reach(max(step, max(CheckpointSet(str(job.output)).steps(), default=0) + 1))
            time.sleep(draw.uniform(0, 0.2) if number % 3 else 0)
            agent, during = draw.choice(job.agents), job.saving()
            if resize or kinds[number] == "node":
                kill_tree(agent.pid)
                nodes = draw.choice([n for n in (1, 2, 3) if n != nodes]) if resize else nodes
                job.start(nodes)
            else:
                os.kill(descendants(agent.pid)[0], signal.SIGKILL)
            torn += during
            what = "node" if resize else kinds[number]
            print(
                f"  killed a {what} near step {step}{' during a save' * during}; now {nodes} ranks",
                flush=True,
            )
        job.finish()
    finally:
        job.stop()
    return torn


def drill(
    folder: Path, words: Sequence[str], kills: int, seed: int, resize: bool = False
) -> tuple[float, int]:
    """The largest difference from an unbroken run in any weight or state, and the torn saves."""
    words = [*words, *(SMOOTH if resize else NOISE)]
    unbroken, broken = (
        Job(folder / f"{name}-{resize}", words) for name in ("unbroken", f"broken-{seed}")
    )
    if not unbroken.output.exists():
        run(unbroken, 7 * SAVE_STEPS, 0, random.Random(), False)
    torn = run(
        broken, CheckpointSet(str(unbroken.output)).steps()[0], kills, random.Random(seed), resize
    )
    found, expected = tensors(broken.output), tensors(unbroken.output)
    return max(float((found[name] - tensor).abs().max()) for name, tensor in expected.items()), torn
