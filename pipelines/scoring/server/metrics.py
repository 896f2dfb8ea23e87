"""The server's Prometheus metrics, which add up the statistics of all its processes."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from prometheus_client import ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from xdeepfm.pipelines.artifacts.bundle import Histogram
from xdeepfm.pipelines.evaluation.drift import FEWEST_ROWS, stability_index
from xdeepfm.pipelines.features.kinds.base import Counts
from xdeepfm.pipelines.scoring.server.served_model import SCORES, ModelState
from xdeepfm.pipelines.scoring.server.statistics import Statistics

LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
DIFFERENCE_BUCKETS = (0.00001, 0.0001, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5)
# By name, after `xdeepfm_`: the labels, and the description.
_COUNTERS = {
    "requests": (["route", "status"], "Requests answered."),
    "log_requests": (["outcome"], "Requests chosen for the log: written, dropped or failed."),
    "log_rows": ([], "Rows written to the request log."),
    "shadow_requests": (["outcome"], "Requests chosen for the shadow: scored, dropped or failed."),
    "shadow_probability": (["model"], "The sum of the probabilities of rows that both scored."),
    "shadow_rankings": (["first"], "Rankings by whether the shadow's first is the same or other."),
}
_HISTOGRAMS = {
    "request_seconds": (["route"], "The latency of requests with status 200.", LATENCY_BUCKETS),
    "shadow_difference": ([], "How far the shadow's probability is off.", DIFFERENCE_BUCKETS),
}
_FEATURE_COUNTERS = {
    "rows": "Rows encoded for the feature. A context counts as one row.",
    "missing": "Rows in which the feature has no value.",
    "values": "Values of the feature in the encoded rows.",
    "unknown": "Values of the feature that are not in its vocabulary.",
}
_GAUGES = {
    "requests_in_flight": ([], "Requests that are being read, queued or scored."),
    "serving_load_failing": ([], "1 while the current model or its newest lookups fail to load."),
    "serving_info": (["version"], "The model in use."),
    "serving_model_timestamp_seconds": ([], "The start of its period, or else its export's time."),
    "shadow_load_failing": ([], "1 while the shadow or its newest lookups fail to load."),
    "shadow_info": (["version"], "The shadow model."),
    "lookup_timestamp_seconds": (
        ["lookup"],
        "The time up to which a join or aggregate is complete.",
    ),
    "lookup_refresh_seconds": (["lookup"], "How often it should be refreshed."),
    "feature_unknown_rate": (
        ["feature", "version"],
        "The share of the feature's values in requests that are not in its vocabulary.",
    ),
    "feature_unknown_rate_in_training": (
        ["feature", "version"],
        "The share of the feature's values in the training rows that are not in its vocabulary.",
    ),
    "feature_drift": (["feature", "version"], "A numeric feature's population stability index."),
    "feature_shift": (["feature", "version"], "The change in its mean, in standard deviations."),
    "score_drift": (["version"], "The population stability index of recent probabilities."),
    "score_mean": (["version"], "The mean of recent probabilities."),
    "score_mean_in_training": (["version"], "The mean probability of validation rows."),
}
Gauge = tuple[str, Sequence[str], float]  # a name, the labels' values, and the value


class Metrics(Collector):
    def __init__(self, processes: Sequence[Statistics]) -> None:
        self._processes = processes
        self._served = [each.model for each in processes if each.model and not each.is_shadow]
        self._by_version: dict[str, list[ModelState]] = {}  # two, while the workers switch
        for model in self._served:
            self._by_version.setdefault(model.version, []).append(model)

    def collect(self) -> Iterator[Metric]:
        gauges = {
            name: GaugeMetricFamily(f"xdeepfm_{name}", description, labels=labels)
            for name, (labels, description) in _GAUGES.items()
        }
        for name, values, value in self._gauges():
            gauges[name].add_metric(values, value)
        others = self._counters(), self._histograms(), self._model_counters(), self._of_processes()
        return (each for each in itertools.chain(gauges.values(), *others) if each.samples)

    def _counters(self) -> Iterator[Metric]:
        counts = Counter[tuple[str, ...]]()
        for each in self._processes:
            counts.update(each.counts)
        for name, (labels, description) in _COUNTERS.items():
            family = CounterMetricFamily(f"xdeepfm_{name}", description, labels=labels)
            for key in sorted(key for key in counts if key[0] == name):
                family.add_metric(key[1:], counts[key])
            yield family

    def _histograms(self) -> Iterator[Metric]:
        found = [each.histograms for each in self._processes]
        for name, (labels, description, buckets) in _HISTOGRAMS.items():
            family = HistogramMetricFamily(f"xdeepfm_{name}", description, labels=labels)
            bounds = list(map(floatToGoString, [*buckets, np.inf]))
            for key in sorted({key for own in found for key in own if key[0] == name}):
                *counts, total = np.sum([own[key] for own in found if key in own], 0).tolist()
                cumulative = list(zip(bounds, itertools.accumulate(counts), strict=True))
                family.add_metric(key[1:], cumulative, total)
            yield family

    def _model_counters(self) -> Iterator[Metric]:
        """Yields the counts that restart with each version."""
        by_version = {version: _feature_counts(own) for version, own in self._by_version.items()}
        for key, description in _FEATURE_COUNTERS.items():
            labels = ["feature", "version"]
            family = CounterMetricFamily(f"xdeepfm_feature_{key}", description, labels=labels)
            for version, by_feature in by_version.items():
                for name, counts in by_feature.items():
                    family.add_metric([name, version], getattr(counts, key))
            yield family
        if any(model.lookups for model in self._served):
            yield CounterMetricFamily(
                "xdeepfm_lookup_load_failures",
                "Failed attempts to open newer lookups, since this version was loaded.",
                sum(model.lookup_failures for model in self._served),
            )

    def _gauges(self) -> Iterator[Gauge]:
        yield "requests_in_flight", [], sum(each.in_flight for each in self._processes)
        for role, is_shadow in (("serving", False), ("shadow", True)):
            own = [each for each in self._processes if each.is_shadow == is_shadow]
            if failing := [
                each.is_load_failing for each in own if each.is_load_failing is not None
            ]:
                yield f"{role}_load_failing", [], any(failing)
            for version in sorted({each.model.version for each in own if each.model}):
                yield f"{role}_info", [version], 1
        if self._served:
            yield "serving_model_timestamp_seconds", [], min(each.time for each in self._served)
        for name in sorted({name for model in self._served for name in model.lookups}):
            until, period = min(own.lookups[name] for own in self._served if name in own.lookups)
            yield "lookup_timestamp_seconds", [name], until
            if period:
                yield "lookup_refresh_seconds", [name], period
        for version, models in self._by_version.items():
            for name, counts in _feature_counts(models).items():
                labels = name, version
                yield "feature_unknown_rate", labels, counts.unknown / max(1, counts.values)
                yield "feature_unknown_rate_in_training", labels, models[0].unknown_rates[name]
            for name, reference in models[0].reference.items():
                recent = np.sum([model.recent[name] for model in models], 0)
                yield from _drift(name, version, recent, reference)

    def _of_processes(self) -> Iterable[Metric]:
        """Adds up the usual `process_` metrics. Memory that processes share counts in each."""
        merged: dict[str, Metric] = {}
        for each in self._processes:
            for family in ProcessCollector(pid=each.pid.__int__, registry=None).collect():
                if (first := merged.setdefault(family.name, family)) is not family:
                    combine: Callable[..., float] = min if "start_time" in family.name else sum
                    value = combine([first.samples[0].value, family.samples[0].value])
                    first.samples[0] = first.samples[0]._replace(value=value)
        return merged.values()


def _feature_counts(models: Sequence[ModelState]) -> dict[str, Counts]:
    totals = {name: dataclasses.replace(counts) for name, counts in models[0].counts.items()}
    for model in models[1:]:
        for name, counts in model.counts.items():
            totals[name].add(counts)
    return totals


def _drift(name: str, version: str, recent: np.ndarray, reference: Histogram) -> Iterator[Gauge]:
    counts, total = recent[:-1], recent[-1]
    if name == SCORES:
        yield "score_mean_in_training", [version], reference["mean"]
    if counts.sum() < FEWEST_ROWS:
        return
    index, present = stability_index(counts, reference), counts[1:].sum()
    mean = total / present if present else np.nan
    if name == SCORES:
        yield from (("score_drift", [version], index), ("score_mean", [version], mean))
    else:
        yield "feature_drift", [name, version], index
        yield "feature_shift", [name, version], mean - reference["mean"]
