"""The latest release's README and tutorial still work on today's code."""

import re
import sys
import tomllib

from stored import history, manual, runner
from support import BIN, ROOT, command, environment

# The server needs a process of its own. The other commands share one, and start torchrun from it.
XDEEPFM = """#!/bin/sh
[ "$1" = serve ] && exec "{real}" "$@"
exec "{python}" -P "{runner}" "{address}" "$@"
"""


def test_the_latest_releases_readme_and_tutorial_run(today, tmp_path):
    readme = history.page(history.LATEST, "README.md")
    tutorial = history.page(history.LATEST, "docs/tutorial.md")

    # Installing is too slow to do here, so only the names that it uses are checked.
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = ",".join(re.findall(r"xdeepfm\[([\w,]+)\]", readme + tutorial)).split(",")
    assert set(extras) <= set(project["optional-dependencies"])
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    assert {"demo"} <= set(re.findall(r"(?:^|`)make ([a-z-]+)", readme, re.MULTILINE)) <= targets

    programs = tmp_path / ".venv/bin"
    programs.mkdir(parents=True)
    (programs / "activate").touch()
    (programs / "xdeepfm").write_text(
        XDEEPFM.format(
            real=BIN / "xdeepfm",
            python=sys.executable,
            runner=runner.__file__,
            address=today.address,
        )
    )
    (programs / "xdeepfm").chmod(0o755)
    env = environment()
    env["PATH"] = f"{programs}:{env['PATH']}"

    def shell(script):
        return command("bash", "-ec", script, env=env, cwd=tmp_path)

    manual.follow_tutorial(tutorial, tmp_path, shell)
    manual.follow_readme(readme, tmp_path, shell, ranks=1)
