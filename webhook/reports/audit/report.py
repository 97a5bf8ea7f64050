"""The `audit` report: the result of a dry run of each workload's next pod, compared with the prediction."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from webhook.admission.checks.config import check_shadowed_modes
from webhook.admission.pods import mutate_pod
from webhook.admission.prediction import Prediction, copy_snapshot_with_owner
from webhook.admission.rules import dedicated, host_ports
from webhook.admission.snapshot import Snapshot
from webhook.api.limit_range import NamespaceLimitRanges
from webhook.api.meta import Manifest
from webhook.api.review import AdmissionRequest
from webhook.cluster.client import ForbiddenError
from webhook.install.names import MUTATING_CONFIGURATION_NAME
from webhook.policy.config import Config
from webhook.policy.resolver import PolicyResolver
from webhook.reports.analysis.preemption_risk import check_preemption_risk
from webhook.reports.audit.drift import (
    OBSERVE_WOULD_CHANGE,
    compare_predictions,
    detect_drift,
    format_diffs,
    report_suppressed_changes,
    with_enforce_mode,
)
from webhook.reports.audit.redaction import redact_secrets
from webhook.reports.audit.running_pods import build_running_pod_findings, find_unmutated_pods_by_workload
from webhook.reports.limits import check_limit_ranges
from webhook.reports.live.dry_run import DryRunOutcome, DryRunResult, dry_run_create
from webhook.reports.live.pod_diff import diff_pod_fields, extract_scheduling_fields, get_applied_rules
from webhook.reports.live.pod_reconstruction import decode_stored_pod
from webhook.reports.live.reader import ClusterReader, run_concurrently
from webhook.reports.live.selection import ALL_WORKLOADS, WorkloadSelection, apply_selection
from webhook.reports.live.state import load_cluster_state
from webhook.reports.live.workloads import LiveWorkload, check_spread_owners, collect_workloads
from webhook.reports.model import (
    ProgressCallback,
    Report,
    ReportFinding,
    WorkloadResult,
    build_report_changes,
    ignore_progress,
)
from webhook.reports.topology.report import TWO_DOMAINS, TopologyReport, build_topology_report

_INACTIVE_WEBHOOK_HINT = "it may be down, or run with another config"


class AuditResult(NamedTuple):
    host: str
    report: Report
    workloads: list[LiveWorkload]  # Parallel to `report.results`.
    topology: TopologyReport
    unmutated_pod_count: int | None  # None if the config or the cluster state is unknown.


async def audit_workloads(
    reader: ClusterReader,
    install_namespace: str,
    candidate_config: Config | None = None,
    progress: ProgressCallback = ignore_progress,
    *,
    include_outages: bool = False,
    selection: WorkloadSelection = ALL_WORKLOADS,
) -> AuditResult:
    """Audit the workloads of `selection` that `reader` covers.

    Each result is also compared with a prediction under `candidate_config`, if given. `include_outages` adds the
    estimate of pending pods after the loss of each domain to the topology report.
    """
    state = await load_cluster_state(reader, install_namespace)
    snapshot = state.snapshot
    collector = await collect_workloads(reader, progress)
    apply_selection(collector, selection)
    workloads = collector.workloads
    report = Report(findings=state.findings, notes=state.notes)
    baseline_resolver = PolicyResolver(Config(exemptNamespaces=["*"]))
    resolver = state.build_resolver()
    candidate_resolver = PolicyResolver(candidate_config, install_namespace) if candidate_config else None
    has_complete_state = state.is_config_known and not reader.denied_requests.get("")
    auditor = WorkloadAuditor(snapshot, baseline_resolver, resolver, candidate_resolver, has_complete_state)
    if await is_webhook_configuration_missing(reader):
        message = (
            f"there is no MutatingWebhookConfiguration {MUTATING_CONFIGURATION_NAME}; "
            "the report shows what Podwright would change"
        )
        report.findings.append(ReportFinding("audit/not-installed", "warning", message))
        resolver = candidate_resolver or resolver
        auditor.live_resolver, auditor.candidate_resolver = baseline_resolver, resolver
    elif not auditor.has_complete_state:
        report.notes.append("Without the config and the cluster state, the webhook's mutations cannot be verified.")

    topology = TopologyReport()
    if "Node" in reader.readable_kinds:
        topology = await build_topology_report(collector, snapshot, resolver, include_outages=include_outages)
    report.notes += topology.notes
    report.findings += (finding for finding in topology.findings if finding.id == TWO_DOMAINS)
    unmutated_pods = (
        find_unmutated_pods_by_workload(collector, snapshot, auditor.live_resolver)
        if auditor.has_complete_state
        else {}
    )
    running_pod_findings = build_running_pod_findings(collector, topology, unmutated_pods)
    results: dict[int, WorkloadResult] = {}

    async def audit_workload(index: int) -> None:
        workload = workloads[index]
        dry_run = await dry_run_create(reader.client, workload.build_next_pod())
        if dry_run.outcome is DryRunOutcome.FORBIDDEN:
            reader.record_denial("create", "pods, which a dry run needs,", workload.namespace)
        if dry_run.outcome is not DryRunOutcome.NAMESPACE_TERMINATING:
            results[index] = auditor.evaluate_workload(workload, dry_run)
            results[index].findings += running_pod_findings[workload.ref]
        progress("Dry runs", len(results), len(workloads))

    await run_concurrently(range(len(workloads)), audit_workload)
    report.results = [results[index] for index in sorted(results)]
    report.findings += reader.build_findings()
    report.add_host_ip_note()
    report.add_warnings(check_shadowed_modes(candidate_resolver or resolver, snapshot.namespaces))
    report.add_warnings(check_preemption_risk(workloads, snapshot, candidate_resolver or resolver))
    report.add_warnings(check_spread_owners(collector, snapshot, candidate_resolver or resolver))
    for namespace, limits in sorted((snapshot.limit_ranges or {}).items()):
        report.findings += [finding for finding, _ in check_limit_ranges(namespace, limits)]
    unmutated_count = sum(map(len, unmutated_pods.values())) if auditor.has_complete_state else None
    return AuditResult(
        reader.client.host, report, [workloads[index] for index in sorted(results)], topology, unmutated_count
    )


async def is_webhook_configuration_missing(reader: ClusterReader) -> bool:
    try:
        return await reader.client.get("MutatingWebhookConfiguration", MUTATING_CONFIGURATION_NAME) is None
    except ForbiddenError:
        return False


@dataclass
class WorkloadAuditor:
    """Evaluates dry-run results against predictions without Podwright, with its live config and with a candidate."""

    snapshot: Snapshot
    baseline_resolver: PolicyResolver
    live_resolver: PolicyResolver
    candidate_resolver: PolicyResolver | None
    # True if predictions have the same config and cluster state as the webhook.
    has_complete_state: bool

    def evaluate_workload(self, workload: LiveWorkload, dry_run: DryRunResult) -> WorkloadResult:
        dry_run, limits = _reclassify_denial(dry_run, workload), self.snapshot.get_limit_ranges(workload.namespace)
        live_prediction = workload.predict_admission(self.snapshot, self.live_resolver)
        pod, decision = dry_run.pod or live_prediction.pod, live_prediction.decision
        is_prediction_only = dry_run.outcome in (DryRunOutcome.FORBIDDEN, DryRunOutcome.INCONCLUSIVE)
        allowed = decision.allowed if is_prediction_only else dry_run.outcome is not DryRunOutcome.DENIED
        findings = [
            *_build_dry_run_findings(dry_run),
            # The dry run is authoritative, so a predicted error is a warning if the pod was admitted.
            *(
                ReportFinding.from_admission(finding, severity="warning" if allowed else None)
                for finding in decision.findings
                if finding.id != OBSERVE_WOULD_CHANGE
            ),
            *(
                self._verify_webhook_applied(workload, dry_run, live_prediction, limits)
                if self.has_complete_state
                else ()
            ),
            *(detect_drift(workload, dry_run.pod, limits) if dry_run.pod else ()),
        ]
        final_prediction = live_prediction
        if self.candidate_resolver:
            final_prediction = workload.predict_admission(self.snapshot, self.candidate_resolver)
            if candidate_findings := compare_predictions(live_prediction, final_prediction, pod, limits):
                # A pod that the API server denies now is reported as denied, even if the new config would fix it.
                allowed = allowed and all(finding.severity == "warning" for finding in candidate_findings)
                pod, decision = final_prediction
                findings += candidate_findings
        if final_prediction.decision.suppressed_changes:
            findings += report_suppressed_changes(
                final_prediction, workload.predict_admission(self.snapshot, self.enforcing_resolver), limits
            )
        return WorkloadResult(
            "cluster", *workload.ref, allowed, redact_secrets(pod), build_report_changes(decision), findings
        )

    @cached_property
    def enforcing_resolver(self) -> PolicyResolver:
        resolver = self.candidate_resolver or self.live_resolver
        return PolicyResolver(with_enforce_mode(resolver.config), resolver.install_namespace)

    def _verify_webhook_applied(
        self, workload: LiveWorkload, dry_run: DryRunResult, prediction: Prediction, limits: NamespaceLimitRanges
    ) -> list[ReportFinding]:
        """Return a finding if `dry_run` shows that the webhook did not act as in `prediction`."""
        if (
            dry_run.outcome is DryRunOutcome.DENIED
            and prediction.decision.allowed
            and "limits" in get_applied_rules(prediction.pod)
        ):
            baseline_decision = workload.predict_admission(self.snapshot, self.baseline_resolver).decision
            if not baseline_decision.allowed and any(
                fragment in dry_run.message for fragment in ("usage per", "ratio per", "resources.")
            ):
                message = f"the webhook should have repaired the pod's resources; {_INACTIVE_WEBHOOK_HINT}"
                return [ReportFinding("audit/webhook-idle", "error", message)]
        if dry_run.pod is None:
            return []
        # Mutation is idempotent, so any change here was not applied. Unlike `prediction`, this includes the changes
        # of other webhooks.
        request = AdmissionRequest(
            uid="", object=decode_stored_pod(dry_run.pod), namespace=workload.namespace, dry_run=True
        )
        changes = mutate_pod(
            request, copy_snapshot_with_owner(self.snapshot, request, workload.manifest), self.live_resolver
        ).changes
        # Only the server knows which host IPs are free. A DaemonSet's real pods skip the dedicated rule.
        unverifiable_rules = {host_ports.RULE_NAME, *(["dedicated"] if workload.kind == "DaemonSet" else [])}
        # Only the server has read the pod's PersistentVolumeClaims, which can make a hard constraint soft.
        unverifiable_rules |= {"spread"} & get_applied_rules(dry_run.pod)
        if unapplied_changes := [change for change in changes if change.reason.rule not in unverifiable_rules]:
            rules = ", ".join(
                dict.fromkeys(f"{change.reason.rule} ({change.reason.source})" for change in unapplied_changes)
            )
            message = f"the webhook did not apply {rules}; {_INACTIVE_WEBHOOK_HINT}"
            return [ReportFinding("audit/webhook-idle", "error", message)]
        if not prediction.decision.allowed and len(limits.ranges) < 2:
            message = (
                "the pod should have been denied, but was admitted; "
                "the ValidatingAdmissionPolicy or the webhook is inactive"
            )
            return [ReportFinding("audit/not-enforced", "error", message)]
        return _check_unexpected_values(prediction.pod, dry_run.pod, limits)


def _check_unexpected_values(
    predicted_pod: Manifest, actual_pod: Manifest, limits: NamespaceLimitRanges
) -> list[ReportFinding]:
    """Warn if a rule that was applied to `actual_pod` set other values than predicted. Ignore injected containers."""
    applied_rules = get_applied_rules(actual_pod) & {"priority", "limits", "spread"}
    spec = predicted_pod["spec"]
    containers = (*spec.get("containers", ()), *spec.get("initContainers", ()))
    container_names = {"", *(container["name"] for container in containers)}  # "" matches pod-level fields.
    diffs = [
        diff
        for diff in diff_pod_fields(
            extract_scheduling_fields(predicted_pod), extract_scheduling_fields(actual_pod), limits
        )
        if diff.field.rule in applied_rules and diff.field.container in container_names
    ]
    message = f"admission differs from the config, which another config or webhook can cause: {format_diffs(diffs)}"
    return [ReportFinding("audit/unexpected", "warning", message)] if diffs else []


def _reclassify_denial(dry_run: DryRunResult, workload: LiveWorkload) -> DryRunResult:
    """Reclassify a denial that applies to the dry-run pod, but not to a pod from the workload's controller."""
    if dry_run.outcome is DryRunOutcome.DENIED:
        if host_ports.PORT_IN_USE_ID in dry_run.message and workload.replicas:
            return dry_run._replace(outcome=DryRunOutcome.NO_CAPACITY)
        if dedicated.UNAUTHORIZED_ID in dry_run.message and workload.kind == "DaemonSet":
            message = "the ValidatingAdmissionPolicy allows only its controller to create this pod"
            return DryRunResult(DryRunOutcome.INCONCLUSIVE, message=message)
    return dry_run


def _build_dry_run_findings(dry_run: DryRunResult) -> list[ReportFinding]:
    match dry_run.outcome:
        case DryRunOutcome.DENIED:
            return [ReportFinding("audit/refused", "error", f"the API server denies its next pod: {dry_run.message}")]
        case DryRunOutcome.NO_CAPACITY:
            message = f"a replacement fits, but a further pod, as in a rolling update, does not: {dry_run.message}"
            return [ReportFinding("audit/no-room", "warning", message)]
        case DryRunOutcome.FORBIDDEN | DryRunOutcome.INCONCLUSIVE:
            cause = dry_run.message if dry_run.outcome is DryRunOutcome.INCONCLUSIVE else "you may not create pods here"
            message = f"this is only a prediction, as the dry run failed: {cause}"
            return [ReportFinding("audit/not-tried", "warning", message)]
    return []
