"""The files in deploy/, under a real Airflow and a real one-node Slurm."""

import contextlib
import datetime
import json
import os
import re
import shutil
import signal
import socket
import subprocess

import pytest
import yaml
from rigs.days import DATES, write_day
from rigs.scheduled import write_program
from support import ROOT, command, environment, needs_root, program, running, wait_until

from xdeepfm.pipelines.artifacts.versions import Registry

TOOLS, SLURM = ROOT / ".schedulers/bin", ROOT / "deploy/slurm"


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


@pytest.mark.parametrize(("name", "resources"), [("retrain", 8), ("serve", 3)])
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

    yesterday = str(datetime.datetime.now(datetime.UTC).date() - datetime.timedelta(1))
    shutil.copy(tmp_path / f"{DATES[1]}.csv", tmp_path / f"{yesterday}.csv")
    with_no_date = "import retrain; retrain.dag.test(logical_date=None)"
    command(TOOLS / "python", "-c", with_no_date, env=env, cwd=ROOT / "deploy/airflow")
    assert registry.day(yesterday).faults


def test_airflow_runs_hourly_refreshes_and_lets_a_stopped_task_finish_its_save(tmp_path):
    daily = (ROOT / "deploy/airflow/retrain.py").read_text()
    (tmp_path / "dags").mkdir()
    (tmp_path / "dags/hourly.py").write_text(daily.replace("# PERIOD_HOURS,", "PERIOD_HOURS,"))
    write_program(tmp_path / "bin", "xdeepfm", 'echo "$*" >>calls')
    write_program(tmp_path / "bin", "spark-submit", "true")
    env = environment(
        AIRFLOW_HOME=str(tmp_path),
        AIRFLOW__CORE__LOAD_EXAMPLES="false",
        XDEEPFM_CONFIG="ads.yaml",
        XDEEPFM_HOME=str(tmp_path),
        PATH=f"{tmp_path}/bin:{environment()['PATH']}",
    )
    command(TOOLS / "airflow", "db", "migrate", env=env)
    for dag in ("xdeepfm_retrain", "xdeepfm_refresh"):
        command(TOOLS / "airflow", "dags", "test", dag, "2026-04-01T00:10:00+00:00", env=env)
    stages = ("check", "train", "gate")
    expected = [f"retrain ads.yaml --date 2026-03-31T23 --stage {stage}" for stage in stages]
    assert (tmp_path / "calls").read_text().splitlines() == [*expected, "refresh ads.yaml"]

    # Airflow stops a task by signalling its command's group. Then its end of the pipe closes.
    show = "import hourly, json; print(json.dumps(hourly.dag.get_task('train').bash_command))"
    shown = command(TOOLS / "python", "-c", show, env=env, cwd=tmp_path / "dags").stdout
    save = "for i in 1 2 3; do sleep 0.3; echo saving; done; touch saved; exit 1"
    write_program(tmp_path / "bin", "xdeepfm", f"trap '{save}' TERM; echo started; sleep 60")
    words = ["bash", "-c", json.loads(shown.splitlines()[-1])]
    with subprocess.Popen(words, env=env, stdout=subprocess.PIPE, start_new_session=True) as task:
        assert task.stdout.readline() == b"started\n"
        os.killpg(task.pid, signal.SIGTERM)
        task.stdout.close()
    assert (tmp_path / "saved").exists()


@pytest.fixture
def slurm(tmp_path_factory, tmp_path):
    """Yields a function that runs a Slurm command. Programs in `tmp_path`/bin come first.

    Slurm's daemons listen on every address, so they get a network namespace of their own.
    """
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
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_Core_Memory",
        "DefMemPerCPU": 100,
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "SlurmdParameters": "config_overrides",
        "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=9000",
        "PartitionName": "all Nodes=ALL Default=YES State=UP",
    }
    (home / "slurm.conf").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # or it looks for a mounted one
    env = environment(SLURM_CONF=str(home / "slurm.conf"), RANKS_PER_NODE="2", RETRY_DELAY="1hour")
    env["PATH"] = f"{tmp_path}/bin:{env['PATH']}"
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

        def run(*words, status=0):
            return command(*inside, *words, env=env, cwd=tmp_path, status=status).stdout.strip()

        yield run


def requeued(slurm):
    """Waits until the one job is queued again, and returns its comment."""
    wait_until(lambda: slurm("squeue", "-ho%T %r") == "PENDING BeginTime" and is_delayed(slurm))
    return slurm("squeue", "-ho%k")


def is_delayed(slurm):
    start = datetime.datetime.fromisoformat(slurm("squeue", "-ho%S"))
    return start > datetime.datetime.now() + datetime.timedelta(minutes=30)


def start_again(slurm, job, *changes):
    """Slurm refuses a start within the second of its requeueing."""
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now+3seconds", *changes)


@needs_root
def test_slurm_waits_for_a_late_day_and_gives_up_a_refused_one(slurm, config, tmp_path):
    registry = Registry(str(tmp_path / "ads"))
    job = slurm("sbatch", "--parsable", SLURM / "retrain.sbatch", config)
    counts = "waits=1,failures=0,timeouts=0"
    assert requeued(slurm) == f"period={registry.last_run().date},{counts}"
    # The data arrives, and it is as if the job had first started on an earlier day.
    start_again(slurm, job, f"Comment=period={DATES[0]},{counts}")
    wait_until(lambda: not slurm("squeue", "-h"), 500)
    assert registry.current().plan.date == DATES[0]
    assert "2 CPU ranks" in (tmp_path / f"slurm-{job}.out").read_text()
    slurm("sbatch", "--wait", SLURM / "retrain.sbatch", config, DATES[1], status=3)


@needs_root
def test_slurm_counts_waits_failures_and_timeouts_apart(slurm, tmp_path):
    def behave(script):
        write_program(tmp_path / "bin", "xdeepfm", script)

    behave("exit 2")
    job = slurm("sbatch", "--parsable", "--time=60", SLURM / "retrain.sbatch", "a", "2026-03-01T14")
    assert requeued(slurm) == "period=2026-03-01T14,waits=1,failures=0,timeouts=0"

    behave("exit 1")
    start_again(slurm, job, "Comment=period=2026-03-01T14,waits=30,failures=2,timeouts=0")
    assert requeued(slurm) == "period=2026-03-01T14,waits=30,failures=3,timeouts=0"

    # The time limit comes near during the first stage, which takes a moment to stop.
    behave("trap 'sleep 2; touch saved; exit 1' TERM; touch started; sleep 200 & wait")
    start_again(slurm, job)
    wait_until((tmp_path / "started").exists)
    assert "mem=9000M" in slurm("scontrol", "show", "node").partition("AllocTRES")[2]
    behave("exit 1")
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=15")
    wait_until(lambda: slurm("squeue", "-ho%k").endswith("failures=3,timeouts=1"))
    assert (tmp_path / "saved").exists()
    wait_until(lambda: not slurm("squeue", "-h"), 300)  # the fourth failure is final


@needs_root
def test_the_crontab_submits_an_hourly_job_and_a_refresh_once_each(slurm, tmp_path):
    write_program(tmp_path / "bin", "xdeepfm", 'echo "$*" >>calls')
    text = (SLURM / "crontab").read_text().replace("--nodes=2 --gpus-per-node=8", "")
    _, *lines = re.findall(r"^(?:# )?(?:[\d*/]+ ){5}(.*)", text, re.MULTILINE)
    slurm("scontrol", "update", "PartitionName=all", "State=DOWN")
    for line in lines * 2:
        slurm("env", f"JOBS={SLURM}", "CONFIG=ads.yaml", "sh", "-c", line)
    assert sorted(slurm("squeue", "-ho%j").split()) == ["xdeepfm", "xdeepfm-refresh"]

    def last_hour():
        return f"{datetime.datetime.now(datetime.UTC) - datetime.timedelta(hours=1):%Y-%m-%dT%H}"

    before = last_hour()
    slurm("scontrol", "update", "PartitionName=all", "State=UP")
    wait_until(lambda: not slurm("squeue", "-h"))
    calls = (tmp_path / "calls").read_text().splitlines()
    assert len(calls) == 5 and "refresh ads.yaml" in calls
    assert any(f"retrain ads.yaml --date {h} --stage gate" in calls for h in (before, last_hour()))
