"""Tests `hosts.ips` with the real scheduler, the generated RBAC rules and two replicas."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.second_webhook import build_add_operation, run_second_webhook
from tests.support.wait import wait_until
from tests.support.webhook_cluster import (
    WebhookCluster,
    generate_name,
    get_applied_annotation,
    grant_permissions,
    list_logged_problems,
)
from webhook.api.annotations import RESERVATION_KEY
from webhook.install.parameters import FEATURE_HOST_IPS
from webhook.sandbox import builders
from webhook.sandbox.builders import build_container

IPS = {"n1": ["192.0.2.11", "192.0.2.12", "192.0.2.13"], "n2": ["192.0.2.21", "192.0.2.22", "2001:db8::23"]}
ALL_ADDRESSES = {(node, ip) for node, ips in IPS.items() for ip in ips}
_port_counter = itertools.count(8000)


@pytest.fixture(scope="module")
def bare_cluster(kubernetes):
    with WebhookCluster.start(kubernetes, replica_count=2, use_rbac=True, controllers=True) as cluster:
        for name in IPS:
            cluster.api.create(builders.build_node(name))
        cluster.api.create(builders.build_priority_class("high", 1000))
        yield cluster


@pytest.fixture(scope="module")
def cluster(bare_cluster):
    """The cluster with `hosts.ips` enabled. New connections from the API server alternate between the replicas."""
    cluster = bare_cluster
    grant_permissions(cluster.control_plane, FEATURE_HOST_IPS)
    cluster.configure(hosts={"ips": IPS})
    cluster.register_webhooks(FEATURE_HOST_IPS)
    wait_until(lambda: cluster.fetch_metric("podwright_controller_lacks_rights") == 0)

    def are_all_replicas_called():
        cluster.load_balancer.restore_traffic()
        cluster.dry_run_pod("default")
        return all(replica.fetch_metric("podwright_reviews_total") for replica in cluster.replicas)

    wait_until(are_all_replicas_called)
    return cluster


@pytest.fixture
def port():
    return next(_port_counter)


def build_host_port_container(*ports, **fields):
    return build_container(ports=[{"containerPort": port, "hostPort": port, **fields} for port in ports])


def list_addresses(cluster, namespace):
    """Return the (node name, host IP) of each pod in `namespace`."""
    specs = (pod["spec"] for pod in cluster.api.list_objects("Pod", namespace))
    return [(spec.get("nodeName"), spec["containers"][0]["ports"][0].get("hostIP")) for spec in specs]


def list_reservations(cluster, port):
    """Return the holder identity of each reservation Lease for `port`."""
    leases = cluster.api.list_objects("Lease", "podwright", labelSelector=RESERVATION_KEY)
    return [lease["spec"]["holderIdentity"] for lease in leases if f"-{port}-" in lease["metadata"]["name"]]


def apply_deployment(cluster, namespace, port, replicas):
    cluster.api.apply(
        builders.build_workload("Deployment", "web", namespace, build_host_port_container(port), replicas=replicas)
    )


def occupy_all_addresses(cluster, port):
    """Run a pod with `port` on each of the six addresses, and return their namespace."""
    namespace = cluster.create_namespace()
    apply_deployment(cluster, namespace, port, 6)
    wait_until(lambda: set(list_addresses(cluster, namespace)) == ALL_ADDRESSES)
    return namespace


def test_server_logs_missing_permissions_and_applies_other_rules(bare_cluster, port):
    bare_cluster.configure(hosts={"ips": IPS}, priority={"default": "high"})
    expected = "controller hosts.ips is disabled: missing RBAC permissions: delete pods; get, list,"
    wait_until(lambda: any(message.startswith(expected) for message in list_logged_problems(bare_cluster.server)))
    assert bare_cluster.server.fetch_metric("podwright_controller_lacks_rights", controller="hosts.ips") == 1
    pod = bare_cluster.dry_run_pod("default", build_host_port_container(port))
    assert (pod["spec"]["priority"], get_applied_annotation(pod)) == (1000, ""), "the pod must count as unmutated"
    assert bare_cluster.server.is_ready()


def test_six_replicas_get_six_addresses_in_ten_consecutive_runs(cluster):
    for port in itertools.islice(_port_counter, 10):
        cluster.load_balancer.restore_traffic()
        namespace = occupy_all_addresses(cluster, port)
        pods = cluster.api.list_objects("Pod", namespace)
        assert sorted(pod["metadata"]["annotations"][RESERVATION_KEY] for pod in pods) == sorted(
            list_reservations(cluster, port)
        )
    for replica in cluster.replicas:
        assert replica.fetch_metric("podwright_decisions_total", rule="host-ports", outcome="changed") >= 10


def test_six_of_twelve_concurrent_pods_reserve_both_ports(cluster):
    for first_port, second_port in zip(itertools.islice(_port_counter, 5), _port_counter, strict=False):
        namespace = cluster.create_namespace()
        port_orders = [(first_port, second_port), (second_port, first_port)] * 6
        pods = [
            builders.build_pod(f"pod-{index}", namespace, build_host_port_container(*ports))
            for index, ports in enumerate(port_orders)
        ]
        with ThreadPoolExecutor(12) as executor:
            responses = list(executor.map(cluster.api.try_create, pods))
        assert sorted(response.status for response in responses) == [201] * 6 + [403] * 6
        wait_until(lambda namespace=namespace: set(list_addresses(cluster, namespace)) == ALL_ADDRESSES)
        assert sorted(list_reservations(cluster, first_port)) == sorted(list_reservations(cluster, second_port))


def test_seventh_replica_reports_conflict_until_address_is_free(cluster, port):
    occupying_namespace, namespace = occupy_all_addresses(cluster, port), cluster.create_namespace()
    apply_deployment(cluster, namespace, port, 1)
    conflict = f"host-ports/taken: no IP is free for host port {port}/TCP on any node that the pod may run on (in use:"
    wait_until(
        lambda: f"{conflict} n1 3 of 3, n2 3 of 3)" in str(cluster.api.get("Deployment", "web", namespace)["status"])
    )
    apply_deployment(cluster, occupying_namespace, port, 5)
    assert wait_until(
        lambda: set(list_addresses(cluster, occupying_namespace) + list_addresses(cluster, namespace)) == ALL_ADDRESSES
    )


def test_high_priority_pod_does_not_preempt_port_holder(cluster, port):
    namespace = occupy_all_addresses(cluster, port)
    for port_fields in ({}, {"hostIP": "192.0.2.11"}):
        container = build_host_port_container(port, **port_fields)
        high_priority_pod = builders.build_pod("high-priority", "default", container, priorityClassName="high")
        assert "host-ports/taken" in cluster.api.try_create(high_priority_pod).message
    assert set(list_addresses(cluster, namespace)) == ALL_ADDRESSES


def test_explicit_host_ip_is_pinned_and_reserved_until_pod_is_deleted(cluster, port):
    namespace = cluster.create_namespace()
    for _ in range(5):
        container = build_host_port_container(port, hostIP="192.0.2.22")
        cluster.api.create(builders.build_pod("explicit", namespace, container))
        wait_until(lambda: list_addresses(cluster, namespace) == [("n2", "192.0.2.22")])
        assert len(list_reservations(cluster, port)) == 1
        cluster.api.delete("Pod", "explicit", namespace)
    assert wait_until(lambda: not list_reservations(cluster, port))


def test_reservation_survives_reinvocation_on_either_replica(cluster, port):
    namespace = cluster.create_namespace()

    def label_and_switch_replicas(_pod):
        cluster.load_balancer.restore_traffic()
        return [build_add_operation("/metadata/labels", {"mesh": "on"})]

    with run_second_webhook(cluster, "zzz-after") as second_webhook:
        second_webhook.build_patch = label_and_switch_replicas
        review_count = cluster.replicas[1].fetch_metric("podwright_reviews_total")
        pods = [
            cluster.api.create(builders.build_pod(f"pod-{index}", namespace, build_host_port_container(port)))
            for index in range(6)
        ]
        assert cluster.replicas[1].fetch_metric("podwright_reviews_total") > review_count
    assert sorted(list_reservations(cluster, port)) == sorted(
        pod["metadata"]["annotations"][RESERVATION_KEY] for pod in pods
    )
    assert wait_until(lambda: set(list_addresses(cluster, namespace)) == ALL_ADDRESSES)


def test_dry_runs_reserve_nothing_and_reservations_of_denied_pods_expire(cluster, port):
    namespace = cluster.create_namespace()
    cluster.api.create(builders.build_pod("holder", namespace, build_host_port_container(port)))
    for _ in range(10):
        assert "host-ports" in get_applied_annotation(cluster.dry_run_pod(namespace, build_host_port_container(port)))
    [reservation] = list_reservations(cluster, port)

    cluster.api.create(builders.build_manifest("ResourceQuota", "full", namespace, spec={"hard": {"pods": "1"}}))
    wait_until(lambda: "exceeded quota" in cluster.try_dry_run_pod(namespace).message)
    denied_pod = builders.build_pod("denied", namespace, build_host_port_container(port))
    assert "exceeded quota" in cluster.api.try_create(denied_pod).message
    assert len(list_reservations(cluster, port)) == 2
    assert wait_until(lambda: list_reservations(cluster, port) == [reservation], 60)


def test_unschedulable_pod_is_deleted_only_when_controller_owned_and_pinned_by_webhook(cluster, port):
    """Pod anti-affinity, which the webhook does not evaluate, makes the pods unschedulable on n1."""
    namespace = cluster.create_namespace()
    cluster.api.create(builders.build_pod("blocker", namespace, labels={"role": "blocker"}, nodeName="n1"))
    terms = [{"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"role": "blocker"}}}]
    anti_affinity = {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}}
    container = build_host_port_container(next(_port_counter))
    cluster.api.create(builders.build_pod("bare", namespace, container, labels={"app": "bare"}, **anti_affinity))
    for name, container in (
        ("explicit", build_host_port_container(next(_port_counter), hostIP="192.0.2.11")),
        ("allocated", build_host_port_container(port)),
    ):
        cluster.api.create(builders.build_workload("ReplicaSet", name, namespace, container, **anti_affinity))
    cluster.api.create(builders.build_workload("ReplicaSet", "unpinned", namespace, nodeSelector={"no": "such-node"}))

    def list_unschedulable_pods():
        pods = cluster.api.list_objects("Pod", namespace, fieldSelector="spec.nodeName=")
        return {
            pod["metadata"]["labels"]["app"]: pod["metadata"]["name"] for pod in pods if pod["status"].get("conditions")
        }

    pod_names = wait_until(lambda: len(pods := list_unschedulable_pods()) == 4 and pods)
    expired_status_patch = {
        "status": {"conditions": [{"type": "PodScheduled", "lastTransitionTime": "2020-01-01T00:00:00Z"}]}
    }
    for app in ("bare", "explicit", "unpinned", "allocated"):
        cluster.api.patch("Pod", pod_names[app], namespace, expired_status_patch, "/status").require_body()
    selectors = {"labelSelector": "app=allocated", "fieldSelector": "spec.nodeName=n2"}
    wait_until(lambda: cluster.api.list_objects("Pod", namespace, **selectors))
    assert list_unschedulable_pods() == {app: name for app, name in pod_names.items() if app != "allocated"}


def test_added_ip_is_allocated_without_relisting_pods(cluster, port):
    list_count = len(cluster.find_log_lines("Pod objects"))
    namespace = occupy_all_addresses(cluster, port)
    cluster.configure(hosts={"ips": IPS | {"n1": [*IPS["n1"], "192.0.2.14"]}})
    apply_deployment(cluster, namespace, port, 7)
    wait_until(lambda: set(list_addresses(cluster, namespace)) == ALL_ADDRESSES | {("n1", "192.0.2.14")})
    assert len(cluster.find_log_lines("Pod objects")) == list_count > 0


def test_sixty_pods_get_sixty_addresses_after_api_server_restart(cluster, port):
    extra_ips = {f"m{node}": [f"198.51.100.{10 * node + index}" for index in range(10)] for node in range(1, 7)}
    for name in extra_ips:
        cluster.api.create(builders.build_node(name, {"pool": "many"}))
    cluster.configure(hosts={"ips": IPS | extra_ips})
    namespace, container = cluster.create_namespace(), build_host_port_container(port)
    cluster.control_plane.api_server.kill()
    cluster.control_plane.start_api_server()
    # The test creates the pods itself, because the controller manager takes long to reconnect.
    for index in range(60):
        manifest = builders.build_pod(f"pod-{index}", namespace, container, nodeSelector={"pool": "many"})
        wait_until(lambda manifest=manifest: cluster.api.try_create(manifest).ok)
    expected_addresses = {(node, ip) for node, ips in extra_ips.items() for ip in ips}
    wait_until(lambda: set(list_addresses(cluster, namespace)) == expected_addresses, 90)
    cluster.api.delete("Pod", namespace=namespace)
    for name in extra_ips:
        cluster.api.delete("Node", name)


def test_observe_mode_reserves_nothing(cluster, port):
    cluster.configure(mode="observe", hosts={"ips": IPS})
    response = cluster.api.try_create(
        builders.build_pod(generate_name("observed"), "default", build_host_port_container(port))
    )
    assert "the host-ports rule would change this pod" in response.warnings[0]
    assert (get_applied_annotation(response.require_body()), list_reservations(cluster, port)) == ("", [])


def test_reservations_are_deleted_when_setting_is_removed(cluster, port):
    cluster.configure(hosts={"ips": IPS})
    occupy_all_addresses(cluster, port)
    cluster.configure()
    assert wait_until(lambda: not cluster.api.list_objects("Lease", "podwright", labelSelector=RESERVATION_KEY))
