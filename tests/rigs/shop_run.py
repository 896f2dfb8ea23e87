"""A model that is trained on the shop's log, and helpers for testing lookups on either engine."""

from types import SimpleNamespace

import pytest

import xdeepfm
from rigs import shop
from xdeepfm.pipelines.engine import choice
from xdeepfm.pipelines.lookups import writer
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.training import stages

TEST_DAY = shop.DAYS[2]
SMALL_PART_BYTES = 10_000  # with this limit, some of the shop's lookups have several parts


def trained(folder, ranks):
    shop.write_files(folder)
    config = shop.config(folder, folder / "run", "data.keep_negatives=0.8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "PART_BYTES", SMALL_PART_BYTES)
        dataset = preprocess(config)
    metrics = stages.train(config, ranks)
    xdeepfm.export(config)
    return SimpleNamespace(
        folder=folder,
        output=folder / "run",
        dataset=dataset,
        metrics=metrics,
        by_hand=shop.by_hand(dataset.lookups.priors["ctr"]),
        scores=xdeepfm.Scorer(folder / "run").score(TEST_DAY),
    )


@pytest.fixture(scope="module")
def without_spark():
    """Fails any job in the module that does not run on the local engine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choice, "spark_engine", lambda *_: pytest.fail("The job asked for Spark."))
        yield


def without(rows, *names):
    return [{key: value for key, value in row.items() if key not in names} for row in rows]
