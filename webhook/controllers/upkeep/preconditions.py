"""The preconditions of a move that need a read from the API server: budgets, autoscalers and the pod template."""

import msgspec
from msgspec.structs import replace

from webhook.admission.snapshot import Snapshot
from webhook.admission.unmutated_pods import MOVE_TRIGGERING_RULES, find_unapplied_rules
from webhook.api.meta import Labels, Manifest, ObjectRef
from webhook.api.quantity import parse_millis
from webhook.cluster.client import ApiClient
from webhook.formatting import quote_text
from webhook.placement.budgets import find_budget_skip_reason
from webhook.placement.moves import MoveSkippedError
from webhook.placement.records import PodRecord, SharedPodTemplate
from webhook.policy.resolver import PolicyResolver

# By default, a HorizontalPodAutoscaler ignores a metric that is within this share of its target.
_AUTOSCALER_TOLERANCE = 0.1


async def filter_repairable_pods(
    client: ApiClient, pods: list[PodRecord], snapshot: Snapshot, resolver: PolicyResolver
) -> list[PodRecord]:
    """Return those of one controller's unmutated `pods` that miss a rule with the labels of its pod template too.

    A rule may select a label that an operator adds after admission, such as role=primary. Every replacement would miss
    that rule again, and the moves would never end.
    """
    owner = pods[0].owner
    if not (controller := await client.get(owner.kind, owner.name, owner.namespace)):
        raise MoveSkippedError(f"its {owner.kind} was just deleted")
    repairable_templates = set()
    for template in {pod.template for pod in pods}:
        pod = template.decode_pod()
        metadata = replace(pod.metadata, labels=controller["spec"]["template"]["metadata"]["labels"])
        encoded_pod = msgspec.json.encode(replace(pod, metadata=metadata))
        relabelled = SharedPodTemplate(encoded_pod, template.namespace, template.owner, template.was_mutated)
        if MOVE_TRIGGERING_RULES & find_unapplied_rules(relabelled, snapshot, resolver):
            repairable_templates.add(template)
    return [pod for pod in pods if pod.template in repairable_templates]


async def check_disruption_budgets(client: ApiClient, namespace: str, labels: Labels) -> None:
    """Raise MoveSkippedError if a budget forbids replacing a pod with `labels` by a standby."""
    budgets = map(msgspec.json.decode, await client.list_items("PodDisruptionBudget", namespace))
    if reason := find_budget_skip_reason(budgets, labels, surge=True):
        raise MoveSkippedError(reason)


async def check_autoscalers(client: ApiClient, deployment: ObjectRef, replica_count: int) -> None:
    """Raise MoveSkippedError if a HorizontalPodAutoscaler would count the standby, and scale the Deployment up."""
    for autoscaler in map(
        msgspec.json.decode, await client.list_items("HorizontalPodAutoscaler", deployment.namespace)
    ):
        target = autoscaler["spec"]["scaleTargetRef"]
        if (target["kind"], target["name"]) == (deployment.kind, deployment.name) and is_scaled_up_by_standby(
            autoscaler, replica_count
        ):
            name = quote_text(autoscaler["metadata"]["name"])
            raise MoveSkippedError(f"HorizontalPodAutoscaler {name} would count the standby and add a replica")


def is_scaled_up_by_standby(autoscaler: Manifest, replica_count: int) -> bool:
    """Return True if one more ready pod raises the desired replica count, which is ceil(ready pods * metric ratio).

    An extra pod lowers the average of a shared load such as CPU, but not memory or a total. Three pods at 60% of a 70%
    memory target give ceil(3 * 0.86) = 3, and four give ceil(4 * 0.86) = 4.
    """
    max_ratio = replica_count / (replica_count + 1)
    if replica_count >= autoscaler["spec"]["maxReplicas"] or max_ratio >= 1 - _AUTOSCALER_TOLERANCE:
        return False
    statuses = autoscaler.get("status", {}).get("currentMetrics") or ()
    # The two lists are in the same order. The status of a metric that is unavailable is empty.
    for metric, status in zip(autoscaler["spec"].get("metrics", ()), statuses, strict=False):
        field = metric["type"][0].lower() + metric["type"][1:]
        target, current = metric[field]["target"], status.get(field, {}).get("current", {})
        if metric[field].get("name") != "memory" and target["type"] != "Value":
            continue
        for unit in target.keys() & current.keys():
            if parse_millis(str(current[unit])) > max_ratio * parse_millis(str(target[unit])):
                return True
    return False
