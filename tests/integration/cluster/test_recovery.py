"""The caches recover from connection and authentication failures against a real API server."""

import asyncio
import gc
from collections import Counter

import pytest
from kubernetes.aio.config import incluster_config

from tests.support.installed import InstalledCluster, count_log_lines
from tests.support.tcp_proxy import TcpProxy
from tests.support.wait import wait_until
from tests.support.webhook_cluster import generate_name
from webhook.api.pod_templates import build_pod_from_manifest
from webhook.api.selectors import ZONE_LABEL
from webhook.cluster import informer
from webhook.cluster.auth.credentials import InClusterSource, KubeconfigSource
from webhook.cluster.client import ApiClient
from webhook.cluster.informer_factory import InformerFactory
from webhook.install.names import APP_NAME
from webhook.sandbox import builders

# With backoff, this many attempts take a minute. A retry loop without backoff reaches the count at once.
MAX_FAILED_ATTEMPTS = 15


@pytest.fixture(scope="module")
def cluster(kubernetes):
    with (
        InstalledCluster.start(kubernetes, controllers=False) as cluster,
        TcpProxy(cluster.control_plane.port) as cluster.api_proxy,
    ):
        cluster.apply_default_manifests()
        cluster.api.create(builders.build_node("first", {ZONE_LABEL: "a"}))
        # The token is valid for as long as this Secret exists.
        cluster.api.create(builders.build_manifest("Secret", "token-binding", APP_NAME))
        token = cluster.create_token(boundObjectRef={"apiVersion": "v1", "kind": "Secret", "name": "token-binding"})
        kubeconfig = cluster.control_plane.write_kubeconfig("proxied", token, cluster.api_proxy.port)
        cluster.add_endpoints(cluster.start_replica(kubeconfig=kubeconfig))
        yield cluster


def is_spread(cluster):
    """Return True if a pod gets spread constraints, which requires a zone label on every cached node."""
    pod = build_pod_from_manifest(builders.build_workload("Deployment", "web", "default"), "default")
    return "topologySpreadConstraints" in cluster.api.create(pod, dry_run=True)["spec"]


def restart_api_server(cluster):
    cluster.control_plane.api_server.kill()
    cluster.control_plane.start_api_server()


def assert_recovers(cluster, *, log_offset):
    """Assert that the caches resync, after a bounded number of failed watches since log line `log_offset`."""
    [replica] = cluster.replicas
    wait_until(lambda: replica.fetch_metric("podwright_cache_stale") == 0, 60)
    failure_counts = Counter(
        line["msg"].split()[1] for line in replica.read_log()[log_offset:] if line["msg"].startswith("watching")
    )
    print(f"failed attempts: {dict(failure_counts)}")
    assert 0 < max(failure_counts.values()) < MAX_FAILED_ATTEMPTS
    assert replica.is_ready()
    assert cluster.wait_for_leader()


def test_cache_reflects_changes_made_during_restart_after_410(cluster):
    [replica] = cluster.replicas
    wait_until(lambda: is_spread(cluster))
    cluster.api.create(builders.build_node("unzoned"))
    wait_until(lambda: not is_spread(cluster))
    log_offset = len(replica.read_log())

    cluster.api_proxy.disconnect()
    cluster.api.delete("Node", "unzoned")
    # A restarted API server has an empty watch cache, so it cannot resume the watch.
    restart_api_server(cluster)
    assert replica.is_ready()
    cluster.api_proxy.restore_traffic()

    wait_until(lambda: is_spread(cluster), 60)
    assert count_log_lines(replica, "watching Node failed: too old resource version")
    assert_recovers(cluster, log_offset=log_offset)


def test_client_uses_rotated_token_after_401(cluster):
    [replica] = cluster.replicas
    log_offset = len(replica.read_log())
    cluster.api.delete("Secret", "token-binding", APP_NAME)
    restart_api_server(cluster)  # Clears the API server's token cache.
    wait_until(lambda: count_log_lines(replica, "Unauthorized"))

    cluster.control_plane.write_kubeconfig("proxied", cluster.create_token(), cluster.api_proxy.port)
    assert_recovers(cluster, log_offset=log_offset)
    wait_until(lambda: is_spread(cluster))


def test_in_cluster_client_rereads_token_file_after_401(cluster, tmp_path, monkeypatch):
    token_file = tmp_path / "token"
    token_file.write_text("expired")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.control_plane.port))
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(token_file))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(cluster.control_plane.directory / "ca.crt"))

    async def read_after_rotation():
        async with ApiClient(InClusterSource()) as client:
            token_file.write_text(cluster.create_token())
            return await client.get("ServiceAccount", APP_NAME, APP_NAME)

    assert asyncio.run(read_after_rotation())["metadata"]["name"] == APP_NAME


# The event loop closes while the blackholed connections still wait for the peer's TLS close_notify.
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("drop_new_connections", [False, True], ids=["one-connection", "every-connection"])
def test_informer_detects_and_replaces_blackholed_connection(cluster, monkeypatch, drop_new_connections):
    monkeypatch.setattr(informer, "WATCH_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(informer, "_WATCH_GRACE_PERIOD_SECONDS", 0.5)
    name = generate_name("created-during-outage")

    async def watch_through_proxy(proxy):
        kubeconfig = cluster.control_plane.write_kubeconfig("blackholed", cluster.control_plane.token, proxy.port)
        async with ApiClient(KubeconfigSource(str(kubeconfig))) as client:
            with InformerFactory(client).watch("Namespace", informer.ListOptions(), lambda *_: None) as watch:
                await watch.synced.wait()
                proxy.drop_traffic(new_connections=drop_new_connections)
                cluster.control_plane.create_namespace(name)
                await asyncio.to_thread(wait_until, lambda: watch.last_error)
                proxy.drop_traffic(new_connections=False)
                await asyncio.to_thread(wait_until, lambda: watch.store.get("", name) and watch.up_to_date.is_set())

    with TcpProxy(cluster.control_plane.port) as proxy:
        asyncio.run(watch_through_proxy(proxy))
    gc.collect()


def test_idle_watch_advances_resource_version_without_replaying_events(cluster, monkeypatch):
    # The API server sends a bookmark two seconds before it ends a watch.
    monkeypatch.setattr(informer, "WATCH_TIMEOUT_SECONDS", 4)
    updated_objects = []

    async def watch_idle_namespace():
        async with ApiClient(KubeconfigSource(str(cluster.control_plane.kubeconfig))) as client:
            list_options = informer.ListOptions(name=APP_NAME)
            factory = InformerFactory(client)
            with factory.watch("Namespace", list_options, lambda _, updated: updated_objects.append(updated)) as watch:
                await watch.synced.wait()
                unwatched = cluster.api.create(builders.build_manifest("Namespace", generate_name("unwatched")))
                latest_version = int(unwatched["metadata"]["resourceVersion"])
                await asyncio.to_thread(wait_until, lambda: int(watch._resource_version) >= latest_version)

    asyncio.run(watch_idle_namespace())
    assert [namespace.metadata.name for namespace in updated_objects] == [APP_NAME]


def test_informer_resumes_without_list_when_connection_is_reset(cluster, caplog):
    """The API server replays an event byte for byte, whatever its type."""
    caplog.set_level("INFO", informer.__name__)
    namespace = cluster.create_namespace()
    writes = [
        lambda: cluster.api.create(builders.build_pod("web", namespace)),
        lambda: cluster.api.patch("Pod", "web", namespace, {"metadata": {"labels": {"app": "web"}}}).require_body(),
        lambda: cluster.api.delete("Pod", "web", namespace),
    ]

    async def watch_through_resets(proxy):
        kubeconfig = cluster.control_plane.write_kubeconfig("reset", cluster.control_plane.token, proxy.port)
        events = asyncio.Queue()
        async with ApiClient(KubeconfigSource(str(kubeconfig))) as client, asyncio.timeout(60):
            list_options = informer.ListOptions(namespace)
            with InformerFactory(client).watch("Pod", list_options, lambda _, new: events.put_nowait(new)) as watch:
                await watch.synced.wait()
                for write in writes:
                    write()
                    await events.get()
                    proxy.disconnect()
                    await asyncio.to_thread(wait_until, lambda: watch.last_error)
                    proxy.restore_traffic()
                    await watch.up_to_date.wait()

    with TcpProxy(cluster.control_plane.port) as proxy:
        asyncio.run(watch_through_resets(proxy))
    assert caplog.text.count("listed ") == 1
