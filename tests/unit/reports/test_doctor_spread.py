"""Tests of the `spread` check of `doctor`, for clusters that would each need their own control plane."""

import asyncio

import pytest

from tests.support.admission import build_resolver, build_snapshot
from webhook.api.selectors import ZONE_LABEL
from webhook.reports.doctor.context import CheckContext, CheckResult
from webhook.reports.doctor.spread import check_spread
from webhook.reports.model import ignore_progress
from webhook.reports.state import ClusterState
from webhook.sandbox.builders import RACK_LABEL, build_node

ZONAL_NODES = [build_node(zone, {ZONE_LABEL: zone}) for zone in "ab"]


def list_finding_ids(nodes, **config):
    state, check = ClusterState(build_snapshot(*nodes)), CheckResult("spread")
    context = CheckContext(None, state, build_resolver(**config), None, {}, None, ignore_progress)
    asyncio.run(check_spread(context, check))
    return [finding.id for finding in check.findings]


@pytest.mark.parametrize(
    ("taint_key", "expected_ids"),
    [
        ("node-role.kubernetes.io/control-plane", []),
        ("node.kubernetes.io/unschedulable", ["doctor/label-missing"]),
        (None, ["doctor/label-missing"]),
    ],
)
def test_check_spread_ignores_unlabelled_node_when_permanently_tainted(taint_key, expected_ids):
    taints = [{"key": taint_key, "effect": "NoSchedule"}] if taint_key else []
    assert list_finding_ids([*ZONAL_NODES, build_node("unlabelled", taints=taints)]) == expected_ids


def test_check_spread_reports_unlabelled_node_of_dedicated_pool():
    node = build_node("db", {"pool": "db"}, taints=[{"key": "pool", "value": "db", "effect": "NoSchedule"}])
    hosts = {"dedicated": [{"label": "pool", "value": "db", "namespaces": ["shop"]}]}
    assert list_finding_ids([*ZONAL_NODES, node], hosts=hosts) == ["doctor/label-missing"]


@pytest.mark.parametrize(
    ("key", "expected_ids"),
    [
        ("karpenter.sh/capacity-type", []),
        ("node.kubernetes.io/instance-type", []),
        (RACK_LABEL, ["doctor/name-reused"]),
    ],
)
def test_check_spread_requires_unique_values_only_for_location_keys(key, expected_ids):
    nodes = [build_node(zone + value, {ZONE_LABEL: zone, key: value}) for zone in "ab" for value in "12"]
    levels = [{"topologyKey": ZONE_LABEL}, {"topologyKey": key}]
    assert list_finding_ids(nodes, spread={"levels": levels}) == expected_ids
