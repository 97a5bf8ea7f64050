"""A work queue, exponential backoff and rate limiting, modelled on client-go's `workqueue`."""

import asyncio
import time
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class WorkQueue(Generic[K]):
    """A deduplicating queue of keys, each of which is processed by one worker at a time.

    A key that is added while it is being processed is queued again when its worker calls `done`.
    """

    def __init__(self) -> None:
        self._queue: asyncio.Queue[K] = asyncio.Queue()
        self._dirty: set[K] = set()
        self._processing: set[K] = set()
        self._timers: dict[K, asyncio.TimerHandle] = {}

    def __len__(self) -> int:
        return len(self._dirty)

    def add(self, key: K, delay_seconds: float = 0) -> None:
        """Queue `key` after `delay_seconds`. Of several pending additions of a key, only the earliest takes effect."""
        if key in self._dirty:
            return
        loop, timer = asyncio.get_running_loop(), self._timers.get(key)
        if timer and delay_seconds and timer.when() <= loop.time() + delay_seconds:
            return
        if timer:
            self._timers.pop(key).cancel()
        if delay_seconds:
            self._timers[key] = loop.call_later(delay_seconds, self.add, key)
            return
        self._dirty.add(key)
        if key not in self._processing:
            self._queue.put_nowait(key)

    async def get(self) -> K:
        """Wait for the next key. The caller must pass it to `done` after processing it."""
        key = await self._queue.get()
        self._dirty.remove(key)
        self._processing.add(key)
        return key

    def done(self, key: K) -> None:
        self._processing.remove(key)
        if key in self._dirty:
            self._queue.put_nowait(key)

    def close(self) -> None:
        """Cancel all delayed additions."""
        while self._timers:
            self._timers.popitem()[1].cancel()


@dataclass(frozen=True)
class ExponentialBackoff:
    """A retry delay that doubles with each consecutive failure.

    With `base_seconds=1` and `max_seconds=5`, the delays after 0 to 5 failures are 0, 1, 2, 4, 5 and 5 seconds.
    """

    base_seconds: float
    max_seconds: float

    def compute_delay(self, failure_count: int) -> float:
        """Return the seconds to wait after `failure_count` consecutive failures."""
        if failure_count == 0:
            return 0
        exponent = min(failure_count - 1, 64)  # The count is unbounded, and 2.0**1024 overflows.
        return min(self.base_seconds * 2.0**exponent, self.max_seconds)


class TokenBucket:
    """A rate limiter that allows `burst` operations at once, and `tokens_per_second` on average."""

    def __init__(self, tokens_per_second: float, burst: int) -> None:
        self._tokens_per_second, self._burst = tokens_per_second, burst
        self._tokens, self._last_refill_time = float(burst), time.monotonic()

    def try_acquire(self) -> bool:
        """Take a token if one is available, and return whether one was."""
        now = time.monotonic()
        self._tokens = min(self._tokens + (now - self._last_refill_time) * self._tokens_per_second, self._burst)
        self._last_refill_time = now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True

    async def acquire(self) -> None:
        """Wait until a token is available, and take it."""
        while not self.try_acquire():  # noqa: ASYNC110
            await asyncio.sleep(1 / self._tokens_per_second)
