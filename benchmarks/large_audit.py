"""Reads the large benchmark's dataset and checkpoint, to find any row that was lost or doubled."""

import math
from collections.abc import Iterator

import large_log
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from large_stages import Facts, Run

from xdeepfm.pipelines.artifacts.checkpoint import Checkpoint, CheckpointSet
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.dataset_files import vocabulary_parts
from xdeepfm.pipelines.features.bags import FIRST_ID


def _read_vocabulary(dataset: StoredDataset) -> tuple[int, dict[str, np.ndarray]]:
    """Counts the ids, and returns the value of each id in the columns of the checksum."""
    names, count = large_log.CHECKSUM_COLUMNS, 0
    values = {name: np.zeros(dataset.fields[name].table_rows, np.uint32) for name in names}
    for part in vocabulary_parts(dataset, ["table", "value", "id"]):
        count += pc.count(part["id"]).as_py()
        for entry in part.filter(pc.is_in(part["table"], pa.array(names))).to_pylist():
            values[entry["table"]][entry["id"]] = int(entry["value"], 16)
    return count, values


def _read_shards(dataset: StoredDataset, values: dict[str, np.ndarray]) -> tuple[int, int]:
    """Returns the number of rows in all splits, and their checksum."""
    rows = checksum = 0
    for shard in (shard for split in dataset.splits.values() for shard in split.shards):
        columns = ["label", *(f"ids:{name}" for name in values)]
        table = pq.read_table(dataset.url_of(shard.path), columns=columns)
        decoded = (own[table[f"ids:{name}"].to_numpy()] for name, own in values.items())
        checksum += large_log.checksum(table["label"].to_numpy(), decoded)
        rows += len(table)
    return rows, checksum


def _last_lookups(checkpoint: Checkpoint) -> Iterator[np.ndarray]:
    """Yields, for each column's ids, the step that last looked each up, or 0 if none did."""
    import torch

    from xdeepfm.pipelines.artifacts.tensors import TensorPart, TensorReader

    reader = TensorReader(checkpoint.url)
    for column in large_log.SIZES:
        name = f"tables/deep/{column}/last_step"
        steps = torch.zeros(reader.shape(name), dtype=torch.int32)
        reader.load([(name, TensorPart.whole(steps))])
        yield steps.numpy()[FIRST_ID:, 0]


def audit(run: Run) -> Facts:
    """Counts the rows in the shards, and the ids that training has looked up.

    Every batch has ids that occur nowhere else. If all ids were looked up, no batch was skipped,
    and one epoch's steps then leave no room for a batch to come twice.
    """
    dataset, checkpoint = run.dataset(), CheckpointSet(str(run.candidate)).checkpoints()[0]
    ids, values = _read_vocabulary(dataset)
    rows, checksum = _read_shards(dataset, values)
    by_step = sum(
        np.bincount(own, minlength=checkpoint.step + 1) for own in _last_lookups(checkpoint)
    )
    batch_rows = checkpoint.settings["train"]["batch_size"]
    return {
        "rows": rows,
        "checksum": checksum,
        "vocabulary_ids": ids,
        "trained_ids": int(by_step[1:].sum()),
        "steps_with_a_trace": int(np.count_nonzero(by_step[1:])),
        "epoch_steps": math.ceil(dataset.splits["train"].rows / batch_rows),
        "table_rows": sum(info.table_rows for info in dataset.fields.values()),
    }
