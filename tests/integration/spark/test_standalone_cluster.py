"""The manual's commands, on a standalone cluster whose worker has nothing of ours.

The worker runs in a mount namespace, where empty disks of its own cover the driver's folders, the
checkout and its Python. It has Java and Spark, and shares only a MinIO server with the driver.
"""

import contextlib
import re
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pyspark
import pytest
import yaml
from rigs.s3 import KEYS, s3_server
from support import (
    LOOPBACK,
    ROOT,
    command,
    environment,
    free_port,
    needs_root,
    program,
    read_split,
    read_vocabulary,
    running,
    wait_until,
)

from xdeepfm.pipelines.artifacts.dataset import SPLITS, StoredDataset

pytestmark = needs_root
SPARK_HOME = Path(pyspark.__file__).parent.resolve()
MANUAL = (ROOT / "docs/cluster.md").read_text()
JOB = Path("env/lib/python3.12/site-packages/xdeepfm/jobs/preprocess.py")
SECRET = KEYS["AWS_SECRET_ACCESS_KEY"]


def documented(start):
    (block,) = re.findall(rf"```sh\n({re.escape(start)}.*?)```", MANUAL, re.DOTALL)
    return block.strip()


def bare_environment(spark_home, **more):
    """Returns the environment of a machine that has Java and Spark."""
    java = Path(program("java")).resolve().parent.parent
    return {
        **LOOPBACK,
        "AWS_EC2_METADATA_DISABLED": "true",
        "JAVA_HOME": str(java),
        "JAVA_TOOL_OPTIONS": LOOPBACK["SPARK_SUBMIT_OPTS"],
        "PATH": f"{spark_home}/bin:/usr/bin:/bin",
        "SPARK_HOME": str(spark_home),
        **more,
    }


def on_another_machine(disk, hidden, script):
    """The words that run a script in the folder `disk`, with Spark at disk/spark."""
    (disk / "spark").mkdir(parents=True)
    mounts = [["mount", "--bind", SPARK_HOME, disk / "spark"]]
    for folder in sorted({Path(folder).resolve() for folder in hidden}, reverse=True):
        mounts.append(["mount", "-t", "tmpfs", "none", folder])
    lines = [shlex.join(map(str, words)) for words in [["cd", disk], *mounts]]
    return [program("unshare"), "--mount", "bash", "-ec", "\n".join([*lines, script])]


@pytest.fixture(scope="module")
def driver(wheel, tmp_path_factory):
    """The folder that jobs are submitted from, with the packed environment."""
    folder = tmp_path_factory.mktemp("driver")
    env = environment(SOURCE=wheel.as_uri(), PIP_COMPILE="false", PYTHONPATH="")
    env["PIP_CONSTRAINT"] = f"{env.get('PIP_CONSTRAINT', '')} {ROOT / 'constraints.txt'}"
    env["PATH"] += f":{Path(program('micromamba')).parent}"
    command("bash", "-ec", documented("micromamba create"), env=env, cwd=folder)
    installed = {path.name for path in folder.glob("env/lib/python*/site-packages/*")}
    assert "xdeepfm" in installed and not installed & {"pyspark", "torch"}
    yield folder
    shutil.rmtree(folder)  # a gigabyte, which pytest would keep


@pytest.fixture(scope="module")
def cluster(driver, clicks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    store, port = f"127.0.0.1:{free_port()}", free_port()
    hidden = [driver, Path(clicks.config).parent, ROOT, sys.prefix]
    spark_class = "spark-class org.apache.spark.deploy"
    loopback = "--host 127.0.0.1 --webui-port 0"
    master = f"{spark_class}.master.Master {loopback} --port {port}".split()
    worker = on_another_machine(
        folder / "worker",
        hidden,
        f"exec {spark_class}.worker.Worker {loopback} --cores 1 --memory 2g --work-dir work "
        f"spark://127.0.0.1:{port}",
    )
    master_env = bare_environment(SPARK_HOME, SPARK_MASTER_OPTS="-Dspark.master.rest.enabled=false")
    s3 = {"endpoint_url": f"http://{store}", "key": KEYS["AWS_ACCESS_KEY_ID"], "secret": SECRET}
    config = yaml.safe_load(Path(clicks.config).with_name("base.yaml").read_text())
    config["data"] |= {split: f"s3://bucket/raw/{split}.csv" for split in SPLITS}
    config["dataset"]["url"] = None
    del config["model"]
    config |= {"output": "s3://bucket/run", "storage": {"s3": s3}}
    config["spark"] = {"conf": {"spark.ui.enabled": "false", "spark.driver.host": "127.0.0.1"}}
    (driver / "ads.yaml").write_text(yaml.safe_dump(config, sort_keys=False))

    with contextlib.ExitStack() as stack:
        log = folder / "master.log"
        stack.enter_context(running(master, log, master_env))
        worker_env = bare_environment(
            folder / "worker/spark", SPARK_LOCAL_DIRS=str(folder / "worker/work")
        )
        stack.enter_context(running(worker, folder / "worker.log", worker_env))
        stack.enter_context(s3_server(folder, store))
        bucket = fsspec.filesystem("s3", **s3, use_listings_cache=False)
        for split in SPLITS:
            bucket.put_file(getattr(clicks, split), f"bucket/raw/{split}.csv")
        wait_until(lambda: "Registering worker" in log.read_text())
        yield SimpleNamespace(
            folder=folder, address=f"127.0.0.1:{port}", log=log, bucket=bucket, hidden=hidden
        )
    shutil.rmtree(folder / "worker/work")


@pytest.fixture(scope="module")
def submitted(cluster, driver):
    script = documented("JOB=").replace("HOST:7077", cluster.address)
    script += " 'spark.conf={spark.driver.memory: 3g}'"
    return command("bash", "-ec", script, env=bare_environment(SPARK_HOME), cwd=driver)


def test_the_environment_travels_with_the_job(submitted, cluster, clicks, tmp_path):
    cluster.bucket.get("bucket/run/dataset", str(tmp_path / "dataset"), recursive=True)
    found = StoredDataset.read(f"{tmp_path}/dataset")
    assert (found.rows, found.fields) == (clicks.dataset.rows, clicks.dataset.fields)
    assert read_vocabulary(found.url) == read_vocabulary(clicks.url)
    for split in SPLITS:
        assert read_split(found.url, split).equals(read_split(clicks.url, split))

    assert re.search("spark.driver.memory has no effect.*--driver-memory", submitted.stdout)
    logs = [*cluster.folder.glob("*.log"), *cluster.folder.glob("worker/work/*/*/std*")]
    stored = cluster.bucket.cat(cluster.bucket.find("bucket/run")).values()
    texts = [submitted.stdout, submitted.stderr, *(log.read_text() for log in logs)]
    assert SECRET.encode() not in b"".join([*stored, *map(str.encode, texts)])


def unpack(driver, folder):
    """What the archive would leave there, in a fraction of the time."""
    command("cp", "--archive", "--link", driver / "env", folder)


def test_a_driver_as_in_cluster_mode_starts_spark_with_nothing_to_do(
    submitted, cluster, driver, tmp_path
):
    """A standalone cluster has no cluster mode for Python. So this does what YARN does: it puts
    the environment, the script and `--files` in an empty folder, and starts the driver there."""
    words = shlex.split(documented("spark-submit --master yarn").replace("\\\n", ""))
    given = dict(zip(words[1:-2:2], words[2:-2:2], strict=True))
    archive, alias = given["--archives"].split("#")
    assert (driver / archive).exists()
    unpack(driver, tmp_path / alias)
    for file in (driver / JOB, driver / given["--files"]):
        shutil.copy(file, tmp_path)
    start = f"spark-submit --master spark://{cluster.address} --conf {given['--conf']}"
    start += " --conf spark.kubernetes.submitInDriver=true"  # how such a driver knows its mode
    script = f"{start} {JOB.name} {words[-1]} spark.master=yarn"

    before = cluster.log.read_text().count("Registered app")
    env = bare_environment(tmp_path / "spark")
    done = command(*on_another_machine(tmp_path, cluster.hidden, script), env=env)
    shutil.rmtree(tmp_path / alias)
    assert "is up to date" in done.stdout and done.stdout.count("spark.master has no effect") == 1
    assert cluster.log.read_text().count("Registered app") == before + 1


def test_an_output_that_the_executors_do_not_share_is_refused(cluster, driver, tmp_path):
    unpack(driver, tmp_path / "env")  # where the worker sees it too
    options = [f"--master=spark://{cluster.address}", "--conf=spark.task.maxFailures=1"]
    options.append(f"--conf=spark.pyspark.python={tmp_path}/env/bin/python")
    words = ["spark-submit", *options, JOB, "ads.yaml", f"output={driver}/run"]
    done = command(*words, env=bare_environment(SPARK_HOME), cwd=driver, status=2)
    shutil.rmtree(tmp_path / "env")
    (error,) = re.findall("^Error: .*", done.stdout, re.MULTILINE)
    assert "executors" in error and f"{driver}/run" in error
    assert not list(driver.glob("run/**/manifest.json"))
