"""The HTML page, and the grouping of findings that it shares with the terminal output."""

import re

from tests.support.topology_report import build_running_workload, build_zone_nodes, compute_topology
from webhook.output.finding_groups import group_findings
from webhook.output.html.page import render_audit_page
from webhook.reports.audit.report import AuditResult
from webhook.reports.model import Report, ReportFinding, WorkloadResult
from webhook.reports.topology.report import TopologyReport


def build_result(name, *findings):
    return WorkloadResult("cluster", "Deployment", "shop", name, True, {}, [], list(findings))


def build_drift_finding(*values):
    return ReportFinding("audit/differs", "warning", "a restart changes its pod", values=values)


def parse_tiles(html):
    return re.findall(r'<b class="(\w+)">(.*?)</b>', html)


def test_group_findings_lists_each_value_of_repeated_finding_once():
    skewed = ReportFinding("spread/skewed", "warning", "a holds all")
    results = [
        build_result("a", build_drift_finding("cpu", "memory"), build_drift_finding("memory")),
        build_result("b", build_drift_finding("memory"), skewed),
    ]
    assert [
        (group.id, group.workload_count, list(group.titles_by_value.items()))
        for group in group_findings(Report(results))
    ] == [
        ("spread/skewed", 1, [("a holds all", ["Deployment shop/b"])]),
        ("audit/differs", 2, [("memory", ["Deployment shop/a", "Deployment shop/b"]), ("cpu", ["Deployment shop/a"])]),
    ]


def render_page(*workloads):
    topology = compute_topology(build_zone_nodes(cpu="20"), *workloads)
    results = [build_result(workload.name) for workload in topology.results]
    return render_audit_page(AuditResult("host", Report(results), [], topology, 0))


def get_visible_html(html):
    """Remove the content of every collapsed `<details>`, innermost first."""
    count = 1
    while count:
        html, count = re.subn(r"<details><summary>(.*?)</summary>(?:(?!<details).)*?</details>", r"\1", html)
    return html


def test_page_starts_with_availability_and_collapses_healthy_workloads():
    healthy = (build_running_workload("abc", f"even-{index}") for index in range(16))
    html = render_page(*healthy, build_running_workload("aa", "colocated"))
    assert parse_tiles(html) == [("error", "1"), ("warning", "1"), ("error", "~10"), ("ok", "0"), ("ok", "0")]
    assert re.findall("<h2>(.*?)</h2>", html) == [
        "Impact of one domain failure",
        "At risk, by namespace",
        "Coverage of 17 replicated workloads",
        "Where the replicas run",
        "Namespaces",
        "Findings",
        "Workloads",
    ]
    visible_html = get_visible_html(html)
    assert "16 of 17 replicated workloads survive the loss of any one zone." in visible_html
    assert "the loss of zone a leaves none of its 2 replicas ready" in visible_html
    assert (re.findall(r"shop/([\w-]+)<small>", visible_html), html.count("</small></th>")) == (["colocated"], 17)


def test_page_shows_every_namespace_at_risk_without_expanding():
    namespaces = [f"team-{index}" for index in range(40)]
    html = render_page(*(build_running_workload("aa", namespace=name, cpu="1m") for name in namespaces))
    assert set(re.findall(r"<b>(team-\d+)</b>", get_visible_html(html))) == set(namespaces)
    assert html.count("leaves none of its 2 replicas ready") == 40


def test_page_shows_unknown_count_when_data_is_unreadable():
    denied = ReportFinding("cluster/forbidden", "warning", "you may not list nodes")
    html = render_audit_page(AuditResult("host", Report([build_result("web")], [denied]), [], TopologyReport(), None))
    assert (parse_tiles(html), "is incomplete" in html) == ([("dim", "?"), ("ok", "0"), ("dim", "?")], True)
