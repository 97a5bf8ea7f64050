"""Audit findings about pod changes: after a restart, under a new config, and after leaving `mode: observe`."""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from webhook.admission.prediction import Prediction
from webhook.api.limit_range import NamespaceLimitRanges
from webhook.api.meta import Manifest
from webhook.policy.config import Config
from webhook.reports.live.pod_diff import (
    NODE_AFFINITY_FIELD_NAME,
    PodFieldDiff,
    diff_pod_fields,
    extract_scheduling_fields,
    get_applied_rules,
)
from webhook.reports.live.workloads import LiveWorkload
from webhook.reports.model import ReportFinding

OBSERVE_WOULD_CHANGE = "observe/would-change"


def detect_drift(workload: LiveWorkload, next_pod: Manifest, limits: NamespaceLimitRanges) -> list[ReportFinding]:
    """Return one finding for each distinct set of differences between the running pods and `next_pod`."""
    next_fields = extract_scheduling_fields(next_pod)
    pod_counts_by_diffs = Counter(
        tuple(
            diff
            for diff in diff_pod_fields(replica.scheduling_fields, next_fields, limits)
            if _is_relevant_diff(diff, workload, next_pod)
        )
        for replica in workload.replicas
    )
    pod_count = len(workload.replicas)
    return [
        _build_diff_finding("audit/differs", f"a restart changes {format_pod_fraction(count, pod_count)}", diffs)
        for diffs, count in pod_counts_by_diffs.most_common()
        if diffs
    ]


def _is_relevant_diff(diff: PodFieldDiff, workload: LiveWorkload, next_pod: Manifest) -> bool:
    if workload.kind != "DaemonSet":
        return True
    # The DaemonSet controller replaces the node affinity with a node pin. Its pods also skip the dedicated rule,
    # unlike the dry-run pod.
    is_skipped_rule = diff.field.rule == "dedicated" and "dedicated" in get_applied_rules(next_pod)
    return diff.field.name != NODE_AFFINITY_FIELD_NAME and not is_skipped_rule


def compare_predictions(
    current: Prediction, candidate: Prediction, actual_pod: Manifest, limits: NamespaceLimitRanges
) -> list[ReportFinding]:
    """Return the findings and changes of `candidate` that are not in `current`, except values that `actual_pod` has."""
    current_keys = {(finding.id, finding.path, finding.severity) for finding in current.decision.findings}
    new_findings = (
        ReportFinding.from_admission(finding)
        for finding in candidate.decision.findings
        if (finding.id, finding.path, finding.severity) not in current_keys and finding.id != OBSERVE_WOULD_CHANGE
    )
    # Only errors get the prefix: before installation every warning is new, even one that the config does not cause.
    findings = [
        replace(finding, message=f"with the new config: {finding.message}") if finding.severity == "error" else finding
        for finding in new_findings
    ]
    if candidate.decision.allowed and not current.decision.allowed:
        findings.append(ReportFinding("audit/would-admit", "warning", "with the new config, its next pod is admitted"))
    actual_fields = extract_scheduling_fields(actual_pod)
    diffs = diff_pod_fields(extract_scheduling_fields(current.pod), extract_scheduling_fields(candidate.pod), limits)
    if diffs := [diff for diff in diffs if actual_fields.get(diff.field) != diff.after]:
        findings.append(_build_diff_finding("audit/would-change", "the new config changes", diffs))
    return findings


def report_suppressed_changes(
    observed: Prediction, enforcing: Prediction, limits: NamespaceLimitRanges
) -> list[ReportFinding]:
    """Report the values that `mode: observe` suppresses. The admission warnings name only the reasons."""
    reasons = dict.fromkeys(change.reason for change in observed.decision.suppressed_changes)
    diffs = diff_pod_fields(extract_scheduling_fields(observed.pod), extract_scheduling_fields(enforcing.pod), limits)
    descriptions, generic_descriptions = [], []
    for diff in diffs:
        sources = ", ".join(dict.fromkeys(reason.source for reason in reasons if reason.rule == diff.field.rule))
        suffix = f", by {sources}" if sources else ""
        descriptions.append(f"{diff}{suffix}")
        generic_descriptions.append(f"{diff.strip_container_name()}{suffix}")
    # Some changes have no diff, such as a host IP, which differs between pods.
    compared_rules = {diff.field.rule for diff in diffs}
    explanations = [reason.explanation for reason in reasons if reason.rule not in compared_rules]
    message = f"mode: enforce would change: {'; '.join(descriptions + explanations)}"
    return [
        ReportFinding(
            OBSERVE_WOULD_CHANGE, "warning", message, values=tuple(dict.fromkeys(generic_descriptions + explanations))
        )
    ]


def with_enforce_mode(config: Config) -> Config:
    """Return a copy of `config` with `mode: enforce` in all namespaces."""
    overrides = [override.model_copy(update={"mode": override.mode and "enforce"}) for override in config.overrides]
    return config.model_copy(update={"mode": "enforce", "overrides": overrides})


def _build_diff_finding(finding_id: str, prefix: str, diffs: Sequence[PodFieldDiff]) -> ReportFinding:
    values = dict.fromkeys(str(diff.strip_container_name()) for diff in diffs)
    return ReportFinding(finding_id, "warning", f"{prefix}: {format_diffs(diffs)}", values=tuple(values))


def format_pod_fraction(count: int, total: int) -> str:
    return "its pod" if total == 1 else f"all {total} pods" if count == total else f"{count} of its {total} pods"


def format_diffs(diffs: Iterable[PodFieldDiff]) -> str:
    return "; ".join(map(str, diffs))
