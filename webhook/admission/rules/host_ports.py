"""Assigns a free host IP to a pod with host ports, and pins the pod to that IP's node.

No Kubernetes component checks that a hostIP belongs to the pod's node.

Mutates: ports[*].hostIP of containers and sidecars, the required node affinity, the annotation podwright.dev/claim.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from webhook.admission.context import AdmissionContext
from webhook.admission.decision import DeniedBy, Reason
from webhook.api.annotations import RESERVATION_KEY
from webhook.api.node import Node
from webhook.api.pod import ContainerPort
from webhook.api.resources import ResourceList
from webhook.formatting import format_list
from webhook.placement.host_port_usage import HostPortUsage
from webhook.placement.host_ports import (
    ASSIGNED_IP_SOURCE,
    HostPortAddress,
    HostPortReservation,
    get_pod_group_key,
    iter_host_ports,
)

RULE_NAME = "host-ports"
PORT_IN_USE_ID = "host-ports/taken"
UNAVAILABLE_ID = "host-ports/unavailable"
_PROTOCOLS = ("TCP", "UDP", "SCTP")
# Reserving each port takes one API request, and all must finish within the webhook's three-second timeout.
MAX_PORTS = 32
# A reservation's holder is the request UID of the first invocation.
_MAX_HOLDER_LENGTH = 64


class _NodeCandidate(NamedTuple):
    """A node and its free IPs. The best candidate sorts first."""

    exceeds_capacity: bool
    last_scheduling_failure: int
    used_ip_count: int
    node_name: str
    free_ips: list[str]


def mutate(context: AdmissionContext) -> None:
    hosts, spec = context.policy.hosts, context.pod.spec
    if not hosts.ips or spec.host_network:
        return
    ports = [port for *_, port in iter_host_ports(spec)]
    owner = context.pod.get_controller()
    if not ports or (owner and owner.kind == "DaemonSet") or not all(map(_is_valid_port, ports)):
        return
    declared_ips = [port.host_ip for port in ports if port.host_ip]
    node_names = {hosts.node_by_ip.get(ip, "") for ip in declared_ips}
    if "" in node_names or len(node_names) > 1 or (node_names and spec.node_name and spec.node_name not in node_names):
        return  # The declared IPs and nodeName do not identify one node in hosts.ips.
    if len(ports) > MAX_PORTS:
        message = f"the pod has more than {MAX_PORTS} host ports, so hosts.ips leaves it to the scheduler"
        context.add_finding("host-ports/too-many", DeniedBy.NONE, message, "/spec/containers")
    elif (port_usage := context.snapshot.host_port_usage) is None:
        context.skip_rule(RULE_NAME)
    elif declared_ips:
        _reserve_existing_ip(context, port_usage, ports, node_names.pop(), declared_ips[0])
    else:
        _allocate_host_ip(context, port_usage, ports)


def _allocate_host_ip(context: AdmissionContext, port_usage: HostPortUsage, ports: list[ContainerPort]) -> None:
    spec, nodes, hosts = context.pod.spec, context.snapshot.nodes, context.policy.hosts
    # The kubelet ignores NoSchedule taints for a pod with nodeName.
    feasible_nodes = nodes.get_nodes_selected_by(spec) if spec.node_name else nodes.get_feasible_nodes(spec)
    requests, nodes_with_ips = context.snapshot.compute_node_requests(spec), nodes.get_nodes_by_name(hosts.ips)
    feasible_nodes &= hosts.get_nodes_fitting(nodes, requests)
    eligible_nodes = nodes.iter_nodes(feasible_nodes & nodes_with_ips)
    candidates = sorted(_iter_node_candidates(context, port_usage, ports, requests, eligible_nodes))
    best = next((candidate for candidate in candidates if candidate.free_ips), None)
    if not candidates or (feasible_nodes & ~nodes_with_ips and (best is None or best.exceeds_capacity)):
        return
    if best is None:
        usage = format_list(f"{node.node_name} {node.used_ip_count} of {node.used_ip_count}" for node in candidates)
        message = (
            f"no IP is free for {_format_ports(ports)} on any node that the pod may run on (in use: {usage}); "
            "free one, or add an IP to hosts.ips"
        )
        context.add_finding(PORT_IN_USE_ID, DeniedBy.CONFIG, message, "/spec/containers")
        return
    ip = best.free_ips[0]
    explanation = f"hosts.ips lists {ip} for node {best.node_name}, and {_format_ports(ports)} is free on it"
    reason = Reason(RULE_NAME, ASSIGNED_IP_SOURCE, explanation)
    _assign_host_ip(context, ports, best.node_name, ip, context.request.uid, reason)


def _reserve_existing_ip(
    context: AdmissionContext, port_usage: HostPortUsage, ports: list[ContainerPort], node_name: str, ip: str
) -> None:
    """Reserve an `ip` that the author or an earlier invocation set. In the latter case, reuse the earlier holder."""
    holder = context.pod.metadata.annotations.get(RESERVATION_KEY, "")
    if not 0 < len(holder) <= _MAX_HOLDER_LENGTH:
        holder = context.request.uid
    if port_usage.find_free_ips(node_name, [ip], ports, holder):
        reason = Reason(RULE_NAME, "hostIP", f"the pod requests {ip}, which hosts.ips lists for node {node_name}")
        _assign_host_ip(context, ports, node_name, ip, holder, reason)
    else:
        message = (
            f"{_format_ports(ports)} is in use on {ip} of node {node_name}; "
            "free it, or leave hostIP for hosts.ips to choose"
        )
        context.add_finding(PORT_IN_USE_ID, DeniedBy.CONFIG, message, "/spec/containers")


def _iter_node_candidates(
    context: AdmissionContext,
    port_usage: HostPortUsage,
    ports: list[ContainerPort],
    requests: ResourceList,
    nodes: Iterable[Node],
) -> Iterator[_NodeCandidate]:
    pod_group_key = get_pod_group_key(context.pod, context.request.namespace)
    for node in filter(Node.is_ready, nodes):
        name = node.metadata.name
        ips = context.policy.hosts.ips[name]
        free_ips = port_usage.find_free_ips(name, ips, ports, context.request.uid)
        exceeds_capacity = not port_usage.has_capacity(name, node.parse_allocatable(), requests)
        last_failure = port_usage.get_last_failure_sequence(pod_group_key, name)
        yield _NodeCandidate(exceeds_capacity, last_failure, len(ips) - len(free_ips), name, free_ips)


def _assign_host_ip(
    context: AdmissionContext, ports: list[ContainerPort], node_name: str, ip: str, holder: str, reason: Reason
) -> None:
    spec, patch_builder = context.pod.spec, context.patch_builder
    # Without the holder annotation, the pod would conflict with its own reservation on reinvocation.
    if holder and not patch_builder.set_annotation(RESERVATION_KEY, holder, reason):
        return
    context.decision.port_reservation = HostPortReservation(holder, _build_addresses(ports, ip))
    for container_index, port_index, port in iter_host_ports(spec):
        if not port.host_ip:
            patch_builder.set_host_ip(container_index, port_index, ip, reason)
    if not spec.node_name:
        patch_builder.require_node_name(node_name, reason)


def _build_addresses(ports: list[ContainerPort], ip: str) -> tuple[HostPortAddress, ...]:
    return tuple(sorted({HostPortAddress(port.host_ip or ip, port.protocol, port.host_port) for port in ports}))


def _is_valid_port(port: ContainerPort) -> bool:
    return port.protocol in _PROTOCOLS and 0 < port.host_port < 2**16


def _format_ports(ports: list[ContainerPort]) -> str:
    return "host port " + format_list(dict.fromkeys(f"{port.host_port}/{port.protocol}" for port in ports))
