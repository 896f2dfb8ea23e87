"""Writes a trained table with its ids, in the form that `features.NAME.vectors` reads."""

import logging
import math
import os
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

from xdeepfm.configs.checks import require, require_features
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.dataset_files import vocabulary_batches
from xdeepfm.pipelines.artifacts.tensors import TensorPart, TensorReader
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.resume.warm_start import TrainedModel
from xdeepfm.pipelines.training.resizing import projection_name, read_projection

log = logging.getLogger(__name__)
SCHEMA = pa.schema(
    {"id": pa.string(), "vector": pa.list_(pa.float32())}, metadata={"xdeepfm": "embeddings"}
)


def write_embeddings(model_url: str, feature: str, url: str) -> None:
    """Writes a feature's table to Parquet, from the checkpoint and the vocabulary.

    A table with a width of its own is written as the towers read it, projected to `model.dim`. No
    network is built.
    """
    require(url.lower().endswith(".parquet"), f"The file to write, {url}, must end in .parquet.")
    require(
        not storage.exists(url) or _is_earlier_result(url),
        f"{url} is there already, and was not written by this command. Choose another name.",
    )
    model = TrainedModel.open(model_url)
    dataset, encoder = model.dataset, Encoder(model.dataset.features)
    require_features([feature], "FEATURE", dataset.features)
    require(
        feature in encoder.id_features(),
        f"{feature} has no vocabulary of ids: it is hashed, or is not a category or a list.",
    )
    if damaged := model.checkpoint.damaged():
        raise model.checkpoint.damage_error(damaged[0])
    table, reader = encoder.kinds[feature].table(feature), TensorReader(model.checkpoint.url)
    projection = projection_name("deep", list(dataset.features).index(table))
    matrix = read_projection(reader, projection) if f"{projection}/weight" in reader else None
    stored = reader.exported(f"tables/deep{'' if matrix is None else len(matrix)}/{table}")
    name, dim = (model.checkpoint.settings["model"][key] for key in ("name", "dim"))
    require(stored in reader, f"{name} gives {feature} no embedding that its towers share.")

    shape, written = reader.shape(stored), 0
    with tempfile.TemporaryFile(prefix="xdeepfm-table-") as spill:  # it may not fit in memory
        # A mapped page that the disk has no room for would end the process with SIGBUS.
        os.posix_fallocate(spill.fileno(), 0, 4 * math.prod(shape))
        vectors = np.memmap(spill, np.float32, "r+", shape=shape)
        reader.load([(stored, TensorPart.whole(torch.from_numpy(vectors)))])
        with storage.create(url) as file, pq.ParquetWriter(file, SCHEMA) as writer:
            for path in dataset.vocabulary:
                for batch in vocabulary_batches(dataset.url_of(path)):
                    own = batch.filter(
                        pc.and_(pc.equal(batch["table"], table), batch["id"].is_valid())
                    )
                    values = vectors[own["id"].to_numpy()]
                    values = values if matrix is None else values @ matrix.numpy()
                    lists = pa.FixedSizeListArray.from_arrays(values.ravel(), dim)
                    writer.write_table(pa.table({"id": own["value"], "vector": lists}).cast(SCHEMA))
                    written += len(own)
    log.info(f"Wrote {written:,} ids of {table}, with vectors of {dim} numbers, to {url}")


def _is_earlier_result(url: str) -> bool:
    if not storage.is_file(url):
        return False
    with storage.open_file(url) as file:
        try:
            return bool(pq.read_schema(file).metadata == SCHEMA.metadata)
        except pa.ArrowInvalid:
            return False
