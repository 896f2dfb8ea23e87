"""Fits boosted trees with Spark's MLlib, for a model that needs them. This always needs Java."""

import logging
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from xdeepfm.configs.errors import JobError
from xdeepfm.configs.schema import Trees
from xdeepfm.pipelines.artifacts import dataset_files
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.engine.base import Batches
from xdeepfm.pipelines.engine.session import check_mllib
from xdeepfm.pipelines.engine.spark import SparkEngine, dataframe_of
from xdeepfm.pipelines.features import forest
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.storage import Json

log = logging.getLogger(__name__)
_SPLIT = re.compile(r"If \(feature (?P<input>\d+) (?:<= (?P<threshold>\S+)|in \{(?P<left>.*)\})\)")
_ROWS = pa.schema({"label": pa.int8(), "weight": pa.float32(), "inputs": pa.list_(pa.float32())})


def fit(get_engine: Callable[[], SparkEngine], trees: Trees, dataset: StoredDataset) -> None:
    """Fits the trees and stores them with the dataset, unless they are there already."""
    settings = forest.tree_settings(trees)
    if dataset_files.read_trees(dataset, settings):
        return
    log.info("Fitting %d boosted trees with Spark.", trees.count)
    inputs = forest.choose_inputs(Encoder(dataset.features), dataset.fields, trees.fields)
    engine = get_engine()
    check_mllib(engine.spark)
    model = boost(training_rows(engine, dataset, inputs), trees)
    dataset_files.write_trees(dataset, settings, describe(model, inputs, trees.depth))


def training_rows(engine: SparkEngine, dataset: StoredDataset, inputs: list[Json]) -> DataFrame:
    from pyspark.ml.functions import array_to_vector  # MLlib is slow to import

    url, split = dataset.url, dataset.splits["train"]

    def read(number: int) -> Batches:
        reader = dataset_files.ShardReader(url, split.shards[number])
        for block in range(len(reader.block_sizes())):
            rows = reader.block(block)
            matrix = forest.input_matrix(rows, inputs)
            values = pa.FixedSizeListArray.from_arrays(matrix.ravel(), len(inputs))
            weighted = "weight" in rows.schema.names
            weights = rows["weight"] if weighted else np.ones(len(rows), np.float32)
            columns = [rows["label"], weights, values.cast(pa.list_(pa.float32()))]
            yield pa.record_batch(columns, _ROWS.names)

    attributes: dict[str, list[Json]] = {}  # MLlib fails on an empty list here
    for index, entry in enumerate(inputs):
        if entry["use"] == "id":
            attributes.setdefault("nominal", []).append(
                {"idx": index, "num_vals": entry["categories"]}
            )
        else:
            attributes.setdefault("numeric", []).append({"idx": index})
    metadata = {"ml_attr": {"attrs": attributes, "num_attrs": len(inputs)}}
    rows = dataframe_of(engine.generate(len(split.shards), read, _ROWS))
    features = array_to_vector(rows["inputs"]).alias("features", metadata=metadata)
    return rows.select("label", "weight", features)


def boost(rows: DataFrame, trees: Trees) -> Any:
    from pyspark.ml.classification import GBTClassifier

    classifier = GBTClassifier(
        maxIter=trees.count,
        maxDepth=trees.depth,
        stepSize=trees.lr,
        maxBins=forest.CATEGORIES,
        minInstancesPerNode=20,
        weightCol="weight",
        seed=0,
    )
    return classifier.fit(rows)


def describe(model: Any, inputs: list[Json], depth: int) -> Json:
    """Returns the trees as JSON, parsed from their text, which is PySpark's only public view."""
    trees = []
    for tree in model.trees:
        lines = [line.strip() for line in tree.toDebugString.splitlines()[1:]]
        nodes = (line for line in lines if not line.startswith("Else"))
        trees.append(dict(_splits(nodes, 1)))
    return {"inputs": inputs, "depth": depth, "trees": trees}


def _splits(nodes: Iterator[str], number: int) -> Iterator[tuple[str, Json]]:
    """Yields a subtree's splits by node number. The text lists a node and then its children."""
    node = next(nodes, "")
    if node.startswith("Predict"):
        return
    split = _SPLIT.fullmatch(node)
    if split is None:
        raise JobError(f"This Spark describes a tree in a way that xdeepfm cannot read: {node!r}")
    if split["threshold"]:
        yield str(number), {"input": int(split["input"]), "threshold": float(split["threshold"])}
    else:
        left = [int(float(category)) for category in split["left"].split(",")]
        yield str(number), {"input": int(split["input"]), "left": left}
    yield from _splits(nodes, 2 * number)
    yield from _splits(nodes, 2 * number + 1)
