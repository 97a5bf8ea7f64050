"""Terminal output of `audit`."""

from collections.abc import Iterator

from msgspec.structs import replace

from webhook.formatting import escape_control_characters, format_count
from webhook.output import terminal
from webhook.output.finding_groups import FindingGroup, group_findings
from webhook.output.terminal import render_paragraph, style_text, wrap_segments
from webhook.output.text.availability import render_availability
from webhook.output.text.results import classify_result, render_report_footer, render_result, sort_results_by_severity
from webhook.reports.audit.running_pods import AT_RISK, SKEWED
from webhook.reports.model import Report
from webhook.reports.topology.distribution import WorkloadTopology
from webhook.reports.topology.report import TopologyReport

_MAX_LISTED_WORKLOADS = 3


def render_audit_report(report: Report, topology: TopologyReport) -> Iterator[list[str]]:
    """Yield blocks of lines: availability, skew, shared errors, per-workload findings, shared warnings, the summary.

    A finding id that several workloads share is listed once, with their names, and not under each workload.
    """
    if topology.replicated_workloads:
        yield from render_availability(topology, _render_at_risk_workload)
    groups = [group for group in group_findings(report) if group.id in (AT_RISK, SKEWED) or group.workload_count > 1]
    grouped_keys = {(group.severity, group.id) for group in groups}
    yield from (_render_finding_group(group) for group in groups if group.id == SKEWED)
    yield from (_render_finding_group(group) for group in groups if group.severity == "error")
    for result in sort_results_by_severity(report):
        status_label, severity = classify_result(result)
        ungrouped_findings = [
            finding for finding in result.findings if (finding.severity, finding.id) not in grouped_keys
        ]
        if ungrouped_findings:
            colour = terminal.SEVERITY_COLOURS[severity]
            yield render_result(replace(result, findings=ungrouped_findings), status_label, colour, show_changes=False)
    shared_warnings = (group for group in groups if group.severity == "warning" and group.id not in (AT_RISK, SKEWED))
    yield from map(_render_finding_group, shared_warnings)
    at_risk_count = sum(group.workload_count for group in groups if group.id == AT_RISK)
    skewed_count = sum(group.workload_count for group in groups if group.id == SKEWED)
    denied_count = sum(not result.allowed for result in report.results)
    ok_count = sum(not result.findings for result in report.results)
    summary = (
        f"{format_count(len(report.results), 'workload')}: "
        f"{at_risk_count:,} at risk, {skewed_count:,} skewed, {denied_count:,} denied, {ok_count:,} ok; "
        f"{terminal.format_severity_counts(report.iter_all_findings())}."
    )
    yield from render_report_footer(report, summary)


def _render_at_risk_workload(workload: WorkloadTopology) -> list[str]:
    label = style_text(f"warning {AT_RISK}", fg=terminal.SEVERITY_COLOURS["warning"], bold=True)
    title = escape_control_characters(str(workload.ref))
    return [*wrap_segments(f"  {label}", [title], 4), *render_paragraph(str(workload.risk), 4)]


def _render_finding_group(group: FindingGroup) -> list[str]:
    label = style_text(f"{group.severity} {group.id}", fg=terminal.SEVERITY_COLOURS[group.severity], bold=True)
    lines = wrap_segments(label, [format_count(group.workload_count, "workload")])
    lines += render_paragraph(group.introduction, 2) if group.introduction else []
    # A change can affect every workload, so its list of workloads is truncated. Other findings list every workload.
    max_titles = _MAX_LISTED_WORKLOADS if group.introduction else None
    for value, titles in group.titles_by_value.items():
        first_title, *other_titles = map(escape_control_characters, titles[:max_titles])
        omitted_count = len(titles) - len(other_titles) - 1
        suffix = f"and {omitted_count:,} more" if omitted_count else ""
        lines += [*render_paragraph(value, 2), *wrap_segments(f"    {first_title}", [*other_titles, suffix], 4)]
    return lines
