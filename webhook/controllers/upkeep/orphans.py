"""Rolls back the moves that no leader is running: after a change of `upkeep.action`, an upgrade or an uninstall."""

import logging
from collections.abc import AsyncIterator
from contextlib import suppress

import msgspec

from webhook.api.annotations import MOVING_LABEL
from webhook.api.meta import ObjectRef
from webhook.cluster.client import ApiClient, ApiError, ForbiddenError, NotFoundError
from webhook.controllers.base import Controller, ControllerContext
from webhook.controllers.upkeep.standby import decode_pod, reattach_pod, remove_standby

log = logging.getLogger(__name__)


async def roll_back_orphaned_moves(client: ApiClient, *, include_standbys: bool = True) -> AsyncIterator[ObjectRef]:
    """Reattach every detached pod and remove every standby, and yield each pod once that is done.

    If a write fails, raise the first ApiError after all other pods have been tried.
    """
    errors = []
    for pod in map(msgspec.json.decode, await client.list_items("Pod", query={"labelSelector": MOVING_LABEL})):
        try:
            if decode_pod(pod).is_detached():
                await reattach_pod(client, pod)
            elif not (include_standbys and await remove_standby(client, pod)):
                continue
        except NotFoundError:
            continue
        except ApiError as error:
            errors.append(error)
        else:
            yield ObjectRef("Pod", pod["metadata"]["namespace"], pod["metadata"]["name"])
    if errors:
        raise errors[0]


class OrphanedMoveController(Controller[str]):
    """Runs when a replica becomes the leader, and after each config change."""

    name = "upkeep strays"

    @classmethod
    def is_needed(cls, context: ControllerContext) -> bool:
        return context.is_synced

    def list_keys(self) -> list[str]:
        return [MOVING_LABEL]

    async def reconcile(self, key: str) -> None:
        # While MoveController runs, only it can tell a standby of its own from an orphaned one.
        include_standbys = not self.context.resolver.allows_action_anywhere("move")
        # The permissions may have been removed together with the setting. `doctor` reports a pod that is left.
        with suppress(ForbiddenError):
            async for pod in roll_back_orphaned_moves(self.client, include_standbys=include_standbys):
                self.context.metrics.moves.labels("undone").inc()
                log.info("rolled back the unfinished move of %s", pod)
