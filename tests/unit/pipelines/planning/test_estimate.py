"""Sizes are compared with real files, and times with sums by hand over records that are made up."""

import json
import shutil
from pathlib import Path

import pytest
from rigs import days
from support import tensors

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines import api
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.planning.estimate import Hardware, estimate
from xdeepfm.pipelines.planning.small_run import SmallRun
from xdeepfm.pipelines.planning.text import describe_plan
from xdeepfm.pipelines.preprocess.build import preprocess

TRAIN, VALID, TEST = 2503, 401, 603
ROWS = TRAIN + VALID + TEST
# Two epochs of 1,000 times the rows, and the final evaluation with its 100,000 training rows.
LOOP_SECONDS = 1000 * (2 * TRAIN / 10 + (3 * VALID + TEST + 100) / 50)


def size_of(folder, pattern):
    return sum(path.stat().st_size for path in Path(folder).rglob(pattern))


def change(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def measured(found):
    return {each.name for each in found.inputs if each.is_measured}


@pytest.fixture
def timed(clicks, trained_copy):
    """Makes configs of a run that preprocessed 100 rows a second, and trained on 10."""
    dataset = shutil.copytree(clicks.url, trained_copy / "dataset")
    engine = {"on_spark": True, "cores": 2, "core_seconds": 30 + ROWS / 100, "scratch_bytes": 7000}
    change(
        next(dataset.rglob("seconds.json")),
        preprocessing=30 + ROWS / 200,
        engine=engine,
        input_bytes=10**9,
    )
    usage = json.loads((trained_copy / "training.json").read_text())["usage"]
    usage["seconds"] = dict.fromkeys(usage["seconds"], 0) | {"starting": 30, "first_step": 10}
    seconds = {"training": 10 + (2 * TRAIN - 251) / 10, "validating": 2 * VALID / 50, "saving": 0}
    change(trained_copy / "training.json", usage=usage, seconds=seconds)
    place = [f"output={trained_copy}", f"dataset.url={dataset}"]
    return lambda *words: load_config(clicks.config, [*place, *words])


def test_rates_grow_with_the_rows_and_start_up_costs_do_not(timed):
    found = estimate(timed(), 1000 * ROWS, Hardware(executors=5, executor_cores=2))
    assert found.preprocess_seconds == pytest.approx(30 + 1000 * ROWS / 100 / 10)
    assert found.train_seconds == pytest.approx(40 + LOOP_SECONDS, abs=1)
    assert found.scratch_bytes == 7_000_000
    assert {"preprocessing", "training", "table sizes", "encoded rows"} <= measured(found)
    assert not {"saving", "export", "epochs"} & measured(found)  # its tables are too small to time
    # Ten core-hours take about an hour.
    assert estimate(timed(), 3_600_000, Hardware(executor_cores=2)).executors == 5


def test_a_speed_is_measured_only_for_the_same_model_batch_and_device(timed):
    def run(*words, **hardware):
        return estimate(timed(*words), 1000 * ROWS, Hardware(**hardware))

    assert "training" not in measured(run("train.batch_size=500"))
    assert "training" not in measured(run("model.dnn.layers=[8]"))
    assert run("train.device=cuda").train_seconds is None
    given = run("train.device=cuda", ranks=4, rows_per_second=100)
    scored = 3 * VALID + TEST  # at three times the speed
    assert given.train_seconds == pytest.approx(1000 * (2 * TRAIN + scored / 3) / 400, rel=0.01)
    assert "training" not in measured(given)


def test_a_gpu_run_gives_gpu_hours(timed):
    change(Path(timed().output, "training.json"), device="cuda")
    found = estimate(timed("train.device=auto"), 1000 * ROWS, Hardware(ranks=2))
    assert found.train_seconds == pytest.approx(40 + LOOP_SECONDS / 2, abs=1)
    assert "training" in measured(found)


def test_sizes_are_those_of_the_files(clicks, train_here, tmp_path):
    config, _ = train_here(tmp_path, "train.epochs=1")
    usage = RunFolder(str(tmp_path)).read_training()["usage"]
    train_here(tmp_path, "train.epochs=1")  # which has nothing left to do, or to time
    assert RunFolder(str(tmp_path)).read_training()["usage"] == usage
    api.export(config)
    found = estimate(config, ROWS, Hardware())
    assert found.table_bytes == usage["table_bytes"]
    assert found.dataset_bytes == pytest.approx(size_of(clicks.url, "*.parquet"), rel=0.1)
    tables = size_of(tmp_path, "[tv]*.safetensors")
    assert tables < found.bundle_bytes < RunFolder(str(tmp_path)).read_export()["bundle_bytes"]
    assert found.checkpoint_bytes == pytest.approx(4 * sum(
        tensor.numel() for tensor in tensors(tmp_path).values()
    ), rel=0.05)  # fmt: skip


def test_the_counts_tell_what_other_limits_would_give(clicks, tmp_path):
    words = ["dataset.min_count=12", "features.slot.max_size=2"]
    planned = SmallRun.open(load_config(clicks.config, words)).model().fields
    built = preprocess(load_config(clicks.config, [*words, f"dataset.url={tmp_path}"])).fields
    assert built["item"].table_rows < clicks.dataset.fields["item"].table_rows
    assert [info.table_rows for info in planned.values()] == [i.table_rows for i in built.values()]


def test_values_that_come_and_go_are_pointed_out(clicks, tmp_path):
    assert not SmallRun.open(load_config(clicks.config)).turnover()
    lines = [f"{row % 2},{1_700_000_000 + row},story_{row // 20},{row % 7}" for row in range(4000)]
    (tmp_path / "log.csv").write_text("\n".join(["label,time,story,day", *lines]))
    data = {"train": str(tmp_path / "log.csv"), "time": "time"}
    features = {"story": {}, "day": {}}
    config = load_config({"output": str(tmp_path / "run"), "data": data, "features": features})
    preprocess(config)
    assert "are new: 100% of story. If" in describe_plan(config, 10**6, Hardware())


def test_retraining_is_planned_from_its_last_training_from_scratch(one_rank, tmp_path):
    words = [f"output={tmp_path}/out", f"data.train='{tmp_path}/{{date}}.csv'", "train.epochs=1"]
    config = load_config("demo", [*words, *days.GENERATED, *days.UNGATED, "model.name=lr"])
    for day, rows in enumerate([2000, 2200]):
        days.write_day(tmp_path, day, rows)
        days.retrain(config, days.DATES[day], one_rank)
    small = SmallRun.open(config)
    assert small.rows == 2000 and small.training
    assert {"table sizes", "encoded rows"} <= measured(estimate(config, 10**6, Hardware()))


def test_with_no_dataset_all_is_assumed_and_gpus_follow_from_memory():
    # 100 million rows take 8.7 GB at width 4, and a GPU may fill 85% of its memory.
    features = {name: {"hash_buckets": 10**7} for name in "abcdefghij"}
    tree = {"features": features, "model": {"dim": 4}}
    assert not measured(estimate(load_config(tree), 10**9, Hardware()))
    shown = describe_plan(load_config(tree), 10**9, Hardware(gpu_bytes=5e9))
    assert "unknown  3 GPUs of 5.0 GB in 1 node" in shown


@pytest.mark.parametrize(
    ("words", "rows", "hardware", "message"),
    [
        ([], 1000, Hardware(), "was made from 3,507 rows"),
        (["features.user.hash_buckets=5"], 10**6, Hardware(), "does not match the config"),
        ([], None, Hardware(executors=2), "need --rows"),
        ([], None, Hardware(ranks=12), "do not fill nodes of 8"),
        ([], 10**6, Hardware(host_bytes=1e4), "It does not fit"),
    ],
)
def test_what_cannot_be_planned_is_refused(clicks, words, rows, hardware, message):
    with pytest.raises(UserError, match=message):
        describe_plan(load_config(clicks.config, words), rows, hardware)
