"""The files in deploy/, under a real Airflow and a real one-node Slurm."""

import contextlib
import datetime
import os
import shutil
import socket

import pytest
import yaml
from rigs.days import DATES, write_day
from support import ROOT, command, environment, needs_root, program, running, wait_until

from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.retraining.days import add_days

TOOLS = ROOT / ".schedulers/bin"


@pytest.fixture
def config(tmp_path):
    write_day(tmp_path, 0, 20_000)
    write_day(tmp_path, 1, 20_000, shuffled=True)
    data = {"generate": None, "train": f"{tmp_path}/{{date}}.csv", "valid": None, "test": None}
    tree = {
        "base": "demo",
        "output": "ads",
        "data": data,
        "train": {"epochs": 2, "batch_size": 200},
    }
    (tmp_path / "ads.yaml").write_text(yaml.safe_dump(tree))
    return tmp_path / "ads.yaml"


@pytest.mark.parametrize(("name", "resources"), [("retrain", 4), ("serve", 3)])
def test_the_kubernetes_manifests_fit_the_schemas(name, resources):
    manifest = ROOT / f"deploy/kubernetes/{name}.yaml"
    done = command(TOOLS / "kubernetes-validate", "--strict", manifest)
    assert done.stdout.count("passed for resource") == resources


def test_airflow_promotes_a_day_and_skips_a_refused_one(config, tmp_path):
    env = environment(
        AIRFLOW_HOME=str(tmp_path / "airflow"),
        AIRFLOW__CORE__DAGS_FOLDER=str(ROOT / "deploy/airflow"),
        AIRFLOW__CORE__LOAD_EXAMPLES="false",
        XDEEPFM_CONFIG=config.name,
        XDEEPFM_HOME=str(tmp_path),
        SPARK_OPTIONS="--master local[2] --conf spark.ui.enabled=false",
        TORCHRUN_OPTIONS=(
            "--nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 "
            "--local-addr=127.0.0.1"
        ),
    )
    command(TOOLS / "airflow", "db", "migrate", env=env)
    for date in DATES[1:3]:
        command(TOOLS / "airflow", "dags", "test", "xdeepfm_retrain", date, env=env)
    registry = Registry(str(tmp_path / "ads"))
    assert registry.current().plan.date == DATES[0] and registry.day(DATES[1]).faults

    yesterday = add_days(str(datetime.datetime.now(datetime.UTC).date()), -1)
    shutil.copy(tmp_path / f"{DATES[1]}.csv", tmp_path / f"{yesterday}.csv")
    with_no_date = "import retrain; retrain.dag.test(logical_date=None)"
    command(TOOLS / "python", "-c", with_no_date, env=env, cwd=ROOT / "deploy/airflow")
    assert registry.day(yesterday).faults


@needs_root
def test_slurm_waits_for_a_late_day_and_gives_up_a_refused_one(config, tmp_path_factory, tmp_path):
    """Slurm's daemons listen on every address, so they get a network namespace of their own."""
    ip, name, host = (
        program("ip"),
        f"xdeepfm-{os.getpid()}-slurm",
        socket.gethostname().split(".")[0],
    )
    inside, home = [ip, "netns", "exec", name], tmp_path_factory.mktemp("slurm")
    (home / "key").write_bytes(os.urandom(64))
    (home / "key").chmod(0o600)
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmUser": "root",
        "AuthInfo": f"socket={home}/munge",
        "StateSaveLocation": home,
        "SlurmdSpoolDir": home,
        "SlurmctldPidFile": home / "a.pid",
        "SlurmdPidFile": home / "b.pid",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "SlurmdParameters": "config_overrides",
        "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs=2",
        "PartitionName": "all Nodes=ALL Default=YES State=UP",
    }
    (home / "slurm.conf").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # or it looks for a mounted one
    env = environment(SLURM_CONF=str(home / "slurm.conf"), RANKS_PER_NODE="2", RETRY_DELAY="1hour")
    with contextlib.ExitStack() as stack:
        command(ip, "netns", "add", name)
        stack.callback(command, ip, "netns", "delete", name)
        command(ip, "-n", name, "link", "set", "lo", "up")
        command(
            ip, "-n", name, "address", "add", "10.77.0.1/32", "dev", "lo"
        )  # or glibc resolves no IPv4 name
        munge = [
            program("munged"),
            "--foreground",
            "--force",
            f"--socket={home}/munge",
            f"--key-file={home}/key",
            f"--pid-file={home}/c.pid",
            f"--seed-file={home}/seed",
        ]
        stack.enter_context(running([*inside, *munge], home / "munged.log", env))
        wait_until((home / "munge").exists, 30)
        for daemon in ("slurmctld", "slurmd"):
            stack.enter_context(
                running([*inside, program(daemon), "-D"], home / f"{daemon}.log", env)
            )
        wait_until(lambda: command(*inside, "sinfo", "-ho%t", env=env).stdout == "idle\n", 30)

        def slurm(*words, status=0):
            return command(*inside, *words, env=env, cwd=tmp_path, status=status).stdout.strip()

        script, registry = ROOT / "deploy/slurm/retrain.sbatch", Registry(str(tmp_path / "ads"))
        job = slurm("sbatch", "--parsable", script, config)
        wait_until(
            lambda: registry.last_run() and slurm("squeue", "-ho%T %r") == "PENDING BeginTime"
        )
        assert slurm("squeue", "-ho%k") == f"day={registry.last_run().date}"
        # The data arrives, and it is as if the job had first started on an earlier day.
        # Slurm refuses a start within the second of its requeueing.
        slurm(
            "scontrol",
            "update",
            f"JobId={job}",
            f"Comment=day={DATES[0]}",
            "StartTime=now+10seconds",
        )
        wait_until(lambda: not slurm("squeue", "-h"), 500)
        assert registry.current().plan.date == DATES[0]
        assert "2 CPU ranks" in (tmp_path / f"slurm-{job}.out").read_text()
        slurm("sbatch", "--wait", script, config, DATES[1], status=3)
