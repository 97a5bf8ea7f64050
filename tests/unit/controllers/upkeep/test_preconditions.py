import asyncio

import pytest

from tests.support.admission import build_resolver, build_snapshot
from tests.support.fake_client import FakeApiClient
from tests.support.placement import build_workload_on_nodes
from webhook.admission.unmutated_pods import find_unmutated_pods
from webhook.api.meta import ObjectRef
from webhook.controllers.upkeep.preconditions import check_autoscalers, check_disruption_budgets, filter_repairable_pods
from webhook.placement.moves import MoveSkippedError
from webhook.sandbox.builders import build_manifest, build_priority_class, build_workload

DEPLOYMENT = ObjectRef("Deployment", "shop", "web")
SELECTOR = {"selector": {"matchLabels": {"app": "web"}}}


def find_skip_reason(check):
    try:
        asyncio.run(check)
    except MoveSkippedError as error:
        return str(error)
    return None


def build_metric(metric_type, target_type, target, current, **source):
    """Return the spec and the status of a metric."""
    field, unit = (name[0].lower() + name[1:] for name in (metric_type, target_type))
    unit = unit.replace("utilization", "averageUtilization")
    return (
        {"type": metric_type, field: source | {"target": {"type": target_type, unit: target}}},
        {"type": metric_type, field: source | {"current": {"averageValue": "1Gi", unit: current}}},
    )


def build_utilization_metric(resource, utilization, metric_type="Resource"):
    return build_metric(metric_type, "Utilization", 70, utilization, name=resource)


def put_autoscaler(server, *metrics, target_name="web", max_replicas=20):
    spec = {
        "scaleTargetRef": {"kind": "Deployment", "name": target_name},
        "maxReplicas": max_replicas,
        "metrics": [metric for metric, _ in metrics],
    }
    status = {"currentMetrics": [status for _, status in metrics]}
    server.put_object(build_manifest("HorizontalPodAutoscaler", "hpa", "shop", spec=spec, status=status))


@pytest.mark.parametrize(
    ("spec", "is_skipped"),
    [
        (SELECTOR | {"maxUnavailable": 0}, True),
        (SELECTOR | {"maxUnavailable": "0%"}, True),
        (SELECTOR | {"minAvailable": "100%"}, True),
        ({"selector": {}, "maxUnavailable": 0}, True),
        (SELECTOR | {"maxUnavailable": 1}, False),
        (SELECTOR | {"minAvailable": 1}, False),
        ({"selector": {"matchLabels": {"app": "db"}}, "maxUnavailable": 0}, False),
        ({"maxUnavailable": 0}, False),
    ],
    ids=str,
)
def test_check_disruption_budgets_skips_only_when_budget_allows_no_disruption(server, spec, is_skipped):
    server.put_object(build_manifest("PodDisruptionBudget", "budget", "shop", spec=spec))
    reason = find_skip_reason(check_disruption_budgets(FakeApiClient(server), "shop", {"app": "web"}))
    assert reason == ('PodDisruptionBudget "budget" allows no disruption' if is_skipped else None)


@pytest.mark.parametrize(
    ("metric", "replica_count", "is_skipped"),
    [
        (build_utilization_metric("memory", 60), 3, True),
        (build_utilization_metric("memory", 53), 3, True),
        (build_utilization_metric("memory", 52), 3, False),
        (build_utilization_metric("memory", 60, "ContainerResource"), 3, True),
        # From nine replicas, a ratio that would add one is within the autoscaler's tolerance.
        (build_utilization_metric("memory", 69), 9, False),
        (build_utilization_metric("cpu", 69), 3, False),
        (build_metric("Resource", "AverageValue", "1Gi", "900Mi", name="memory"), 3, True),
        (build_metric("External", "Value", "100", "80"), 3, True),
        (build_metric("External", "AverageValue", "100", "80"), 3, False),
    ],
)
def test_check_autoscalers_skips_only_when_extra_pod_adds_replica(server, metric, replica_count, is_skipped):
    unavailable_metric = (build_utilization_metric("memory", 0)[0], {"type": ""})
    put_autoscaler(server, unavailable_metric, metric)
    reason = find_skip_reason(check_autoscalers(FakeApiClient(server), DEPLOYMENT, replica_count))
    assert reason == ('HorizontalPodAutoscaler "hpa" would count the standby and add a replica' if is_skipped else None)


@pytest.mark.parametrize("fields", [{"target_name": "db"}, {"max_replicas": 3}], ids=str)
def test_check_autoscalers_ignores_autoscaler_that_cannot_scale_deployment_up(server, fields):
    put_autoscaler(server, build_utilization_metric("memory", 60), **fields)
    assert find_skip_reason(check_autoscalers(FakeApiClient(server), DEPLOYMENT, 3)) is None


@pytest.mark.parametrize(("template_labels", "is_repairable"), [({"role": "primary"}, True), ({}, False)])
def test_filter_repairable_pods_omits_pod_that_was_labelled_after_admission(server, template_labels, is_repairable):
    snapshot = build_snapshot(build_priority_class("high", 1000))
    override = {"podSelector": {"matchLabels": {"role": "primary"}}, "priority": {"default": "high"}}
    resolver = build_resolver(overrides=[override])
    pods = build_workload_on_nodes(
        "a11", kind="StatefulSet", labels={"role": "primary"}, priority=0, preemptionPolicy="PreemptLowerPriority"
    ).pods
    assert find_unmutated_pods(pods, snapshot, resolver) == {"web-0": {"priority"}}
    server.put_object(build_workload("StatefulSet", "web", "shop", labels=template_labels))
    repairable_pods = asyncio.run(filter_repairable_pods(FakeApiClient(server), pods, snapshot, resolver))
    assert repairable_pods == (pods if is_repairable else [])
