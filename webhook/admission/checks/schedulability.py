"""Warns about a pod that has no feasible node, and about replicas that share one failure domain.

Reads: spec.topologySpreadConstraints, and the pod's node selection and tolerations.
"""

from itertools import islice

from webhook.admission.checks.missing_spread import OPT_OUT_REMEDIATION
from webhook.admission.context import AdmissionContext
from webhook.admission.decision import DeniedBy
from webhook.api.meta import Labels, Manifest
from webhook.api.pod import PodSpec, Toleration
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL, matches_label_selector
from webhook.formatting import escape_control_characters, format_count, format_list, quote_text
from webhook.placement.node_index import NodeIndex
from webhook.placement.resource_index import NodeSet

# Managed clusters add the GPU toleration at admission, so it is not in the pod template.
TOLERATION_REMEDIATION = "add a toleration, unless an admission plugin does"
# These taints reflect a temporary node state, such as a drain or an outage, not a misconfigured pod.
_TRANSIENT_TAINT_TOLERATIONS = tuple(
    Toleration(key, "Exists")
    for key in (
        *(f"node.kubernetes.io/{state}" for state in ("not-ready", "unreachable", "unschedulable", "out-of-service")),
        *(f"node.kubernetes.io/{resource}-pressure" for resource in ("memory", "disk", "pid")),
        "node.kubernetes.io/network-unavailable",
        "node.cloudprovider.kubernetes.io/uninitialized",
        "node.cloudprovider.kubernetes.io/shutdown",
        "ToBeDeletedByClusterAutoscaler",
        "karpenter.sh/disrupted",
        "karpenter.sh/unregistered",
    )
)


def find_tolerated_nodes(spec: PodSpec, nodes: NodeIndex) -> NodeSet:
    """Return the nodes without a permanent untolerated taint, or all nodes if nodeName bypasses the scheduler."""
    if spec.node_name:
        return nodes.all_nodes
    return nodes.all_nodes & ~nodes.get_untolerated_nodes((*spec.tolerations, *_TRANSIENT_TAINT_TOLERATIONS))


def find_general_purpose_nodes(nodes: NodeIndex) -> NodeSet:
    """Return the nodes without a permanent taint, or all nodes if there are none.

    Control plane nodes and tainted pools are often missing a label that all other nodes have.
    """
    return find_tolerated_nodes(PodSpec(), nodes) or nodes.all_nodes


def find_possibly_tolerated_nodes(spec: PodSpec, nodes: NodeIndex) -> NodeSet:
    """Return the tolerated nodes, or all nodes if the pod has a RuntimeClass, which can add unknown tolerations."""
    return nodes.all_nodes if spec.runtime_class_name else find_tolerated_nodes(spec, nodes)


def format_untolerated_taints(spec: PodSpec, nodes: NodeIndex, candidate_nodes: NodeSet) -> str:
    """Format the permanent untolerated taints of a sample of `candidate_nodes`. Nodes in a pool have equal taints."""
    tolerations = (*spec.tolerations, *_TRANSIENT_TAINT_TOLERATIONS)
    taints = {
        escape_control_characters(f"{key}={value}:{effect}" if value else f"{key}:{effect}")
        for node in islice(nodes.iter_nodes(candidate_nodes), 50)
        for (key, effect), value in node.get_blocking_taints().items()
        if not any(toleration.tolerates_taint(key, value, effect) for toleration in tolerations)
    }
    return format_list(sorted(taints), max_items=3)


def check_no_feasible_node(context: AdmissionContext) -> None:
    spec, nodes, owner = context.pod.spec, context.snapshot.nodes, context.pod.get_controller()
    selected_nodes = nodes.get_nodes_selected_by(spec)
    # A DaemonSet that selects no node creates no pods, and a custom scheduler may provide its own nodes.
    if (owner and owner.kind == "DaemonSet") or spec.scheduler_name != "default-scheduler":
        return
    if selected_nodes & find_possibly_tolerated_nodes(spec, nodes) or any(
        finding.id.startswith("dedicated/") for finding in context.decision.findings
    ):
        return
    consequence = "so it stays Pending unless an autoscaler adds a matching node"
    if selected_nodes:
        taints = format_untolerated_taints(spec, nodes, selected_nodes)
        message = (
            f"every node that the pod selects has an untolerated taint ({taints}), {consequence}; "
            f"{TOLERATION_REMEDIATION}"
        )
        path = "/spec/tolerations"
    elif spec.node_name and not nodes.get(spec.node_name):
        message, path = f"there is no node {quote_text(spec.node_name)}; correct or remove nodeName", "/spec/nodeName"
    else:
        constraint_name, path = _find_unsatisfied_constraint(spec, nodes)
        message = f"no node matches the pod's {constraint_name} now, {consequence}; correct it, or label a node"
    context.add_finding("placement/no-node", DeniedBy.NONE, message, path)


def check_selector_mismatch(context: AdmissionContext) -> None:
    for index, constraint in enumerate(context.pod.spec.topology_spread_constraints):
        if problem := _find_selector_problem(constraint, context.pod.metadata.labels):
            message = (
                f"the spread constraint for {quote_text(str(constraint.get('topologyKey')))} {problem}, "
                "so the scheduler does not count the replicas and may put them all in one domain; "
                "select labels that the pod has"
            )
            path = f"/spec/topologySpreadConstraints/{index}/labelSelector"
            context.add_finding("spread/selector-mismatch", DeniedBy.NONE, message, path)


def check_min_domains(context: AdmissionContext, replica_count: int) -> None:
    """Warn if a hard constraint's `minDomains` leaves some of `replica_count` pods Pending.

    With fewer domains than `minDomains`, the scheduler takes the smallest domain to be empty, so each domain holds at
    most `maxSkew` pods. For example, 2 zones with minDomains 3 and maxSkew 1 hold 2 pods.
    """
    spec, nodes = context.pod.spec, context.snapshot.nodes
    for index, constraint in enumerate(spec.topology_spread_constraints):
        match constraint:
            case {
                "whenUnsatisfiable": "DoNotSchedule",
                "topologyKey": str(key),
                "minDomains": int(min_domains),
                "maxSkew": int(max_skew),
            } if not _find_selector_problem(constraint, context.pod.metadata.labels):
                selected_nodes = nodes.get_nodes_selected_by(spec)
                tolerated_nodes = find_possibly_tolerated_nodes(spec, nodes)
                counted_nodes = nodes.all_nodes if constraint.get("nodeAffinityPolicy") == "Ignore" else selected_nodes
                if constraint.get("nodeTaintsPolicy") == "Honor":
                    counted_nodes &= tolerated_nodes
                domain_count = len(nodes.get_domains((key,), counted_nodes))
                max_pod_count = max_skew * len(nodes.get_domains((key,), selected_nodes & tolerated_nodes))
                if domain_count < min_domains and 0 < max_pod_count < replica_count:
                    message = (
                        f"minDomains is {min_domains}, but its nodes have {format_count(domain_count, 'value')} of "
                        f"{quote_text(key)}, so {replica_count - max_pod_count} of {replica_count} replicas stay "
                        "Pending unless an autoscaler adds a domain; lower minDomains, or add nodes"
                    )
                    path = f"/spec/topologySpreadConstraints/{index}/minDomains"
                    context.add_finding("spread/too-few-domains", DeniedBy.NONE, message, path)


def check_single_domain(context: AdmissionContext, replica_count: int) -> None:
    """Warn if the pod's node selection restricts all replicas to one of several topology domains."""
    spec, nodes, owner = context.pod.spec, context.snapshot.nodes, context.pod.get_controller()
    # A Job serves no traffic, and is often pinned near its data.
    if (owner and owner.kind == "Job") or context.pod.has_spread_opt_out():
        return
    tolerated_nodes = find_tolerated_nodes(spec, nodes)
    feasible_nodes = tolerated_nodes & nodes.get_nodes_selected_by(spec)
    if feasible_nodes == tolerated_nodes:
        return
    for key in dict.fromkeys((ZONE_LABEL, *context.policy.spread_constraints)):
        if key == HOSTNAME_LABEL or feasible_nodes & ~nodes.get_nodes_with_label(key):
            continue
        feasible_domains = nodes.get_domains((key,), feasible_nodes)
        tolerated_domains = nodes.get_domains((key,), tolerated_nodes)
        if len(feasible_domains) == 1 < len(tolerated_domains):
            ((domain,),) = feasible_domains
            message = (
                f"its {replica_count} replicas can only run in {key}={escape_control_characters(domain)}, "
                f"one of {len(tolerated_domains)}, so they fail together; "
                f"allow nodes in other domains, or {OPT_OUT_REMEDIATION}"
            )
            path = "/spec/nodeSelector" if key in (spec.node_selector or ()) else "/spec"
            context.add_finding("spread/one-domain", DeniedBy.NONE, message, path)
            return


def _find_selector_problem(constraint: Manifest, labels: Labels) -> str | None:
    """Return why the scheduler does not count a pod with `labels` for the spread `constraint`, or None if it does."""
    selector = constraint.get("labelSelector")
    if selector is None:
        return "has no labelSelector"
    if not matches_label_selector(selector, labels):
        return "does not select the pod's own labels"
    # Unlike elsewhere in the API, an empty selector matches no pod. Each of matchLabelKeys adds a requirement to it.
    label_keys = constraint.get("matchLabelKeys")
    has_label_key = isinstance(label_keys, list) and any(key in label_keys for key in labels)
    return None if has_label_key or any(selector.values()) else "has an empty labelSelector"


def _find_unsatisfied_constraint(spec: PodSpec, nodes: NodeIndex) -> tuple[str, str]:
    """Return a description and the JSON pointer of the smallest part of the node selection that matches no node."""
    labels = spec.node_selector or {}
    if not nodes.get_nodes_matching_labels(labels):
        unmatched_labels = {
            key: value for key, value in labels.items() if not nodes.get_nodes_matching_labels({key: value})
        } or labels
        pairs = format_list(
            (escape_control_characters(f"{key}={value}") for key, value in unmatched_labels.items()), max_items=3
        )
        return f"nodeSelector {pairs}", "/spec/nodeSelector"
    if not nodes.get_nodes_matching_terms(spec.get_required_node_terms()):
        return "required node affinity", "/spec/affinity/nodeAffinity"
    constraints = {
        "nodeName": spec.node_name,
        "nodeSelector": labels,
        "required node affinity": spec.get_required_node_terms(),
    }
    return " together with its ".join(name for name, value in constraints.items() if value), "/spec"
