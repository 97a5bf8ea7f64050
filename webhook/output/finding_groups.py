"""Groups an audit's findings by severity and id, so that a finding that many workloads share is shown once."""

from collections import defaultdict
from typing import NamedTuple

from webhook.reports.audit.drift import OBSERVE_WOULD_CHANGE
from webhook.reports.audit.running_pods import AT_RISK, SKEWED, UNMUTATED_PODS
from webhook.reports.model import Report, Severity

# The line printed before a group's values, for the finding ids that have `ReportFinding.values`.
_INTRODUCTIONS_BY_ID = {
    OBSERVE_WOULD_CHANGE: "With mode: enforce, their next pods change:",
    "audit/would-change": "The new config changes their next pods:",
    "audit/differs": "A restart changes their pods:",
    UNMUTATED_PODS: "They have pods that Podwright did not mutate at creation. Until a restart, those are missing:",
}


class FindingGroup(NamedTuple):
    """All findings of a report that have the same severity and id."""

    severity: Severity
    id: str
    workload_count: int
    # Workload titles by finding value, or by message if the finding has no values. The most common value is first.
    titles_by_value: dict[str, list[str]]

    @property
    def introduction(self) -> str:
        return _INTRODUCTIONS_BY_ID.get(self.id, "")


def group_findings(report: Report) -> list[FindingGroup]:
    """Return the groups in the order risk, skew, errors, warnings, and within each by descending workload count."""
    groups: dict[tuple[Severity, str], dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for result in report.results:
        for finding in result.findings:
            for value in finding.values or [finding.message]:
                groups[finding.severity, finding.id][value][result.title] = None
    finding_groups = [
        FindingGroup(
            *key,
            workload_count=len({title for titles in titles_by_value.values() for title in titles}),
            titles_by_value={
                value: list(titles) for value, titles in sorted(titles_by_value.items(), key=lambda item: -len(item[1]))
            },
        )
        for key, titles_by_value in groups.items()
    ]
    return sorted(
        finding_groups,
        key=lambda group: (group.id != AT_RISK, group.id != SKEWED, group.severity != "error", -group.workload_count),
    )
