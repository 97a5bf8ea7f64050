"""Checks nodes, pods and DaemonSets against the `hosts` section of the config."""

import msgspec

from webhook.admission.rules import dedicated, host_ports
from webhook.admission.unmutated_pods import find_unapplied_rules
from webhook.api.defaulting import apply_api_defaults
from webhook.api.kinds import build_type_meta
from webhook.api.meta import Manifest, ObjectRef
from webhook.api.pod_templates import build_pod_from_manifest
from webhook.cluster.queries import fetch_by_ref, list_pods_on_node
from webhook.formatting import format_list
from webhook.install import placeholders
from webhook.policy.hosts import DedicatedPool
from webhook.reports.doctor.context import UNKNOWN_CONFIG_SUMMARY, CheckContext, CheckResult

_DISABLED_SUMMARY = "off"


async def check_dedicated_hosts(context: CheckContext, check: CheckResult) -> str:
    pools, dedicated_nodes = context.resolver.hosts.pools, 0
    if not pools:
        return _DISABLED_SUMMARY if context.state.is_config_known else UNKNOWN_CONFIG_SUMMARY
    for pool in pools:
        dedicated_nodes |= pool.get_nodes(context.snapshot.nodes)
        _check_taints(context, check, pool)
    await context.reader.visit_objects(
        "DaemonSet",
        lambda item: _check_daemon_set(context, check, msgspec.json.decode(item) | build_type_meta("DaemonSet")),
    )
    return f"{dedicated_nodes.bit_count():,} of {len(context.snapshot.nodes):,} nodes"


async def check_host_limits(context: CheckContext, check: CheckResult) -> str:
    hosts, nodes = context.resolver.hosts, context.snapshot.nodes
    if not context.resolver.config.hosts.limits:
        return _DISABLED_SUMMARY if context.state.is_config_known else UNKNOWN_CONFIG_SUMMARY
    for index, limit in enumerate(context.resolver.config.hosts.limits):
        if not nodes.get_nodes_matching_labels(limit.node_selector):
            check.add_warning(
                "doctor/no-such-node", f"hosts.limits[{index}] selects no node", "Correct its nodeSelector."
            )
    if context.resolver.cluster_policy.observe:
        return "not enforced, with mode: observe"
    pods = await fetch_by_ref(
        context.client, ObjectRef("Pod", context.install_namespace, placeholders.PLACEHOLDER_SELECTOR)
    )
    limited_nodes = {
        node.metadata.name: node
        for node in nodes.iter_nodes(hosts.get_nodes_with_limits(nodes))
        if hosts.compute_reserved_resources(node)
    }
    pinned_pods = [(pod.pinned_node, pod) for pod in pods if pod.pinned_node in limited_nodes]
    for name in sorted({name for name, pod in pinned_pods if placeholders.is_over_limit(limited_nodes[name], pod)}):
        message = (
            f"the pods on node {name} request more than hosts.limits allows; "
            "no new pod fits until their requests decrease"
        )
        check.add_warning("doctor/over-limit", message, "Move some of its pods, or raise the limit.")
    if unenforced_nodes := sorted(limited_nodes.keys() - dict(pinned_pods).keys()):
        message = (
            f"there is no placeholder pod for {format_list(unenforced_nodes)}, so hosts.limits is not enforced there"
        )
        check.add_error("doctor/limit-not-kept", message, "Fix the checks above, or see the log of the Lease's holder.")
    return f"{len(limited_nodes):,} of {len(nodes):,} nodes"


async def check_host_ips(context: CheckContext, check: CheckResult) -> str:
    ips = context.resolver.hosts.ips
    if not ips:
        return _DISABLED_SUMMARY if context.state.is_config_known else UNKNOWN_CONFIG_SUMMARY
    if unknown_nodes := [name for name in ips if context.snapshot.nodes.get(name) is None]:
        check.add_warning(
            "doctor/no-such-node",
            f"hosts.ips lists {format_list(unknown_nodes)}, which is not a node",
            "Correct the name.",
        )
    # A host port without a hostIP binds that port on all of the node's IPs.
    blocking_pods = [
        f"{pod.namespace}/{pod.name}"
        for node in ips
        for pod in await list_pods_on_node(context.client, node)
        if pod.host_ports
        and host_ports.RULE_NAME in find_unapplied_rules(pod.template, context.snapshot, context.resolver)
    ]
    if blocking_pods:
        message = (
            f"pod {format_list(blocking_pods)} got no IP from hosts.ips, "
            "and binds its host ports on every IP of its node"
        )
        check.add_warning("doctor/no-host-ip", message, "Delete such a pod, so that its replacement gets one.")
    return f"{len(ips) - len(unknown_nodes):,} of {len(context.snapshot.nodes):,} nodes"


def _check_taints(context: CheckContext, check: CheckResult, pool: DedicatedPool) -> None:
    nodes, entry = context.snapshot.nodes, pool.entry
    pool_nodes = list(nodes.iter_nodes(pool.get_nodes(nodes)))
    if not pool_nodes:
        remediation = f"Run `kubectl label node NAME {pool.label}`, and add the matching taint."
        check.add_warning(
            "doctor/no-such-node", f"no node has the label {pool.label} of {pool.config_path}", remediation
        )
    taint = entry.label, "NoSchedule"
    if untainted_nodes := sorted(
        node.metadata.name for node in pool_nodes if node.get_blocking_taints().get(taint) != entry.value
    ):
        message = (
            f"{format_list(untainted_nodes)}: labelled {pool.label} but without the matching taint, "
            "so any pod can run there"
        )
        remediation = f"Run `kubectl taint nodes -l {pool.label} {pool.label}:NoSchedule --overwrite`."
        check.add_error("doctor/taint-missing", message, remediation)


def _check_daemon_set(context: CheckContext, check: CheckResult, daemon_set: Manifest) -> None:
    namespace, nodes = daemon_set["metadata"]["namespace"], context.snapshot.nodes
    title = f"DaemonSet {namespace}/{daemon_set['metadata']['name']}"
    pod, policy = apply_api_defaults(build_pod_from_manifest(daemon_set, namespace)), context.resolve_policy(namespace)
    for pool in context.resolver.hosts.resolve_pools(namespace):
        if not nodes.get_nodes_selected_by(pod.spec) & pool.get_nodes(nodes):
            continue
        is_authorized = policy.exempt or policy.infrastructure or pool.allows_pod(pod.metadata.labels)
        if is_authorized and not dedicated.tolerates_pool_taint(pod.spec, pool):
            remediation = f"If they need it, add the toleration {dedicated.format_toleration(pool)} to its template."
            check.add_warning(
                "doctor/daemon-kept-off", f"{title} gets no pod on the nodes with {pool.label}", remediation
            )
        elif not is_authorized and dedicated.can_run_on_pool(pod.spec, pool):
            message = f"{title} can run on the nodes with {pool.label}, which {pool.config_path} does not authorize"
            remediation = f"Narrow its tolerations, or add {namespace} to infrastructureNamespaces."
            check.add_warning("doctor/daemon-not-entitled", message, remediation)
