"""Finds stored pods without a priority, a dedicated pool, a host IP or resources that a rule would now give them.

The rules run again on the stored pod. They are idempotent, so a pod that has everything gets no change.
"""

from collections.abc import Collection
from dataclasses import replace

from webhook.admission.checks.pod_spec import find_spec_error
from webhook.admission.context import AdmissionContext
from webhook.admission.rules import dedicated, host_ports, priority
from webhook.admission.rules.limits import rule as limits
from webhook.admission.snapshot import Snapshot
from webhook.api.annotations import RESERVATION_KEY, parse_applied_annotation
from webhook.api.pod import MIRROR_ANNOTATION, Pod
from webhook.api.review import AdmissionRequest, UserInfo
from webhook.placement.host_port_usage import HostPortUsage
from webhook.placement.host_ports import iter_host_ports
from webhook.placement.records import PodRecord, SharedPodTemplate
from webhook.policy.resolver import BUILT_IN_PLUGINS_POLICY, NamespacePolicy, PolicyResolver

# A pod is replaced if one of these rules was not applied. Unapplied resource defaults are only reported, and
# unapplied spread constraints are detected as skew.
MOVE_TRIGGERING_RULES = frozenset(("priority", "dedicated", host_ports.RULE_NAME))
# The dedicated rule exempts a DaemonSet pod only if this user created it. The user has no effect on other pods.
_REQUEST_USER = UserInfo(dedicated.DAEMON_SET_CONTROLLER_USERS[0])

# The unapplied rules, keyed by pod name.
UnmutatedPods = dict[str, frozenset[str]]


def find_unmutated_pods(pods: Collection[PodRecord], snapshot: Snapshot, resolver: PolicyResolver) -> UnmutatedPods:
    rules_by_template = {
        template: find_unapplied_rules(template, snapshot, resolver) for template in {pod.template for pod in pods}
    }
    return {pod.name: rules_by_template[pod.template] for pod in pods if rules_by_template[pod.template]}


def find_unapplied_rules(template: SharedPodTemplate, snapshot: Snapshot, resolver: PolicyResolver) -> frozenset[str]:
    """Return the rules, other than spread, that would now mutate the pods of `template`."""
    pod = template.decode_pod()
    if MIRROR_ANNOTATION in pod.metadata.annotations or find_spec_error(pod.spec):
        return frozenset()
    policy = resolver.get_pod_policy(template.namespace, snapshot.namespaces, pod.metadata.labels)
    if policy.exempt or policy.observe:
        if not resolver.replaces_plugins:
            return frozenset()
        policy = BUILT_IN_PLUGINS_POLICY
    _remove_revoked_tolerations(pod, policy)
    request = AdmissionRequest("", pod, namespace=template.namespace, user_info=_REQUEST_USER)
    context = AdmissionContext(request, snapshot, policy, resolver.replaces_plugins)
    for mutate in (priority.mutate, limits.mutate, dedicated.mutate):
        mutate(context)
    rules = frozenset(change.reason.rule for change in context.patch_builder.changes)
    return rules | {host_ports.RULE_NAME} if _is_host_ip_missing(context, template) else rules


def _remove_revoked_tolerations(pod: Pod, policy: NamespacePolicy) -> None:
    """Remove the tolerations that the pod was given for pools that it may no longer use. A new pod would have none."""
    if (
        policy.pools
        and not policy.infrastructure
        and "dedicated" in dict(parse_applied_annotation(pod.metadata.annotations))
    ):
        revoked = [
            dedicated.build_pool_toleration(pool) for pool in policy.pools if not pool.allows_pod(pod.metadata.labels)
        ]
        pod.spec.tolerations = tuple(toleration for toleration in pod.spec.tolerations if toleration not in revoked)


def _is_host_ip_missing(context: AdmissionContext, template: SharedPodTemplate) -> bool:
    """Return True if the pod has a host port without an IP, and a new pod would not be admitted without one."""
    # The template of a pod with a reservation omits its IP, which differs between replicas.
    if not context.policy.hosts.ips or RESERVATION_KEY in context.pod.metadata.annotations:
        return False
    if all(port.host_ip for *_, port in iter_host_ports(context.pod.spec)):
        return False
    # The pod itself may occupy the ports, so first treat all of them as free.
    if not _is_host_ip_required(context, HostPortUsage()):
        return False
    # If no IP is free and other nodes are feasible, the rule leaves a pod to the scheduler, as it would its successor.
    port_usage = context.snapshot.host_port_usage
    return not template.was_mutated if port_usage is None else _is_host_ip_required(context, port_usage)


def _is_host_ip_required(context: AdmissionContext, port_usage: HostPortUsage) -> bool:
    """Return True if, given `port_usage`, the rule assigns a host IP or denies the pod because none is free."""
    trial_context = context.create_next_context(context.policy, replaces_plugins=context.replaces_plugins)
    trial_context.snapshot = replace(context.snapshot, host_port_usage=port_usage)
    host_ports.mutate(trial_context)
    findings = trial_context.decision.findings
    return bool(trial_context.patch_builder.changes) or any(
        finding.id == host_ports.PORT_IN_USE_ID for finding in findings
    )
