"""Host port reservations within one replica and across replicas, in virtual time."""

import asyncio

import msgspec
import pytest

from tests.support.fake_clock import advance_to, run_ready_tasks, use_fake_clock
from tests.unit.controllers.host_ips.builders import (
    CONFIG,
    HTTP_ADDRESS,
    HTTPS_ADDRESS,
    IP,
    NODE,
    build_lease,
    build_scheduled_pod,
    build_unschedulable_pod,
    get_lease_holders,
)
from tests.unit.controllers.replica import INSTALL_NAMESPACE, FakeReplica
from webhook.api.core import Lease
from webhook.api.pod import ContainerPort
from webhook.cluster.client import ApiError
from webhook.controllers.host_ips.allocator import HostPortAllocator, parse_lease_address
from webhook.placement.host_ports import HostPortAddress, HostPortReservation
from webhook.sandbox.builders import build_manifest


async def start_allocator(server):
    replica = await FakeReplica(server, HostPortAllocator, config=CONFIG, is_leader=False).start()
    return replica.manager.find_running_controller(HostPortAllocator)


async def reserve_addresses(allocator, holder, *addresses):
    return await allocator.reserve_addresses(HostPortReservation(holder, addresses))


def is_port_free(allocator, port, holder="another-holder"):
    return allocator.host_port_usage.find_free_ips(NODE, [IP], [ContainerPort(host_port=port)], holder) == [IP]


@pytest.mark.parametrize(
    ("address", "expected_name"),
    [(HTTP_ADDRESS, "podwright-tcp-80-10.0.0.1"), (HostPortAddress("fd00::1", "UDP", 53), "podwright-udp-53-fd00xx1")],
)
def test_lease_name_encodes_address(address, expected_name):
    lease = msgspec.convert(build_lease("a", address), Lease)
    assert (lease.metadata.name, parse_lease_address(lease)) == (expected_name, address)


@use_fake_clock
async def test_reservation_creates_owned_leases_that_other_replicas_observe(server):
    service_account = build_manifest("ServiceAccount", "podwright", INSTALL_NAMESPACE)
    service_account["metadata"]["uid"] = "1234"
    server.put_object(service_account)
    allocator, other_allocator = await start_allocator(server), await start_allocator(server)
    assert await reserve_addresses(allocator, "a", HTTP_ADDRESS, HTTPS_ADDRESS)
    assert get_lease_holders(server) == {80: "a", 443: "a"}
    assert [lease["metadata"]["ownerReferences"][0]["uid"] for lease in server.list_objects("Lease")] == ["1234"] * 2
    await advance_to(10)
    assert [is_port_free(other_allocator, port) for port in (80, 443, 8080)] == [False, False, True]
    assert is_port_free(other_allocator, 80, holder="a")


@use_fake_clock
async def test_exactly_one_concurrent_reservation_succeeds(server):
    allocators = {holder: await start_allocator(server) for holder in "abc"}
    results = await asyncio.gather(
        *(reserve_addresses(allocator, holder, HTTP_ADDRESS, HTTPS_ADDRESS) for holder, allocator in allocators.items())
    )
    [holder] = [holder for holder, is_reserved in zip(allocators, results, strict=True) if is_reserved]
    assert get_lease_holders(server) == {80: holder, 443: holder}


@use_fake_clock
async def test_reservation_rolls_back_and_records_other_holder_when_one_address_conflicts(server):
    allocator = await start_allocator(server)
    allocator.client.pause_watch("Lease")
    server.put_object(build_lease("b", HTTPS_ADDRESS))
    assert not await reserve_addresses(allocator, "a", HTTP_ADDRESS, HTTPS_ADDRESS)
    assert get_lease_holders(server) == {443: "b"}
    assert is_port_free(allocator, 80)
    assert not is_port_free(allocator, 443, holder="a")


@use_fake_clock
async def test_reservation_does_not_overwrite_cached_lease_of_another_holder(server):
    server.put_object(build_lease("b"))
    assert not await reserve_addresses(await start_allocator(server), "a", HTTP_ADDRESS)
    assert get_lease_holders(server) == {80: "b"}


@use_fake_clock
async def test_reservation_fails_when_conflicting_lease_is_deleted_before_it_is_read(server):
    allocator = await start_allocator(server)
    allocator.client.request_delays["get", "Lease"] = 1
    lease = server.put_object(build_lease("b"))
    asyncio.get_running_loop().call_later(0.5, server.delete_object, lease)
    assert not await reserve_addresses(allocator, "a", HTTP_ADDRESS)
    assert is_port_free(allocator, 80)


@use_fake_clock
async def test_reservation_is_idempotent_for_same_holder(server):
    allocator, lagging_allocator = await start_allocator(server), await start_allocator(server)
    lagging_allocator.client.pause_watch("Lease")
    for elapsed_seconds in (0.5, 1, 10):
        await advance_to(elapsed_seconds)
        assert await reserve_addresses(allocator, "a", HTTP_ADDRESS)
    assert allocator.client.count_requests("create", "Lease") == 1
    assert await reserve_addresses(lagging_allocator, "a", HTTP_ADDRESS)


@use_fake_clock
async def test_address_is_unavailable_while_lease_creation_is_in_progress(server):
    allocator = await start_allocator(server)
    allocator.client.request_delays["create", "Lease"] = 1
    reservation_task = asyncio.create_task(reserve_addresses(allocator, "a", HTTP_ADDRESS))
    await advance_to(0.5)
    assert (get_lease_holders(server), is_port_free(allocator, 80)) == ({}, False)
    assert await reservation_task


@use_fake_clock
async def test_assumed_reservation_expires_when_lease_creation_fails(server):
    allocator = await start_allocator(server)
    allocator.client.inject_error("create", "Lease", ApiError(0, "timed out"))
    with pytest.raises(ApiError, match="timed out"):
        await reserve_addresses(allocator, "a", HTTP_ADDRESS)
    await advance_to(1.9)
    assert not is_port_free(allocator, 80)
    await advance_to(2.1)
    assert is_port_free(allocator, 80)


@use_fake_clock
async def test_address_is_freed_when_lease_is_deleted(server):
    allocator = await start_allocator(server)
    assert await reserve_addresses(allocator, "a", HTTP_ADDRESS)
    server.delete_object(build_lease("a"))
    await run_ready_tasks()
    assert is_port_free(allocator, 80)


@use_fake_clock
async def test_exactly_one_reservation_takes_over_lease_of_deleted_pod(server):
    server.put_object(build_lease("old"))
    pod = server.put_object(build_scheduled_pod("old"))
    allocators = {holder: await start_allocator(server) for holder in "ab"}
    assert not is_port_free(allocators["a"], 80, holder="old")
    server.delete_object(pod)
    await run_ready_tasks()
    assert is_port_free(allocators["a"], 80)
    results = await asyncio.gather(
        *(reserve_addresses(allocator, holder, HTTP_ADDRESS) for holder, allocator in allocators.items())
    )
    assert (results, get_lease_holders(server)) == ([True, False], {80: "a"})


@use_fake_clock
async def test_pod_deletion_does_not_free_reservation_of_another_holder(server):
    server.put_object(build_lease("new"))
    pod = server.put_object(build_scheduled_pod("old"))
    allocator = await start_allocator(server)
    server.delete_object(pod)
    await run_ready_tasks()
    assert not is_port_free(allocator, 80)


@pytest.mark.parametrize(("build_pod", "expected_sequence"), [(build_unschedulable_pod, 1), (build_scheduled_pod, 0)])
@use_fake_clock
async def test_pod_deletion_records_scheduling_failure_only_when_unschedulable(server, build_pod, expected_sequence):
    pod = server.put_object(build_pod("a"))
    allocator = await start_allocator(server)
    server.delete_object(pod)
    await run_ready_tasks()
    assert allocator.host_port_usage.get_last_failure_sequence("shop/web-", NODE) == expected_sequence


@use_fake_clock
async def test_allocator_loads_objects_that_informers_have_already_cached(server):
    server.put_object(build_scheduled_pod("a"))
    server.put_object(build_lease("b", HTTPS_ADDRESS))
    new_allocator = HostPortAllocator((await start_allocator(server)).context)
    assert [is_port_free(new_allocator, port) for port in (80, 443, 8080)] == [False, False, True]


@pytest.mark.parametrize("kind", ["Pod", "Lease"])
@use_fake_clock
async def test_allocator_is_not_synced_while_watch_fails(server, kind):
    allocator = await start_allocator(server)
    assert allocator.is_synced
    allocator.client.inject_error("watch", kind, ApiError(503, "etcd is unavailable"))
    await run_ready_tasks()
    assert not allocator.is_synced
    allocator.client.clear_errors()
    await advance_to(1)
    assert allocator.is_synced
