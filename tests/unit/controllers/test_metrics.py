"""The gauges that sum over workloads."""

from prometheus_client import CollectorRegistry

from webhook.api.meta import ObjectRef
from webhook.controllers.metrics import WorkloadGauge


def collect_values(gauge):
    return {sample.labels.get("namespace"): sample.value for family in gauge.collect() for sample in family.samples}


def test_workload_gauge_sums_by_namespace_only_when_enabled():
    gauge = WorkloadGauge("pods_missed", "", CollectorRegistry())
    for namespace, name, count in (("shop", "web", 2), ("shop", "db", 1), ("blog", "web", 1), ("blog", "web", 0)):
        gauge.set_count(ObjectRef("Deployment", namespace, name), count)
    assert collect_values(gauge) == {None: 3}
    gauge.has_namespace_label = lambda: True
    assert collect_values(gauge) == {"shop": 3}
    gauge.clear()
    assert collect_values(gauge) == {None: 0}


def test_workload_gauge_reports_only_transition_to_positive_count():
    gauge, ref = WorkloadGauge("pods_missed", "", CollectorRegistry()), ObjectRef("Deployment", "shop", "web")
    assert [gauge.set_count(ref, count) for count in (0, 1, 2, 0, 1)] == [False, True, False, False, True]
