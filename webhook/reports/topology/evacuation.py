"""The progress of an evacuation: the pods that are still on evacuated nodes, and why some cannot be moved."""

from msgspec import Struct

from webhook.api.meta import Manifest
from webhook.placement.budgets import find_budget_skip_reason
from webhook.placement.capacity import NodeCapacity
from webhook.placement.feasibility import Feasibility
from webhook.placement.movability import MoveCause, can_surge, find_permanent_skip_reason, find_temporary_skip_reason
from webhook.placement.moves import find_evacuation_skip_reason
from webhook.policy.resolver import NamespacePolicy


class EvacuatingPod(Struct, rename="camel"):
    pod: str
    node: str
    # Why it cannot be moved now, as a clause about its workload, or None if it can.
    blocked_by: str | None


def list_evacuating_pods(
    feasibility: Feasibility, policy: NamespacePolicy, capacity: NodeCapacity | None, budgets: list[Manifest]
) -> list[EvacuatingPod]:
    """Return the workload's pods on evacuated nodes. Without `capacity`, assume that every replacement fits."""
    if not feasibility.evacuating_pods:
        return []
    cause = MoveCause.EVACUATION
    setting_reason = policy.find_disabling_setting("move")
    skip_reason = setting_reason if policy.exempt else find_permanent_skip_reason(feasibility, cause) or setting_reason
    pods = sorted(feasibility.evacuating_pods, key=lambda pod: pod.name)
    skip_reason = skip_reason or find_current_skip_reason(feasibility, cause, budgets)
    if skip_reason or feasibility.workload.standbys:
        return [EvacuatingPod(pod.name, pod.node, skip_reason) for pod in pods]
    return [EvacuatingPod(pod.name, pod.node, find_evacuation_skip_reason(feasibility, pod, capacity)) for pod in pods]


def find_current_skip_reason(feasibility: Feasibility, cause: MoveCause, budgets: list[Manifest]) -> str | None:
    """Return what in the workload's state or in `budgets` prevents a move now, or None."""
    # A move in flight uses capacity and changes the pod counts itself, so no reason can be inferred meanwhile.
    if feasibility.workload.standbys:
        return None
    # Only an evacuation checks the budget after its standby is ready.
    labels, surge = feasibility.pod.metadata.labels, cause is MoveCause.EVACUATION and can_surge(feasibility)
    return find_temporary_skip_reason(feasibility, cause) or find_budget_skip_reason(budgets, labels, surge=surge)
