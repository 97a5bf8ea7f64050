"""Marks mirror pods as critical, so that the scheduler does not preempt a pod that the kubelet runs regardless.

Mutates, on mirror pods only: spec.priorityClassName, spec.priority, spec.preemptionPolicy.
"""

from webhook.admission.context import AdmissionContext
from webhook.admission.decision import DeniedBy, Reason
from webhook.api.pod import MIRROR_ANNOTATION, Pod
from webhook.api.priority import NODE_CRITICAL, SYSTEM_CLASSES
from webhook.api.quota import ResourceQuota
from webhook.api.review import AdmissionRequest
from webhook.formatting import quote_text

_CRITICAL_CLASS_NAME = NODE_CRITICAL.metadata.name
_MIRROR_POD_REASON = Reason("critical", "critical.mirrorPods", "it mirrors a static pod, and critical.mirrorPods is on")


def is_mirror_pod_request(request: AdmissionRequest[Pod]) -> bool:
    """Return True if the pod has the mirror annotation and its node sent the request. Any client can set the former."""
    pod, user = request.object, request.user_info
    return (
        MIRROR_ANNOTATION in pod.metadata.annotations
        and "system:nodes" in user.groups
        and user.username == f"system:node:{pod.spec.node_name}"
    )


def mutate(context: AdmissionContext) -> None:
    spec = context.pod.spec
    if not context.policy.mark_mirror_pods:
        return
    if system_class := SYSTEM_CLASSES.get(spec.priority_class_name):
        if spec.priority is None:
            context.patch_builder.set_priority(system_class, _MIRROR_POD_REASON)
    elif (quotas := context.snapshot.quotas) is None:
        context.skip_rule("critical")
    elif skip_reason := _find_quota_skip_reason(context, quotas):
        message = f"this mirror pod is not given the class {_CRITICAL_CLASS_NAME}: {skip_reason}"
        context.add_finding("critical/quota", DeniedBy.NONE, message)
    else:
        context.patch_builder.set_priority(NODE_CRITICAL, _MIRROR_POD_REASON)


def _find_quota_skip_reason(context: AdmissionContext, quotas: dict[str, dict[str, ResourceQuota]]) -> str | None:
    """Return why a ResourceQuota could deny the pod if it had the critical class, or None."""

    def list_class_quotas(namespace: str) -> list[ResourceQuota]:
        return [quota for quota in quotas.get(namespace, {}).values() if quota.is_scoped_to_class(_CRITICAL_CLASS_NAME)]

    namespace_quotas = list_class_quotas(context.request.namespace)
    for quota in namespace_quotas:
        if not quota.has_headroom_for(context.pod.spec):
            return f"ResourceQuota {quote_text(quota.metadata.name)} would be exceeded; raise that quota"
    # A managed cluster that requires a quota for this class has one in kube-system.
    if not namespace_quotas and list_class_quotas("kube-system"):
        return "this cluster seems to require a quota for it; add one like kube-system's to this namespace"
    return None
