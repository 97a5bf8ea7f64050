"""Informers: each caches one kind by listing it, and then watching from the list's resourceVersion.

While a watch is down or a relist is in progress, the store is not cleared: it holds the last known state.
`cluster/watch_events.py` explains how an informer detects that etcd was restored from a backup.
"""

import asyncio
import contextlib
import logging
import random
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from typing import Any, Generic, NamedTuple, TypeVar

import aiohttp
import msgspec

from webhook.api.kinds import build_api_path
from webhook.api.meta import ApiObject
from webhook.api.store import ObjectKey, Store
from webhook.cluster.client import ApiClient, ApiError, ForbiddenError, QueryParameters
from webhook.cluster.resource_version import is_older_version
from webhook.cluster.transforms import NON_TERMINAL_POD_SELECTOR, decode_and_transform
from webhook.cluster.watch_events import HistoryError, LastEvent, decode_watch_event, iter_lines
from webhook.cluster.work_queue import ExponentialBackoff

log = logging.getLogger(__name__)

T = TypeVar("T")
# Called with the old and the new object. The old one is None for an addition, and the new one for a deletion.
EventHandler = Callable[[Any, Any], object]

# The API server closes each watch after this long, so a longer period without data means a dead connection.
WATCH_TIMEOUT_SECONDS = 20
_WATCH_GRACE_PERIOD_SECONDS = 5
# Splitting a page into items blocks the event loop. For this many pods it takes about half a millisecond.
_PAGE_SIZE = 100
# How long processing a list may block the event loop before it yields to reviews.
_YIELD_INTERVAL_SECONDS = 0.0002
# A watch that has been open for this long without an ERROR event counts as established.
_WATCH_CONFIRMATION_DELAY_SECONDS = 0.25
_RETRY_BACKOFF = ExponentialBackoff(base_seconds=0.25, max_seconds=8)
_RESOURCE_VERSION_TIMEOUT_SECONDS = 5


class ListOptions(NamedTuple):
    """Selects objects of a kind. The default selects all."""

    namespace: str = ""
    # RBAC can grant a watch on a single name.
    name: str = ""
    label_selector: str = ""

    def to_query(self, kind: str) -> QueryParameters:
        field_selector = (
            f"metadata.name={self.name}" if self.name else NON_TERMINAL_POD_SELECTOR if kind == "Pod" else ""
        )
        query = {"fieldSelector": field_selector, "labelSelector": self.label_selector}
        return {key: value for key, value in query.items() if value}


_decode_generic_object = msgspec.json.Decoder(ApiObject).decode


class Informer(Generic[T]):
    """Maintains `store` for one kind, and calls `handlers` for each change to it."""

    def __init__(self, client: ApiClient, kind: str) -> None:
        self.kind = kind
        self.store: Store[T] = Store()
        self.handlers: list[EventHandler] = []
        # Set once the first list with the current ListOptions is complete.
        self.synced = asyncio.Event()
        # Set while the store tracks the cluster. Cleared from a failure until the next list or watch succeeds.
        self.up_to_date = asyncio.Event()
        # The last failure. It is cleared when a watch is established, or as soon as a list returns its first page.
        self.last_error: ApiError | None = None
        self._client, self._list_options = client, ListOptions()
        self._resource_version, self._next_yield_time = "", 0.0
        # The last event since the list, and the monotonic time until which a watch may resume without replaying it.
        self._last_event: LastEvent | None = None
        self._resume_deadline = 0.0
        self._version_advanced, self._retry_requested = asyncio.Event(), asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def start(self, list_options: ListOptions) -> None:
        """Start or restart with `list_options`. Objects that no longer match are removed after the new list."""
        if self._task and list_options == self._list_options:
            return
        self.stop()
        self._list_options, self._resource_version = list_options, ""
        self._task = asyncio.create_task(self._run_list_and_watch())

    def stop(self) -> None:
        if self._task:
            self._task.cancel()
        self._task = self.last_error = None
        self.synced.clear()
        self.up_to_date.clear()

    def request_relist(self) -> None:
        """List again, if the informer is running. It retains its store and stays synced."""
        if self._task:
            self._task.cancel()
            self.up_to_date.clear()
            self._resource_version = ""
            self._task = asyncio.create_task(self._run_list_and_watch())

    async def is_ahead_of_server(self) -> bool:
        """Return whether the store has a newer resourceVersion than etcd. This reads one object."""
        cached_version, path = self._resource_version, build_api_path(self.kind, self._list_options.namespace)
        async with contextlib.aclosing(
            self._client.list_pages(path, self._list_options.to_query(self.kind), 1)
        ) as pages:
            return is_older_version((await anext(pages)).metadata.resource_version, cached_version)

    def request_retry(self) -> None:
        """Shorten the backoff delay. Call it when the API server is known to be up."""
        self._retry_requested.set()

    async def wait_for_resource_version(self, resource_version: str) -> None:
        """Wait until the store reflects the write that returned `resource_version`, so that it is not repeated.

        Return without an error after _RESOURCE_VERSION_TIMEOUT_SECONDS. A version that is not an integer is ignored.
        """
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RESOURCE_VERSION_TIMEOUT_SECONDS):
                # Until it is up to date, the store's version may be from before an etcd restore, and so too high.
                while not self.up_to_date.is_set() or is_older_version(self._resource_version, resource_version):
                    self._version_advanced.clear()
                    await self._version_advanced.wait()

    async def _run_list_and_watch(self) -> None:
        failure_count = 0
        while True:
            start_time, needs_list = time.monotonic(), not self._resource_version
            try:
                if needs_list:
                    await self._list_objects()
                    start_time = time.monotonic()  # A slow list must not pass for a long-lived watch.
                await self._watch_objects()
            except Exception as error:  # No error may terminate the informer.
                self._record_error(error)
                if not self._resource_version and not needs_list:
                    continue  # The watch's resourceVersion has expired, so relist immediately.
            # Back off after every short-lived attempt, even one without an error, to limit the request rate.
            was_long_lived = time.monotonic() - start_time > (_RETRY_BACKOFF.max_seconds if self.last_error else 1)
            failure_count = 0 if was_long_lived else failure_count + 1
            await self._wait_before_retry(_RETRY_BACKOFF.compute_delay(failure_count) * random.uniform(0.5, 1))

    async def _wait_before_retry(self, delay_seconds: float) -> None:
        # After a 403 the API server is already known to be up, so `request_retry` shortens the delay less.
        is_forbidden = isinstance(self.last_error, ForbiddenError)
        min_delay_seconds = min(delay_seconds, 1 if is_forbidden else _RETRY_BACKOFF.base_seconds)
        await asyncio.sleep(min_delay_seconds)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._retry_requested.wait(), delay_seconds - min_delay_seconds)
        self._retry_requested.clear()

    def _record_error(self, error: Exception) -> None:
        api_error = error if isinstance(error, ApiError) else ApiError(0, type(error).__name__)
        if str(api_error) != str(self.last_error):
            log.warning("watching %s failed: %s", self.kind, api_error, exc_info=api_error is not error)
        self.last_error = api_error
        self.up_to_date.clear()
        if api_error.status != 429:  # Throttling is not an interruption, and must not cause more lists.
            self._resume_deadline = 0.0
        # The resourceVersion has expired (410), or is ahead of the server's (504).
        if api_error.status in (410, 504) or isinstance(api_error, HistoryError):
            self._resource_version = ""

    async def _list_objects(self) -> None:
        # By namespace. At 150,000 pods, sets of names would take 10 MB more than these references to stored objects.
        listed_objects: defaultdict[str, list[T | None]] = defaultdict(list)
        path, start_time = build_api_path(self.kind, self._list_options.namespace), time.monotonic()
        async for page in self._client.list_pages(path, self._list_options.to_query(self.kind), _PAGE_SIZE):
            self.last_error = None
            for item in page.items or ():
                await self._yield_to_event_loop()
                namespace, name = self._decode_and_store(item)
                listed_objects[namespace].append(self.store.get(namespace, name))
        for namespace in self.store.list_namespaces():
            await self._yield_to_event_loop()
            for key in self.store.list_keys_excluding(namespace, listed_objects.pop(namespace, ())):
                await self._yield_to_event_loop()
                self._store_and_notify(key, None)
        self._set_resource_version(page.metadata.resource_version)
        self._last_event, self._resume_deadline = None, time.monotonic() + WATCH_TIMEOUT_SECONDS
        self.synced.set()
        self.up_to_date.set()
        elapsed_seconds = time.monotonic() - start_time
        log.info("listed %d %s objects in %.2f s", self.store.count_objects(), self.kind, elapsed_seconds)

    async def _yield_to_event_loop(self) -> None:
        if time.monotonic() > self._next_yield_time:
            await asyncio.sleep(0)
            self._next_yield_time = time.monotonic() + _YIELD_INTERVAL_SECONDS

    async def _watch_objects(self) -> None:
        start_time = time.monotonic()
        expected_event = self._last_event if start_time > self._resume_deadline else None
        if start_time > self._resume_deadline:
            self.up_to_date.clear()
        async with self._open_watch(
            expected_event.preceding_version if expected_event else self._resource_version
        ) as lines:
            if expected_event:
                await expected_event.verify_replay(lines)
            elif time.monotonic() > self._resume_deadline:
                if self._last_event:
                    return  # The response was late, so the next attempt must replay the event.
                raise HistoryError("there is no event to replay")
            self._resume_deadline = 0.0
            # Even after a 200, the API server may reject the resourceVersion with an immediate ERROR event.
            loop = asyncio.get_running_loop()
            confirmation_timer = loop.call_later(_WATCH_CONFIRMATION_DELAY_SECONDS, self._mark_up_to_date)
            try:
                async for line in lines:
                    self._handle_watch_event(line)
            finally:
                confirmation_timer.cancel()
        # Only a watch that reached its timeout was not interrupted. The margin allows for clock drift.
        if time.monotonic() - start_time > 0.95 * WATCH_TIMEOUT_SECONDS:
            self._resume_deadline = start_time + WATCH_TIMEOUT_SECONDS + 2 * _WATCH_GRACE_PERIOD_SECONDS

    @contextlib.asynccontextmanager
    async def _open_watch(self, resource_version: str) -> AsyncIterator[AsyncIterator[bytes]]:
        """Yield an iterator over the encoded events after `resource_version`."""
        query = {
            **self._list_options.to_query(self.kind),
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": resource_version,
            "timeoutSeconds": WATCH_TIMEOUT_SECONDS,
        }
        client_timeout = aiohttp.ClientTimeout(
            connect=_WATCH_GRACE_PERIOD_SECONDS, sock_read=WATCH_TIMEOUT_SECONDS + _WATCH_GRACE_PERIOD_SECONDS
        )
        path = build_api_path(self.kind, self._list_options.namespace)
        async with (
            self._client.open_request(
                "GET", path, query, client_timeout=client_timeout, retry_on_throttle=False
            ) as response,
            contextlib.aclosing(iter_lines(response.content.iter_any())) as lines,
        ):
            yield lines

    def _mark_up_to_date(self) -> None:
        self.last_error = None
        self.up_to_date.set()
        self._version_advanced.set()

    def _handle_watch_event(self, line: bytes) -> None:
        event = decode_watch_event(line)
        metadata = _decode_generic_object(event.object).metadata
        if event.type == "DELETED":
            self._store_and_notify((metadata.namespace, metadata.name), None)
        elif event.type != "BOOKMARK":
            self._decode_and_store(event.object)
        if event.type != "BOOKMARK":
            self._last_event = LastEvent(self._resource_version, line)
        self._set_resource_version(metadata.resource_version)

    def _set_resource_version(self, resource_version: str) -> None:
        self._resource_version = resource_version
        self._version_advanced.set()

    def _decode_and_store(self, item: msgspec.Raw) -> ObjectKey:
        try:
            key, value = decode_and_transform(self.kind, item)
        except (msgspec.ValidationError, ValueError) as error:  # One invalid object must not fail the list or watch.
            metadata = _decode_generic_object(item).metadata
            log.warning("ignoring %s %s/%s: %s", self.kind, metadata.namespace, metadata.name, error)
            key, value = (metadata.namespace, metadata.name), None
        self._store_and_notify(key, value)
        return key

    def _store_and_notify(self, key: ObjectKey, value: T | None) -> None:
        if self.store.get(*key) == value:
            return
        old = self.store.put(key, value)
        for handler in self.handlers:
            try:
                handler(old, value)
            except Exception:  # The other handlers must still receive the event.
                log.exception("handling %s %s/%s failed", self.kind, *key)
