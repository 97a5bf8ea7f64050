"""The state machine of one move. `move_events` observes its events, and `move_runner` does its writes.

surge:        SCHEDULING -> STARTING -> HANDING_OVER -> AWAITING_DELETION -> DONE
                   |            |            |                  |
                   +------------+------------+------------------+-> ROLLING_BACK -> UNDONE

evict first:  EVICTED -> DONE or UNDONE
"""

from enum import Enum, auto


class MoveState(Enum):
    SCHEDULING = auto()  # The standby exists, and has no node.
    STARTING = auto()  # The standby has an acceptable node, and has not been ready for minReadySeconds.
    HANDING_OVER = auto()  # Write: give the old pod the lowest deletion cost, and the standby to the ReplicaSet.
    AWAITING_DELETION = auto()  # The ReplicaSet has one pod too many.
    ROLLING_BACK = auto()  # Write: remove the standby, and reset the old pod's deletion cost.
    EVICTED = auto()  # The old pod was evicted first, and its successor is not ready.
    DONE = auto()
    UNDONE = auto()


class MoveEvent(Enum):
    STOP_REQUESTED = auto()
    WORKLOAD_CHANGED = auto()
    OLD_POD_DELETED = auto()
    # The ReplicaSet has no surplus although the old pod still runs: another pod was deleted, or it was scaled up.
    OTHER_POD_DELETED = auto()
    NEW_POD_DELETED = auto()
    NEW_POD_SCHEDULED = auto()
    # The new pod is unschedulable, is on an unacceptable node, or was not mutated.
    NEW_POD_REJECTED = auto()
    NEW_POD_READY = auto()
    TIMED_OUT = auto()
    WRITE_SUCCEEDED = auto()
    WRITE_FAILED = auto()


FINAL_STATES = frozenset((MoveState.DONE, MoveState.UNDONE))

_ABORTING_EVENTS = (
    MoveEvent.STOP_REQUESTED,
    MoveEvent.WORKLOAD_CHANGED,
    MoveEvent.NEW_POD_DELETED,
    MoveEvent.NEW_POD_REJECTED,
    MoveEvent.TIMED_OUT,
)
_TRANSITIONS: dict[MoveState, dict[MoveEvent, MoveState]] = {
    MoveState.SCHEDULING: {
        **dict.fromkeys(_ABORTING_EVENTS, MoveState.ROLLING_BACK),
        MoveEvent.NEW_POD_SCHEDULED: MoveState.STARTING,
        MoveEvent.OLD_POD_DELETED: MoveState.HANDING_OVER,
    },
    MoveState.STARTING: {
        **dict.fromkeys(_ABORTING_EVENTS, MoveState.ROLLING_BACK),
        MoveEvent.NEW_POD_READY: MoveState.HANDING_OVER,
        MoveEvent.OLD_POD_DELETED: MoveState.HANDING_OVER,
    },
    MoveState.HANDING_OVER: {
        MoveEvent.WRITE_SUCCEEDED: MoveState.AWAITING_DELETION,
        MoveEvent.WRITE_FAILED: MoveState.ROLLING_BACK,
        MoveEvent.STOP_REQUESTED: MoveState.ROLLING_BACK,
    },
    # The hand-over cannot be reverted, so a stop or a change of the workload leaves the outcome to the ReplicaSet.
    MoveState.AWAITING_DELETION: {
        MoveEvent.OLD_POD_DELETED: MoveState.DONE,
        MoveEvent.OTHER_POD_DELETED: MoveState.ROLLING_BACK,
        MoveEvent.NEW_POD_DELETED: MoveState.ROLLING_BACK,
        MoveEvent.TIMED_OUT: MoveState.ROLLING_BACK,
    },
    MoveState.ROLLING_BACK: {MoveEvent.WRITE_SUCCEEDED: MoveState.UNDONE},
    MoveState.EVICTED: {
        MoveEvent.NEW_POD_READY: MoveState.DONE,
        MoveEvent.NEW_POD_REJECTED: MoveState.UNDONE,
        MoveEvent.WORKLOAD_CHANGED: MoveState.UNDONE,
        MoveEvent.TIMED_OUT: MoveState.UNDONE,
    },
}


def get_next_state(state: MoveState, event: MoveEvent) -> MoveState:
    """Return the state after `event`, which is `state` itself if the event does not apply to it."""
    return _TRANSITIONS.get(state, {}).get(event, state)
