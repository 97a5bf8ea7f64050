"""Selects the domains for a StatefulSet member, which usually stays where its volume is first provisioned."""

from collections import Counter

from webhook.admission.context import AdmissionContext
from webhook.admission.rules.spread.constraints import requires_explicit_topology_keys
from webhook.admission.rules.spread.usable_nodes import find_node_shortage
from webhook.admission.rules.spread.volumes import find_bound_volume_nodes, is_unconstrained_by_claims
from webhook.admission.rules.targets.siblings import (
    compute_distribution,
    find_pod_affinity_nodes,
    find_siblings,
)
from webhook.placement.ordinals import assign_domains
from webhook.placement.records import PodRecord, WorkloadRecord
from webhook.placement.skew import DomainCounts, ReplicaDistribution
from webhook.placement.target_domains import MAX_TARGETED_REPLICAS, TargetDomains, find_least_populated_domains

# The maximum number of unscheduled members whose volumes one review reads.
_MAX_VOLUME_LOOKUPS = 12


def find_member_targets(context: AdmissionContext, set_name: str, *, evicts_first: bool) -> TargetDomains:
    """Return the domains for a member of the StatefulSet `set_name`, or {} if it should get no affinity.

    A member gets targets if its volumes will be provisioned where it is scheduled. With `evicts_first`, so does the
    only missing member, among the domains that its bound volumes allow.
    """
    record: WorkloadRecord | None = context.find_object("StatefulSet", set_name)
    if not record or not record.selector or not 2 <= record.replicas <= MAX_TARGETED_REPLICAS:
        return {}
    spec, allowed_nodes = context.pod.spec, context.snapshot.nodes.all_nodes
    if not (widest_key := _find_widest_key(compute_distribution(context, (), allowed_nodes))):
        return {}
    is_new_placement = _should_steer_new_placement(context, record, widest_key.topology_key)
    if not is_new_placement:
        if not evicts_first or spec.resource_claims:
            return {}
        allowed_nodes = find_bound_volume_nodes(context, spec.list_volume_claim_names(context.pod.metadata.name)) or 0
        if not _find_widest_key(compute_distribution(context, (), allowed_nodes)):
            return {}
    if (siblings := find_siblings(context, record.ref, record.selector)) is None:
        return {}
    unplaced_ordinals = _find_unplaced_ordinals(record, siblings)
    if record.is_parallel and context.pod.metadata.name not in unplaced_ordinals:
        context.decision.missing_refs.add(record.ref)  # The cached replica count predates a scale-up.
        return {}
    distribution = compute_distribution(context, siblings, allowed_nodes & find_pod_affinity_nodes(context, siblings))
    if len(unplaced_ordinals) < 2 or (is_new_placement and not record.is_parallel):
        return find_least_populated_domains(distribution)
    return _find_targets_by_ordinal(context, set_name, unplaced_ordinals, distribution) if is_new_placement else {}


def _should_steer_new_placement(context: AdmissionContext, record: WorkloadRecord, topology_key: str) -> bool:
    """Return True if no volume restricts the member yet, and an even spread over `topology_key` does no harm."""
    spec = context.pod.spec
    declared_constraints = list(filter(context.managed_fields.has_spread_constraint, spec.topology_spread_constraints))
    return (
        not (spec.affinity and spec.affinity.pod_affinity and spec.affinity.pod_affinity.required)
        and not requires_explicit_topology_keys(context)
        and not find_node_shortage(context, declared_constraints, topology_key)
        and is_unconstrained_by_claims(context)
    )


def _find_unplaced_ordinals(record: WorkloadRecord, siblings: list[PodRecord]) -> dict[str, int]:
    """Return, by pod name, the ordinals without a scheduled pod."""
    placed_names = {pod.name for pod in siblings if pod.node}
    ordinals = range(record.first_ordinal, record.first_ordinal + record.replicas)
    return {name: ordinal for ordinal in ordinals if (name := f"{record.ref.name}-{ordinal}") not in placed_names}


def _find_widest_key(distribution: ReplicaDistribution) -> DomainCounts | None:
    """Return the counts of the widest topology key that has more than one usable domain."""
    return next((counts for counts in distribution.domain_counts if len(counts.usable_domains) > 1), None)


def _find_targets_by_ordinal(
    context: AdmissionContext, set_name: str, unplaced_ordinals: dict[str, int], distribution: ReplicaDistribution
) -> TargetDomains:
    """Return one domain of the widest topology key. The spread constraints cover the narrower keys."""
    if not (key_counts := _find_widest_key(distribution)):
        return {}
    own_ordinal = unplaced_ordinals[context.pod.metadata.name]
    names = {ordinal: name for name, ordinal in unplaced_ordinals.items() if ordinal != own_ordinal}
    volume_domains = _find_volume_domains(context, names, key_counts.topology_key)
    assignment = assign_domains(
        set_name,
        (ordinal for ordinal in unplaced_ordinals.values() if ordinal not in volume_domains),
        (domain for (domain,) in key_counts.usable_domains),
        key_counts.counts + Counter(volume_domains.values()),
    )
    return {key_counts.topology_key: [assignment[own_ordinal]]}


def _find_volume_domains(context: AdmissionContext, pod_names: dict[int, str], topology_key: str) -> dict[int, str]:
    """Return, by ordinal, the domain of each member in `pod_names` whose bound volumes allow only one."""
    own_name = context.pod.metadata.name
    prefixes = [name.removesuffix(own_name) for name in context.pod.spec.list_volume_claim_names(own_name)]
    domains_by_ordinal: dict[int, str] = {}
    for index, (ordinal, pod_name) in enumerate(list(pod_names.items())[:_MAX_VOLUME_LOOKUPS] if prefixes else ()):
        volume_nodes = find_bound_volume_nodes(context, [prefix + pod_name for prefix in prefixes])
        # A scale-down retains the volumes of the lowest ordinals. If the lowest has none, the other reads are skipped.
        if volume_nodes is None and index == 0:
            break
        if len(domains := context.snapshot.nodes.get_domains((topology_key,), volume_nodes or 0)) == 1:
            [(domains_by_ordinal[ordinal],)] = domains
    return domains_by_ordinal
