"""The controller manager's lifecycle, permission checks and workers, in virtual time."""

import asyncio
import math
from itertools import pairwise

import pytest

from tests.support.fake_clock import advance_to, get_elapsed_seconds, run_ready_tasks, use_fake_clock
from tests.unit.controllers.replica import FakeReplica
from webhook.cluster.client import ApiError, ConflictError
from webhook.controllers.base import Controller, WatchSpec
from webhook.install.parameters import FEATURE_HOST_IPS
from webhook.sandbox.builders import build_manifest, build_priority_class

OBSERVE_CONFIG = {"mode": "observe"}
UNAVAILABLE_ERROR = ApiError(503, "etcd is unavailable")


@pytest.fixture
def controller_type():
    class RecordingController(Controller[str]):
        """Records its calls in class attributes, which outlive an instance. It is needed unless `mode` is `observe`."""

        name = "recorder"
        # The lifecycle calls, and (elapsed seconds, key) for each reconcile.
        calls, reconciles = [], []
        # The exceptions that the next reconciles raise.
        errors = []
        reconcile_seconds = stop_seconds = 0

        def __init__(self, context):
            super().__init__(context)
            self.calls.append("start")

        @classmethod
        def is_needed(cls, context):
            return not context.resolver.cluster_policy.observe

        def get_watches(self):
            return [WatchSpec(kind, self._handle_event) for kind in ("ConfigMap", "Secret")]

        def list_keys(self):
            return ["initial"]

        async def reconcile(self, key):
            self.reconciles.append((get_elapsed_seconds(), key))
            await asyncio.sleep(self.reconcile_seconds)
            if self.errors:
                raise self.errors.pop(0)

        async def stop(self):
            self.calls.append("stop")
            await asyncio.sleep(self.stop_seconds)

        def clear_shared_state(self):
            self.calls.append("clear")

        def _handle_event(self, old, new):
            self.queue.add((new or old).metadata.name)

    return RecordingController


def put_config_map(server, name):
    server.put_object(build_manifest("ConfigMap", name, "shop"))


def get_error_count(replica):
    return replica.get_metric("controller_errors_total", controller="recorder")


@use_fake_clock
async def test_manager_runs_controller_only_while_leader(server, controller_type):
    replica = await FakeReplica(server, controller_type, is_leader=False).start()
    assert controller_type.calls == []
    await replica.set_leadership(True)
    first_instance = replica.manager.find_running_controller(controller_type)
    assert controller_type.reconciles == [(0, "initial")]

    await replica.set_leadership(False)
    assert controller_type.calls == ["start", "clear"], "stop() must not write without the Lease"
    assert replica.manager.find_running_controller(controller_type) is None

    await replica.set_leadership(True)
    assert replica.manager.find_running_controller(controller_type) not in (None, first_instance)


@pytest.mark.parametrize("needs_lease", [True, False])
@use_fake_clock
async def test_manager_starts_and_stops_controller_when_config_changes(server, controller_type, needs_lease):
    controller_type.needs_lease = needs_lease
    replica = await FakeReplica(server, controller_type, config=OBSERVE_CONFIG, is_leader=needs_lease).start()
    assert controller_type.calls == []
    await replica.set_config({})
    assert controller_type.calls == ["start"]
    await replica.set_config(OBSERVE_CONFIG)
    assert controller_type.calls == ["start", "stop", "clear"]
    assert replica.context.informers["ConfigMap"].handlers == []


@use_fake_clock
async def test_manager_resyncs_running_controller_when_config_changes(server, controller_type):
    replica = await FakeReplica(server, controller_type).start()
    await advance_to(5)
    await replica.set_config({"exemptNamespaces": ["shop"]})
    assert controller_type.calls == ["start"]
    assert controller_type.reconciles == [(0, "initial"), (5, "initial")]


@use_fake_clock
async def test_manager_reevaluates_controllers_when_priority_class_changes(server, controller_type):
    controller_type.is_needed = lambda context: context.informers["PriorityClass"].store.count_objects() > 0
    await FakeReplica(server, controller_type).start()
    assert controller_type.calls == []
    server.put_object(build_priority_class("high", 1000))
    await run_ready_tasks()
    assert controller_type.calls == ["start"]


@use_fake_clock
async def test_manager_clears_shared_state_when_cancelled(server, controller_type):
    replica = await FakeReplica(server, controller_type).start()
    await replica.cancel()
    assert controller_type.calls == ["start", "clear"]
    assert replica.manager.find_running_controller(controller_type) is None


@use_fake_clock
async def test_manager_clears_shared_state_and_retries_when_start_fails(server, controller_type):
    controller_type.list_keys = lambda _self: 1 / 0
    replica = await FakeReplica(server, controller_type).start()
    await advance_to(6)
    assert controller_type.calls == ["start", "clear"] * 2
    assert get_error_count(replica) == 2


@use_fake_clock
async def test_manager_cancels_reconcile_when_lease_is_lost(server, controller_type):
    controller_type.reconcile_seconds = math.inf
    replica = await FakeReplica(server, controller_type).start()
    await replica.set_leadership(False)
    assert controller_type.calls == ["start", "clear"]


@pytest.mark.parametrize(("stop_seconds", "expected_seconds"), [(1, 1), (math.inf, 4)], ids=["returns", "hangs"])
@use_fake_clock
async def test_stop_leader_controllers_awaits_stop_with_timeout(
    server, controller_type, stop_seconds, expected_seconds
):
    class UnelectedController(controller_type):
        name, needs_lease, calls = "unelected", False, []

    controller_type.stop_seconds = stop_seconds
    replica = await FakeReplica(server, controller_type, UnelectedController).start()
    await replica.manager.stop_leader_controllers()
    assert get_elapsed_seconds() == expected_seconds
    await advance_to(30)
    assert controller_type.calls == ["start", "stop", "clear"]
    assert UnelectedController.calls == ["start"]


@use_fake_clock
async def test_manager_disables_controller_until_permissions_are_granted(server, controller_type, caplog):
    controller_type.feature = FEATURE_HOST_IPS
    server.denied_permissions = {("delete", "pods"), ("create", "leases"), ("update", "leases"), ("list", "nodes")}
    replica = await FakeReplica(server, controller_type).start()
    await advance_to(12)
    assert controller_type.calls == []
    assert replica.get_metric("controller_lacks_rights", controller="recorder") == 1
    assert caplog.messages == [
        "controller recorder is disabled: missing RBAC permissions: delete pods; create, update leases in podwright; "
        "run `helm upgrade` with this config, or apply the output of `podwright manifests --config FILE`"
    ]

    server.denied_permissions.clear()
    await advance_to(16)
    assert controller_type.reconciles == [(15, "initial")]
    assert replica.get_metric("controller_lacks_rights", controller="recorder") == 0


@use_fake_clock
async def test_manager_logs_no_error_when_permissions_follow_config_shortly(server, controller_type, caplog):
    caplog.set_level("INFO", "webhook.controllers.manager")
    controller_type.feature = FEATURE_HOST_IPS
    server.denied_permissions = {("delete", "pods")}
    replica = await FakeReplica(server, controller_type).start()
    await advance_to(2)
    replica.manager.notify_state_changed()
    await advance_to(3)
    server.denied_permissions.clear()
    await advance_to(30)
    assert [(record.levelname, record.message) for record in caplog.records] == [
        ("INFO", "controller recorder is waiting for RBAC permissions"),
        ("INFO", "controller recorder now has its RBAC permissions"),
    ]


@use_fake_clock
async def test_manager_stops_reporting_missing_permissions_when_controller_is_not_needed(server, controller_type):
    controller_type.feature = FEATURE_HOST_IPS
    server.denied_permissions = {("delete", "pods")}
    replica = await FakeReplica(server, controller_type).start()
    assert replica.manager.unauthorized_controllers.keys() == {controller_type}
    await replica.set_config(OBSERVE_CONFIG)
    assert replica.manager.unauthorized_controllers == {}


@use_fake_clock
async def test_manager_retries_when_access_review_fails(server, controller_type):
    controller_type.feature = FEATURE_HOST_IPS
    replica = FakeReplica(server, controller_type)
    replica.client.inject_error("create", "SelfSubjectAccessReview", UNAVAILABLE_ERROR)
    await replica.start()
    assert (get_error_count(replica), replica.manager.unauthorized_controllers) == (1, {})
    replica.client.clear_errors()
    await advance_to(6)
    assert controller_type.reconciles == [(5, "initial")]


@use_fake_clock
async def test_worker_backs_off_exponentially_and_resets_after_success(server, controller_type):
    controller_type.errors += [UNAVAILABLE_ERROR] * 10
    replica = await FakeReplica(server, controller_type).start()
    await advance_to(200)
    delays = [round(end - start, 1) for (start, _), (end, _) in pairwise(controller_type.reconciles)]
    assert delays == [0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 30, 30]
    assert get_error_count(replica) == 10

    controller_type.errors.append(UNAVAILABLE_ERROR)
    await replica.set_config({})
    await advance_to(300)
    assert controller_type.reconciles[11:] == [(200, "initial"), (200.2, "initial")]


@use_fake_clock
async def test_worker_backs_off_each_key_separately(server, controller_type):
    controller_type.errors += [UNAVAILABLE_ERROR] * 6  # "initial" fails at 0, 0.2, 0.6, 1.4 and 3 s.
    await FakeReplica(server, controller_type).start()
    await advance_to(4)
    put_config_map(server, "new")
    await advance_to(10)
    assert controller_type.reconciles[5:] == [(4, "new"), (4.2, "new"), (6.2, "initial")]


@pytest.mark.parametrize(
    ("error", "expected_messages"),
    [
        (ConflictError(409, "has been modified"), []),
        (UNAVAILABLE_ERROR, ["recorder failed on initial: etcd is unavailable"]),
        (ValueError("data from a pod"), ["recorder failed on initial: internal error"]),
    ],
    ids=["conflict", "api-error", "internal-error"],
)
@use_fake_clock
async def test_worker_retries_all_errors_and_reports_all_but_conflicts(
    server, controller_type, caplog, error, expected_messages
):
    controller_type.errors.append(error)
    replica = await FakeReplica(server, controller_type).start()
    await advance_to(10)
    assert controller_type.reconciles == [(0, "initial"), (0.2, "initial")]
    assert caplog.messages == expected_messages
    assert get_error_count(replica) == len(expected_messages)


@use_fake_clock
async def test_manager_limits_concurrent_reconciles_to_worker_count(server, controller_type):
    controller_type.worker_count, controller_type.reconcile_seconds = 2, 10
    replica = await FakeReplica(server, controller_type).start()
    for name in "abc":
        put_config_map(server, name)
    await run_ready_tasks()
    assert replica.get_metric("controller_queue_length", controller="recorder") == 2
    await advance_to(30)
    assert controller_type.reconciles == [(0, "initial"), (0, "a"), (10, "b"), (10, "c")]


@use_fake_clock
async def test_worker_waits_for_initial_list_of_every_watch(server, controller_type):
    replica = FakeReplica(server, controller_type)
    replica.client.request_delays = {("list", "ConfigMap"): 3, ("list", "Secret"): 8}
    await replica.start()
    await advance_to(10)
    assert controller_type.reconciles == [(8, "initial")]


@use_fake_clock
async def test_worker_waits_until_all_watches_are_up_to_date_simultaneously(server, controller_type):
    replica = await FakeReplica(server, controller_type).start()
    replica.client.inject_error("watch", "Secret", UNAVAILABLE_ERROR)
    await advance_to(1)
    put_config_map(server, "new")
    await advance_to(20)
    replica.client.clear_errors()
    replica.client.inject_error("watch", "ConfigMap", UNAVAILABLE_ERROR)
    await advance_to(40)
    assert not replica.context.informers.is_stale("Secret")
    assert controller_type.reconciles == [(0, "initial")]

    replica.client.clear_errors()
    await advance_to(50)
    assert [key for _, key in controller_type.reconciles] == ["initial", "new"]
