"""What the server tells Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from xdeepfm.configs.durations import SECOND
from xdeepfm.pipelines.scoring.server.current import CurrentModel, ServedModel

BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_COUNTS = {
    "rows": "Rows encoded. A context is one row.",
    "missing": "Those of them with no value.",
    "values": "Values in those rows.",
    "unknown": "Those of them that the vocabulary lacks.",
}


class Metrics:
    def __init__(self, current: CurrentModel) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "xdeepfm_requests", "Requests answered.", ["route", "status"], registry=registry
        )
        self.seconds = Histogram(
            "xdeepfm_request_seconds",
            "The time to answer with status 200.",
            ["route"],
            buckets=BUCKETS,
            registry=registry,
        )
        self.in_flight = Gauge(
            "xdeepfm_requests_in_flight", "Being read, queued or scored.", registry=registry
        )
        registry.register(_ModelMetrics(current))
        ProcessCollector(registry=registry)


class _ModelMetrics(Collector):
    def __init__(self, current: CurrentModel) -> None:
        self._current = current

    def collect(self) -> Iterator[Metric]:
        model, problem = self._current.model, self._current.problem
        problem = problem or (model.opened.lookups.problem if model else None)
        about = "1 while the current model or its newest lookups do not load."
        yield GaugeMetricFamily("xdeepfm_serving_load_failing", about, int(problem is not None))
        if model is None:
            return
        info = GaugeMetricFamily("xdeepfm_serving_info", "The model in use.", labels=["version"])
        info.add_metric([model.version], 1)
        yield info
        if lookups := model.opened.lookups.opened:
            about = "Up to when each join or aggregate is complete."
            times = GaugeMetricFamily("xdeepfm_lookup_timestamp_seconds", about, labels=["lookup"])
            for lookup in model.opened.lookups.plan.lookups:
                until = lookups.stored.entries[lookup.fingerprint].until
                times.add_metric([lookup.setting], until / SECOND)
            yield times
            about = "Attempts to open newer lookups that failed, since this version was loaded."
            failures = model.opened.lookups.failures
            yield CounterMetricFamily("xdeepfm_lookup_load_failures", about, failures)
        yield from _of_features(model)


def _of_features(model: ServedModel) -> Iterator[Metric]:
    """They start anew with each version."""
    counts, fields, labels = model.counts(), model.opened.bundle.fields, ["feature", "version"]
    for key, about in _COUNTS.items():
        counter = CounterMetricFamily(f"xdeepfm_feature_{key}", about, labels=labels)
        for name, own in counts.items():
            counter.add_metric([name, model.version], getattr(own, key))
        yield counter
    rates = {
        "unknown_rate": {name: own.unknown / max(1, own.values) for name, own in counts.items()},
        "unknown_rate_in_training": {name: fields[name].unknown_rate["train"] for name in counts},
    }
    for key, own_rates in rates.items():
        about = "The share of values that the vocabulary lacks."
        gauge = GaugeMetricFamily(f"xdeepfm_feature_{key}", about, labels=labels)
        for name, rate in own_rates.items():
            gauge.add_metric([name, model.version], rate)
        yield gauge
