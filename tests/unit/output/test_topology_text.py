"""The order and the length of the terminal output of `topology`."""

import click
import pytest

from tests.support.topology_report import build_running_workload, build_zone_nodes, compute_topology
from webhook.output import terminal
from webhook.output.text.topology import render_topology_report

HEALTHY_WORKLOADS = [build_running_workload("abc", f"even-{index}", cpu="1m") for index in range(60)]


@pytest.fixture(autouse=True)
def narrow_terminal(monkeypatch):
    monkeypatch.setattr(terminal, "get_output_width", lambda: 80)


def render_text(*workloads, **options):
    blocks = render_topology_report(compute_topology(build_zone_nodes(), *workloads), **options)
    return click.unstyle("\n\n".join("\n".join(block) for block in blocks if block))


def test_output_fits_one_screen_when_workloads_are_healthy():
    lines = render_text(*HEALTHY_WORKLOADS).splitlines()
    assert lines[0] == "60 of 60 replicated workloads survive the loss of any one zone."
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80
    assert render_text(*HEALTHY_WORKLOADS, show_all=True).count("Deployment shop/even-") == 60


def test_output_starts_with_survivors_then_risks_by_namespace_then_coverage():
    text = render_text(
        build_running_workload("aaab", "lopsided"),
        build_running_workload("cc", "web", namespace="blog"),
        *(build_running_workload("aab", name, "StatefulSet", "data") for name in ("db", "queue")),
    )
    headings = [
        "1 of 4 replicated workloads survives",
        "loss of zone",
        "Namespace data: 2 workloads at risk",
        "Namespace blog: 1 workload at risk",
        "Coverage of 4",
        "Deployment shop/lopsided",
    ]
    assert sorted(headings, key=text.index) == headings
    assert (text.count("loses  67%, quorum lost"), text.count(", quorum")) == (2, 2)


def test_output_names_unsafe_workloads_that_are_not_counted_as_at_risk():
    text = render_text(
        build_running_workload("aa", "dns", namespace="kube-system"), build_running_workload("ab", unready_count=2)
    )
    assert text.startswith("0 of 2 replicated workloads survive")
    assert "No replica is ready now: shop/web." in text
    assert "keys): kube-system/dns." in " ".join(text.split())
