import csv
import gc
import io
import logging
import os
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pyarrow.csv
import pytest
import torch
import yaml
from hypothesis import Phase, settings
from rigs.outcomes import CONFIG, outcome_rows
from support import LOOPBACK, ROOT, command, read_csv, write_csv

from xdeepfm.configs.schema import Spark, Train
from xdeepfm.jobs.cli import YOUNG_OBJECTS
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.engine.session import spark_session
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.preprocess.demo_log import click_log
from xdeepfm.pipelines.training import stages
from xdeepfm.pipelines.training.distributed.ranks import join_ranks
from xdeepfm.pipelines.training.export import export

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    phases=[Phase.explicit, Phase.generate],
)  # shrinking can take many minutes
settings.load_profile("seeded")
os.environ.update(LOOPBACK)
# Test processes run side by side, and OpenMP's threads would spin while one waits for a core.
torch.set_num_threads(1)
gc.set_threshold(YOUNG_OBJECTS)


@pytest.fixture(autouse=True)
def plain_logging():
    """A command that ran in this process has taken the package's logger for its console."""
    logger = logging.getLogger("xdeepfm")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.INFO)


@pytest.fixture(scope="module")
def spark():
    """It stops with its module, since a running Spark would take over every later small build."""
    with spark_session(Spark(master="local[2]")) as session:
        yield session


@pytest.fixture(scope="session")
def one_rank():
    """A real process group of one, for tests that need no launcher."""
    place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    os.environ.update(place, MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    with join_ranks(Train(device="cpu")) as ranks:
        torch.set_flush_denormal(False)  # a rank turns it on, and Hypothesis then refuses floats
        yield ranks


@pytest.fixture(scope="session")
def clicks(tmp_path_factory):
    """A small dataset with every kind of feature, in several shards, and a config for it."""
    folder = tmp_path_factory.mktemp("clicks")
    draw = np.random.default_rng(0)
    paths = {}
    for part, (split, count) in enumerate({"train": 2503, "valid": 401, "test": 603}.items()):
        text = io.BytesIO()
        pyarrow.csv.write_csv(click_log(count, part=part), text)
        rows = list(csv.DictReader(io.StringIO(text.getvalue().decode())))
        for number, row in enumerate(rows):
            history = draw.integers(0, 450, draw.integers(0, 6))
            row["history"] = "|".join(f"item_{item}:{draw.integers(1, 4)}" for item in history)
            image = (
                np.random.default_rng([part, number]).normal(size=3).round(3)
                + int(row["clicked"]) / 2
            )
            row |= {
                "image": "" if number % 11 == 5 else str(image.round(3).tolist()),
                "row": f"{split}{number}",
                "weight": draw.integers(1, 4),
                "time": 1_700_000_000 + 977 * number,
            }
            if split == "test" and number % 97 == 96:
                row["item"] = f"unseen_{number}"
        paths[split] = write_csv(folder / f"{split}.csv", rows)
    tree = {
        "output": str(folder / "run"),
        "data": {**paths, "label": "clicked", "weight": "weight", "group": "item", "ids": ["row"]},
        "features": {
            "user": {"kind": "categorical", "hash_buckets": 97},
            "item": {"kind": "categorical"},
            "history": {
                "kind": "multi",
                "share": "item",
                "weight_separator": ":",
                "pooling": "mean",
            },
            "slot": {"kind": "categorical"},
            "price": {"kind": "numeric"},
            "log price": {"kind": "numeric", "column": "price", "encoding": "log"},
            "image": {"kind": "vector"},
            "hour": {"kind": "time", "column": "time"},
            "slot.x.price": {"kind": "cross", "of": ["slot", "price"], "hash_buckets": 50},
        },
        "dataset": {"url": str(folder / "dataset"), "shard_rows": 900},
        # Adam and AdaGrad magnify rounding in gradients near zero, unless eps is large. So
        # does a ReLU, whenever rounding takes a unit across its kink.
        "train": {
            "device": "cpu",
            "epochs": 2,
            "batch_size": 251,
            "average": 0.3,
            "deep": {"eps": 1e-3, "init": 0.1},
            "wide": {"eps": 1e-3},
        },
        "model": {
            "dnn": {"layers": [16], "dropout": 0, "activation": "silu"},
            "cin": {"layers": [6, 4]},
            "trees": {"count": 3, "depth": 3},
        },
    }
    (folder / "base.yaml").write_text(yaml.safe_dump(tree, sort_keys=False))
    path = folder / "config.yaml"
    path.write_text(
        yaml.safe_dump({"base": str(folder / "base.yaml"), "model": {"name": "xdeepfm"}})
    )
    dataset = preprocess(load_config(str(path)))
    return SimpleNamespace(config=str(path), url=tree["dataset"]["url"], dataset=dataset, **paths)


@pytest.fixture
def rows(clicks):
    """The test rows of `clicks`, as text."""
    return read_csv(clicks.test)


@pytest.fixture(scope="session")
def outcomes(tmp_path_factory):
    """A dataset with several tasks and a history, and a config for it."""
    folder = tmp_path_factory.mktemp("outcomes")
    paths = {
        split: write_csv(folder / f"{split}.csv", outcome_rows(count, seed))
        for seed, (split, count) in enumerate({"train": 9000, "valid": 1500, "test": 4000}.items())
    }
    tree = CONFIG | {"data": CONFIG["data"] | paths, "dataset": {"url": str(folder / "dataset")}}
    path = folder / "config.yaml"
    path.write_text(yaml.safe_dump(tree, sort_keys=False))
    return SimpleNamespace(config=str(path), url=preprocess(load_config(path)).url, **paths)


@pytest.fixture(scope="session")
def trees(clicks):
    preprocess(load_config(clicks.config, ["model.name=gbdt_lr"]))


@pytest.fixture(scope="session")
def train_here(clicks, one_rank):
    def train(output, *overrides, **options):
        config = load_config(clicks.config, [f"output={output}", *overrides])
        return config, stages.train(config, one_rank, **options)

    return train


@pytest.fixture(scope="session")
def trained(train_here, tmp_path_factory):
    """A finished, exported run. Tests that change it take `trained_copy`."""
    output = tmp_path_factory.mktemp("trained")
    export(train_here(output)[0])
    return output


@pytest.fixture
def trained_copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    source = shutil.copytree(
        ROOT,
        folder / "source",
        symlinks=True,
        ignore=shutil.ignore_patterns(
            ".venv",
            ".venv-newest",
            ".peers",
            ".schedulers",
            ".tools",
            ".git",
            "runs",
            "build",
            "*.egg-info",
            ".*cache",
        ),
    )
    command(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "--no-build-isolation",
        "-w",
        folder,
        source,
    )
    return next(folder.glob("*.whl"))
