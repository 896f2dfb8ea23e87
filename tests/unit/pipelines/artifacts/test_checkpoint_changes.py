"""Compares chains of checkpoints with the tensors that were saved, bit for bit."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import contents, flip_a_bit

from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import chains, tensors
from xdeepfm.pipelines.artifacts.checkpoint import CHANGES, Checkpoint, Progress
from xdeepfm.pipelines.artifacts.tensors import TensorPart, TensorReader, keep_only_changes
from xdeepfm.pipelines.storage import DamagedError

SETTINGS = {"seed": 0, "model": {}, "train": {}, "dataset": "0"}
TABLE = "tables/deep/user"
# By optimiser: its states, and whether each has one value for a row.
STATES = {
    "sgd": {},
    "adagrad": {"squares": False},
    "rowwise_adagrad": {"squares": True},
    "ftrl": {"squares": False, "residual": False},
    "adam": {"mean": False, "mean_squares": False},
}


@pytest.fixture(autouse=True)
def small_thresholds(monkeypatch):
    monkeypatch.setattr(chains, "SMALLEST_BYTES", 0)
    monkeypatch.setattr(tensors, "BLOCK_VALUES", 2000)


class Model:
    """Imitates what warm starts and training do to one table and a few towers."""

    def __init__(self, seed, optimizer="adagrad", dtype=torch.float32, rows=1500, width=8):
        self.random, self.optimizer = np.random.default_rng(seed), optimizer
        self.table = {"weight": self.draw(rows, width).to(dtype)}
        for state, is_per_row in STATES[optimizer].items():
            self.table[state] = self.draw(rows, 1 if is_per_row else width).abs()
        if optimizer != "ftrl":
            self.table["average"] = self.draw(rows, width).to(dtype).float()
            self.table["last_step"] = torch.ones(rows, 1, dtype=torch.int32)

    def draw(self, *shape):
        return torch.tensor(self.random.standard_normal(shape), dtype=torch.float32)

    def some_rows(self, share):
        rows = len(self.table["weight"])
        return torch.from_numpy(self.random.choice(rows, int(share * rows), replace=False))

    def start_warm(self, factor=0.9, grown=0, freed=0.0):
        exported, places = self.table.get("average", self.table["weight"]), self.some_rows(freed)
        for state, old in self.table.items():
            is_weight = state in ("weight", "average")
            new = (exported if is_weight else old).to(old.dtype)
            first = new[1:2].clone() if is_weight else torch.zeros_like(new[:1])
            self.table[state] = new = torch.cat([new, first.expand(grown, -1)])
            new[places] = first
            if state == "last_step":
                new.zero_()
            elif state == "squares" and self.optimizer != "ftrl":
                new *= factor

    def train(self, share):
        rows = self.some_rows(share)
        for values in self.table.values():
            values[rows] = (10 * self.draw(len(rows), values.shape[1])).abs().half().to(values)

    def tensors(self):
        towers = {
            "network/cin/weight": self.draw(3, 4, 5),
            "network/cin/step": self.draw(),
            "network/bias/weight": self.draw(7),
            "network/batches/weight": torch.tensor(self.random.integers(2**60)),
            "network/mask/weight": self.draw(5, 3) > 0,
        }
        return towers | {f"{TABLE}/{state}": each.clone() for state, each in self.table.items()}


def save(output, day, values, cut=None):
    """Saves a whole checkpoint in a version's folder. `cut` shards the tables by row and column."""
    parts = []
    for name, tensor in values.items():
        if cut is None or not name.startswith("tables/"):
            parts.append((name, TensorPart.whole(tensor)))
            continue
        for top, bottom in ((0, cut[0]), (cut[0], None)):
            for left, right in ((0, cut[1]), (cut[1], None)):
                if (shard := tensor[top:bottom, left:right]).numel():
                    parts.append((name, TensorPart(shard, (top, left), tuple(tensor.shape))))
    folder = Path(output, f"versions/2026-03-{day:02}-abcdef/checkpoints/step-000000005")
    tensors.write_tensors(str(folder), parts, None)
    files = {file.name: storage.checksum(str(file)) for file in folder.iterdir()}
    Checkpoint(str(folder), SETTINGS, Progress(step=5), files).write_manifest()
    return Checkpoint.read(str(folder))


def promote(checkpoint, parent):
    keep_only_changes(checkpoint, parent)
    return Checkpoint.read(checkpoint.url)


def build_chain(output, model, links, share=0.02, **warm):
    """Returns the checkpoints, of which the first is whole, and the last one's tensors."""
    made = [save(output, 1, values := model.tensors())]
    for day in range(2, links + 1):
        model.start_warm(**warm)
        model.train(share)
        made.append(promote(save(output, day, values := model.tensors()), made[-1]))
    return made, values


def bits(tensor):
    return tensor.dtype, tensor.shape, tensor.numpy().tobytes()


def assert_holds(checkpoint, values):
    reader = TensorReader(checkpoint.url)
    assert {name: reader.shape(name) for name in reader.names()} == {
        name: tuple(tensor.shape) for name, tensor in values.items()
    }
    loaded = {name: torch.ones_like(tensor) for name, tensor in values.items()}
    reader.load([(name, TensorPart.whole(tensor)) for name, tensor in loaded.items()])
    assert [name for name in values if bits(loaded[name]) != bits(values[name])] == []


def own_bytes(checkpoint):
    return sum(file.stat().st_size for file in Path(checkpoint.url).iterdir())


@pytest.mark.parametrize("seed", range(10))
def test_any_part_of_a_chain_equals_that_of_the_whole_checkpoint(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(chains, "MAX_CHANGES", 100)
    dtype = torch.float16 if seed >= 5 else torch.float32
    model = Model(seed, list(STATES)[seed % 5], dtype, rows=500, width=3 + seed)
    random, parent = model.random, save(tmp_path, 1, model.tensors(), cut=(123, 2))
    for day in range(2, 6):
        factor = random.choice([1, 0, random.random(), random.random()])
        model.start_warm(factor, grown=random.choice([0, 1, 400]), freed=random.choice([0, 0.1]))
        model.train(random.choice([0, 0.02, 0.5, 1]))
        model.table["weight"][5] = random.choice([0.0, -0.0])
        values = model.tensors()
        if random.random() < 0.5:  # a feature comes, goes, or changes its width
            values["tables/wide/item/weight"] = model.draw(300, random.integers(1, 3))
        cut = random.integers(1, [500, 4]).tolist()
        monkeypatch.setattr(tensors, "BLOCK_VALUES", int(random.integers(1000, 4000)))
        whole = TensorReader(save(tmp_path / "whole", day, values, cut).url)
        parent = promote(save(tmp_path, day, values, cut), parent)
        assert len(parent.inherited) == day - 1 and not parent.damaged()
        assert sorted(contents(parent.url)) == [CHANGES, "manifest.json"]
        assert_holds(parent, values)

        chain = TensorReader(parent.url)
        for name, tensor in values.items():  # a part may reach beyond the stored tensor
            offsets = tuple(int(random.integers(size + 1)) for size in tensor.shape)
            shape = [int(random.integers(1, size + 1)) for size in tensor.shape]
            found, expected = torch.full((2, *shape), 7.0, dtype=torch.float64)
            chain.load([(name, TensorPart(found, offsets, tuple(tensor.shape)))])
            whole.load([(name, TensorPart(expected, offsets, tuple(tensor.shape)))])
            assert bits(found) == bits(expected), name


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("optimizer", STATES)
def test_a_link_costs_about_the_rows_that_were_trained(optimizer, dtype, tmp_path, monkeypatch):
    """A hundredth of the rows are trained, and as many are new and freed."""
    monkeypatch.setattr(tensors, "BLOCK_VALUES", 2**18)
    model = Model(0, optimizer, dtype, rows=30_000, width=16)
    made, _ = build_chain(tmp_path, model, 3, 0.01, factor=0.5 ** (1 / 720), grown=300, freed=0.01)
    assert own_bytes(made[2]) < 0.015 * own_bytes(made[0])


def test_subnormal_sums_read_alike_whether_or_not_a_process_flushes_them(tmp_path):
    model = Model(0)
    model.table["squares"][::50] *= 1e-38
    try:
        for writer_flushes in (False, True):
            torch.set_flush_denormal(False)
            parent = save(tmp_path / str(writer_flushes), 1, model.tensors())
            model.start_warm(0.6)
            checkpoint = save(tmp_path / str(writer_flushes), 2, values := model.tensors())
            torch.set_flush_denormal(writer_flushes)
            checkpoint = promote(checkpoint, parent)
            torch.set_flush_denormal(not writer_flushes)
            assert checkpoint.inherited
            assert_holds(checkpoint, values)
    finally:
        torch.set_flush_denormal(False)


def test_a_few_rows_are_read_from_one_block_of_each_link(tmp_path, monkeypatch):
    made, values = build_chain(tmp_path, Model(0, rows=3000), 3, share=0.1)
    sizes, load = [], torch.load

    class CountedFile(io.FileIO):
        def read(self, size=-1):
            sizes.append(len(content := super().read(size)))
            return content

    def counted_load(*arguments, **options):
        sizes.append((block := load(*arguments, **options)).nbytes)
        return block

    monkeypatch.setattr(storage, "open_ranges", CountedFile)
    monkeypatch.setattr(torch, "load", counted_load)
    reader, rows = TensorReader(made[2].url), torch.empty(10, 8)
    sizes.clear()
    reader.load([(f"{TABLE}/weight", TensorPart(rows, (1010, 0), (3000, 8)))])
    assert torch.equal(rows, values[f"{TABLE}/weight"][1010:1020])
    assert 8000 < sum(sizes) < 12_000  # a whole block has 8,000 bytes, and a link a tenth of that


def test_a_chain_that_is_too_long_or_too_large_starts_again(tmp_path, monkeypatch):
    monkeypatch.setattr(chains, "MAX_LINKS", 3)
    made, values = build_chain(tmp_path / "long", Model(0), 5)
    assert [len(each.inherited) for each in made] == [0, 1, 2, 0, 1]
    assert_holds(made[4], values)
    made, values = build_chain(tmp_path / "large", Model(0, rows=2500), 3, share=0.5)
    assert [len(each.inherited) for each in made] == [0, 1, 0]
    assert sorted(contents(made[2].url)) == [".metadata", "__0_0.distcp", "manifest.json"]
    assert_holds(made[2], values)


def test_a_small_checkpoint_and_one_from_another_folder_stay_whole(tmp_path, monkeypatch):
    model = Model(0)
    parent = save(tmp_path / "one", 1, model.tensors())
    model.start_warm()
    assert not promote(save(tmp_path / "two", 2, model.tensors()), parent).inherited
    monkeypatch.setattr(chains, "SMALLEST_BYTES", 2**20)
    assert not promote(save(tmp_path / "one", 2, model.tensors()), parent).inherited


def test_a_chain_needs_no_earlier_manifest_and_can_be_moved_to_an_object_store(tmp_path):
    made, values = build_chain(tmp_path, Model(0), 3)
    needed = {*made[2].inherited_urls(), *map(str, Path(made[2].url).iterdir())}
    assert len(needed) == 5
    store = f"memory://{tmp_path.name}"
    for path in needed:
        storage.upload(path, path.replace(str(tmp_path), store))
    shutil.rmtree(tmp_path / "versions")
    moved = Checkpoint.read(made[2].url.replace(str(tmp_path), store))
    assert not moved.damaged()
    assert_holds(moved, values)


@pytest.mark.parametrize("spoil", [flip_a_bit, Path.unlink])
def test_damage_to_any_link_is_found_by_one_rank_and_named(spoil, tmp_path):
    last = build_chain(tmp_path, Model(0), 3)[0][-1]
    for file in map(Path, [*last.inherited_urls(), f"{last.url}/{CHANGES}"]):
        content = file.read_bytes()
        spoil(file)
        (path,) = last.damaged(0, 3) + last.damaged(1, 3) + last.damaged(2, 3)
        assert str(last.damage_error(path)).startswith(f"{file} is damaged or gone.")
        file.write_bytes(content)


def test_a_truncated_link_is_named_when_it_is_opened(tmp_path):
    made, _ = build_chain(tmp_path, Model(0), 3)
    file = Path(made[1].url, CHANGES)
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(DamagedError, match=f"{file} is damaged.*--rebuild"):
        TensorReader(made[2].url)


@pytest.mark.parametrize("spoilt", [0, 1])
def test_no_link_is_made_from_a_damaged_checkpoint(spoilt, tmp_path, caplog):
    model = Model(0)
    pair = [save(tmp_path, 1, model.tensors())]
    model.start_warm()
    pair.append(save(tmp_path, 2, model.tensors()))
    flip_a_bit(file := Path(pair[spoilt].url, "__0_0.distcp"))
    kept = promote(pair[1], pair[0])
    assert not kept.inherited and bool(kept.damaged()) == bool(spoilt)
    assert f"stays whole: {file} is damaged" in caplog.text


@pytest.mark.parametrize("writes", range(4))
def test_a_kill_at_any_write_leaves_a_usable_checkpoint(writes, tmp_path, monkeypatch):
    """The writes are the changes, the manifest, and the removal of each whole file."""
    model = Model(0)
    parent = save(tmp_path, 1, model.tensors())
    model.start_warm()
    model.train(0.02)
    checkpoint, allowed = save(tmp_path, 2, values := model.tensors()), iter(range(writes))

    def failing(write):
        def run(*arguments):
            if next(allowed, None) is None:
                raise SystemExit
            write(*arguments)

        return run

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(storage, "publish", failing(storage.publish))
        patch.setattr(storage, "remove_file", failing(storage.remove_file))
        keep_only_changes(checkpoint, parent)
    left = Checkpoint.read(checkpoint.url)
    assert not left.damaged()
    assert_holds(left, values)
    assert_holds(promote(left, parent), values)
    assert sorted(contents(left.url)) == [CHANGES, "manifest.json"]


def test_a_checkpoint_of_format_1_can_be_inherited_from(tmp_path):
    model = Model(0)
    manifest = Path(save(tmp_path, 1, model.tensors()).url, "manifest.json")
    stored = json.loads(manifest.read_text())
    content = {key: stored[key] for key in ("settings", "progress", "files")}
    header = {"kind": "checkpoint", "format_version": 1, "checksum": storage.fingerprint(content)}
    manifest.write_text(json.dumps(header | content))
    model.start_warm()
    values = model.tensors()
    checkpoint = promote(save(tmp_path, 2, values), Checkpoint.read(str(manifest.parent)))
    assert checkpoint.inherited
    assert_holds(checkpoint, values)
