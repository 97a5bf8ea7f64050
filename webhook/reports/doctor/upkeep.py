"""Checks for the pods of unfinished moves, and that a ValidatingAdmissionPolicy limits the server's pod writes."""

from datetime import UTC, datetime, timedelta

import msgspec

from webhook.api.annotations import MOVING_LABEL
from webhook.api.pod import Pod
from webhook.cluster.leader_election import LEASE_DURATION_SECONDS
from webhook.install.admission_policy import ADMISSION_POLICY_KINDS
from webhook.install.names import APP_NAME, UPKEEP_NAME
from webhook.install.pod_policy import build_pod_policy_objects
from webhook.reports.doctor.context import REAPPLY_REMEDIATION, UNKNOWN_CONFIG_SUMMARY, CheckContext, CheckResult
from webhook.reports.doctor.install import list_cel_expressions


async def check_rebalancing(context: CheckContext, check: CheckResult) -> str:
    resolver = context.resolver
    items = await context.client.list_items("Pod", query={"labelSelector": MOVING_LABEL})
    pods = [pod for item in items if (pod := msgspec.json.decode(item, type=Pod)).metadata.deletion_timestamp is None]
    has_move_controller = resolver.allows_action_anywhere("move") and await _has_active_leader(context)
    for pod in pods:
        if pod.is_standby() and not has_move_controller:
            problem = "is the standby of a move that no controller will finish"
        elif pod.is_detached():
            problem = "was detached from its ReplicaSet by an earlier release"
        else:
            continue
        message = f"pod {pod.metadata.namespace}/{pod.metadata.name} {problem}, so no rollout replaces it"
        check.add_error("doctor/move-unfinished", message, "Run `podwright cleanup`.")
    if not context.state.is_config_known:
        return UNKNOWN_CONFIG_SUMMARY
    if resolver.allows_action_anywhere("order") and not context.is_out_of_cluster:
        await _check_pod_policy(context, check)
    move_count = sum(pod.is_standby() for pod in pods) if has_move_controller else 0
    return f"action: {resolver.config.upkeep.action}" + (f", with {move_count} in progress" if move_count else "")


async def _check_pod_policy(context: CheckContext, check: CheckResult) -> None:
    policy, binding = [await context.client.get(kind, UPKEEP_NAME) for kind in ADMISSION_POLICY_KINDS]
    desired, _ = build_pod_policy_objects(context.install_namespace, context.resolver.config.exempt_namespaces)
    if not policy or not binding:
        message = f"there is no {UPKEEP_NAME} policy with its binding, so the service account may change any pod"
        check.add_error("doctor/patches-unlimited", message, REAPPLY_REMEDIATION)
    elif list_cel_expressions(policy) != list_cel_expressions(desired):
        message = f"the {UPKEEP_NAME} policy was installed for another release or for other exemptNamespaces"
        check.add_warning("doctor/pod-policy-outdated", message, REAPPLY_REMEDIATION)


async def _has_active_leader(context: CheckContext) -> bool:
    lease = await context.client.get("Lease", APP_NAME, context.install_namespace) or {}
    renew_time = lease.get("spec", {}).get("renewTime")
    # Three lease durations allow for clock skew between this machine and the Lease's holder.
    max_age = timedelta(seconds=3 * LEASE_DURATION_SECONDS)
    return bool(renew_time) and datetime.now(UTC) - datetime.fromisoformat(renew_time) < max_age
