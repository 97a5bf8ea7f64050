"""Checks that node labels support the topology keys in `spread.levels`."""

from collections import defaultdict

from webhook.admission.checks.schedulability import find_general_purpose_nodes
from webhook.admission.rules.spread.constraints import should_drop_soft_constraint
from webhook.api.selectors import ZONE_LABEL
from webhook.formatting import format_list
from webhook.placement.node_index import NodeIndex
from webhook.reports.analysis.location_keys import is_location_key
from webhook.reports.doctor.context import UNKNOWN_CONFIG_SUMMARY, CheckContext, CheckResult


async def check_spread(context: CheckContext, check: CheckResult) -> str:
    if not context.state.is_config_known:
        return UNKNOWN_CONFIG_SUMMARY
    nodes = context.snapshot.nodes
    policies_by_path = {
        policy.get_config_path("spread.levels"): policy
        for policy in context.resolver.all_policies
        if policy.spread_constraints
    }
    keys = dict.fromkeys(key for policy in policies_by_path.values() for key in policy.spread_constraints)
    for key in keys:
        _check_label_coverage(context, check, key)
        if key != ZONE_LABEL and is_location_key(key):
            _check_domain_uniqueness(nodes, check, key)
    zones = {node.metadata.labels[ZONE_LABEL] for node in nodes.iter_nodes(nodes.get_nodes_with_label(ZONE_LABEL))}
    for config_path, policy in policies_by_path.items():
        if len(zones) > 1 and ZONE_LABEL not in policy.spread_constraints:
            message = (
                f"the nodes are in {len(zones)} zones, which {config_path} omits; "
                "injected constraints replace the scheduler's own spread over zones"
            )
            check.add_warning("doctor/zones-omitted", message, f"Add {ZONE_LABEL} to {config_path}.")
        if not policy.has_explicit_constraints and context.snapshot.has_karpenter():
            message = (
                "Karpenter provisions nodes even for soft constraints, "
                f"so nothing is injected until {config_path} is set"
            )
            check.add_warning(
                "doctor/karpenter",
                message,
                f"Set {config_path}: to the topology keys that are worth the cost, or to [].",
            )
    coverage = (f"{key} on {nodes.get_nodes_with_label(key).bit_count():,}" for key in keys)
    return f"of {len(nodes):,} nodes, {format_list(coverage)}" if keys else "off"


def _check_label_coverage(context: CheckContext, check: CheckResult, topology_key: str) -> None:
    nodes = context.snapshot.nodes
    workload_nodes = find_general_purpose_nodes(nodes)
    for pool in context.resolver.hosts.pools:
        workload_nodes |= pool.get_nodes(nodes)
    labelled_nodes = workload_nodes & nodes.get_nodes_with_label(topology_key)
    if unlabelled_nodes := context.list_node_names(workload_nodes & ~labelled_nodes):
        is_dropped = should_drop_soft_constraint(nodes, topology_key, workload_nodes, labelled_nodes)
        effect = "pods that could run there are not spread over it" if is_dropped else "spread pods avoid those nodes"
        message = (
            f"{topology_key} is missing on {len(unlabelled_nodes):,} of {workload_nodes.bit_count():,} nodes "
            f"({format_list(unlabelled_nodes, max_items=3)}), so {effect}"
        )
        command = f"kubectl label node {unlabelled_nodes[0]} {topology_key}=VALUE"
        remediation = f"Run `{command}` for each, or change spread.levels."
        check.add_warning("doctor/label-missing", message, remediation)


def _check_domain_uniqueness(nodes: NodeIndex, check: CheckResult, topology_key: str) -> None:
    """Warn of label values that recur in several zones: the scheduler treats `rack-1` in two zones as one domain."""
    zones_by_domain: dict[str, set[str]] = defaultdict(set)
    for node in nodes.iter_nodes(nodes.get_nodes_with_label(topology_key) & nodes.get_nodes_with_label(ZONE_LABEL)):
        zones_by_domain[node.metadata.labels[topology_key]].add(node.metadata.labels[ZONE_LABEL])
    # A key wider than the zone, such as the region, legitimately spans zones. Each zone is then in exactly one domain.
    divides_zones = sum(map(len, zones_by_domain.values())) > len(set().union(*zones_by_domain.values()))
    if divides_zones and (reused_names := sorted(name for name, zones in zones_by_domain.items() if len(zones) > 1)):
        message = (
            f"{topology_key} has the same value in several zones ({format_list(reused_names)}), "
            "which counts as one domain"
        )
        remediation = f"Make the values unique, such as {min(zones_by_domain[reused_names[0]])}-{reused_names[0]}."
        check.add_warning("doctor/name-reused", message, remediation)
