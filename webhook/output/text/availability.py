"""The opening of `topology` and `audit`: the survivors of each outage, the workloads at risk, and the coverage."""

from collections.abc import Callable, Iterator

from webhook.formatting import format_count
from webhook.output.terminal import format_table, render_paragraph, style_text
from webhook.output.topology_labels import (
    MAX_VISIBLE_OUTAGES,
    format_headline,
    format_outage_columns,
    format_outage_domain,
    group_at_risk_by_namespace,
    group_outages_by_key,
    iter_unflagged_failures,
    list_top_reasons,
    shorten_topology_keys,
)
from webhook.reports.topology.distribution import WorkloadTopology
from webhook.reports.topology.outages import Outage
from webhook.reports.topology.report import TopologyReport

# The last two columns need the estimate of pending pods.
_OUTAGE_HEADINGS = (
    ("workloads", "", "quorum", "single", "pods", "bound to", "without"),
    ("survive", "down", "lost", "replicas", "displaced", "volumes", "capacity"),
)


def render_availability(
    report: TopologyReport, render_workload: Callable[[WorkloadTopology], list[str]], *, show_all: bool = False
) -> Iterator[list[str]]:
    """Yield blocks of lines. `render_workload` renders one workload at risk, and `show_all` lists every domain."""
    short_names, workload_count = shorten_topology_keys(report), len(report.replicated_workloads)
    if workload_count:
        yield render_paragraph(format_headline(report), bold=True)
    for key, outages in group_outages_by_key(report).items():
        yield _render_outage_table(short_names[key], outages, len(outages) if show_all else MAX_VISIBLE_OUTAGES)
    for namespace, workloads in group_at_risk_by_namespace(report).items():
        heading = f"Namespace {namespace}: {format_count(len(workloads), 'workload')} at risk"
        yield [
            style_text(heading, fg="red", bold=True),
            *(line for item in workloads for line in render_workload(item)),
        ]
    yield [line for sentence in iter_unflagged_failures(report) for line in render_paragraph(sentence)]
    if workload_count:
        yield list(_render_coverage(report, workload_count))


def _render_outage_table(key_name: str, outages: list[Outage], max_row_count: int) -> list[str]:
    upper_headings, lower_headings = _OUTAGE_HEADINGS
    rows = [
        ("", *upper_headings),
        (f"loss of {key_name}", *lower_headings),
        *((format_outage_domain(outage), *format_outage_columns(outage)) for outage in outages[:max_row_count]),
    ]
    if outages[0].without_room is None:
        rows = [row[:-2] for row in rows]
    lines = format_table(rows, right_aligned_columns=range(1, len(rows[0])))
    if len(outages) > max_row_count:
        lines.append(style_text(f"and {len(outages) - max_row_count:,} more with no fewer survivors", dim=True))
    return [*(style_text(line, bold=True) for line in lines[:2]), *lines[2:]]


def _render_coverage(report: TopologyReport, workload_count: int) -> Iterator[str]:
    yield style_text(f"Coverage of {format_count(workload_count, 'replicated workload')}", bold=True)
    for feature, coverage in report.coverage.items():
        yield f"  {coverage.workloads:,} {feature}"
        for reason in list_top_reasons(coverage):
            yield from render_paragraph(reason, 4, dim=True)
