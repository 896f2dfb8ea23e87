"""Gathers what a run has stored, and fills in page.html."""

import time

import pyarrow as pa

from xdeepfm.configs.schema import RANKING_METRICS
from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import layouts
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.dataset_files import read_rejects, read_seconds
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.evaluation.ranking import metric_name
from xdeepfm.pipelines.evaluation.report import charts, explain
from xdeepfm.pipelines.evaluation.report.templates import template
from xdeepfm.pipelines.scoring.predictor import Predictor
from xdeepfm.pipelines.storage import Json, ownership
from xdeepfm.pipelines.training.data.loader import Loader

REJECTS_SHOWN = 10


def write_report(
    output: str, dataset: StoredDataset, model: Predictor, retraining: Json | None = None
) -> str | None:
    """Returns its URL, or None if the model's training has not finished.

    `retraining` has the attempt's `plan`, the `gate`'s verdict and the earlier `versions`.
    """
    folder, source = RunFolder(output), model.bundle.source
    metrics, training = folder.read_metrics(source["run"]), folder.read_training(source["run"])
    if not (metrics and training and metrics["best_step"] == source["step"]):
        ownership.remove(output, layouts.REPORT)  # it would describe another model
        return None

    started = time.perf_counter()
    learned = explain.explain(model, _sample(dataset))
    spent = read_seconds(dataset) | training["seconds"]
    spent["training"] -= spent.get("waiting_for_data", 0)
    spent["explaining_the_model"] = time.perf_counter() - started

    split = "test" if "test" in metrics else "valid"
    plots = charts.learning(training, metrics["best_epoch"])
    plots.append(charts.calibration(metrics[split]["calibration_curve"]))
    if retraining:
        gates = [version.gate for version in retraining["versions"].values()]
        retraining = retraining | {"plot": charts.versions([*gates, retraining["gate"]])}
    page = template("page.html").render(
        ranking_names=_ranking_names,
        config=model.config,
        output=redact(output),
        dataset=dataset,
        metrics=metrics,
        split=split,
        training=training,
        learned=learned,
        rounding=model.bundle.rounding,
        aggregated=explain.aggregated_features(model),
        spent=spent,
        plots=plots,
        task_plots={
            name: charts.calibration(own["calibration_curve"])
            for name, own in metrics[split].get("tasks", {}).items()
            if own.get("calibration_curve")
        },
        retraining=retraining,
        rejects=read_rejects(dataset, REJECTS_SHOWN),
    )
    storage.write_text(folder.report_url, page)
    return folder.report_url


def _sample(dataset: StoredDataset) -> pa.RecordBatch:
    """The shards are shuffled, so any rows of them are a random sample."""
    size = explain.sample_size(len(dataset.fields))
    return next(Loader(dataset.url, dataset.splits["valid"], size).read()).table


def _ranking_names(metrics: Json) -> dict[str, str]:
    """Of the ranking metrics that these have."""
    top_k = metrics.get("top_k", 0)
    return {key: metric_name(key, top_k) for key in RANKING_METRICS if key in metrics}
