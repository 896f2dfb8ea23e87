"""Injects seeded faults into every stage and command that writes, and checks that none does harm.

Each fault starts at a randomly chosen write of a step. Afterwards every version must be whole, the
current model must score as it did either before the step or after it, and a rerun of the step must
give the same result as a run with no fault. That run is itself compared with the log's rows.

On the local engine a kill is a real SIGKILL, and a second run is a second process. On Spark the
faults reach the workers too, but most kills are simulated, since a real one costs a new JVM.
"""

import argparse
import contextlib
import dataclasses
import faulthandler
import gc
import logging
import os
import random
import select
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import drill_steps
import injection
from drill_checks import ending, require_whole_versions, restore, scores
from drill_steps import SPARK, Step
from harness import verdict

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.engine.session import spark_session
from xdeepfm.pipelines.storage import lock

# The kinds of fault on each engine, with their frequencies.
LOCAL_KINDS = {"kill": 4, "full disk": 2, "store away": 2, "two runs": 1}
SPARK_KINDS = {"simulated kill": 2, "full disk": 1, "store away": 1}
FOR_EVER = 10**9
# A drill need not wait long for a lock to lapse, or for a second run to notice the first.
BEAT_SECONDS, LEASE_SECONDS, RIVAL_SECONDS = 0.1, 2.0, 0.4
CHILD_SECONDS = 60  # a step that takes longer hangs


@dataclass(frozen=True)
class Fault:
    number: int
    step: str
    kind: str
    place: float  # how far through the step's writes it starts, from 0 to 1
    lasts: int  # operations


@dataclass
class Rehearsed:
    """A step that has run once with no fault."""

    step: Step
    saved: Path  # a copy of the step's folder before it ran
    writes: int
    before: list[float] | None  # the current model's scores
    ending: dict[str, object]


def draw_faults(
    steps: Sequence[Step], kinds: dict[str, int], numbers: range, seed: int, only: str
) -> list[Fault]:
    """Draws each fault from its own number. Every step comes once, before any is drawn."""
    steps = [step for step in steps if step.weight and only in step.name]
    first, faults = random.Random(seed).sample(steps, len(steps)), []
    for index, number in enumerate(numbers if steps else []):
        draw = random.Random(f"{seed} {number}")
        (step,) = first[index : index + 1] or draw.choices(steps, [s.weight for s in steps])
        (kind,) = draw.choices(list(kinds), list(kinds.values()))
        lasts = FOR_EVER if "kill" in kind else draw.choice([1, 5, FOR_EVER])
        faults.append(Fault(number, step.name, kind, draw.random(), lasts))
    return faults


class Child:
    """Runs a function in a forked process, which has the imports and caches of this one."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._output, sending = os.pipe()
        self._pid = os.fork()
        if not self._pid:
            gc.disable()  # freeing an old gloo group would wait for threads that a fork lacks
            faulthandler.register(signal.SIGALRM, sending, chain=True)
            signal.alarm(CHILD_SECONDS)
            try:
                os.write(sending, unexpected_error(work).encode())
            finally:
                os._exit(0)
        os.close(sending)

    def has_ended(self, seconds: float) -> bool:
        return bool(select.select([self._output], [], [], seconds)[0])

    def finish(self) -> int:
        """Returns the exit code. Raises AssertionError if it hung, or failed with no message."""
        with open(self._output) as output:
            error = output.read()
        code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        assert not error, f"the step hangs:\n{error}" if code == -signal.SIGALRM else error
        return code


def unexpected_error(work: Callable[[], object]) -> str:
    """Returns the traceback of any error that a user would not have seen as one message."""
    try:
        work()
    except UserError:
        pass
    except Exception:
        return traceback.format_exc()[-1500:]
    return ""


@contextlib.contextmanager
def second_run(step: Step) -> Iterator[None]:
    """Starts a second run of the step at the chosen write, and makes the first wait briefly."""
    waiting, go = os.pipe()
    rival = Child(lambda: os.read(waiting, 1) == b"y" and step.run())
    injection.rival[:] = [lambda: (os.write(go, b"y"), rival.has_ended(RIVAL_SECONDS))]
    try:
        yield
    finally:
        injection.rival.clear()
        os.write(go, b"n")
        os.close(go)
        os.close(waiting)
        rival.finish()


def broken_run(folder: Path, step: Step, kind: str, at: int, lasts: int) -> None:
    injection.arm(kind=kind, at=at, lasts=1 if kind == "two runs" else lasts)
    if kind == "kill":
        code = Child(step.run).finish()
        assert code == (-signal.SIGKILL if injection.counts()[1] else 0), f"it ended with {code}"
    elif kind == "kill with the JVM":
        words = [sys.executable, __file__, "--victim", str(folder), step.name, str(at)]
        done = subprocess.run(words, start_new_session=True, capture_output=True, text=True)
        assert done.returncode == -signal.SIGKILL, f"it was not killed:\n{done.stderr[-2000:]}"
    elif kind == "simulated kill":
        with contextlib.suppress(Exception, injection.Killed):
            step.run()
    else:
        with second_run(step) if kind == "two runs" else contextlib.nullcontext():
            error = unexpected_error(step.run)
        assert not error, error


def trial(folder: Path, own: Rehearsed, kind: str, at: int, lasts: int) -> bool:
    """Returns whether the fault was triggered. Raises AssertionError if it did harm."""
    output = folder / own.step.output
    restore(own.saved, output)
    try:
        broken_run(folder, own.step, kind, at, lasts)
        _, fired = injection.counts()
    finally:
        injection.arm()
    require_whole_versions(output)
    assert scores(output) in (own.before, own.ending["scores"]), "the current model has changed"
    own.step.run()
    found = ending(output)
    differences = [key for key in found | own.ending if found.get(key) != own.ending.get(key)]
    assert not differences, f"after a rerun, these differ: {differences}"
    return fired > 0


def rehearse(folder: Path, step: Step) -> Rehearsed:
    output, saved = folder / step.output, folder / "before"
    restore(output, saved)
    before = scores(output)
    injection.arm()
    step.run()
    writes, _ = injection.counts()
    return Rehearsed(step, saved, writes, before, ending(output))


def drill(folder: Path, steps: Sequence[Step], faults: Sequence[Fault]) -> list[str]:
    """Goes through the steps, with each one's faults, and describes those that did harm.

    A step's faults all come before the next step, since that may change the log's files.
    """
    failures, left = [], list(faults)
    for step in steps:
        if not any(_story(fault.step) == _story(step.name) for fault in left):
            continue
        output, start = folder / step.output, cpu_seconds()
        output.mkdir(exist_ok=True)
        step.prepare()
        own_faults = [fault for fault in left if fault.step == step.name]
        if not own_faults:
            step.run()
            step.verify()
            continue
        own, kinds = rehearse(folder, step), Counter[str]()
        step.verify()
        restore(output, folder / "after")
        for fault in own_faults:
            at = 1 + int(fault.place * own.writes)
            try:
                # The number of writes can vary a little, so a late fault may have to come sooner.
                while not trial(folder, own, fault.kind, at, fault.lasts):
                    at -= 1
                    assert at, "the fault was never triggered"
            except Exception as error:
                where = f"{step.name}, {fault.kind} at write {at} for {fault.lasts}"
                failures.append(f"Fault {fault.number} ({where}): {type(error).__name__}: {error}")
                print(failures[-1], flush=True)
            kinds[fault.kind] += 1
            left.remove(fault)
        restore(folder / "after", output)
        cost = f"{own.writes} writes, {cpu_seconds() - start:.1f} CPU s"
        print(f"{step.name} ({cost}): {dict(sorted(kinds.items()))}", flush=True)
    return failures


def _story(step_name: str) -> str:
    """Returns the name that a step shares with the steps that it builds on."""
    return step_name.partition(":")[0]


def cpu_seconds() -> float:
    """Returns the time of this process and its ended children, which leaves out a running JVM."""
    return time.process_time() + sum(os.times()[2:4])


def be_killed(folder: Path, name: str, at: int) -> None:
    """Runs a step on Spark in a process that kills itself and its JVM at the chosen write."""
    with injection.installed():
        injection.arm(kind="kill", at=at, lasts=1, group=os.getpgrp())
        next(step for step in drill_steps.on_spark(folder) if step.name == name).run()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--faults", type=int, default=1000, help="Number of faults to inject.")
    add("--on-spark", type=int, default=20, help="Number of those that run on Spark.")
    add("--jvm-kills", type=int, default=2, help="Number of Spark's that are a real SIGKILL.")
    add("--part", default="1/1", help="Run a share of the faults, such as 1/2 or 2/2.")
    add("--seed", type=int, default=0)
    add("--only", default="", help="Run only the steps whose name contains this.")
    add("--fault", type=int, nargs="+", help="Run only the faults with these numbers.")
    add("--victim", nargs=3, help=argparse.SUPPRESS)
    return parser.parse_args()


def chosen_faults(folder: Path, given: argparse.Namespace) -> tuple[list[Fault], list[Fault]]:
    """Returns this process's faults on the local engine, and on Spark."""
    first_on_spark = max(0, given.faults - given.on_spark)
    local, spark = (
        draw_faults(steps, kinds, numbers, given.seed, given.only)
        for steps, kinds, numbers in [
            (drill_steps.on_local_engine(folder), LOCAL_KINDS, range(first_on_spark)),
            (drill_steps.on_spark(folder), SPARK_KINDS, range(first_on_spark, given.faults)),
        ]
    )
    spark[: given.jvm_kills] = [
        dataclasses.replace(fault, kind="kill with the JVM") for fault in spark[: given.jvm_kills]
    ]
    part, parts = map(int, given.part.split("/"))

    def is_own(fault: Fault) -> bool:
        return fault.number in given.fault if given.fault else fault.number % parts == part - 1

    return list(filter(is_own, local)), list(filter(is_own, spark))


def main() -> None:
    arguments = parse_arguments()
    drill_steps.set_up_process()
    lock.BEAT_SECONDS = BEAT_SECONDS
    if arguments.victim:
        folder, name, at = arguments.victim
        return be_killed(Path(folder), name, int(at))

    paths = [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH", "")]
    os.environ |= {
        "XDEEPFM_LEASE_SECONDS": str(LEASE_SECONDS),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }
    logging.disable()
    warnings.simplefilter("ignore")
    gc.freeze()  # a collection would walk torch's million objects, and copy their pages in a child
    with tempfile.TemporaryDirectory() as name, injection.installed(Path(name, "fault.json")):
        folder = Path(name)
        local, spark = chosen_faults(folder, arguments)
        failures = drill(folder, drill_steps.on_local_engine(folder), local)
        if spark:  # last, since a forked process would share this session
            with spark_session(SPARK):
                failures += drill(folder, drill_steps.on_spark(folder), spark)
    gc.unfreeze()
    print(f"{len(local)} faults on the local engine, and {len(spark)} on Spark")
    sys.exit(not verdict("faults that did harm", len(failures), most=0))


if __name__ == "__main__":
    main()
