"""Tests `hosts.ips` and `hosts.limits`."""

import ipaddress

import pytest

from tests.e2e.cluster import TIMEOUT_SECONDS, build_busybox_container, build_deployment, get_name, is_ready
from tests.e2e.web import build_web_container, find_page
from tests.support.wait import wait_until
from webhook.api.quantity import parse_millis
from webhook.api.selectors import HOSTNAME_LABEL
from webhook.install.names import APP_NAME
from webhook.install.placeholders import PLACEHOLDER_SELECTOR
from webhook.sandbox import builders


@pytest.fixture
def extra_addresses(cluster):
    """Three more IPs on the first worker, from the end of its /24, which the engine allocates last."""
    node = cluster.workers[0]
    subnet = ipaddress.ip_network(f"{cluster.fetch_node_ip(node)}/24", strict=False)
    addresses = [str(subnet[-offset]) for offset in (4, 3, 2)]
    for address in addresses:
        cluster.run_on_node(node, "ip", "address", "add", f"{address}/32", "dev", "eth0")
    yield addresses
    for address in addresses:
        cluster.run_on_node(node, "ip", "address", "delete", f"{address}/32", "dev", "eth0")


def get_host_ip(pod):
    return pod["spec"]["containers"][0]["ports"][0].get("hostIP")


def test_pods_serve_same_host_port_on_distinct_ips(cluster, namespace, extra_addresses):
    node = cluster.workers[0]
    cluster.install_podwright(hosts={"ips": {node: extra_addresses}})
    container = build_web_container(ports=[{"containerPort": 8080, "hostPort": 8000}])
    probe = builders.build_pod("probe", namespace, container, nodeSelector={HOSTNAME_LABEL: node})

    def is_probe_assigned_ip():
        # Until the replicas have listed the pods, they deny a pod with host ports.
        try:
            return all(get_host_ip(cluster.create(probe, "--dry-run=server")) for _ in range(10))
        except AssertionError as error:
            if "host-ports/unavailable" not in str(error):
                raise
            return False

    wait_until(is_probe_assigned_ip, TIMEOUT_SECONDS)
    cluster.create(build_deployment("web", namespace, container, replicas=3, nodeSelector={HOSTNAME_LABEL: node}))
    cluster.wait_for_rollout("web", namespace)
    pod_names_by_ip = {get_host_ip(pod): get_name(pod) for pod in cluster.list_objects("pods", namespace)}
    assert sorted(pod_names_by_ip) == sorted(extra_addresses)
    assert {
        address: wait_until(lambda address=address: find_page(address, 8000)) for address in extra_addresses
    } == pod_names_by_ip
    assert find_page(cluster.fetch_node_ip(node), 8000) is None
    with pytest.raises(AssertionError, match="8000"):
        cluster.create(probe)


def test_placeholder_runs_and_caps_node_requests(cluster, namespace):
    node = cluster.workers[0]
    selector = {HOSTNAME_LABEL: node}
    image = cluster.description.placeholder_image
    cluster.install_podwright(hosts={"limits": [{"nodeSelector": selector, "cpu": "500m"}], "placeholderImage": image})

    def list_ready_placeholders():
        return list(filter(is_ready, cluster.list_objects("pods", APP_NAME, f"--selector={PLACEHOLDER_SELECTOR}")))

    [placeholder] = wait_until(list_ready_placeholders, TIMEOUT_SECONDS)
    reserved_millis = parse_millis(placeholder["spec"]["containers"][0]["resources"]["requests"]["cpu"])
    allocatable_millis = parse_millis(cluster.get("node", node)["status"]["allocatable"]["cpu"])
    assert (placeholder["spec"]["nodeName"], allocatable_millis - reserved_millis) == (node, 500)

    for name, cpu in (("small", "100m"), ("large", "600m")):
        container = build_busybox_container(requests={"cpu": cpu})
        cluster.create(build_deployment(name, namespace, container, nodeSelector=selector))
    cluster.wait_for_rollout("small", namespace)
    messages = wait_until(lambda: cluster.list_event_messages(namespace, "FailedScheduling"), TIMEOUT_SECONDS)
    assert "Insufficient cpu" in messages[0]

    cluster.install_podwright()
    cluster.wait_for_rollout("large", namespace)
