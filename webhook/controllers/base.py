"""The base class of controllers, and their shared context."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Generic, NamedTuple, TypeVar

from webhook.admission.snapshot import Snapshot
from webhook.api.core import WebhookConfiguration
from webhook.cluster.cache import SnapshotCache
from webhook.cluster.client import ApiClient
from webhook.cluster.informer import EventHandler, Informer, ListOptions
from webhook.cluster.informer_factory import InformerFactory
from webhook.cluster.work_queue import WorkQueue
from webhook.controllers.certificates.ca_bundle import CaBundleWatcher
from webhook.controllers.metrics import ControllerMetrics
from webhook.install.names import WEBHOOK_CONFIGURATION_NAMES
from webhook.placement.pod_index import PodIndex
from webhook.policy.resolver import NamespacePolicy, PolicyResolver

K = TypeVar("K", bound=Hashable)


class WatchSpec(NamedTuple):
    """A watch that the manager maintains while the controller runs."""

    kind: str
    handler: EventHandler
    list_options: ListOptions = ListOptions()


@dataclass
class ControllerContext:
    """Shared by all controllers of a replica.

    Notify the ControllerManager after changing `resolver`, `has_config`, `is_synced` or `is_leader`.
    """

    client: ApiClient
    informers: InformerFactory
    cache: SnapshotCache
    metrics: ControllerMetrics
    # None unless the certificates are self-managed.
    ca_bundle_watcher: CaBundleWatcher | None
    resolver: PolicyResolver
    # False while `resolver` has only the defaults, which must not revert the objects that a config created.
    has_config: bool = False
    # Whether the config is loaded and the cache has synced.
    is_synced: bool = False
    is_leader: bool = False

    @property
    def namespace(self) -> str:
        return self.resolver.install_namespace

    @property
    def snapshot(self) -> Snapshot:
        return self.cache.snapshot

    @cached_property
    def pod_index(self) -> PodIndex:
        """A controller that queries it must pass it every pod event, and clear it in `clear_shared_state`."""
        return PodIndex(self.informers["Pod"].store, self.snapshot.namespaces)

    def get_policy(self, namespace: str) -> NamespacePolicy:
        return self.resolver.get_policy(namespace, self.snapshot.namespaces)

    def find_webhook_configuration(self, kind: str) -> WebhookConfiguration | None:
        """Return Podwright's webhook configuration of `kind`, or None if it does not exist."""
        informer: Informer[WebhookConfiguration] = self.informers[kind]
        return informer.store.get("", WEBHOOK_CONFIGURATION_NAMES[kind])


class Controller(ABC, Generic[K]):
    """A reconcile loop over keys of type K. The manager creates an instance for each start, so it may hold state.

    Event handlers add keys to `queue`. The manager calls `reconcile` for each key, but only while all watches are up to
    date. If `reconcile` raises, the error is counted and the key is requeued with exponential backoff.
    """

    # Its name in the log and in metrics.
    name: ClassVar[str]
    # The feature whose permissions in `install/rbac.py` it needs, in addition to those of every installation.
    feature: ClassVar[str] = ""
    # Whether it runs only on the leader.
    needs_lease: ClassVar[bool] = True
    worker_count: ClassVar[int] = 1

    def __init__(self, context: ControllerContext) -> None:
        self.context, self.client = context, context.client
        self.queue: WorkQueue[K] = WorkQueue()

    @classmethod
    @abstractmethod
    def is_needed(cls, context: ControllerContext) -> bool:
        """Return whether the controller should run. It is re-evaluated whenever the manager is notified."""

    def get_watches(self) -> Iterable[WatchSpec]:
        return ()

    def list_keys(self) -> Iterable[K]:
        """Return all keys. They are queued at the start, and whenever the config changes."""
        return ()

    async def reconcile(self, key: K) -> None:
        """Take one step towards the desired state of `key`. To requeue it, add it to `queue` with a delay."""

    async def stop(self) -> None:
        """Clean up in the cluster when no longer needed, and on shutdown. Not called when the Lease is lost."""

    def clear_shared_state(self) -> None:
        """Reset state that outlives the instance, such as gauge values. Called last, however the controller ends."""

    def resync(self, *_event: object) -> None:
        """Queue all keys. This can also be used as an event handler."""
        for key in self.list_keys():
            self.queue.add(key)

    def build_webhook_configuration_watch(self, kind: str) -> WatchSpec:
        """Build a watch that resyncs when Podwright's webhook configuration of `kind` changes."""
        return WatchSpec(kind, self.resync, ListOptions(name=WEBHOOK_CONFIGURATION_NAMES[kind]))
