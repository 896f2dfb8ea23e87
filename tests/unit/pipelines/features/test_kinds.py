"""A feature kind is one class and one line, even if it has no ids."""

import numpy as np
from support import config_of, write_csv

import xdeepfm
from xdeepfm.pipelines.features.bags import VALUE, Column
from xdeepfm.pipelines.features.kinds import KINDS
from xdeepfm.pipelines.features.kinds.base import Kind, ModelInputs, Parsed
from xdeepfm.pipelines.features.numbers import to_numbers
from xdeepfm.pipelines.training import stages


def test_it_goes_from_raw_rows_to_scores(one_rank, tmp_path, monkeypatch):
    class Sign(Kind):  # defined here, so that Spark sends the class itself to its workers
        options = frozenset({"column"})

        def stored_columns(self, name):
            return [VALUE]

        def model_inputs(self, name):
            return ModelInputs(ids=False, dense=True, continuous=True)

        def parse(self, name, cells, source):
            return Parsed(numbers=to_numbers(cells, source))

        def encode(self, names, parsed, learned, ids):
            signs = {name: np.sign(parsed[name].numbers).astype(np.float32) for name in names}
            return {f"{VALUE}:{name}": Column(values) for name, values in signs.items()}

    monkeypatch.setitem(KINDS, "sign", Sign)
    draw = np.random.default_rng(0)
    rows = [
        {"label": int(x > 0), "x": x, "user": n % 7} for n, x in enumerate(draw.normal(size=900))
    ]
    config = config_of(
        output=str(tmp_path / "run"),
        data={"train": write_csv(tmp_path / "log.csv", rows)},
        features={"user": {}, "x": {"kind": "sign"}},
        model={"name": "dcn"},
        train={"device": "cpu", "batch_size": 50, "epochs": 2},
    )
    xdeepfm.preprocess(config)
    assert stages.train(config, one_rank)["test"]["auc"] == 1
    scorer = xdeepfm.Scorer(xdeepfm.export(config).model)
    low, high, higher = scorer.score([{"user": 1, "x": x} for x in (-3, 0.1, 50)])
    assert low < high and abs(high - higher) < 1e-7
