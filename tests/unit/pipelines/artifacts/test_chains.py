"""A chained bundle reads exactly as the whole one would, and only its new link is read."""

import dataclasses
import errno
import io
import os
import shutil

import numpy as np
import pytest

from xdeepfm import UserError
from xdeepfm.pipelines.artifacts import chains, overlay, verified
from xdeepfm.pipelines.artifacts.arrays import BlockedArray, StoredTable, table_arrays
from xdeepfm.pipelines.artifacts.bundle import CHANGES, NETWORK, TABLES, VOCABULARY, Bundle
from xdeepfm.pipelines.artifacts.bundle_changes import NewContent, find_changes
from xdeepfm.pipelines.features.encoder import search
from xdeepfm.pipelines.networks.readers import table_reader, vocabulary_reader

WIDTHS, UNKNOWN = {"deep": 6, "wide": 1}, 1
KEYS = np.random.default_rng(0).integers(-(2**63), 2**63, 60)


def histories(seed, count):
    """Yields tables and a vocabulary, in which rows, tables and keys change, come and go."""
    draw, tables, ids = np.random.default_rng(seed), {group: {} for group in WIDTHS}, {}
    sizes = {"a": 70, "b/c": 3, "d": 200}
    for number in range(count):
        for group, width in WIDTHS.items():
            earlier, tables[group] = tables[group], {}
            for name in draw.permutation(list(sizes))[: draw.integers(2, 4)].tolist():
                rows = draw.normal(size=(sizes[name], width)).astype(np.float32)
                old = earlier.get(name, rows)[: len(rows)]
                stays = (draw.random(len(old)) > draw.choice([0, 0.03, 0.5])).nonzero()
                rows[stays] = old[stays]
                tables[group][name] = rows
        sizes = {name: max(2, size + int(draw.integers(-3, 12))) for name, size in sizes.items()}
        ids = {key: value for key, value in ids.items() if draw.random() > 0.1}
        ids |= {int(key): int(draw.integers(2, 99)) for key in draw.choice(KEYS, 9 * (number % 3))}
        yield dict(tables), ids


def write(url, tables, ids, dtype, parent=None):
    rows = {group: {name: len(t) for name, t in each.items()} for group, each in tables.items()}
    source = {"dataset": "", "run": url, "step": 0}
    bundle = Bundle(url, source, {}, {}, None, table_rows=rows)
    keys = np.array(sorted(ids), np.int64)
    values = np.array([ids[key] for key in keys.tolist()], np.int32)
    arrays = {NETWORK: {"bias": BlockedArray.of(np.zeros(1, np.float32))}}
    if parent:
        parts = list(zip(np.array_split(keys, 3), np.array_split(values, 3), strict=True))
        new = NewContent(
            rows, WIDTHS, dtype, lambda g, t: np.array_split(tables[g][t], 2), parts.copy
        )
        arrays[CHANGES] = find_changes(new, parent.open(), 10**9, io.BytesIO())
        bundle.inherit_from(parent)
    else:
        arrays[VOCABULARY] = {"keys": BlockedArray.of(keys), "ids": BlockedArray.of(values)}
        arrays[TABLES] = {}
        for group, each in tables.items():
            whole = np.concatenate(list(each.values()))
            arrays[TABLES] |= table_arrays(group, whole.shape, [whole].copy, dtype)
    bundle.write(arrays, lambda _: None)
    return Bundle.read(url)


def model_url(output, number):
    return f"{output}/versions/2026-03-01T{number:02}-abcdef/model"


def chain(output, count):
    bundles = [None]
    for number, (tables, ids) in enumerate(histories(0, count)):
        bundles.append(write(model_url(output, number), tables, ids, "float32", bundles[-1]))
    return bundles[1:]


@pytest.fixture(autouse=True)
def small(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(verified.tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setattr(chains, "SMALLEST_BYTES", 0)
    monkeypatch.setattr(overlay, "BLOCK_VALUES", 20)


@pytest.mark.parametrize(
    ("seed", "dtype", "store"), [(0, "float32", ""), (1, "float16", "memory:/"), (2, "int8", "")]
)
def test_a_chain_has_the_bits_of_a_whole_bundle(tmp_path, seed, dtype, store):
    bundle, running = None, None
    for number, (tables, ids) in enumerate(histories(seed, 12)):
        bundle = write(model_url(f"{store}{tmp_path}", number), tables, ids, dtype, bundle)
        running = bundle.open() if number % 4 else None  # so some merges start from an overlay
        content = running or bundle.open()
        for group, each in tables.items():
            whole = StoredTable.of(np.concatenate(list(each.values())), dtype)
            wanted = np.random.default_rng(number).permutation(len(whole.values))
            for rows in (content.table(group).rows, table_reader(content.table(group))):
                assert rows(wanted).tobytes() == whole.rows(wanted).tobytes()
                assert rows(wanted[:0]).shape == (0, WIDTHS[group])
            with pytest.raises(IndexError):
                rows(wanted + 99)
        index = content.vocabulary
        found = index.correct(KEYS, search(index.keys, index.ids, KEYS), UNKNOWN)
        assert found.tolist() == [ids.get(key, UNKNOWN) for key in KEYS.tolist()]
        assert vocabulary_reader(index)(KEYS).tolist() == found.tolist()
        del content, index, rows

        expected = write(f"{tmp_path}/whole/{number}", tables, ids, dtype)
        bundle.copy_to(f"{tmp_path}/copy/{number}")
        copy = Bundle.read(f"{tmp_path}/copy/{number}")
        assert copy == dataclasses.replace(expected, url=copy.url, source=copy.source)


def test_only_the_new_link_is_read_while_an_earlier_version_is_open(tmp_path, monkeypatch):
    bundles, read, checksums = chain(tmp_path, 5), [], verified.block_checksums

    def counted(url, *others):
        read.append(url)
        return checksums(url, *others)

    monkeypatch.setattr(verified, "block_checksums", counted)
    running = bundles[0].open()
    for bundle in bundles[1:]:
        read.clear()
        running = bundle.open()
        assert sorted(read) == [f"{bundle.url}/{name}" for name in (CHANGES, NETWORK)]
    read.clear()
    another = bundle.open()
    assert read == [f"{bundle.url}/{NETWORK}"]
    assert not (another.overlay[overlay.KEYS].flags.writeable or running.overlay is None)


def test_copies_and_their_lists_do_not_pile_up(tmp_path, monkeypatch):
    bundles, descriptors = chain(tmp_path, 8), []
    monkeypatch.setattr(verified, "STALE_SECONDS", -9)
    (tmp_path / "tmp/xdeepfm-copy-notes").write_text("mine")
    for bundle in bundles:
        running = bundle.open()
        descriptors.append(len(os.listdir("/proc/self/fd")))
    assert running and descriptors[-1] <= descriptors[1]
    assert (tmp_path / "tmp/xdeepfm-copy-notes").exists()
    assert len(os.listdir(tmp_path / "tmp")) <= 5


def test_every_file_of_a_chain_is_verified_even_if_it_is_open(tmp_path):
    bundle = chain(tmp_path, 3)[-1]
    running = bundle.open()
    for url in [*bundle.inherited_urls(), f"{bundle.url}/{CHANGES}"]:
        with open(url, "rb") as file:
            content = file.read()
        with open(url, "wb") as file:
            file.write(content[:-1] + bytes([content[-1] ^ 1]))
        for use in (bundle.open, bundle.verify, lambda: bundle.copy_to(f"{tmp_path}/copy")):
            with pytest.raises(UserError, match=f"{url} is damaged.*checksum.*xdeepfm rollback"):
                use()
        with open(url, "wb") as file:
            file.write(content)
        assert bundle.open().table_rows == running.table_rows


def test_a_retraining_folder_can_be_moved_but_a_chained_bundle_alone_cannot(tmp_path):
    bundle = chain(tmp_path / "here", 3)[-1]
    shutil.copytree(bundle.url, tmp_path / "alone/model")
    with pytest.raises(UserError, match=r"cannot be copied alone\. Use `xdeepfm copy`"):
        Bundle.read(f"{tmp_path}/alone/model").open()
    (tmp_path / "here").rename(tmp_path / "there")
    Bundle.read(model_url(tmp_path / "there", 2)).verify()


def test_changes_stay_in_memory_if_the_temporary_folder_is_full(tmp_path, monkeypatch, caplog):
    bundle, ids = chain(tmp_path, 3)[-1], np.arange(70)
    expected = bundle.open().table("deep").rows(ids)

    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(verified.tempfile, "TemporaryFile", full)
    assert (bundle.open().table("deep").rows(ids) == expected).all()
    assert "held in this process's memory" in caplog.text


def test_a_change_of_form_or_too_many_changes_mean_a_whole_bundle(tmp_path):
    (first, ids), (second, _) = histories(0, 2)
    parent = write(model_url(tmp_path, 0), first, ids, "float32").open()
    rows = {group: {name: len(t) for name, t in each.items()} for group, each in second.items()}
    new = NewContent(rows, WIDTHS, "float32", lambda g, t: [second[g][t]], list)
    assert find_changes(new, parent, 10**9, io.BytesIO())
    assert find_changes(new, parent, 10, io.BytesIO()) is None
    for other in ({"dtype": "int8"}, {"widths": WIDTHS | {"deep": 7}}):
        assert find_changes(dataclasses.replace(new, **other), parent, 10**9, io.BytesIO()) is None


def test_the_allowance_bounds_a_chains_length_and_size(monkeypatch):
    assert chains.allowance(1000, [1000]) == 500
    assert chains.allowance(1000, [900, 100, 300]) == 100
    assert chains.allowance(1000, [1400, 50]) == 50  # a feature was removed
    assert chains.allowance(1000, [1000, *[0] * (chains.MAX_LINKS - 1)]) == 0
    monkeypatch.setattr(chains, "SMALLEST_BYTES", 1001)
    assert chains.allowance(1000, [1000]) == 0
