"""After etcd is restored from a backup, Podwright admits pods by the restored config and PriorityClasses."""

import base64
import contextlib
import http.client
import json
import shutil
import signal
import time
from urllib.parse import urlsplit

import pytest

from tests.support.tcp_proxy import TcpProxy
from tests.support.wait import wait_until
from tests.support.webhook_cluster import WebhookCluster, generate_name, get_applied_annotation
from webhook.admission.snapshot import STATE_KINDS
from webhook.sandbox import builders

LOST_REVISION_COUNT = 400
RESTORED_SETTINGS = {"priority": {"default": "restored"}}


@pytest.fixture(scope="module")
def cluster(kubernetes):
    with contextlib.ExitStack() as cleanup:
        proxies = []

        def write_proxied_kubeconfig(control_plane):
            proxies.append(cleanup.enter_context(TcpProxy(control_plane.port)))
            return control_plane.write_kubeconfig("proxied", control_plane.token, proxies[0].port)

        cluster = cleanup.enter_context(WebhookCluster.start(kubernetes, kubeconfig_factory=write_proxied_kubeconfig))
        [cluster.api_proxy] = proxies
        cluster.api.create(builders.build_priority_class("restored", 100))
        cluster.configure(**RESTORED_SETTINGS)
        yield cluster


def call_etcd(control_plane, method, **request):
    """Call a method of etcd's key-value API, and return the revision."""
    with contextlib.closing(http.client.HTTPConnection(urlsplit(control_plane.etcd_url).netloc)) as connection:
        connection.request("POST", f"/v3/kv/{method}", json.dumps(request))
        return int(json.load(connection.getresponse())["header"]["revision"])


def write_revisions(control_plane, count):
    """Write `count` times to a key outside of Kubernetes' prefix, and return the last revision."""
    return [call_etcd(control_plane, "put", key=base64.b64encode(b"unused").decode()) for _ in range(count)][-1]


def create_etcd_backup(control_plane, backup_directory):
    control_plane.etcd.process.send_signal(signal.SIGSTOP)
    shutil.copytree(control_plane.directory / "etcd", backup_directory, ignore=shutil.ignore_patterns("*.tmp"))
    control_plane.etcd.process.send_signal(signal.SIGCONT)


def restore_etcd(control_plane, backup_directory):
    """Stop the API server and etcd, and start etcd with the data in `backup_directory`."""

    def is_etcd_ready():
        with contextlib.suppress(OSError, KeyError, http.client.HTTPException):
            return write_revisions(control_plane, 1)

    control_plane.api_server.kill()
    control_plane.etcd.kill()
    shutil.rmtree(control_plane.directory / "etcd")
    shutil.move(backup_directory, control_plane.directory / "etcd")
    control_plane.start_etcd()
    control_plane.etcd.wait_until(is_etcd_ready)


def is_defaulted_to(cluster, class_name):
    response = cluster.try_dry_run_pod("default")
    return (
        response.ok
        and "priority" in get_applied_annotation(response.body)
        and response.body["spec"]["priorityClassName"] == class_name
    )


@pytest.mark.parametrize("revision", ["behind", "bumped", "overtaken"])
def test_pods_are_admitted_by_restored_config_and_classes(cluster, revision, tmp_path):
    control_plane, lost_class = cluster.control_plane, generate_name("lost")
    create_etcd_backup(control_plane, tmp_path / "backup")
    last_revision = write_revisions(control_plane, LOST_REVISION_COUNT)
    cluster.api.create(builders.build_priority_class(lost_class, 200))
    cluster.api.delete("PriorityClass", "restored")
    cluster.configure(priority={"default": lost_class})
    wait_until(lambda: is_defaulted_to(cluster, lost_class))

    cluster.api_proxy.disconnect()
    log_offset = len(cluster.server.read_log())
    restore_etcd(control_plane, tmp_path / "backup")
    if revision == "bumped":  # The effect of `etcdutl snapshot restore --bump-revision --mark-compacted`.
        call_etcd(control_plane, "compaction", revision=write_revisions(control_plane, 2 * LOST_REVISION_COUNT))
    control_plane.start_api_server()
    if revision == "overtaken":  # The API server can now serve a watch from the old revision, of another history.
        write_revisions(control_plane, 2 * LOST_REVISION_COUNT)
    new_revision = cluster.api.create(builders.build_priority_class(generate_name("new"), 1))["metadata"]
    assert (int(new_revision["resourceVersion"]) < last_revision) == (revision == "behind")
    cluster.api_proxy.restore_traffic()
    start_time = time.monotonic()

    wait_until(lambda: is_defaulted_to(cluster, "restored"), 30)
    print(f"\nrecovered after {time.monotonic() - start_time:.1f} s")

    def list_relisted_kinds():
        messages = (line["msg"] for line in cluster.server.read_log()[log_offset:])
        return {message.split()[2] for message in messages if message.startswith("listed ")}

    wait_until(lambda: list_relisted_kinds() >= {*STATE_KINDS, "ConfigMap", "StatefulSet"})
    if revision == "overtaken":  # Once is enough, since it takes a lease duration.
        wait_until(lambda: cluster.server.fetch_metric("podwright_leader") and "Pod" in list_relisted_kinds())
