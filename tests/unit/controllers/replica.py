"""Runs controllers with the real manager and informers against a FakeApiServer."""

import asyncio

import pytest
from prometheus_client import CollectorRegistry

from tests.support.fake_client import FakeApiClient
from tests.support.fake_clock import run_ready_tasks
from webhook.cluster.cache import SnapshotCache
from webhook.cluster.informer_factory import InformerFactory
from webhook.controllers.base import ControllerContext
from webhook.controllers.manager import ControllerManager
from webhook.controllers.metrics import ControllerMetrics
from webhook.policy.config import Config
from webhook.policy.resolver import PolicyResolver

INSTALL_NAMESPACE = "podwright"


class FakeReplica:
    """The controller manager of one replica. The test sets its config and its leadership."""

    def __init__(self, server, *controller_types, config=None, is_leader=True):
        self.client, self._registry = FakeApiClient(server), CollectorRegistry()
        informers = InformerFactory(self.client)
        self.context = ControllerContext(
            self.client,
            informers,
            SnapshotCache(self.client, informers),
            ControllerMetrics(self._registry),
            ca_bundle_watcher=None,
            resolver=_build_resolver(config),
            has_config=True,
            is_synced=True,
            is_leader=is_leader,
        )
        self.manager = ControllerManager(self.context, controller_types)

    async def start(self):
        self._task = asyncio.create_task(self.manager.run())
        await run_ready_tasks()
        return self

    async def cancel(self):
        self._task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await self._task

    async def set_config(self, config):
        self.context.resolver = _build_resolver(config)
        self.manager.handle_config_change()
        await run_ready_tasks()

    async def set_leadership(self, is_leader):
        self.context.is_leader = is_leader
        self.manager.notify_state_changed()
        await run_ready_tasks()

    def get_metric(self, name, **labels):
        return self._registry.get_sample_value(f"podwright_{name}", labels)


def _build_resolver(config):
    return PolicyResolver(Config.model_validate(config or {}), INSTALL_NAMESPACE)
