"""Converts an audit to the PolicyReport format of the Kubernetes Policy Working Group."""

from collections import defaultdict

from webhook.api.meta import Manifest
from webhook.reports.audit.report import AuditResult
from webhook.reports.model import ReportFinding

_POLICY_RESULT_VALUES = ("pass", "fail", "warn", "error", "skip")


def build_policy_reports(audit: AuditResult) -> list[Manifest]:
    """Return one PolicyReport per namespace, and a ClusterPolicyReport if any finding has no namespace."""
    results_by_namespace: dict[str, list[Manifest]] = defaultdict(list)
    for result, workload in zip(audit.report.results, audit.workloads, strict=True):
        subject = {
            "apiVersion": workload.api_version,
            "kind": result.kind,
            "namespace": result.namespace,
            "name": result.name,
        }
        policy_results = list(map(_build_policy_result, result.findings)) or [_build_policy_result(None)]
        results_by_namespace[result.namespace] += [
            policy_result | {"resources": [subject]} for policy_result in policy_results
        ]
    for finding in audit.report.findings:
        results_by_namespace[finding.namespace or ""].append(_build_policy_result(finding))
    return [_build_policy_report(namespace, results) for namespace, results in sorted(results_by_namespace.items())]


def _build_policy_result(finding: ReportFinding | None) -> Manifest:
    """Return the PolicyReport result for `finding`, or a passing result if it is None."""
    if finding is None:
        rule, outcome, message = "audit/admitted", "pass", "its next pod is admitted"
    else:
        rule, outcome, message = finding.id, "fail" if finding.severity == "error" else "warn", finding.message
    return {"source": "podwright", "policy": "podwright", "rule": rule, "result": outcome, "message": message}


def _build_policy_report(namespace: str, results: list[Manifest]) -> Manifest:
    outcomes = [result["result"] for result in results]
    return {
        "apiVersion": "wgpolicyk8s.io/v1alpha2",
        "kind": "PolicyReport" if namespace else "ClusterPolicyReport",
        "metadata": {"name": "podwright", **({"namespace": namespace} if namespace else {})},
        "summary": {outcome: outcomes.count(outcome) for outcome in _POLICY_RESULT_VALUES},
        "results": results,
    }
