"""Every rule is applied while the API server restarts, fails over, expires resource versions, is slow or throttles."""

import copy
import http.client
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.admission import add_managed_fields, build_review
from tests.support.background import create_pods_in_background
from tests.support.fault_proxy import FaultInjectingProxy
from tests.support.tcp_proxy import TcpProxy
from tests.support.wait import wait_until
from tests.support.webhook_cluster import WebhookCluster, generate_name, get_applied_annotation
from webhook.api.pod_templates import build_pod_from_manifest
from webhook.api.selectors import ZONE_LABEL
from webhook.sandbox import builders
from webhook.sandbox.builders import build_container
from webhook.sandbox.client import SandboxClient
from webhook.sandbox.processes import allocate_port

CONFIG = {
    "priority": {"default": "standard"},
    "limits": {"defaults": {"requests": {"memory": "64Mi"}}},
    "hosts": {"dedicated": [{"label": "pool", "value": "db", "requirePodLabels": {"tier": "db"}, "confine": True}]},
    "overrides": [{"namespaceSelector": {"matchLabels": {"plan": "gold"}}, "priority": {"default": "gold"}}],
}
ALL_RULES_ANNOTATION = (
    "priority: overrides[0].priority.default; limits: limits.repair; limits: limits.defaults; "
    "dedicated: hosts.dedicated[0]; spread: spread.levels"
)


@contextmanager
def start_proxied_cluster(kubernetes, proxy_factory):
    """Start a cluster in which Podwright reaches the API server through `control_plane.proxy`."""
    with ExitStack() as stack:

        def write_proxied_kubeconfig(control_plane):
            control_plane.proxy = stack.enter_context(proxy_factory(control_plane))
            return control_plane.write_kubeconfig("proxied", control_plane.token, control_plane.proxy.port)

        cluster = stack.enter_context(WebhookCluster.start(kubernetes, kubeconfig_factory=write_proxied_kubeconfig))
        for name, value in (("standard", 100), ("gold", 1000)):
            cluster.api.create(builders.build_priority_class(name, value))
        for zone in "ab":
            cluster.api.create(builders.build_node(zone, {ZONE_LABEL: zone, "pool": "db"}))
        cluster.control_plane.create_namespace("shop", {"plan": "gold"})
        cluster.api.create(builders.build_limit_range("team", "shop", default={"cpu": "500m"}))
        cluster.configure(**CONFIG)
        wait_until(
            lambda: (
                get_applied_annotation(cluster.api.try_create(build_replica_pod(), dry_run=True).body)
                == ALL_RULES_ANNOTATION
            )
        )
        yield cluster


def build_replica_pod(namespace="shop"):
    """Return a pod whose CPU request exceeds the default limit, so it is denied unless `limits.repair` applies."""
    container = build_container(requests={"cpu": "700m"})
    return build_pod_from_manifest(
        builders.build_workload("Deployment", "web", namespace, container, labels={"tier": "db"}), namespace
    )


@contextmanager
def create_pods_continuously(*apis):
    """Create pods through each reachable API server while the block runs, and assert that all rules were applied."""
    responses = []

    def create_pod():
        for api in apis:
            try:
                response = api.try_create(build_replica_pod())
            except (OSError, http.client.HTTPException):
                continue
            # Ignore the unrelated errors of an API server that is still starting.
            if response.ok or response.status == 422 or "podwright" in response.message:
                responses.append(response)

    with create_pods_in_background(create_pod, responses, batch_size=40, timeout=60) as wait_for_more_pods:
        yield wait_for_more_pods
    assert {get_applied_annotation(response.body) for response in responses} == {ALL_RULES_ANNOTATION}


class TestApiServerOutage:
    @pytest.fixture(scope="class")
    @staticmethod
    def cluster(kubernetes):
        with start_proxied_cluster(kubernetes, lambda control_plane: TcpProxy(control_plane.port)) as cluster:
            yield cluster

    def test_rules_apply_during_restart_and_following_410(self, cluster):
        with create_pods_continuously(cluster.api) as wait_for_more_pods:
            cluster.control_plane.api_server.kill()
            wait_until(lambda: cluster.server.fetch_metric("podwright_cache_stale", kind="PriorityClass"))
            cluster.control_plane.start_api_server()
            wait_for_more_pods()
            wait_until(lambda: cluster.server.fetch_metric("podwright_cache_stale") == 0)
        assert cluster.server.read_log("too old resource version")

    def test_rules_apply_during_failover(self, cluster):
        standby = copy.copy(cluster.control_plane)
        standby.port = allocate_port()
        standby.api = SandboxClient(standby.port, standby.directory / "ca.crt", standby.token)
        standby.start_api_server()
        with create_pods_continuously(cluster.api, standby.api) as wait_for_more_pods:
            cluster.control_plane.proxy.set_target_ports(cluster.control_plane.port, standby.port)
            cluster.control_plane.api_server.kill()
            wait_for_more_pods()
            wait_until(lambda: cluster.server.fetch_metric("podwright_cache_stale") == 0)
        standby.api.close()


class TestDegradedReads:
    @pytest.fixture(scope="class")
    @staticmethod
    def proxied_cluster(kubernetes):
        with start_proxied_cluster(kubernetes, FaultInjectingProxy) as cluster:
            yield cluster

    @pytest.fixture
    def cluster(self, proxied_cluster):
        proxied_cluster.configure(**CONFIG)
        yield proxied_cluster
        proxied_cluster.control_plane.proxy.reset()

    @pytest.fixture
    def proxy(self, cluster):
        return cluster.control_plane.proxy

    @pytest.mark.parametrize("fault", [{"delay": 1.6}, {"is_throttling": True}], ids=str)
    def test_rules_apply_in_existing_and_new_namespaces(self, cluster, proxy, fault):
        vars(proxy).update(fault)
        with create_pods_continuously(cluster.api):
            for _ in range(10):
                namespace = cluster.create_namespace(labels={"plan": "gold"})
                assert cluster.api.create(build_replica_pod(namespace))["spec"]["priority"] == 1000

    def test_object_missing_from_cache_is_read_directly_when_reads_are_slow(self, cluster, proxy):
        proxy.delay, proxy.blocked_resource = 1.6, "namespaces"
        namespace = cluster.create_namespace(labels={"plan": "gold"})
        assert cluster.api.create(build_replica_pod(namespace))["spec"]["priority"] == 1000
        assert f"/api/v1/namespaces/{namespace}" in proxy.read_paths
        proxy.blocked_resource = "statefulsets"
        stateful_set = cluster.api.create(builders.build_workload("StatefulSet", "db", "shop"))
        assert "spread" in get_applied_annotation(cluster.api.create(build_pod_from_manifest(stateful_set, "shop")))

    @pytest.mark.parametrize(
        ("config", "spec", "finding_id"),
        [
            ({"priority": {"default": "standrad"}}, {}, "priority/default-missing"),
            ({}, {"containers": [build_container(requests={"memory": "400m"})]}, "resources/milli-bytes"),
            ({"standIn": True}, {"containers": [build_container(limits={"cpu": "2"})]}, "limits/above-max"),
        ],
        ids=["config-typo", "warning", "denial"],
    )
    def test_400_pods_with_findings_cause_at_most_40_reads(self, cluster, proxy, config, spec, finding_id):
        cluster.configure(**config)
        namespaces = [cluster.create_namespace() for _ in range(20)]
        for namespace in namespaces:
            cluster.api.create(builders.build_limit_range("team", namespace, max={"cpu": "1"}))
        pods = [builders.build_pod(generate_name("pod"), namespace) for namespace in namespaces * 20]
        for pod in pods:
            pod["spec"] |= spec
        proxy.read_paths.clear()
        endpoint = "validate" if config.get("standIn") else "mutate"
        responses = cluster.server.send_reviews(endpoint, *(build_review(add_managed_fields(pod)) for pod in pods))
        print(f"{len(proxy.read_paths)} reads")
        assert all(finding_id in str(response) for response in responses[20:])
        assert len(proxy.read_paths) <= 40

    def test_denial_is_confirmed_by_direct_read(self, cluster, proxy):
        cluster.configure(standIn=True)
        namespace = cluster.create_namespace()
        cluster.api.create(builders.build_limit_range("team", namespace, max={"cpu": "1"}))
        oversized_pod = builders.build_pod("large", namespace, build_container(limits={"cpu": "2"}))
        oversized_review = build_review(add_managed_fields(oversized_pod))
        wait_until(lambda: not cluster.server.send_reviews("validate", oversized_review)[0]["allowed"])
        proxy.blocked_resource = "limitranges"
        cluster.api.delete("LimitRange", "team", namespace)
        assert wait_until(lambda: cluster.server.send_reviews("validate", oversized_review)[0]["allowed"])
