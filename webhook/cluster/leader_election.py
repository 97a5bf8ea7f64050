"""Leader election with a Lease. Only the leader runs the controllers that write."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from webhook.api.meta import Manifest
from webhook.cluster.client import ApiClient, ApiError, ConflictError
from webhook.cluster.resource_version import is_older_version

log = logging.getLogger(__name__)

LEASE_DURATION_SECONDS = 10
_RETRY_INTERVAL_SECONDS = 2
# The leader steps down this long after its last renewal, well before another replica may acquire the Lease.
_RENEW_DEADLINE_SECONDS = 7
_RELEASE_TIMEOUT_SECONDS = 1


def format_current_micro_time() -> str:
    """Format the current time as a Kubernetes MicroTime."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class LeaderElection:
    """One replica's candidacy for the Lease. `read_lease` must create the Lease if it does not exist.

    If the leader last renews at 0 s, it steps down at 7 s. A candidate that first observes that renewal at 1 s polls
    every 2 s, and acquires the Lease at 13 s: its first attempt more than 10 s after the observation.
    """

    def __init__(self, client: ApiClient, read_lease: Callable[[], Awaitable[Manifest]], identity: str) -> None:
        self._client, self._read_lease, self._identity = client, read_lease, identity
        # A Lease and when it was first observed. Expiry uses the local clock, since clocks may be skewed.
        self._observed_lease: Manifest = {}
        self._observed_time, self._restore_time = 0.0, -math.inf
        self._last_error_message = ""

    async def run(self, on_leadership_change: Callable[[bool], object]) -> None:
        """Run until cancelled, then release the Lease. Call `on_leadership_change` with whether this replica leads."""
        while True:
            renew_deadline = await self._acquire_lease()
            log.info("this replica now holds the Lease")
            on_leadership_change(True)
            try:
                await self._renew_until_lost(renew_deadline)
                log.warning("this replica lost the Lease")
            except asyncio.CancelledError:
                await self._release_lease()
                raise
            finally:
                on_leadership_change(False)

    async def _acquire_lease(self) -> float:
        """Poll until this replica holds the Lease, and return the renew deadline."""
        while True:
            # A response that arrives after the deadline is discarded: another replica may hold the Lease by then.
            if (renew_deadline := await self._try_acquire_or_renew()) and time.monotonic() < renew_deadline:
                return renew_deadline
            await asyncio.sleep(_RETRY_INTERVAL_SECONDS)

    async def _renew_until_lost(self, renew_deadline: float) -> None:
        with contextlib.suppress(TimeoutError):
            while True:
                async with asyncio.timeout(renew_deadline - time.monotonic()):
                    await asyncio.sleep(_RETRY_INTERVAL_SECONDS)
                    renew_deadline = await self._try_acquire_or_renew() or renew_deadline

    async def _try_acquire_or_renew(self) -> float | None:
        """Write this replica into the Lease. Return the new renew deadline, a monotonic time, or None on failure.

        The deadline starts before the request is sent, since other replicas may observe the write from then on.
        """
        renew_deadline = time.monotonic() + _RENEW_DEADLINE_SECONDS
        try:
            lease = await self._read_lease()
            if not self._can_acquire(lease):
                return None
            await self._client.replace(lease | {"spec": self._build_lease_spec()})
        except ConflictError:
            return None
        except ApiError as error:
            if str(error) != self._last_error_message:
                log.warning("cannot acquire or renew the Lease: %s", error)
            self._last_error_message = str(error)
            return None
        self._last_error_message = ""
        return renew_deadline

    def _can_acquire(self, lease: Manifest) -> bool:
        now = time.monotonic()
        # The whole object is compared, because resourceVersions repeat after an etcd restore.
        if lease != self._observed_lease:
            if self._observed_lease and is_older_version(
                lease["metadata"]["resourceVersion"], self._observed_lease["metadata"]["resourceVersion"]
            ):
                log.warning("the Lease has an older resourceVersion than before, so etcd was restored")
                self._restore_time = now
            self._observed_lease, self._observed_time = lease, now
        # A restored Lease does not name the replica that last led, and which may not have stepped down yet.
        if now - self._restore_time <= LEASE_DURATION_SECONDS:
            return False
        is_free_or_own = lease["spec"].get("holderIdentity", "") in ("", self._identity)
        return is_free_or_own or now - self._observed_time > LEASE_DURATION_SECONDS

    def _build_lease_spec(self) -> Manifest:
        return {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": LEASE_DURATION_SECONDS,
            "renewTime": format_current_micro_time(),
        }

    async def _release_lease(self) -> None:
        """Clear the holder, so that the next leader need not wait for the Lease to expire."""
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_RELEASE_TIMEOUT_SECONDS):
                lease = await self._read_lease()
                if lease["spec"].get("holderIdentity") == self._identity:
                    await self._client.replace(lease | {"spec": {}})
