"""Maintains the snapshot that admission reads, and handles its staleness.

A pod that is admitted without a mutation never gets it, while a denied pod is resubmitted by its controller. So the
cache serves the last known state during API server restarts, relists and slow reads, with two additions:

- It reads an object directly from the API server after a cache miss, and before Podwright denies a pod because of it.
- If reviews keep arriving for DISCONNECT_TIMEOUT_SECONDS while a watch fails, that kind is *disconnected*. It is then
  excluded from the snapshot if its stale objects could cause a denial.
"""

import asyncio
import contextlib
import logging
import time
from collections import ChainMap
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from webhook.admission.snapshot import STALE_SENSITIVE_KINDS, STATE_KINDS, Snapshot, StateObject
from webhook.api.limit_range import NamespaceLimitRanges
from webhook.api.meta import ObjectRef
from webhook.api.priority import PriorityClasses
from webhook.cluster.client import ApiClient, ApiError
from webhook.cluster.informer import ListOptions
from webhook.cluster.informer_factory import InformerFactory
from webhook.cluster.queries import discover_server_capabilities, fetch_by_ref
from webhook.cluster.work_queue import TokenBucket
from webhook.placement.records import REVISION_LABELS, WorkloadRecord

log = logging.getLogger(__name__)

DISCONNECT_TIMEOUT_SECONDS = 30
# The webhook's timeout is 3 s, which must cover all the reads of a review.
READ_TIMEOUT_SECONDS = 2.2
# How long later reviews reuse the result of a read, unless a watch event invalidates it first.
_READ_RESULT_TTL_SECONDS, _READ_FAILURE_TTL_SECONDS = 3, 1
_DISCOVERY_INTERVAL_SECONDS = 10
# The owners whose selector the spread rule needs. The pods of a ReplicaSet with a revision hash are selected by that.
_OWNER_LIST_OPTIONS = {
    "StatefulSet": ListOptions(),
    "ReplicationController": ListOptions(),
    "ReplicaSet": ListOptions(label_selector=",".join(f"!{label}" for label in REVISION_LABELS)),
}
# No watch event would invalidate a read of these kinds, so only the reviews that awaited it use its result.
_UNWATCHED_KINDS = ("Pod", "PersistentVolumeClaim")
# One review can read many objects of these kinds. They have a separate rate limit, so they cannot block other reads.
_BULK_KINDS = (*_UNWATCHED_KINDS, "PersistentVolume")
_NO_RESULT = object()


class SnapshotCache:
    def __init__(self, client: ApiClient, informers: InformerFactory) -> None:
        self.snapshot = Snapshot(host_port_usage=None)
        self.disconnected_kinds: frozenset[str] = frozenset()
        self._client, self._informers = client, informers
        self._discovery_done = asyncio.Event()
        # By kind, when the first review arrived after its watch failed.
        self._first_review_times: dict[str, float] = {}
        self._read_futures: dict[ObjectRef, asyncio.Future[Any]] = {}
        self._read_tasks: set[asyncio.Task[None]] = set()
        # A miss determines a pod's values permanently. The read before a denial is only a second check.
        self._miss_rate_limiter, self._denial_rate_limiter = TokenBucket(100, burst=200), TokenBucket(1, burst=10)
        self._bulk_rate_limiter = TokenBucket(100, burst=200)

    async def run(self) -> None:
        """Watch the cached kinds, and repeat API discovery and the check for an etcd restore, until cancelled."""
        with contextlib.ExitStack() as watches:
            for kind in STATE_KINDS:
                watches.enter_context(self._informers.watch(kind, ListOptions(), self._handle_state_event))
            for kind, list_options in _OWNER_LIST_OPTIONS.items():
                watches.enter_context(self._informers.watch(kind, list_options, self._handle_owner_event))
            while True:
                try:
                    await discover_server_capabilities(self._client, self.snapshot)
                    self._discovery_done.set()
                    await self._informers.relist_if_restored("PriorityClass")
                except Exception as error:
                    log.debug("discovery failed: %s", error)  # The informers have logged the cause.
                self._clear_recovered_kinds()
                await asyncio.sleep(_DISCOVERY_INTERVAL_SECONDS if self._discovery_done.is_set() else 1)

    async def wait_for_sync(self) -> None:
        """Wait for discovery and the first list of each of STATE_KINDS. Owners are read directly on a miss."""
        await self._discovery_done.wait()
        for kind in STATE_KINDS:
            await self._informers[kind].synced.wait()

    def is_disconnected(self, kind: str) -> bool:
        return kind in self.disconnected_kinds and self._informers[kind].last_error is not None

    async def get_review_snapshot(self, *, exclude_disconnected: bool = True) -> Snapshot:
        """Return the snapshot for one review, without the disconnected kinds if `exclude_disconnected` is set.

        Call it for every review: a review proves that the API server is up, so failing watches are retried early.
        """
        failing_informers = self._informers.get_failing_informers()
        if not failing_informers and not self._first_review_times:
            return self.snapshot
        self._clear_recovered_kinds()
        now = time.monotonic()
        for informer in failing_informers:
            informer.request_retry()
            self._first_review_times.setdefault(informer.kind, now)
        timed_out_kinds = {
            kind
            for kind, start_time in self._first_review_times.items()
            if now - start_time > DISCONNECT_TIMEOUT_SECONDS
        }
        if newly_timed_out_kinds := timed_out_kinds - self.disconnected_kinds:
            # The API server may have been down since the first review, so wait for one more retry of the watches.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(READ_TIMEOUT_SECONDS / 2):
                    for kind in newly_timed_out_kinds & STALE_SENSITIVE_KINDS.keys():
                        await self._informers[kind].up_to_date.wait()
            self._mark_disconnected({kind for kind in newly_timed_out_kinds if self._informers[kind].last_error})
        if exclude_disconnected and self.disconnected_kinds:
            return self.snapshot.copy_without_kinds(*self.disconnected_kinds)
        return self.snapshot

    async def fetch_missing_objects(self, snapshot: Snapshot, refs: Iterable[ObjectRef], deadline: float) -> Snapshot:
        """Return a copy of `snapshot` with the cache misses `refs`, if they can be read by the monotonic `deadline`."""
        return await self._read_into_snapshot(snapshot, refs, deadline, self._miss_rate_limiter)

    async def refresh_before_denial(self, snapshot: Snapshot, refs: Iterable[ObjectRef], deadline: float) -> Snapshot:
        """Return a copy of `snapshot` with `refs` reread. A read that misses `deadline` leaves the cached value."""
        return await self._read_into_snapshot(snapshot, refs, deadline, self._denial_rate_limiter)

    async def _read_into_snapshot(
        self, snapshot: Snapshot, refs: Iterable[ObjectRef], deadline: float, rate_limiter: TokenBucket
    ) -> Snapshot:
        """Read `refs` into a copy of `snapshot`. A read that fails, times out or is rate-limited changes nothing.

        Results are never written to the shared snapshot, where they could overwrite a newer watch event.
        """
        futures_by_ref = {
            ref: self._read_futures.get(ref) or self._start_read(ref)
            for ref in refs
            if self._can_read(ref, rate_limiter)
        }
        if pending_futures := [future for future in futures_by_ref.values() if not future.done()]:
            await asyncio.wait(pending_futures, timeout=deadline - time.monotonic())
        for ref, future in futures_by_ref.items():
            if future.done() and future.result() is not _NO_RESULT:
                snapshot = _apply_read_result(snapshot, ref, future.result())
        return snapshot

    def _can_read(self, ref: ObjectRef, rate_limiter: TokenBucket) -> bool:
        if ref.kind in _BULK_KINDS:
            rate_limiter = self._bulk_rate_limiter
        return ref in self._read_futures or (not self.is_disconnected(ref.kind) and rate_limiter.try_acquire())

    def _start_read(self, ref: ObjectRef) -> asyncio.Future[Any]:
        future = self._read_futures[ref] = asyncio.get_running_loop().create_future()
        task = asyncio.create_task(self._run_read(ref, future))
        self._read_tasks.add(task)
        task.add_done_callback(self._read_tasks.discard)
        return future

    async def _run_read(self, ref: ObjectRef, future: asyncio.Future[Any]) -> None:
        result = _NO_RESULT
        try:
            async with asyncio.timeout(READ_TIMEOUT_SECONDS):
                result = await fetch_by_ref(self._client, ref)
        except Exception as error:
            cause = error if isinstance(error, ApiError) else type(error).__name__
            log.warning("reading %s failed: %s", ref, cause)
        if not future.done():
            future.set_result(result)
        if ref.kind not in _UNWATCHED_KINDS:
            await asyncio.sleep(_READ_FAILURE_TTL_SECONDS if result is _NO_RESULT else _READ_RESULT_TTL_SECONDS)
        if self._read_futures.get(ref) is future:
            del self._read_futures[ref]

    def _invalidate_read(self, ref: ObjectRef) -> None:
        """Discard the read of `ref` and wake its waiters. After a watch event, the cache is at least as recent."""
        if (future := self._read_futures.pop(ref, None)) and not future.done():
            future.set_result(_NO_RESULT)

    def _handle_state_event(self, old: StateObject, new: StateObject | None) -> None:
        if new:
            self.snapshot.put_object(new)
        else:
            self.snapshot.remove_object(old)
        if self._read_futures:
            changed_object = new or old
            kind, metadata = type(changed_object).__name__, changed_object.metadata
            self._invalidate_read(ObjectRef(kind, metadata.namespace, metadata.name if kind == "Namespace" else ""))

    def _handle_owner_event(self, old: WorkloadRecord, new: WorkloadRecord | None) -> None:
        if new and new.selector:
            self.snapshot.objects[new.ref] = new
            self._invalidate_read(new.ref)
        else:
            self.snapshot.objects.pop((new or old).ref, None)

    def _mark_disconnected(self, kinds: set[str]) -> None:
        for kind in kinds - self.disconnected_kinds:
            log.error(
                "the %s watch is disconnected: it has been failing for more than %d s while reviews arrive",
                kind,
                DISCONNECT_TIMEOUT_SECONDS,
            )
        self.disconnected_kinds |= kinds

    def _clear_recovered_kinds(self) -> None:
        for kind in [kind for kind in self._first_review_times if not self._informers.is_stale(kind)]:
            del self._first_review_times[kind]
            self.disconnected_kinds -= {kind}


def _apply_read_result(snapshot: Snapshot, ref: ObjectRef, result: Any) -> Snapshot:
    match ref.kind:
        case "PriorityClass":
            return replace(snapshot, priority_classes=PriorityClasses(result))
        case "LimitRange":
            return replace(snapshot, limit_ranges={ref.namespace: NamespaceLimitRanges.from_ranges(result)})
        case "Namespace":
            return replace(snapshot, namespaces={ref.name: result.metadata.labels}) if result else snapshot
    return replace(snapshot, objects=ChainMap({ref: result}, snapshot.objects))
