"""Prometheus metrics. No label takes its value from a request, so the number of series is fixed."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Gauge, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

ENDPOINTS = ("mutate", "validate")
OUTCOME_DENIED = "refused"
OUTCOMES = ("unchanged", "changed", "observed", OUTCOME_DENIED, "bad_request", "error")
_DURATION_BUCKETS_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5)


class ServerMetrics(Collector):
    """Per-review metrics are plain integers, because prometheus_client's types acquire a lock on every update."""

    def __init__(self) -> None:
        self.review_counts = {(endpoint, outcome): 0 for endpoint in ENDPOINTS for outcome in OUTCOMES}
        self.decision_counts: defaultdict[tuple[str, str], int] = defaultdict(int)
        # Initialize the series, or an alert on increase() would miss the first increment.
        self.decision_counts["spread", "dropped"] = 0
        self._duration_bucket_counts = {endpoint: [0] * (len(_DURATION_BUCKETS_SECONDS) + 1) for endpoint in ENDPOINTS}
        self._duration_sums = dict.fromkeys(ENDPOINTS, 0.0)
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def create_gauge(self, name: str, documentation: str, *labels: str) -> Gauge:
        return Gauge(f"podwright_{name}", documentation, labels, registry=self.registry)

    def record_review(self, endpoint: str, outcome: str, duration_seconds: float) -> None:
        self.review_counts[endpoint, outcome] += 1
        self._duration_bucket_counts[endpoint][bisect_left(_DURATION_BUCKETS_SECONDS, duration_seconds)] += 1
        self._duration_sums[endpoint] += duration_seconds

    def collect(self) -> Iterator[Metric]:
        for name, documentation, label, counts in (
            ("podwright_reviews", "Admission reviews handled.", "endpoint", self.review_counts),
            ("podwright_decisions", "Outcomes of each rule, counted once per review.", "rule", self.decision_counts),
        ):
            counter = CounterMetricFamily(name, documentation, labels=[label, "outcome"])
            for labels, count in counts.items():
                counter.add_metric(labels, count)
            yield counter
        histogram = HistogramMetricFamily(
            "podwright_review_duration_seconds", "Time from a complete request to its response.", labels=["endpoint"]
        )
        for endpoint, bucket_counts in self._duration_bucket_counts.items():
            buckets = list(zip([*map(str, _DURATION_BUCKETS_SECONDS), "+Inf"], accumulate(bucket_counts), strict=True))
            histogram.add_metric([endpoint], buckets, self._duration_sums[endpoint])
        yield histogram
