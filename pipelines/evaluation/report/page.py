"""Writes report.html from what a run has stored, by filling in page.html."""

import time
from dataclasses import dataclass

import pyarrow as pa

from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.dataset_files import ShardReader, read_rejects, read_seconds
from xdeepfm.pipelines.artifacts.results import Verdict, metrics_by_split
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.artifacts.versions import Plan, Version
from xdeepfm.pipelines.evaluation.ranking import ranking_titles
from xdeepfm.pipelines.evaluation.report import explain, rendering
from xdeepfm.pipelines.storage import ownership

REJECTS_SHOWN = 10


@dataclass(frozen=True)
class GateSection:
    """What the report on a retraining candidate shows about its gate."""

    plan: Plan
    gate: Verdict
    versions: list[Version]  # the earlier ones, oldest first


def write_report(
    output: str,
    dataset: StoredDataset,
    model: explain.LoadedModel,
    retraining: GateSection | None = None,
) -> str | None:
    """Writes the report and returns its URL. Returns None if the model's training is unfinished."""
    folder, source = RunFolder(output), model.bundle.source
    metrics, training = folder.read_metrics(source["run"]), folder.read_training(source["run"])
    if not (metrics and training and metrics["best_step"] == source["step"]):
        ownership.remove(output, owned.REPORT)  # it would describe another model
        return None

    started = time.perf_counter()
    rows = _validation_sample(dataset, explain.sample_size(len(dataset.fields)))
    explanation = explain.explain(model, rows)
    seconds = read_seconds(dataset) | training["seconds"]
    seconds["training"] -= seconds.get("waiting_for_data", 0)
    seconds["explaining_the_model"] = time.perf_counter() - started

    split = "test" if "test" in metrics else "valid"
    headline = metrics_by_split(metrics)[split]
    charts = rendering.learning_curves(training, metrics["best_epoch"])
    charts.append(rendering.calibration_chart(headline["calibration_curve"]))
    task_charts = {
        name: rendering.calibration_chart(task["calibration_curve"])
        for name, task in headline.get("tasks", {}).items()
        if task.get("calibration_curve")
    }
    versions_chart = None
    if retraining:
        earlier = [version.gate for version in retraining.versions]
        versions_chart = rendering.versions_chart([*earlier, retraining.gate])

    page = rendering.template("page.html").render(
        ranking_titles=ranking_titles,
        config=model.config,
        output=redact(output),
        dataset=dataset,
        metrics=metrics,
        split=split,
        training=training,
        learned=explanation,
        rounding=model.bundle.rounding,
        aggregated=explain.aggregated_features(model),
        spent=seconds,
        plots=charts,
        task_plots=task_charts,
        versions_plot=versions_chart,
        retraining=retraining,
        rejects=read_rejects(dataset, REJECTS_SHOWN),
    )
    storage.write_text(folder.report_url, page)
    return folder.report_url


def _validation_sample(dataset: StoredDataset, size: int) -> pa.RecordBatch:
    """Returns the first validation rows, which are a random sample as the shards are shuffled."""
    split, blocks = dataset.splits["valid"], list[pa.RecordBatch]()
    for shard in split.shards:
        reader = ShardReader(dataset.url, shard)
        for number in range(-(-shard.rows // split.block_rows)):
            blocks.append(reader.block(number))
            if sum(map(len, blocks)) >= size:
                return pa.concat_batches(blocks).slice(0, size)
    return pa.concat_batches(blocks)
