"""Renders workload results as lines: the admission status, each change with its reason, and the findings."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby, zip_longest

import click

from webhook.formatting import escape_control_characters
from webhook.output.terminal import (
    get_output_width,
    render_finding,
    render_paragraph,
    style_text,
    wrap_segments,
    wrap_text,
)
from webhook.reports.change_descriptions import describe_change
from webhook.reports.model import UNREADABLE, Report, WorkloadResult


def render_result(result: WorkloadResult, status_label: str, colour: str, *, show_changes: bool = True) -> list[str]:
    """Render `status_label` in `colour`, the title of `result`, its changes if `show_changes`, and its findings."""
    source = "" if result.source == "cluster" else style_text(result.source, dim=True)
    lines = wrap_segments(style_text(status_label, fg=colour, bold=True), [style_text(result.title, bold=True), source])
    lines += render_changes(result) if show_changes else []
    for finding in result.findings:
        lines += render_finding(finding)
    return lines


def render_changes(result: WorkloadResult) -> list[str]:
    lines = []
    for explanation, changes in groupby(result.changes, key=lambda change: change.because):
        descriptions = (text for change in changes for text in describe_change(change.path, change.value, result.pod))
        lines += render_change_columns(tuple(descriptions), explanation)
    return lines


def classify_result(result: WorkloadResult) -> tuple[str, str]:
    """Return "admitted" or "denied", and the highest severity among the findings, or "ok" if there are none."""
    severities = {finding.severity for finding in result.findings}
    highest_severity = "error" if "error" in severities else "warning" if severities else "ok"
    return "admitted" if result.allowed else "denied", highest_severity


def sort_results_by_severity(report: Report) -> list[WorkloadResult]:
    """Return the results with denied workloads first, then by descending severity."""
    severity_order = ("error", "warning", "ok")
    return sorted(report.results, key=lambda result: (result.allowed, severity_order.index(classify_result(result)[1])))


def render_report_footer(report: Report, summary: str) -> Iterator[list[str]]:
    """Yield the report-level findings other than input errors, then `summary` and the report's notes."""
    for finding in report.findings:
        if finding.id != UNREADABLE:
            yield render_finding(finding, indent=0)
    yield [
        *render_paragraph(summary, bold=True),
        *(line for note in report.notes for line in render_paragraph(note, dim=True)),
    ]


def print_input_errors(report: Report) -> None:
    """Print one `file:line: message` line per unreadable input to stderr, in the format that editors recognize."""
    for finding in report.findings:
        if finding.id == UNREADABLE:
            parts = filter(None, (finding.location, escape_control_characters(finding.message)))
            click.echo(f"Error: {': '.join(parts)}", err=True)


@lru_cache(maxsize=4096)
def render_change_columns(values: tuple[str, ...], explanation: str) -> list[str]:
    """Render `values` in the left column and `explanation` in the right, each wrapped to half the output width."""
    left_width = get_output_width() // 2 - 2
    left_lines = []
    for value in dict.fromkeys(values):
        first_line, *other_lines = wrap_text(value, left_width - 2 * (len(value) > left_width))
        left_lines += [first_line, *(f"  {line}" for line in other_lines)]
    right_lines = wrap_text(explanation, get_output_width() - left_width - 4)
    return [
        f"  {value:{left_width}}  {click.style(reason, dim=True)}" if reason else f"  {value}"
        for value, reason in zip_longest(left_lines, right_lines, fillvalue="")
    ]
