"""Leader election in virtual time. A candidate polls every 2 s; the renew deadline is 7 s and the Lease lasts 10 s."""

import asyncio
import math
from functools import partial

import pytest

from tests.support.fake_backup import create_backup, restore_backup
from tests.support.fake_client import FakeApiClient, FakeApiServer
from tests.support.fake_clock import advance_to, get_elapsed_seconds, use_fake_clock
from webhook.cluster.client import ApiError
from webhook.cluster.leader_election import LeaderElection
from webhook.sandbox.builders import build_manifest

NAME = NAMESPACE = "podwright"
UNAVAILABLE_ERROR = ApiError(503, "etcd is unavailable")


class Candidate:
    """A running LeaderElection. `transitions` holds (elapsed seconds, is leader) for each callback."""

    def __init__(self, server, identity):
        self.client, self.transitions = FakeApiClient(server), []
        election = LeaderElection(self.client, partial(self.client.get, "Lease", NAME, NAMESPACE), identity)
        self._task = asyncio.create_task(election.run(self._record_transition))

    def _record_transition(self, is_leader):
        self.transitions.append((get_elapsed_seconds(), is_leader))

    async def cancel(self):
        self._task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await self._task


def put_lease(server, **spec):
    server.put_object(build_manifest("Lease", NAME, NAMESPACE, spec=spec))


def get_lease_spec(server):
    return server.get_object("Lease", NAME, NAMESPACE)["spec"]


@pytest.fixture
def server():
    server = FakeApiServer()
    put_lease(server)
    return server


@pytest.mark.parametrize("spec", [{}, {"holderIdentity": ""}, {"holderIdentity": "a"}])
@use_fake_clock
async def test_candidate_acquires_lease_immediately_when_no_other_replica_holds_it(server, spec):
    put_lease(server, **spec)
    candidate = Candidate(server, "a")
    await advance_to(1)
    assert candidate.transitions == [(0, True)]
    assert get_lease_spec(server).items() >= {"holderIdentity": "a", "leaseDurationSeconds": 10}.items()


@use_fake_clock
async def test_leader_retains_lease_by_renewing_it(server):
    leader = Candidate(server, "a")
    await advance_to(1)
    follower = Candidate(server, "b")
    await advance_to(60.5)
    assert (leader.transitions, follower.transitions) == ([(0, True)], [])
    assert leader.client.count_requests("update", "Lease") == 31
    assert follower.client.count_requests("update", "Lease") == 0


@use_fake_clock
async def test_only_one_candidate_leads_when_updates_conflict(server, caplog):
    candidates = [Candidate(server, identity) for identity in "abc"]
    await advance_to(30)
    assert all(candidate.client.count_requests("update", "Lease") for candidate in candidates)
    assert sorted(candidate.transitions for candidate in candidates) == [[], [], [(0, True)]]
    assert "cannot acquire" not in caplog.text


@pytest.mark.parametrize("renew_time", ["2000-01-01T00:00:00.000000Z", "2100-01-01T00:00:00.000000Z"])
@use_fake_clock
async def test_candidate_measures_expiry_with_local_clock(server, renew_time):
    put_lease(server, holderIdentity="crashed", renewTime=renew_time)
    candidate = Candidate(server, "a")
    await advance_to(30)
    assert candidate.transitions == [(12, True)]


@pytest.mark.parametrize("fault", ["error", "hang"])
@pytest.mark.parametrize("verb", ["get", "update"])
@use_fake_clock
async def test_leader_steps_down_before_takeover_when_renewals_fail(server, verb, fault):
    leader = Candidate(server, "a")
    await advance_to(1)
    follower = Candidate(server, "b")
    if fault == "error":
        leader.client.inject_error(verb, "Lease", UNAVAILABLE_ERROR)
    else:
        leader.client.request_delays[verb, "Lease"] = math.inf
    await advance_to(30)
    assert leader.transitions == [(0, True), (7, False)]
    assert follower.transitions == [(13, True)]


@use_fake_clock
async def test_renew_deadline_starts_at_request_when_response_is_slow(server):
    leader = Candidate(server, "a")
    await advance_to(1)
    leader.client.response_delays["update", "Lease"] = 3  # The renewal at 2 s returns at 5 s.
    await advance_to(6)
    leader.client.inject_error("get", "Lease", UNAVAILABLE_ERROR)
    await advance_to(30)
    assert leader.transitions == [(0, True), (9, False)]


@pytest.mark.parametrize(("response_seconds", "expected"), [(3, [(3, True), (7, False)]), (9, [])])
@use_fake_clock
async def test_first_renew_deadline_starts_at_acquire_request(server, response_seconds, expected):
    slow_candidate = Candidate(server, "a")
    slow_candidate.client.response_delays["update", "Lease"] = response_seconds
    await advance_to(1)
    follower = Candidate(server, "b")
    slow_candidate.client.inject_error("get", "Lease", UNAVAILABLE_ERROR)
    await advance_to(30)
    assert (slow_candidate.transitions, follower.transitions) == (expected, [(13, True)])


@use_fake_clock
async def test_candidate_restarts_expiry_when_resource_version_repeats_after_restore(server):
    backup = create_backup(server)
    put_lease(server, holderIdentity="a")
    candidate = Candidate(server, "b")
    await advance_to(9)
    restore_backup(server, backup)
    put_lease(server, holderIdentity="c")
    await advance_to(30)
    assert candidate.transitions == [(22, True)]


@pytest.mark.parametrize("restored_spec", [{}, {"holderIdentity": "b"}])
@use_fake_clock
async def test_leaders_do_not_overlap_when_restored_lease_is_free_or_names_follower(server, restored_spec):
    put_lease(server, **restored_spec)
    backup = create_backup(server)
    put_lease(server)
    leader = Candidate(server, "a")
    await advance_to(1)
    follower = Candidate(server, "b")
    await advance_to(4.5)
    restore_backup(server, backup)
    leader.client.inject_error("get", "Lease", UNAVAILABLE_ERROR)
    await advance_to(30)
    assert (leader.transitions, follower.transitions) == ([(0, True), (11, False)], [(17, True)])


@use_fake_clock
async def test_leader_tolerates_outages_shorter_than_renew_deadline_and_logs_each_once(server, caplog):
    leader = Candidate(server, "a")
    for start_seconds in (1, 11):
        await advance_to(start_seconds)
        leader.client.inject_error("update", "Lease", UNAVAILABLE_ERROR)
        await advance_to(start_seconds + 4)
        leader.client.clear_errors()
    await advance_to(30)
    assert leader.transitions == [(0, True)]
    assert caplog.text.count("cannot acquire or renew the Lease: etcd is unavailable") == 2


@use_fake_clock
async def test_leader_reacquires_lease_after_outage(server):
    leader = Candidate(server, "a")
    await advance_to(1)
    leader.client.inject_error("get", "Lease", UNAVAILABLE_ERROR)
    await advance_to(20)
    leader.client.clear_errors()
    await advance_to(30)
    assert leader.transitions == [(0, True), (7, False), (21, True)]


@use_fake_clock
async def test_leader_steps_down_without_writing_when_another_replica_holds_lease(server):
    leader = Candidate(server, "a")
    await advance_to(1)
    put_lease(server, holderIdentity="b")
    await advance_to(10)
    assert leader.transitions == [(0, True), (7, False)]
    assert get_lease_spec(server) == {"holderIdentity": "b"}


@use_fake_clock
async def test_leader_releases_lease_when_cancelled(server):
    leader = Candidate(server, "a")
    await advance_to(1)
    follower = Candidate(server, "b")
    await advance_to(4.5)
    await leader.cancel()
    assert (leader.transitions, get_lease_spec(server)) == ([(0, True), (4.5, False)], {})
    await advance_to(6)
    assert follower.transitions == [(5, True)]


@use_fake_clock
async def test_release_does_not_clear_another_holder(server):
    leader = Candidate(server, "a")
    await advance_to(1)
    put_lease(server, holderIdentity="b")
    await leader.cancel()
    assert get_lease_spec(server) == {"holderIdentity": "b"}


@use_fake_clock
async def test_release_times_out_when_request_hangs(server):
    leader = Candidate(server, "a")
    await advance_to(1)
    leader.client.request_delays["update", "Lease"] = math.inf
    await leader.cancel()
    assert leader.transitions == [(0, True), (2, False)]
