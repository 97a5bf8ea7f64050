import asyncio
import time
from unittest import mock

import pytest

from tests.support.fake_clock import use_fake_clock
from tests.support.placement import build_affinity, build_workload_on_nodes
from tests.unit.controllers.upkeep.cluster import put_ready_pods, start_replica
from webhook.api.selectors import ZONE_LABEL
from webhook.cluster.client import ApiError
from webhook.controllers.upkeep.move import MoveController
from webhook.controllers.upkeep.move_events import ActiveMove
from webhook.controllers.upkeep.move_states import MoveState
from webhook.placement.movability import MoveCause
from webhook.placement.moves import Move


@pytest.fixture(autouse=True)
def registered_webhook(monkeypatch):
    monkeypatch.setattr(MoveController, "is_webhook_registered", lambda _: True)


async def start_controller(server):
    replica = await start_replica(server, MoveController, action="move", maxMoves=1, moveAfter="10s")
    await asyncio.sleep(1)
    return replica.manager._running_controllers[MoveController]


def add_move(controller, state):
    workload = build_workload_on_nodes("a1", "a1", name="moved")
    plan = Move(workload.pods[0], MoveCause.SKEW, True, 0, {})
    move = ActiveMove(plan, "uid", workload, workload.record, state, time.monotonic(), "standby")
    controller._runner.moves[workload.ref] = move
    controller.queue.add(workload.ref)
    return move


@use_fake_clock
async def test_move_becomes_due_when_hard_rule_of_another_workload_is_gone(server):
    put_ready_pods(server, "web", "a1", "a1")
    [other_pod] = put_ready_pods(server, "other", "b1", **build_affinity("podAntiAffinity", ZONE_LABEL, app="web"))
    controller = await start_controller(server)
    controller._try_start_move = mock.AsyncMock()
    await asyncio.sleep(100)
    controller._try_start_move.assert_not_called()
    server.delete_object(other_pod)
    await asyncio.sleep(75)
    controller._try_start_move.assert_called()


@use_fake_clock
async def test_rollback_that_keeps_failing_stops_counting_against_max_moves(server):
    controller = await start_controller(server)
    controller.client.inject_error("get", "Pod", ApiError(500, "denied"))
    move = add_move(controller, MoveState.ROLLING_BACK)
    await asyncio.sleep(10)
    assert not controller._can_start_move()
    await asyncio.sleep(30)
    assert (move.state, controller._can_start_move()) == (MoveState.ROLLING_BACK, True)
    controller.client.clear_errors()
    await asyncio.sleep(300)
    assert move.state is MoveState.UNDONE


@use_fake_clock
async def test_hand_over_that_raised_is_rolled_back(server):
    controller = await start_controller(server)
    move = add_move(controller, MoveState.HANDING_OVER)
    await asyncio.sleep(60)
    assert (move.state, controller._runner.moves) == (MoveState.UNDONE, {})
