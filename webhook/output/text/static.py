"""Terminal output of `static`."""

from collections.abc import Iterator

from webhook.formatting import format_count
from webhook.output.text.results import render_report_footer, render_result
from webhook.reports.model import Report
from webhook.reports.static.report import is_unmarked


def render_static_report(report: Report) -> Iterator[list[str]]:
    """Yield one block of lines per static pod, then the summary."""
    for result in report.results:
        if is_unmarked(result):
            yield render_result(result, "unmarked", "red")
        elif not result.allowed:
            yield render_result(result, "no mirror", "red")
        else:
            yield render_result(result, "changed" if result.changes else "critical", "green")
    unmarked_count = sum(map(is_unmarked, report.results))
    changed_count = sum(bool(result.changes) for result in report.results)
    summary = f"{format_count(len(report.results), 'static pod')}: {unmarked_count} unmarked, {changed_count} changed"
    if denied_count := sum(not result.allowed for result in report.results):
        summary += f", {denied_count} without a mirror pod"
    yield from render_report_footer(report, f"{summary}.")
