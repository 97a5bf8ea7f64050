"""Measures one workload's replicas across failure domains: the impact of losing one, and what to do about it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from msgspec import Struct

from webhook.admission.checks.missing_spread import NOT_SPREAD_ID
from webhook.admission.prediction import Prediction
from webhook.api.meta import Manifest, ObjectRef
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.placement.capacity import NodeCapacity
from webhook.placement.feasibility import Feasibility
from webhook.placement.risk import (
    Risk,
    can_lose_domain,
    count_desired_replicas,
    count_pods_by_domain,
    count_required_replicas,
    is_quorum_workload,
    iter_risks,
)
from webhook.placement.skew import NodeTermsByClaim
from webhook.placement.workloads import Workload
from webhook.policy.resolver import NamespacePolicy, PolicyResolver
from webhook.reports.live.workloads import strip_api_group
from webhook.reports.model import ReportFinding
from webhook.reports.topology.coverage import PredictedSpread, WorkloadCoverage, compute_coverage
from webhook.reports.topology.evacuation import EvacuatingPod, list_evacuating_pods
from webhook.reports.topology.rebalance_plan import (
    PlannedMove,
    RebalancePlan,
    build_rebalance_plan,
    explain_uneven_distribution,
)
from webhook.reports.topology.remediation import RemediationAction, RemediationSelector

_UNCONSTRAINED_KEY_PLAN = RebalancePlan(
    "it has no constraint for that topology key; add the key to its constraints or to spread.levels"
)


class TopologyKeyRisk(Struct, rename="camel"):
    topology_key: str
    # Replica counts, for the domains that have replicas.
    domains: dict[str, int]
    worst_domain: str
    worst_share: float
    quorum_survives: bool
    skewed: bool
    at_risk: bool


class WorkloadRisk(Struct, rename="camel"):
    """The widest domain whose loss takes a workload down, and the remediation."""

    topology_key: str
    domain: str
    message: str
    action: RemediationAction
    remedy: str

    def __str__(self) -> str:
        return f"{self.message}; {self.remedy}"


class WorkloadTopology(Struct, rename="camel"):
    kind: str
    namespace: str
    name: str
    # Counts of pods that are ready on a ready node, of other scheduled pods, and of desired pods without a node.
    replicas: int
    unready: int
    unplaced: int
    worst_share: float
    quorum_survives: bool
    skewed: bool
    levels: list[TopologyKeyRisk]
    remedy: str | None
    moves: tuple[PlannedMove, ...]
    findings: list[ReportFinding]
    # Whether it is a quorum workload, and the number of ready replicas that it needs.
    quorum: bool
    required_replicas: int
    at_risk: bool
    risk: WorkloadRisk | None
    # None for a single replica.
    coverage: WorkloadCoverage | None
    evacuating: list[EvacuatingPod]
    # The standby pods of moves in flight.
    standbys: list[str]

    @property
    def ref(self) -> ObjectRef:
        return ObjectRef(self.kind, self.namespace, self.name)

    @property
    def member_count(self) -> int:
        return self.replicas + self.unready + self.unplaced

    def count_survivors(self, topology_key: str) -> int:
        """Return the number of replicas that stay ready after the worst loss of one domain of `topology_key`."""
        domains = next((level.domains for level in self.levels if level.topology_key == topology_key), {})
        lost_counts = (count for domain, count in domains.items() if can_lose_domain(topology_key, domain))
        return self.replicas - max(lost_counts, default=0)


def has_quorum(ready_count: int, member_count: int) -> bool:
    return 2 * ready_count > member_count


@dataclass
class TopologyMeasurement:
    """The intermediate state of a `WorkloadTopology`. Volumes and capacity are loaded later, and only if needed."""

    policy: NamespacePolicy
    displayed_keys: list[str]
    # The first has the server's topology keys, and the second those from --level, if any.
    feasibility: Feasibility
    evaluated: Feasibility

    @classmethod
    def from_feasibility(
        cls, feasibility: Feasibility, policy: NamespacePolicy, resolver: PolicyResolver, topology_keys: Sequence[str]
    ) -> "TopologyMeasurement":
        """Measure a workload. `topology_keys` defaults to the zone, the config's and pods' keys, and the hostname."""
        configured_keys = (resolver.cluster_policy if policy.exempt else policy).spread_constraints
        keys = dict.fromkeys(topology_keys or (ZONE_LABEL, *configured_keys, *feasibility.max_skews, HOSTNAME_LABEL))
        displayed_keys = [key for key in keys if key != HOSTNAME_LABEL and feasibility.nodes.get_nodes_with_label(key)]
        displayed_keys += [HOSTNAME_LABEL] * (HOSTNAME_LABEL in keys)
        evaluated = feasibility
        if topology_keys and feasibility.max_skews:
            evaluated = replace(feasibility, topology_keys=tuple(displayed_keys))
        return cls(policy, displayed_keys, feasibility, evaluated)

    @property
    def workload(self) -> Workload:
        return self.feasibility.workload

    @cached_property
    def risks(self) -> list[Risk]:
        return list(iter_risks(self.evaluated))

    @property
    def needs_plan(self) -> bool:
        """True if its result depends on its volumes and on free capacity."""
        return bool(self.risks or self.evaluated.is_skewed or self.feasibility.evacuating_pods)

    @property
    def member_count(self) -> int:
        return max(len(self.workload.pods), count_desired_replicas(self.workload))

    def with_volumes(self, volumes: NodeTermsByClaim) -> "TopologyMeasurement":
        if not any(pod.volume_claims for pod in self.workload.pods):
            return self
        feasibility = replace(self.feasibility, volumes=volumes)
        evaluated = feasibility if self.evaluated is self.feasibility else replace(self.evaluated, volumes=volumes)
        return replace(self, feasibility=feasibility, evaluated=evaluated)

    def build_workload_topology(
        self, capacity: NodeCapacity | None, prediction: Prediction | None, budgets: list[Manifest]
    ) -> WorkloadTopology:
        """Return the result. `prediction` is that of the workload's next pod, if it is replicated."""
        workload, feasibility = self.workload, self.feasibility
        skewed_keys, plan = self._evaluate_skew(capacity)
        serving_count, scheduled_count = len(feasibility.serving_pods), sum(bool(pod.node) for pod in workload.pods)
        levels = [self._compute_key_risk(key, skewed=key in skewed_keys) for key in self.displayed_keys]
        findings = prediction.decision.findings if prediction else []
        spread = PredictedSpread.from_prediction(prediction) if prediction else PredictedSpread()
        return WorkloadTopology(
            *strip_api_group(workload.ref),
            replicas=serving_count,
            unready=scheduled_count - serving_count,
            unplaced=self.member_count - scheduled_count,
            worst_share=max(level.worst_share for level in levels),
            quorum_survives=all(level.quorum_survives for level in levels),
            skewed=bool(skewed_keys),
            levels=levels,
            remedy=plan.description if plan else None,
            moves=plan.moves if plan else (),
            findings=[ReportFinding.from_admission(finding) for finding in findings if finding.id == NOT_SPREAD_ID],
            quorum=is_quorum_workload(feasibility),
            required_replicas=count_required_replicas(feasibility),
            at_risk=bool(self.risks),
            risk=self._explain_risk(self.risks[0], capacity, spread) if self.risks else None,
            coverage=compute_coverage(feasibility, self.policy, spread) if self.member_count > 1 else None,
            evacuating=list_evacuating_pods(feasibility, self.policy, capacity, budgets),
            standbys=sorted(pod.name for pod in workload.standbys),
        )

    def _explain_risk(self, risk: Risk, capacity: NodeCapacity | None, spread: PredictedSpread) -> WorkloadRisk:
        selector = RemediationSelector(
            risk,
            self.evaluated,
            self.policy,
            capacity,
            spread,
            is_measured_by_server=risk.topology_key in self.feasibility.max_skews,
        )
        return WorkloadRisk(risk.topology_key, risk.domain, str(risk), *selector.select_remediation())

    def _evaluate_skew(self, capacity: NodeCapacity | None) -> tuple[set[str], RebalancePlan | None]:
        """Return the skewed topology keys, and a plan or an explanation if the workload is uneven."""
        evaluated, feasibility = self.evaluated, self.feasibility
        if not evaluated.is_skewed:
            return set(), explain_uneven_distribution(evaluated)
        skewed_keys = {counts.topology_key for counts in evaluated.distribution.domain_counts if counts.is_uneven}
        if skewed_keys.isdisjoint(feasibility.max_skews) or not feasibility.is_skewed:
            return skewed_keys, _UNCONSTRAINED_KEY_PLAN
        return skewed_keys, build_rebalance_plan(feasibility, self.policy, capacity)

    def _compute_key_risk(self, topology_key: str, *, skewed: bool) -> TopologyKeyRisk:
        unsorted_counts = count_pods_by_domain(topology_key, self.feasibility.serving_pods, self.feasibility.nodes)
        counts = Counter(dict(sorted(unsorted_counts.items())))
        if not counts:
            return TopologyKeyRisk(topology_key, {}, "", 1, False, False, False)
        ((domain, lost_count),) = counts.most_common(1)
        return TopologyKeyRisk(
            topology_key,
            dict(counts),
            domain,
            lost_count / counts.total(),
            has_quorum(counts.total() - lost_count, self.member_count),
            skewed,
            at_risk=any(risk.topology_key == topology_key for risk in self.risks),
        )
