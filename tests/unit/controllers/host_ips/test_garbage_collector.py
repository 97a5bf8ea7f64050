"""The collection of unused reservations (after 15 s) and of unschedulable pods (after 30 s), in virtual time."""

import pytest

from tests.support.fake_clock import FakeDatetime, advance_to, run_ready_tasks, use_fake_clock
from tests.unit.controllers.host_ips.builders import (
    CONFIG,
    HTTPS_ADDRESS,
    NODE,
    build_lease,
    build_scheduled_pod,
    build_unschedulable_pod,
    get_lease_holders,
)
from tests.unit.controllers.replica import INSTALL_NAMESPACE, FakeReplica
from webhook.api.annotations import RESERVATION_KEY
from webhook.cluster.client import ApiError
from webhook.controllers.host_ips import garbage_collector
from webhook.controllers.host_ips.garbage_collector import ReservationGarbageCollector
from webhook.sandbox.builders import build_manifest


@pytest.fixture(autouse=True)
def fake_wall_clock(monkeypatch):
    monkeypatch.setattr(garbage_collector, "datetime", FakeDatetime)


async def start_collector(server, *manifests):
    for manifest in manifests:
        server.put_object(manifest)
    return await FakeReplica(server, ReservationGarbageCollector, config=CONFIG).start()


def get_error_count(replica):
    return replica.get_metric("controller_errors_total", controller=ReservationGarbageCollector.name)


@use_fake_clock
async def test_collector_releases_only_unused_reservation_after_ttl(server):
    await start_collector(server, build_lease("a"), build_scheduled_pod("a"), build_lease("b", HTTPS_ADDRESS))
    await advance_to(14.9)
    assert get_lease_holders(server) == {80: "a", 443: "b"}
    await advance_to(15.2)
    assert get_lease_holders(server) == {80: "a"}


@use_fake_clock
async def test_collector_retains_reservation_when_pod_is_created_within_ttl(server):
    replica = await start_collector(server, build_lease("a"))
    await advance_to(14)
    server.put_object(build_unschedulable_pod("a"))
    await advance_to(40)
    assert (get_lease_holders(server), get_error_count(replica)) == ({80: "a"}, 0)


@use_fake_clock
async def test_collector_restarts_ttl_when_lease_changes(server):
    await start_collector(server, build_lease("a"))
    await advance_to(10)
    server.put_object(build_lease("b"))
    await advance_to(24.9)
    assert get_lease_holders(server) == {80: "b"}
    await advance_to(31)
    assert get_lease_holders(server) == {}


@pytest.mark.parametrize(("lease_holder", "expected_holders"), [("a", {}), ("b", {80: "b"})])
@use_fake_clock
async def test_pod_deletion_immediately_releases_only_reservation_of_that_pod(server, lease_holder, expected_holders):
    pod = build_scheduled_pod("a")
    await start_collector(server, build_lease(lease_holder), pod)
    server.delete_object(pod)
    await run_ready_tasks()
    assert get_lease_holders(server) == expected_holders


@use_fake_clock
async def test_collector_retains_lease_when_holder_changes_during_release(server):
    pod = build_scheduled_pod("a")
    replica = await start_collector(server, build_lease("a"), pod)
    replica.client.request_delays["delete", "Lease"] = 1
    server.delete_object(pod)
    await advance_to(0.5)
    server.put_object(build_lease("b"))
    await advance_to(5)
    assert replica.client.count_requests("delete", "Lease") == 1
    assert (get_lease_holders(server), get_error_count(replica)) == ({80: "b"}, 0)


@use_fake_clock
async def test_collector_retains_used_reservation_when_pod_watch_has_stalled(server):
    replica = await start_collector(server, build_lease("a"))
    replica.client.pause_watch("Pod")
    pod = server.put_object(build_scheduled_pod("a"))
    await advance_to(60)
    assert (get_lease_holders(server), get_error_count(replica)) == ({80: "a"}, 0)
    server.delete_object(pod)
    await advance_to(76)
    assert get_lease_holders(server) == {}


@use_fake_clock
async def test_collector_retains_reservation_until_direct_read_succeeds(server):
    replica = await start_collector(server, build_lease("a"))
    replica.client.inject_error("list", "Pod", ApiError(503, "etcd is unavailable"))
    await advance_to(60)
    assert get_lease_holders(server) == {80: "a"}
    replica.client.clear_errors()
    await advance_to(120)
    assert get_lease_holders(server) == {}


@use_fake_clock
async def test_collector_releases_all_reservations_when_setting_is_removed(server):
    election_lease = build_manifest("Lease", "podwright", INSTALL_NAMESPACE)
    replica = await start_collector(server, election_lease, build_lease("a"), build_scheduled_pod("a"))
    await replica.set_config({})
    assert [lease["metadata"]["name"] for lease in server.list_objects("Lease")] == ["podwright"]


@use_fake_clock
async def test_collector_retains_reservations_on_shutdown(server):
    replica = await start_collector(server, build_lease("a"))
    await replica.manager.stop_leader_controllers()
    await advance_to(60)
    assert get_lease_holders(server) == {80: "a"}


@use_fake_clock
async def test_collector_deletes_unschedulable_pod_and_its_reservation_after_timeout(server):
    pod = build_unschedulable_pod("a")
    await advance_to(10)  # The timeout starts at the pod's condition, not when the collector starts.
    await start_collector(server, build_lease("a"), pod)
    await advance_to(29.9)
    assert len(server.list_objects("Pod")) == 1
    await advance_to(30.1)
    assert (server.list_objects("Pod"), get_lease_holders(server)) == ([], {})


@pytest.mark.parametrize(
    ("section", "fields"),
    [
        pytest.param("metadata", {"ownerReferences": []}, id="no-controller"),
        pytest.param("metadata", {"deletionTimestamp": "2030-01-01T00:00:00Z"}, id="terminating"),
        pytest.param("metadata", {"annotations": {RESERVATION_KEY: "a"}}, id="ip-set-by-client"),
        pytest.param("status", {"nominatedNodeName": NODE}, id="nominated"),
        pytest.param("status", {"conditions": []}, id="no-scheduling-attempt"),
    ],
)
@use_fake_clock
async def test_collector_skips_ineligible_pending_pod(server, section, fields):
    pod = build_unschedulable_pod("a")
    pod[section] |= fields
    replica = await start_collector(server, build_lease("a"), pod)
    await advance_to(120)
    assert (len(server.list_objects("Pod")), get_error_count(replica)) == (1, 0)


@pytest.mark.parametrize("leases", [[], [build_lease("b")]], ids=["no-lease", "another-holder"])
@use_fake_clock
async def test_collector_skips_unschedulable_pod_when_it_holds_no_lease(server, leases):
    replica = await start_collector(server, *leases, build_unschedulable_pod("a"))
    await advance_to(120)
    assert (len(server.list_objects("Pod")), get_error_count(replica)) == (1, 0)


@use_fake_clock
async def test_collector_retains_scheduled_pod_when_watch_is_lagging(server):
    replica = await start_collector(server, build_lease("a"), build_unschedulable_pod("a"))
    replica.client.pause_watch("Pod")
    server.put_object(build_scheduled_pod("a"))
    await advance_to(30.1)
    assert replica.client.count_requests("delete", "Pod") == 1
    replica.client.resume_watch("Pod")
    await advance_to(120)
    assert (len(server.list_objects("Pod")), replica.client.count_requests("delete", "Pod")) == (1, 1)
