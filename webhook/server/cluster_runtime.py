"""The server components that need a cluster: the snapshot cache, the controllers and leader election."""

import asyncio
import contextlib
from functools import partial

from webhook.admission.checks.config import check_missing_default_classes
from webhook.admission.snapshot import STATE_KINDS
from webhook.cluster.cache import SnapshotCache
from webhook.cluster.client import ApiClient
from webhook.cluster.informer import ListOptions
from webhook.cluster.informer_factory import InformerFactory
from webhook.cluster.leader_election import LeaderElection
from webhook.controllers.admission_policy import AdmissionPolicyController
from webhook.controllers.base import ControllerContext
from webhook.controllers.certificates.ca_bundle import CaBundleWatcher
from webhook.controllers.certificates.controller import CertificateController
from webhook.controllers.host_ips.allocator import HostPortAllocator
from webhook.controllers.host_ips.garbage_collector import ReservationGarbageCollector
from webhook.controllers.host_limits import PlaceholderController
from webhook.controllers.manager import ControllerManager
from webhook.controllers.metrics import ControllerMetrics
from webhook.controllers.owner_references import OwnedObjectClient
from webhook.controllers.upkeep.move import MoveController
from webhook.controllers.upkeep.order import OrderController
from webhook.controllers.upkeep.orphans import OrphanedMoveController
from webhook.controllers.upkeep.report import ReportController
from webhook.install.names import APP_NAME, WEBHOOK_CONFIGURATION_NAMES
from webhook.placement.workloads import WORKLOAD_KINDS
from webhook.server.config_watcher import ConfigWatcher
from webhook.server.host_port_reservation import wait_for_synced_allocator
from webhook.server.metrics import ServerMetrics

CONTROLLERS = (
    CertificateController,
    AdmissionPolicyController,
    PlaceholderController,
    HostPortAllocator,
    ReservationGarbageCollector,
    ReportController,
    OrderController,
    MoveController,
    OrphanedMoveController,
)
_WATCHED_KINDS = (*STATE_KINDS, *WORKLOAD_KINDS, *WEBHOOK_CONFIGURATION_NAMES, "ConfigMap", "Secret", "Pod", "Lease")
# Readiness waits at most this long for the `hosts.ips` allocator to sync, since only pods with host ports need it.
_ALLOCATOR_SYNC_TIMEOUT_SECONDS = 60


class ClusterRuntime:
    def __init__(
        self, client: ApiClient, config_watcher: ConfigWatcher, metrics: ServerMetrics, *, self_managed: bool
    ) -> None:
        """Create the components. With `self_managed`, Podwright also issues its own serving certificate."""
        self._client, self._config_watcher = client, config_watcher
        self.informers = informers = InformerFactory(client)
        self.ca_bundle_watcher = (
            CaBundleWatcher(informers, config_watcher.resolver.install_namespace) if self_managed else None
        )
        self._cache = SnapshotCache(client, informers)
        self._context = ControllerContext(
            client,
            informers,
            self._cache,
            ControllerMetrics(metrics.registry),
            self.ca_bundle_watcher,
            config_watcher.resolver,
        )
        self.manager = ControllerManager(self._context, CONTROLLERS)
        config_watcher.on_change = self._handle_config_change
        self._handle_config_change()
        self._register_gauges(metrics)

    async def run(self) -> None:
        with contextlib.ExitStack() as watches:
            for kind, name in WEBHOOK_CONFIGURATION_NAMES.items():
                watches.enter_context(self.informers.watch(kind, ListOptions(name=name), lambda *_: None))
            if self.ca_bundle_watcher:
                watches.enter_context(self.ca_bundle_watcher.watch_objects())
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._cache.run())
                tasks.create_task(self.manager.run())

    async def run_leader_election(self, identity: str) -> None:
        owned_objects = OwnedObjectClient(self._client, self._context.namespace)
        election = LeaderElection(self._client, partial(owned_objects.get_or_create, "Lease", APP_NAME), identity)
        await election.run(self._handle_leadership_change)

    async def wait_for_sync(self) -> None:
        """Wait for the cache and the host port allocator to sync. The config must be ready before this is called."""
        await self._cache.wait_for_sync()
        self._context.is_synced = True
        self.manager.notify_state_changed()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(wait_for_synced_allocator(self.manager), _ALLOCATOR_SYNC_TIMEOUT_SECONDS)

    def _handle_config_change(self) -> None:
        self._context.resolver = self._config_watcher.resolver
        self._context.has_config = self._config_watcher.has_config
        self.manager.handle_config_change()

    def _handle_leadership_change(self, is_leader: bool) -> None:
        self._context.is_leader = is_leader
        self.manager.notify_state_changed()

    def _register_gauges(self, metrics: ServerMetrics) -> None:
        context = self._context
        metrics.create_gauge("leader", "1 on the replica that holds the Lease.").set_function(lambda: context.is_leader)
        stale = metrics.create_gauge("cache_stale", "1 while the cache of a kind may be stale.", "kind")
        disconnected = metrics.create_gauge(
            "cache_cut_off", "1 while reviews arrive, but a watch cannot be restored.", "kind"
        )
        for kind in _WATCHED_KINDS:
            stale.labels(kind).set_function(partial(self.informers.is_stale, kind))
            disconnected.labels(kind).set_function(partial(self._cache.is_disconnected, kind))
        registered = metrics.create_gauge("registered", "0 while a webhook configuration is missing.", "kind")
        for kind in WEBHOOK_CONFIGURATION_NAMES:
            registered.labels(kind).set_function(partial(self._has_webhook_configuration, kind))
        missing_classes = metrics.create_gauge(
            "default_classes_missing", "Number of priority.default settings whose PriorityClass does not exist."
        )
        missing_classes.set_function(self._count_missing_default_classes)

    def _has_webhook_configuration(self, kind: str) -> bool:
        return self._context.find_webhook_configuration(kind) is not None or not self.informers[kind].synced.is_set()

    def _count_missing_default_classes(self) -> int:
        priority_classes = self._context.snapshot.priority_classes
        if not priority_classes or not self._context.is_synced:
            return 0
        return len(check_missing_default_classes(self._context.resolver, priority_classes))
