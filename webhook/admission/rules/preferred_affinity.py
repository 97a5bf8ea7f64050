"""Adds a preferred node affinity for target domains to a standby, an evicted pod's successor or a StatefulSet member.

Mutates: spec.affinity.nodeAffinity.preferredDuringSchedulingIgnoredDuringExecution.
"""

from webhook.admission.context import AdmissionContext
from webhook.admission.decision import Reason
from webhook.admission.rules.spread.usable_nodes import find_unpreferred_topology_key
from webhook.admission.rules.targets.deployments import find_successor_targets
from webhook.admission.rules.targets.stateful_sets import find_member_targets
from webhook.api.annotations import MOVE_TO_ANNOTATION
from webhook.placement.target_domains import parse_target_domains

RULE_NAME = "steer"


def mutate(context: AdmissionContext) -> None:
    policy = context.policy
    if not policy.allows_action("order"):
        return
    pod, owner = context.pod, context.pod.get_controller()
    if owner is None or context.patch_builder.is_rule_possibly_applied(RULE_NAME):
        return
    evicts_first, setting = policy.evict_first and policy.allows_action("move"), "upkeep.action"
    if pod.is_standby():
        targets = parse_target_domains(pod.metadata.annotations.get(MOVE_TO_ANNOTATION, ""))
        cause = "it replaces a pod that is being moved there"
    elif owner.kind == "StatefulSet" and owner.group == "apps" and _can_accept_targets(context):
        targets = find_member_targets(context, owner.name, evicts_first=evicts_first)
        cause = "its StatefulSet has the fewest pods there"
    elif evicts_first and owner.kind == "ReplicaSet" and _can_accept_targets(context):
        targets, setting = find_successor_targets(context, owner), "upkeep.evictFirst"
        cause = "its Deployment has the fewest pods there"
    else:
        return
    if targets:
        setting = policy.get_config_path(setting)
        reason = Reason(RULE_NAME, setting, f"{setting} adds a preferred node affinity, since {cause}")
        context.patch_builder.add_preferred_affinity(targets, reason)


def _can_accept_targets(context: AdmissionContext) -> bool:
    """Return False if the pod opts out, or has a preference that another one could override."""
    spec = context.pod.spec
    pod_affinity = spec.affinity.pod_affinity if spec.affinity else None
    return not (
        context.pod.has_spread_opt_out()
        or spec.find_scheduler_bypass()
        or (pod_affinity and pod_affinity.preferred)
        or find_unpreferred_topology_key(context)
    )
