"""The table output of `podwright check`."""

from collections.abc import Iterator

from webhook.formatting import format_count, format_list
from webhook.output.terminal import format_severity_counts, render_finding
from webhook.output.text.results import render_report_footer, render_result
from webhook.reports.files.findings import NOT_RENDERED
from webhook.reports.model import Report, ReportFinding


def render_check_report(report: Report, skipped_count: int, *, quiet: bool) -> Iterator[list[str]]:
    """Yield one block of lines for each result, then the findings about the input, the notes and the summary.

    `skipped_count` is the number of documents of other kinds. `quiet` omits changes, and results without findings.
    """
    for result in report.results:
        if result.findings or not quiet:
            status_label, colour = ("admitted", "green") if result.allowed else ("denied", "red")
            yield render_result(result, status_label, colour, show_changes=not quiet)
    yield from _render_template_warnings(report)
    other_findings = [finding for finding in report.findings if finding.id != NOT_RENDERED]
    summary = _format_summary(report, skipped_count)
    yield from render_report_footer(Report(findings=other_findings, notes=report.notes), summary)


def _format_summary(report: Report, skipped_count: int) -> str:
    denied_count = sum(not result.allowed for result in report.results)
    severity_counts = format_severity_counts(report.iter_all_findings())
    summary = f"{format_count(len(report.results), 'workload')}: {denied_count:,} denied, {severity_counts}."
    return f"{summary} Skipped {format_count(skipped_count, 'other document')}." if skipped_count else summary


def _render_template_warnings(report: Report) -> Iterator[list[str]]:
    """Yield one warning for each unrendered chart or kustomization, which lists its files."""
    files_by_message: dict[str, list[str]] = {}
    for finding in report.findings:
        if finding.id == NOT_RENDERED:
            files_by_message.setdefault(finding.message, []).append(finding.location)
    for message, files in files_by_message.items():
        yield render_finding(ReportFinding(NOT_RENDERED, "warning", message, format_list(files, max_items=3)), indent=0)
