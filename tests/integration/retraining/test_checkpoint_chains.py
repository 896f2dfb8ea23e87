"""Retrains on the same days with and without chains of checkpoints, and compares the two."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
from rigs.days import DATES, GENERATED, UNGATED, retrain, write_day
from rigs.kills import tensors
from support import flip_a_bit

import xdeepfm
from xdeepfm.configs.errors import UserError
from xdeepfm.jobs import cli
from xdeepfm.pipelines.artifacts import chains
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.training import stages

SMALL = [
    "train.epochs=2",
    "train.batch_size=200",
    "train.device=cpu",
    "model.dnn.layers=[16]",
    "model.cin.layers=[4]",
    "features.item.hash_buckets=200000",  # so that few of the rows are ever looked up
    "dataset.min_count=1",
    "retrain.evict_days=1",
]
TWO_RANKS = ["train.nproc=2", "train.table_sharding={user: column_wise, item: row_wise}"]


def config_for(logs, output, *more):
    words = [*GENERATED, *UNGATED, *SMALL, f"data.train={logs}/{{date}}.csv", f"output={output}"]
    return load_config("demo", [*words, *more])


@pytest.fixture(scope="module")
def pair(one_rank, tmp_path_factory):
    """One cold start and three warm ones, of which the second runs on two ranks."""
    logs, folder = tmp_path_factory.mktemp("logs"), tmp_path_factory.mktemp("chains")
    for day in range(5):
        write_day(logs, day, 3000)
    whole, chained = folder / "whole", folder / "chained"
    retrain(config_for(logs, whole), DATES[0], one_rank)
    shutil.copytree(whole, chained)
    for output in (whole, chained):
        with pytest.MonkeyPatch.context() as patch:
            if output == chained:
                patch.setattr(chains, "SMALLEST_BYTES", 0)
            retrain(config_for(logs, output), DATES[1], one_rank)
            xdeepfm.retrain(config_for(logs, output, *TWO_RANKS), DATES[2])
            retrain(config_for(logs, output), DATES[3], one_rank)
    return SimpleNamespace(logs=logs, whole=whole, chained=chained)


def checkpoints_of(output):
    registry = Registry(str(output))
    return [registry.checkpoint(version) for version in registry.versions().values()]


def bits(run):
    return {name: (each.shape, each.numpy().tobytes()) for name, each in tensors(run).items()}


def assert_same_tensors(run, other):
    own, expected = bits(run), bits(other)
    assert own.keys() == expected.keys()
    assert [name for name in own if own[name] != expected[name]] == []


def size_of(checkpoint):
    return sum(file.stat().st_size for file in Path(checkpoint.url).iterdir())


def test_every_version_has_the_same_weights_and_state_in_a_fraction_of_the_bytes(pair):
    whole, chained = checkpoints_of(pair.whole), checkpoints_of(pair.chained)
    assert [len(each.inherited) for each in whole + chained] == [0, 0, 0, 0, 0, 1, 2, 3]
    for one, other in zip(whole[1:], chained[1:], strict=True):
        assert_same_tensors(Path(one.url).parents[1], Path(other.url).parents[1])
        assert size_of(other) < 0.05 * size_of(one)


def test_embeddings_are_the_same(pair, tmp_path):
    for output in (pair.whole, pair.chained):
        target = tmp_path / f"{output.name}.parquet"
        assert cli.main(["embeddings", str(output), "user", str(target)]) == 0
    assert pq.read_table(tmp_path / "whole.parquet") == pq.read_table(target)


def test_a_run_starts_from_a_chain_as_from_a_whole_checkpoint(pair, one_rank, tmp_path):
    for output in (pair.whole, pair.chained):
        more = f"data.train={pair.logs}/{DATES[4]}.csv", f"train.start_from={output}"
        config = config_for(pair.logs, tmp_path / output.name, *more, "train.epochs=1")
        xdeepfm.preprocess(config)
        stages.train(config, one_rank)
    assert_same_tensors(tmp_path / "chained", tmp_path / "whole")


def test_a_damaged_link_of_an_earlier_version_is_named(pair, one_rank, tmp_path, capfd):
    output = shutil.copytree(pair.chained, tmp_path / "out")
    flip_a_bit(file := Path(checkpoints_of(output)[1].url, "changes.arrow"))
    assert cli.main(["embeddings", str(output), "user", str(tmp_path / "user.parquet")]) == 2
    assert f"{file} is damaged" in capfd.readouterr().err
    with pytest.raises(UserError, match=f"{file} is damaged.*--rebuild"):
        retrain(config_for(pair.logs, output), DATES[4], one_rank)
