"""A sharded model's metrics on one split."""

import contextlib
import itertools
import math
from collections.abc import Sequence

from xdeepfm.pipelines.evaluation.slices import NewIds, Slices
from xdeepfm.pipelines.evaluation.tasks import TaskMetrics
from xdeepfm.pipelines.storage import Json
from xdeepfm.pipelines.training.data.batch import Batches
from xdeepfm.pipelines.training.distributed.metrics import SplitMetrics
from xdeepfm.pipelines.training.distributed.sharded_model import ShardedModel

SAMPLE_ROWS = 16_384


def evaluate_split(
    model: ShardedModel,
    batches: Batches,
    split: str,
    top_k: int,
    sliced_by: Sequence[str] | None = None,
) -> Json:
    """Of the weights that would be exported, in float32. Every rank gets the result.

    With `sliced_by` it has those slices, and the metrics for new and for known ids.
    """
    dataset = batches.dataset
    metrics = SplitMetrics(
        model.ranks,
        dataset.splits[split].rows,
        top_k if dataset.data.group else None,
        [Slices(name, dataset) for name in sliced_by or ()],
        [] if sliced_by is None else NewIds.worth_showing(dataset, split),
        TaskMetrics(batches.tasks, dataset.task_infos),
    )
    shift = math.log(dataset.data.keep_negatives)  # undoes the down-sampling
    with model.evaluating(), contextlib.closing(batches.in_order(split)) as stream:
        for _ in range(batches.steps(split)):
            metrics.add(*model.score_step(stream, shift))
    return metrics.result()


def evaluate_training_sample(model: ShardedModel, batches: Batches) -> Json:
    """On the first few batches, which are a random sample since the shards are shuffled."""
    rows, steps = batches.dataset.splits["train"].rows, batches.steps("train")
    steps = min(steps, math.ceil(SAMPLE_ROWS * steps / rows))
    metrics = SplitMetrics(model.ranks, rows)
    with model.evaluating(), contextlib.closing(batches.in_order("train")) as stream:
        first = itertools.islice(stream, steps)  # the pipeline reads ahead
        for _ in range(steps):
            metrics.add(*model.score_step(first, shift=0))
    found = metrics.result()
    return {key: found[key] for key in ("auc", "logloss", "rows")}
