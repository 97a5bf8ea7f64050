"""The `hosts` section of the config, compiled for the admission rules and the controllers."""

from dataclasses import dataclass

from webhook.api.meta import Labels
from webhook.api.node import Node
from webhook.api.quantity import parse_millis
from webhook.api.resources import ResourceList
from webhook.api.selectors import compile_name_matcher
from webhook.placement.node_index import NodeIndex
from webhook.placement.resource_index import NodeSet
from webhook.policy.config import DedicatedPoolConfig, HostsConfig


@dataclass(frozen=True, slots=True)
class DedicatedPool:
    """One entry of `hosts.dedicated`, resolved for one namespace."""

    entry: DedicatedPoolConfig
    config_path: str
    allows_namespace: bool = True

    @property
    def label(self) -> str:
        return f"{self.entry.label}={self.entry.value}"

    def allows_pod(self, pod_labels: Labels) -> bool:
        return self.allows_namespace and self.entry.require_pod_labels.items() <= pod_labels.items()

    def get_nodes(self, node_index: NodeIndex) -> NodeSet:
        return node_index.get_nodes_matching_labels({self.entry.label: self.entry.value})


class HostPolicy:
    """The dedicated pools, host IPs and host limits of a config."""

    def __init__(self, hosts: HostsConfig) -> None:
        self.pools = [DedicatedPool(entry, f"hosts.dedicated[{index}]") for index, entry in enumerate(hosts.dedicated)]
        self.ips = hosts.ips
        self.node_by_ip = {ip: node for node, ips in hosts.ips.items() for ip in ips}
        self._namespace_matchers = [compile_name_matcher(entry.namespaces or ["*"]) for entry in hosts.dedicated]
        self._host_limits = [
            (
                host_limit.node_selector,
                {
                    name: parse_millis(limit)
                    for name, limit in (("cpu", host_limit.cpu), ("memory", host_limit.memory))
                    if limit
                },
            )
            for host_limit in hosts.limits
        ]

    def resolve_pools(self, namespace: str) -> tuple[DedicatedPool, ...]:
        """Return every pool, with `allows_namespace` evaluated for `namespace`."""
        return tuple(
            pool
            if matches_namespace(namespace)
            else DedicatedPool(pool.entry, pool.config_path, allows_namespace=False)
            for pool, matches_namespace in zip(self.pools, self._namespace_matchers, strict=True)
        )

    def get_nodes_fitting(self, nodes: NodeIndex, requests: ResourceList) -> NodeSet:
        """Return the nodes on which `requests` exceed neither the allocatable nor a host limit."""
        fitting_nodes = nodes.get_nodes_fitting(requests)
        for selector, limits in self._host_limits:
            if any(requests.get(resource, 0) > limit for resource, limit in limits.items()):
                fitting_nodes &= ~nodes.get_nodes_matching_labels(selector)
        return fitting_nodes

    def get_nodes_with_limits(self, nodes: NodeIndex) -> NodeSet:
        limited_nodes = 0
        for selector, _ in self._host_limits:
            limited_nodes |= nodes.get_nodes_matching_labels(selector)
        return limited_nodes

    def compute_reserved_resources(self, node: Node) -> ResourceList:
        """Return the allocatable of `node` above its host limits. If several limits match, the lowest applies."""
        allocatable = node.parse_allocatable()
        reserved: ResourceList = {}
        for selector, limits in self._host_limits:
            if selector.items() <= node.metadata.labels.items():
                for resource, limit in limits.items():
                    reserved[resource] = max(reserved.get(resource, 0), allocatable.get(resource, 0) - limit)
        return {resource: amount for resource, amount in sorted(reserved.items()) if amount}
