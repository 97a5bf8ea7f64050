"""The config, pods and Leases of the `hosts.ips` tests."""

from tests.support.fake_clock import FakeDatetime
from tests.unit.controllers.replica import INSTALL_NAMESPACE
from webhook.api.annotations import APPLIED_ANNOTATION, RESERVATION_KEY
from webhook.controllers.host_ips.allocator import format_lease_name
from webhook.placement.host_ports import HostPortAddress
from webhook.sandbox.builders import build_container, build_manifest, build_pod

NODE, IP = "node-1", "10.0.0.1"
CONFIG = {"hosts": {"ips": {NODE: [IP]}}}
HTTP_ADDRESS, HTTPS_ADDRESS = HostPortAddress(IP, "TCP", 80), HostPortAddress(IP, "TCP", 443)


def build_lease(holder, address=HTTP_ADDRESS):
    labels, spec = {RESERVATION_KEY: ""}, {"holderIdentity": holder}
    return build_manifest("Lease", format_lease_name(address), INSTALL_NAMESPACE, labels, spec=spec)


def build_scheduled_pod(holder):
    """Build a ReplicaSet's pod to which the webhook assigned HTTP_ADDRESS, under the reservation of `holder`."""
    container = build_container(ports=[{"containerPort": 80, "hostPort": 80, "hostIP": IP, "protocol": "TCP"}])
    node_term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [NODE]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [node_term]}}}
    pod = build_pod(f"web-{holder}", "shop", container, nodeName=NODE, affinity=affinity)
    pod["metadata"] |= {
        "generateName": "web-",
        "annotations": {RESERVATION_KEY: holder, APPLIED_ANNOTATION: "host-ports: hosts.ips"},
        "ownerReferences": [
            {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "1", "controller": True}
        ],
    }
    return pod


def build_unschedulable_pod(holder):
    """Build the pod of `build_scheduled_pod` without a node, and unschedulable since the current virtual time."""
    pod = build_scheduled_pod(holder)
    del pod["spec"]["nodeName"]
    condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    return pod | {"status": {"conditions": [condition | {"lastTransitionTime": FakeDatetime.now().isoformat()}]}}


def get_lease_holders(server):
    """Return the holder of each stored Lease, by port."""
    leases = server.list_objects("Lease")
    return {int(lease["metadata"]["name"].split("-")[2]): lease["spec"]["holderIdentity"] for lease in leases}
