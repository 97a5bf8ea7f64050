"""Tests `podwright doctor` on the default manifests. Each test injects one fault and expects its finding."""

import base64
import json
import signal
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.command import run_podwright
from tests.support.installed import MUTATE_ALL_CONFIG, InstalledCluster
from tests.support.wait import wait_until
from tests.support.webhook_cluster import WebhookCluster, grant_permissions
from webhook import pki
from webhook.api.kinds import build_api_path
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.cli.connection import run_with_client
from webhook.controllers.certificates.secret import CertificateSecret
from webhook.install.admission_policy import ADMISSION_POLICY_KINDS, ADMISSION_POLICY_NAME
from webhook.install.names import (
    APP_NAME,
    MUTATING_CONFIGURATION_NAME,
    VALIDATING_CONFIGURATION_NAME,
    format_service_host,
)
from webhook.install.parameters import FEATURE_HOST_LIMITS, TLS_SELF_MANAGED
from webhook.reports.doctor.report import CHECKS, run_doctor_checks
from webhook.sandbox import builders
from webhook.sandbox.builders import RACK_LABEL
from webhook.sandbox.server import WebhookProcess, build_config_map

POOL = {"label": "example.com/dedicated", "value": "db", "requirePodLabels": {"tier": "db"}}


def list_findings(cluster, namespace=APP_NAME):
    kubeconfig = str(cluster.control_plane.kubeconfig)
    report = run_with_client(kubeconfig, None, lambda client: run_doctor_checks(client, namespace, None))
    return [finding for check in report.checks for finding in check.findings]


def wait_for_finding(cluster, finding_id, expected_text=""):
    """Wait for a finding `finding_id` whose message has `expected_text`. Assert that `remedy` is set; return it."""

    def find_finding():
        for finding in list_findings(cluster):
            if finding.id == finding_id and expected_text in finding.message:
                return finding
        return None

    finding = wait_until(find_finding)
    assert finding.remedy
    return finding


def configure(cluster, **settings):
    cluster.api.apply(build_config_map(MUTATE_ALL_CONFIG | settings))


@contextmanager
def patch_temporarily(cluster, kind, name, patch, namespace=""):
    """Apply the JSON merge patch `patch`, and roll it back on exit."""
    path, original = build_api_path(kind, namespace, name), cluster.api.get(kind, name, namespace)
    cluster.api.request("PATCH", path, patch, content_type="application/merge-patch+json").require_body()
    try:
        yield original
    finally:
        del original["metadata"]["resourceVersion"]
        rollback = [{"op": "add", "path": f"/{key}", "value": original[key]} for key in patch if key != "metadata"]
        rollback.append({"op": "add", "path": "/metadata/labels", "value": original["metadata"].get("labels", {})})
        cluster.api.request("PATCH", path, rollback, content_type="application/json-patch+json").require_body()


def label_node_temporarily(cluster, node, labels):
    return patch_temporarily(cluster, "Node", node, {"metadata": {"labels": labels}})


@pytest.fixture(scope="module")
def installed_cluster(kubernetes):
    with InstalledCluster.start(kubernetes, controllers=True) as cluster:
        for name in ("a1", "a2", "b1", "b2"):
            cluster.api.create(builders.build_node(name, {ZONE_LABEL: name[0], RACK_LABEL: name}))
        cluster.apply_default_manifests()
        cluster.control_plane.create_namespace("shop")
        cluster.add_endpoints(cluster.start_replica())
        yield cluster


@pytest.fixture
def cluster(installed_cluster):
    """The installed cluster with no findings, so that every finding is caused by the test."""
    configure(installed_cluster)
    wait_until(lambda: not list_findings(installed_cluster))
    # The API server continues to enforce a deleted ValidatingAdmissionPolicy for a short time.
    probe_pod = builders.build_pod("p", "shop", nodeName="a1", priorityClassName=APP_NAME)
    wait_until(lambda: installed_cluster.api.try_create(probe_pod, dry_run=True).ok)
    yield installed_cluster
    for kind in ("DaemonSet", "Deployment", "Pod", "LimitRange"):
        installed_cluster.api.delete(kind, namespace="shop")


def test_doctor_passes_every_check_on_valid_installation(cluster):
    process = run_podwright("doctor", "--strict", "-o", "json", f"--kubeconfig={cluster.control_plane.kubeconfig}")
    summaries = {check["name"]: check["summary"] for check in json.loads(process.stdout)["checks"]}
    assert process.returncode == 0
    assert list(summaries) == list(CHECKS)
    assert summaries["webhook"].endswith("changed a pod (limits: limits.defaults; spread: spread.levels)")
    assert summaries["replicas"] == "2 of 2 ready"
    assert not cluster.api.list_objects("Pod", "default") + cluster.api.list_objects("Deployment", "default")


def test_doctor_prints_remediation_and_sets_exit_code_by_severity(cluster):
    arguments = "doctor", f"--kubeconfig={cluster.control_plane.kubeconfig}"
    with label_node_temporarily(cluster, "a1", {ZONE_LABEL: None}):
        default_process, strict_process = run_podwright(*arguments), run_podwright(*arguments, "--strict")
    configure(cluster, priority={"default": "gone"})
    assert f"kubectl label node a1 {ZONE_LABEL}=VALUE" in default_process.stdout
    assert max(map(len, default_process.stdout.splitlines())) <= 80
    assert (default_process.returncode, strict_process.returncode, run_podwright(*arguments).returncode) == (0, 1, 1)
    assert run_podwright(*arguments, "-n", "nowhere").returncode == 2


def test_doctor_verifies_webhook_when_probe_pod_is_denied(cluster):
    cluster.api.create(builders.build_limit_range("minimum", "shop", min={"memory": "1Mi"}))
    undersized_pod = builders.build_pod("p", "shop", builders.build_container(requests={"memory": "1"}))
    wait_until(lambda: not cluster.api.try_create(undersized_pod).ok)
    process = run_podwright("doctor", "--strict", "-n", "shop", f"--kubeconfig={cluster.control_plane.kubeconfig}")
    assert process.returncode == 0, process.stdout
    assert "LimitRanger enabled" in process.stdout


def test_doctor_verifies_webhook_in_observe_mode(cluster):
    configure(cluster, mode="observe")
    wait_until(lambda: not cluster.is_mutating_pods())
    assert list_findings(cluster) == []


def test_doctor_reports_skipped_checks_for_read_only_user(cluster):
    rule = {"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list"]}
    subject = {"kind": "ServiceAccount", "name": "default", "namespace": "shop"}
    token = cluster.api.request("POST", build_api_path("ServiceAccount", "shop", "default") + "/token", {"spec": {}})
    kubeconfig = cluster.control_plane.write_kubeconfig("viewer", token.require_body()["status"]["token"])
    assert run_podwright("doctor", f"--kubeconfig={kubeconfig}").returncode == 2
    cluster.api.create(builders.build_manifest("ClusterRole", "viewer", rules=[rule]))
    role = {"kind": "ClusterRole", "name": "viewer"}
    cluster.api.create(builders.build_manifest("ClusterRoleBinding", "viewer", roleRef=role, subjects=[subject]))
    process = wait_until(
        lambda: (process := run_podwright("doctor", f"--kubeconfig={kubeconfig}")).returncode == 1 and process
    )
    assert "doctor/unproved" in process.stdout
    assert "cluster/forbidden" in process.stdout


def test_doctor_reports_installation_in_other_namespace(cluster):
    finding = next(finding for finding in list_findings(cluster, "shop") if finding.id == "doctor/other-namespace")
    assert f"--install-namespace {APP_NAME}" in finding.remedy


def test_doctor_reports_missing_config(cluster):
    cluster.api.delete("ConfigMap", APP_NAME, APP_NAME)
    wait_for_finding(cluster, "doctor/no-config")


def test_doctor_reports_config_that_needs_other_webhooks_and_permissions(cluster):
    configure(cluster, hosts={"ips": {"a1": ["192.0.2.1"], "nowhere": ["192.0.2.2"]}})
    wait_for_finding(cluster, "doctor/registration-differs", "sideEffects of pods.podwright.dev")
    wait_for_finding(cluster, "doctor/rights-missing", "delete pods")
    wait_for_finding(cluster, "doctor/no-such-node", "hosts.ips lists nowhere")


def test_doctor_reports_stand_in_when_plugins_are_enabled(cluster):
    configure(cluster, standIn=True)
    wait_for_finding(cluster, "doctor/needless-stand-in")
    wait_for_finding(cluster, "doctor/registration-differs", "claims.podwright.dev is missing")


def test_doctor_reports_too_few_replicas(cluster):
    for replica_count, finding_id in ((1, "doctor/few-replicas"), (0, "doctor/no-replicas")):
        with patch_temporarily(cluster, "Deployment", APP_NAME, {"spec": {"replicas": replica_count}}, APP_NAME):
            assert "--replicas=2" in wait_for_finding(cluster, finding_id).remedy


def test_doctor_reports_replicas_on_one_node(cluster):
    patch = {"spec": {"template": {"spec": {"nodeSelector": {HOSTNAME_LABEL: "a1"}}}}}
    with patch_temporarily(cluster, "Deployment", APP_NAME, patch, APP_NAME):
        wait_for_finding(cluster, "doctor/one-node", "a1")


def test_doctor_reports_missing_priority_classes(cluster):
    configure(
        cluster,
        priority={"allowed": ["typo"]},
        overrides=[{"namespaces": ["x"], "priority": {"default": "gone"}}],
    )
    assert wait_for_finding(cluster, "doctor/class-missing", "overrides[0].priority.default").severity == "error"
    assert wait_for_finding(cluster, "doctor/class-missing", '"typo"').severity == "warning"


def test_doctor_reports_rack_name_used_in_two_zones(cluster):
    configure(cluster, spread={"levels": [{"topologyKey": ZONE_LABEL}, {"topologyKey": RACK_LABEL}]})
    with label_node_temporarily(cluster, "b1", {RACK_LABEL: "a1"}):
        wait_for_finding(cluster, "doctor/name-reused", "(a1)")
    # A key with the same value on all nodes is a domain that contains the zones, not a reused name.
    with (
        label_node_temporarily(cluster, "a2", {RACK_LABEL: "a1"}),
        label_node_temporarily(cluster, "b1", {RACK_LABEL: "a1"}),
        label_node_temporarily(cluster, "b2", {RACK_LABEL: "a1"}),
    ):
        wait_until(lambda: not list_findings(cluster))


def test_doctor_reports_spread_levels_without_zone(cluster):
    configure(cluster, spread={"levels": [{"topologyKey": RACK_LABEL}]})
    wait_for_finding(cluster, "doctor/zones-omitted", "2 zones")


def test_doctor_reports_karpenter_without_explicit_levels(cluster):
    with label_node_temporarily(cluster, "a1", {"karpenter.sh/nodepool": "default"}):
        wait_for_finding(cluster, "doctor/karpenter")
        configure(cluster, spread={"levels": [{"topologyKey": ZONE_LABEL}]})
        wait_until(lambda: not list_findings(cluster))


@pytest.mark.parametrize(("mode", "severity"), [("enforce", "error"), ("observe", "warning")])
def test_doctor_reports_running_workload_that_config_denies(cluster, mode, severity):
    cluster.api.apply(builders.build_priority_class("high", 1000))
    cluster.api.create(builders.build_workload("Deployment", "web", "shop", priorityClassName="high"))
    configure(cluster, mode=mode, priority={"allowed": []})
    assert wait_for_finding(cluster, "doctor/would-refuse", "Deployment shop/web").severity == severity


def test_doctor_reports_missing_dedicated_taint_with_working_command(cluster):
    configure(cluster, hosts={"dedicated": [POOL]})
    wait_for_finding(cluster, "doctor/no-such-node", "hosts.dedicated[0]")
    with patch_temporarily(cluster, "Node", "b2", {"metadata": {"labels": {POOL["label"]: "db"}}, "spec": {}}):
        command = wait_for_finding(cluster, "doctor/taint-missing", "b2").remedy.split("`")[1]
        cluster.run_kubectl(*command.split()[1:])
        wait_until(lambda: not list_findings(cluster))


def test_doctor_reports_excluded_and_unauthorized_daemon_sets(cluster):
    cluster.api.create(builders.build_workload("DaemonSet", "everywhere", "shop", tolerations=[{"operator": "Exists"}]))
    cluster.api.create(builders.build_workload("DaemonSet", "backup", "shop", labels={"tier": "db"}))
    cluster.api.create(builders.build_workload("DaemonSet", "unrelated", "shop"))
    configure(cluster, hosts={"dedicated": [POOL]})
    with label_node_temporarily(cluster, "b2", {POOL["label"]: "db"}):
        wait_for_finding(cluster, "doctor/daemon-not-entitled", "shop/everywhere")
        assert POOL["label"] in wait_for_finding(cluster, "doctor/daemon-kept-off", "shop/backup").remedy
        assert not [
            finding for finding in list_findings(cluster) if "unrelated" in finding.message or "refuse" in finding.id
        ]


def test_doctor_reports_unenforced_and_exceeded_host_limit(cluster):
    cluster.api.create(
        builders.build_pod("large", "shop", builders.build_container(requests={"cpu": "4"}), nodeName="a2")
    )
    limits = [{"nodeSelector": {HOSTNAME_LABEL: name}, "cpu": "2"} for name in ("a2", "nowhere")]
    configure(cluster, hosts={"limits": limits})
    wait_for_finding(cluster, "doctor/limit-not-kept", "a2")
    wait_for_finding(cluster, "doctor/no-such-node", "hosts.limits[1]")
    grant_permissions(cluster.control_plane, TLS_SELF_MANAGED, FEATURE_HOST_LIMITS)
    wait_for_finding(cluster, "doctor/over-limit", "a2")
    configure(cluster)
    wait_until(lambda: not cluster.api.get("PriorityClass", "podwright-placeholder"))


class TestWithWebhookStopped:
    """Faults that a running webhook would reconcile immediately."""

    @pytest.fixture(scope="class")
    @staticmethod
    def stopped_cluster(installed_cluster):
        configure(installed_cluster, priority={"allowed": []})
        wait_until(lambda: installed_cluster.api.get(ADMISSION_POLICY_KINDS[1], ADMISSION_POLICY_NAME))
        installed_cluster.remove_endpoint(replica := installed_cluster.replicas[0])
        replica.child.process.send_signal(signal.SIGINT)
        replica.child.process.wait(30)
        yield installed_cluster
        installed_cluster.apply_default_manifests()
        installed_cluster.add_endpoints(installed_cluster.start_replica())

    def test_doctor_reports_unreachable_endpoints(self, stopped_cluster):
        wait_for_finding(stopped_cluster, "doctor/no-answer", "/mutate")
        wait_for_finding(stopped_cluster, "doctor/no-answer", "/validate")

    def test_doctor_reports_outdated_and_missing_admission_policy(self, stopped_cluster):
        configure(stopped_cluster, priority={"allowed": ["system-node-critical"]})
        wait_for_finding(stopped_cluster, "doctor/guard-outdated")
        stopped_cluster.api.delete(ADMISSION_POLICY_KINDS[1], ADMISSION_POLICY_NAME)
        wait_for_finding(stopped_cluster, "doctor/guard-missing")

    def test_doctor_reports_invalid_config(self, stopped_cluster):
        stopped_cluster.api.apply(build_config_map({"mood": "observe"}))
        wait_for_finding(stopped_cluster, "config/invalid", "mood")
        configure(stopped_cluster)

    @pytest.mark.parametrize(
        ("days_left", "host", "finding_id", "expected_text"),
        [
            (-1, format_service_host(APP_NAME), "doctor/expired", "the certificate"),
            (5, format_service_host(APP_NAME), "doctor/expiring", "the certificate"),
            (300, "example.com", "doctor/untrusted", "is not for"),
        ],
    )
    def test_doctor_reports_invalid_serving_certificate(
        self, stopped_cluster, days_left, host, finding_id, expected_text
    ):
        valid_secret = stopped_cluster.fetch_certificate_secret()
        issued_at = datetime.now(UTC) - pki.ONE_YEAR + timedelta(days=days_left)
        key_pair = pki.issue_certificate(valid_secret.ca_key_pair, [host], now=issued_at)
        stopped_cluster.patch_certificate_secret(
            CertificateSecret(valid_secret.trusted_cas, valid_secret.ca_key_pair, key_pair)
        )
        wait_for_finding(stopped_cluster, finding_id, expected_text)
        stopped_cluster.patch_certificate_secret(valid_secret)

    @pytest.mark.parametrize(
        ("age_years", "finding_id", "expected_text"),
        [
            (None, "doctor/untrusted", "has no CA"),
            (0, "doctor/untrusted", "no CA in caBundle signed"),
            (11, "doctor/expired", "the CA in caBundle"),
        ],
    )
    def test_doctor_reports_invalid_ca_bundle(self, stopped_cluster, age_years, finding_id, expected_text):
        pem = (
            b""
            if age_years is None
            else pki.generate_ca(now=datetime.now(UTC) - age_years * pki.ONE_YEAR).certificate_pem
        )
        webhooks = stopped_cluster.api.get("MutatingWebhookConfiguration", MUTATING_CONFIGURATION_NAME)["webhooks"]
        webhooks[-1]["clientConfig"]["caBundle"] = base64.b64encode(pem).decode()
        with patch_temporarily(
            stopped_cluster, "MutatingWebhookConfiguration", MUTATING_CONFIGURATION_NAME, {"webhooks": webhooks}
        ):
            wait_for_finding(stopped_cluster, finding_id, expected_text)

    def test_doctor_reports_deleted_secret_and_webhook_configuration(self, stopped_cluster):
        stopped_cluster.api.delete("Secret", "podwright-tls", APP_NAME)
        stopped_cluster.api.delete("ValidatingWebhookConfiguration", VALIDATING_CONFIGURATION_NAME)
        wait_for_finding(stopped_cluster, "doctor/no-certificate")
        wait_for_finding(stopped_cluster, "doctor/not-registered", "ValidatingWebhookConfiguration")


def test_doctor_reports_disabled_plugins_and_webhook_with_other_config(kubernetes, tmp_path):
    with WebhookCluster.start(kubernetes, builtin_plugins=False) as cluster:
        cluster.api.create(builders.build_node("a1", {ZONE_LABEL: "a"}))
        cluster.api.create(builders.build_limit_range("team", "default", default={"cpu": "1"}))
        wait_until(lambda: not list_findings(cluster))
        cluster.configure(standIn=False)
        wait_for_finding(cluster, "doctor/plugin-disabled", "Priority and LimitRanger")

        (tmp_path / "config.yaml").write_text("mode: observe")
        with WebhookProcess(
            tmp_path, f"--kubeconfig={cluster.control_plane.kubeconfig}", f"--config={tmp_path}/config.yaml"
        ) as other_webhook:
            other_webhook.register_webhooks(cluster.control_plane)
            wait_for_finding(cluster, "doctor/other-config", "spread")
