"""Builds the explanation of one pod or workload, from the same parts as `check`, `audit` and `topology`."""

from msgspec import Struct

from webhook.admission.prediction import Prediction
from webhook.admission.snapshot import Snapshot
from webhook.admission.unmutated_pods import find_unmutated_pods
from webhook.api.meta import ObjectRef
from webhook.api.selectors import HOSTNAME_LABEL
from webhook.placement.node_index import NodeIndex
from webhook.placement.records import PodRecord
from webhook.placement.risk import get_node_domain, has_several_domains
from webhook.placement.skew import is_serving
from webhook.placement.workloads import Workload
from webhook.policy.resolver import PolicyResolver
from webhook.reports.audit.redaction import redact_secrets
from webhook.reports.audit.report import is_webhook_configuration_missing
from webhook.reports.audit.running_pods import build_running_pod_findings
from webhook.reports.explain.applied_values import AppliedValue, list_applied_values
from webhook.reports.explain.move_status import MoveStatus, RecordedEvent, fetch_move_events, fetch_move_status
from webhook.reports.explain.target import Target, fetch_target
from webhook.reports.live.reader import ClusterReader
from webhook.reports.live.state import load_cluster_state
from webhook.reports.live.workloads import LiveWorkload
from webhook.reports.model import Report, ReportFinding, WorkloadResult, build_report_changes
from webhook.reports.topology.coverage import find_unmeasured_reason
from webhook.reports.topology.distribution import TopologyMeasurement, WorkloadTopology
from webhook.reports.topology.report import TopologyReport, WorkloadAnalyzer

_NOT_INSTALLED_NOTE = "Podwright is not installed, so the next pod and the remediation show what it would do."
_PARTIAL_VIEW_NOTE = (
    "This assumes free capacity, and ignores other workloads' hard rules. podwright topology checks both."
)


class PodLocation(Struct, rename="camel"):
    name: str
    # One of "ready", "unready", "pending", "standby" and "terminating".
    state: str
    node: str | None
    # The node's domain, by topology key.
    domains: dict[str, str]
    # None unless Podwright set it.
    deletion_cost: int | None


class Explanation(Struct, rename="camel"):
    kind: str
    namespace: str
    name: str
    # The names of the pods that `applied` covers.
    examined_pods: list[str]
    applied: list[AppliedValue]
    # It also names the workload. None if the object has finished, is being deleted, or is a mirror pod.
    next_pod: WorkloadResult | None
    pods: list[PodLocation] = []
    # As in `topology`. None, like `moves`, for a DaemonSet and for a workload without a scheduled pod.
    placement: WorkloadTopology | None = None
    # By topology key, a clause that says why the loss of its domains never counts as a risk.
    not_evaluated: dict[str, str] = {}
    moves: MoveStatus | None = None
    events: list[RecordedEvent] = []
    findings: list[ReportFinding] = []
    notes: list[str] = []


class _SingleWorkloadAnalyzer(WorkloadAnalyzer):
    async def load_capacity(self) -> None:
        """Leave the free capacity unknown, since computing it lists every pod in the cluster."""


async def fetch_explanation(reader: ClusterReader, ref: ObjectRef, install_namespace: str) -> Explanation:
    """Explain `ref`. Raise `PodwrightError` if it does not exist, or if the config or cluster state cannot be read."""
    state = await load_cluster_state(reader, install_namespace, required_kind="Node", require_config=True)
    snapshot, resolver = state.snapshot, state.build_resolver()
    reader.require_complete_state(resolver)
    target = await fetch_target(reader, ref, snapshot)

    workload, own_pods = target.workload, target.list_own_pods()
    prediction = workload.predict_admission(snapshot, resolver) if workload else None
    explanation = Explanation(
        *ref,
        examined_pods=sorted(pod["metadata"]["name"] for pod in own_pods),
        applied=list_applied_values(own_pods, prediction),
        next_pod=_build_next_pod_result(workload, prediction) if workload and prediction else None,
        notes=state.notes,
    )
    if target.pod_group:
        await _add_placement(explanation, target, target.pod_group, snapshot, resolver)
    if await is_webhook_configuration_missing(reader):
        explanation.notes.append(_NOT_INSTALLED_NOTE)
        if explanation.moves:
            explanation.moves.blocked_by.append("Podwright is not installed")
    explanation.findings += reader.build_findings()
    if explanation.next_pod:
        Report([explanation.next_pod], notes=explanation.notes).add_host_ip_note()
    return explanation


def _build_next_pod_result(workload: LiveWorkload, prediction: Prediction) -> WorkloadResult:
    pod, decision = prediction
    findings = list(map(ReportFinding.from_admission, decision.findings))
    return WorkloadResult(
        "cluster", *workload.ref, decision.allowed, redact_secrets(pod), build_report_changes(decision), findings
    )


async def _add_placement(
    explanation: Explanation,
    target: Target,
    group: Workload,
    snapshot: Snapshot,
    resolver: PolicyResolver,
) -> None:
    """Set the fields of `explanation` that describe the running pods in `group`."""
    collector, analyzer = target.collector, _SingleWorkloadAnalyzer(target.collector, snapshot, resolver)
    results = await analyzer.analyze_workloads([group])
    unmutated_pods = find_unmutated_pods(group.pods, snapshot, resolver)
    topology_keys = []
    for measurement in analyzer.measure_workloads([group]):
        feasibility = measurement.with_volumes(collector.volumes[group.ref.namespace]).feasibility
        topology_keys, [explanation.placement] = measurement.displayed_keys, results
        explanation.not_evaluated = {
            key: reason
            for key in topology_keys
            if key != HOSTNAME_LABEL and (reason := _find_risk_skip_reason(measurement, key))
        }
        explanation.moves = await fetch_move_status(collector, feasibility, measurement.policy, unmutated_pods)
        if explanation.moves.cause or explanation.placement.at_risk:
            explanation.notes.append(_PARTIAL_VIEW_NOTE)
    pods = sorted(group.pods + group.standbys + group.terminating_pods, key=lambda pod: (len(pod.name), pod.name))
    explanation.pods = [_locate_pod(pod, topology_keys, snapshot.nodes) for pod in pods]
    if group.record and group.record.uid:
        explanation.events = await fetch_move_events(collector.reader, group.record)
    unmutated_pods_by_workload = {group.ref: unmutated_pods} if unmutated_pods else {}
    for findings in build_running_pod_findings(collector, TopologyReport(results), unmutated_pods_by_workload).values():
        explanation.findings += findings


def _find_risk_skip_reason(measurement: TopologyMeasurement, topology_key: str) -> str | None:
    feasibility = measurement.feasibility
    if not has_several_domains(topology_key, feasibility.nodes):
        return f"all nodes have the same {topology_key}"
    if reason := find_unmeasured_reason(feasibility, measurement.policy):
        return reason
    return None if topology_key in feasibility.max_skews else f"{topology_key} is not one of its topology keys"


def _locate_pod(pod: PodRecord, topology_keys: list[str], nodes: NodeIndex) -> PodLocation:
    if pod.deleting or pod.is_standby:
        state = "terminating" if pod.deleting else "standby"
    else:
        state = "ready" if is_serving(pod, nodes) else "unready" if pod.node else "pending"
    domains = {key: get_node_domain(key, pod.node, nodes) for key in topology_keys if pod.node}
    return PodLocation(pod.name, state, pod.node or None, domains, pod.deletion_cost)
