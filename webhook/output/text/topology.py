"""Terminal output of `topology`."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from webhook.formatting import escape_control_characters, format_count, format_list
from webhook.output import terminal
from webhook.output.terminal import render_paragraph, style_text, wrap_segments
from webhook.output.text.availability import render_availability
from webhook.output.topology_labels import (
    MAX_HEAT_MAP_CELLS,
    compute_heat_intensity,
    format_failure_impact,
    format_replica_count,
    shorten_topology_keys,
)
from webhook.reports.topology.distribution import TopologyKeyRisk, WorkloadTopology
from webhook.reports.topology.report import TopologyReport

_HEAT_SHADES = "·░▒▓█"
_HEAT_COLOURS = (None, "green", "yellow", "red", "red")


def render_topology_report(report: TopologyReport, *, show_all: bool = False) -> Iterator[list[str]]:
    """Yield blocks of lines: survivors, workloads at risk, coverage, any evacuation, other workloads, the summary.

    Without `show_all`, a workload is shown only if it is at risk or skewed, and only for those topology keys.
    """
    short_names, replicated_workloads = shorten_topology_keys(report), report.replicated_workloads

    def render_workload(workload: WorkloadTopology) -> list[str]:
        return list(_render_workload(workload, report, short_names, show_all=show_all))

    yield from render_availability(report, render_workload, show_all=show_all)
    yield list(_render_evacuation(report))
    safe_workloads = [workload for workload in replicated_workloads if not workload.at_risk]
    yield from (render_workload(workload) for workload in safe_workloads if show_all or workload.skewed)
    for finding in report.findings:
        yield terminal.render_finding(finding, indent=0)
    skewed_count = sum(workload.skewed for workload in replicated_workloads)
    hidden_count = 0 if show_all else sum(not workload.skewed for workload in safe_workloads)
    summary = render_paragraph(
        f"{format_count(len(replicated_workloads), 'replicated workload')}: {skewed_count:,} skewed, "
        f"{len(replicated_workloads) - len(safe_workloads):,} at risk"
        + (f"; --all shows {hidden_count:,} more." if hidden_count else "."),
        bold=True,
    )
    if singletons := [f"{result.namespace}/{result.name}" for result in report.results if result.member_count == 1]:
        summary += render_paragraph(f"{len(singletons):,} with a single replica: {format_list(singletons)}.")
    yield [*summary, *(line for note in report.notes for line in render_paragraph(note, dim=True))]


def _render_evacuation(report: TopologyReport) -> Iterator[str]:
    """Yield the evacuation's progress, and the name of every pod that cannot be moved, grouped by reason."""
    workloads = sorted((result for result in report.results if result.evacuating), key=lambda result: result.ref)
    if not workloads:
        return
    names_by_reason = defaultdict(list)
    for workload in workloads:
        for pod in workload.evacuating:
            names_by_reason[pod.blocked_by].append(f"{workload.namespace}/{pod.pod}")
    movable_count = len(names_by_reason.pop(None, ()))
    blocked_count = sum(map(len, names_by_reason.values()))
    standbys = [f"{workload.namespace}/{name}" for workload in workloads for name in workload.standbys]
    yield from render_paragraph(
        f"Evacuation: {format_count(movable_count + blocked_count, 'pod')} left on tainted nodes, "
        f"{format_count(len(standbys), 'move')} in flight, {blocked_count:,} cannot be moved.",
        bold=True,
    )
    if standbys:
        yield from render_paragraph(f"standby pods: {format_list(standbys)}", 2, dim=True)
    for reason, names in sorted(names_by_reason.items(), key=lambda item: -len(item[1])):
        yield from render_paragraph(f"not moved while {reason}", 2)
        yield from render_paragraph(", ".join(names), 4, dim=True)


def _render_workload(
    workload: WorkloadTopology, report: TopologyReport, short_names: dict[str, str], *, show_all: bool
) -> Iterator[str]:
    states = ["at risk"] * workload.at_risk + ["skewed"] * workload.skewed
    labels = (style_text(state, fg="red" if workload.at_risk else "yellow", bold=True) for state in states)
    yield from wrap_segments(style_text(str(workload.ref), bold=True), [format_replica_count(workload), *labels])
    for level in workload.levels if workload.replicas else ():
        if show_all or level.at_risk or level.skewed:
            yield from _render_risk_rows(workload, level, report, short_names)
    if workload.risk:
        yield from render_paragraph(str(workload.risk), 2)
    # A workload at risk has one remediation, so the explanation of its skew is only a detail.
    if workload.remedy and (show_all or not workload.risk):
        yield from render_paragraph(workload.remedy, 2, dim=not workload.skewed or workload.at_risk or None)
        for move in workload.moves:
            yield from render_paragraph(f"{move.pod} to {', '.join(move.to.values())}", 4, dim=True)
    for finding in workload.findings:
        yield from terminal.render_finding(finding)


def _render_risk_rows(
    workload: WorkloadTopology, risk: TopologyKeyRisk, report: TopologyReport, short_names: dict[str, str]
) -> list[str]:
    """Render the failure impact for one topology key, with the heat map on the same line if it fits, else below.

    Colour is used only if the workload is at risk or skewed for that key.
    """
    is_flagged = risk.at_risk or risk.skewed
    key_name = escape_control_characters(short_names[risk.topology_key]).ljust(max(map(len, short_names.values())))
    impact = style_text(format_failure_impact(risk, workload), fg="red" if risk.at_risk else None)
    prefix = f"  {key_name}  loses {impact}"
    visible_domains, overflow_label = _select_visible_domains(risk, report.domains[risk.topology_key])
    cells = [
        *(
            _render_heat_cell(domain, count, compute_heat_intensity(count, workload), is_flagged=is_flagged)
            for domain, count in visible_domains
        ),
        overflow_label,
    ]
    # The extra space pads "lost" to the width of "holds".
    if len(single_line := wrap_segments(prefix + " " * (workload.quorum and not risk.quorum_survives), cells)) == 1:
        return single_line
    return [prefix, *wrap_segments(f"    {cells[0]}", cells[1:], indent=4)]


def _select_visible_domains(risk: TopologyKeyRisk, all_domains: list[str]) -> tuple[list[tuple[str, int]], str]:
    """Return the (domain, replica count) pairs to show, and an "and N more" label if populated domains are omitted."""
    if len(all_domains) <= MAX_HEAT_MAP_CELLS:
        return [(domain, risk.domains.get(domain, 0)) for domain in all_domains], ""
    omitted_count = len(risk.domains) - MAX_HEAT_MAP_CELLS
    return Counter(risk.domains).most_common(
        MAX_HEAT_MAP_CELLS
    ), f"and {omitted_count} more" if omitted_count > 0 else ""


def _render_heat_cell(domain: str, replica_count: int, intensity: int, *, is_flagged: bool) -> str:
    return style_text(
        f"{_HEAT_SHADES[intensity] * 2} {domain} {replica_count}",
        fg=_HEAT_COLOURS[intensity] if is_flagged else None,
        dim=not intensity or None,
    )
