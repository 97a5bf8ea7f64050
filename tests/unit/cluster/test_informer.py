"""An informer detects an etcd restore, and does not list again without need. The tests run in virtual time."""

import asyncio
import contextlib

import pytest

from tests.support.fake_backup import create_backup, restore_backup
from tests.support.fake_client import FakeApiClient, FakeApiServer
from tests.support.fake_clock import advance_to, get_elapsed_seconds, use_fake_clock
from webhook.cluster.client import ApiError
from webhook.cluster.informer import ListOptions
from webhook.cluster.informer_factory import InformerFactory
from webhook.sandbox.builders import build_manifest

CONNECTION_ERROR = ApiError(0, "connection reset")


class TimedWatchClient(FakeApiClient):
    """As with a real API server, a watch ends at its timeout, and is silent while its resourceVersion is ahead."""

    # If set, the server closes each watch after this long instead, as one that is shutting down does.
    early_close_seconds = None

    async def _iter_events(self, kind, namespace, query):
        end_time = asyncio.get_running_loop().time() + (self.early_close_seconds or query["timeoutSeconds"])
        events = super()._iter_events(kind, namespace, query)
        with contextlib.suppress(TimeoutError):
            while True:
                async with asyncio.timeout_at(end_time):
                    while len(self.server.events) < int(query["resourceVersion"]):
                        await self.server.event_added.wait()
                    line = await anext(events)
                yield line


def put_namespaces(server, *names):
    return [server.put_object(build_manifest("Namespace", name)) for name in names][-1]


def list_cached_names(informer):
    return (
        sorted(name for _, name in informer.store.list_keys_excluding("", ())) if informer.store.count_objects() else []
    )


@contextlib.asynccontextmanager
async def watch_namespaces():
    """Yield a server with the namespace `kept`, a client, and an informer that has listed it."""
    server = FakeApiServer()
    put_namespaces(server, "kept")
    client = TimedWatchClient(server)
    with InformerFactory(client).watch("Namespace", ListOptions(), lambda *_: None) as informer:
        await informer.synced.wait()
        yield server, client, informer


async def start_outage(client):
    await asyncio.sleep(1)
    client.inject_error("watch", "Namespace", CONNECTION_ERROR)
    await asyncio.sleep(1)


@pytest.mark.parametrize("lost_count", [0, 1, 3])
@pytest.mark.parametrize("new_count", [0, 1, 3, 5], ids="{}-new".format)
@use_fake_clock
async def test_informer_matches_server_after_restore_whatever_the_revisions(lost_count, new_count):
    async with watch_namespaces() as (server, client, informer):
        backup = create_backup(server)
        for index in range(lost_count):
            put_namespaces(server, f"lost-{index}")
        await start_outage(client)
        restore_backup(server, backup)
        new_names = [f"new-{index}" for index in range(new_count)]
        for name in new_names:
            put_namespaces(server, name)
        client.clear_errors()
        await advance_to(15)
        assert list_cached_names(informer) == ["kept", *new_names]
        assert informer.up_to_date.is_set()
        assert client.count_requests("list", "Namespace") == 2


@use_fake_clock
async def test_informer_detects_restore_when_watch_closes_early_without_error():
    async with watch_namespaces() as (server, client, informer):
        backup = create_backup(server)
        put_namespaces(server, "lost")
        client.early_close_seconds = 10
        await advance_to(29)  # The second watch ends at 30 s.
        client.pause_watch("Namespace")
        restore_backup(server, backup)
        put_namespaces(server, "new")
        client.resume_watch("Namespace")
        await advance_to(35)
        assert list_cached_names(informer) == ["kept", "new"]


@use_fake_clock
async def test_informer_resumes_without_list_or_repeated_event_when_history_is_intact():
    async with watch_namespaces() as (server, client, informer):
        added_names = []
        informer.handlers.append(lambda _, namespace: added_names.append(namespace.metadata.name))
        put_namespaces(server, "before")
        await start_outage(client)
        put_namespaces(server, "during")
        client.clear_errors()
        await advance_to(15)
        assert (added_names, informer.up_to_date.is_set()) == (["before", "during"], True)
        assert client.count_requests("list", "Namespace") == 1


@use_fake_clock
async def test_idle_informer_does_not_list_when_watches_time_out_or_are_throttled():
    async with watch_namespaces() as (_, client, informer):
        await advance_to(19)
        client._errors["watch", "Namespace"] = ApiError(429, "too many requests")  # Spares the open watch.
        await advance_to(21)
        client.clear_errors()
        await advance_to(110)
        assert informer.up_to_date.is_set()
        assert client.count_requests("watch", "Namespace") > 6
        assert client.count_requests("list", "Namespace") == 1


@use_fake_clock
async def test_wait_for_resource_version_ignores_version_from_before_restore():
    async with watch_namespaces() as (server, client, informer):
        backup = create_backup(server)
        put_namespaces(server, "lost-0", "lost-1")
        await start_outage(client)
        restore_backup(server, backup)
        client.clear_errors()
        await advance_to(5)  # The informer is waiting for the replay.
        await informer.wait_for_resource_version(put_namespaces(server, "new")["metadata"]["resourceVersion"])
        assert list_cached_names(informer) == ["kept", "new"]
        assert get_elapsed_seconds() < 10


@pytest.mark.parametrize("is_restored", [False, True])
@use_fake_clock
async def test_factory_relists_every_kind_when_one_is_ahead_of_server(is_restored):
    server = FakeApiServer()
    backup = create_backup(server)
    put_namespaces(server, "a")
    client = TimedWatchClient(server)
    factory = InformerFactory(client)
    with (
        factory.watch("Namespace", ListOptions(), lambda *_: None) as namespaces,
        factory.watch("PriorityClass", ListOptions(), lambda *_: None),
    ):
        await advance_to(1)
        if is_restored:
            restore_backup(server, backup)
        await factory.relist_if_restored("PriorityClass")
        assert namespaces.synced.is_set()
        await advance_to(2)
        assert list_cached_names(namespaces) == ([] if is_restored else ["a"])
        assert client.count_requests("list", "Namespace") == 1 + is_restored
