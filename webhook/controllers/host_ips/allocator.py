"""Allocates host ports across replicas.

A reservation is a Lease that is named after its address, so the API server lets only one holder create it. Every
replica runs an allocator, which tracks these Leases and the pods on each node.
"""

import asyncio
import re
from contextlib import suppress

from msgspec import convert

from webhook.api.annotations import RESERVATION_KEY
from webhook.api.core import Lease
from webhook.api.kinds import build_type_meta
from webhook.api.meta import Manifest
from webhook.cluster.client import ApiClient, ConflictError
from webhook.cluster.informer import ListOptions
from webhook.cluster.leader_election import format_current_micro_time
from webhook.controllers.base import Controller, ControllerContext, WatchSpec
from webhook.controllers.owner_references import OwnedObjectClient
from webhook.install.names import APP_LABELS, APP_NAME
from webhook.install.parameters import FEATURE_HOST_IPS
from webhook.placement.host_port_usage import HostPortUsage, get_assigned_node
from webhook.placement.host_ports import HostPortAddress, HostPortReservation
from webhook.placement.records import PodRecord

ALLOCATOR_KINDS = ("Pod", "Lease")
# How long a reservation that this replica wrote or read is assumed, which is enough for the watch to deliver it.
_ASSUMED_RESERVATION_TTL_SECONDS = 2
_LEASE_NAME_PATTERN = re.compile(rf"{APP_NAME}-(tcp|udp|sctp)-([0-9]+)-(.+)")


def format_lease_name(address: HostPortAddress) -> str:
    """Format a name such as `podwright-tcp-80-10.0.0.1`. Names cannot contain colons, so IPv6 uses `x` instead."""
    return f"{APP_NAME}-{address.protocol.lower()}-{address.port}-{address.ip.replace(':', 'x')}"


def parse_lease_address(lease: Lease) -> HostPortAddress:
    """Return the address in the Lease's name, or an empty address if the name is not that of a reservation."""
    if not (match := _LEASE_NAME_PATTERN.fullmatch(lease.metadata.name)):
        return HostPortAddress("", "", 0)
    protocol, port, ip = match.groups()
    return HostPortAddress(ip.replace("x", ":"), protocol.upper(), int(port))


def build_reservation_list_options(namespace: str) -> ListOptions:
    return ListOptions(namespace, label_selector=RESERVATION_KEY)


async def release_reservation(client: ApiClient, lease: Lease) -> None:
    """Delete `lease`, unless it has changed since it was read, which means that it has a new holder."""
    with suppress(ConflictError):
        preconditions = {"resourceVersion": lease.metadata.resource_version}
        await client.delete("Lease", lease.metadata.name, lease.metadata.namespace, preconditions=preconditions)


class HostPortAllocator(Controller[str]):
    name = feature = FEATURE_HOST_IPS
    needs_lease = False

    def __init__(self, context: ControllerContext) -> None:
        super().__init__(context)
        self.host_port_usage = HostPortUsage()
        self._owner_references: list[Manifest] | None = None
        for pod in context.informers["Pod"].store:
            self._handle_pod_event(None, pod)
        for lease in context.informers["Lease"].store:
            self._handle_lease_event(None, lease)

    @classmethod
    def is_needed(cls, context: ControllerContext) -> bool:
        return bool(context.resolver.hosts.ips)

    def get_watches(self) -> list[WatchSpec]:
        return [
            WatchSpec("Pod", self._handle_pod_event),
            WatchSpec("Lease", self._handle_lease_event, build_reservation_list_options(self.context.namespace)),
        ]

    @property
    def is_synced(self) -> bool:
        return not any(map(self.context.informers.is_stale, ALLOCATOR_KINDS))

    async def reserve_addresses(self, reservation: HostPortReservation) -> bool:
        """Reserve all addresses or none, and return whether they were reserved.

        After a conflict, `host_port_usage` shows the other holder.
        """
        usage, holder = self.host_port_usage, reservation.holder
        new_addresses = [
            address
            for address in reservation.addresses
            if holder not in (usage.pending_reservations.get(address), usage.reservations.get(address))
        ]
        for address in new_addresses:
            self._assume_reservation(address, holder)
        # All replicas acquire addresses in the same order, so one of two conflicting reservations succeeds.
        acquired_leases: list[Lease] = []
        for address in new_addresses:
            if not (lease := await self._acquire_lease(address, holder)):
                break
            acquired_leases.append(lease)
        else:
            return True
        for address in new_addresses:
            self._clear_reservation(address, holder)
        for lease in acquired_leases:
            await release_reservation(self.client, lease)
        return False

    async def _acquire_lease(self, address: HostPortAddress, holder: str) -> Lease | None:
        """Return the Lease of `address` if `holder` now holds it, or None after a conflict."""
        name, namespace = format_lease_name(address), self.context.namespace
        if self._owner_references is None:
            self._owner_references = await OwnedObjectClient(self.client, namespace).fetch_owner_references()
        metadata = {"name": name, "namespace": namespace, "labels": APP_LABELS | {RESERVATION_KEY: ""}}
        spec = {"holderIdentity": holder, "acquireTime": format_current_micro_time()}
        manifest: Manifest = {
            **build_type_meta("Lease"),
            "metadata": metadata | {"ownerReferences": self._owner_references},
            "spec": spec,
        }
        # A cached Lease without a reservation belongs to a deleted pod, and has not been garbage-collected yet.
        is_reserved = address in self.host_port_usage.reservations
        orphaned_lease = None if is_reserved else self.context.informers["Lease"].store.get(namespace, name)
        if orphaned_lease:
            manifest["metadata"]["resourceVersion"] = orphaned_lease.metadata.resource_version
        try:
            return convert(await (self.client.replace if orphaned_lease else self.client.create)(manifest), Lease)
        except ConflictError:
            existing_lease = await self.client.get("Lease", name, namespace)
        if existing_lease is None:
            return None
        lease = convert(existing_lease, Lease)
        self._assume_reservation(address, lease.spec.holder_identity or "unknown")
        return lease if lease.spec.holder_identity == holder else None

    def _assume_reservation(self, address: HostPortAddress, holder: str) -> None:
        """Record the reservation ahead of its watch event, for _ASSUMED_RESERVATION_TTL_SECONDS."""
        holders = self.host_port_usage.pending_reservations
        holders[address] = holder
        asyncio.get_running_loop().call_later(
            _ASSUMED_RESERVATION_TTL_SECONDS, _remove_holder, holders, address, holder
        )

    def _clear_reservation(self, address: HostPortAddress, holder: str) -> None:
        for holders in (self.host_port_usage.reservations, self.host_port_usage.pending_reservations):
            _remove_holder(holders, address, holder)

    def _handle_lease_event(self, old: Lease | None, new: Lease | None) -> None:
        if new:
            self.host_port_usage.reservations[parse_lease_address(new)] = new.spec.holder_identity
        elif old:
            self._clear_reservation(parse_lease_address(old), old.spec.holder_identity)

    def _handle_pod_event(self, old: PodRecord | None, new: PodRecord | None) -> None:
        if old:
            self.host_port_usage.remove_pod(old)
        if new:
            self.host_port_usage.add_pod(new)
        elif old and (ports := old.host_ports):
            for address in ports.addresses:
                self._clear_reservation(address, ports.holder)
            if ports.holder and old.pending and old.pending.unschedulable_since:
                self.host_port_usage.record_scheduling_failure(ports.pod_group_key, get_assigned_node(old))


def _remove_holder(holders: dict[HostPortAddress, str], address: HostPortAddress, holder: str) -> None:
    if holders.get(address) == holder:
        del holders[address]
