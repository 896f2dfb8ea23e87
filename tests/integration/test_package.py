"""The README's and the tutorial's own commands, in a new environment outside the checkout."""

import os
import re
import sys
import zipfile
from pathlib import Path

import pytest
from stored import manual
from support import (
    BIN,
    ROOT,
    command,
    environment,
    probabilities,
)

README = (ROOT / "README.md").read_text()
TUTORIAL = (ROOT / "docs/tutorial.md").read_text()


def without_java(path, folder):
    """Returns a PATH that has every program but Java, which shares its folder with the others."""
    folder.mkdir()
    for place in filter(os.path.isdir, path.split(os.pathsep)):
        for program in Path(place).absolute().iterdir():
            if program.name != "java" and not (folder / program.name).is_symlink():
                (folder / program.name).symlink_to(program)
    return str(folder)


def install(folder, source, extras):
    """Returns a function that runs shell commands in the folder, with the package and no Java."""
    # pip reads 0 as `--no-compile`. Compiling every module takes longer than the tests do.
    env = environment(SOURCE=source, PIP_COMPILE="0")
    env["PATH"] = env["PATH"].replace(f"{BIN}:", "")
    command(sys.executable, "-m", "venv", folder / ".venv")

    env.pop("JAVA_HOME", None)
    env["PATH"] = without_java(env["PATH"], folder / ".programs")

    def shell(script, status=0):
        script = f". .venv/bin/activate\n{script}"
        return command("bash", "-ec", script, env=env, cwd=folder, status=status)

    shell(re.findall(rf'`(pip install "xdeepfm\[{extras}\].*?)`', README)[0])
    return shell


@pytest.fixture(scope="module")
def everything(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("user")
    return folder, install(folder, wheel.as_uri(), "spark,cpu,serve")


def test_the_tutorial_needs_no_java(everything):
    folder, shell = everything
    installing = re.findall(r"```sh\n(.*?)```", TUTORIAL, re.DOTALL)[0]
    assert f"`{installing.splitlines()[1]}`" in README  # so it is what the fixture ran
    manual.follow_tutorial(TUTORIAL, folder, shell)
    on_spark = "xdeepfm preprocess shop.yaml output=runs/spark spark.master=local"
    assert "Spark needs Java" in shell(on_spark, 1).stderr


def test_the_wheel_runs_the_demo_and_the_readmes_examples(everything):
    manual.follow_readme(README, *everything)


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


def test_the_wheel_holds_every_file(wheel):
    folders = ("configs", "jobs", "model", "pipelines")
    sources = {
        f"xdeepfm/{path.relative_to(ROOT)}"
        for name in folders
        for path in (ROOT / name).rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }
    assert sources <= set(zipfile.ZipFile(wheel).namelist())
