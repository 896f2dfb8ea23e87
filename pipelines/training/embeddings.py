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

log = logging.getLogger(__name__)
SCHEMA = pa.schema(
    {"id": pa.string(), "vector": pa.list_(pa.float32())}, metadata={"xdeepfm": "embeddings"}
)


def write_embeddings(model_url: str, feature: str, url: str) -> None:
    """Writes a feature's table to Parquet, from the checkpoint and the vocabulary.

    No network is built.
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
    stored, name = (
        reader.exported(f"tables/deep/{table}"),
        model.checkpoint.settings["model"]["name"],
    )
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
                    values = vectors[own["id"].to_numpy()].ravel()
                    lists = pa.FixedSizeListArray.from_arrays(values, shape[1])
                    writer.write_table(pa.table({"id": own["value"], "vector": lists}).cast(SCHEMA))
                    written += len(own)
    log.info(f"Wrote {written:,} ids of {table}, with vectors of {shape[1]} numbers, to {url}")


def _is_earlier_result(url: str) -> bool:
    if not storage.is_file(url):
        return False
    with storage.open_file(url) as file:
        try:
            return bool(pq.read_schema(file).metadata == SCHEMA.metadata)
        except pa.ArrowInvalid:
            return False
