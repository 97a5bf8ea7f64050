"""Adds a dedicated pool's toleration to authorized pods, and excludes unauthorized pods that would bypass its taint.

Mutates: spec.tolerations, spec.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.
"""

from webhook.admission.context import AdmissionContext
from webhook.admission.decision import DeniedBy, Reason
from webhook.api.pod import NodeSelectorRequirement, NodeSelectorTerm, PodSpec, Toleration
from webhook.api.selectors import satisfies_requirement
from webhook.formatting import format_list
from webhook.policy.hosts import DedicatedPool

UNAUTHORIZED_ID = "dedicated/not-entitled"
DAEMON_SET_CONTROLLER_USERS = (
    "system:serviceaccount:kube-system:daemon-set-controller",
    "system:kube-controller-manager",
)


def mutate(context: AdmissionContext) -> None:
    if not context.policy.pools or _is_daemon_set_pod(context):
        return
    spec, is_confined = context.pod.spec, False
    for pool in context.policy.pools:
        is_authorized = pool.allows_pod(context.pod.metadata.labels)
        if is_authorized or context.policy.infrastructure:
            _add_pool_toleration(context, pool)
        elif can_run_on_pool(spec, pool) and not _is_bound_to_pool_node(context, pool):
            _exclude_pool_nodes(context, pool)
        # Confining to a second pool would require nodes in both. With nodeName, the kubelet would reject the pod.
        if is_authorized and pool.entry.confine and not is_confined and not spec.node_name:
            is_confined = True
            reason = Reason(
                "dedicated", pool.config_path, f"{pool.config_path} confines its pods to nodes with {pool.label}"
            )
            context.patch_builder.require_node_label(
                NodeSelectorRequirement(pool.entry.label, "In", (pool.entry.value,)), reason
            )


def validate(context: AdmissionContext) -> None:
    if not context.policy.pools:
        return
    is_daemon_set_pod, spec = _is_daemon_set_pod(context), context.pod.spec
    if is_daemon_set_pod and not context.is_preview:
        return
    for pool in context.policy.pools:
        if not (pool.allows_pod(context.pod.metadata.labels) or context.policy.infrastructure):
            if can_run_on_pool(spec, pool):
                path = "/spec/nodeName" if spec.node_name else "/spec/tolerations"
                context.add_finding(UNAUTHORIZED_ID, DeniedBy.CONFIG, format_unauthorized_message(pool), path)
            elif (
                not is_daemon_set_pod
                and spec.node_selector
                and spec.node_selector.get(pool.entry.label) == pool.entry.value
            ):
                message = (
                    f"the pod selects the nodes with {pool.label} and will stay Pending: "
                    f"{_format_pool_restriction(pool)}"
                )
                context.add_finding("dedicated/stays-pending", DeniedBy.NONE, message, "/spec/nodeSelector")
        elif is_daemon_set_pod and not tolerates_pool_taint(spec, pool):
            message = (
                f"the DaemonSet gets no pod on nodes with {pool.label} until its template has the toleration "
                f"{format_toleration(pool)}"
            )
            context.add_finding("dedicated/toleration-missing", DeniedBy.NONE, message, "/spec/tolerations")


def can_run_on_pool(spec: PodSpec, pool: DedicatedPool) -> bool:
    """Return True if the pod tolerates or bypasses the pool's taint and its node selection does not exclude the pool.

    `cel/policy.py` implements the same check.
    """
    if not (spec.node_name or tolerates_pool_taint(spec, pool)):
        return False
    if spec.node_selector and spec.node_selector.get(pool.entry.label, pool.entry.value) != pool.entry.value:
        return False
    terms = spec.get_required_node_terms()
    return terms is None or not all(_is_pool_excluded(term, pool) for term in terms)


def tolerates_pool_taint(spec: PodSpec, pool: DedicatedPool) -> bool:
    return any(
        toleration.tolerates_taint(pool.entry.label, pool.entry.value, "NoSchedule") for toleration in spec.tolerations
    )


def build_pool_toleration(pool: DedicatedPool) -> Toleration:
    return Toleration(pool.entry.label, "Equal", pool.entry.value, "NoSchedule")


def format_toleration(pool: DedicatedPool) -> str:
    return f'{{key: {pool.entry.label}, value: "{pool.entry.value}", effect: NoSchedule}}'


def format_unauthorized_message(pool: DedicatedPool) -> str:
    return (
        f"a toleration or nodeName allows the pod on the nodes with {pool.label}, "
        f"but {_format_pool_restriction(pool)}; "
        f'remove it, or require the node affinity {pool.entry.label} NotIn ["{pool.entry.value}"]'
    )


def _format_pool_restriction(pool: DedicatedPool) -> str:
    labels = format_list(f"{key}={value}" for key, value in pool.entry.require_pod_labels.items())
    label_clause = f" labelled {labels}" if labels else ""
    namespace_clause = f" in {format_list(pool.entry.namespaces)}" if pool.entry.namespaces else ""
    return f"{pool.config_path} reserves them for pods{label_clause}{namespace_clause}"


def _is_daemon_set_pod(context: AdmissionContext) -> bool:
    """Return True for a pod that the DaemonSet controller created.

    The controller selects nodes from the template, so mutating its pods would only make them unschedulable.
    """
    owner = context.pod.get_controller()
    if owner is None or owner.kind != "DaemonSet":
        return False
    return context.is_preview or context.request.user_info.username in DAEMON_SET_CONTROLLER_USERS


def _is_pool_excluded(term: NodeSelectorTerm, pool: DedicatedPool) -> bool:
    if term.is_empty():
        return True
    pool_requirements = (requirement for requirement in term.match_expressions if requirement.key == pool.entry.label)
    return any(
        requirement.operator in ("In", "NotIn", "DoesNotExist")
        and not satisfies_requirement(pool.entry.value, requirement.operator, requirement.values)
        for requirement in pool_requirements
    )


def _is_bound_to_pool_node(context: AdmissionContext, pool: DedicatedPool) -> bool:
    """Return True if nodeName is in `pool`. Validation denies such a pod, which is clearer than a kubelet rejection."""
    nodes = context.snapshot.nodes
    return bool(nodes.get_nodes_by_name([context.pod.spec.node_name]) & pool.get_nodes(nodes))


def _add_pool_toleration(context: AdmissionContext, pool: DedicatedPool) -> None:
    if not tolerates_pool_taint(context.pod.spec, pool):
        source = pool.config_path if pool.allows_pod(context.pod.metadata.labels) else "infrastructureNamespaces"
        reason = Reason("dedicated", source, f"{source} allows the pod on the nodes with {pool.label}")
        context.patch_builder.add_toleration(build_pool_toleration(pool), reason)


def _exclude_pool_nodes(context: AdmissionContext, pool: DedicatedPool) -> None:
    explanation = (
        f"a toleration or nodeName could put the pod on the nodes with {pool.label}, "
        f"but {_format_pool_restriction(pool)}"
    )
    requirement = NodeSelectorRequirement(pool.entry.label, "NotIn", (pool.entry.value,))
    context.patch_builder.require_node_label(requirement, Reason("dedicated", pool.config_path, explanation))
