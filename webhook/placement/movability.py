"""Whether a workload needs a move, and what in its spec, its state or the config forbids one."""

from collections.abc import Collection
from enum import Enum, auto

from webhook.api.annotations import EVICTION_OPT_OUT_ANNOTATIONS
from webhook.formatting import quote_text
from webhook.placement.feasibility import Feasibility, get_preferred_nodes
from webhook.placement.records import PodRecord, SharedPodTemplate
from webhook.placement.skew import is_serving
from webhook.placement.target_domains import MAX_TARGETED_REPLICAS

_STATEFUL_SET_REVISION_LABEL = "controller-revision-hash"


class MoveCause(Enum):
    EVACUATION = auto()
    SKEW = auto()
    UNMUTATED = auto()


def can_surge(feasibility: Feasibility) -> bool:
    workload = feasibility.workload
    return workload.ref.kind == "Deployment" and workload.record is not None and workload.record.can_surge


def find_move_cause(feasibility: Feasibility, unmutated_pods: Collection[PodRecord]) -> MoveCause | None:
    """Return the most urgent reason to move one of the workload's pods, or None if it needs no move."""
    if feasibility.evacuating_pods:
        return MoveCause.EVACUATION
    if feasibility.is_skewed:
        return MoveCause.SKEW
    return MoveCause.UNMUTATED if unmutated_pods else None


def find_permanent_skip_reason(feasibility: Feasibility, cause: MoveCause) -> str | None:
    """Return what in the workload's spec or the config forbids every move for `cause`, or None."""
    workload = feasibility.workload
    if workload.ref.kind not in ("Deployment", "StatefulSet"):
        return f"it is a {workload.ref.kind}, and only the pods of Deployments and StatefulSets are moved"
    if workload.record is None:
        return "it is being deleted"
    if workload.record.replicas < 2 and cause is not MoveCause.EVACUATION:
        return "it has a single replica, which only an evacuation moves"
    if any(pod.host_ports for pod in workload.pods):
        return "its pods have host ports"
    for template in dict.fromkeys(pod.template for pod in workload.pods):
        if reason := _find_template_skip_reason(template, cause):
            return reason
    if can_surge(feasibility):
        if any(pod.volume_claims for pod in workload.pods):
            return "its pods have volume claims, which a standby may be unable to mount"
        if any(pod.has_foreign_deletion_cost for pod in workload.pods):
            return "another client sets its pods' deletion cost"
    elif not feasibility.settings.evict_first:
        subject = "a StatefulSet" if workload.ref.kind == "StatefulSet" else "its strategy (Recreate, or maxSurge: 0)"
        return f"{subject} allows no extra pod, and upkeep.evictFirst is false"
    elif len(claims := [claim for pod in workload.pods for claim in set(pod.volume_claims)]) > len(set(claims)):
        return "its pods share a volume claim, which a successor on another node may be unable to mount"
    elif workload.record.replicas > MAX_TARGETED_REPLICAS and cause is MoveCause.SKEW:
        return f"it has more than {MAX_TARGETED_REPLICAS} replicas, so a successor gets no target domain"
    return None if cause is MoveCause.EVACUATION else find_preference_skip_reason(feasibility)


def find_temporary_skip_reason(feasibility: Feasibility, cause: MoveCause) -> str | None:
    """Return what in the workload's current state forbids a move, or None."""
    workload, record = feasibility.workload, feasibility.workload.record
    if record is None:
        return "it is being deleted"
    if record.paused:
        return "it is paused"
    if _is_rolling_out(feasibility):
        return "it is in a rollout"
    if len(workload.pods) != record.replicas or has_blocking_unready_pod(feasibility, cause):
        return "not all of its replicas are ready"
    if has_terminating_pod(feasibility):
        return "one of its pods is still terminating"
    if workload.ref.kind == "StatefulSet" and not all(_is_on_ready_node(feasibility, pod) for pod in workload.pods):
        return "one of its members is on a node that is not ready, so it could not terminate and be recreated"
    return None


def has_terminating_pod(feasibility: Feasibility) -> bool:
    # A pod on a lost node terminates only when the node returns, and uses nothing meanwhile.
    return any(_is_on_ready_node(feasibility, pod) for pod in feasibility.workload.terminating_pods)


def has_blocking_unready_pod(feasibility: Feasibility, cause: MoveCause, evicted_pod: PodRecord | None = None) -> bool:
    """Return True if a replica is not serving. Ignore `evicted_pod`, and those that an evacuation will replace."""
    ignored = {pod.name for pod in feasibility.evacuating_pods} if cause is MoveCause.EVACUATION else ()
    pods = (pod for pod in feasibility.workload.pods if pod is not evicted_pod and pod.name not in ignored)
    return not all(is_serving(pod, feasibility.nodes) for pod in pods)


def find_preference_skip_reason(feasibility: Feasibility) -> str | None:
    spec, distribution = feasibility.pod.spec, feasibility.distribution
    if spec.affinity and spec.affinity.pod_affinity and spec.affinity.pod_affinity.preferred:
        return "its pods have a preferred pod affinity"
    preferred_nodes = get_preferred_nodes(spec, feasibility.usable_nodes, feasibility.nodes)
    for counts in distribution.domain_counts:
        if feasibility.nodes.get_domains((counts.topology_key,), preferred_nodes) != counts.usable_domains:
            return f"its pods have a preferred node affinity that not every {counts.topology_key} satisfies"
    return None


def _is_on_ready_node(feasibility: Feasibility, pod: PodRecord) -> bool:
    node = feasibility.nodes.get(pod.node)
    return node is not None and node.is_ready()


def _find_template_skip_reason(template: SharedPodTemplate, cause: MoveCause) -> str | None:
    pod = template.decode_pod()
    for key, permissive_value in EVICTION_OPT_OUT_ANNOTATIONS.items():
        if (value := pod.metadata.annotations.get(key, permissive_value)) != permissive_value:
            return f"its pods are annotated {key}: {quote_text(value[:63])}"
    if pod.has_spread_opt_out() and cause is not MoveCause.EVACUATION:
        return 'its pods are annotated podwright.dev/spread: "off"'
    if pod.spec.resource_claims:
        return "its pods have resource claims"
    if scheduling_field := pod.spec.find_scheduler_bypass():
        return f"its pods have {scheduling_field}"
    return None


def _is_rolling_out(feasibility: Feasibility) -> bool:
    workload = feasibility.workload
    if workload.ref.kind == "Deployment":
        return len(workload.replica_sets) != 1
    # Under OnDelete or a partition, an eviction would also update the pod.
    templates = {pod.template for pod in workload.pods}
    revisions = {template.decode_pod().metadata.labels.get(_STATEFUL_SET_REVISION_LABEL, "") for template in templates}
    return workload.record is None or revisions != {workload.record.update_revision}
