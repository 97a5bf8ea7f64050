"""Reserves the host IP that admission selected, so that no other replica allocates the same address and port."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace

from webhook.admission.decision import Decision
from webhook.admission.snapshot import Snapshot
from webhook.cluster.client import ApiError, ForbiddenError
from webhook.controllers.host_ips.allocator import ALLOCATOR_KINDS, HostPortAllocator
from webhook.controllers.manager import ControllerManager

log = logging.getLogger(__name__)

# A workload controller may observe a pod's deletion and create its replacement before Podwright's watch observes it.
_DENIAL_RETRY_DELAY_SECONDS = 0.2
_POLL_INTERVAL_SECONDS = 0.05


def is_allocator_unavailable(manager: ControllerManager) -> bool:
    """Return True if the allocator is not expected to sync soon, so that pods are admitted without a host IP."""
    context = manager.context
    is_unauthorized = HostPortAllocator in manager.unauthorized_controllers
    is_disconnected = any(map(context.cache.is_disconnected, ALLOCATOR_KINDS))
    return is_unauthorized or is_disconnected or not HostPortAllocator.is_needed(context)


async def wait_for_synced_allocator(manager: ControllerManager) -> HostPortAllocator | None:
    """Return the allocator once it is synced, or None if it is unavailable. A stale one must not allocate IPs."""
    while not is_allocator_unavailable(manager):
        if (allocator := manager.find_running_controller(HostPortAllocator)) and allocator.is_synced:
            return allocator
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
    return None


async def decide_with_reservation(
    manager: ControllerManager,
    snapshot: Snapshot,
    compute_decision: Callable[[Snapshot], Decision],
    deadline: float,
    *,
    dry_run: bool,
) -> Decision | None:
    """Recompute the decision until its host port reservation succeeds or it needs none.

    If the allocator is unavailable or RBAC forbids the reservation, return the decision for `snapshot`, which assigns
    no host IP. Return None if `deadline` (in `time.monotonic()` seconds) passes or another API error occurs.
    """
    try:
        async with asyncio.timeout(deadline - time.monotonic()):
            has_retried_denial = False
            while allocator := await wait_for_synced_allocator(manager):
                decision = compute_decision(replace(snapshot, host_port_usage=allocator.host_port_usage))
                if not decision.allowed and not has_retried_denial:
                    has_retried_denial = True
                    await asyncio.sleep(_DENIAL_RETRY_DELAY_SECONDS)
                elif (
                    decision.port_reservation is None
                    or dry_run
                    or await allocator.reserve_addresses(decision.port_reservation)
                ):
                    return decision
    except (ApiError, TimeoutError) as error:
        log.warning("cannot reserve a host port: %s", str(error) or "timed out")
        if not isinstance(error, ForbiddenError):
            return None
    return compute_decision(snapshot)
