"""The README's and the tutorial's own commands, in a new environment outside the checkout."""

import json
import re
import sys

import pyarrow.csv
import pytest
from support import BIN, ROOT, command, environment, free_port, probabilities

from xdeepfm.pipelines.generate import click_log

pytestmark = pytest.mark.package
README = (ROOT / "README.md").read_text()
TUTORIAL = (ROOT / "docs/tutorial.md").read_text()


def example(language, start):
    (block,) = re.findall(rf"```{language}\n({re.escape(start)}.*?)```", README, re.DOTALL)
    return block


def install(folder, source, extras):
    """Gives a function that runs shell commands in the folder, with the package installed."""
    # pip reads 0 as `--no-compile`. Compiling every module takes longer than the tests do.
    env = environment(SOURCE=source, PIP_COMPILE="0")
    env["PATH"] = env["PATH"].replace(f"{BIN}:", "")
    command(sys.executable, "-m", "venv", folder / ".venv")

    def shell(script, status=0):
        script = f". .venv/bin/activate\n{script}"
        return command("bash", "-ec", script, env=env, cwd=folder, status=status)

    shell(re.findall(rf'`(pip install "xdeepfm\[{extras}\].*?)`', README)[0])
    return shell


@pytest.fixture(scope="module")
def everything(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("user")
    return folder, install(folder, wheel.as_uri(), "spark,cpu,serve")


def test_the_tutorial(everything):
    folder, shell = everything
    installing, *steps = re.findall(r"```sh\n(.*?)```", TUTORIAL, re.DOTALL)
    assert f"`{installing.splitlines()[1]}`" in README  # so it is what the fixture ran
    script = "".join(steps).replace("8080", str(free_port()))
    shown = shell(f"trap 'kill $SERVER 2>/dev/null || true' EXIT\n{script}").stdout

    auc = json.loads((folder / "runs/first/metrics.json").read_text())["test"]["auc"]
    assert abs(auc - 0.75) < 0.02
    answers = [json.loads(line) for line in shown.splitlines() if line.startswith('{"version"')]
    days = [answer["version"][:10] for answer in answers]
    assert days == [*3 * ["2026-03-01"], "2026-03-02", "2026-03-01"]
    assert 0 < answers[1]["probability"][0] < 1 and len(answers[2]["ranking"]) == 2
    assert shown.count("xdeepfm_feature_unknown_rate{") == 6


def test_the_wheel_runs_the_demo_and_the_readmes_examples(everything):
    tmp_path, shell = everything
    assert "The report is at" in shell("xdeepfm run demo data.generate=10000 train.epochs=1").stdout
    rows = click_log(6000).drop_columns("true_probability")
    pyarrow.csv.write_csv(rows, tmp_path / "clicks.csv")
    pyarrow.csv.write_csv(rows.slice(0, 50).drop_columns("clicked"), tmp_path / "new_rows.csv")
    pyarrow.csv.write_csv(click_log(500, part=1), tmp_path / "new_clicks.csv")
    assert "500 rows" in shell(example("sh", ". .venv/bin/activate")).stdout
    assert len(probabilities(tmp_path / "scores.csv")) == 50
    (tmp_path / "example.py").write_text(example("python", "from xdeepfm import Scorer"))
    assert shell("python example.py").stdout.count("Ranked(") == 3


def test_git_installs_are_small_for_spark_and_for_scoring(wheel, trained, clicks, tmp_path):
    source = wheel.parent / "source"
    for words in (["init"], ["add", "."], ["commit", "-m", "test"]):
        command("git", "-c", "user.name=test", "-c", "user.email=", *words, cwd=source)
    shells = {}
    for extra, absent in {"spark": "torch", "score": "pyspark|torchrec|fbgemm|pandas"}.items():
        (tmp_path / extra).mkdir()
        shells[extra] = install(tmp_path / extra, f"git+file://localhost{source}", extra)
        assert not re.search(absent, shells[extra]("pip freeze").stdout)
    shells["spark"]("xdeepfm preprocess demo data.generate=1000")
    shells["score"](f"xdeepfm predict {trained} {clicks.test} p.csv")
    assert len(probabilities(tmp_path / "score/p.csv")) == 603
    assert "xdeepfm's spark extra" in shells["score"]("xdeepfm run demo", 1).stderr


def test_the_spark_extra_keeps_a_pyspark_that_is_there(wheel, tmp_path):
    """pip goes by a package's metadata, so that is all that this pyspark has."""
    metadata = tmp_path / "site/pyspark-3.5.0.dist-info/METADATA"
    metadata.parent.mkdir(parents=True)
    metadata.write_text("Metadata-Version: 2.1\nName: pyspark\nVersion: 3.5.0\n")
    words = ["-m", "pip", "install", "--dry-run", f"xdeepfm[spark,connect] @ {wheel.as_uri()}"]
    shown = command(sys.executable, *words, env=environment(PYTHONPATH=str(tmp_path / "site")))
    assert re.search(r"already satisfied: pyspark.*\(3\.5\.0\)", shown.stdout)
    assert not re.search("Would install.*pyspark", shown.stdout)
