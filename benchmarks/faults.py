"""Injects seeded faults into every stage and command that writes, and checks that none does harm.

Each fault starts at a randomly chosen write of a step. Afterwards the current model must score as
it did either before the step or after it, and a rerun of the step must give the same result as a
run with no fault.
"""

import argparse
import contextlib
import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import injection
import torch
from drill_steps import SPARK, Step, ending, restore, scores, steps, write_inputs
from harness import verdict
from matplotlib.figure import Figure
from replay import in_one_process

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Train
from xdeepfm.pipelines.storage import lock
from xdeepfm.pipelines.training.distributed.ranks import Ranks, join_ranks

INJECTED = {"kill": 4, "full disk": 2, "store away": 2, "two runs": 1}  # with their frequencies
FOR_EVER = 10**9
# A drill need not wait long for a lock to lapse.
BEAT_SECONDS, LEASE_SECONDS = 0.1, 0.6


@dataclass
class Rehearsed:
    step: Step
    saved: Path  # a copy of the step's folder before it runs
    writes: int
    before: list[float] | None  # the current model's scores
    ending: dict[str, object]


def rehearse(folder: Path, ranks: Ranks) -> list[Rehearsed]:
    found = []
    for number, step in enumerate(steps(folder, lambda: ranks)):
        output, saved = folder / step.output, folder / f"before-{number}"
        output.mkdir(exist_ok=True)
        restore(output, saved)
        before = scores(output)
        injection.arm()
        step.run()
        writes, _ = injection.counts()
        found.append(Rehearsed(step, saved, writes, before, ending(output)))
    return found


@contextlib.contextmanager
def second_run(step: Step, errors: list[BaseException]) -> Iterator[None]:
    """Starts a second run of the step at the chosen write, and makes the first wait briefly."""

    def run() -> None:
        try:
            step.run()
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run)
    injection.rival[:] = [lambda: (thread.start(), thread.join(2))]
    try:
        yield
    finally:
        injection.rival.clear()
        if thread.ident:
            thread.join()


def broken_run(folder: Path, own: Rehearsed, kind: str, at: int, lasts: int) -> list[BaseException]:
    """Runs a step with a fault, and returns the errors that it ended with."""
    errors: list[BaseException] = []
    if kind == "real kill":
        words = [sys.executable, __file__, "--victim", str(folder), own.step.name, str(at)]
        done = subprocess.run(words, start_new_session=True, capture_output=True, text=True)
        if done.returncode != -signal.SIGKILL:
            raise AssertionError(f"The process was not killed:\n{done.stderr[-2000:]}")
        return errors
    injection.arm(kind=kind, at=at, lasts=lasts)
    with second_run(own.step, errors) if kind == "two runs" else contextlib.nullcontext():
        try:
            own.step.run()
        except (Exception, injection.Killed) as error:
            errors.append(error)
    return errors


def trial(folder: Path, own: Rehearsed, kind: str, at: int, lasts: int) -> bool:
    """Returns whether the fault was triggered. Raises AssertionError if it did harm."""
    output = folder / own.step.output
    injection.arm()
    restore(own.saved, output)
    errors = broken_run(folder, own, kind, at, lasts)
    _, fired = injection.counts()
    injection.arm()
    for error in errors if kind != "kill" else ():
        assert isinstance(error, UserError), "".join(traceback.format_exception(error))[-1500:]
    assert scores(output) in (own.before, own.ending["scores"]), "the current model has changed"
    own.step.run()
    found = ending(output)
    differences = [key for key in found | own.ending if found.get(key) != own.ending.get(key)]
    assert not differences, f"after a rerun, these differ: {differences}"
    return fired > 0


def drill(
    folder: Path, ranks: Ranks, count: int, real_kills: int, seed: int, only: str
) -> list[str]:
    """Runs the drill, and returns a description of each fault that did harm."""
    write_inputs(folder)
    rehearsed = [each for each in rehearse(folder, ranks) if each.step.weight]
    rehearsed = [each for each in rehearsed if only in each.step.name]
    draw, failures, met = random.Random(seed), [], Counter[tuple[str, str]]()
    weights = [each.step.weight for each in rehearsed]
    while (number := met.total()) < count:
        # Every step comes once, before any is drawn.
        (own,) = rehearsed[number : number + 1] or draw.choices(rehearsed, weights)
        (kind,) = draw.choices(list(INJECTED), list(INJECTED.values()))
        kind = "real kill" if number >= count - real_kills else kind
        at = draw.randint(1, own.writes)
        lasts = {"two runs": 1, "kill": FOR_EVER}.get(kind) or draw.choice([1, 5, FOR_EVER])
        try:
            met[own.step.name, kind] += trial(folder, own, kind, at, lasts)
        except Exception as error:
            injection.arm()
            met[own.step.name, kind] += 1
            failures.append(f"{own.step.name}, {kind} at write {at} for {lasts}: {error!r}")
            print(failures[-1], flush=True)
        if met.total() % 50 == 0:
            print(f"{met.total()} faults, {len(failures)} of them harmful", flush=True)
    for own in rehearsed:
        kinds = {kind: n for (name, kind), n in sorted(met.items()) if name == own.step.name}
        print(f"{own.step.name} ({own.writes} writes): {kinds}")
    return failures


def be_killed(folder: Path, name: str, at: int) -> None:
    """Runs a step in a child process, which kills itself and its JVM at the chosen write."""
    os.environ |= {"RANK": "0", "WORLD_SIZE": "1", "MASTER_PORT": "0"}
    torch.set_num_threads(1)
    with contextlib.ExitStack() as stack:
        stack.enter_context(injection.installed())
        found = steps(folder, lambda: stack.enter_context(join_ranks(Train(device="cpu"))))
        injection.arm(kind="real kill", at=at, lasts=1, group=os.getpgrp())
        next(step for step in found if step.name == name).run()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="Number of faults to inject.")
    parser.add_argument(
        "--real-kills", type=int, default=50, help="Number of the faults that are a real SIGKILL."
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="Run only the steps whose name contains this.")
    parser.add_argument("--victim", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.victim:
        folder, name, at = arguments.victim
        return be_killed(Path(folder), name, int(at))

    lock.BEAT_SECONDS = BEAT_SECONDS
    Figure.savefig = lambda *_, **__: None  # drawing the pages' plots would take half of the time
    paths = [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH", "")]
    os.environ |= {
        "XDEEPFM_LEASE_SECONDS": str(LEASE_SECONDS),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }
    logging.getLogger("xdeepfm").addHandler(logging.NullHandler())
    logging.getLogger("xdeepfm").setLevel(logging.ERROR)
    with (
        tempfile.NamedTemporaryFile() as state,
        injection.installed(Path(state.name)),
        in_one_process(SPARK) as (folder, ranks),
    ):
        failures = drill(
            folder, ranks, arguments.faults, arguments.real_kills, arguments.seed, arguments.only
        )
    sys.exit(not verdict("faults that did harm", len(failures), most=0))


if __name__ == "__main__":
    main()
