"""Self-managed certificates on a real API server, with two replicas behind the Service and the generated RBAC rules."""

import base64
import signal
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.installed import InstalledCluster, count_log_lines, fetch_serving_certificate
from tests.support.paths import REPOSITORY_ROOT
from tests.support.wait import wait_until
from webhook import pki
from webhook.api.kinds import build_api_path
from webhook.controllers.certificates.secret import CertificateSecret
from webhook.install.names import (
    APP_NAME,
    MUTATING_CONFIGURATION_NAME,
    SELF_MANAGED_SECRET_NAME,
    format_service_host,
)
from webhook.sandbox.server import build_config_map

HOST = format_service_host(APP_NAME)


@pytest.fixture(scope="module")
def cluster(kubernetes):
    # OpenShift enables this plugin, which requires extra permissions to set ownerReferences.
    plugin_flag = "--enable-admission-plugins=OwnerReferencesPermissionEnforcement"
    with InstalledCluster.start(kubernetes, plugin_flag, controllers=False) as cluster:
        cluster.apply_default_manifests()
        cluster.add_endpoints(cluster.start_replica(), cluster.start_replica())
        yield cluster


def compute_past_time(**duration):
    return datetime.now(UTC) - timedelta(**duration)


def wait_until_served(cluster, *, excluding):
    """Wait until all replicas serve the Secret's certificate and it is not in `excluding`. Return the Secret."""

    def find_served_secret():
        secret = cluster.fetch_certificate_secret()
        if not secret.serving_key_pair or (certificate := secret.serving_key_pair.certificate) in excluding:
            return None
        is_served = all(fetch_serving_certificate(replica) == certificate for replica in cluster.replicas)
        return secret if is_served else None

    return wait_until(find_served_secret)


def wait_until_ca_bundle_published(cluster):
    wait_until(lambda: cluster.fetch_ca_bundles() == {cluster.fetch_certificate_secret().to_secret_data()["ca.crt"]})


def test_concurrently_started_replicas_share_one_trusted_certificate(cluster):
    assert cluster.is_mutating_pods()
    secret = cluster.fetch_certificate_secret()
    assert [fetch_serving_certificate(replica) for replica in cluster.replicas] == [
        secret.serving_key_pair.certificate
    ] * 2
    assert sum(count_log_lines(replica, "stored a new CA") for replica in cluster.replicas) == 1
    assert pki.get_subject_alt_names(secret.serving_key_pair.certificate) == [HOST]
    assert secret.serving_key_pair.key.curve.name == "secp256r1"
    expiry_timestamp = cluster.replicas[0].fetch_metric("podwright_certificate_expiry_timestamp_seconds")
    assert expiry_timestamp == secret.serving_key_pair.certificate.not_valid_after_utc.timestamp()


def test_default_permissions_suffice_to_reconcile_admission_policy(cluster):
    original_data = cluster.api.get("ConfigMap", APP_NAME, APP_NAME)["data"]
    cluster.api.apply(build_config_map({"priority": {"allowed": []}}))
    wait_until(lambda: cluster.api.get("ValidatingAdmissionPolicyBinding", "podwright-guard"))
    cluster.api.patch("ConfigMap", APP_NAME, APP_NAME, {"data": original_data}).require_body()
    wait_until(lambda: not cluster.api.get("ValidatingAdmissionPolicy", "podwright-guard"))
    assert [line for replica in cluster.replicas for line in replica.read_log() if line["level"] != "info"] == []


@pytest.mark.parametrize(
    "request_arguments",
    [
        "get secret/other -n podwright",
        "list secrets -n podwright",
        "create secrets -n podwright",
        "get secret/podwright-tls -n default",
        "patch configmap/podwright -n podwright",
        "patch pods -A",
        "create mutatingwebhookconfigurations",
        "patch mutatingwebhookconfiguration/other",
        "delete validatingadmissionpolicy/other",
    ],
)
def test_service_account_has_no_excess_permission(cluster, request_arguments):
    result = cluster.run_kubectl(
        "auth", "can-i", "--as=system:serviceaccount:podwright:podwright", *request_arguments.split(), check=False
    )
    assert result.stdout == "no\n"


def test_pods_are_mutated_while_serving_certificate_is_renewed(cluster):
    old_secret = cluster.fetch_certificate_secret()
    expiring_key_pair = pki.issue_certificate(old_secret.ca_key_pair, [HOST], now=compute_past_time(days=250))
    with cluster.create_pods_continuously():
        cluster.patch_certificate_secret(replace(old_secret, serving_key_pair=expiring_key_pair))
        new_secret = wait_until_served(
            cluster, excluding=[old_secret.serving_key_pair.certificate, expiring_key_pair.certificate]
        )
    assert new_secret.trusted_cas == old_secret.trusted_cas


def test_pods_are_mutated_while_ca_is_replaced(cluster):
    old_secret = cluster.fetch_certificate_secret()
    with cluster.create_pods_continuously():
        cluster.api.patch("Secret", SELF_MANAGED_SECRET_NAME, APP_NAME, {"data": {"ca.key": None}}).require_body()
        new_secret = wait_until_served(cluster, excluding=[old_secret.serving_key_pair.certificate])
    assert new_secret.trusted_cas == (new_secret.ca_key_pair.certificate, *old_secret.trusted_cas)
    wait_until_ca_bundle_published(cluster)


def test_pods_are_mutated_when_secret_is_deleted(cluster):
    old_secret = cluster.fetch_certificate_secret()
    with cluster.create_pods_continuously():
        cluster.api.delete("Secret", SELF_MANAGED_SECRET_NAME, APP_NAME)
        new_secret = wait_until_served(cluster, excluding=[old_secret.serving_key_pair.certificate])
    assert new_secret.ca_key_pair != old_secret.ca_key_pair


def test_pods_are_mutated_when_previous_ca_is_removed(cluster):
    old_secret, ca = cluster.fetch_certificate_secret(), pki.generate_ca(now=compute_past_time(hours=2))
    with cluster.create_pods_continuously():
        cluster.patch_certificate_secret(
            CertificateSecret((ca.certificate, *old_secret.trusted_cas), ca, pki.issue_certificate(ca, [HOST]))
        )
        wait_until(lambda: cluster.fetch_certificate_secret().trusted_cas == (ca.certificate,))
        wait_until_ca_bundle_published(cluster)


def test_pods_are_mutated_when_older_secret_is_restored(cluster):
    current_secret, ca = cluster.fetch_certificate_secret(), pki.generate_ca(now=compute_past_time(days=30))
    backup = CertificateSecret((ca.certificate,), ca, pki.issue_certificate(ca, [HOST], now=compute_past_time(days=30)))
    with cluster.create_pods_continuously():
        cluster.patch_certificate_secret(backup)
        assert wait_until_served(cluster, excluding=[current_secret.serving_key_pair.certificate]) == backup
        wait_until_ca_bundle_published(cluster)


def test_replica_recovers_when_started_with_expired_secret(cluster):
    for replica in list(cluster.replicas):
        cluster.remove_endpoint(replica)
        replica.child.process.send_signal(signal.SIGINT)
        assert replica.child.process.wait(30) == 0
    ca = pki.generate_ca(now=compute_past_time(days=4000))
    cluster.patch_certificate_secret(
        CertificateSecret((ca.certificate,), ca, pki.issue_certificate(ca, [HOST], now=compute_past_time(days=400)))
    )
    cluster.add_endpoints(cluster.start_replica(), cluster.start_replica())
    assert cluster.is_mutating_pods()
    assert ca.certificate not in cluster.fetch_certificate_secret().trusted_cas


def test_controller_repairs_ca_bundle_and_preserves_other_fields(cluster):
    kind = "MutatingWebhookConfiguration"
    configuration = cluster.api.get(kind, MUTATING_CONFIGURATION_NAME)
    foreign_ca_bundle = base64.b64encode(pki.generate_ca().certificate_pem).decode()
    pod_webhook, mirror_pod_webhook = configuration["webhooks"]
    pod_webhook["clientConfig"]["caBundle"] = foreign_ca_bundle
    pod_webhook["namespaceSelector"]["matchExpressions"].append({"key": "control-plane", "operator": "DoesNotExist"})
    pod_webhook["timeoutSeconds"] = 2
    mirror_pod_webhook["clientConfig"] = {"url": "https://127.0.0.1:1/mutate", "caBundle": foreign_ca_bundle}
    cluster.api.request("PUT", build_api_path(kind, name=MUTATING_CONFIGURATION_NAME), configuration).require_body()

    pod_webhook["clientConfig"]["caBundle"] = cluster.fetch_certificate_secret().to_secret_data()["ca.crt"]
    wait_until(lambda: cluster.api.get(kind, MUTATING_CONFIGURATION_NAME)["webhooks"] == configuration["webhooks"])
    wait_until(cluster.is_mutating_pods)


def test_webhook_resumes_when_deleted_configurations_are_reapplied(cluster):
    old_secret = cluster.fetch_certificate_secret()
    cluster.unregister_webhooks()
    wait_until(lambda: not cluster.is_mutating_pods())
    cluster.apply_default_manifests()
    wait_until(cluster.is_mutating_pods)
    assert cluster.fetch_certificate_secret() == old_secret


def test_kubectl_diff_reports_no_drift(cluster):
    cluster.api.delete("ConfigMap", APP_NAME, APP_NAME)  # Other tests have edited it.
    for apply_mode in ("--server-side=false", "--server-side"):
        cluster.run_kubectl("apply", apply_mode, "-k", REPOSITORY_ROOT / "manifests")
        assert cluster.fetch_ca_bundles() == {cluster.fetch_certificate_secret().to_secret_data()["ca.crt"]}
        assert cluster.run_kubectl("diff", apply_mode, "-k", REPOSITORY_ROOT / "manifests").stdout == ""


def test_replica_is_unready_until_ca_bundle_trusts_its_certificate(cluster):
    role = cluster.api.get("ClusterRole", APP_NAME)
    read_only_rules = [rule | {"verbs": ["get", "list", "watch"]} for rule in role["rules"]]
    cluster.api.patch("ClusterRole", APP_NAME, "", {"rules": read_only_rules}).require_body()
    cluster.api.patch("Secret", SELF_MANAGED_SECRET_NAME, APP_NAME, {"data": {"ca.key": None}}).require_body()
    wait_until(lambda: count_log_lines(cluster.wait_for_leader(), "certificates failed on caBundle"))
    cluster.api.apply(build_config_map({"limits": {"defaults": {"requests": {"cpu": "20m"}}}}))
    new_replica = cluster.start_replica()
    with cluster.create_pods_continuously() as wait_for_more_pods:
        wait_until(lambda: "caBundle" in new_replica.probe("/readyz")[1])
        wait_for_more_pods(50)
        assert not new_replica.is_ready()
        cluster.api.patch("ClusterRole", APP_NAME, "", {"rules": role["rules"]}).require_body()
        cluster.add_endpoints(new_replica)


def test_logs_contain_no_private_key(cluster):
    logs = "".join(path.read_text() for path in cluster.control_plane.directory.glob("podwright-*.log"))
    assert "stored a new CA" in logs
    assert "PRIVATE KEY" not in logs
    assert cluster.fetch_certificate_secret().to_secret_data()["tls.key"][:40] not in logs
