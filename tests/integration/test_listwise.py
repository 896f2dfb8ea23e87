"""The listwise loss gives the same weights on any number of ranks, and across a restart."""

import pytest
from support import assert_same_weights, train_all

from xdeepfm.configs.errors import JobError
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.training import stages


def test_two_ranks_and_a_restart_train_as_one_unbroken_rank(outcomes, one_rank, tmp_path):
    words = [f"dataset.url={tmp_path / 'dataset'}", "train.ranking_loss=2", "train.epochs=1"]
    words += ["data.group=item", "train.hide_ids=0.1"]

    def config(name, *more):
        return load_config(outcomes.config, [*words, f"output={tmp_path / name}", *more])

    preprocess(config("alone"))
    stages.train(config("alone"), one_rank)
    two = [*words, f"output={tmp_path / 'two'}", "train.sharding=row_wise"]
    train_all(2, outcomes.config, [two])
    assert_same_weights(tmp_path / "two", tmp_path / "alone")

    with pytest.raises(JobError, match="saved at step 10"):
        stages.train(config("stopped"), one_rank, lambda: True)
    stages.train(config("stopped"), one_rank)
    assert_same_weights(tmp_path / "stopped", tmp_path / "alone", exact=True)

    stages.train(config("other", "train.ranking_loss=1"), one_rank)
    with pytest.raises(AssertionError, match="not close"):
        assert_same_weights(tmp_path / "other", tmp_path / "alone")
