"""Finds the PodDisruptionBudgets that block a node drain even while every replica is healthy."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from webhook.api.meta import Labels, ObjectRef
from webhook.api.selectors import matches_label_selector
from webhook.documents.parser import Document
from webhook.documents.scaling import DisruptionBudget
from webhook.formatting import escape_control_characters, format_count, format_list, quote_text
from webhook.reports.files.findings import build_finding_at
from webhook.reports.files.replica_counts import ReplicaRange
from webhook.reports.model import ReportFinding


class ReplicatedWorkload(NamedTuple):
    ref: ObjectRef
    pod_labels: Labels
    replicas: ReplicaRange


def check_budgets(
    budgets: Iterable[tuple[Document, DisruptionBudget]], workloads: Iterable[ReplicatedWorkload]
) -> dict[ObjectRef, list[ReportFinding]]:
    """Return the warnings for each of `workloads`. They point to the budget's document."""
    index = _WorkloadIndex(workload for workload in workloads if workload.replicas.maximum > 0)
    findings: dict[ObjectRef, list[ReportFinding]] = defaultdict(list)
    budgets_by_workload: dict[ObjectRef, list[tuple[Document, str]]] = defaultdict(list)
    for document, budget in budgets:
        selected_workloads = list(index.iter_selected(budget))
        finding = _check_blocked_drain(document, budget, selected_workloads) if selected_workloads else None
        for workload in selected_workloads:
            findings[workload.ref] += [finding] if finding else []
            budgets_by_workload[workload.ref].append((document, quote_text(budget.ref.name)))
    for ref, selecting_budgets in budgets_by_workload.items():
        if len(selecting_budgets) > 1:
            message = (
                f"several PodDisruptionBudgets select its pods ({format_list(name for _, name in selecting_budgets)}), "
                "so the API server denies every eviction, which blocks node drains; remove or narrow all but one"
            )
            document = selecting_budgets[-1][0]
            findings[ref].append(build_finding_at(document, "/spec/selector", "budget/overlap", "warning", message))
    return findings


class _WorkloadIndex:
    """Workloads by namespace and pod label, so that a budget is compared with few of them."""

    def __init__(self, workloads: Iterable[ReplicatedWorkload]) -> None:
        self._workloads: dict[tuple[str, ...], list[ReplicatedWorkload]] = defaultdict(list)
        for workload in workloads:
            for label in ((), *workload.pod_labels.items()):
                self._workloads[workload.ref.namespace, *label].append(workload)

    def iter_selected(self, budget: DisruptionBudget) -> Iterator[ReplicatedWorkload]:
        if (selector := budget.selector) is not None:
            labels = ((), *selector.get("matchLabels", {}).items())
            candidates = min((self._workloads.get((budget.ref.namespace, *label), []) for label in labels), key=len)
            yield from (workload for workload in candidates if matches_label_selector(selector, workload.pod_labels))


def _check_blocked_drain(
    document: Document, budget: DisruptionBudget, workloads: list[ReplicatedWorkload]
) -> ReportFinding | None:
    # A workload that scales to zero has a pod to evict only while it is active.
    pod_count = sum(max(workload.replicas.minimum, 1) for workload in workloads)
    if budget.max_unavailable is not None:
        if _resolve_pod_count(budget.max_unavailable, pod_count) > 0:
            return None
        pointer, cause = "/spec/maxUnavailable", f"has maxUnavailable {budget.max_unavailable}"
        remediation = "set maxUnavailable: 1"
    elif budget.min_available is not None:
        if _resolve_pod_count(budget.min_available, pod_count) < pod_count:
            return None
        pointer = "/spec/minAvailable"
        cause = f"has minAvailable {budget.min_available} and selects {format_count(pod_count, 'replica')}"
        if autoscaler := next(
            (workload.replicas.autoscaler for workload in workloads if workload.replicas.autoscaler), None
        ):
            cause += f" at the minimum of {autoscaler}"
        remediation = "replace it with maxUnavailable: 1, or run more replicas"
    else:
        pointer, cause, remediation = "/spec", "has neither minAvailable nor maxUnavailable", "set maxUnavailable: 1"
    message = (
        f"PodDisruptionBudget {quote_text(budget.ref.name)} {cause}, so it allows no eviction and blocks node drains; "
        f"{remediation}"
    )
    return build_finding_at(document, pointer, "budget/blocks-drain", "warning", escape_control_characters(message))


def _resolve_pod_count(value: int | str, total_count: int) -> int:
    """Convert a count or a percentage of `total_count` to a count. The disruption controller rounds up."""
    return value if isinstance(value, int) else -(-int(value.removesuffix("%")) * total_count // 100)
