"""Simulates the loss of each zone or rack."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from msgspec import Struct

from webhook.api.meta import ObjectRef
from webhook.placement.node_index import NodeIndex
from webhook.placement.records import PodRecord
from webhook.placement.risk import get_domain_nodes, get_node_domain
from webhook.placement.simulation import SchedulingSimulator, is_recreated_on_node_loss
from webhook.reports.topology.distribution import WorkloadTopology, has_quorum


class Outage(Struct, rename="camel"):
    topology_key: str
    domain: str
    nodes: int = 0
    ready_nodes: int = 0
    # Counts of replicated workloads that would have no ready replica, and of others, of any kind, that would lose
    # their majority.
    workloads_down: int = 0
    quorums_lost: int = 0
    single_replicas_down: int = 0
    # The number of pods that would be recreated elsewhere and, if known, an estimate of how many would stay Pending.
    displaced: int = 0
    without_room: int | None = None
    # The part of `without_room` that volumes bind to the domain, so that more capacity would not help.
    volume_bound: int | None = None
    # Counts of replicated workloads that would still be available, and of quorum workloads with only a minority left.
    survivors: int = 0
    quorum_workloads_lost: int = 0


def compute_outages(
    topology_key: str, workloads: Iterable[WorkloadTopology], pods: Iterable[PodRecord], nodes: NodeIndex
) -> list[Outage]:
    """Return one `Outage` for each domain of `topology_key`, sorted by domain."""
    outages: dict[str, Outage] = {}
    for node in nodes.iter_nodes(nodes.all_nodes):
        domain = get_node_domain(topology_key, node.metadata.name, nodes)
        outage = outages.setdefault(domain, Outage(topology_key, domain))
        outage.nodes += 1
        outage.ready_nodes += node.is_ready()
    for domain, displaced_pods in _group_displaced_pods(topology_key, pods, nodes).items():
        outages[domain].displaced = len(displaced_pods)
    available_count = 0
    for workload in workloads:
        for level in (level for level in workload.levels if level.topology_key == topology_key):
            available_count += _is_replicated_and_available(workload)
            for domain, replica_count in level.domains.items():
                _record_workload_impact(outages[domain], workload, replica_count)
    for outage in outages.values():
        outage.survivors += available_count
    return [outages[domain] for domain in sorted(outages)]


def estimate_unschedulable_pods(
    outages: Iterable[Outage],
    all_pods: Iterable[PodRecord],
    is_selected: Callable[[ObjectRef], bool],
    simulator: SchedulingSimulator,
    nodes: NodeIndex,
) -> None:
    """Set `without_room` and `volume_bound`. `all_pods` compete for capacity, but only selected owners' count."""
    displaced_pods_by_key: dict[str, dict[str, list[PodRecord]]] = {}
    for outage in outages:
        key, domain = outage.topology_key, outage.domain
        if key not in displaced_pods_by_key:
            displaced_pods_by_key[key] = _group_displaced_pods(key, all_pods, nodes)
        lost_nodes = get_domain_nodes(key, domain, nodes)
        unschedulable_pods = simulator.find_unschedulable_pods(displaced_pods_by_key[key][domain], lost_nodes)
        pending_pods = [pod for pod in unschedulable_pods if is_selected(pod.owner)]
        outage.without_room = len(pending_pods)
        outage.volume_bound = sum(simulator.is_bound_by_volumes(pod, lost_nodes) for pod in pending_pods)


def _group_displaced_pods(topology_key: str, pods: Iterable[PodRecord], nodes: NodeIndex) -> dict[str, list[PodRecord]]:
    pods_by_domain = defaultdict(list)
    for pod in pods:
        if is_recreated_on_node_loss(pod) and nodes.get(pod.node):
            pods_by_domain[get_node_domain(topology_key, pod.node, nodes)].append(pod)
    return pods_by_domain


def _is_replicated_and_available(workload: WorkloadTopology) -> bool:
    return workload.member_count > 1 and workload.replicas >= workload.required_replicas


def _record_workload_impact(outage: Outage, workload: WorkloadTopology, lost_replica_count: int) -> None:
    remaining_count, member_count = workload.replicas - lost_replica_count, workload.member_count
    if _is_replicated_and_available(workload) and remaining_count < workload.required_replicas:
        outage.survivors -= 1
        outage.quorum_workloads_lost += remaining_count > 0
    if member_count == 1:
        outage.single_replicas_down += 1
    elif not remaining_count:
        outage.workloads_down += 1
    elif has_quorum(workload.replicas, member_count) and not has_quorum(remaining_count, member_count):
        outage.quorums_lost += 1
