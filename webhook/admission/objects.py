"""Dispatches requests by kind, and validates workloads, LimitRanges, PersistentVolumeClaims and PriorityClasses."""

from collections.abc import Callable
from typing import Any

import msgspec

from webhook.admission.checks.limit_ranges import find_conflicts
from webhook.admission.checks.missing_spread import NOT_SPREAD_ID
from webhook.admission.decision import Decision, DeniedBy, Finding, apply_policy_mode, is_allowed
from webhook.admission.pods import mutate_pod, validate_pod
from webhook.admission.prediction import predict_admission
from webhook.admission.rules.dedicated import UNAUTHORIZED_ID
from webhook.admission.rules.limits.messages import format_min_max_violation
from webhook.admission.snapshot import Snapshot
from webhook.api.core import ConfigMap
from webhook.api.decoding import ManifestError
from webhook.api.limit_range import LimitRange
from webhook.api.meta import Manifest
from webhook.api.pod import Pod
from webhook.api.pod_templates import build_pod_from_manifest
from webhook.api.priority import PriorityClass
from webhook.api.quantity import parse_millis
from webhook.api.review import POD_GROUP_KIND, AdmissionRequest
from webhook.api.volumes import PersistentVolumeClaim
from webhook.formatting import quote_text
from webhook.policy.resolver import NamespacePolicy, PolicyResolver

ConfigMapValidator = Callable[[AdmissionRequest[ConfigMap], Snapshot], Decision]


def admit_request(
    request: AdmissionRequest[Any],
    snapshot: Snapshot,
    resolver: PolicyResolver,
    validate_config_map: ConfigMapValidator,
    *,
    is_mutating: bool,
) -> Decision:
    """Return the decision for `request` in the mutating or the validating phase. Only pods are mutated.

    The caller supplies `validate_config_map`, because the config parser is in a higher import layer.
    """
    if type(request.object) is Pod:
        return (mutate_pod if is_mutating else validate_pod)(request, snapshot, resolver)
    if is_mutating or request.sub_resource or request.operation not in ("CREATE", "UPDATE"):
        return Decision()
    match request.object:
        case dict():
            return validate_workload(request, snapshot, resolver)
        case LimitRange():
            return validate_limit_range(request, snapshot, resolver)
        case PersistentVolumeClaim():
            return validate_volume_claim(request, snapshot, resolver)
        case PriorityClass():
            return validate_priority_class(request, snapshot, resolver)
        case ConfigMap():
            return validate_config_map(request, snapshot)
    if resolver.replaces_plugins and request.kind == POD_GROUP_KIND:
        return Decision(False, findings=[Finding("pod/unreadable", DeniedBy.PLUGIN, "the pod cannot be decoded")])
    return Decision()


def validate_workload(request: AdmissionRequest[Manifest], snapshot: Snapshot, resolver: PolicyResolver) -> Decision:
    """Return the findings predicted for the workload's pods, as warnings to the client that applies it.

    Only a DaemonSet can be denied, and only for an unauthorized use of dedicated nodes that its old version did not
    already have.
    """
    if resolver.get_policy(request.namespace, snapshot.namespaces).exempt:
        return Decision()
    findings = _predict_pod_findings(request.object, request.namespace, snapshot, resolver)
    if request.kind.kind != "DaemonSet":
        return Decision(findings=[_convert_to_workload_warning(finding) for finding in findings])
    violations = _index_dedicated_node_violations(findings)
    old_workload = msgspec.json.decode(request.old_object) if violations else None
    old_violations = _index_dedicated_node_violations(
        _predict_pod_findings(old_workload, request.namespace, snapshot, resolver)
        if isinstance(old_workload, dict)
        else []
    )
    denials = [finding for message, finding in violations.items() if message not in old_violations]
    warnings = [finding.as_warning() for message, finding in violations.items() if message in old_violations]
    warnings += [_convert_to_workload_warning(finding) for finding in findings if finding.message not in violations]
    return Decision(allowed=not denials, findings=denials + warnings)


def validate_limit_range(
    request: AdmissionRequest[LimitRange], snapshot: Snapshot, resolver: PolicyResolver
) -> Decision:
    """Warn about the conflicts among the namespace's LimitRanges that involve the one in `request`."""
    if resolver.get_policy(request.namespace, snapshot.namespaces).exempt:
        return Decision()
    conflicts = find_conflicts(snapshot.get_limit_ranges(request.namespace).with_range(request.object))
    return Decision(findings=[finding for finding, sources in conflicts if request.object.metadata.name in sources])


def validate_volume_claim(
    request: AdmissionRequest[PersistentVolumeClaim], snapshot: Snapshot, resolver: PolicyResolver
) -> Decision:
    """With `standIn`, check a PersistentVolumeClaim against LimitRange minimums and maximums, as LimitRanger does."""
    decision = Decision()
    # LimitRanger skips a claim that is being deleted, so that its finalizers can be removed.
    if not resolver.replaces_plugins or (request.operation == "UPDATE" and request.object.metadata.deletion_timestamp):
        return decision
    requests = request.object.spec.resources.requests
    for constraint in snapshot.get_limit_ranges(request.namespace).volume_claim_constraints:
        raw_quantity = requests.get(constraint.resource)
        amount = None if raw_quantity is None else parse_millis(raw_quantity)
        for violation_kind, _ in constraint.find_violations(amount, amount):
            finding_id, message = format_min_max_violation(
                violation_kind, constraint, f"{constraint.resource} request", raw_quantity
            )
            decision.findings.append(Finding(finding_id, DeniedBy.PLUGIN, f"claim: {message}"))
    return _finalize_decision(decision, resolver.get_policy(request.namespace, snapshot.namespaces), resolver)


def validate_priority_class(
    request: AdmissionRequest[PriorityClass], snapshot: Snapshot, resolver: PolicyResolver
) -> Decision:
    """With `standIn`, deny a second PriorityClass with `globalDefault`, as the Priority plugin does."""
    decision = Decision()
    if not resolver.replaces_plugins or not request.object.global_default or snapshot.priority_classes is None:
        return decision
    default_name = snapshot.priority_classes.default.metadata.name
    if default_name and (request.operation == "CREATE" or default_name != request.object.metadata.name):
        message = (
            f"PriorityClass {quote_text(default_name)} is already the globalDefault; unset its globalDefault first"
        )
        decision.findings.append(Finding("priority/second-default", DeniedBy.PLUGIN, message, "/globalDefault"))
    return _finalize_decision(decision, resolver.cluster_policy, resolver)


def _finalize_decision(decision: Decision, policy: NamespacePolicy, resolver: PolicyResolver) -> Decision:
    findings = apply_policy_mode(decision.findings, policy, resolver)
    return Decision(allowed=is_allowed(findings, resolver), findings=findings)


def _predict_pod_findings(
    workload: Manifest, namespace: str, snapshot: Snapshot, resolver: PolicyResolver
) -> list[Finding]:
    try:
        prediction = predict_admission(build_pod_from_manifest(workload, namespace), snapshot, resolver, workload)
    except ManifestError:
        return []
    # That finding is usually fixed in the config, which the workload's author cannot change.
    return [finding for finding in prediction.decision.findings if finding.id != NOT_SPREAD_ID]


def _index_dedicated_node_violations(findings: list[Finding]) -> dict[str, Finding]:
    """Return the denials for unauthorized use of dedicated nodes, keyed by message."""
    return {
        finding.message: finding
        for finding in findings
        if finding.id == UNAUTHORIZED_ID and finding.denied_by is DeniedBy.CONFIG
    }


def _convert_to_workload_warning(finding: Finding) -> Finding:
    return finding.as_warning("" if finding.denied_by is DeniedBy.NONE else "its pods will be denied: ")
