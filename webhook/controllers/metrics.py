"""The controllers' metrics. No label identifies a workload, and a namespace only with `metrics.namespaceLabel`."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from webhook.api.meta import ObjectRef


class WorkloadGauge(Collector):
    """A gauge that sums one count per workload at each scrape, in total or by namespace."""

    def __init__(self, name: str, description: str, registry: CollectorRegistry) -> None:
        self._name, self._description = f"podwright_{name}", description
        self._counts: dict[ObjectRef, int] = {}
        # Called at each scrape, since a config reload may change the result.
        self.has_namespace_label: Callable[[], bool] = bool
        registry.register(self)

    def set_count(self, workload: ObjectRef, count: int) -> bool:
        """Set the count of `workload`, and return True if it has just become positive."""
        previous_count = self._counts.pop(workload, 0)
        if count:
            self._counts[workload] = count
        return bool(count) and not previous_count

    def clear(self) -> None:
        self._counts.clear()

    def collect(self) -> Iterator[GaugeMetricFamily]:
        if not self._counts or not self.has_namespace_label():
            yield GaugeMetricFamily(self._name, self._description, sum(self._counts.values()))
            return
        totals: defaultdict[str, int] = defaultdict(int)
        for workload, count in self._counts.items():
            totals[workload.namespace] += count
        family = GaugeMetricFamily(self._name, self._description, labels=["namespace"])
        for namespace, total in sorted(totals.items()):
            family.add_metric([namespace], total)
        yield family


class ControllerMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def create_gauge(name: str, description: str, *labels: str) -> Gauge:
            return Gauge(f"podwright_{name}", description, labels, registry=registry)

        def create_counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"podwright_{name}", description, labels, registry=registry)

        self.errors = create_counter("controller_errors", "Failed reconciles and starts of a controller.", "controller")
        self.queue_length = create_gauge("controller_queue_length", "Keys in a controller's work queue.", "controller")
        self.missing_permissions = create_gauge(
            "controller_lacks_rights", "1 while a controller is missing RBAC permissions.", "controller"
        )
        self.nodes_over_limit = create_gauge(
            "nodes_over_limit", "Nodes whose pods request more than hosts.limits allows."
        )
        self.skewed_workloads = WorkloadGauge(
            "workloads_skewed", "Workloads with too many replicas in one domain.", registry
        )
        self.at_risk_workloads = WorkloadGauge(
            "workloads_at_risk", "Workloads that lose every replica or their quorum with one domain.", registry
        )
        self.unmutated_pods = WorkloadGauge("pods_missed", "Pods without a mutation that a rule would apply.", registry)
        self.moves = create_counter("moves", "Moves that were completed or rolled back.", "outcome")
        for outcome in ("done", "undone"):
            self.moves.labels(outcome)
