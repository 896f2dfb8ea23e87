"""A damaged file is named with a remedy that works, and never changes a score."""

import errno
import json
import os
import shutil

import numpy as np
import pytest
from support import config_of, contents, write_csv

import xdeepfm
from xdeepfm import Scorer, UserError, load_config
from xdeepfm.pipelines.artifacts import verified
from xdeepfm.pipelines.artifacts.arrays import BlockedArray
from xdeepfm.pipelines.artifacts.bundle import NETWORK, TABLES, VOCABULARY, find_bundle
from xdeepfm.pipelines.artifacts.dataset_files import ShardReader
from xdeepfm.pipelines.artifacts.run import read_trial_rows
from xdeepfm.pipelines.artifacts.versions import ValueSketch, read_sketches, write_sketches
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.scoring.server.reloading import CurrentModel
from xdeepfm.pipelines.training import export


def zero_half(path, half):
    content = path.read_bytes()
    zeros = bytes(len(content) // 2)
    path.write_bytes(content[: -len(zeros)] + zeros if half else zeros + content[len(zeros) :])


@pytest.mark.parametrize("name", [NETWORK, TABLES, VOCABULARY])
def test_a_half_zeroed_file_is_refused(trained_copy, name):
    zero_half(trained_copy / "model" / name, 1)
    with pytest.raises(UserError, match=f"{name} is damaged.*checksum.*xdeepfm export"):
        Scorer(trained_copy)


def test_the_remedies_for_a_bundle_work(clicks, trained, trained_copy, rows):
    config, manifest = load_config(clicks.config, [f"output={trained_copy}"]), "model/manifest.json"
    zero_half(trained_copy / manifest, 0)
    with pytest.raises(UserError, match=f"{manifest} is damaged.*Delete it, and run `xdeepfm exp"):
        export.export(config)
    (trained_copy / manifest).unlink()
    zero_half(trained_copy / "model" / TABLES, 0)
    export.export(config)
    assert Scorer(trained_copy).score(rows).tolist() == Scorer(trained).score(rows).tolist()


def test_a_bundle_with_no_checksums_opens_unless_its_header_is_gone(trained, trained_copy, rows):
    path = trained_copy / "model/manifest.json"
    manifest = json.loads(path.read_text()) | {"format_version": 2}
    del manifest["checksums"]
    path.write_text(json.dumps(manifest))
    np.testing.assert_allclose(Scorer(trained_copy).score(rows), Scorer(trained).score(rows))
    zero_half(trained_copy / "model" / TABLES, 0)
    with pytest.raises(UserError, match="its header cannot be read"):
        Scorer(trained_copy)


def test_writing_over_a_served_folder_changes_no_score(trained, trained_copy, rows):
    server = CurrentModel(str(trained_copy), allow=())
    server.load()
    expected = server.model.score(rows).tolist()
    for path in (trained_copy / "model").iterdir():  # as `cp` does, it keeps each inode
        path.write_bytes(b"")
    server.try_reload()
    assert "manifest.json is damaged" in server.problem
    assert server.model.score(rows).tolist() == expected
    shutil.copytree(trained, trained_copy, dirs_exist_ok=True)
    server.try_reload()
    assert server.problem is None and server.model.score(rows).tolist() == expected


@pytest.fixture
def listed(tmp_path, monkeypatch):
    """A file of several blocks, which is large enough to be shared."""
    monkeypatch.setattr(verified.tempfile, "tempdir", str(tmp_path))
    for name, size in {"READ_BYTES": 100, "BLOCK_BYTES": 1000, "SHARED_BYTES": 1}.items():
        monkeypatch.setattr(verified, name, size)
    path = tmp_path / "file"
    path.write_bytes(np.random.default_rng(0).bytes(4321))
    return verified.ListedFile(str(path), 4321, verified.block_checksums(str(path), 4321), "")


def test_a_large_copy_is_shared_while_its_file_is_unchanged(listed, tmp_path, monkeypatch):
    copies, allocate = [], os.posix_fallocate
    monkeypatch.setattr(os, "posix_fallocate", lambda *given: copies.append(allocate(*given)))
    content, first = (tmp_path / "file").read_bytes(), listed.mapped()
    second = listed.mapped()
    del first
    assert listed.mapped().tobytes() == content and len(copies) == 1
    del second
    held = listed.mapped()
    assert len(copies) == 2
    for place in (0, 999, 1000, 4320):
        damaged = bytearray(content)
        damaged[place] ^= 1
        (tmp_path / "file").write_bytes(damaged)
        os.utime(tmp_path / "file", (place, place))
        with pytest.raises(UserError, match="checksum"):
            listed.mapped()
    assert held.tobytes() == content


def test_a_file_is_mapped_in_place_if_there_is_no_room(listed, tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    assert listed.mapped().tobytes() == (tmp_path / "file").read_bytes()
    assert "Set TMPDIR" in caplog.text


def test_an_export_that_cannot_score_leaves_the_model(clicks, trained_copy, monkeypatch):
    def of(array):
        return BlockedArray(array.dtype, array.shape, [np.full_like(array, np.nan)])

    before = contents(trained_copy / "model")
    monkeypatch.setattr(BlockedArray, "of", of)
    with pytest.raises(UserError, match="scores that are not numbers") as raised:
        xdeepfm.export(load_config(clicks.config, [f"output={trained_copy}"]))
    assert raised.value.status == 2 and contents(trained_copy / "model") == before


def test_trial_rows_are_real_have_only_the_models_columns_and_are_not_passed_on(
    clicks, trained, rows, tmp_path
):
    bundle = find_bundle(str(trained))
    sample = read_trial_rows(str(trained), bundle.source["dataset"])
    assert sample.schema.names == sorted(Scorer(trained).columns) and 500 < len(sample) <= 1000
    pairs = set(zip(sample["user"].to_pylist(), sample["time"].to_pylist(), strict=True))
    assert len(pairs & {(row["user"], row["time"]) for row in rows}) > 100
    bundle.copy_to(str(tmp_path))
    assert sorted(contents(tmp_path)) == ["manifest.json", NETWORK, TABLES, VOCABULARY]


def test_a_dataset_with_a_truncated_or_deleted_shard_is_built_again(tmp_path):
    path = write_csv(tmp_path / "log.csv", [{"label": n % 2, "user": n % 50} for n in range(300)])
    config = config_of(output=str(tmp_path / "run"), data={"train": path}, features={"user": {}})
    dataset = preprocess(config)
    (shard,) = dataset.splits["train"].shards
    file = tmp_path / "run/dataset" / shard.path
    content = file.read_bytes()
    file.write_bytes(content[:-9])
    with pytest.raises(UserError, match=f"{file} is damaged.*`preprocess` stage again"):
        ShardReader(dataset.url, shard).block(0)
    for _ in range(2):
        assert preprocess(config) == dataset and file.read_bytes() == content
        file.unlink()


def test_a_days_truncated_samples_are_named(tmp_path):
    write_sketches(
        str(tmp_path), {"item": ValueSketch(np.arange(9, dtype=np.uint64), np.arange(9))}
    )
    path = tmp_path / "samples.parquet"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match=f"{path} is damaged.*Delete it"):
        read_sketches(str(tmp_path))
