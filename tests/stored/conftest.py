"""One long-lived process for each source tree: today's, and each release's."""

import contextlib
import functools
import json
import os
import sys
import tempfile
from pathlib import Path

import pytest
from stored import history, runner
from support import ROOT, environment, running, wait_until


class Code:
    """Runs one source tree's commands, and checks that no other tree's code takes part."""

    def __init__(self, root, address, imports):
        self.root, self.address, self.imports = root, address, imports

    def run(self, *words, status=0, **options):
        """Runs `xdeepfm WORDS`, and returns what it printed."""
        found, printed, warned = runner.ask(self.address, words, **options)
        assert found == status, f"{self.root}: {' '.join(map(str, words))}\n{printed}\n{warned}"
        assert [file for _, file in self._loaded() if not file.startswith(f"{self.root}/")] == []
        return printed

    def rank(self, *words, **options):
        """Runs a job as `torchrun -m xdeepfm.jobs.JOB` does."""
        printed = self.run(*words, as_rank=True, **options)
        assert "rank" in self.roles()
        return printed

    def retrain(self, *words):
        """Runs a date stage by stage, as a scheduler does."""
        for stage in ("check", "preprocess", "train", "gate"):
            (self.rank if stage == "train" else self.run)("retrain", *words, "--stage", stage)
        assert self.roles() == {"command", "rank", "Spark worker"}

    def roles(self):
        """Returns the kinds of process that have been seen to load the code."""
        return {role for role, _ in self._loaded()}

    def _loaded(self):
        return [json.loads(line) for line in self.imports.read_text().splitlines()]


@contextlib.contextmanager
def _started(root):
    with tempfile.TemporaryDirectory() as name:  # pytest's paths are too long for a socket
        address, imports, log = (Path(name, each) for each in ("socket", "imports.jsonl", "log"))
        env = environment(
            PYTHONPATH=f"{root / '.package'}:{Path(__file__).with_name('spy')}",
            PYSPARK_PYTHON=sys.executable,
            IMPORTS_LOG=str(imports),
            TMPDIR=name,
        )
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # or each rank would compile the tree again
        with running([sys.executable, "-P", runner.__file__, address], log, env) as process:
            wait_until(lambda: address.exists() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield Code(root, os.fspath(address), imports)


@pytest.fixture(scope="session")
def today():
    with _started(ROOT) as code:
        yield code


@pytest.fixture(scope="session")
def code_of(tmp_path_factory):
    """A function that returns a release's code, given its commit."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(commit):
            root = history.extract(commit, tmp_path_factory.mktemp(commit))
            return stack.enter_context(_started(root))

        yield start
