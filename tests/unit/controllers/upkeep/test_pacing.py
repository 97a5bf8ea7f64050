"""The delays before and between the moves of a workload, in virtual time."""

import asyncio

import pytest
from msgspec.structs import replace

from tests.support.fake_clock import use_fake_clock
from tests.support.placement import build_workload_on_nodes
from webhook.controllers.upkeep.pacing import MovePacer

WORKLOAD = build_workload_on_nodes("a11", "a11", "a11", "a11")
REF, PODS = WORKLOAD.ref, WORKLOAD.pods
MOVE_AFTER_SECONDS = 100


async def wait_until_due(pacer, *, is_evacuation=False):
    """Sleep until the next move is due, and return the delay."""
    delay = pacer.get_move_delay(REF, MOVE_AFTER_SECONDS, is_evacuation=is_evacuation)
    await asyncio.sleep(delay)
    assert pacer.get_move_delay(REF, MOVE_AFTER_SECONDS, is_evacuation=is_evacuation) == 0
    return delay


async def replace_pods(pacer, pods):
    """Record a move for each of `pods` once it is due, and return the delays."""
    delays = []
    for pod in pods:
        delays.append(await wait_until_due(pacer))
        pacer.record_replacement(REF, pod, MOVE_AFTER_SECONDS)
    return delays


@use_fake_clock
async def test_pacer_waits_move_after_for_first_move_and_canary_and_then_one_tenth():
    assert await replace_pods(MovePacer(), PODS) == [100, 100, 10, 10]


@pytest.mark.parametrize(
    ("is_evacuation", "expected_delays"),
    [(False, [100, 100, 200, 400, 800]), (True, [0, 5, 10, 20, 40, 80, 160, 320, 320])],
)
@use_fake_clock
async def test_pacer_doubles_delay_with_each_failure(is_evacuation, expected_delays):
    pacer, delays = MovePacer(), []
    for _ in expected_delays:
        delays.append(await wait_until_due(pacer, is_evacuation=is_evacuation))
        pacer.record_failure(REF)
    assert delays == expected_delays


@use_fake_clock
async def test_pacer_limits_backoff_to_64_times_move_after():
    pacer = MovePacer()
    for _ in range(20):
        pacer.record_failure(REF)
    assert pacer.get_move_delay(REF, MOVE_AFTER_SECONDS, is_evacuation=False) == 6400


@use_fake_clock
async def test_pacer_resumes_with_new_canary_and_keeps_backoff_until_canary_has_passed():
    pacer = MovePacer()
    await replace_pods(pacer, PODS[:2])
    pacer.record_failure(REF)
    assert await replace_pods(pacer, PODS[:1]) == [100]
    pacer.record_failure(REF)
    assert await replace_pods(pacer, PODS[:3]) == [200, 100, 10]
    pacer.record_failure(REF)
    assert await wait_until_due(pacer) == 100


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"restart_count": 1}, None),
        ({"restart_count": 2}, "replacement web-0 restarted"),
        ({"restart_count": 1, "ready": False}, "replacement web-0 turned unready"),
    ],
)
def test_find_replacement_failure_compares_with_state_at_end_of_move(changes, expected):
    pacer = MovePacer()
    pacer.record_replacement(REF, replace(PODS[0], restart_count=1), MOVE_AFTER_SECONDS)
    pods = [replace(PODS[0], **changes), replace(PODS[1], ready=False, restart_count=9)]
    assert pacer.find_replacement_failure(replace(WORKLOAD, pods=pods)) == expected


@use_fake_clock
async def test_pacer_starts_new_canary_when_canary_is_deleted():
    pacer = MovePacer()
    await replace_pods(pacer, PODS[:1])
    assert pacer.find_replacement_failure(replace(WORKLOAD, pods=PODS[1:])) is None
    assert await replace_pods(pacer, PODS[1:]) == [100, 100, 10]


@use_fake_clock
async def test_pacer_never_allows_move_when_skew_flaps_faster_than_move_after():
    pacer = MovePacer()
    for _ in range(5):
        assert pacer.get_move_delay(REF, MOVE_AFTER_SECONDS, is_evacuation=False) == 100
        await asyncio.sleep(90)
        assert pacer.expire(REF, MOVE_AFTER_SECONDS) == 0


@pytest.mark.parametrize(("even_seconds", "expected_delays"), [(50, [350, 800]), (430, [100, 100])])
@use_fake_clock
async def test_expire_retains_failures_until_their_backoff_has_passed(even_seconds, expected_delays):
    pacer = MovePacer()
    for _ in range(3):
        pacer.record_failure(REF)
    assert pacer.expire(REF, MOVE_AFTER_SECONDS) == 430
    await asyncio.sleep(even_seconds)
    pacer.expire(REF, MOVE_AFTER_SECONDS)
    first_delay = await wait_until_due(pacer)
    pacer.record_failure(REF)
    assert [first_delay, await wait_until_due(pacer)] == expected_delays


def test_update_last_message_returns_true_only_when_message_changes():
    pacer = MovePacer()
    assert [pacer.update_last_message(REF, message) for message in "aaba"] == [True, False, True, True]
