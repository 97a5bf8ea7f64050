"""Labels and ordering shared by the terminal and HTML renderers of the topology report."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby

from webhook.formatting import format_count, format_list, shorten_topology_key
from webhook.placement.risk import can_lose_domain
from webhook.reports.topology.coverage import FeatureCoverage
from webhook.reports.topology.distribution import TopologyKeyRisk, WorkloadTopology
from webhook.reports.topology.outages import Outage
from webhook.reports.topology.report import TopologyReport

# With more domains than this, as for hostnames, only populated domains are shown, by descending replica count.
MAX_HEAT_MAP_CELLS = 6
MAX_VISIBLE_OUTAGES = 6
_MAX_COVERAGE_REASONS = 3


def shorten_topology_keys(topology: TopologyReport) -> dict[str, str]:
    """Map each topology key to its name without the prefix, such as `zone`, or to itself if that name is ambiguous."""
    short_names = {key: shorten_topology_key(key) for key in topology.domains}
    name_counts = Counter(short_names.values())
    return {key: name if name_counts[name] == 1 else key for key, name in short_names.items()}


def compute_heat_intensity(replica_count: int, workload: WorkloadTopology) -> int:
    """Return 0 to 4 for a domain with none, at most a third, under half, at least half, or all of the replicas.

    For example, with 9 replicas in `workload`, a `replica_count` of 0, 3, 4, 5 and 9 gives 0, 1, 2, 3 and 4.
    """
    total = workload.replicas
    return replica_count and 1 + (3 * replica_count > total) + (2 * replica_count >= total) + (replica_count == total)


def format_failure_impact(risk: TopologyKeyRisk, workload: WorkloadTopology) -> str:
    """Return the replica share lost with the most populated domain and any quorum's state: " 67%, quorum lost"."""
    quorum_state = f", quorum {'holds' if risk.quorum_survives else 'lost'}" if workload.quorum else ""
    return f"{risk.worst_share:4.0%}{quorum_state}"


def format_replica_count(workload: WorkloadTopology) -> str:
    """Return the replica counts of `workload`, such as "3 replicas, and 1 not ready"."""
    unavailable_counts = ((workload.unready, "not ready"), (workload.unplaced, "not on a node"))
    unavailable = " and ".join(f"{count} {state}" for count, state in unavailable_counts if count)
    suffix = f", and {unavailable}" if unavailable else ""
    return f"{workload.replicas} replica{'' if workload.replicas == 1 else 's'}{suffix}"


def group_outages_by_key(topology: TopologyReport) -> dict[str, list[Outage]]:
    """Group the outages that can occur by topology key, and sort each group by descending impact."""

    def get_impact(outage: Outage) -> tuple[int, int, int]:
        return -outage.survivors, outage.workloads_down, outage.without_room or 0

    possible_outages = (outage for outage in topology.outages if can_lose_domain(outage.topology_key, outage.domain))
    return {
        key: sorted(outages, key=get_impact, reverse=True)
        for key, outages in groupby(possible_outages, key=lambda outage: outage.topology_key)
    }


def count_pods_without_capacity(outage: Outage) -> int | None:
    return None if outage.without_room is None else outage.without_room - (outage.volume_bound or 0)


def format_outage_domain(outage: Outage) -> str:
    unready_count = outage.nodes - outage.ready_nodes
    return f"{outage.domain} ({unready_count:,} of {outage.nodes:,} nodes down)" if unready_count else outage.domain


def format_outage_columns(outage: Outage) -> list[str]:
    """Return the cells for survivors, workloads down, lost quorums, singletons, and displaced and pending pods."""
    counts = (
        outage.survivors,
        outage.workloads_down,
        outage.quorum_workloads_lost,
        outage.single_replicas_down,
        outage.displaced,
    )
    cells = [f"{count:,}" for count in counts]
    if (pending_count := count_pods_without_capacity(outage)) is None:
        return [*cells, "?", "?"]
    return [*cells, f"{outage.volume_bound:,}", f"{'~' * bool(pending_count)}{pending_count:,}"]


def format_headline(topology: TopologyReport) -> str:
    """Return a sentence such as "53 of 60 replicated workloads survive the loss of any one zone."."""
    workloads = topology.replicated_workloads
    key = next((key for key in group_outages_by_key(topology) if len(topology.domains[key]) > 1), None)
    if key is None:
        return "No topology key above the hostname divides the nodes, so no workload is evaluated for risk."
    workloads = [workload for workload in workloads if any(level.topology_key == key for level in workload.levels)]
    total = format_count(len(workloads), "replicated workload")
    survivor_count = sum(_can_survive_any_loss(workload, key) for workload in workloads)
    lost_domains = [domain for domain in topology.domains[key] if can_lose_domain(key, domain)]
    name = shorten_topology_keys(topology)[key]
    loss = f"any one {name}" if len(lost_domains) > 1 else f"{name} {lost_domains[0]}"
    return f"{survivor_count:,} of {total} {'survives' if survivor_count == 1 else 'survive'} the loss of {loss}."


def iter_unflagged_failures(topology: TopologyReport) -> Iterator[str]:
    """Yield a sentence for each group of workloads that would not survive, although they are not marked at risk."""
    keys = [key for key in group_outages_by_key(topology) if len(topology.domains[key]) > 1]
    down, unmeasured = [], []
    for workload in topology.replicated_workloads:
        if not workload.replicas:
            down.append(workload)
        elif not workload.at_risk and not all(_can_survive_any_loss(workload, key) for key in keys):
            unmeasured.append(workload)
    for title, workloads in (
        ("No replica is ready now", down),
        ('Not safe, but not counted (exempt, a Job, spread: "off", or not one of its topology keys)', unmeasured),
    ):
        if workloads:
            yield f"{title}: {format_list(f'{workload.namespace}/{workload.name}' for workload in workloads)}."


def _can_survive_any_loss(workload: WorkloadTopology, topology_key: str) -> bool:
    return workload.count_survivors(topology_key) >= workload.required_replicas


def group_at_risk_by_namespace(topology: TopologyReport) -> dict[str, list[WorkloadTopology]]:
    """Return the workloads at risk, with the namespace that has the most first."""
    workloads_by_namespace = defaultdict(list)
    for workload in topology.results:
        if workload.at_risk:
            workloads_by_namespace[workload.namespace].append(workload)
    return dict(sorted(workloads_by_namespace.items(), key=lambda item: (-len(item[1]), item[0])))


def list_top_reasons(coverage: FeatureCoverage) -> list[str]:
    """Return the most common reasons, each as "12 not: REASON", and the number of workloads with any other."""
    other_count = sum(reason.workloads for reason in coverage.reasons[_MAX_COVERAGE_REASONS:])
    lines = [f"{reason.workloads:,} not: {reason.message}" for reason in coverage.reasons[:_MAX_COVERAGE_REASONS]]
    return lines + [f"{other_count:,} not, for other reasons"] * bool(other_count)
