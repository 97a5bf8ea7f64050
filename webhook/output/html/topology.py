"""The topology sections of the HTML page: the outages, the workloads at risk, the coverage and the heat map."""

from collections.abc import Iterator

from webhook.api.selectors import HOSTNAME_LABEL
from webhook.formatting import format_count, format_list
from webhook.output.html.elements import Markup, render_collapsible_table, render_details, render_element
from webhook.output.topology_labels import (
    MAX_HEAT_MAP_CELLS,
    MAX_VISIBLE_OUTAGES,
    compute_heat_intensity,
    count_pods_without_capacity,
    format_outage_columns,
    format_outage_domain,
    format_replica_count,
    group_at_risk_by_namespace,
    group_outages_by_key,
    iter_unflagged_failures,
    list_top_reasons,
    shorten_topology_keys,
)
from webhook.reports.topology.distribution import TopologyKeyRisk, WorkloadTopology
from webhook.reports.topology.outages import Outage
from webhook.reports.topology.report import TopologyReport

_MAX_VISIBLE_WORKLOADS = 15
# With more workloads at risk than this, each namespace is one line that expands.
_MAX_EXPANDED_RISKS = 20
_OUTAGE_HEADINGS = (
    "Workloads that survive",
    "Workloads down",
    "Quorums lost",
    "Single replicas down",
    "Pods displaced",
    "Bound to volumes",
    "Without capacity",
)


def render_outage_tables(topology: TopologyReport) -> Iterator[Markup]:
    """Yield a heading, a caption and one table per topology key, or nothing if `topology` has no outages."""
    if not topology.outages:
        return
    yield render_element("h2", "Impact of one domain failure")
    yield render_element(
        "p",
        "A replicated workload is down when no replica remains. A quorum workload also fails when half or fewer "
        "remain. A displaced pod stays Pending if its volume is in the lost domain, or if no node has capacity "
        "(an estimate, before any autoscaler adds nodes).",
        css_class="dim",
    )
    short_names = shorten_topology_keys(topology)
    for key, outages in group_outages_by_key(topology).items():
        header_cells = (render_element("th", heading) for heading in (f"Loss of {short_names[key]}", *_OUTAGE_HEADINGS))
        header = render_element("thead", render_element("tr", *header_cells))
        yield render_collapsible_table(header, list(map(_render_outage_row, outages)), MAX_VISIBLE_OUTAGES, "figures")


def render_at_risk_workloads(topology: TopologyReport) -> Iterator[Markup]:
    """Yield the workloads at risk. Every namespace that has one is visible without expanding anything."""
    if not topology.replicated_workloads:
        return
    workloads_by_namespace = group_at_risk_by_namespace(topology)
    is_expanded = sum(map(len, workloads_by_namespace.values())) <= _MAX_EXPANDED_RISKS
    yield render_element("h2", "At risk, by namespace")
    sections = []
    for namespace, workloads in workloads_by_namespace.items():
        names = "" if is_expanded else f": {format_list((workload.name for workload in workloads), max_items=3)}"
        summary = render_element(
            "summary",
            render_element("b", namespace),
            render_element("small", format_count(len(workloads), "workload") + names, css_class="dim"),
        )
        sections.append(render_element("details", summary, *map(_render_risk, workloads), open=int(is_expanded)))
    yield render_element("div", *sections, css_class="risks") if sections else render_element("p", "None.")
    yield from (render_element("p", sentence, css_class="dim") for sentence in iter_unflagged_failures(topology))


def _render_risk(workload: WorkloadTopology) -> Markup:
    title = render_element("strong", f"{workload.kind} {workload.name}", css_class="error")
    return render_element("p", title, render_element("span", str(workload.risk)), css_class="finding")


def render_coverage(topology: TopologyReport) -> Iterator[Markup]:
    if not (workload_count := len(topology.replicated_workloads)):
        return
    tiles = (
        render_element(
            "div",
            feature.capitalize(),
            render_element("b", f"{coverage.workloads:,}"),
            *(render_element("small", reason, css_class="dim") for reason in list_top_reasons(coverage)),
        )
        for feature, coverage in topology.coverage.items()
    )
    yield render_element("h2", f"Coverage of {format_count(workload_count, 'replicated workload')}")
    yield render_element("section", *tiles, css_class="tiles coverage")


def render_heat_map(topology: TopologyReport) -> Iterator[Markup]:
    """Yield a heading, a caption and the table of replicas by domain, or nothing if no workload is replicated."""
    if not (replicated_workloads := topology.replicated_workloads):
        return
    yield render_element("h2", "Where the replicas run")
    yield render_element(
        "p",
        "Ready replicas by domain, worst first. A darker cell has more replicas. "
        "Red marks a workload at risk, and yellow one that is safe but could be spread more evenly.",
        css_class="dim",
    )
    short_names = shorten_topology_keys(topology)
    # A topology key with many domains gets an empty list: a single column for the most populated domain.
    columns = {
        key: domains if len(domains) <= MAX_HEAT_MAP_CELLS and key != HOSTNAME_LABEL else []
        for key in (*dict.fromkeys(outage.topology_key for outage in topology.outages), HOSTNAME_LABEL)
        for domains in [topology.domains[key]]
    }
    key_cells = (
        render_element("th", short_names[key], colspan=len(domains))
        if domains
        else render_element("th", f"max per {short_names[key]}", rowspan=2)
        for key, domains in columns.items()
    )
    domain_cells = (render_element("th", domain) for domains in columns.values() for domain in domains)
    header = render_element(
        "thead",
        render_element("tr", render_element("th", "Workload", css_class="subject", rowspan=2), *key_cells),
        render_element("tr", *domain_cells),
    )
    flagged_rows: list[Markup] = []
    other_rows: list[Markup] = []
    for workload in replicated_workloads:
        (flagged_rows if workload.at_risk or workload.skewed else other_rows).append(
            _render_workload_row(workload, columns)
        )
    if flagged_rows:
        yield render_collapsible_table(header, flagged_rows, _MAX_VISIBLE_WORKLOADS, "map")
    if other_rows:
        summary = f"{format_count(len(other_rows), 'workload')} neither at risk nor skewed"
        yield render_details([summary], render_collapsible_table(header, other_rows, len(other_rows), "map"))


def _render_outage_row(outage: Outage) -> Markup:
    failure_counts = (
        0,
        outage.workloads_down,
        outage.quorum_workloads_lost,
        0,
        0,
        0,
        count_pods_without_capacity(outage),
    )
    cells = (
        render_element("td", text, css_class="error" * bool(count))
        for text, count in zip(format_outage_columns(outage), failure_counts, strict=True)
    )
    return render_element("tr", render_element("th", format_outage_domain(outage)), *cells)


def _render_workload_row(workload: WorkloadTopology, columns: dict[str, list[str]]) -> Markup:
    risks_by_key = {risk.topology_key: risk for risk in workload.levels}
    cells = (
        cell
        for key, domains in columns.items()
        for cell in _render_heat_cells(workload, risks_by_key.get(key), domains)
    )
    badge = [render_element("span", "at risk", css_class="badge error")] * workload.at_risk
    badge += [render_element("span", "skewed", css_class="badge warning")] * workload.skewed
    plan = None if workload.at_risk else workload.remedy  # Its one remediation is in the section above.
    caption = "; ".join(filter(None, (f"{workload.kind}, {format_replica_count(workload)}", plan)))
    return render_element(
        "tr",
        render_element("th", *badge, f"{workload.namespace}/{workload.name}", render_element("small", caption)),
        *cells,
    )


def _render_heat_cells(workload: WorkloadTopology, risk: TopologyKeyRisk | None, domains: list[str]) -> list[Markup]:
    if risk is None:
        return [render_element("td", colspan=len(domains))]
    counts = [risk.domains.get(domain, 0) for domain in domains or [risk.worst_domain]]
    state = " at-risk" if risk.at_risk else " skewed" * risk.skewed
    return [
        render_element("td", str(count), css_class=f"heat{compute_heat_intensity(count, workload)}{state}")
        for count in counts
    ]
