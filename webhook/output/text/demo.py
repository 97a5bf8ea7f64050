"""Terminal output of `demo`."""

from collections import Counter
from collections.abc import Callable

from rich import box
from rich.table import Table
from rich.text import Text

from webhook.api.annotations import LIMIT_RANGER_ANNOTATION
from webhook.sandbox import demo
from webhook.sandbox.demo import DemoResult


def build_comparison_table(without_webhook: DemoResult, with_webhook: DemoResult) -> Table:
    """Build a table with one row per demo scenario, and one column per result."""
    table = Table("", "Without Podwright", "With Podwright", box=box.HORIZONTALS, show_lines=True, show_edge=False)
    renderers_by_title: dict[str, Callable[[DemoResult], Text]] = {
        f"Deployment of\n{demo.REPLICA_COUNT} replicas": lambda result: _render_rack_distribution(
            result.replicas_by_rack
        ),
        "Chart with its\nown hostname\nconstraint and\nanti-affinity": lambda result: _render_rack_distribution(
            result.chart_replicas_by_rack
        ),
        "After rack a is\nlost and restored": lambda result: _render_rack_distribution(result.replicas_after_outage),
        "Rack c is\nevacuated": _render_evacuation,
        "Pod without a\npriority class": _render_default_priority,
        "Static pod on\na full node": _render_mirror_pod,
        "Pod without\nresource requests": _render_default_resources,
        "700m under a 500m\ndefault limit": _render_over_limit_request,
    }
    for title, render_cell in renderers_by_title.items():
        table.add_row(title, render_cell(without_webhook), render_cell(with_webhook))
    return table


def _render_rack_distribution(replicas_by_rack: Counter[str]) -> Text:
    max_count, total = max(replicas_by_rack.values()), replicas_by_rack.total()
    style = "red" if 2 * max_count >= total else "green"
    bars = [
        Text.assemble(f"rack {rack}  ", ("■ " * replicas_by_rack[rack] or "·", style), "\n")
        for rack in demo.NODES_PER_RACK
    ]
    return Text.assemble(*bars, (f"rack failure loses {max_count} of {total}", style))


def _render_evacuation(result: DemoResult) -> Text:
    ready_count = f"{result.min_ready_count} of {demo.REPLICA_COUNT} ready meanwhile"
    if result.min_ready_count < demo.REPLICA_COUNT:
        return Text.assemble("old pod is evicted first\n", (ready_count, "red"))
    return Text.assemble("new pod is ready first\n", (ready_count, "green"))


def _render_default_priority(result: DemoResult) -> Text:
    spec = result.default_pod["spec"]
    text = Text(f"{spec.get('priorityClassName', 'no class')} ({spec['priority']})")
    return Text.assemble(text, *((f"\n{source}", "dim") for source in result.get_rule_sources("priority")))


def _render_mirror_pod(result: DemoResult) -> Text:
    outcome = ("not preempted", "green") if result.mirror_survived else ("preempted", "red")
    return Text.assemble(result.mirror_pod["spec"].get("priorityClassName", "no class"), "\n", outcome)


def _render_default_resources(result: DemoResult) -> Text:
    resources = result.default_pod["spec"]["containers"][0]["resources"]
    limit_ranger_annotation = result.default_pod["metadata"]["annotations"].get(LIMIT_RANGER_ANNOTATION, "")
    lines = []
    for resource in ("cpu", "memory"):
        if resource not in resources["requests"]:
            lines.append(Text(f"{resource} unbounded", "red"))
            continue
        source = (
            "the LimitRange" if resource in limit_ranger_annotation else ", ".join(result.get_rule_sources("limits"))
        )
        request_and_limit = f"{resource} {resources['requests'][resource]} to {resources['limits'][resource]}"
        lines.append(Text.assemble(request_and_limit, (f"\n  from {source}", "dim")))
    return Text("\n").join(lines)


def _render_over_limit_request(result: DemoResult) -> Text:
    response = result.oversized_pod_response
    if not response.ok:
        return Text(f"denied ({response.status} {response.body['reason']})", "red")
    return Text(f"admitted with limit {response.body['spec']['containers'][0]['resources']['limits']['cpu']}", "green")
