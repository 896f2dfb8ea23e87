"""The containers' own commands in deploy/kubernetes, run as the cluster would run them."""

import contextlib
import datetime

import pyarrow.csv
import pytest
import yaml
from rigs.days import DATES, write_day
from rigs.processes import kill_tree
from rigs.scheduled import write_kubectl, write_program
from support import ROOT, command, environment, free_port, running, wait_until

from xdeepfm.pipelines.artifacts.checkpoint import CheckpointSet
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.training.distributed.launch import SAVE_SECONDS

MANIFESTS = list(yaml.safe_load_all((ROOT / "deploy/kubernetes/retrain.yaml").read_text()))
CRON_JOBS = {
    each["metadata"]["name"]: each["spec"] for each in MANIFESTS if each["kind"] == "CronJob"
}
JOBS = {name: spec["jobTemplate"]["spec"] for name, spec in CRON_JOBS.items()}
RETRAIN, TRAIN, REFRESH = "xdeepfm-retrain", "xdeepfm-train", "xdeepfm-refresh"


def container(job):
    (only,) = JOBS[job]["template"]["spec"]["containers"]
    return only


def words(job):
    found = container(job)["command"]
    assert not any("$(" in word or "$$" in word for word in found)  # Kubernetes' own
    return found


def variables(folder, due="2026-03-02T23:00", **more):
    """Returns the variables of a pod whose job was due at a time, with a stand-in for kubectl."""
    write_kubectl(folder / "bin", folder / "jobs")
    minute = datetime.datetime.fromisoformat(f"{due}Z").timestamp() // 60
    own = {
        "CONFIG": f"{folder}/ads.yaml",
        "JOB": f"{RETRAIN}-{minute:.0f}",
        "TMPDIR": str(folder),
        "SPARK_LOCAL_DIRS": str(folder),
        "POLL_SECONDS": "0.1",
        "PATH": f"{folder}/bin:{environment()['PATH']}",
    }
    return environment(**MANIFESTS[0]["data"] | own | more)


def scripted(folder, *stages):
    """Replaces xdeepfm by a program whose `--next` names these stages in turn."""
    (folder / "stages").write_text("".join(f"{stage}\n" for stage in stages))
    script = f"""cd {folder}; echo "${{*:3}}" >>calls
[ "$5" != --next ] || {{ head -1 stages; sed -i 1d stages; }}"""
    write_program(folder / "bin", "xdeepfm", script)
    return lambda: (folder / "calls").read_text().splitlines()


def test_every_pod_requests_what_it_uses_and_only_the_suspended_job_has_gpus():
    for name, job in JOBS.items():
        resources, pod = container(name)["resources"], job["template"]["spec"]
        assert {"cpu", "memory", "ephemeral-storage"} <= set(resources["requests"])
        assert resources["requests"]["memory"] == resources["limits"]["memory"]
        assert ("nvidia.com/gpu" in resources["limits"]) == CRON_JOBS[name].get("suspend", False)
        mounts = {each["mountPath"]: each["name"] for each in container(name)["volumeMounts"]}
        assert {"name": mounts[MANIFESTS[0]["data"]["TMPDIR"]], "emptyDir": {}} in pod["volumes"]
    assert JOBS[TRAIN]["template"]["spec"]["terminationGracePeriodSeconds"] > SAVE_SECONDS


@pytest.mark.parametrize(
    ("hours", "due", "period"),
    [
        (24, "2026-04-01T02:00", "2026-03-31"),
        (24, "2026-04-01T23:00", "2026-03-31"),
        (6, "2026-04-01T17:10", "2026-04-01T06"),
        (1, "2026-04-01T00:10", "2026-03-31T23"),
    ],
)
def test_a_job_takes_the_last_period_that_had_ended(tmp_path, hours, due, period):
    calls = scripted(tmp_path, "check", "train", "gate")
    env = variables(tmp_path, due, PERIOD_HOURS=str(hours), CONDITIONS="Complete")
    command(*words(RETRAIN), env=env)
    steps = ["--next", "--stage check", "--stage preprocess", "--next", "--stage gate"]
    assert calls() == [f"--date {period} {step}" for step in steps]
    (job,) = (tmp_path / "jobs.log").read_text().split()
    assert job == job.lower() and not any((tmp_path / "jobs").iterdir())
    command(*words(TRAIN), env=env | {"JOB": job})
    assert calls()[-1] == f"--date {period} --next"


@pytest.mark.parametrize("stages", [["done"], ["gate"], ["check", "done"]])
def test_no_gpu_is_asked_for_when_there_is_nothing_to_train(tmp_path, stages):
    scripted(tmp_path, *stages)
    command(*words(RETRAIN), env=variables(tmp_path))
    assert not (tmp_path / "jobs.log").exists()


def test_a_new_pod_takes_over_its_periods_training_job_and_removes_any_other(tmp_path):
    calls, env = scripted(tmp_path, "train"), variables(tmp_path)
    (tmp_path / f"jobs/{TRAIN}-2026-03-01").write_text("FailureTarget Failed")
    (tmp_path / f"jobs/{TRAIN}-2026-02-28").touch()
    assert "2026-03-01 has failed" in command(*words(RETRAIN), env=env, status=1).stderr
    assert calls() == ["--date 2026-03-01 --next"] and not (tmp_path / "jobs.log").exists()
    assert not any((tmp_path / "jobs").iterdir())


def test_a_late_day_lost_pods_a_refresh_and_a_refused_day(tmp_path):
    data = {"generate": None, "train": f"{tmp_path}/{{date}}.csv", "valid": None, "test": None}
    data["joins"] = {"slots": {"url": f"{tmp_path}/slots.csv", "key": "slot"}}
    train = {"epochs": 3, "batch_size": 50, "checkpoint": {"steps": 20}, "timeout": 60}
    tree = {"base": "demo", "output": f"{tmp_path}/ads", "data": data, "train": train}
    tree |= {"model": {"name": "lr"}, "retrain": {"gate": {"auc": 1, "calibration": 9}}}
    tree["features"] = {"side": {"kind": "categorical"}}
    (tmp_path / "ads.yaml").write_text(yaml.safe_dump(tree))
    registry, job = Registry(tree["output"]), tmp_path / f"jobs/{TRAIN}-{DATES[0]}"
    env = variables(
        tmp_path,
        RANKS_PER_NODE="1",
        RENDEZVOUS_PORT=str(free_port()),
        RENDEZVOUS_HOST="localhost",
        TORCHRUN_OPTIONS="--local-addr=127.0.0.1",
    )
    final_statuses = JOBS[RETRAIN]["podFailurePolicy"]["rules"][0]["onExitCodes"]["values"]

    def start(name, log, **more):
        return stack.enter_context(running(words(name), tmp_path / f"{log}.log", env | more))

    def pod(index):
        return start(TRAIN, index, JOB=job.name, JOB_COMPLETION_INDEX=str(index))

    def has_trained():
        """Meanwhile it replaces a pod that has failed, as the job's controller does."""
        for index, each in enumerate(pods):
            if each.poll():
                failures.append(each.returncode)
                pods[index] = pod(index)
        return all(each.poll() == 0 for each in pods)

    command(*words(RETRAIN), env=env, status=2)
    write_day(tmp_path, 0, 6000)
    slots = set(pyarrow.csv.read_csv(tmp_path / f"{DATES[0]}.csv")["slot"].to_pylist())
    (tmp_path / "slots.csv").write_text("slot,side\n" + "".join(f"{s},a\n" for s in slots))
    with contextlib.ExitStack() as stack:
        driver = start(RETRAIN, "driver")
        wait_until(lambda: job.exists() or driver.poll() is not None)
        assert job.exists(), (tmp_path / "driver.log").read_text()
        pods, failures = [pod(0), pod(1)], []
        wait_until(CheckpointSet(registry.folder(registry.day(DATES[0]).plan.name)).checkpoints)
        kill_tree(pods[1].pid)
        kill_tree(driver.pid)
        driver = start(RETRAIN, "driver")
        wait_until(has_trained, 400)
        assert registry.current() is None
        if job.exists():  # unless the new pod was so slow to start that it found training done
            job.write_text("SuccessCriteriaMet Complete")
        assert driver.wait(180) == 0
    assert len(failures) <= JOBS[TRAIN]["backoffLimit"] and not {2, 3} & set(failures)
    assert "Continuing from step" in "".join(log.read_text() for log in tmp_path.glob("?.log"))
    assert registry.current().plan.date == DATES[0]
    assert "lookups" in command(*words(REFRESH), env=env).stdout

    write_day(tmp_path, 1, 6000, shuffled=True)
    command(*words(RETRAIN), env=env | {"PERIOD": DATES[1]}, status=3)
    assert final_statuses == [2, 3] and (tmp_path / "jobs.log").read_text().split() == [job.name]
