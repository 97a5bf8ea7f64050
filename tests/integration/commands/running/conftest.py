import pytest

from tests.support.audit_config import AUDIT_CONFIG
from tests.support.wait import wait_until
from webhook.api.selectors import ZONE_LABEL
from webhook.sandbox import builders


@pytest.fixture(scope="module")
def cluster(scheduled_cluster):
    cluster = scheduled_cluster
    taint = {"key": "example.com/for", "value": "db", "effect": "NoSchedule"}
    cluster.api.create(builders.build_node("db", {ZONE_LABEL: "c", "example.com/for": "db"}, taints=[taint]))
    for name, zone in (("n1", "a"), ("n2", "b"), ("n3", "c")):
        cluster.api.create(builders.build_node(name, {ZONE_LABEL: zone}, cpu="64", memory="256Gi"))
    cluster.api.create(builders.build_priority_class("standard", 100))
    cluster.configure(**AUDIT_CONFIG)
    wait_until(lambda: cluster.dry_run_pod("default")["spec"]["priority"] == 100)
    return cluster


@pytest.fixture
def namespace(cluster):
    cluster.configure(**AUDIT_CONFIG)
    return cluster.create_namespace()
