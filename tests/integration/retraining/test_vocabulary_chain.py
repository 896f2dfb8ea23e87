"""Retraining's readers see the same vocabulary whether it is stored whole or as changes."""

import pyarrow.parquet as pq
from rigs.days import DATES, retrain, write_day
from support import config_of, read_vocabulary

import xdeepfm
from xdeepfm.pipelines.artifacts import chains
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.preprocess.demo_log import click_log
from xdeepfm.pipelines.training.embeddings import write_embeddings


def test_a_chain_outlives_pruning_and_scores_as_whole_copies_do(tmp_path, one_rank, monkeypatch):
    monkeypatch.setattr(chains, "MAX_CHANGES", 100)
    for day in range(4):
        write_day(tmp_path, day, 1500)
    (tmp_path / "vectors.txt").write_text("".join(f"item_{n} 0.1 0.{n}\n" for n in range(300)))
    found = []
    for name, smallest_bytes in (("whole", 2**40), ("chained", 0)):
        monkeypatch.setattr(chains, "SMALLEST_BYTES", smallest_bytes)
        config = config_of(
            output=str(tmp_path / name),
            data={"train": f"{tmp_path}/{{date}}.csv", "label": "clicked"},
            features={"user": {}, "item": {"vectors": f"{tmp_path}/vectors.txt"}},
            model={"name": "fm", "dim": 2},
            train={"epochs": 1},
            retrain={
                "keep": 1,
                "half_life_days": 2,
                "evict_days": 1,
                "gate": {"auc": 1, "logloss": 9, "calibration": 9},
            },
        )
        for date in DATES[:4]:
            retrain(config, date, one_rank, accept=True)
        registry = Registry(config.output)
        dataset = registry.dataset(registry.current_name())
        assert len(dataset.inherited) == (3 if name == "chained" else 0) and dataset.freed["user"]
        assert len(registry.versions()) == 2 and not list(tmp_path.glob(f"{name}/**/vectors/*"))
        write_embeddings(config.output, "user", str(tmp_path / f"{name}.parquet"))
        embeddings = pq.read_table(tmp_path / f"{name}.parquet").to_pydict()
        scores = xdeepfm.Scorer(config.output).score(click_log(200).to_pylist()).tolist()
        found.append((read_vocabulary(dataset.url), dataset.fields, embeddings, scores))
    assert found[0] == found[1]
