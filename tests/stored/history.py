"""The releases, taken from git history.

To add a release, put its commit in `RELEASES`, and give it cases in test_artifacts.py.
"""

import re
import subprocess

import pytest
from support import ROOT

VERSION_1, VERSION_2 = "e31d34d", "c87a59b"  # by the format version of their datasets and bundles
RELEASES = [VERSION_1, VERSION_2]
LATEST = RELEASES[-1]


def _git(commit, *words):
    done = subprocess.run(["git", *words], cwd=ROOT, capture_output=True)
    if done.returncode:
        pytest.fail(
            f"The release {commit} is not in the git history of {ROOT}. If this is a shallow "
            f"clone, run `git fetch --unshallow`. git said: {done.stderr.decode()}",
            pytrace=False,
        )
    return done.stdout


def extract(commit, folder):
    """Writes a release's source tree into a folder, and returns the folder."""
    archive = _git(commit, "archive", commit)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def page(commit, path):
    return _git(commit, "show", f"{commit}:{path}").decode()


def choices(commit, key):
    """Returns the values that a release's config reference lists for a key."""
    (row,) = re.findall(rf"^\| `{re.escape(key)}` .*", page(commit, "docs/config.md"), re.MULTILINE)
    return set(re.findall(r"`(.+?)`", row.partition("One of ")[2]))
