"""Renders an audit as one HTML page without external resources or scripts: availability first, details collapsed."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib.resources import files

from webhook.formatting import format_count
from webhook.output.finding_groups import FindingGroup, group_findings
from webhook.output.html.elements import Markup, render_collapsible_table, render_details, render_element
from webhook.output.html.topology import (
    render_at_risk_workloads,
    render_coverage,
    render_heat_map,
    render_outage_tables,
)
from webhook.output.terminal import format_severity_counts
from webhook.output.text.results import classify_result, sort_results_by_severity
from webhook.output.topology_labels import (
    count_pods_without_capacity,
    format_headline,
    group_outages_by_key,
    shorten_topology_keys,
)
from webhook.reports.audit.report import AuditResult
from webhook.reports.audit.running_pods import AT_RISK, SKEWED, UNMUTATED_PODS
from webhook.reports.change_descriptions import describe_change
from webhook.reports.model import ReportFinding, WorkloadResult
from webhook.reports.topology.report import TWO_DOMAINS, is_report_incomplete

_MAX_VISIBLE_NAMESPACES, _MAX_VISIBLE_NAMES = 10, 6
_NAMESPACE_HEADINGS = (
    "Namespace",
    "Workloads",
    "At risk",
    "Skewed",
    "Denied",
    "With unmutated pods",
    "With any finding",
)


def render_audit_page(audit: AuditResult) -> str:
    head = render_element(
        "head",
        Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'),
        Markup(
            """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        ),
        render_element("title", "Podwright audit"),
        render_element("style", Markup(files(__package__).joinpath("page.css").read_text())),
    )
    return f'<!doctype html>\n<html lang="en">{head}{render_element("body", *_render_body(audit))}</html>'


def _render_body(audit: AuditResult) -> Iterator[Markup]:
    report = audit.report
    results_by_namespace: dict[str, list[WorkloadResult]] = defaultdict(list)
    for result in sort_results_by_severity(report):
        results_by_namespace[result.namespace].append(result)
    scope = f"{format_count(len(report.results), 'workload')} in {format_count(len(results_by_namespace), 'namespace')}"
    yield render_element("h1", "Podwright audit")
    yield render_element("p", f"{scope}, {audit.host}, {datetime.now(UTC):%Y-%m-%d %H:%M} UTC", css_class="dim")
    if audit.topology.replicated_workloads:
        yield render_element("p", format_headline(audit.topology), css_class="headline")
    yield render_element("section", *_render_summary_tiles(audit), css_class="tiles")
    if is_report_incomplete(report.findings):
        yield render_element(
            "p", "This report is incomplete. The findings below say what could not be read.", css_class="warning"
        )
    yield from (render_element("p", note, css_class="dim") for note in report.notes)
    yield from render_outage_tables(audit.topology)
    yield from render_at_risk_workloads(audit.topology)
    yield from (_render_finding(finding) for finding in report.findings if finding.id == TWO_DOMAINS)
    yield from render_coverage(audit.topology)
    yield from render_heat_map(audit.topology)
    if results_by_namespace:
        yield render_element("h2", "Namespaces")
        yield _render_namespace_table(results_by_namespace)
    yield render_element("h2", "Findings")
    yield from map(_render_finding_group, group_findings(report))
    if report.findings:
        summary = [
            render_element("b", "The cluster and the config"),
            render_element("span", format_severity_counts(report.findings), css_class="dim"),
        ]
        yield render_details(summary, *map(_render_finding, report.findings))
    if not any(report.iter_all_findings()):
        yield render_element("p", "None.")
    if results_by_namespace:
        yield render_element("h2", "Workloads")
        namespace_sections = (
            render_details([name], *map(_render_result, results_by_namespace[name]))
            for name in sorted(results_by_namespace)
        )
        yield render_details([f"All {scope}"], *namespace_sections)


def _render_summary_tiles(audit: AuditResult) -> Iterator[Markup]:
    topology = audit.topology
    if topology.results:
        at_risk_count = sum(workload.at_risk for workload in topology.results)
        yield _render_tile("Workloads at risk", at_risk_count, f"of {len(topology.replicated_workloads):,} replicated")
        skewed_count = sum(workload.skewed for workload in topology.results)
        yield _render_tile("Skewed workloads", skewed_count, "could be spread more evenly", "warning")
    else:
        yield _render_tile("Workloads at risk", None, "no running pod was measured")
    # Only the first topology key, which has the largest domains, gets a tile.
    for key, outages in list(group_outages_by_key(topology).items())[:1]:
        caption = f"pods, if the worst {shorten_topology_keys(topology)[key]} fails"
        estimates = [count for count in map(count_pods_without_capacity, outages) if count is not None]
        yield _render_tile("Without capacity", max(estimates, default=None), caption, is_estimate=True)
    denied_count = sum(not result.allowed for result in audit.report.results)
    yield _render_tile("Denied workloads", denied_count, "cannot create their next pod")
    yield _render_tile("Unmutated pods", audit.unmutated_pod_count, "were created without the rules", "warning")


def _render_tile(
    title: str, count: int | None, caption: str, severity: str = "error", *, is_estimate: bool = False
) -> Markup:
    """Render a summary tile. `count` is None if unknown, and has the colour of `severity` if it is not zero."""
    if count is None:
        figure = render_element("b", "?", css_class="dim")
    else:
        prefix = "~" if is_estimate and count > 0 else ""
        figure = render_element("b", f"{prefix}{count:,}", css_class=severity if count else "ok")
    return render_element("div", title, figure, render_element("small", caption, css_class="dim"))


def _render_namespace_table(results_by_namespace: dict[str, list[WorkloadResult]]) -> Markup:
    def count_with_finding(finding_id: str, results: list[WorkloadResult]) -> int:
        return sum(any(finding.id == finding_id for finding in result.findings) for result in results)

    counts_by_namespace = {
        namespace: (
            count_with_finding(AT_RISK, results),
            count_with_finding(SKEWED, results),
            sum(not result.allowed for result in results),
            count_with_finding(UNMUTATED_PODS, results),
            sum(bool(result.findings) for result in results),
        )
        for namespace, results in sorted(results_by_namespace.items())
    }
    rows = []
    for namespace in sorted(counts_by_namespace, key=counts_by_namespace.__getitem__, reverse=True):
        cells = [render_element("td", f"{len(results_by_namespace[namespace]):,}")]
        for count, css_class in zip(
            counts_by_namespace[namespace], ("error", "warning", "error", "warning", ""), strict=True
        ):
            cells.append(render_element("td", f"{count:,}", css_class=css_class if count else ""))
        rows.append(render_element("tr", render_element("th", namespace), *cells))
    header_cells = (render_element("th", heading) for heading in _NAMESPACE_HEADINGS)
    header = render_element("thead", render_element("tr", *header_cells))
    return render_collapsible_table(header, rows, _MAX_VISIBLE_NAMESPACES, "figures")


def _render_finding_group(group: FindingGroup) -> Markup:
    def render_titles(titles: list[str]) -> Markup:
        paragraph = render_element("p", ", ".join(titles), css_class="dim")
        if len(titles) > _MAX_VISIBLE_NAMES:
            return render_details([format_count(len(titles), "workload")], paragraph)
        return paragraph

    label = render_element("code", f"{group.severity} {group.id}", css_class=group.severity)
    list_items = (render_element("li", value, render_titles(titles)) for value, titles in group.titles_by_value.items())
    introduction = [render_element("p", group.introduction)] if group.introduction else []
    return render_details(
        [label, render_element("span", format_count(group.workload_count, "workload"), css_class="dim")],
        *introduction,
        render_element("ul", *list_items),
    )


def _render_result(result: WorkloadResult) -> Markup:
    status_label, severity = classify_result(result)
    rows = [
        render_element("tr", render_element("td", text), render_element("td", change.because, css_class="dim"))
        for change in result.changes
        for text in describe_change(change.path, change.value, result.pod)
    ]
    changes = [render_details(["What admission sets, and why"], render_element("table", *rows))] if rows else []
    heading = render_element("h3", render_element("span", status_label, css_class=f"badge {severity}"), result.title)
    return render_element("article", heading, *map(_render_finding, result.findings), *changes)


def _render_finding(finding: ReportFinding) -> Markup:
    prefix = f"Namespace {finding.namespace}: " if finding.namespace else ""
    label = render_element("code", f"{finding.severity} {finding.id}", css_class=finding.severity)
    return render_element("p", label, render_element("span", prefix + finding.message), css_class="finding")
