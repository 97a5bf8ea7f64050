"""Whether a workload survives the loss of one failure domain. The server and the commands share this definition.

A workload with two or more replicas is *at risk* if the loss of one domain would leave no replica ready, or leave a
quorum workload without a majority. Unlike skew, risk does not depend on whether a better placement exists.

For example, three replicas at 2/1/0 are at risk as a StatefulSet, which needs two, but not as a Deployment.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from webhook.api.annotations import QUORUM_ANNOTATION
from webhook.api.selectors import HOSTNAME_LABEL
from webhook.formatting import format_domains
from webhook.placement.feasibility import Feasibility
from webhook.placement.node_index import NodeIndex
from webhook.placement.records import PodRecord
from webhook.placement.resource_index import NodeSet
from webhook.placement.skew import sort_topology_keys
from webhook.placement.workloads import Workload

# Nodes without a topology key's label may all be in the same domain, so they count as one.
UNLABELLED_DOMAIN = "(no label)"
# Of these topology keys only one domain is lost as a whole: a provider reclaims spot nodes, but not the others.
SPOT_DOMAIN_BY_KEY = {"karpenter.sh/capacity-type": "spot", "eks.amazonaws.com/capacityType": "SPOT"}
_MIN_QUORUM_REPLICAS = 3


class Risk(NamedTuple):
    """The domain of one topology key whose loss takes a workload down."""

    topology_key: str
    domain: str
    # The replicas that are desired, that would still be ready, and that must be ready.
    replica_count: int
    remaining_count: int
    required_count: int

    def __str__(self) -> str:
        loss = f"the loss of {format_domains(self.topology_key, [self.domain])} leaves"
        if not self.remaining_count:
            return f"{loss} none of its {self.replica_count} replicas ready"
        return f"{loss} {self.remaining_count} of its {self.replica_count} replicas ready, which is not a majority"


def count_desired_replicas(workload: Workload) -> int:
    """Return `spec.replicas`, which excludes a rollout's surge, or the pod count for a kind that is not cached."""
    return workload.record.replicas if workload.record else len(workload.pods)


def is_quorum_workload(feasibility: Feasibility) -> bool:
    """Return True for a StatefulSet or an operator's workload of three or more replicas, or as the pods declare."""
    if (declared := feasibility.pod.metadata.annotations.get(QUORUM_ANNOTATION)) in ("true", "false"):
        return declared == "true"
    workload = feasibility.workload
    # A custom kind that manages ReplicaSets, such as a Rollout, has interchangeable replicas like a Deployment.
    is_operator_managed = "." in workload.ref.kind and not workload.replica_sets
    has_members = workload.ref.kind == "StatefulSet" or is_operator_managed
    return has_members and count_desired_replicas(workload) >= _MIN_QUORUM_REPLICAS


def count_required_replicas(feasibility: Feasibility) -> int:
    """Return how many replicas must be ready for the workload to be available."""
    return count_desired_replicas(feasibility.workload) // 2 + 1 if is_quorum_workload(feasibility) else 1


def iter_risks(feasibility: Feasibility) -> Iterator[Risk]:
    """Yield a `Risk` for each topology key that has one, widest first. A workload without a ready replica has none."""
    replica_count, nodes = count_desired_replicas(feasibility.workload), feasibility.nodes
    if replica_count < 2 or feasibility.pod.has_spread_opt_out():
        return
    required_count = count_required_replicas(feasibility)
    for key in sort_topology_keys(feasibility.max_skews, nodes):
        counts = count_pods_by_domain(key, feasibility.serving_pods, nodes)
        losses = [(count, domain) for domain, count in counts.items() if can_lose_domain(key, domain)]
        if losses and has_several_domains(key, nodes):
            lost_count, domain = min(losses, key=lambda loss: (-loss[0], loss[1]))
            if (remaining_count := counts.total() - lost_count) < required_count:
                yield Risk(key, domain, replica_count, remaining_count, required_count)


def find_risk(feasibility: Feasibility) -> Risk | None:
    return next(iter_risks(feasibility), None)


def has_several_domains(topology_key: str, nodes: NodeIndex) -> bool:
    """Return True if `topology_key` divides the cluster. Unlabelled nodes are a second domain only beside spot."""
    if spot_domain := SPOT_DOMAIN_BY_KEY.get(topology_key):
        return get_domain_nodes(topology_key, spot_domain, nodes) != nodes.all_nodes
    return nodes.count_domains(topology_key) > 1


def can_lose_domain(topology_key: str, domain: str) -> bool:
    return SPOT_DOMAIN_BY_KEY.get(topology_key, domain) == domain


def count_pods_by_domain(topology_key: str, pods: Iterable[PodRecord], nodes: NodeIndex) -> Counter[str]:
    return Counter(get_node_domain(topology_key, pod.node, nodes) for pod in pods)


def get_node_domain(topology_key: str, node_name: str, nodes: NodeIndex) -> str:
    node = nodes.get(node_name)
    labels = node.metadata.labels if node else {}
    return labels.get(topology_key, node_name if topology_key == HOSTNAME_LABEL else UNLABELLED_DOMAIN)


def get_domain_nodes(topology_key: str, domain: str, nodes: NodeIndex) -> NodeSet:
    if domain == UNLABELLED_DOMAIN:
        return nodes.all_nodes & ~nodes.get_nodes_with_label(topology_key)
    return nodes.get_nodes_in_domains(topology_key, [domain])
