"""Releases unused reservations, and deletes pods that are unschedulable on their assigned node, to be recreated."""

import logging
import time
from collections.abc import Iterator
from datetime import UTC, datetime

from webhook.api.core import Lease
from webhook.api.meta import ObjectRef
from webhook.cluster.queries import list_pods_on_node
from webhook.controllers.base import Controller, ControllerContext, WatchSpec
from webhook.controllers.host_ips.allocator import (
    build_reservation_list_options,
    format_lease_name,
    parse_lease_address,
    release_reservation,
)
from webhook.install.parameters import FEATURE_HOST_IPS
from webhook.placement.host_ports import HostPortAddress
from webhook.placement.records import PodRecord

log = logging.getLogger(__name__)

# Between a reservation and the creation of its pod, only the other webhooks and one write to etcd take time.
UNUSED_RESERVATION_TTL_SECONDS = 15
UNSCHEDULABLE_TIMEOUT_SECONDS = 30


class ReservationGarbageCollector(Controller[ObjectRef]):
    """Reconciles references to Leases and to pods."""

    name, feature = f"{FEATURE_HOST_IPS} reaper", FEATURE_HOST_IPS

    def __init__(self, context: ControllerContext) -> None:
        super().__init__(context)
        self._pod_store, self._lease_store = (context.informers[kind].store for kind in ("Pod", "Lease"))
        # By Lease name: the pod that uses the reservation, and the holder whose pod was deleted.
        self._pods_by_lease: dict[str, PodRecord] = {}
        self._deleted_holders: dict[str, str] = {}
        # By Lease name: its resourceVersion, and since when that is unused. The time is local, as clocks may be skewed.
        self._unused_since: dict[str, tuple[str, float]] = {}
        for pod in self._pod_store:
            self._handle_pod_event(None, pod)

    @classmethod
    def is_needed(cls, context: ControllerContext) -> bool:
        return bool(context.resolver.hosts.ips)

    def get_watches(self) -> list[WatchSpec]:
        def handle_lease_event(old: Lease, new: Lease | None) -> None:
            self.queue.add(self._build_lease_key((new or old).metadata.name))

        return [
            WatchSpec("Pod", self._handle_pod_event),
            WatchSpec("Lease", handle_lease_event, build_reservation_list_options(self.context.namespace)),
        ]

    def list_keys(self) -> Iterator[ObjectRef]:
        return (self._build_lease_key(lease.metadata.name) for lease in self._lease_store)

    async def reconcile(self, key: ObjectRef) -> None:
        await (self._release_lease_if_unused(key) if key.kind == "Lease" else self._delete_pod_if_unschedulable(key))

    async def stop(self) -> None:
        """Release all reservations if `hosts.ips` was removed from the config."""
        if not self.is_needed(self.context):
            for lease in list(self._lease_store):
                await release_reservation(self.client, lease)

    def _build_lease_key(self, lease_name: str) -> ObjectRef:
        return ObjectRef("Lease", self.context.namespace, lease_name)

    def _handle_pod_event(self, old: PodRecord | None, new: PodRecord | None) -> None:
        if new and new.host_ports and new.host_ports.holder:
            self._pods_by_lease |= {format_lease_name(address): new for address in new.host_ports.addresses}
            if new.pending:
                self.queue.add(ObjectRef("Pod", new.namespace, new.name))
        elif old and old.host_ports and old.host_ports.holder:
            for name in map(format_lease_name, old.host_ports.addresses):
                if self._pods_by_lease.get(name) is old:
                    del self._pods_by_lease[name]
                if new is None:
                    self._deleted_holders[name] = old.host_ports.holder
                self.queue.add(self._build_lease_key(name))

    async def _release_lease_if_unused(self, key: ObjectRef) -> None:
        lease = self._lease_store.get(key.namespace, key.name)
        deleted_holder = self._deleted_holders.pop(key.name, None)
        observed_version, unused_since = self._unused_since.pop(key.name, ("", 0.0))
        if lease is None or key.name in self._pods_by_lease:
            return
        if observed_version != lease.metadata.resource_version:
            unused_since = time.monotonic()
        is_expired = time.monotonic() - unused_since >= UNUSED_RESERVATION_TTL_SECONDS
        if deleted_holder == lease.spec.holder_identity or (
            is_expired and not await self._is_address_in_use(parse_lease_address(lease))
        ):
            await release_reservation(self.client, lease)
        else:
            self._unused_since[key.name] = lease.metadata.resource_version, unused_since
            self.queue.add(key, delay_seconds=UNUSED_RESERVATION_TTL_SECONDS + 0.1)

    async def _is_address_in_use(self, address: HostPortAddress) -> bool:
        """Check with a direct read, in case the pod watch has stalled without an error."""
        if not (node := self.context.resolver.hosts.node_by_ip.get(address.ip)):
            return False
        pods = await list_pods_on_node(self.client, node)
        return any(pod.host_ports and address in pod.host_ports.addresses for pod in pods)

    async def _delete_pod_if_unschedulable(self, key: ObjectRef) -> None:
        pod: PodRecord | None = self._pod_store.get(key.namespace, key.name)
        if not pod or pod.deleting or not pod.template.owner or not self._is_pinned_by_webhook(pod):
            return
        if not pod.pending or not pod.pending.unschedulable_since or pod.pending.nominated_node:
            return
        unschedulable_seconds = (datetime.now(UTC) - pod.pending.unschedulable_since).total_seconds()
        if unschedulable_seconds < UNSCHEDULABLE_TIMEOUT_SECONDS:
            self.queue.add(key, delay_seconds=UNSCHEDULABLE_TIMEOUT_SECONDS - unschedulable_seconds)
            return
        # A pod with a newer resourceVersion may have been scheduled.
        preconditions = {"resourceVersion": pod.pending.resource_version}
        await self.client.delete("Pod", pod.name, pod.namespace, preconditions=preconditions)
        log.info("deleted pod %s/%s, which could not be scheduled on the node of its host IP", pod.namespace, pod.name)

    def _is_pinned_by_webhook(self, pod: PodRecord) -> bool:
        """Return whether the pod holds a reservation Lease. Annotations are not proof: clients can set them."""
        if not (ports := pod.host_ports) or not ports.is_ip_assigned:
            return False
        lease_names = map(format_lease_name, ports.addresses)
        leases = (self._lease_store.get(self.context.namespace, name) for name in lease_names)
        return any(lease and lease.spec.holder_identity == ports.holder for lease in leases)
