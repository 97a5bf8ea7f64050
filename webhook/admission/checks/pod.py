"""Warns about a pod that the API server admits but that is probably misconfigured.

Reads: resources, spec.topologySpreadConstraints, and the pod's node selection and tolerations.
"""

from functools import partial

from webhook.admission.checks import schedulability
from webhook.admission.context import AdmissionContext
from webhook.admission.decision import DeniedBy
from webhook.admission.rules.limits.messages import build_resource_path, format_container_name
from webhook.admission.rules.spread.constraints import select_constraints
from webhook.admission.rules.spread.skip_reasons import find_skip_reason
from webhook.api.quantity import describe_quantity
from webhook.api.resources import RESOURCE_FIELDS, is_milli_bytes, to_singular
from webhook.formatting import format_list, quote_text
from webhook.placement.resource_index import NodeSet

MILLI_BYTES_ID = "resources/milli-bytes"


def check_pod(context: AdmissionContext) -> None:
    _check_milli_bytes(context)
    schedulability.check_selector_mismatch(context)
    if nodes := context.snapshot.nodes:
        if feasible_nodes := nodes.get_feasible_nodes(context.pod.spec):
            _check_node_fit(context, feasible_nodes)
        else:
            schedulability.check_no_feasible_node(context)
        _check_declared_constraint_labels(context)
        _check_dropped_topology_keys(context)


def format_mebibytes_hint(quantity: str) -> str:
    return f"{quantity} is thousandths of a byte; you probably mean {quantity[:-1]}Mi"


def _check_milli_bytes(context: AdmissionContext) -> None:
    spec = context.pod.spec
    for container_index, resources in [
        (None, spec.resources),
        *enumerate(container.resources for container in spec.list_all_containers()),
    ]:
        for resource_field in RESOURCE_FIELDS if resources else ():
            for resource, quantity in getattr(resources, resource_field).items():
                if is_milli_bytes(resource, quantity):
                    subject = f"{format_container_name(spec, container_index)}: {resource}"
                    message = f"{subject} {to_singular(resource_field)} {format_mebibytes_hint(quantity)}"
                    path = build_resource_path(spec, container_index, resource_field, resource)
                    context.add_finding(MILLI_BYTES_ID, DeniedBy.NONE, message, path)


def _check_node_fit(context: AdmissionContext, feasible_nodes: NodeSet) -> None:
    spec, nodes = context.pod.spec, context.snapshot.nodes
    requests = context.snapshot.compute_node_requests(spec)
    get_fitting_nodes = partial(context.policy.hosts.get_nodes_fitting, nodes)
    if feasible_nodes & (get_fitting_nodes(requests) | nodes.unknown_size):
        return
    fitting_nodes = nodes.get_nodes_selected_by(spec) & get_fitting_nodes(requests)
    if fitting_nodes & schedulability.find_possibly_tolerated_nodes(spec, nodes):
        return  # Those nodes are only cordoned or not ready, or the pod's RuntimeClass may add a toleration.
    # List only the requests that no node fits individually, if there are any.
    oversized = {
        name: amount for name, amount in requests.items() if not feasible_nodes & get_fitting_nodes({name: amount})
    }
    requested = format_list(
        f"{name} {describe_quantity(name, amount)}" for name, amount in (oversized or requests).items()
    )
    if fitting_nodes:
        taints = schedulability.format_untolerated_taints(spec, nodes, fitting_nodes)
        message = (
            f"every node that is large enough for the pod's requests ({requested}) has an untolerated taint "
            f"({taints}); {schedulability.TOLERATION_REMEDIATION}"
        )
    else:
        remediation = (
            "raise hosts.limits" if feasible_nodes & nodes.get_nodes_fitting(requests) else "add a larger node"
        )
        message = (
            f"no node that the pod may run on is large enough for its requests ({requested}); "
            f"lower them or {remediation}"
        )
    context.add_finding("resources/fits-no-node", DeniedBy.NONE, message, "/spec/containers")


def _check_declared_constraint_labels(context: AdmissionContext) -> None:
    spec, nodes = context.pod.spec, context.snapshot.nodes
    # Read the request's pod, because `context.pod` may have constraints that the spread rule injected.
    for index, constraint in enumerate(context.request.object.spec.topology_spread_constraints):
        key = str(constraint.get("topologyKey"))
        feasible_nodes = nodes.get_feasible_nodes(spec) or nodes.all_nodes
        if unlabelled_nodes := feasible_nodes & ~nodes.get_nodes_with_label(key):
            is_soft = constraint.get("whenUnsatisfiable") == "ScheduleAnyway"
            effect = "which defeats spreading" if is_soft else "so it cannot run on those"
            message = (
                f"{unlabelled_nodes.bit_count()} of the {feasible_nodes.bit_count()} nodes that the pod may run on "
                f"do not have the label {quote_text(key)} of its spread constraint, {effect}; "
                "label them or change topologyKey"
            )
            path = f"/spec/topologySpreadConstraints/{index}/topologyKey"
            context.add_finding("spread/label-missing", DeniedBy.NONE, message, path)


def _check_dropped_topology_keys(context: AdmissionContext) -> None:
    policy = context.policy
    if (
        not policy.has_explicit_constraints
        or context.managed_fields.has_spread_constraints()
        or find_skip_reason(context)
    ):
        return
    if dropped_keys := select_constraints(context).dropped_keys:
        message = (
            f"the pods are not spread over {format_list(dropped_keys)} of {policy.get_config_path('spread.levels')}, "
            "since too many nodes that they may run on do not have that label; label those nodes"
        )
        context.add_finding("spread/level-left-out", DeniedBy.NONE, message)
