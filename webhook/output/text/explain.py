"""Terminal output of `explain`: one section for each question about a pod or workload."""

from collections.abc import Iterable, Iterator

from webhook.api.selectors import HOSTNAME_LABEL
from webhook.formatting import format_domains, format_list, shorten_topology_key
from webhook.output.terminal import format_table, render_finding, render_paragraph, style_text, wrap_segments
from webhook.output.text.results import render_change_columns, render_changes
from webhook.output.topology_labels import format_replica_count
from webhook.placement.risk import can_lose_domain
from webhook.reports.audit.running_pods import AT_RISK, SKEWED, UNMUTATED_PODS
from webhook.reports.explain.move_status import MoveStatus, NextMove
from webhook.reports.explain.report import Explanation
from webhook.reports.topology.distribution import TopologyKeyRisk, WorkloadTopology

_MAX_POD_ROWS = 12
_CAUSE_DESCRIPTIONS = {
    "evacuation": "it has a pod on a node that is being evacuated",
    "skew": "it is skewed: a more even placement exists",
    "missed": "it has a pod that missed a rule",
}


def render_explanation(explanation: Explanation) -> Iterator[list[str]]:
    """Yield blocks of lines: the title, the sections that apply, other findings and the notes."""
    yield _render_title(explanation)
    yield _render_section("Set by Podwright", _iter_applied_lines(explanation))
    yield _render_next_pod(explanation)
    yield _render_section("Replicas", _iter_pod_lines(explanation))
    if placement := explanation.placement:
        yield _render_section("Risk", _iter_risk_lines(placement, explanation.not_evaluated))
        if explanation.moves:
            yield _render_section("Moves", _iter_paragraphs(_iter_move_sentences(explanation.moves, placement)))
    events = (f"{event.time} {event.reason}: {event.message}" for event in explanation.events)
    yield _render_section("Events", _iter_paragraphs(events))
    for finding in explanation.findings:
        if finding.id not in (AT_RISK, SKEWED, UNMUTATED_PODS):  # The sections show these.
            yield render_finding(finding, indent=0)
    yield [line for note in explanation.notes for line in render_paragraph(note, dim=True)]


def _render_section(heading: str, lines: Iterable[str]) -> list[str]:
    body = list(lines)
    return [style_text(heading, bold=True), *body] if body else []


def _iter_paragraphs(texts: Iterable[str]) -> Iterator[str]:
    return (line for text in texts for line in render_paragraph(text, 2))


def _render_title(explanation: Explanation) -> list[str]:
    title = f"{explanation.kind} {explanation.namespace}/{explanation.name}"
    if (owner := explanation.next_pod) and owner.title != title:
        title += f" of {owner.kind} {owner.name}"
    segments = []
    if placement := explanation.placement:
        states = ["at risk"] * placement.at_risk + ["skewed"] * placement.skewed
        colour = "red" if placement.at_risk else "yellow"
        segments = [format_replica_count(placement), *(style_text(state, fg=colour, bold=True) for state in states)]
    return wrap_segments(style_text(title, bold=True), segments)


def _iter_applied_lines(explanation: Explanation) -> Iterator[str]:
    pod_count = len(explanation.examined_pods)
    for value in explanation.applied:
        scope = f", on {len(value.pods):,} of {pod_count:,} pods" if len(value.pods) < pod_count else ""
        yield from render_change_columns((value.description,), value.setting + scope)
    if not explanation.applied:
        yield "  Nothing." if pod_count else "  Nothing, as it has no pod."
    for finding in explanation.findings:
        if finding.id == UNMUTATED_PODS:
            yield from render_finding(finding)


def _render_next_pod(explanation: Explanation) -> list[str]:
    if not (result := explanation.next_pod):
        return _render_section("Next pod", ["  None, as it has finished, is being deleted, or mirrors a static pod."])
    subject = "If it is created again" if result.kind == "Pod" else "Next pod"
    lines = render_changes(result) or ["  Admission changes nothing."] * result.allowed
    lines += (line for finding in result.findings for line in render_finding(finding))
    return _render_section(f"{subject}: {'admitted' if result.allowed else 'denied'}", lines)


def _iter_pod_lines(explanation: Explanation) -> Iterator[str]:
    if not explanation.pods:
        return
    # The named pod and those in an unusual state come first, in case the table is truncated.
    pods = sorted(explanation.pods, key=lambda pod: (pod.name != explanation.name, pod.state == "ready"))
    visible_pods = pods[:_MAX_POD_ROWS]
    levels = _list_levels_above_hostname(explanation.placement) if explanation.placement else []
    keys, has_costs = [level.topology_key for level in levels], any(pod.deletion_cost is not None for pod in pods)
    rows = [["pod", "state", *map(shorten_topology_key, keys), "node", *["deletion cost"] * has_costs]]
    for pod in visible_pods:
        cost = "" if pod.deletion_cost is None else str(pod.deletion_cost)
        domains = (pod.domains.get(key, "") for key in keys)
        rows.append([pod.name, pod.state, *domains, pod.node or "", *[cost] * has_costs])
    header, *lines = format_table(rows)
    yield f"  {style_text(header, dim=True)}"
    yield from (f"  {line}" for line in lines)
    if len(pods) > len(visible_pods):
        yield from render_paragraph(f"and {len(pods) - len(visible_pods):,} more; -o json lists all", 2, dim=True)
        for level in levels:
            counts = format_list(f"{count:,} in {domain}" for domain, count in level.domains.items())
            yield from render_paragraph(
                f"Ready replicas by {shorten_topology_key(level.topology_key)}: {counts or 0}.", 2
            )
    if has_costs:
        yield from render_paragraph("upkeep.action sets the costs. A scale-down deletes the lowest first.", 2, dim=True)


def _iter_risk_lines(placement: WorkloadTopology, not_evaluated: dict[str, str]) -> Iterator[str]:
    if placement.risk:
        yield from render_paragraph(f"At risk: {placement.risk.message}.", 2, fg="red")
        yield from render_paragraph(f"Remediation: {placement.risk.remedy}.", 2)
    elif not placement.replicas:
        yield "  No replica is ready now."
    elif placement.member_count == 1:
        yield from render_paragraph("It has a single replica, so it is down whenever that pod's node is.", 2)
    elif levels := _list_levels_above_hostname(placement):
        for level in levels:
            yield from render_paragraph(_describe_worst_loss(placement, level, not_evaluated), 2)
    else:
        yield from render_paragraph("Unknown, as no node has one of its topology keys above the hostname.", 2)


def _describe_worst_loss(placement: WorkloadTopology, level: TopologyKeyRisk, not_evaluated: dict[str, str]) -> str:
    key, remaining_count = level.topology_key, placement.count_survivors(level.topology_key)
    lost_domains = [domain for domain in level.domains if can_lose_domain(key, domain)]
    if not lost_domains:
        return "It has no replica on a spot node."
    loss = f"the loss of {format_domains(key, [max(lost_domains, key=level.domains.__getitem__)])}"
    if remaining_count >= placement.required_replicas:
        counts = f"{remaining_count:,} of its {placement.member_count:,} replicas{', a majority' * placement.quorum}"
        return f"It survives the loss of any one {shorten_topology_key(key)}, which leaves at least {counts}."
    reason = f", but is not reported as at risk, since {not_evaluated[key]}" if key in not_evaluated else ""
    return f"It does not survive {loss}{reason}."


def _iter_move_sentences(status: MoveStatus, placement: WorkloadTopology) -> Iterator[str]:
    blockers = ", and while ".join(status.blocked_by)
    if status.cause:
        yield f"A move is needed, since {_CAUSE_DESCRIPTIONS[status.cause]}."
        if blockers:
            yield f"No pod is moved while {blockers}."
        if status.next_move:
            yield _describe_next_move(status.next_move, is_delayed=not blockers and status.cause != "evacuation")
    elif blockers and (placement.member_count == 1 or placement.remedy in status.blocked_by):
        yield f"Not moved: {status.blocked_by[0]}."
    else:
        yield f"Not moved: {placement.remedy or 'it is not skewed'}."
        if blockers:
            yield f"If it became skewed, no pod would be moved while {blockers}."
        else:
            yield "If it becomes skewed, Podwright moves its pods after upkeep.moveAfter."
    if placement.standbys:
        yield f"A move is in progress, with the standby pod {format_list(placement.standbys)}."


def _describe_next_move(move: NextMove, *, is_delayed: bool) -> str:
    targets = " and ".join(format_domains(key, domains) for key, domains in move.to.items())
    replacement = f"a replacement in {targets}" if targets else "a replacement"
    steps = f"start {replacement}, then delete {move.pod}" if move.surge else f"evict {move.pod} to get {replacement}"
    return f"The next move{', due after upkeep.moveAfter,' if is_delayed else ''} would {steps}."


def _list_levels_above_hostname(placement: WorkloadTopology) -> list[TopologyKeyRisk]:
    return [level for level in placement.levels if level.topology_key != HOSTNAME_LABEL]
