"""Terminal output of `doctor`."""

from collections.abc import Iterator

from webhook.output import terminal
from webhook.output.terminal import SEVERITY_COLOURS, render_paragraph, style_text
from webhook.reports.doctor.context import CheckResult, DoctorReport

_STATUS_WIDTH = len("warning")


def render_doctor_report(report: DoctorReport) -> Iterator[list[str]]:
    """Yield blocks of lines: the table of checks, each finding with its remediation, then the summary."""
    yield _render_check_table(report.checks)
    findings = [finding for check in report.checks for finding in check.findings]
    for finding in findings:
        label = style_text(f"{finding.severity} {finding.id}", fg=SEVERITY_COLOURS[finding.severity], bold=True)
        yield [label, *render_paragraph(finding.message, 2), *render_paragraph(finding.remedy, 2, dim=True)]
    yield render_paragraph(f"{terminal.format_severity_counts(findings)}.", bold=True)


def _render_check_table(checks: list[CheckResult]) -> list[str]:
    """Render the status, name and wrapped summary of each check, with the status in colour."""
    summary_indent = _STATUS_WIDTH + max(len(check.name) for check in checks) + 4
    rows = []
    for check in checks:
        first_line, *other_lines = terminal.wrap_text(check.summary, terminal.get_output_width() - summary_indent)
        rows.append((_get_check_status(check).ljust(_STATUS_WIDTH), check.name, first_line))
        rows += [("", "", line) for line in other_lines]
    lines = terminal.format_table(rows)
    for index, (status, _, _) in enumerate(rows):
        if status:
            colour = SEVERITY_COLOURS.get(status.strip(), "green")
            lines[index] = style_text(status, fg=colour) + lines[index].removeprefix(status)
    return lines


def _get_check_status(check: CheckResult) -> str:
    """Return the highest severity among the findings of `check`, or "ok" if it has none."""
    severities = {finding.severity for finding in check.findings}
    return next((severity for severity in SEVERITY_COLOURS if severity in severities), "ok")
