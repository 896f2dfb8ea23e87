"""Gathers the evidence from which `evaluation/diagnosis.py` judges a trained model."""

import contextlib
import functools

import numpy as np
import pyarrow as pa

from xdeepfm.configs.schema import Train
from xdeepfm.pipelines.artifacts.checkpoint import Progress
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.evaluation.diagnosis import Evidence, diagnose
from xdeepfm.pipelines.evaluation.quality.label_signal import CodedColumn, label_signal
from xdeepfm.pipelines.features.bags import VALUE, WEIGHTS, bags_of, flat
from xdeepfm.pipelines.resume.schedule import Schedule
from xdeepfm.pipelines.storage import Json
from xdeepfm.pipelines.training.data.loader import Loader

SAMPLE_ROWS, SAMPLE_VALUES = 100_000, 2**23


def find_warnings(dataset: StoredDataset, metrics: Json, train: Train, last: Progress) -> list[str]:
    @functools.cache
    def sample(split: str) -> pa.RecordBatch:
        width = sum(
            max(1, info.values_per_row, dataset.features[name].length or 0)
            for name, info in dataset.fields.items()
        )
        rows = int(np.clip(SAMPLE_VALUES / width, 100, SAMPLE_ROWS))
        with contextlib.closing(Loader(dataset.url, dataset.splits[split], rows).read()) as batches:
            return next(batches).table

    def aucs_alone() -> dict[str, float]:
        rows = pa.concat_batches([sample("train"), sample("valid")])
        held_out = np.arange(len(rows)) >= len(sample("train"))
        return {name: _auc_alone(name, rows, held_out) for name in dataset.fields}

    def mean_weights() -> dict[str, float]:
        rows = sample("valid")
        weighted = [name for name in dataset.fields if f"{WEIGHTS}:{name}" in rows.schema.names]
        sizes = {name: np.abs(flat(rows[f"{WEIGHTS}:{name}"])) for name in weighted}
        return {name: float(own.mean()) for name, own in sizes.items() if len(own)}

    ran_out = last.step >= Schedule(train, dataset.splits["train"].rows).last_step
    return diagnose(Evidence(dataset, metrics, last, ran_out, aucs_alone, mean_weights))


def _auc_alone(name: str, rows: pa.RecordBatch, held_out: np.ndarray) -> float:
    """Returns the better AUC of a feature's ids and of its number, on the held-out rows."""
    columns, value = [], f"{VALUE}:{name}"
    if value in rows.schema.names and not pa.types.is_list(rows[value].type):
        columns.append(CodedColumn.of_numbers(rows[value].to_numpy()))
    if f"ids:{name}" in rows.schema.names:
        bags = bags_of(rows, [name])
        columns.append(CodedColumn.of_ids(bags.ids, bags.lengths[0], np.abs(bags.weights)))
    labels = rows["label"].to_numpy()
    return max((label_signal(each, labels, held_out).auc for each in columns), default=0.5)
