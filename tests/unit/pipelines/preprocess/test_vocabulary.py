"""A vocabulary that is stored as changes reads as a whole copy does, and ages by the same rules."""

import random
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from rigs.vocabularies import Period, PlainVocabulary, grow, stored_entries, version_url
from support import flip_a_bit

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.artifacts import chains, dataset_files
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.features.bags import FIRST_ID
from xdeepfm.pipelines.preprocess import vocabulary
from xdeepfm.pipelines.storage import DamagedError

USERS = [("user", f"u{number}") for number in range(3000)]


@pytest.fixture(autouse=True)
def small_chains(monkeypatch):
    monkeypatch.setattr(chains, "SMALLEST_BYTES", 0)


def random_periods(draw, count):
    """Yields periods whose length and settings change now and then."""
    values = [(table, str(number)) for table in ("user", "item") for number in range(120)]
    period = Period({}, max_size=draw.choice([40, 1000]))
    choices = {
        "half_life": [None, 1, 2, 5],
        "evict": [None, 1, 2, 4],
        "min_count": [1, 2, 4],
        "max_size": [30, 60, 1000],
        "tables": [("user", "item"), ("item", "user"), ("item",)],
    }
    for number in range(count):
        changes = {name: draw.choice(own) for name, own in choices.items() if draw.random() < 0.06}
        if number == 0 or draw.random() < 0.15:
            changes["guaranteed"] = draw.sample(values, draw.choice([0, 12]))
        seen = draw.sample(values, draw.choice([0, 5, 20, 60]) if number else 200)
        period = replace(
            period,
            counts={value: draw.choice([0, 1, 1, 2, 9, 70]) for value in seen},
            hours=draw.choice([0, 1, 1, 6, 17, 24, 24, 72]),
            replayed=draw.sample(values, 10),
            **changes,
        )
        yield period


def remove_unlisted(output, dataset):
    """Removes every other version's files, except those that the manifest lists."""
    for path in [path for path in Path(output).rglob("*") if path.is_file()]:
        if str(path) not in dataset.inherited_urls() and not path.is_relative_to(dataset.url):
            path.unlink()


@pytest.mark.parametrize("seed", range(5))
def test_chains_whole_copies_and_a_plain_dict_agree(tmp_path, monkeypatch, seed):
    draw, plain = random.Random(seed), PlainVocabulary()
    chained, whole, lengths = None, None, []
    monkeypatch.setattr(chains, "MAX_CHANGES", draw.choice([3, 100]))
    for number, period in enumerate(random_periods(draw, 25)):
        monkeypatch.setattr(vocabulary, "RANGE_BYTES", draw.choice([2**12, 2**13, 2**20]))
        monkeypatch.setattr(chains, "MAX_LINKS", 12)
        chained = grow(version_url(tmp_path / "a", number), chained, period)
        remove_unlisted(tmp_path / "a", chained)
        monkeypatch.setattr(chains, "MAX_LINKS", 1)
        whole = grow(version_url(tmp_path / "b", number), whole, period)
        plain.add(period)

        assert stored_entries(chained) == plain.entries() == stored_entries(whole)
        assert chained.fields == whole.fields and chained.days == float(plain.days)
        assert {n: f.table_rows - FIRST_ID for n, f in chained.fields.items()} == dict(plain.sizes)
        freed = {n: dataset_files.read_freed(chained.url_of(p)) for n, p in chained.freed.items()}
        assert {name: rows.tolist() for name, rows in freed.items()} == plain.reused
        files = Path(chained.build_url).glob("vocabulary/*")
        assert sorted(map(str, files)) == [chained.url_of(path) for path in chained.vocabulary]
        assert not whole.inherited
        lengths.append(len(chained.inherited))
    assert max(lengths) >= 3 and 0 in lengths[1:] and plain.evictions


def test_24_hourly_runs_leave_what_one_daily_run_leaves(tmp_path):
    draw, first = random.Random(0), Period(dict.fromkeys(USERS[:200], 100), evict=2, min_count=1)
    hourly, daily = (grow(version_url(tmp_path / name, 0), None, first) for name in "ab")
    for day in range(3):
        hours = [Counter(draw.choices(USERS[:260], k=3)) for _ in range(24)]
        for hour, counts in enumerate(hours):
            url = version_url(tmp_path / "a", 1 + 24 * day + hour)
            hourly = grow(url, hourly, replace(first, counts=counts, hours=1))
        period = replace(first, counts=sum(hours, Counter()))
        daily = grow(version_url(tmp_path / "b", 1 + day), daily, period)
        found, expected = (
            {value: (count, idle // 24) for value, (count, _, idle) in stored_entries(each).items()}
            for each in (hourly, daily)
        )
        assert found == expected and hourly.days == daily.days == day + 1
    assert 0 < len(set(USERS[:200]) - found.keys()) < 200


def three_versions(output, **settings):
    datasets = [grow(version_url(output, 0), None, Period(dict.fromkeys(USERS, 64), **settings))]
    for number in (1, 2):
        period = Period(dict.fromkeys(USERS[number::100], 1), **settings)
        datasets.append(grow(version_url(output, number), datasets[-1], period))
    return datasets


@pytest.mark.parametrize("guaranteed", [[], USERS], ids=["counted", "pretrained"])
def test_only_the_values_that_were_seen_are_stored(tmp_path, guaranteed):
    *_, last = three_versions(tmp_path, half_life=1, guaranteed=guaranteed)
    (path,) = last.vocabulary
    stored = pq.read_table(last.url_of(path))["value"].to_pylist()
    assert sorted(stored) == sorted(text for _, text in USERS[2::100])
    counts = Counter(count for count, _, _ in stored_entries(last).values())
    assert counts == {16: 2970, 17: 30} and len(last.inherited) == 2


def test_a_chain_is_compacted_once_its_changes_are_large(tmp_path):
    *_, parent = three_versions(tmp_path)
    dataset = grow(version_url(tmp_path, 3), parent, Period(dict.fromkeys(USERS[:2000], 1)))
    remove_unlisted(tmp_path, dataset)
    assert not dataset.inherited and len(stored_entries(dataset)) == len(USERS)


def test_a_run_that_starts_from_a_chain_gets_a_whole_copy(tmp_path):
    *_, parent = three_versions(tmp_path / "retraining")
    period = Period({}, hours=0, half_life=None, evict=None)
    dataset, expected = grow(tmp_path / "run", parent, period), stored_entries(parent)
    shutil.rmtree(tmp_path / "retraining")
    assert stored_entries(dataset) == expected
    assert "inherited" not in (tmp_path / "run/manifest.json").read_text()
    schema = pq.read_schema(dataset.url_of(dataset.vocabulary[0]))
    assert schema.names[-1] == "idle" and schema.types[-1] == pa.int32()


def test_a_retraining_folder_can_be_moved(tmp_path):
    expected = stored_entries(three_versions(tmp_path / "a")[-1])
    (tmp_path / "a").rename(tmp_path / "b")
    assert stored_entries(StoredDataset.read(version_url(tmp_path / "b", 2))) == expected


def test_a_chain_on_an_object_store(tmp_path):
    stored, local = (three_versions(url)[-1] for url in (f"memory://{tmp_path.name}", tmp_path))
    assert len(stored.inherited) == 2 and stored_entries(stored) == stored_entries(local)


@pytest.mark.parametrize("dropped", [[], ["idle"]])
def test_a_parent_of_an_earlier_format_is_copied_whole_once(tmp_path, monkeypatch, dropped):
    monkeypatch.setattr(chains, "MAX_CHANGES", 100)
    first, plain = Period(dict.fromkeys(USERS[:500], 8)), PlainVocabulary()
    dataset = grow(tmp_path / "old", None, first)
    path = dataset.url_of(dataset.vocabulary[0])
    pq.write_table(pq.read_table(path).drop_columns(dropped), path)
    shutil.copytree(dataset.url, version_url(tmp_path, 0))
    dataset = StoredDataset.read(version_url(tmp_path, 0))
    plain.add(first)
    for number in range(1, 6):
        period = Period(dict.fromkeys(USERS[number:400:100], 3), evict=4)
        dataset = grow(version_url(tmp_path, number), dataset, period)
        plain.add(period)
        assert stored_entries(dataset) == plain.entries()
        assert len(dataset.inherited) == number - 1


def test_two_tables_that_share_a_key_stay_apart_in_a_chain(tmp_path, monkeypatch):
    monkeypatch.setattr(chains, "MAX_CHANGES", 100)

    def entries(*tables):
        texts, ones = pa.array([f"of {table}" for table in tables]), np.ones(len(tables), np.int64)
        return vocabulary.entry_batch(np.array(tables, np.int32), 5 * ones, texts, 2 * ones)

    period = Period({}, half_life=None)
    dataset = grow(version_url(tmp_path, 0), None, period, entries=entries(0, 1))
    dataset = grow(version_url(tmp_path, 1), dataset, period, entries=entries(0))
    (found,) = dataset_files.vocabulary_parts(dataset, ["value", "count"])
    assert dataset.inherited and found.to_pydict() == {"value": ["of 0", "of 1"], "count": [4, 2]}


def truncate(path):
    path.write_bytes(path.read_bytes()[:-20])


@pytest.mark.parametrize("damage", [Path.unlink, truncate, flip_a_bit])
def test_a_damaged_link_is_named_with_a_remedy(tmp_path, damage):
    *_, last = three_versions(tmp_path)
    damage(path := Path(last.inherited_urls()[0]))
    message = rf"{path} is damaged or gone.*version 2026-03-01-000000\. Restore it.*--rebuild"
    with pytest.raises(DamagedError, match=message):
        stored_entries(last)
    with pytest.raises(UserError, match=message):
        grow(version_url(tmp_path, 3), last, Period({}))
    if damage is not flip_a_bit:
        assert str(path) in dataset_files.damaged_file(last)


@pytest.mark.parametrize("change", [(b'"days":2', b'"days":3'), (b"xdeepfm", b"xdeepfn")])
def test_changes_with_a_damaged_header_are_not_read(tmp_path, change):
    *_, last = three_versions(tmp_path)
    path = Path(last.url_of(last.vocabulary[0]))
    path.write_bytes(path.read_bytes().replace(*change))
    with pytest.raises(DamagedError, match="its footer fails its checksum"):
        stored_entries(last)
