"""Selects the domains for the successor of a pod that `upkeep.evictFirst` evicted from a Deployment."""

from webhook.admission.context import AdmissionContext
from webhook.admission.rules.spread.usable_nodes import get_evacuating_nodes
from webhook.admission.rules.targets.siblings import (
    compute_distribution,
    find_pod_affinity_nodes,
    find_siblings,
)
from webhook.api.annotations import TEMPLATE_HASH_LABEL
from webhook.api.meta import OwnerReference
from webhook.api.selectors import is_label_value
from webhook.placement.records import PodRecord, WorkloadRecord
from webhook.placement.skew import is_serving
from webhook.placement.target_domains import MAX_TARGETED_REPLICAS, TargetDomains, find_least_populated_domains


def find_successor_targets(context: AdmissionContext, replica_set: OwnerReference) -> TargetDomains:
    """Return the least populated domains if the pod is the only missing replica of a Deployment that cannot surge.

    Pods that are created together all see the same siblings, so they would all prefer the same domain. They get no
    targets, because more than one replica is missing or a sibling is not ready yet.
    """
    template_hash = context.pod.metadata.labels.get(TEMPLATE_HASH_LABEL, "")
    deployment_name = replica_set.name.removesuffix(f"-{template_hash}")
    if deployment_name == replica_set.name or not is_label_value(template_hash):
        return {}
    deployment: WorkloadRecord | None = context.find_object("Deployment", deployment_name)
    if not deployment or deployment.can_surge or not 2 <= deployment.replicas <= MAX_TARGETED_REPLICAS:
        return {}
    owner, selector = replica_set.to_object_ref(context.request.namespace), {TEMPLATE_HASH_LABEL: template_hash}
    siblings = find_siblings(context, owner, {"matchLabels": selector}) or []
    if len(siblings) not in (deployment.replicas - 1, deployment.replicas):
        return {}
    nodes, evacuating_nodes = context.snapshot.nodes, get_evacuating_nodes(context)
    evacuating_pods = {pod.name: pod for pod in siblings if evacuating_nodes & nodes.get_nodes_by_name([pod.node])}
    if not all(is_serving(pod, nodes) or pod.name in evacuating_pods for pod in siblings):
        return {}
    distribution = compute_distribution(context, siblings, find_pod_affinity_nodes(context, siblings))
    if len(siblings) == deployment.replicas:
        # The list is stale, and still shows the evicted pod. Assume the one that the planner tries first.
        if evacuating_pods:
            evicted_path = distribution.get_domain_path(min(evacuating_pods.values(), key=_get_eviction_rank).node)
        elif distribution.is_uneven:
            paths = sorted({distribution.get_domain_path(pod.node) for pod in siblings}, key=str)
            evicted_path = max(paths, key=distribution.get_replica_counts)
        else:
            return {}
        distribution = distribution.with_added_replicas(-1, evicted_path)
    return find_least_populated_domains(distribution)


def _get_eviction_rank(pod: PodRecord) -> tuple[bool, int, str]:
    return pod.ready, pod.deletion_cost or 0, pod.name
