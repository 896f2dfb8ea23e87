"""Writes report.html from what a run has stored, by filling in page.html."""

import time
from dataclasses import dataclass

from xdeepfm.configs.secrets import redact
from xdeepfm.configs.tasks import PROBABILITY
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.dataset_files import read_rejects, read_seconds
from xdeepfm.pipelines.artifacts.results import Verdict, metrics_by_split
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.artifacts.versions import Plan, Version
from xdeepfm.pipelines.evaluation.diagnosis import MAX_CALIBRATION_FACTOR
from xdeepfm.pipelines.evaluation.importance import LoadedModel
from xdeepfm.pipelines.evaluation.orders import ORDER_TITLES
from xdeepfm.pipelines.evaluation.ranking import ranking_titles
from xdeepfm.pipelines.evaluation.report import learned, rendering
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
    model: LoadedModel,
    retraining: GateSection | None = None,
) -> str | None:
    """Writes the report, adds the importance to metrics.json, and returns the report's URL.

    Returns None if the model's training is unfinished.
    """
    folder, source = RunFolder(output), model.bundle.source
    metrics, training = folder.read_metrics(source["run"]), folder.read_training(source["run"])
    if not (metrics and training and metrics["best_step"] == source["step"]):
        ownership.remove(output, owned.REPORT)  # it would describe another model
        return None

    started = time.perf_counter()
    reliance = learned.measure_reliance(model, dataset)
    if folder.read_metrics(source["run"]) == metrics:  # or else another job has trained on since
        folder.write_metrics(metrics | {"importance": reliance.importance}, source["run"])
    seconds = read_seconds(dataset) | training["seconds"]
    seconds["training"] -= seconds.get("waiting_for_data", 0)
    seconds["measuring_importance"] = time.perf_counter() - started

    split = "test" if "test" in metrics else "valid"
    headline = metrics_by_split(metrics)[split]
    charts = rendering.learning_curves(training, metrics["best_epoch"])
    charts.append(rendering.calibration_chart(headline["calibration_curve"]))
    task_charts = {
        name: rendering.calibration_chart(task["calibration_curve"])
        for name, task in headline.get("tasks", {}).items()
        if task.get("calibration_curve")
    }
    positions = model.position_effects()
    versions_chart = None
    if retraining:
        earlier = [version.gate for version in retraining.versions]
        versions_chart = rendering.versions_chart([*earlier, retraining.gate])

    page = rendering.template("page.html").render(
        ranking_titles=ranking_titles,
        order_titles=ORDER_TITLES,
        config=model.config,
        output=redact(output),
        dataset=dataset,
        metrics=metrics,
        split=split,
        training=training,
        learned=reliance,
        rounding=model.bundle.rounding,
        aggregated=learned.aggregated_features(model),
        spent=seconds,
        plots=charts,
        task_plots=task_charts,
        positions=positions,
        position_plot=rendering.position_chart(
            {each["name"]: (each["learned"][PROBABILITY], each["observed"]) for each in positions}
        ),
        blend_plots=rendering.blend_charts(metrics["blend"]) if "blend" in metrics else {},
        calibration_limit=MAX_CALIBRATION_FACTOR,
        colours=rendering.TASK_COLOURS,
        versions_plot=versions_chart,
        retraining=retraining,
        rejects=read_rejects(dataset, REJECTS_SHOWN),
    )
    storage.write_text(folder.report_url, page)
    return folder.report_url
