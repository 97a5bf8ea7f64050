"""The work queue, exponential backoff and the token bucket."""

import asyncio

from tests.support.fake_clock import get_elapsed_seconds, use_fake_clock
from webhook.cluster.work_queue import ExponentialBackoff, TokenBucket, WorkQueue


@use_fake_clock
async def test_work_queue_deduplicates_key_and_requeues_it_only_after_done():
    queue = WorkQueue()
    for key in "aba":
        queue.add(key)
    assert len(queue) == 2
    assert await queue.get() == "a"
    queue.add("a")
    assert await queue.get() == "b"
    get_task = asyncio.create_task(queue.get())
    await asyncio.sleep(0)
    assert not get_task.done()
    queue.done("a")
    assert await get_task == "a"


@use_fake_clock
async def test_work_queue_uses_shorter_of_two_delays():
    queue = WorkQueue()
    for key, delay_seconds in (("a", 600), ("a", 1), ("b", 2), ("b", 600)):
        queue.add(key, delay_seconds=delay_seconds)
    assert [(await queue.get(), get_elapsed_seconds()) for _ in range(2)] == [("a", 1), ("b", 2)]


def test_backoff_doubles_up_to_maximum():
    backoff = ExponentialBackoff(base_seconds=1, max_seconds=5)
    assert [backoff.compute_delay(failure_count) for failure_count in range(6)] == [0, 1, 2, 4, 5, 5]
    assert backoff.compute_delay(100_000) == 5


def test_token_bucket_allows_exactly_its_burst():
    bucket = TokenBucket(0.001, burst=3)
    assert [bucket.try_acquire() for _ in range(5)] == [True, True, True, False, False]
