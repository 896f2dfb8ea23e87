"""What is said of a rank that dies without a message, and where its log ends up."""

import json
import sys

import pytest
from support import command, environment

# Each way to die runs in a process of its own, forked from this one. A chain of filesystems is no
# local disk, so the log is uploaded as to a store.
DEATHS = """
import ctypes, faulthandler, itertools, json, os, signal, sys, time
from xdeepfm.jobs.console import redirect_logs
from xdeepfm.jobs.supervisor import Supervisor, memory

def abort():
    os.write(2, b"terminate called\\n  what():  NCCL's watchdog caught a timeout\\nframe #0\\n")
    os.abort()

def leave():
    os.write(2, b"libgomp: Thread creation failed\\n")
    os._exit(7)

def warn():
    os.write(2, b"model.py:9: FutureWarning: Going away.\\n  DistributedDataParallel(\\n")
    os.abort()

def stop():
    while not os.path.exists(url.rpartition("://")[2] + ".waiting"):
        time.sleep(0.01)
    os.kill(os.getppid(), signal.SIGTERM)
    time.sleep(60)

kill = lambda: os.kill(os.getpid(), signal.SIGKILL)
deaths = dict(abort=abort, crash=lambda: ctypes.string_at(0), leave=leave, kill=kill, oom=kill)
for name, die in (deaths | {"warn": warn, "stop": stop, "finish": lambda: None}).items():
    if os.fork():
        os.wait()
        continue
    memory.oom_kills = itertools.count(5, name == "oom").__next__
    supervisor, url = Supervisor(), f"simplecache::file://{sys.argv[1]}/{name}.log"
    if supervisor.fork_rank():
        faulthandler.enable()
        with redirect_logs(url) as path, supervisor.watching(path, url, {}):
            os.write(2, b"started\\n")
            die()
        os._exit(3)
    open(f"{sys.argv[1]}/{name}.log.waiting", "w").close()
    status, failure = supervisor.wait()
    print(json.dumps([name, status, failure and str(failure)]), flush=True)
    os._exit(0)
"""


@pytest.fixture(scope="module")
def deaths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deaths")
    (scratch := folder / "tmp").mkdir()
    env = environment(RANK="1", TMPDIR=str(scratch))
    done = command(sys.executable, "-c", DEATHS, folder, env=env, cwd=folder)
    assert not list(scratch.rglob("log"))
    return {
        name: (status, message, (folder / f"{name}.log").read_text())
        for name, status, message in map(json.loads, done.stdout.splitlines())
    }


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("abort", ["Rank 1 died of signal 6", '"NCCL\'s watchdog caught a timeout"']),
        ("crash", ["(Segmentation fault) at ", "ctypes/__init__.py:"]),
        ("leave", ["died with status 7", "Thread creation failed"]),
        ("kill", ["signal 9 (Killed), which a user"]),
        ("oom", ["ran out of memory"]),
    ],
)
def test_the_cause_is_told_and_the_log_is_uploaded(deaths, name, words):
    status, message, log = deaths[name]
    assert status == 1 and all(each in message for each in words), message
    assert ("memory" in message.partition("The details")[0]) == (name == "oom")
    assert message.endswith(f"/{name}.log") and log.startswith("started") and words[0] in log


def test_a_warning_is_not_quoted_as_the_cause(deaths):
    _, message, log = deaths["warn"]
    assert "FutureWarning" in log and "signal 6" in message and "last output" not in message


def test_a_rank_that_ends_or_is_told_to_stop_is_no_failure_of_its_own(deaths):
    assert deaths["finish"] == (3, None, "started\n")
    assert deaths["stop"][:2] == (1, None) and deaths["stop"][2].startswith("started")
