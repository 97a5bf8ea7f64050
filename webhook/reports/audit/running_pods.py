"""Audit findings about running pods, computed in the same way as in the server's `upkeep` controllers."""

from collections import defaultdict
from collections.abc import Mapping

from webhook.admission.snapshot import Snapshot
from webhook.admission.unmutated_pods import UnmutatedPods, find_unmutated_pods
from webhook.api.meta import ObjectRef
from webhook.formatting import format_domains, format_list
from webhook.policy.resolver import PolicyResolver
from webhook.reports.live.workloads import WorkloadCollector
from webhook.reports.model import ReportFinding
from webhook.reports.topology.distribution import WorkloadTopology
from webhook.reports.topology.report import TopologyReport

AT_RISK = "availability/at-risk"
SKEWED = "spread/skewed"
UNMUTATED_PODS = "audit/missed"


def find_unmutated_pods_by_workload(
    collector: WorkloadCollector, snapshot: Snapshot, resolver: PolicyResolver
) -> dict[ObjectRef, UnmutatedPods]:
    return {
        group.ref: unmutated_pods
        for group in collector.list_pod_groups()
        if (unmutated_pods := find_unmutated_pods(group.pods, snapshot, resolver))
    }


def build_running_pod_findings(
    collector: WorkloadCollector, topology: TopologyReport, unmutated_pods: Mapping[ObjectRef, UnmutatedPods]
) -> dict[ObjectRef, list[ReportFinding]]:
    """Return the risk, skew and unmutated-pod findings, keyed by `LiveWorkload.ref`."""
    findings_by_workload = defaultdict(list)
    for ref, finding in (
        *(
            (result.ref, ReportFinding(AT_RISK, "warning", str(result.risk)))
            for result in topology.results
            if result.risk
        ),
        *((result.ref, _build_skew_finding(result)) for result in topology.results if result.skewed),
        *((ref, _build_unmutated_finding(pods)) for ref, pods in unmutated_pods.items()),
    ):
        if workload := collector.find_workload(ref):
            findings_by_workload[workload.ref].append(finding)
    return findings_by_workload


def _build_skew_finding(workload: WorkloadTopology) -> ReportFinding:
    largest_domains = (
        f"{format_domains(risk.topology_key, [risk.worst_domain])} holds "
        f"{max(risk.domains.values())} of {workload.replicas}"
        for risk in workload.levels
        if risk.skewed
    )
    return ReportFinding(SKEWED, "warning", f"{' and '.join(largest_domains)} replicas; {workload.remedy}")


def _build_unmutated_finding(pods: UnmutatedPods) -> ReportFinding:
    rules = sorted(frozenset().union(*pods.values()))
    subject = "pods were" if len(pods) > 1 else "pod was"
    message = (
        f"{len(pods)} {subject} created without being mutated by {format_list(rules)}: "
        f"{format_list(sorted(pods))}; a restart fixes that"
    )
    return ReportFinding(UNMUTATED_PODS, "warning", message, values=tuple(f"the {rule} rule" for rule in rules))
