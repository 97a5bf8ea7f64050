"""The host port addresses that a pod occupies on its node."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from webhook.api.annotations import RESERVATION_KEY, parse_applied_annotation
from webhook.api.pod import ContainerPort, Pod, PodSpec

# The source in `podwright.dev/applied` of a pod whose host IP, and therefore whose node, Podwright assigned.
ASSIGNED_IP_SOURCE = "hosts.ips"
WILDCARD_IP = ""


class HostPortAddress(NamedTuple):
    ip: str
    protocol: str
    port: int


class HostPortReservation(Struct, frozen=True):
    """Addresses that must be reserved for a pod before its admission patch is returned."""

    holder: str
    addresses: tuple[HostPortAddress, ...]


def iter_host_ports(spec: PodSpec) -> Iterator[tuple[int, int, ContainerPort]]:
    """Yield (container index, port index, port) for each host port that the scheduler counts."""
    for container_index, container in enumerate(spec.list_all_containers()):
        if container_index < len(spec.containers) or container.restart_policy == "Always":
            for port_index, port in enumerate(container.ports):
                if port.host_port:
                    yield container_index, port_index, port


def get_pod_group_key(pod: Pod, namespace: str) -> str:
    """Return a key that `pod` shares with its replacement. Each StatefulSet pod has its own, as its volumes differ."""
    metadata, owner = pod.metadata, pod.get_controller()
    uses_pod_name = not metadata.generate_name or (owner is not None and owner.kind == "StatefulSet")
    return f"{namespace}/{metadata.name if uses_pod_name else metadata.generate_name}"


def has_assigned_host_ip(annotations: dict[str, str]) -> bool:
    return ("host-ports", ASSIGNED_IP_SOURCE) in parse_applied_annotation(annotations)


class HostPorts(Struct, frozen=True, gc=False):
    """The host port addresses that a persisted pod occupies."""

    addresses: frozenset[HostPortAddress]
    # The holder identity of the pod's reservation; empty if it has none.
    holder: str
    is_ip_assigned: bool
    pod_group_key: str

    @classmethod
    def from_pod(cls, pod: Pod) -> "HostPorts | None":
        """Return the host ports of `pod`, or None if it has none."""

        def get_bind_ip(port: ContainerPort) -> str:
            # With hostNetwork, hostIP affects only the scheduler's conflict check, not the address that is bound.
            return WILDCARD_IP if pod.spec.host_network or port.host_ip in ("0.0.0.0", "::") else port.host_ip

        addresses = frozenset(
            HostPortAddress(get_bind_ip(port), port.protocol, port.host_port) for *_, port in iter_host_ports(pod.spec)
        )
        if not addresses:
            return None
        annotations = pod.metadata.annotations
        return cls(
            addresses,
            annotations.get(RESERVATION_KEY, ""),
            has_assigned_host_ip(annotations),
            get_pod_group_key(pod, pod.metadata.namespace),
        )
