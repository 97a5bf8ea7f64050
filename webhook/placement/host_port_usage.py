"""Tracks the host ports and the resources in use on each node. Maintained only while `hosts.ips` is set."""

from collections import Counter
from collections.abc import Set

from webhook.api.pod import ContainerPort
from webhook.api.resources import ResourceList
from webhook.placement.capacity import compute_pod_demand, with_pod_count
from webhook.placement.host_ports import WILDCARD_IP, HostPortAddress
from webhook.placement.records import PodRecord

_MAX_SCHEDULING_FAILURES = 1000


def get_assigned_node(pod: PodRecord) -> str:
    """Return the node that `pod` is bound to, or is pinned to by a host IP reservation; "" if there is none."""
    return pod.node or (pod.pinned_node if pod.host_ports and pod.host_ports.holder else "")


class HostPortUsage:
    def __init__(self) -> None:
        # The holder of each address according to the Leases, and the reservations that the watch has not delivered yet.
        self.reservations: dict[HostPortAddress, str] = {}
        self.pending_reservations: dict[HostPortAddress, str] = {}
        self._pods_by_node: dict[str, set[PodRecord]] = {}
        # The addresses and total requests of each node's pods. Computed lazily, and invalidated when the pods change.
        self._usage_by_node: dict[str, tuple[set[HostPortAddress], Counter[str]]] = {}
        self._scheduling_failures: dict[tuple[str, str], int] = {}
        self._failure_count = 0

    def add_pod(self, pod: PodRecord) -> None:
        if node := get_assigned_node(pod):
            self._pods_by_node.setdefault(node, set()).add(pod)
            self._usage_by_node.pop(node, None)

    def remove_pod(self, pod: PodRecord) -> None:
        if (node := get_assigned_node(pod)) in self._pods_by_node:
            self._pods_by_node[node].discard(pod)
            self._usage_by_node.pop(node, None)
            if not self._pods_by_node[node]:
                del self._pods_by_node[node]

    def get_bound_addresses(self, node: str) -> Set[HostPortAddress]:
        return self._get_node_usage(node)[0]

    def find_free_ips(self, node: str, ips: list[str], ports: list[ContainerPort], holder: str) -> list[str]:
        """Return the `ips` on which all `ports` are available to `holder`. A port with a hostIP is checked on that."""
        bound_addresses = self.get_bound_addresses(node)

        def is_free(address: HostPortAddress) -> bool:
            return (
                address not in bound_addresses
                and (self.pending_reservations.get(address) or self.reservations.get(address, holder)) == holder
            )

        for port in ports:
            if HostPortAddress(WILDCARD_IP, port.protocol, port.host_port) in bound_addresses:
                return []
            ips = [ip for ip in ips if is_free(HostPortAddress(port.host_ip or ip, port.protocol, port.host_port))]
        return ips

    def has_capacity(self, node: str, allocatable: ResourceList, requests: ResourceList) -> bool:
        """Return True if `allocatable` covers the pods of `node` and one more pod with `requests`."""
        used = self._get_node_usage(node)[1]
        demand = with_pod_count(requests)
        return all(used[name] + amount <= allocatable.get(name, 0) for name, amount in demand.items() if amount)

    def record_scheduling_failure(self, pod_group_key: str, node: str) -> None:
        """Record that the scheduler rejected `node` for a reason that is not modelled here, such as a volume's zone."""
        self._failure_count += 1
        self._scheduling_failures.pop((pod_group_key, node), None)
        self._scheduling_failures[pod_group_key, node] = self._failure_count
        if len(self._scheduling_failures) > _MAX_SCHEDULING_FAILURES:
            del self._scheduling_failures[next(iter(self._scheduling_failures))]

    def get_last_failure_sequence(self, pod_group_key: str, node: str) -> int:
        """Return the sequence number of the group's last failure on `node`, or 0. A later failure has a higher one."""
        return self._scheduling_failures.get((pod_group_key, node), 0)

    def _get_node_usage(self, node: str) -> tuple[set[HostPortAddress], Counter[str]]:
        if node not in self._usage_by_node:
            addresses, requested = self._usage_by_node[node] = set[HostPortAddress](), Counter[str]()
            for pod in self._pods_by_node.get(node, ()):
                addresses.update(pod.host_ports.addresses if pod.host_ports else ())
                requested.update(compute_pod_demand(pod))
        return self._usage_by_node[node]
