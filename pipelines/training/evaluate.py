"""Measures a sharded model on a split, and gathers the evidence for the warnings about it."""

import contextlib
import functools
import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from xdeepfm.configs.schema import Config, Train
from xdeepfm.pipelines.artifacts.checkpoint import Progress
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.results import Metrics, select_metrics
from xdeepfm.pipelines.evaluation.diagnosis import Evidence, diagnose
from xdeepfm.pipelines.evaluation.orders import describe_orders, join_positions
from xdeepfm.pipelines.evaluation.quality.label_signal import CodedColumn, column_signal
from xdeepfm.pipelines.evaluation.slices import NewIdMetrics, SliceMetrics, default_slices
from xdeepfm.pipelines.evaluation.tasks import TaskMetrics, describe_task
from xdeepfm.pipelines.features.bags import VALUE, WEIGHTS, bags_of, flat
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.resume.schedule import Schedule
from xdeepfm.pipelines.training.data.batch import Batches
from xdeepfm.pipelines.training.data.loader import Loader
from xdeepfm.pipelines.training.distributed.metrics import BlendMetrics, SplitMetrics
from xdeepfm.pipelines.training.distributed.sharded_model import ShardedModel
from xdeepfm.pipelines.training.monitor import describe_metrics

TRAINING_SAMPLE_ROWS = 16_384
EVIDENCE_ROWS, EVIDENCE_VALUES = 100_000, 2**23  # at most, in the sample behind the warnings
log = logging.getLogger(__name__)

RunResults = dict[str, Any]  # the measured entries of `RunMetrics`


def evaluate_split(model: ShardedModel, batches: Batches, split: str, top_k: int) -> Metrics:
    """Measures a split with any logged position, as `train.monitor` needs. Every rank gets it."""
    metrics = _split_metrics(model, batches, split, top_k, sliced_by=None)
    _score_split(model, batches, split, [metrics], [])
    result = metrics.result()
    return join_positions(result, result) if batches.dataset.data.position else result


def evaluate_run(model: ShardedModel, batches: Batches, config: Config, epoch: float) -> RunResults:
    """Measures the trained model in full, logs that, and returns those entries of metrics.json."""
    dataset, sliced_by, top_k = batches.dataset, config.report.slices, config.train.top_k
    if sliced_by is None:
        sliced_by = default_slices(Encoder(dataset.features), dataset.fields)
    results, tradeoffs = RunResults(), None
    for split in ("valid", "test") if "test" in dataset.splits else ("valid",):
        logged = _split_metrics(model, batches, split, top_k, sliced_by)
        unplaced = None
        if dataset.data.position:
            unplaced = _split_metrics(model, batches, split, top_k, sliced_by)
        blends = BlendMetrics(model.ranks, config, dataset, split)
        _score_split(model, batches, split, [logged], [blends, *filter(None, [unplaced])])
        metrics = logged.result()
        if unplaced:
            metrics = join_positions(metrics, unplaced.result())
        blends.add_result_to(metrics)
        results[split], tradeoffs = metrics, tradeoffs or blends.tradeoffs()
        _log_split(split, metrics, epoch)
    results["train_sample"] = evaluate_training_sample(model, batches)
    return results | ({"blend": tradeoffs} if tradeoffs else {})


def _split_metrics(
    model: ShardedModel, batches: Batches, split: str, top_k: int, sliced_by: Sequence[str] | None
) -> SplitMetrics:
    """Prepares the metrics of one split. `sliced_by` adds slices, also by new and known ids."""
    dataset = batches.dataset
    return SplitMetrics(
        model.ranks,
        dataset.splits[split].rows,
        top_k if dataset.data.group else None,
        [SliceMetrics(name, dataset) for name in sliced_by or ()],
        [] if sliced_by is None else NewIdMetrics.for_split(dataset, split),
        TaskMetrics(batches.tasks, dataset.task_infos),
    )


def _score_split(
    model: ShardedModel,
    batches: Batches,
    split: str,
    with_position: Sequence[SplitMetrics],
    without_position: Sequence[SplitMetrics | BlendMetrics],
) -> None:
    """Scores a split with the weights that would be exported, in float32."""
    shift = math.log(batches.dataset.data.keep_negatives)  # undoes the down-sampling
    with model.evaluating(), contextlib.closing(batches.in_order(split)) as stream:
        for _ in range(batches.steps(split)):
            scores, rows = model.scores_step(stream, shift)
            for logged in with_position:
                logged.add(scores.logged, rows)
            for unplaced in without_position:
                unplaced.add(scores.ranking, rows)


def _log_split(split: str, metrics: Metrics, epoch: float) -> None:
    log.info(
        f"{split}: {describe_metrics(metrics)} on {metrics['rows']:,} rows, with the weights of "
        f"epoch {epoch:.3g}"
    )
    for line in describe_orders(metrics):
        log.info(f"  {line}")
    for name, task in metrics.get("tasks", {}).items():
        log.info(f"  {name}: {describe_task(task)} on {task['rows']:,} rows")
        for line in describe_orders(task):
            log.info(f"    {line}")


def evaluate_training_sample(model: ShardedModel, batches: Batches) -> Metrics:
    """Measures the first few training batches, a random sample since shards are shuffled."""
    rows, steps = batches.dataset.splits["train"].rows, batches.steps("train")
    steps = min(steps, math.ceil(TRAINING_SAMPLE_ROWS * steps / rows))
    metrics = SplitMetrics(model.ranks, rows)
    with model.evaluating(), contextlib.closing(batches.in_order("train")) as stream:
        first = itertools.islice(stream, steps)  # the pipeline reads ahead
        for _ in range(steps):
            scores, batch = model.scores_step(first, shift=0)
            metrics.add(scores.logged, batch)
    return select_metrics(metrics.result(), "auc", "auc_interval", "logloss", "rows")


def find_warnings(
    dataset: StoredDataset, metrics: Mapping[str, Metrics], train: Train, last: Progress
) -> list[str]:
    @functools.cache
    def sample(split: str) -> pa.RecordBatch:
        width = sum(
            max(1, info.values_per_row, dataset.features[name].length or 0)
            for name, info in dataset.fields.items()
        )
        rows = int(np.clip(EVIDENCE_VALUES / width, 100, EVIDENCE_ROWS))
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
    return column_signal(columns, labels, held_out).auc
