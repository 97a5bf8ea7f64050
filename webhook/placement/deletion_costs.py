"""Computes pod deletion costs, so that a ReplicaSet stays evenly spread when it scales down.

Each pod gets an index on its host, then in its rack, then in its zone. Within a domain, pods are sorted by their
indexes in the narrower domains, so every prefix of that order is spread as evenly as possible. The cost decreases with
the index in the widest domain, and a scale-down deletes the lowest cost first.

Example, with the zone as the only topology key. Scaling down by two deletes web-1 and web-2, leaving one pod per zone:

    pod    zone  host  host index  zone index  cost
    web-0  a     a1    0           0           19
    web-1  a     a1    1           2            9
    web-2  a     a2    0           1           14
    web-3  b     b1    0           0           19

An uninstall leaves the costs behind, where they compete with a user's own, so they are small: the highest is
`5 * capacity - 1`, where the capacity is a power of two that covers the highest pod count of any domain.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from webhook.api.annotations import EVACUATION_DELETION_COST, HAND_OVER_DELETION_COST
from webhook.placement.feasibility import Feasibility
from webhook.placement.node_index import DomainPath, NodeIndex
from webhook.placement.records import PodRecord
from webhook.placement.skew import sort_topology_keys
from webhook.placement.workloads import Workload

# The cost difference between consecutive indexes in the widest domain. The four values between two multiples of it
# break ties. No multiple is used, since a user's round value would go unnoticed on a pod that already has that cost.
_COST_STEP = 5
_MIN_CAPACITY = 4
# A new capacity changes every cost, so it shrinks only once no domain uses more than a quarter of it.
_CAPACITY_SHRINK_RATIO = 4
# Up to this many replicas, the revisions of a rollout are ordered together, which protects a small quorum from
# concentrating in one domain. Each new pod then changes the cost of every old pod in its domain, so the number of
# patches is quadratic in the replica count.
_MAX_CROSS_REVISION_REPLICAS = 24


class CostUpdate(NamedTuple):
    pod: PodRecord
    # None removes Podwright's cost and its copy.
    cost: int | None


def plan_cost_updates(feasibility: Feasibility) -> list[CostUpdate]:
    """Return the updates for a workload's outdated costs, in the order in which to apply them."""
    workload, costs = feasibility.workload, dict[str, int]()
    if not _uses_deletion_costs(workload):
        return []
    # The cost of a hand-over must stay until the ReplicaSet has deleted that pod.
    is_settled = not workload.standbys and not _has_surplus_pods(workload)
    pods = [pod for pod in workload.pods if is_settled or pod.deletion_cost != HAND_OVER_DELETION_COST]
    if not find_order_skip_reason(workload):
        costs = {pod.name: EVACUATION_DELETION_COST for pod in feasibility.evacuating_pods}
        if not is_settled:
            pods = [pod for pod in pods if pod.name in costs]
        elif len(pods) > 1 and not feasibility.pod.has_spread_opt_out():
            remaining = replace(workload, pods=[pod for pod in pods if pod.name not in costs])
            if topology_keys := sort_topology_keys(feasibility.max_skews, feasibility.nodes):
                costs |= compute_deletion_costs(remaining, topology_keys, feasibility.nodes)
    outdated_pods = (pod for pod in pods if pod.deletion_cost != costs.get(pod.name) or pod.has_stale_cost_copy)
    return sorted((CostUpdate(pod, costs.get(pod.name)) for pod in outdated_pods), key=_get_update_sort_key)


def find_order_skip_reason(workload: Workload) -> str | None:
    """Return why the pods of `workload` get no deletion cost, as a clause about it, or None."""
    if not _uses_deletion_costs(workload):
        return f"it is a {workload.ref.kind}, which ignores deletion costs"
    if any(pod.has_foreign_deletion_cost for pod in workload.pods):
        return "another client sets its pods' deletion cost"
    return None


def _uses_deletion_costs(workload: Workload) -> bool:
    return workload.pods[0].owner.kind in ("ReplicaSet", "ReplicationController")


def _has_surplus_pods(workload: Workload) -> bool:
    """Return True if a ReplicaSet is about to delete pods, as in a scale-down or at the end of a hand-over."""
    records = workload.replica_sets or filter(None, [workload.record])
    desired_replicas = {record.ref: record.replicas for record in records}
    pod_counts = Counter(pod.owner for pod in workload.pods)
    return any(count > desired_replicas.get(owner, 0) for owner, count in pod_counts.items())


def _get_update_sort_key(update: CostUpdate) -> tuple[int, int]:
    """Order updates so that a concurrent scale-down deletes the right pods.

    Costs are removed and raised from the highest down, and then lowered from the lowest up.
    """
    old_cost = update.pod.deletion_cost or 0
    if update.cost is None:
        return 0, -old_cost
    return (1, -update.cost) if update.cost > old_cost else (2, update.cost)


def compute_deletion_costs(workload: Workload, topology_keys: Sequence[str], nodes: NodeIndex) -> dict[str, int]:
    """Return the deletion cost of each scheduled pod of `workload`, by pod name.

    The costs are positive, so that a pod without one is deleted first. `topology_keys` are ordered widest first, and
    exclude the hostname.
    """
    age_by_replica_set = {replica_set.ref: age for age, replica_set in enumerate(workload.replica_sets)}
    pods = [pod for pod in workload.pods if pod.node]
    pods_by_age: defaultdict[int, list[PodRecord]] = defaultdict(list)
    for pod in pods:
        pods_by_age[age_by_replica_set.get(pod.owner, 0)].append(pod)
    newest_first = [pods_by_age[age] for age in sorted(pods_by_age)]
    domain_paths = {name: (*nodes.get_domain_path(name, topology_keys), name) for name in {pod.node for pod in pods}}
    capacity = _compute_capacity(pods, domain_paths)
    if sum(replica_set.replicas for replica_set in workload.replica_sets) <= _MAX_CROSS_REVISION_REPLICAS:
        # Old revisions sort after the new one, so their pods are deleted first in domains that have new pods.
        return _compute_revision_costs(newest_first, domain_paths, capacity)
    return {
        name: cost
        for revision_pods in newest_first
        for name, cost in _compute_revision_costs([revision_pods], domain_paths, capacity).items()
    }


def _compute_capacity(pods: list[PodRecord], domain_paths: dict[str, DomainPath]) -> int:
    """Return the number of indexes in the widest domain that the costs encode. Retain the current one if it fits."""

    def round_up(count: int) -> int:
        return max(_MIN_CAPACITY, 1 << (count - 1).bit_length())

    max_count = max(Counter(domain_paths[pod.node][0] for pod in pods).values(), default=1)
    current_capacity = round_up(max([0, *(pod.deletion_cost or 0 for pod in pods)]) // _COST_STEP + 1)
    fits = max_count <= current_capacity < _CAPACITY_SHRINK_RATIO * max_count
    return current_capacity if fits else round_up(max_count)


def _compute_revision_costs(
    revisions: list[list[PodRecord]], domain_paths: dict[str, DomainPath], capacity: int
) -> dict[str, int]:
    # A pod's sort key is the age of its revision, followed by the indexes assigned so far, widest domain first.
    sort_keys: dict[str, tuple[int, ...]] = {pod.name: (age,) for age, pods in enumerate(revisions) for pod in pods}
    # Ties are broken by the current cost, which preserves the existing order.
    pods = sorted((pod for pods in revisions for pod in pods), key=lambda pod: (-(pod.deletion_cost or 0), pod.name))
    for depth in range(max(map(len, domain_paths.values()), default=0), 0, -1):
        pods_by_domain = defaultdict(list)
        for pod in pods:
            pods_by_domain[domain_paths[pod.node][:depth]].append(pod)
        for domain_pods in pods_by_domain.values():
            domain_pods.sort(key=lambda pod: sort_keys[pod.name])
            ordered_pods = _preserve_existing_order(domain_pods, sort_keys, capacity) if depth == 1 else domain_pods
            for index, pod in enumerate(ordered_pods):
                age, *narrower_indexes = sort_keys[pod.name]
                sort_keys[pod.name] = (age, index, *narrower_indexes)
    return _encode_costs({name: sort_key[1:] for name, sort_key in sort_keys.items()}, capacity)


def _preserve_existing_order(
    pods: list[PodRecord], sort_keys: dict[str, tuple[int, ...]], capacity: int
) -> list[PodRecord]:
    """Reorder pods with equal `sort_keys` to retain their current indexes, so that a gap costs only one patch."""
    ordered_pods: list[PodRecord] = []
    for _, group in groupby(pods, key=lambda pod: sort_keys[pod.name]):
        ordered_pods += _order_tied_pods(list(group), len(ordered_pods), capacity)
    return ordered_pods


def _order_tied_pods(tied_pods: list[PodRecord], start_index: int, capacity: int) -> Iterable[PodRecord]:
    """Order `tied_pods` from `start_index`. A pod whose cost encodes an index in that range retains the index."""
    indexes = range(start_index, start_index + len(tied_pods))
    unchanged_pods = {
        index: pod
        for pod in tied_pods
        if pod.deletion_cost and (index := capacity - 1 - pod.deletion_cost // _COST_STEP) in indexes
    }
    unchanged_names = {pod.name for pod in unchanged_pods.values()}
    reindexed_pods = (pod for pod in tied_pods if pod.name not in unchanged_names)
    return [unchanged_pods.get(index) or next(reindexed_pods) for index in indexes]


def _encode_costs(indexes_by_pod: dict[str, tuple[int, ...]], capacity: int) -> dict[str, int]:
    """Encode each pod's indexes, widest domain first. The narrower ones order the pods that share the first."""
    cost_by_indexes = {}
    for first_index, group in groupby(sorted(set(indexes_by_pod.values())), key=lambda indexes: indexes[0]):
        for offset, indexes in enumerate(group, 1):
            cost_by_indexes[indexes] = _COST_STEP * (capacity - first_index) - min(offset, _COST_STEP - 1)
    return {name: cost_by_indexes[indexes] for name, indexes in indexes_by_pod.items()}
