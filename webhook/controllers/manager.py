"""Starts and stops controllers according to the config and leadership, and isolates admission from their failures."""

import asyncio
import contextlib
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar, cast

from webhook.cluster.access_review import find_missing_permissions
from webhook.cluster.client import ApiError, ConflictError
from webhook.cluster.informer import Informer, ListOptions
from webhook.cluster.work_queue import ExponentialBackoff
from webhook.controllers.base import Controller, ControllerContext
from webhook.install.rbac import SERVER_PERMISSIONS

log = logging.getLogger(__name__)

C = TypeVar("C", bound=Controller[Any])

_RECONCILE_BACKOFF = ExponentialBackoff(base_seconds=0.2, max_seconds=30)
_PERMISSION_CHECK_INTERVAL_SECONDS = 5
# An upgrade may apply the config before the RBAC rules, so missing permissions are an error only after this long.
_PERMISSION_GRACE_PERIOD_SECONDS = 4
_STOP_TIMEOUT_SECONDS = 4


class ControllerManager:
    """Runs each controller while it is needed, has its permissions and, if it needs the Lease, this replica leads."""

    def __init__(self, context: ControllerContext, controller_types: Iterable[type[Controller[Any]]]) -> None:
        self.context = context
        # The needed controllers that are missing RBAC permissions, and the monotonic time at which to log that.
        self.unauthorized_controllers: dict[type[Controller[Any]], float] = {}
        self._running_controllers: dict[type[Controller[Any]], Controller[Any]] = {}
        self._controller_types = list(controller_types)
        self._is_releasing_leadership = False
        self._yield_lock = asyncio.Lock()
        self._state_changed = asyncio.Event()
        for controller_type in self._controller_types:
            context.metrics.errors.labels(controller_type.name)
            context.metrics.missing_permissions.labels(controller_type.name).set_function(
                partial(self.unauthorized_controllers.__contains__, controller_type)
            )
            context.metrics.queue_length.labels(controller_type.name).set_function(
                partial(self._get_queue_length, controller_type)
            )

    async def run(self) -> None:
        """Supervise all controllers until cancelled."""
        # PlaceholderController.is_needed also depends on whether its PriorityClass exists.
        with self.context.informers.watch("PriorityClass", ListOptions(), self.notify_state_changed):
            await asyncio.gather(*map(self._supervise_controller, self._controller_types))

    def find_running_controller(self, controller_type: type[C]) -> C | None:
        return cast("C | None", self._running_controllers.get(controller_type))

    def notify_state_changed(self, *_event: object) -> None:
        """Re-evaluate which controllers should run. This can also be used as an event handler."""
        self._state_changed.set()
        self._state_changed = asyncio.Event()

    def handle_config_change(self) -> None:
        """Re-evaluate which controllers should run, and resync those that are running."""
        self.notify_state_changed()
        for controller in self._running_controllers.values():
            controller.resync()

    async def stop_leader_controllers(self) -> None:
        """Stop the controllers that need the Lease. Call it before releasing the Lease, so that they can clean up."""
        self._is_releasing_leadership = True
        self.notify_state_changed()
        await self._wait_until(
            lambda: not any(controller_type.needs_lease for controller_type in self._running_controllers)
        )

    async def _supervise_controller(self, controller_type: type[Controller[Any]]) -> None:
        while True:
            await self._wait_until(lambda: self._should_run(controller_type))
            try:
                if await self._check_permissions(controller_type):
                    await self._run_controller(controller_type(self.context))
                    continue
            except Exception as error:
                self._record_error(controller_type, "", error)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._state_changed.wait(), _PERMISSION_CHECK_INTERVAL_SECONDS)
            if not self._should_run(controller_type):
                self.unauthorized_controllers.pop(controller_type, None)

    def _should_run(self, controller_type: type[Controller[Any]]) -> bool:
        is_active_leader = self.context.is_leader and not self._is_releasing_leadership
        return (is_active_leader or not controller_type.needs_lease) and controller_type.is_needed(self.context)

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._state_changed.wait()

    async def _check_permissions(self, controller_type: type[Controller[Any]]) -> bool:
        """Return whether the permissions of the controller's feature are granted. Log a lasting failure and its end."""
        rules = [
            permission.to_scoped_rule(self.context.namespace)
            for permission in SERVER_PERMISSIONS
            if controller_type.feature and permission.feature == controller_type.feature
        ]
        if not (missing_permissions := await find_missing_permissions(self.context.client, rules)):
            if self.unauthorized_controllers.pop(controller_type, None) is not None:
                log.info("controller %s now has its RBAC permissions", controller_type.name)
        elif controller_type not in self.unauthorized_controllers:
            self.unauthorized_controllers[controller_type] = time.monotonic() + _PERMISSION_GRACE_PERIOD_SECONDS
            log.info("controller %s is waiting for RBAC permissions", controller_type.name)
        elif time.monotonic() >= self.unauthorized_controllers[controller_type]:
            self.unauthorized_controllers[controller_type] = math.inf
            log.error(
                "controller %s is disabled: missing RBAC permissions: %s; "
                "run `helm upgrade` with this config, or apply the output of `podwright manifests --config FILE`",
                controller_type.name,
                "; ".join(missing_permissions),
            )
        return not missing_permissions

    async def _run_controller(self, controller: Controller[Any]) -> None:
        """Run the controller's watches and workers until it should stop."""
        controller_type = type(controller)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.notify_state_changed)
            cleanup.callback(controller.clear_shared_state)
            cleanup.callback(controller.queue.close)
            informers = [
                cleanup.enter_context(self.context.informers.watch(watch.kind, watch.list_options, watch.handler))
                for watch in controller.get_watches()
            ]
            self._running_controllers[controller_type] = controller
            cleanup.callback(self._running_controllers.pop, controller_type)
            controller.resync()
            async with asyncio.TaskGroup() as tasks:
                failure_counts: Counter[Any] = Counter()
                workers = [
                    tasks.create_task(self._run_worker(controller, informers, failure_counts))
                    for _ in range(controller_type.worker_count)
                ]
                await self._wait_until(lambda: not self._should_run(controller_type))
                for worker in workers:
                    worker.cancel()
            if self.context.is_leader or not controller_type.needs_lease:
                await asyncio.wait_for(controller.stop(), _STOP_TIMEOUT_SECONDS)

    async def _run_worker(
        self, controller: Controller[Any], informers: list[Informer[Any]], failure_counts: Counter[Any]
    ) -> None:
        queue = controller.queue
        while True:
            key = await queue.get()
            try:
                while stale_informers := [informer for informer in informers if not informer.up_to_date.is_set()]:
                    await stale_informers[0].up_to_date.wait()
                await controller.reconcile(key)
                failure_counts.pop(key, None)
            except Exception as error:
                # A conflict is not an error: another client wrote first.
                if not isinstance(error, ConflictError):
                    self._record_error(type(controller), key, error)
                failure_counts[key] += 1
                queue.add(key, delay_seconds=_RECONCILE_BACKOFF.compute_delay(failure_counts[key]))
            finally:
                queue.done(key)
            # Yield to reviews between keys. The lock lets only one busy worker proceed in each event loop iteration.
            async with self._yield_lock:
                await asyncio.sleep(0)

    def _record_error(self, controller_type: type[Controller[Any]], key: object, error: Exception) -> None:
        self.context.metrics.errors.labels(controller_type.name).inc()
        # Only an ApiError's message is logged inline. That of another exception may contain data from a pod.
        is_api_error = isinstance(error, ApiError)
        key_suffix = f" on {key}" if key else ""
        message = error if is_api_error else "internal error"
        log.warning("%s failed%s: %s", controller_type.name, key_suffix, message, exc_info=not is_api_error)

    def _get_queue_length(self, controller_type: type[Controller[Any]]) -> int:
        controller = self._running_controllers.get(controller_type)
        return len(controller.queue) if controller else 0
