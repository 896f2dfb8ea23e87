"""The trees of `gbdt_lr`, which MLlib fits."""

import numpy as np
import pytest
from support import read_split
from unit.pipelines.evaluation.report import test_page
from unit.pipelines.scoring import test_predictor

from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.engine.spark import SparkEngine
from xdeepfm.pipelines.features import forest
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.preprocess import trees
from xdeepfm.pipelines.preprocess.build import preprocess


def test_leaves_are_mllibs(spark, clicks):
    config = load_config(clicks.config, ["model.name=gbdt_lr", "model.trees.depth=4"])
    inputs = forest.choose_inputs(Encoder(config.features), clicks.dataset.fields, None)
    rows = trees.training_rows(SparkEngine(spark, {}), clicks.dataset, inputs).cache()
    model = trees.boost(rows, config.model.trees).setLeafCol("leaves")
    theirs = np.array([row.leaves.toArray() for row in model.transform(rows).collect()])
    description = trees.describe(model, inputs, 4)
    assert {"left", "threshold"} <= {
        key for tree in description["trees"] for split in tree.values() for key in split
    }
    ours = forest.Forest(description).leaves(
        read_split(clicks.url, "train").combine_chunks().to_batches()[0]
    )
    for tree in range(3):
        assert (
            np.unique(ours[f"ids:tree {tree}"], return_inverse=True)[1].tolist()
            == np.unique(theirs[:, tree], return_inverse=True)[1].tolist()
        )


@pytest.mark.parametrize("field", ["slot", "price"])
def test_trees_fit_on_one_kind_of_input(spark, clicks, field):
    words = ["model.name=gbdt_lr", f"model.trees={{count: 1, depth: 1, fields: [{field}]}}"]
    config = load_config(clicks.config, words)
    preprocess(config)
    assert len(forest.open_forest(config.model, clicks.dataset).description["trees"][0]) == 1


def test_it_gets_a_report(train_here, trees, tmp_path):
    test_page.test_other_models_get_a_report("gbdt_lr", 2, train_here, tmp_path)


def test_it_ranks_as_it_scores(train_here, trees, rows, tmp_path):
    test_predictor.test_each_kind_of_network_ranks_as_it_scores(
        "gbdt_lr", train_here, rows, tmp_path
    )
