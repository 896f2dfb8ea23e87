"""The server's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from xdeepfm.configs.durations import SECOND
from xdeepfm.pipelines.lookups.online import ModelLookups
from xdeepfm.pipelines.scoring.server.reloading import CurrentModel, ServedModel

LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_FEATURE_COUNTERS = {
    "rows": "Rows encoded for the feature. A context counts as one row.",
    "missing": "Rows in which the feature has no value.",
    "values": "Values of the feature in the encoded rows.",
    "unknown": "Values of the feature that are not in its vocabulary.",
}


class Metrics:
    def __init__(self, current: CurrentModel) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "xdeepfm_requests", "Requests answered.", ["route", "status"], registry=registry
        )
        self.seconds = Histogram(
            "xdeepfm_request_seconds",
            "The latency of requests that were answered with status 200.",
            ["route"],
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
        self.in_flight = Gauge(
            "xdeepfm_requests_in_flight",
            "Requests that are being read, queued or scored.",
            registry=registry,
        )
        registry.register(_ModelCollector(current))
        ProcessCollector(registry=registry)


class _ModelCollector(Collector):
    """Reads the metrics of whichever model is being served at the time of each scrape."""

    def __init__(self, current: CurrentModel) -> None:
        self._current = current

    def collect(self) -> Iterator[Metric]:
        model, problem = self._current.model, self._current.problem
        problem = problem or (model.predictor.lookups.reload_error if model else None)
        yield GaugeMetricFamily(
            "xdeepfm_serving_load_failing",
            "1 while the current model or its newest lookups fail to load.",
            int(problem is not None),
        )
        if model is None:
            return
        info = GaugeMetricFamily("xdeepfm_serving_info", "The model in use.", labels=["version"])
        info.add_metric([model.version], 1)
        yield info
        yield from _lookup_metrics(model.predictor.lookups)
        yield from _feature_metrics(model)


def _lookup_metrics(lookups: ModelLookups) -> Iterator[Metric]:
    if not (opened := lookups.opened):
        return
    times = GaugeMetricFamily(
        "xdeepfm_lookup_timestamp_seconds",
        "The time up to which each join or aggregate is complete.",
        labels=["lookup"],
    )
    for lookup in lookups.plan.lookups:
        until = opened.stored.entries[lookup.fingerprint].until
        times.add_metric([lookup.setting], until / SECOND)
    yield times
    yield CounterMetricFamily(
        "xdeepfm_lookup_load_failures",
        "Failed attempts to open newer lookups, since this version was loaded.",
        lookups.reload_failures,
    )


def _feature_metrics(model: ServedModel) -> Iterator[Metric]:
    """Yields each feature's counts and unknown rates, which restart with each version."""
    by_feature, fields = model.feature_counts(), model.predictor.bundle.fields
    labels = ["feature", "version"]
    for key, description in _FEATURE_COUNTERS.items():
        counter = CounterMetricFamily(f"xdeepfm_feature_{key}", description, labels=labels)
        for name, counts in by_feature.items():
            counter.add_metric([name, model.version], getattr(counts, key))
        yield counter
    in_serving = GaugeMetricFamily(
        "xdeepfm_feature_unknown_rate",
        "The share of the feature's values in requests that are not in its vocabulary.",
        labels=labels,
    )
    in_training = GaugeMetricFamily(
        "xdeepfm_feature_unknown_rate_in_training",
        "The share of the feature's values in the training rows that are not in its vocabulary.",
        labels=labels,
    )
    for name, counts in by_feature.items():
        in_serving.add_metric([name, model.version], counts.unknown / max(1, counts.values))
        in_training.add_metric([name, model.version], fields[name].unknown_rate["train"])
    yield from (in_serving, in_training)
