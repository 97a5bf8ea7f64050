"""Finds the nodes that a new pod can use, and whether its preferences allow spreading it over them."""

from collections.abc import Sequence
from contextlib import suppress

from webhook.admission.context import AdmissionContext
from webhook.admission.decision import SkipReason
from webhook.admission.rules.spread.selectors import find_owner_record
from webhook.api.meta import Manifest
from webhook.api.pod import Affinity, NodeAffinity, PodSpec, PreferredSchedulingTerm
from webhook.api.quantity import QuantityError
from webhook.api.resources import compute_effective_resources
from webhook.api.selectors import HOSTNAME_LABEL
from webhook.formatting import escape_control_characters
from webhook.placement.feasibility import get_large_enough_nodes, get_preferred_nodes, get_selected_nodes
from webhook.placement.resource_index import NodeSet
from webhook.placement.skew import MaxSkewByKey, resolve_max_skews, sort_topology_keys


def get_evacuating_nodes(context: AdmissionContext) -> NodeSet:
    return context.snapshot.nodes.get_untolerated_nodes(context.pod.spec.tolerations, context.policy.evacuate_taints)


def compute_usable_nodes(context: AdmissionContext) -> NodeSet:
    """Return the nodes on which the pod could run if they were empty, ignoring its volumes and its pod affinity."""
    spec, nodes = context.pod.spec, context.snapshot.nodes
    usable_nodes = get_selected_nodes(spec, get_evacuating_nodes(context), nodes)
    with suppress(QuantityError):
        usable_nodes &= get_large_enough_nodes(compute_effective_resources(spec), nodes)
    return usable_nodes


def resolve_pod_max_skews(context: AdmissionContext) -> MaxSkewByKey:
    """Return maxSkew for each topology key of the config and of the pod's constraints."""
    return resolve_max_skews(context.pod.spec, context.policy.get_max_skews("ReplicaSet") or {})


def list_declared_preferences(context: AdmissionContext) -> tuple[PreferredSchedulingTerm, ...]:
    """Return the pod's preferred node affinity terms, without the one that Podwright added before a reinvocation."""
    terms = context.pod.spec.get_preferred_node_terms()
    if terms and context.patch_builder.is_rule_possibly_applied("steer"):
        topology_keys = resolve_pod_max_skews(context)
        for index, term in reversed(list(enumerate(terms))):
            requirements = term.preference.match_expressions
            if term.weight == 100 and all(item.key in topology_keys and item.operator == "In" for item in requirements):
                return terms[:index] + terms[index + 1 :]
    return terms


def find_unpreferred_topology_key(context: AdmissionContext) -> str | None:
    """Return a topology key with a usable domain in which no node satisfies the pod's preferred node affinity."""
    if not (terms := list_declared_preferences(context)):
        return None
    nodes, usable_nodes = context.snapshot.nodes, compute_usable_nodes(context)
    declared_spec = PodSpec(affinity=Affinity(NodeAffinity(preferred=terms)))
    preferred_nodes = get_preferred_nodes(declared_spec, usable_nodes, nodes)
    for key in sort_topology_keys(resolve_pod_max_skews(context), nodes):
        if nodes.get_domains((key,), preferred_nodes) != nodes.get_domains((key,), usable_nodes):
            return key
    return None


def find_node_shortage(
    context: AdmissionContext, constraints: Sequence[Manifest], topology_key: str
) -> SkipReason | None:
    """Return why an even spread over `topology_key` would defeat a soft hostname constraint in `constraints`, or None.

    For example, 9 replicas in zones of 5, 3 and 1 nodes can each have a node, but not if each zone gets 3 of them.
    """
    pairs = ((constraint.get("topologyKey"), constraint.get("whenUnsatisfiable")) for constraint in constraints)
    if (HOSTNAME_LABEL, "ScheduleAnyway") not in pairs:
        return None
    nodes, usable_nodes = context.snapshot.nodes, compute_usable_nodes(context)
    if len(domains := nodes.get_domains((topology_key,), usable_nodes)) < 2:
        return None
    if not (owner := find_owner_record(context)):
        return SkipReason(
            "its pods have a soft hostname constraint, and its replica count is unknown", "declare that constraint"
        )
    node_count, (domain,) = min(
        ((nodes.get_nodes_in_domains(topology_key, domain) & usable_nodes).bit_count(), domain) for domain in domains
    )
    if node_count >= (even_share := -(-owner.final_replicas // len(domains))):
        return None
    return SkipReason(
        f"its pods have a soft hostname constraint, and {escape_control_characters(domain)} has usable nodes for only "
        f"{node_count} of its share of {even_share} replicas",
        "add nodes there, or declare that constraint",
    )
