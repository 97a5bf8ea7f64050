"""Virtual time for asyncio tests: whenever all tasks are blocked, the clock advances to the next timer."""

import asyncio
import functools
import selectors
import time
from datetime import UTC, datetime, timedelta
from unittest import mock

# Not 0, which code may use for "never".
_START_MONOTONIC_SECONDS = 1000.0
_START_DATETIME = datetime(2030, 1, 1, tzinfo=UTC)
# In virtual time, so a deadlocked test fails immediately.
_TEST_TIMEOUT_SECONDS = 3600


class _FakeClockSelector(selectors.DefaultSelector):
    _now = _START_MONOTONIC_SECONDS

    def get_time(self):
        return self._now

    def select(self, timeout=None):
        self._now += timeout or 0
        return super().select(0)


def use_fake_clock(async_test):
    """Decorate an async test to run in virtual time, which both the event loop and `time.monotonic` report."""

    async def run_with_timeout(*args, **kwargs):
        async with asyncio.timeout(_TEST_TIMEOUT_SECONDS):
            await async_test(*args, **kwargs)

    @functools.wraps(async_test)
    def run_test(*args, **kwargs):
        selector = _FakeClockSelector()
        with (
            mock.patch("time.monotonic", selector.get_time),
            asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner,
        ):
            runner.run(run_with_timeout(*args, **kwargs))

    return run_test


def get_elapsed_seconds():
    """Return the virtual time since the start of the test, rounded to milliseconds."""
    return round(time.monotonic() - _START_MONOTONIC_SECONDS, 3)


async def advance_to(elapsed_seconds):
    """Run all other tasks until `elapsed_seconds` after the start of the test."""
    assert elapsed_seconds >= get_elapsed_seconds()
    await asyncio.sleep(elapsed_seconds - get_elapsed_seconds())


async def run_ready_tasks():
    """Run all other tasks until they block. This takes one microsecond of virtual time."""
    await asyncio.sleep(1e-6)


class FakeDatetime(datetime):
    """Patch this over a module's `datetime` to make its wall clock advance with virtual time."""

    @classmethod
    def now(cls, tz=None):
        return (_START_DATETIME + timedelta(seconds=time.monotonic() - _START_MONOTONIC_SECONDS)).astimezone(tz)
