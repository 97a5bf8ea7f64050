"""Lists the other pods of a new pod's workload, and counts them by domain."""

from collections.abc import Iterable

from webhook.admission.context import AdmissionContext
from webhook.admission.rules.spread.usable_nodes import compute_usable_nodes, resolve_pod_max_skews
from webhook.api.meta import Manifest, ObjectRef
from webhook.api.selectors import format_label_selector
from webhook.placement.hard_rules import HardRuleKind, parse_hard_rules
from webhook.placement.records import PodRecord
from webhook.placement.resource_index import NodeSet
from webhook.placement.skew import ReplicaDistribution

# Each required pod affinity term costs one more list of pods. Further terms are left to the scheduler.
_MAX_AFFINITY_TERMS = 3


def find_siblings(context: AdmissionContext, owner: ObjectRef, selector: Manifest) -> list[PodRecord] | None:
    """Return the other replicas of `owner` that are not terminating, or None if they cannot be listed."""
    pods: list[PodRecord] | None = context.find_object("Pod", format_label_selector(selector))
    if pods is None:
        return None
    # A stale list may still show the StatefulSet member that this pod replaces, which has the same name.
    own_name = context.pod.metadata.name
    return [pod for pod in pods if pod.owner == owner and not (pod.deleting or pod.is_standby or pod.name == own_name)]


def compute_distribution(
    context: AdmissionContext, pods: Iterable[PodRecord], allowed_nodes: NodeSet
) -> ReplicaDistribution:
    """Count the scheduled `pods` over the domains in which the new pod can use one of `allowed_nodes`."""
    return ReplicaDistribution.from_node_names(
        (pod.node for pod in pods),
        resolve_pod_max_skews(context),
        compute_usable_nodes(context) & allowed_nodes,
        context.snapshot.nodes,
    )


def find_pod_affinity_nodes(context: AdmissionContext, siblings: list[PodRecord]) -> NodeSet:
    """Return the nodes that satisfy the required pod affinity of `siblings`. Only their namespace is searched."""
    nodes, affinity = context.snapshot.nodes, context.pod.spec.affinity
    allowed_nodes = nodes.all_nodes
    if not (siblings and affinity and affinity.pod_affinity):
        return allowed_nodes
    # Unlike the new pod, a sibling has been validated, and its `matchLabelKeys` are merged into its selectors.
    rules = [
        rule
        for rule in parse_hard_rules(siblings[0].template.decode_pod())
        if rule.kind is HardRuleKind.AFFINITY and rule.namespaces == (context.request.namespace,)
    ]
    for rule in rules[:_MAX_AFFINITY_TERMS]:
        pods: list[PodRecord] = context.find_object("Pod", format_label_selector(rule.selector)) or []
        paths = {nodes.get_domain_path(pod.node, (rule.topology_key,)) for pod in pods}
        domains = (domain for (domain,) in paths if domain is not None)
        allowed_nodes &= nodes.get_nodes_in_domains(rule.topology_key, domains)
    return allowed_nodes
