"""The containers' own commands in deploy/kubernetes, run as the cluster would run them."""

import contextlib
import datetime

import yaml
from rigs.days import DATES, write_day
from rigs.processes import kill_tree
from support import ROOT, command, environment, free_port, running, wait_until

from xdeepfm.pipelines.artifacts.checkpoint import CheckpointSet
from xdeepfm.pipelines.artifacts.versions import Registry

MANIFESTS = list(yaml.safe_load_all((ROOT / "deploy/kubernetes/retrain.yaml").read_text()))
JOBS = {
    each["metadata"]["name"]: each["spec"]["jobTemplate"]["spec"]
    for each in MANIFESTS
    if each["kind"] == "CronJob"
}


def words(job):
    (container,) = JOBS[job]["template"]["spec"]["containers"]
    assert not any("$(" in word or "$$" in word for word in container["command"])  # Kubernetes' own
    return container["command"]


def test_a_late_day_lost_pods_and_a_refused_day(tmp_path):
    data = {"generate": None, "train": f"{tmp_path}/{{date}}.csv", "valid": None, "test": None}
    train = {"epochs": 3, "batch_size": 50, "checkpoint": {"steps": 20}, "timeout": 60}
    tree = {"base": "demo", "output": f"{tmp_path}/ads", "data": data, "train": train}
    tree |= {"model": {"name": "lr"}, "retrain": {"gate": {"auc": 1, "calibration": 9}}}
    (tmp_path / "ads.yaml").write_text(yaml.safe_dump(tree))
    registry, port = Registry(tree["output"]), free_port()

    def env(job, day, index=0):
        """Of a job that was due in the last hour of the next day."""
        due = datetime.datetime.fromisoformat(f"{DATES[day + 1]}T23:30Z").timestamp() // 60
        return environment(
            **MANIFESTS[0]["data"]
            | {
                "CONFIG": f"{tmp_path}/ads.yaml",
                "RANKS_PER_NODE": "1",
                "RENDEZVOUS_PORT": str(port),
            },
            JOB=f"{job}-{due:.0f}",
            JOB_COMPLETION_INDEX=str(index),
            RENDEZVOUS_HOST="localhost",
            TORCHRUN_OPTIONS="--local-addr=127.0.0.1",
        )

    def run(job, day, status, index=0):
        command(*words(job), env=env(job, day, index), status=status)
        (rule, _) = JOBS[job]["podFailurePolicy"]["rules"]
        assert not status or status in rule["onExitCodes"]["values"]

    def pod(index):
        job = "xdeepfm-train"
        return stack.enter_context(
            running(words(job), tmp_path / f"{index}.log", env(job, 0, index))
        )

    def gate_has_begun():
        """Meanwhile it replaces a pod that has failed, as the job's controller does."""
        for index, each in enumerate(pods):
            if each.poll():
                failures.append(each.returncode)
                pods[index] = pod(index)
        return (tmp_path / f"ads/logs/{DATES[0]}-gate.log").exists()

    run("xdeepfm-prepare", 0, 2)
    run("xdeepfm-train", 0, 2)
    write_day(tmp_path, 0, 6000)
    run("xdeepfm-prepare", 0, 0)
    folder = registry.folder(registry.day(DATES[0]).plan.name)
    with contextlib.ExitStack() as stack:
        pods, failures = [pod(0), pod(1)], []
        wait_until(CheckpointSet(folder).checkpoints)
        kill_tree(pods[1].pid)
        wait_until(gate_has_begun, 400)
        kill_tree(pods[0].pid)  # it comes back alone
        assert pods[1].wait(60) == 0 and registry.current() is None
    assert len(failures) <= JOBS["xdeepfm-train"]["backoffLimit"] and not {2, 3} & set(failures)
    assert "Continuing from step" in "".join(log.read_text() for log in tmp_path.glob("?.log"))
    run("xdeepfm-train", 0, 0, index=1)
    run("xdeepfm-train", 0, 0)
    assert registry.current().plan.date == DATES[0]

    write_day(tmp_path, 1, 6000, shuffled=True)
    run("xdeepfm-prepare", 1, 3)
    run("xdeepfm-train", 1, 3, index=1)
