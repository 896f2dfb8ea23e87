"""Runs a README's and a tutorial's own examples, and checks what they give.

`shell` runs a script in `folder` with `bash -e`, and returns the finished process.
"""

import json
import re

import pyarrow.csv
from support import free_port, probabilities

from xdeepfm.pipelines.preprocess.demo_log import click_log


def example(page, language, start):
    """Returns the one block of code on a page that starts with this text."""
    (block,) = re.findall(rf"```{language}\n({re.escape(start)}.*?)```", page, re.DOTALL)
    return block


def follow_tutorial(tutorial, folder, shell):
    """Runs every step but the first, which installs the package."""
    _, *steps = re.findall(r"```sh\n(.*?)```", tutorial, re.DOTALL)
    script = "".join(steps).replace("8080", str(free_port()))
    shown = shell(f"trap 'kill $SERVER 2>/dev/null || true' EXIT\n{script}").stdout

    auc = json.loads((folder / "runs/first/metrics.json").read_text())["test"]["auc"]
    assert abs(auc - 0.75) < 0.02
    answers = [json.loads(line) for line in shown.splitlines() if line.startswith('{"version"')]
    days = [answer["version"][:10] for answer in answers]
    assert days == [*3 * ["2026-03-01"], "2026-03-02", "2026-03-01"]
    assert 0 < answers[1]["probability"][0] < 1 and len(answers[2]["ranking"]) == 2
    assert shown.count("xdeepfm_feature_unknown_rate{") == 6


def follow_readme(readme, folder, shell, ranks=2):
    """Runs a small demo on this many ranks, the commands for a user's own file, and the Python."""
    demo = f"xdeepfm run demo data.generate=10000 train.epochs=1 train.nproc={ranks}"
    assert "The report is at" in shell(demo).stdout
    rows = click_log(6000).drop_columns("true_probability")
    pyarrow.csv.write_csv(rows, folder / "clicks.csv")
    pyarrow.csv.write_csv(rows.slice(0, 50).drop_columns("clicked"), folder / "new_rows.csv")
    pyarrow.csv.write_csv(click_log(500, part=1), folder / "new_clicks.csv")
    assert "500 rows" in shell(example(readme, "sh", ". .venv/bin/activate")).stdout
    assert len(probabilities(folder / "scores.csv")) == 50
    (folder / "example.py").write_text(example(readme, "python", "from xdeepfm import Scorer"))
    assert shell("python example.py").stdout.count("Ranked(") == 3
