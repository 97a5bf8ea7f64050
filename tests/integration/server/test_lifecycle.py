"""Replicas start, stop, and receive invalid certificates and configs, while pods are being created."""

import re
import socket
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from tests.support.command import run_podwright
from tests.support.installed import (
    MUTATE_ALL_CONFIG,
    InstalledCluster,
    count_log_lines,
    fetch_serving_certificate,
)
from tests.support.paths import REPOSITORY_ROOT
from tests.support.wait import wait_until
from webhook import pki
from webhook.install.admission_policy import ADMISSION_POLICY_NAME
from webhook.install.names import APP_NAME, format_service_host
from webhook.sandbox import builders
from webhook.sandbox.server import build_config_map

SERVING_CA = pki.generate_ca()
# Self-signed, so it is its own CA.
API_SERVER_KEY_PAIR = pki.generate_ca()


def write_key_pair(directory, key_pair):
    """Replace all files in `directory` atomically by swapping a symlink, as the kubelet does for a mounted Secret."""
    version_directory = directory.with_name(f"{directory.name}-{key_pair.certificate.serial_number}")
    version_directory.mkdir()
    (version_directory / "tls.crt").write_bytes(key_pair.certificate_pem)
    (version_directory / "tls.key").write_bytes(key_pair.key_pem)
    (version_directory / "link").symlink_to(version_directory)
    (version_directory / "link").replace(directory)
    return key_pair


def issue_key_pair(**options):
    return pki.issue_certificate(SERVING_CA, [format_service_host(APP_NAME)], **options)


def start_replica(cluster):
    tls_flags = (f"--tls-dir={cluster.tls_dir}", f"--client-ca={cluster.tls_dir.with_name('client.crt')}")
    return cluster.start_replica(*tls_flags, "--drain-seconds=3")


def write_admission_config(directory):
    """Write the files from certs/README.md that give the API server a client certificate, and return its flag."""
    (directory / "client.crt").write_bytes(API_SERVER_KEY_PAIR.certificate_pem)
    (directory / "client.key").write_bytes(API_SERVER_KEY_PAIR.key_pem)
    text = (REPOSITORY_ROOT / "certs/README.md").read_text().replace("/etc/kubernetes/podwright", str(directory))
    for name, content in re.findall(r"```yaml\n# (/\S+)\n(.*?)```", text, re.DOTALL):
        Path(name).write_text(content)
    return f"--admission-control-config-file={directory}/admission.yaml"


@pytest.fixture(scope="module")
def cluster(kubernetes, tmp_path_factory):
    directory = tmp_path_factory.mktemp("lifecycle")
    (directory / "ca.crt").write_bytes(SERVING_CA.certificate_pem)
    with InstalledCluster.start(kubernetes, write_admission_config(directory), controllers=False) as cluster:
        cluster.tls_dir = directory / "tls"
        write_key_pair(cluster.tls_dir, issue_key_pair())
        manifests = run_podwright("manifests", "--tls=files", f"--ca-file={directory}/ca.crt").stdout
        cluster.run_kubectl("apply", "--filename=-", stdin=manifests)
        cluster.api.apply(build_config_map(MUTATE_ALL_CONFIG))
        cluster.add_endpoints(start_replica(cluster), start_replica(cluster))
        yield cluster


def wait_for_metric(cluster, metric, value):
    """Wait until `podwright_<metric>` equals `value` on every replica."""
    wait_until(lambda: all(replica.fetch_metric(f"podwright_{metric}") == value for replica in cluster.replicas))


def is_client_accepted(replica, directory, client_key_pair):
    context = ssl.create_default_context(cadata=SERVING_CA.certificate_pem.decode())
    if client_key_pair:
        (directory / "client.pem").write_bytes(client_key_pair.certificate_pem + client_key_pair.key_pem)
        context.load_cert_chain(directory / "client.pem")
    connection = socket.create_connection(("127.0.0.1", replica.port))
    with context.wrap_socket(connection, server_hostname=format_service_host(APP_NAME)) as tls_connection:
        try:
            tls_connection.sendall(b"GET /mutate HTTP/1.0\r\n\r\n")
            return tls_connection.recv(4) == b"HTTP"
        except OSError:
            return False


def test_server_accepts_only_api_server_when_client_ca_is_set(cluster, tmp_path):
    wait_until(cluster.is_mutating_pods)
    key_pairs = (API_SERVER_KEY_PAIR, pki.generate_ca(), None)
    assert [is_client_accepted(cluster.replicas[0], tmp_path, key_pair) for key_pair in key_pairs] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("fault", ["mismatched", "expired", "missing"])
def test_pods_are_mutated_while_key_pair_on_disk_is_invalid_and_then_renewed(cluster, fault):
    valid_certificate = fetch_serving_certificate(cluster.replicas[0])
    with cluster.create_pods_continuously() as wait_for_more_pods:
        if fault == "mismatched":
            (cluster.tls_dir / "tls.crt").write_bytes(issue_key_pair().certificate_pem)
        elif fault == "expired":
            write_key_pair(cluster.tls_dir, issue_key_pair(now=datetime.now(UTC) - timedelta(days=400)))
        else:
            cluster.tls_dir.unlink()
        wait_for_metric(cluster, "certificate_valid", 0)
        wait_for_more_pods()
        assert {fetch_serving_certificate(replica) for replica in cluster.replicas} == {valid_certificate}
        renewed_key_pair = write_key_pair(cluster.tls_dir, issue_key_pair())
        wait_for_metric(cluster, "certificate_valid", 1)
        assert {fetch_serving_certificate(replica) for replica in cluster.replicas} == {renewed_key_pair.certificate}


def test_invalid_config_is_denied_and_last_valid_config_stays_active_when_validation_is_bypassed(cluster):
    invalid_config_map = build_config_map({"mode": "enfroce"})
    assert (
        "config/invalid: podwright/podwright: config.yaml:3: mode: must be"
        in cluster.api.try_apply(invalid_config_map).message
    )
    validating_configuration = cluster.api.get("ValidatingWebhookConfiguration", APP_NAME)
    with cluster.create_pods_continuously() as wait_for_more_pods:
        cluster.api.delete("ValidatingWebhookConfiguration", APP_NAME)
        wait_until(lambda: cluster.api.try_apply(invalid_config_map).ok)
        wait_for_metric(cluster, "config_valid", 0)
        wait_for_more_pods()
        cluster.api.delete("ConfigMap", APP_NAME, APP_NAME)
        wait_until(
            lambda: all(
                count_log_lines(replica, "was deleted; keeping the last valid config") for replica in cluster.replicas
            )
        )
        wait_for_more_pods()
        cluster.api.apply(build_config_map(MUTATE_ALL_CONFIG))
        wait_for_metric(cluster, "config_valid", 1)
    cluster.api.create(
        builders.build_manifest(
            "ValidatingWebhookConfiguration", APP_NAME, webhooks=validating_configuration["webhooks"]
        )
    )


def test_pods_are_mutated_during_rolling_restart(cluster):
    with cluster.create_pods_continuously() as wait_for_more_pods:
        for old_replica, new_replica in [(replica, start_replica(cluster)) for replica in cluster.replicas]:
            cluster.add_endpoints(new_replica)
            old_replica.child.process.terminate()
            wait_until(lambda replica=old_replica: replica.probe("/readyz") == (503, "shutting down\n"))
            # Requests continue to arrive until the endpoint is removed.
            review_count = old_replica.fetch_metric("podwright_reviews_total")
            wait_until(
                lambda replica=old_replica, count=review_count: replica.fetch_metric("podwright_reviews_total") > count
            )
            cluster.remove_endpoint(old_replica)
            assert old_replica.child.process.wait(30) == 0
            wait_for_more_pods()


def test_stopping_replica_closes_keep_alive_connection_between_requests(cluster):
    old_replica, *other_replicas = cluster.replicas
    cluster.proxy.endpoints[:] = [old_replica.port]
    cluster.proxy.close_connections()
    replacement = start_replica(cluster)
    with cluster.create_pods_continuously(new_connections=False):
        # A Service routes new connections to the other replicas, and does not close established ones.
        cluster.proxy.endpoints[:] = [replica.port for replica in other_replicas]
        assert old_replica.child.terminate() == 0
    cluster.replicas.remove(old_replica)
    cluster.add_endpoints(replacement)


def test_follower_takes_over_controllers_when_leader_is_killed(cluster):
    leader = cluster.wait_for_leader()
    assert sum(replica.fetch_metric("podwright_leader") for replica in cluster.replicas) == 1
    cluster.remove_endpoint(leader)
    leader.child.kill()
    cluster.api.apply(build_config_map(MUTATE_ALL_CONFIG | {"priority": {"allowed": []}}))
    wait_until(lambda: cluster.api.get("ValidatingAdmissionPolicyBinding", ADMISSION_POLICY_NAME))
    assert count_log_lines(cluster.wait_for_leader(), "applied the ValidatingAdmissionPolicy")


def test_leader_releases_lease_while_draining(cluster):
    leader = cluster.wait_for_leader()
    leader.child.process.terminate()
    wait_until(lambda: not cluster.api.get("Lease", APP_NAME, APP_NAME)["spec"].get("holderIdentity"))
    assert cluster.is_mutating_pods()
    assert leader.child.process.wait(30) == 0
