"""Whether Podwright spreads, orders and can move a workload, and the most common reasons why it does not."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from webhook.admission.decision import SkipReason
from webhook.admission.prediction import Prediction
from webhook.api.selectors import HOSTNAME_LABEL
from webhook.placement.deletion_costs import find_order_skip_reason
from webhook.placement.feasibility import Feasibility
from webhook.placement.movability import MoveCause, find_permanent_skip_reason
from webhook.placement.skew import sort_topology_keys
from webhook.policy.resolver import NamespacePolicy


class WorkloadCoverage(Struct, rename="camel"):
    """Each field is a clause about the workload that says why a feature does not apply, or None if it does."""

    not_spread: str | None
    not_ordered: str | None
    not_movable: str | None


class ReasonCount(Struct):
    message: str
    workloads: int


class FeatureCoverage(Struct):
    workloads: int
    # Of the other workloads, most common first.
    reasons: list[ReasonCount]

    @classmethod
    def from_reasons(cls, reasons: Iterable[str | None]) -> "FeatureCoverage":
        counts = Counter(reasons)
        return cls(counts[None], [ReasonCount(reason, count) for reason, count in counts.most_common() if reason])


class PredictedSpread(NamedTuple):
    """How the pods of a workload would be spread after a restart."""

    # The topology keys above the hostname that have an effective constraint.
    topology_keys: frozenset[str] = frozenset()
    skip_reason: SkipReason | None = None

    @classmethod
    def from_prediction(cls, prediction: Prediction) -> "PredictedSpread":
        keys = {constraint["topologyKey"] for constraint in prediction.pod["spec"].get("topologySpreadConstraints", ())}
        if missing := prediction.decision.missing_spread:
            return cls(frozenset(keys - {HOSTNAME_LABEL, *missing.topology_keys}), missing.reason)
        return cls(frozenset(keys - {HOSTNAME_LABEL}))


def summarize_coverage(coverages: list[WorkloadCoverage]) -> dict[str, FeatureCoverage]:
    return {
        "spread": FeatureCoverage.from_reasons(coverage.not_spread for coverage in coverages),
        "ordered": FeatureCoverage.from_reasons(coverage.not_ordered for coverage in coverages),
        "movable": FeatureCoverage.from_reasons(coverage.not_movable for coverage in coverages),
    }


def compute_coverage(feasibility: Feasibility, policy: NamespacePolicy, spread: PredictedSpread) -> WorkloadCoverage:
    """Return the coverage of one workload. Its own reasons precede a setting, since they outlast a config change."""
    unmeasured_reason = find_unmeasured_reason(feasibility, policy)
    return WorkloadCoverage(
        None if spread.topology_keys else unmeasured_reason or _explain_missing_spread(policy, spread),
        unmeasured_reason or find_order_skip_reason(feasibility.workload) or policy.find_disabling_setting("order"),
        unmeasured_reason
        or find_permanent_skip_reason(feasibility, MoveCause.SKEW)
        or policy.find_disabling_setting("move"),
    )


def find_unmeasured_reason(feasibility: Feasibility, policy: NamespacePolicy) -> str | None:
    if policy.exempt:
        return "its namespace is exempt"
    if feasibility.settings.max_skews is None:
        return "it is a Job, and spread.owners does not list that kind"
    if feasibility.pod.has_spread_opt_out():
        return 'its pods are annotated podwright.dev/spread: "off"'
    if not sort_topology_keys(feasibility.max_skews, feasibility.nodes):
        return "no node has one of its topology keys above the hostname"
    return None


def _explain_missing_spread(policy: NamespacePolicy, spread: PredictedSpread) -> str:
    if spread.skip_reason:
        return spread.skip_reason.cause
    return "mode is observe" if policy.observe else "its next pod gets no constraint above the hostname"
