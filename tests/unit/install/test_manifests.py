"""`podwright manifests`, `podwright certs`, and the generated files in the repository."""

import base64
import re
import stat

import msgspec
import pytest
import yaml
from click.testing import CliRunner

from manifests.generate import render_generated_files
from tests.support import tools
from tests.support.command import run_podwright
from tests.support.installed import run_command
from tests.support.paths import REPOSITORY_ROOT
from webhook import pki
from webhook.api.node import Node
from webhook.cli.main import main
from webhook.install.names import TENANT_ROLE_NAME
from webhook.install.objects import build_install_manifests
from webhook.install.parameters import InstallParameters
from webhook.install.placeholders import build_placeholder_pod


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pki.write_certificate_files(tmp_path, ["example.com"])
    (tmp_path / "stand-in.yaml").write_text("# Kept: ünïcode, {{ braces }}\nstandIn: true\n")
    (tmp_path / "typo.yaml").write_text("mode: enforce\nstandin: true\n")


def invoke_cli(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def render_manifests(*arguments):
    result = invoke_cli("manifests", *arguments)
    assert result.exit_code == 0, result.output
    return list(yaml.safe_load_all(result.stdout))


def filter_by_kind(kind, manifests):
    return [manifest for manifest in manifests if manifest["kind"] == kind]


def list_webhooks(manifests):
    return [webhook for manifest in manifests for webhook in manifest.get("webhooks", ())]


def list_server_rules(manifests):
    """Return the RBAC rules of all roles except the tenant role."""
    roles = [manifest for manifest in manifests if manifest["kind"].endswith("Role")]
    return [rule for role in roles if role["metadata"]["name"] != TENANT_ROLE_NAME for rule in role["rules"]]


def test_generated_files_are_up_to_date():
    outdated = [
        path
        for path, text in render_generated_files(REPOSITORY_ROOT).items()
        if (REPOSITORY_ROOT / path).read_text() != text
    ]
    assert outdated == [], "run `make manifests`"


def test_pods_run_as_non_root_without_fixed_uid():
    [deployment] = filter_by_kind("Deployment", build_install_manifests(InstallParameters()))
    node = msgspec.convert({"metadata": {"name": "node-1"}}, Node)
    for pod in (deployment["spec"]["template"], build_placeholder_pod(node, {}, "pause", "podwright")):
        assert pod["spec"]["securityContext"]["runAsNonRoot"]
        assert not re.search("runAsUser|runAsGroup|fsGroup", str(pod))
    assert re.search(r"^USER [1-9]\d*:\d+$", (REPOSITORY_ROOT / "Dockerfile").read_text(), re.MULTILINE)


def test_manifests_output_equals_generated_file():
    expected = (REPOSITORY_ROOT / "manifests/podwright.yaml").read_text().partition("\n")[2]
    assert run_podwright("manifests").stdout == expected


@pytest.mark.parametrize("tls", ["self", "cert-manager"])
def test_manifests_contain_no_secret_or_ca_bundle(tls):
    manifests = render_manifests("--tls", tls, "--config=stand-in.yaml")
    assert filter_by_kind("Secret", manifests) == []
    assert {key for webhook in list_webhooks(manifests) for key in webhook["clientConfig"]} == {"service"}


def test_webhooks_fail_open_with_short_timeout_by_default():
    assert {(webhook["failurePolicy"], webhook["timeoutSeconds"]) for webhook in list_webhooks(render_manifests())} == {
        ("Ignore", 3)
    }


def test_rules_contain_no_wildcard():
    manifests = render_manifests("--config=stand-in.yaml")
    for rule in [
        *list_server_rules(manifests),
        *(rule for webhook in list_webhooks(manifests) for rule in webhook["rules"]),
    ]:
        assert "*" not in str({key: value for key, value in rule.items() if key != "scope"})


def test_webhook_configurations_disable_aks_admissions_enforcer():
    annotations = [manifest["metadata"]["annotations"] for manifest in render_manifests() if "webhooks" in manifest]
    assert annotations == [{"admissions.enforcer/disabled": "true"}] * 2


def test_server_write_permissions_are_limited_to_podwright_objects():
    write_rules = [
        rule for rule in list_server_rules(render_manifests()) if set(rule["verbs"]) - {"get", "list", "watch"}
    ]
    assert write_rules
    assert all("podwright" in rule["resourceNames"][0] for rule in write_rules)


@pytest.mark.parametrize("options", [["--tls=cert-manager"], ["--tls=files", "--ca-file=ca.crt"]])
def test_server_cannot_access_secrets_or_patch_webhook_configurations_when_certificate_is_mounted(options):
    manifests = render_manifests(*options)
    verbs = {resource: rule["verbs"] for rule in list_server_rules(manifests) for resource in rule["resources"]}
    assert "secrets" not in verbs
    assert verbs["validatingwebhookconfigurations"] == verbs["mutatingwebhookconfigurations"] == ["list", "watch"]
    pod = filter_by_kind("Deployment", manifests)[0]["spec"]["template"]["spec"]
    assert pod["volumes"] == [{"name": "tls", "secret": {"secretName": "podwright-serving"}}]
    assert f"--tls-dir={pod['containers'][0]['volumeMounts'][0]['mountPath']}" in pod["containers"][0]["args"]


def test_order_adds_only_pod_patches_and_storage_class_reads(tmp_path):
    (tmp_path / "order.yaml").write_text("upkeep: {action: order}")
    default_rules = list_server_rules(render_manifests())
    rules = [rule for rule in list_server_rules(render_manifests("--config=order.yaml")) if rule not in default_rules]
    assert [(*rule["resources"], *rule["verbs"]) for rule in rules] == [("pods", "patch"), ("storageclasses", "get")]


def test_pod_policy_lists_exempt_namespaces_and_has_no_variables(tmp_path):
    (tmp_path / "move.yaml").write_text("{upkeep: {action: move}, exemptNamespaces: [infra, team-*]}")
    [policy] = filter_by_kind("ValidatingAdmissionPolicy", render_manifests("--config=move.yaml"))
    assert "'^(infra|team-.*)$'" in policy["spec"]["validations"][-1]["expression"]
    assert "variables" not in str(policy)


def test_cleanup_rejects_in_cluster_with_kubeconfig():
    result = invoke_cli("cleanup", "--in-cluster", "--context=a")
    assert (result.exit_code, "--in-cluster cannot be combined" in result.stderr) == (2, True)


def test_cert_manager_issues_service_certificate_and_injects_signing_ca():
    manifests = render_manifests("--tls=cert-manager", "--namespace=infra")
    ca_certificate, serving_certificate = filter_by_kind("Certificate", manifests)
    issuers = {issuer["metadata"]["name"]: issuer["spec"] for issuer in filter_by_kind("Issuer", manifests)}
    assert (serving_certificate["spec"]["dnsNames"], serving_certificate["spec"]["secretName"]) == (
        ["podwright.infra.svc"],
        "podwright-serving",
    )
    assert issuers[serving_certificate["spec"]["issuerRef"]["name"]] == {
        "ca": {"secretName": ca_certificate["spec"]["secretName"]}
    }
    sources = [manifest["metadata"]["annotations"]["cert-manager.io/inject-ca-from"] for manifest in manifests[-2:]]
    assert sources == [f"infra/{ca_certificate['metadata']['name']}"] * 2


def test_config_map_contains_config_text_verbatim(tmp_path):
    [config_map] = filter_by_kind("ConfigMap", render_manifests("--config=stand-in.yaml"))
    assert config_map["data"] == {"config.yaml": (tmp_path / "stand-in.yaml").read_text()}


@pytest.mark.parametrize("namespace", ["kube-system", "default"])
def test_manifests_omit_namespace_when_it_is_built_in(namespace):
    assert filter_by_kind("Namespace", render_manifests("--namespace", namespace)) == []


def test_manifests_prints_only_webhook_configurations_without_private_key_when_url_is_set(tmp_path):
    ca, certificate, key = ((tmp_path / name).read_bytes() for name in ("ca.crt", "tls.crt", "tls.key"))
    (tmp_path / "bundle.pem").write_bytes(ca + key + certificate)
    manifests = render_manifests("--url=https://example.com:8443/", "--ca-file=bundle.pem")
    assert [manifest["metadata"]["name"] for manifest in manifests] == ["zz-podwright", "podwright"]
    expected = {"url": "https://example.com:8443/mutate", "caBundle": base64.b64encode(ca + certificate).decode()}
    assert list_webhooks(manifests)[0]["clientConfig"] == expected


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ("manifests --config=typo.yaml", "typo.yaml:2: standin: unknown key"),
        ("manifests --config=absent.yaml", "absent.yaml"),
        ("manifests --namespace=Not_One", "not a namespace name"),
        ("manifests --image=", "not an image reference"),
        ("manifests --url=https://example.com", "--ca-file is required with --url or --tls files"),
        ("manifests --tls=files", "--ca-file is required with --url or --tls files"),
        ("manifests --ca-file=ca.crt", "not allowed otherwise"),
        ("manifests --url=http://example.com --ca-file=ca.crt", "https://HOST"),
        ("manifests --url=https://example.com:port --ca-file=ca.crt", "port"),
        ("manifests --url=https://example.com --ca-file=tls.key", "tls.key: contains no PEM certificate"),
        ("manifests --url=https://example.com --ca-file=ca.crt --tls=self", "--tls has no effect with --url"),
        ("certs .", "use --force"),
        ("certs new --san=not/a/name", "neither a DNS name nor an IP address"),
        ("certs ca.crt/below", "Not a directory"),
    ],
)
def test_command_prints_error_and_no_output_when_input_is_invalid(arguments, expected_error):
    result = invoke_cli(*arguments.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert expected_error in result.stderr


def test_certs_writes_private_key_and_certificate_with_requested_names(tmp_path):
    assert invoke_cli("certs", "new", "--san=podwright.infra.svc", "--san=192.0.2.1").exit_code == 0
    ca, certificate, key = (tmp_path / "new" / name for name in ("ca.crt", "tls.crt", "tls.key"))
    key_pair = pki.parse_key_pair(certificate.read_bytes(), key.read_bytes())
    assert pki.is_signed_by(key_pair.certificate, *pki.parse_certificates(ca.read_bytes()))
    assert pki.get_subject_alt_names(key_pair.certificate) == [
        "localhost",
        "127.0.0.1",
        "::1",
        "podwright.infra.svc",
        "192.0.2.1",
    ]
    assert stat.S_IMODE(key.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    "example_path", sorted((REPOSITORY_ROOT / "manifests/examples").glob("*.yaml")), ids=lambda path: path.name
)
def test_manifests_accepts_example_config(example_path):
    assert (
        filter_by_kind("ConfigMap", render_manifests(f"--config={example_path}"))[0]["data"]["config.yaml"]
        == example_path.read_text()
    )


def test_workflows_pass_actionlint():
    workflows = list((REPOSITORY_ROOT / ".github/workflows").glob("*.yaml"))
    assert workflows
    assert run_command(tools.ensure_actionlint(), *workflows).stdout == ""
