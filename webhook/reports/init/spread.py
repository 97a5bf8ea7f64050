"""Proposes the `spread` and `upkeep` sections."""

from collections import defaultdict
from collections.abc import Iterator

from webhook.admission.checks.missing_spread import JOB_NAME_LABEL
from webhook.admission.checks.replicas import extract_replica_info
from webhook.admission.snapshot import Snapshot
from webhook.api.selectors import ZONE_LABEL
from webhook.formatting import format_count, format_list
from webhook.placement.skew import NON_SPREADABLE_KINDS
from webhook.policy.config import is_spreadable_kind
from webhook.reports.init.topology_keys import list_topology_key_candidates
from webhook.reports.init.yaml_writer import (
    format_commented_line,
    format_flow_sequence,
    format_scalar,
    render_comment,
    render_section,
)
from webhook.reports.live.workloads import LiveWorkload
from webhook.reports.topology.report import TopologyReport


def render_spread_section(snapshot: Snapshot, workloads: list[LiveWorkload]) -> list[str]:
    return render_section("spread", [*_render_levels_section(snapshot), *_render_owners_section(workloads)])


def render_upkeep_section(topology: TopologyReport) -> list[str]:
    """Return the `upkeep` section. It sets only `report`: an action that changes running pods is merely suggested."""
    replicated = topology.replicated_workloads
    skewed = [workload for workload in replicated if workload.skewed]
    movable = [f"{workload.namespace}/{workload.name}" for workload in skewed if workload.moves]
    lines = [
        format_commented_line(
            "  action: report", f"skewed now: {len(skewed):,} of {format_count(len(replicated), 'replicated workload')}"
        )
    ]
    if movable:
        suggestion = (
            "Suggested: move, which replaces misplaced pods one by one. "
            f"It would help {format_list(movable, max_items=3)}."
        )
    elif replicated:
        suggestion = "Suggested: order, which makes scale-downs and rollouts keep the spread. No move is needed now."
    else:
        suggestion = "Suggested: report, until there are replicated workloads."
    return render_section(
        "upkeep", [*lines, *render_comment(suggestion, 2), *render_comment("podwright topology -A has the details.", 2)]
    )


def _render_levels_section(snapshot: Snapshot) -> list[str]:
    candidates = list_topology_key_candidates(snapshot)
    if not candidates:
        return render_comment(
            f"No node label divides the nodes into zones or racks. Once they have {ZONE_LABEL}, it is used.", 2
        )
    lines = [
        format_commented_line(f"  # - topologyKey: {format_scalar(key)}", f"{rationale}; {skip_reason}")
        if skip_reason
        else format_commented_line(f"  - topologyKey: {format_scalar(key)}", rationale)
        for key, rationale, skip_reason in candidates
    ]
    return render_section("  levels", lines)


def _render_owners_section(workloads: list[LiveWorkload]) -> list[str]:
    lines = [*_render_operator_entries(workloads), *_render_job_entry(workloads)]
    return (
        render_section("  owners", lines)
        if lines
        else render_comment("No operator has a workload with several pods.", 2)
    )


def _render_operator_entries(workloads: list[LiveWorkload]) -> Iterator[str]:
    workloads_by_kind: dict[str, list[LiveWorkload]] = defaultdict(list)
    for workload in workloads:
        if workload.is_operator_managed and len(workload.replicas) > 1 and workload.kind not in NON_SPREADABLE_KINDS:
            workloads_by_kind[workload.to_spread_owner().kind].append(workload)
    for kind, owners in sorted(workloads_by_kind.items()):
        example, pod_count = owners[0], sum(len(workload.replicas) for workload in owners)
        rationale = (
            f"{format_count(len(owners), 'workload')} with {pod_count:,} pods, "
            f"such as {example.namespace}/{example.name}"
        )
        if not is_spreadable_kind(kind):
            yield from render_comment(f"{kind} is not a kind that can be listed here: {rationale}", 4)
        elif keys := example.identifying_keys:
            labels = ", ".join(f"{key}={example.shared_labels[key]}" for key in keys)
            yield format_commented_line(
                f"    {format_scalar(kind)}: {format_flow_sequence(keys)}", f"{rationale} with {labels}"
            )
        else:
            yield format_commented_line(
                f"    # {format_scalar(kind)}: [LABEL]", f"{rationale}; no label distinguishes their pods yet"
            )


def _render_job_entry(workloads: list[LiveWorkload]) -> Iterator[str]:
    jobs = (
        workload
        for workload in workloads
        if workload.kind in ("Job", "CronJob") and extract_replica_info(workload.manifest).replica_count > 1
    )
    if parallel_jobs := [f"{workload.namespace}/{workload.name}" for workload in jobs]:
        rationale = (
            f"parallel: {format_list(parallel_jobs, max_items=3)}; "
            "set it if they should survive a zone failure, at a cost in traffic"
        )
        yield format_commented_line(f"    # Job: {format_flow_sequence([JOB_NAME_LABEL])}", rationale)
