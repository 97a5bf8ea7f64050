"""Derives the events of a move in flight from the cached state of its workload. Nothing here does I/O."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from msgspec import structs

from webhook.api.meta import ObjectRef
from webhook.controllers.upkeep.move_states import MoveEvent, MoveState
from webhook.placement.feasibility import Feasibility
from webhook.placement.movability import find_permanent_skip_reason, has_blocking_unready_pod, has_terminating_pod
from webhook.placement.moves import Move, find_misplacement
from webhook.placement.records import PodRecord, WorkloadRecord
from webhook.placement.skew import is_serving
from webhook.placement.workloads import Workload

# The scheduler and the ReplicaSet controller act within a second unless they are down.
CONTROL_PLANE_TIMEOUT_SECONDS = 30
# A progressDeadlineSeconds of 2**31 - 1 disables the deadline, but a move must not hold one of maxMoves for ever.
_MAX_PROGRESS_DEADLINE_SECONDS = 3600

# An event, and its cause as a clause for the Kubernetes Event.
Observation = tuple[MoveEvent, str]


@dataclass
class ActiveMove:
    plan: Move
    old_pod_uid: str
    # The workload as it was when the move started.
    workload: Workload
    record: WorkloadRecord
    state: MoveState
    state_since: float
    # Of the standby, or of the successor once it is ready.
    new_pod_name: str = ""
    ready_since: float | None = None
    # Set by the pod watch, since a StatefulSet's successor has the name of the old pod.
    is_old_pod_deleted: bool = False
    # The cause of the last event that had one.
    detail: str = ""
    # Why the hand-over of a ready standby is being deferred.
    blocker: str = ""
    blocked_since: float | None = None
    # When the evicted pod was last seen terminating.
    last_terminating_time: float = 0

    def is_rollback_overdue(self, now: float) -> bool:
        return self.state is MoveState.ROLLING_BACK and now - self.state_since > CONTROL_PLANE_TIMEOUT_SECONDS


@dataclass
class MoveObserver:
    move: ActiveMove
    # Of the workload's current pods, with the old pod in place of its successor.
    feasibility: Feasibility
    new_pod: PodRecord | None
    now: float
    # Gives the rules that the new pod missed, and that the move must not lose.
    find_missed_rules: Callable[[PodRecord], frozenset[str]]

    @classmethod
    def from_feasibility(
        cls,
        move: ActiveMove,
        feasibility: Feasibility,
        now: float,
        find_missed_rules: Callable[[PodRecord], frozenset[str]],
    ) -> "MoveObserver":
        workload, old_pod = feasibility.workload, move.plan.pod
        if move.plan.surge:
            new_pod = next((pod for pod in workload.standbys + workload.pods if pod.name == move.new_pod_name), None)
        else:
            new_pod = _find_successor(move, workload)
            workload = structs.replace(workload, pods=[old_pod if pod is new_pod else pod for pod in workload.pods])
        return cls(move, replace(feasibility, workload=workload, replacement=new_pod), new_pod, now, find_missed_rules)

    def iter_events(self) -> Iterator[Observation]:
        """Yield the events that hold now, most urgent first. The first that changes the move's state applies."""
        move, workload = self.move, self.feasibility.workload
        if (workload.record, workload.replica_sets) != (move.record, move.workload.replica_sets):
            yield (
                MoveEvent.WORKLOAD_CHANGED,
                f"the {workload.ref.kind} was {_describe_change(move.record, workload.record)}",
            )
        if move.state is MoveState.AWAITING_DELETION:
            yield from self._iter_deletion_events()
        else:
            yield from self._iter_replacement_events()
        blocked_seconds = self.now - (move.blocked_since or self.now)
        # A budget's status counts a ready standby within a second, so a longer wait would only delay other moves.
        if move.state is MoveState.STARTING and blocked_seconds > CONTROL_PLANE_TIMEOUT_SECONDS:
            yield MoveEvent.TIMED_OUT, move.blocker
        timeout_seconds, description = self._get_timeout()
        if self.now - move.state_since > timeout_seconds:
            yield MoveEvent.TIMED_OUT, f"{description} within {timeout_seconds} s"

    def _iter_deletion_events(self) -> Iterator[Observation]:
        if self.move.is_old_pod_deleted:
            yield MoveEvent.OLD_POD_DELETED, ""
        elif self.new_pod is None:
            yield MoveEvent.NEW_POD_DELETED, "its replacement was deleted after the hand-over"
        elif not self.new_pod.is_standby and not _has_surplus_pod(self.feasibility.workload, self.new_pod.owner):
            yield MoveEvent.OTHER_POD_DELETED, "the ReplicaSet lost another pod or was scaled up after the hand-over"

    def _iter_replacement_events(self) -> Iterator[Observation]:
        move, new_pod = self.move, self.new_pod
        if new_pod is None:
            yield MoveEvent.NEW_POD_DELETED, "the standby failed, or another client deleted it"
            return
        if move.plan.surge and move.is_old_pod_deleted:
            yield MoveEvent.OLD_POD_DELETED, "another client deleted the old pod"
        if new_pod.pending:
            if new_pod.pending.unschedulable_since and (move.plan.surge or not self._is_awaiting_termination()):
                yield MoveEvent.NEW_POD_REJECTED, "the scheduler found no node for the replacement"
            return
        is_ready = self._is_new_pod_available(new_pod)
        # The cluster changes while a pod starts, so its node is checked again before the last step.
        if (move.state is MoveState.SCHEDULING or is_ready) and (reason := self._find_rejection_reason(new_pod)):
            yield MoveEvent.NEW_POD_REJECTED, reason
        # A pod may have been annotated since the move started, and the hand-over would overwrite its deletion cost.
        if is_ready and move.plan.surge and (reason := find_permanent_skip_reason(self.feasibility, move.plan.cause)):
            yield MoveEvent.WORKLOAD_CHANGED, reason
        yield MoveEvent.NEW_POD_SCHEDULED, ""
        if is_ready:
            yield MoveEvent.NEW_POD_READY, ""

    def _is_awaiting_termination(self) -> bool:
        """Return True until the scheduler has had time to retry the successor without the evicted pod."""
        move = self.move
        if has_terminating_pod(self.feasibility):
            move.last_terminating_time = self.now
        return self.now - max(move.state_since, move.last_terminating_time) <= CONTROL_PLANE_TIMEOUT_SECONDS

    def _is_new_pod_available(self, new_pod: PodRecord) -> bool:
        """Return True once the new pod has been ready for minReadySeconds, and no other replica is unready."""
        move = self.move
        if not is_serving(new_pod, self.feasibility.nodes):
            move.ready_since = None
            return False
        move.ready_since = move.ready_since or self.now
        # The record of an evicted pod is from before its eviction, and its node may have been removed since.
        evicted_pod = None if move.plan.surge else move.plan.pod
        return (
            self.now - move.ready_since >= move.record.min_ready_seconds
            and len(self.feasibility.workload.pods) == move.record.replicas
            and not has_blocking_unready_pod(self.feasibility, move.plan.cause, evicted_pod)
        )

    def _find_rejection_reason(self, new_pod: PodRecord) -> str | None:
        if rules := self.find_missed_rules(new_pod):
            return f"the webhook did not apply {', '.join(sorted(rules))} to the replacement"
        if misplacement := find_misplacement(self.feasibility, self.move.plan, new_pod.node):
            return f"the replacement is on node {new_pod.node}, which {misplacement}"
        return None

    def _get_timeout(self) -> tuple[int, str]:
        """Return the timeout of the current state, and a description of what did not happen."""
        record = self.move.record
        if self.move.state is MoveState.SCHEDULING:
            return CONTROL_PLANE_TIMEOUT_SECONDS, "the standby was not scheduled"
        if self.move.state is MoveState.AWAITING_DELETION:
            return CONTROL_PLANE_TIMEOUT_SECONDS, "the ReplicaSet did not delete it"
        subject = "the replacement was" if self.move.ready_since is None else "the other replicas were"
        deadline_seconds = min(record.progress_deadline_seconds, _MAX_PROGRESS_DEADLINE_SECONDS)
        # A StatefulSet has the default deadline, which its minReadySeconds may exceed.
        return max(deadline_seconds, 2 * record.min_ready_seconds), f"{subject} not ready"


def _has_surplus_pod(workload: Workload, replica_set: ObjectRef) -> bool:
    desired_count = sum(record.replicas for record in workload.replica_sets if record.ref == replica_set)
    return sum(pod.owner == replica_set for pod in workload.pods) > desired_count


def _describe_change(old: WorkloadRecord, new: WorkloadRecord | None) -> str:
    if new is None or new.uid != old.uid:
        return "deleted"
    return "updated" if new.replicas == old.replicas else f"scaled from {old.replicas} to {new.replicas} replicas"


def _find_successor(move: ActiveMove, workload: Workload) -> PodRecord | None:
    """Return the pod that was created for the evicted one. A StatefulSet gives it the same name."""
    if not move.is_old_pod_deleted:
        return None
    sibling_names = {pod.name for pod in move.workload.pods} - {move.plan.pod.name}
    return next((pod for pod in workload.pods if pod.name not in sibling_names), None)
