"""The `topology` report: which workloads survive the loss of each domain, and what to do about the others."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from msgspec import Struct

from webhook.admission.snapshot import Snapshot
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.formatting import format_count
from webhook.placement.capacity import NodeCapacity
from webhook.placement.feasibility import Feasibility
from webhook.placement.pod_index import PodIndex
from webhook.placement.records import PodRecord
from webhook.placement.risk import SPOT_DOMAIN_BY_KEY, count_desired_replicas, get_node_domain
from webhook.placement.simulation import SchedulingSimulator
from webhook.placement.workloads import Workload
from webhook.policy.resolver import PolicyResolver
from webhook.reports.live.reader import FORBIDDEN, SKIPPED_OBJECT, ClusterReader
from webhook.reports.live.selection import ALL_WORKLOADS, WorkloadSelection, apply_selection
from webhook.reports.live.state import CONFIG_INVALID, load_cluster_state
from webhook.reports.live.workloads import WorkloadCollector, check_spread_owners, collect_workloads
from webhook.reports.model import ProgressCallback, ReportFinding, ignore_progress
from webhook.reports.state import ConfigStatus
from webhook.reports.topology.coverage import FeatureCoverage, summarize_coverage
from webhook.reports.topology.distribution import TopologyMeasurement, WorkloadTopology
from webhook.reports.topology.outages import Outage, compute_outages, estimate_unschedulable_pods

TWO_DOMAINS = "availability/two-domains"
# Their pods serve only their own node, so losing them with the node is expected.
_PER_NODE_KINDS = ("DaemonSet", "Node")


class TopologyReport(Struct):
    results: list[WorkloadTopology] = []
    # All domains of the cluster, by topology key.
    domains: dict[str, list[str]] = {}
    outages: list[Outage] = []
    findings: list[ReportFinding] = []
    notes: list[str] = []
    # Of the replicated workloads, by feature: "spread", "ordered" and "movable".
    coverage: dict[str, FeatureCoverage] = {}

    @property
    def replicated_workloads(self) -> list[WorkloadTopology]:
        return [result for result in self.results if result.member_count > 1]


def is_report_incomplete(findings: Iterable[ReportFinding]) -> bool:
    """Return True if the config or some objects could not be read, so the results may differ from the server's."""
    return any(finding.id in (FORBIDDEN, SKIPPED_OBJECT, CONFIG_INVALID) for finding in findings)


async def fetch_topology_report(
    reader: ClusterReader,
    install_namespace: str,
    topology_keys: Sequence[str] = (),
    progress: ProgressCallback = ignore_progress,
    selection: WorkloadSelection = ALL_WORKLOADS,
) -> TopologyReport:
    """Read the cluster and build its report. Raise `PodwrightError` if Nodes, pods or the config cannot be read."""
    state = await load_cluster_state(
        reader, install_namespace, kinds=["Node"], required_kind="Node", require_config=True
    )
    snapshot, resolver = state.snapshot, state.build_resolver()
    collector = await collect_workloads(reader, progress)
    reader.require_any_readable("Pod")
    apply_selection(collector, selection)
    report = await build_topology_report(collector, snapshot, resolver, topology_keys)
    reader.require_complete_state(resolver)
    report.findings += reader.build_findings()
    report.notes += state.notes
    if state.config_status is ConfigStatus.MISSING and report.replicated_workloads:
        report.notes.append("The coverage and the remediations assume that Podwright is installed.")
    report.findings += map(ReportFinding.from_admission, check_spread_owners(collector, snapshot, resolver))
    return report


@dataclass
class WorkloadAnalyzer:
    """Gives the distribution, risk, remediation and coverage of any of the collected workloads."""

    collector: WorkloadCollector
    snapshot: Snapshot
    resolver: PolicyResolver
    # If set, these replace the displayed and evaluated topology keys.
    topology_keys: Sequence[str] = ()
    include_predictions: bool = True
    # All pods of the cluster and the capacity that they leave, once loaded and if the user may list them.
    all_pods: Iterable[PodRecord] | None = None
    capacity: NodeCapacity | None = None
    is_capacity_requested: bool = False
    # The `spread.levels` that the config sets for the analyzed workloads, as an ordered set.
    explicit_keys: dict[str, None] = field(default_factory=dict)

    async def analyze_workloads(self, workloads: Iterable[Workload]) -> list[WorkloadTopology]:
        """Return the result of each of `workloads` but for per-node ones and a single unscheduled pod.

        Volumes, budgets and free capacity are read only if a result depends on them.
        """
        collector, measurements = self.collector, list(self.measure_workloads(workloads))
        if planned_workloads := [measurement.workload for measurement in measurements if measurement.needs_plan]:
            await collector.load_volumes(pod for workload in planned_workloads for pod in workload.pods)
            for namespace in collector.volume_forbidden_namespaces:
                collector.reader.record_denial("get", "the volumes that may explain a skew", namespace)
            await self.load_capacity()
        for measurement in measurements:
            if measurement.feasibility.evacuating_pods:
                await collector.load_budgets(measurement.workload.ref.namespace)
        return list(map(self._build_result, measurements))

    async def load_capacity(self) -> None:
        if not self.is_capacity_requested:
            self.is_capacity_requested, self.all_pods = True, await self.collector.list_all_pods()
            if self.all_pods is not None:
                self.capacity = NodeCapacity.from_pods(self.snapshot.nodes, self.all_pods, self.snapshot.minor_version)

    @cached_property
    def _pod_index(self) -> PodIndex:
        return PodIndex(self.collector.pods, self.snapshot.namespaces)

    def measure_workloads(self, workloads: Iterable[Workload]) -> Iterator[TopologyMeasurement]:
        # An exempt namespace has no evacuation taints, but its pods must be named as unmovable.
        taints = self.resolver.cluster_policy.evacuate_taints
        for workload in workloads:
            kind = workload.ref.kind
            is_measurable = any(pod.node for pod in workload.pods) or (
                workload.pods and count_desired_replicas(workload) > 1
            )
            if kind in _PER_NODE_KINDS or not is_measurable:
                continue
            policy = self.resolver.get_workload_policy(workload, self.snapshot.namespaces)
            self.explicit_keys |= dict.fromkeys(policy.spread_constraints if policy.has_explicit_constraints else ())
            settings = policy.get_upkeep_settings(kind)._replace(evacuate_taints=taints)
            feasibility = Feasibility(workload, settings, self.snapshot.nodes, self._pod_index)
            measurement = TopologyMeasurement.from_feasibility(feasibility, policy, self.resolver, self.topology_keys)
            if measurement.displayed_keys:
                yield measurement

    def _build_result(self, measurement: TopologyMeasurement) -> WorkloadTopology:
        ref = measurement.workload.ref
        needs_prediction = self.include_predictions and measurement.member_count > 1
        live_workload = self.collector.find_workload(ref) if needs_prediction else None
        prediction = live_workload.predict_admission(self.snapshot, self.resolver) if live_workload else None
        measurement = measurement.with_volumes(self.collector.volumes[ref.namespace])
        return measurement.build_workload_topology(
            self.capacity, prediction, self.collector.budgets.get(ref.namespace, [])
        )


async def build_topology_report(
    collector: WorkloadCollector,
    snapshot: Snapshot,
    resolver: PolicyResolver,
    topology_keys: Sequence[str] = (),
    *,
    include_outages: bool = True,
    include_predictions: bool = True,
) -> TopologyReport:
    """Build the report, with the highest risk first. `topology_keys` replaces the displayed and evaluated keys.

    Without `include_outages`, no scheduling is simulated, so the outages have no estimate of pending pods.
    Without `include_predictions`, no admission is predicted, so the coverage and the remediations are incomplete.
    """
    analyzer, nodes = (
        WorkloadAnalyzer(collector, snapshot, resolver, topology_keys, include_predictions),
        snapshot.nodes,
    )
    report = TopologyReport(await analyzer.analyze_workloads(collector.list_pod_groups()))
    report.results.sort(key=lambda result: (result.namespace, result.name, result.kind))
    report.results.sort(key=_compute_risk_sort_key, reverse=True)
    report.coverage = summarize_coverage([result.coverage for result in report.results if result.coverage])
    selected_pods = [pod for pod in collector.pods if collector.is_selected(pod.owner)]
    for key in dict.fromkeys(risk.topology_key for result in report.results for risk in result.levels):
        report.domains[key] = sorted(
            {get_node_domain(key, node.metadata.name, nodes) for node in nodes.iter_nodes(nodes.all_nodes)}
        )
        if key != HOSTNAME_LABEL:
            report.outages += compute_outages(key, report.results, selected_pods, nodes)
    report.outages.sort(
        key=lambda outage: (outage.topology_key != ZONE_LABEL, len(report.domains[outage.topology_key]))
    )
    if include_outages:
        await _estimate_pending_pods(report, analyzer)
    if analyzer.is_capacity_requested and analyzer.capacity is None:
        report.notes.append(
            "Node capacity is not estimated, as that requires permission to list pods in every namespace."
        )
    report.findings += [*_check_domain_counts(report, snapshot), *_check_missing_labels(analyzer)]
    return report


async def _estimate_pending_pods(report: TopologyReport, analyzer: WorkloadAnalyzer) -> None:
    await analyzer.load_capacity()
    collector, nodes = analyzer.collector, analyzer.snapshot.nodes
    if report.outages and analyzer.capacity and analyzer.all_pods:
        await collector.load_volumes(analyzer.all_pods)
        simulator = SchedulingSimulator(nodes, analyzer.capacity, collector.volumes)
        estimate_unschedulable_pods(report.outages, analyzer.all_pods, collector.is_selected, simulator, nodes)
        if collector.volume_forbidden_namespaces:
            report.notes.append("The capacity estimate ignores the volumes that you may not read.")


def _check_domain_counts(report: TopologyReport, snapshot: Snapshot) -> Iterator[ReportFinding]:
    """Yield a finding for each topology key that puts quorum workloads at risk by having only two domains."""
    for key in report.domains:
        if snapshot.nodes.count_domains(key) != 2 or key in SPOT_DOMAIN_BY_KEY:
            continue
        levels = (level for result in report.results if result.quorum for level in result.levels)
        if count := sum(level.at_risk for level in levels if level.topology_key == key):
            message = (
                f"the nodes have only two values of {key}, so no quorum can be safe: one of the two always holds half "
                f"of the members or more; add a third for the {format_count(count, 'quorum workload')} at risk"
            )
            yield ReportFinding(TWO_DOMAINS, "warning", message)


def _check_missing_labels(analyzer: WorkloadAnalyzer) -> Iterator[ReportFinding]:
    for key in dict.fromkeys(analyzer.topology_keys or analyzer.explicit_keys):
        if key != HOSTNAME_LABEL and not analyzer.snapshot.nodes.get_nodes_with_label(key):
            message = f"no node has the label {key}, so that topology key is skipped"
            yield ReportFinding("topology/label-missing", "warning", message)


def _compute_risk_sort_key(workload: WorkloadTopology) -> tuple[bool, bool, float, bool, bool, list[float], int]:
    """Return a key that grows with risk. At equal shares, losing several replicas ranks above losing a single one."""
    shares = sorted((risk.worst_share for risk in workload.levels), reverse=True)
    return (
        workload.at_risk,
        workload.skewed,
        workload.worst_share,
        not workload.quorum_survives,
        workload.member_count > 1,
        shares,
        workload.replicas,
    )
