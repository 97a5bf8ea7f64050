"""The event that applies to a move of pod web-0 out of zone a, which has all three replicas."""

from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from tests.support.placement import build_feasibility, build_node_index, build_workload_on_nodes
from webhook.api.selectors import ZONE_LABEL
from webhook.controllers.upkeep.move_events import ActiveMove, MoveObserver
from webhook.controllers.upkeep.move_states import MoveEvent, MoveState, get_next_state
from webhook.placement.movability import MoveCause
from webhook.placement.moves import Move
from webhook.placement.records import PendingStatus

NODES = build_node_index("a11", "a21", "b11", "c11", "c21", c21={"spec": {"unschedulable": True}})
WORKLOAD = build_workload_on_nodes("a11", "a11", "a21")
RECORD = WORKLOAD.record = replace(WORKLOAD.record, min_ready_seconds=10, progress_deadline_seconds=600)
OLD_POD, *SIBLINGS = WORKLOAD.pods
STANDBY = replace(OLD_POD, name="new", node="b11", is_standby=True)
UNREADY_STANDBY, ADOPTED_POD = replace(STANDBY, ready=False), replace(STANDBY, is_standby=False)
PENDING_STANDBY = replace(UNREADY_STANDBY, node="", pending=PendingStatus("1", "", None))
UNSCHEDULABLE_STANDBY = replace(PENDING_STANDBY, pending=PendingStatus("1", "", datetime(2030, 1, 1, tzinfo=UTC)))
WITH_UNREADY_SIBLING = [OLD_POD, SIBLINGS[0], replace(SIBLINGS[1], ready=False)]
START_TIME = 1000


def build_move(state, **fields):
    plan = Move(OLD_POD, MoveCause.SKEW, state is not MoveState.EVICTED, NODES.all_nodes, {ZONE_LABEL: ["b", "c"]})
    return ActiveMove(plan, "uid", WORKLOAD, RECORD, state, START_TIME, STANDBY.name, **fields)


def find_event(move, *standbys, elapsed_seconds=0, missed_rules=(), **workload_changes):
    """Return the first event that changes the state of `move` and its cause, or None."""
    feasibility = build_feasibility(replace(WORKLOAD, standbys=list(standbys), **workload_changes), NODES)
    observer = MoveObserver.from_feasibility(
        move, feasibility, START_TIME + elapsed_seconds, lambda _: frozenset(missed_rules)
    )
    return next(
        (item for item in observer.iter_events() if get_next_state(move.state, item[0]) is not move.state), None
    )


@pytest.mark.parametrize(
    ("standby", "expected"),
    [
        (PENDING_STANDBY, None),
        (UNREADY_STANDBY, (MoveEvent.NEW_POD_SCHEDULED, "")),
        (UNSCHEDULABLE_STANDBY, (MoveEvent.NEW_POD_REJECTED, "the scheduler found no node for the replacement")),
        (
            replace(STANDBY, node="a21"),
            (MoveEvent.NEW_POD_REJECTED, "the replacement is on node a21, which is in no better domain"),
        ),
        (
            replace(STANDBY, node="c21"),
            (MoveEvent.NEW_POD_REJECTED, "the replacement is on node c21, which is cordoned, tainted or not ready"),
        ),
        (
            replace(STANDBY, name="other"),
            (MoveEvent.NEW_POD_DELETED, "the standby failed, or another client deleted it"),
        ),
    ],
)
def test_observer_evaluates_placement_of_standby(standby, expected):
    assert find_event(build_move(MoveState.SCHEDULING), standby) == expected


def test_observer_rejects_standby_that_missed_rule():
    expected = (MoveEvent.NEW_POD_REJECTED, "the webhook did not apply priority to the replacement")
    assert find_event(build_move(MoveState.SCHEDULING), STANDBY, missed_rules=["priority"]) == expected


def test_observer_reports_ready_after_min_ready_seconds_without_interruption():
    move, observations = build_move(MoveState.STARTING), {0: STANDBY, 9: UNREADY_STANDBY, 10: STANDBY, 19: STANDBY}
    assert [find_event(move, pod, elapsed_seconds=seconds) for seconds, pod in observations.items()] == [None] * 4
    assert find_event(move, STANDBY, elapsed_seconds=20) == (MoveEvent.NEW_POD_READY, "")


@pytest.mark.parametrize(
    ("standby", "pods", "expected_event"),
    [
        (STANDBY, WITH_UNREADY_SIBLING, None),
        (STANDBY, WORKLOAD.pods[:2], None),
        (replace(STANDBY, node="c21"), WORKLOAD.pods, MoveEvent.NEW_POD_REJECTED),
        (STANDBY, [replace(OLD_POD, has_foreign_deletion_cost=True), *SIBLINGS], MoveEvent.WORKLOAD_CHANGED),
    ],
    ids=["unready-sibling", "missing-sibling", "cordoned-node", "foreign-cost"],
)
def test_observer_prevents_hand_over_when_precondition_no_longer_holds(standby, pods, expected_event):
    observation = find_event(build_move(MoveState.STARTING, ready_since=1), standby, pods=pods)
    assert (observation and observation[0]) == expected_event


@pytest.mark.parametrize(
    ("changes", "expected_change"),
    [
        ({"record": replace(RECORD, replicas=2)}, "scaled from 3 to 2 replicas"),
        ({"record": replace(RECORD, generation=7)}, "updated"),
        ({"replica_sets": WORKLOAD.replica_sets * 2}, "updated"),
        ({"record": None, "pods": []}, "deleted"),
        ({"record": replace(RECORD, uid="recreated")}, "deleted"),
    ],
)
def test_observer_reports_workload_change_before_deletion_of_old_pod(changes, expected_change):
    observation = find_event(build_move(MoveState.STARTING, is_old_pod_deleted=True), STANDBY, **changes)
    assert observation == (MoveEvent.WORKLOAD_CHANGED, f"the Deployment was {expected_change}")


@pytest.mark.parametrize(
    ("state", "standby"), [(MoveState.SCHEDULING, PENDING_STANDBY), (MoveState.STARTING, UNREADY_STANDBY)]
)
def test_observer_reports_deletion_of_old_pod_before_standby_is_ready(state, standby):
    observation = find_event(build_move(state, is_old_pod_deleted=True), standby, pods=SIBLINGS)
    assert observation == (MoveEvent.OLD_POD_DELETED, "another client deleted the old pod")


@pytest.mark.parametrize(
    ("pods", "standbys", "expected_event"),
    [
        (WORKLOAD.pods, [STANDBY], None),
        ([*WORKLOAD.pods, ADOPTED_POD], [], None),
        ([*SIBLINGS, ADOPTED_POD], [], MoveEvent.OLD_POD_DELETED),
        ([OLD_POD, SIBLINGS[0], ADOPTED_POD], [], MoveEvent.OTHER_POD_DELETED),
        (WORKLOAD.pods, [], MoveEvent.NEW_POD_DELETED),
    ],
)
def test_observer_reports_pod_that_replica_set_deleted_after_hand_over(pods, standbys, expected_event):
    move = build_move(MoveState.AWAITING_DELETION, is_old_pod_deleted=OLD_POD not in pods)
    observation = find_event(move, *standbys, pods=pods)
    assert (observation and observation[0]) == expected_event


def test_observer_stops_waiting_for_deletion_when_replica_set_is_scaled_up():
    replica_sets, pods = [replace(WORKLOAD.replica_sets[0], replicas=4)], [*WORKLOAD.pods, ADOPTED_POD]
    event, _ = find_event(build_move(MoveState.AWAITING_DELETION), pods=pods, replica_sets=replica_sets)
    assert event is MoveEvent.OTHER_POD_DELETED


@pytest.mark.parametrize(
    ("state", "standby", "pods", "timeout_seconds", "expected_cause"),
    [
        (MoveState.SCHEDULING, PENDING_STANDBY, WORKLOAD.pods, 30, "the standby was not scheduled"),
        (MoveState.STARTING, UNREADY_STANDBY, WORKLOAD.pods, 600, "the replacement was not ready"),
        (MoveState.STARTING, STANDBY, WITH_UNREADY_SIBLING, 600, "the other replicas were not ready"),
        (MoveState.AWAITING_DELETION, STANDBY, WORKLOAD.pods, 30, "the ReplicaSet did not delete it"),
        (MoveState.EVICTED, STANDBY, SIBLINGS, 600, "the replacement was not ready"),
    ],
)
def test_observer_times_out_with_cause(state, standby, pods, timeout_seconds, expected_cause):
    move = build_move(state)
    assert find_event(move, standby, pods=pods, elapsed_seconds=timeout_seconds) is None
    observation = find_event(move, standby, pods=pods, elapsed_seconds=timeout_seconds + 1)
    assert observation == (MoveEvent.TIMED_OUT, f"{expected_cause} within {timeout_seconds} s")


@pytest.mark.parametrize(
    ("node", "expected_event"), [("b11", MoveEvent.NEW_POD_READY), ("a21", MoveEvent.NEW_POD_REJECTED)]
)
def test_observer_finds_successor_with_name_of_evicted_pod(node, expected_event):
    move, pods = build_move(MoveState.EVICTED, ready_since=1), [replace(OLD_POD, node=node), *SIBLINGS]
    assert find_event(move, pods=pods) is None
    move.is_old_pod_deleted = True
    assert find_event(move, pods=pods)[0] is expected_event


def test_observer_rejects_unschedulable_successor_only_after_evicted_pod_has_terminated():
    move = build_move(MoveState.EVICTED, is_old_pod_deleted=True)
    pods = [*SIBLINGS, replace(UNSCHEDULABLE_STANDBY, is_standby=False)]
    assert find_event(move, pods=pods, terminating_pods=[OLD_POD], elapsed_seconds=100) is None
    assert find_event(move, pods=pods, elapsed_seconds=130) is None
    assert find_event(move, pods=pods, elapsed_seconds=131)[0] is MoveEvent.NEW_POD_REJECTED


def test_observer_times_out_when_eviction_of_old_pod_stays_denied():
    move = build_move(MoveState.STARTING, blocker="denied", blocked_since=START_TIME + 100)
    assert find_event(move, UNREADY_STANDBY, elapsed_seconds=130) is None
    assert find_event(move, UNREADY_STANDBY, elapsed_seconds=131) == (MoveEvent.TIMED_OUT, "denied")


@pytest.mark.parametrize("changes", [{"node": "removed"}, {"ready": False}])
def test_observer_accepts_successor_when_evicted_pod_would_not_be_serving(changes):
    move = build_move(MoveState.EVICTED, is_old_pod_deleted=True, ready_since=1)
    move.plan = move.plan._replace(pod=replace(OLD_POD, **changes), cause=MoveCause.EVACUATION)
    assert find_event(move, pods=[*SIBLINGS, ADOPTED_POD]) == (MoveEvent.NEW_POD_READY, "")
    assert find_event(move, pods=[*WITH_UNREADY_SIBLING[1:], ADOPTED_POD]) is None


@pytest.mark.parametrize(
    ("progress_deadline_seconds", "min_ready_seconds", "timeout_seconds"),
    [(2**31 - 1, 0, 3600), (600, 900, 1800)],
    ids=["no-deadline", "min-ready-above-deadline"],
)
def test_observer_timeout_is_finite_and_allows_for_min_ready_seconds(
    progress_deadline_seconds, min_ready_seconds, timeout_seconds
):
    move = build_move(MoveState.STARTING)
    move.record = record = replace(
        RECORD, progress_deadline_seconds=progress_deadline_seconds, min_ready_seconds=min_ready_seconds
    )
    assert find_event(move, UNREADY_STANDBY, record=record, elapsed_seconds=timeout_seconds) is None
    assert (
        find_event(move, UNREADY_STANDBY, record=record, elapsed_seconds=timeout_seconds + 1)[0] is MoveEvent.TIMED_OUT
    )
