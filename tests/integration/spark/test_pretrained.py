"""Pretrained vectors, a feature's own rates, fine-tuning, and embeddings with their ids."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from rigs.outcomes import CONFIG, ITEMS, outcome_rows
from support import read_csv, read_vocabulary, write_csv

import xdeepfm
from xdeepfm.configs.errors import UserError
from xdeepfm.jobs import cli
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.training import stages

STILL = [f"train.{part}.lr=1e-12" for part in ("dense", "deep", "wide")]


def embeddings(output, feature, path):
    assert cli.main(["embeddings", str(output), feature, str(path)]) == 0
    table = pq.read_table(path)
    return dict(zip(table["id"].to_pylist(), table["vector"].to_pylist(), strict=True))


@pytest.fixture(scope="module")
def first(spark, one_rank, tmp_path_factory):
    """Its vectors lack item 0, and have 20 items that it does not train on."""
    folder = tmp_path_factory.mktemp("first")
    drawn = np.random.default_rng(0).normal(0, 0.3, (ITEMS + 20, 10)).astype(np.float32)
    vectors = {f"i{item}": drawn[item].tolist() for item in range(1, len(drawn))}
    table = pa.table({"item": list(vectors), "vector": list(vectors.values())})
    pq.write_table(table, folder / "vectors.parquet")
    words = [
        f"data.train={write_csv(folder / 'log.csv', outcome_rows(3000, 0))}",
        f"features.item.vectors={folder}/vectors.parquet",
        f"dataset.url={folder}/dataset",
        "features.item.max_size=50",
    ]
    config = load_config(CONFIG, [*words, f"output={folder}/run"])
    dataset = preprocess(config)
    stages.train(config, one_rank)
    xdeepfm.export(config)
    return folder, words, vectors, dataset


def test_ids_that_training_lacks_keep_their_vectors_and_the_share_is_told(first, tmp_path):
    folder, _, vectors, dataset = first
    counts = {
        value: count
        for (table, value), (count, _) in read_vocabulary(dataset.url).items()
        if table == "item"
    }
    share = 1 - counts["i0"] / sum(counts.values())
    assert dataset.fields["item"].pretrained == {
        "seen": 39,
        "unseen": 10,
        "share": pytest.approx(share),
        "width": 10,
    }
    assert dataset.fields["item"].cardinality == ITEMS
    assert "for 39 of its 40 ids" in (folder / "run/report.html").read_text()

    trained = embeddings(folder / "run", "history", tmp_path / "e.parquet")
    unseen = [item for item in trained if not counts[item]]
    assert len(unseen) == 10 and all(trained[item] == vectors[item] for item in unseen)
    moved = np.array([np.subtract(trained[f"i{n}"], vectors[f"i{n}"]) for n in range(1, ITEMS)])
    assert 0 < moved.std() < 0.05
    rows = [{"user": "u1", "item": item, "history": "i3"} for item in (*unseen[:2], "a", "b")]
    a, b, c, d = xdeepfm.Scorer(folder / "run").score(rows)
    assert a != b and c == pytest.approx(d)


@pytest.mark.parametrize("key", ["train.vectors", "train.deep.features.item"])
def test_a_frozen_table_stays_as_it_was(first, one_rank, tmp_path, key):
    _, words, vectors, _ = first
    stages.train(
        load_config(CONFIG, [*words, f"output={tmp_path}/run", f"{key}.frozen=true"]), one_rank
    )
    found = embeddings(tmp_path / "run", "item", tmp_path / "e.parquet")
    assert all(found[item] == vectors[item] for item in found.keys() - {"i0"})
    assert (
        np.std(list(embeddings(tmp_path / "run", "user", tmp_path / "e.parquet").values())) > 0.11
    )


def test_a_run_starts_from_a_named_model(first, one_rank, tmp_path):
    folder, words, vectors, _ = first
    other = write_csv(tmp_path / "log.csv", outcome_rows(1500, 1, first_item=15))
    words = [*words, f"data.train={other}", "dataset.url=null", "features.item.max_size=null"]
    words += [f"output={tmp_path}/run", f"train.start_from={folder}/run"]
    for change, message in {
        "model.dim=4": "Cannot start from .* model.dim is 10 there and 4 here",
        f"output={folder}/run": "is the run's own output",
        f"dataset.url={folder}/dataset": "which would be replaced",
        f"train.start_from={folder}/run/model": "holds no trained model's checkpoint",
    }.items():
        with pytest.raises(UserError, match=message):
            preprocess(load_config(CONFIG, [*words, change]))

    config = load_config(CONFIG, [*words, *STILL])
    preprocess(config)
    stages.train(config, one_rank)
    xdeepfm.export(config)
    rows = read_csv(folder / "log.csv")[:200]
    before, after = (xdeepfm.Scorer(each / "run").predict(rows) for each in (folder, tmp_path))
    for name in before:
        np.testing.assert_allclose(after[name], before[name], rtol=1e-4)
    found = embeddings(tmp_path / "run", "item", tmp_path / "e.parquet")
    np.testing.assert_allclose(
        *([own[f"i{n}"] for n in range(40, 60)] for own in (found, vectors)), atol=1e-6
    )


def test_a_dataset_with_other_ids_is_not_trained_from_a_named_model(
    first, outcomes, one_rank, tmp_path
):
    words = [f"output={tmp_path}", f"train.start_from={first[0]}/run"]
    with pytest.raises(UserError, match=r"its ids are not those of train\.start_from"):
        stages.train(load_config(outcomes.config, words), one_rank)


@pytest.mark.parametrize(
    ("feature", "name", "message"),
    [
        ("itme", "e.parquet", "Did you mean 'item'"),
        ("user", "e.parquet", "user has no vocabulary of ids"),
        ("item", "e.csv", "must end in .parquet"),
        ("item", "mine.parquet", "was not written by this command"),
    ],
)
def test_embeddings_refuses_what_it_cannot_write(trained, tmp_path, capsys, feature, name, message):
    pq.write_table(pa.table({"id": ["a"]}), tmp_path / "mine.parquet")
    assert cli.main(["embeddings", str(trained), feature, str(tmp_path / name)]) == 2
    assert message in capsys.readouterr().err
