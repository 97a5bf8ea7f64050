"""Why a workload's pods are moved or not, in the order in which the move controller decides."""

import msgspec
from msgspec import Struct

from webhook.admission.unmutated_pods import MOVE_TRIGGERING_RULES, UnmutatedPods
from webhook.cluster.client import FIELD_MANAGER, ForbiddenError
from webhook.placement import movability, moves
from webhook.placement.feasibility import Feasibility
from webhook.placement.movability import MoveCause
from webhook.placement.moves import MoveSkippedError
from webhook.placement.records import WorkloadRecord
from webhook.placement.target_domains import TargetDomains
from webhook.policy.resolver import NamespacePolicy
from webhook.reports.live.reader import ClusterReader
from webhook.reports.live.workloads import WorkloadCollector
from webhook.reports.topology.evacuation import find_current_skip_reason

_CAUSE_NAMES = {MoveCause.EVACUATION: "evacuation", MoveCause.SKEW: "skew", MoveCause.UNMUTATED: "missed"}
_MAX_EVENTS = 3


class NextMove(Struct):
    pod: str
    # True to create a standby first, and False to evict the pod first.
    surge: bool
    # The domains that the replacement prefers, by topology key. Empty if all are equally good.
    to: TargetDomains


class MoveStatus(Struct, rename="camel"):
    # A value of `_CAUSE_NAMES`, or None if no move is needed.
    cause: str | None
    # Clauses about the workload. Without a cause, those that would prevent a move if it became skewed.
    blocked_by: list[str]
    # Also set if only the config prevents it.
    next_move: NextMove | None = None


class RecordedEvent(Struct):
    time: str
    reason: str
    message: str


async def fetch_move_status(
    collector: WorkloadCollector, feasibility: Feasibility, policy: NamespacePolicy, unmutated_pods: UnmutatedPods
) -> MoveStatus:
    """Return the status, assuming that there is free capacity. Budgets are read only if a move is needed."""
    workload = feasibility.workload
    replaceable_pods = [pod for pod in workload.pods if MOVE_TRIGGERING_RULES & unmutated_pods.get(pod.name, set())]
    cause = movability.find_move_cause(feasibility, replaceable_pods)
    status = MoveStatus(_CAUSE_NAMES[cause] if cause else None, [])
    skip_reason = None if policy.exempt else movability.find_permanent_skip_reason(feasibility, cause or MoveCause.SKEW)
    if cause and not (skip_reason or policy.exempt or workload.standbys):
        await collector.load_budgets(workload.ref.namespace)
        try:
            if not (
                skip_reason := find_current_skip_reason(feasibility, cause, collector.budgets[workload.ref.namespace])
            ):
                move = moves.plan_move(feasibility, cause, None, replaceable_pods)
                status.next_move = NextMove(move.pod.name, move.surge, move.targets)
        except MoveSkippedError as error:
            skip_reason = str(error)
    status.blocked_by += filter(None, (skip_reason, policy.find_disabling_setting("move")))
    return status


async def fetch_move_events(reader: ClusterReader, record: WorkloadRecord) -> list[RecordedEvent]:
    """Return the last Events that the server recorded on the workload, oldest first."""
    query = {"fieldSelector": f"involvedObject.uid={record.uid},source={FIELD_MANAGER}"}
    try:
        items = await reader.client.list_items("Event", record.ref.namespace, query)
    except ForbiddenError:
        reader.record_denial("list", "events", record.ref.namespace)
        return []
    # Timestamps have a resolution of one second, but the server never updates an Event.
    events = sorted(map(msgspec.json.decode, items), key=lambda event: event["metadata"]["resourceVersion"].zfill(20))
    return [
        RecordedEvent(event.get("lastTimestamp") or "", event.get("reason", ""), event.get("message", ""))
        for event in events[-_MAX_EVENTS:]
    ]
