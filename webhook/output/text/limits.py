"""The table output of `podwright limits`."""

from collections.abc import Iterator
from itertools import zip_longest

from webhook.formatting import escape_control_characters
from webhook.output.terminal import fits_output_width, format_table, render_finding, render_paragraph, style_text
from webhook.reports.limits import EffectiveBounds, LimitsReport, NamespaceLimits, SourcedValue
from webhook.reports.model import UNREADABLE

_IMPLIED_BY_LABELS = {"max": "implied by the max", "min": "implied by the min", "default": "same as the default limit"}
# The lines of one cell: a value, followed by where it comes from.
_TableCell = list[str]


def render_limits_report(report: LimitsReport) -> Iterator[list[str]]:
    """Yield blocks of lines: the tables and findings of each namespace, then the other findings and the notes."""
    for limits in report.results:
        blocks = list(_render_namespace_tables(limits, numbered=False))
        fits_width = all(fits_output_width(line) for block in blocks for line in block)
        yield from blocks if fits_width else _render_namespace_tables(limits, numbered=True)
        for finding in limits.findings:
            yield render_finding(finding, indent=0)
    for finding in report.findings:
        if finding.id != UNREADABLE:
            yield render_finding(finding, indent=0)
    if not report.results:
        yield ["Found no LimitRanges and no limits.defaults."]
    yield [line for note in report.notes for line in render_paragraph(note, dim=True)]


def _render_namespace_tables(limits: NamespaceLimits, *, numbered: bool) -> Iterator[list[str]]:
    """Yield the heading and the tables. `numbered` refers to LimitRanges by number, to keep the tables narrow."""
    names, has_multiple_ranges = limits.limit_ranges, len(limits.limit_ranges) > 1
    source_labels = {name: f"#{number}" if numbered else name for number, name in enumerate(names, 1)}
    if numbered and has_multiple_ranges:
        legend = [f"  {label} {escape_control_characters(name)}" for name, label in source_labels.items()]
        yield [*render_paragraph(f"Namespace {limits.namespace}: LimitRanges", bold=True, fg="cyan"), *legend]
    else:
        sources = f"LimitRange{'s' if has_multiple_ranges else ''} {', '.join(names)}" if names else "no LimitRange"
        yield render_paragraph(f"Namespace {limits.namespace}: {sources}", bold=True, fg="cyan")

    def render_cell(value: SourcedValue | None, template: str = "{}") -> _TableCell:
        if value is None:
            return ["any"]
        origins = [_IMPLIED_BY_LABELS[value.implied_by]] if value.implied_by else []
        if value.from_config:
            origins.append(f"from {value.source}")
        elif has_multiple_ranges:
            origins.append(f"from {source_labels[value.source]}")
        return [template.format(value.value), *(f"({origin})" for origin in origins)]

    def render_defaults_cell(values: list[SourcedValue]) -> _TableCell:
        cells = [render_cell(value, "or {}, at random" if index else "{}") for index, value in enumerate(values)]
        return [line for cell in cells for line in cell] or ["none"]

    def render_bounds_table(title: str, all_bounds: list[EffectiveBounds], max_heading: str) -> list[str]:
        headings = ["Resource", "Min request", max_heading]
        rows = [[[bounds.resource], render_cell(bounds.min), render_cell(bounds.max)] for bounds in all_bounds]
        if any(bounds.max_limit_request_ratio for bounds in all_bounds):
            headings.append("Limit to request")
            for row, bounds in zip(rows, all_bounds, strict=True):
                row.append(render_cell(bounds.max_limit_request_ratio, "at most {} x request"))
        return _render_table(title, headings, rows)

    yield render_bounds_table("Constraints per container", limits.container, "Max limit")
    yield render_bounds_table("Constraints per pod, summed over its containers", limits.pod, "Max limit")
    yield render_bounds_table("Constraints per PersistentVolumeClaim", limits.claim, "Max request")
    default_rows = [
        [[defaults.resource], render_defaults_cell(defaults.request), render_defaults_cell(defaults.limit)]
        for defaults in limits.defaults
    ]
    yield _render_table(
        "Defaults for a container without resources", ["Resource", "Default request", "Default limit"], default_rows
    )


def _render_table(title: str, headings: list[str], rows: list[list[_TableCell]]) -> list[str]:
    if not rows:
        return [style_text(title, bold=True), "  (nothing is set)"]
    single_line_rows = (line for row in rows for line in zip_longest(*row, fillvalue=""))
    header, *body = format_table([headings, *single_line_rows], separator="   ")
    return [style_text(title, bold=True), style_text(f"  {header}", dim=True), *(f"  {line}" for line in body)]
