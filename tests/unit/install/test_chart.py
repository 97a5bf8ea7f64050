"""The Helm chart renders the same objects as `podwright manifests`."""

import base64
import json

import pytest
import yaml

from tests.support import tools
from tests.support.installed import run_command
from tests.support.paths import REPOSITORY_ROOT
from webhook import pki
from webhook.documents.config import parse_config
from webhook.install.objects import build_release_manifests
from webhook.install.parameters import FEATURE_UPKEEP_MOVE, VERSION, InstallParameters, compute_enabled_features
from webhook.policy.config import Config

CHART_DIRECTORY = REPOSITORY_ROOT / "manifests/chart"
CA_PEM = pki.generate_ca().certificate_pem.decode()
SPECIAL_CHARACTER_ANNOTATIONS = {"example.com/note": 'yes: "{{ .Release.Name }}"\n- <b> # ü'}
HOSTS = {"limits": [{"nodeSelector": {"pool": "a"}, "cpu": "2"}], "ips": {"node-1": ["192.0.2.11"]}}
HARD_CONSTRAINT = {"topologyKey": "example.com/rack", "whenUnsatisfiable": "DoNotSchedule"}
DIGEST_IMAGE = f"example.com/podwright:1@sha256:{'0a' * 32}"
NODE_TERM = {"matchExpressions": [{"key": "pool", "operator": "In", "values": ["system"]}]}
REQUIRED_AFFINITY = {
    "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [NODE_TERM]}}
}
PREFERRED_AFFINITY = {
    "nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": NODE_TERM}]},
    "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "rack"}]},
}
SPREAD_CONSTRAINTS = [
    HARD_CONSTRAINT | {"maxSkew": 1},
    {"topologyKey": "a", "maxSkew": 2, "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": {}},
]
POD_LABELS = {"team": "true", "empty": "", "app.kubernetes.io/component": "other"}
EXEMPT_NAMESPACES = ["y", "1e3", *(f"team-{index}-*" for index in range(600))]
OVERRIDES = [
    {"namespaces": ["a"], "upkeep": {"action": "move"}},
    {"namespaces": ["b"], "spread": {"levels": [HARD_CONSTRAINT]}},
]

# Each case is (chart values, features that do not come from the config, equivalent InstallParameters fields).
CASES = {
    "defaults": ({}, {"self"}, {}),
    "stand-in": ({"config": {"standIn": True, "exemptNamespaces": ["y", "1e3"]}}, {"self"}, {}),
    "hosts": ({"config": {"hosts": HOSTS}, "networkPolicy": True}, {"self", "networkPolicy"}, {}),
    "no-upkeep": ({"config": {"upkeep": {"action": "none"}, "spread": {"levels": [HARD_CONSTRAINT]}}}, {"self"}, {}),
    "order": ({"config": {"upkeep": {"action": "order"}, "spread": {"levels": [{"topologyKey": "a"}]}}}, {"self"}, {}),
    "move-in-an-override": ({"config": {"upkeep": {"action": "none"}, "overrides": OVERRIDES}}, {"self"}, {}),
    "move-by-pod-label": (
        {"config": {"overrides": [{"podSelector": {"matchLabels": {"app": "web"}}, "upkeep": {"action": "move"}}]}},
        {"self"},
        {},
    ),
    "move-with-exemptions": (
        {
            "config": {"upkeep": {"action": "move"}, "exemptNamespaces": EXEMPT_NAMESPACES},
            "affinity": REQUIRED_AFFINITY,
        },
        {"self"},
        {"exempt_namespaces": EXEMPT_NAMESPACES, "affinity": REQUIRED_AFFINITY},
    ),
    "operator-values": (
        {
            "config": {"standIn": True},
            "networkPolicy": True,
            "image": DIGEST_IMAGE,
            "podLabels": POD_LABELS,
            "serviceAccountAnnotations": SPECIAL_CHARACTER_ANNOTATIONS,
            "priorityClassName": "1e3",
            "affinity": PREFERRED_AFFINITY,
            "topologySpreadConstraints": SPREAD_CONSTRAINTS,
            "hostNetwork": True,
            "ports": {"webhook": 10260, "metrics": 10261},
        },
        {"self", "networkPolicy"},
        {
            "image": DIGEST_IMAGE,
            "pod_labels": POD_LABELS,
            "service_account_annotations": SPECIAL_CHARACTER_ANNOTATIONS,
            "priority_class_name": "1e3",
            "affinity": PREFERRED_AFFINITY,
            "topology_spread_constraints": SPREAD_CONSTRAINTS,
            "host_network": True,
            "webhook_port": 10260,
            "metrics_port": 10261,
        },
    ),
    "host-limits": ({"config": {"hosts": {"limits": HOSTS["limits"]}}}, {"self"}, {}),
    "host-ips": ({"config": {"hosts": {"ips": HOSTS["ips"]}}}, {"self"}, {}),
    "own-files": (
        {"tls": "files", "caBundle": CA_PEM},
        {"files"},
        {"ca_bundle": base64.b64encode(CA_PEM.encode()).decode()},
    ),
    "cert-manager": ({"tls": "cert-manager", "monitoring": True}, {"cert-manager", "monitoring"}, {}),
    "mutual-tls": ({"clientCA": CA_PEM}, {"self", "mutualTLS"}, {"client_ca": CA_PEM}),
    "everything": (
        {
            "config": {"standIn": True, "hosts": HOSTS},
            "tls": "files",
            "caBundle": CA_PEM,
            "clientCA": CA_PEM,
            "image": "example.com/podwright:1",
            "replicas": 3,
            "podAnnotations": SPECIAL_CHARACTER_ANNOTATIONS,
            "monitoring": True,
            "monitoringLabels": {"release": "on"},
            "nodeSelector": {"pool": "true"},
            "tolerations": [{"operator": "Exists"}],
            "imagePullSecrets": [{"name": "registry"}],
        },
        {"files", "mutualTLS", "monitoring"},
        {
            "ca_bundle": base64.b64encode(CA_PEM.encode()).decode(),
            "client_ca": CA_PEM,
            "image": "example.com/podwright:1",
            "replicas": 3,
            "pod_annotations": SPECIAL_CHARACTER_ANNOTATIONS,
            "monitoring_labels": {"app.kubernetes.io/name": "podwright", "release": "on"},
            "node_selector": {"pool": "true"},
            "tolerations": [{"operator": "Exists"}],
            "image_pull_secrets": [{"name": "registry"}],
        },
    ),
}


@pytest.fixture(params=[3, 4], ids="helm-{}".format)
def helm(request):
    return tools.ensure_helm(request.param)


def render_chart(helm, values, **options):
    # A namespace that YAML would read as a number.
    flags = ("--namespace=1e3", "--kube-version=1.30.0", "--values=-")
    return run_command(helm, "template", "any-name", CHART_DIRECTORY, *flags, stdin=json.dumps(values), **options)


def index_by_kind_and_name(manifests):
    return {(manifest["kind"], manifest["metadata"]["name"]): manifest for manifest in manifests if manifest}


@pytest.mark.parametrize("case", CASES)
def test_chart_renders_same_objects_as_manifests_command(helm, case):
    values, features, fields = CASES[case]
    config = Config.model_validate(values.get("config", {}))
    rendered = index_by_kind_and_name(yaml.safe_load_all(render_chart(helm, values).stdout))
    text = rendered["ConfigMap", "podwright"]["data"]["config.yaml"]
    assert parse_config(text) == config
    parameters = InstallParameters(compute_enabled_features(config) | features, "1e3", config_text=text, **fields)
    hook_keys = [key for key in rendered if key[1] == "podwright-cleanup"]
    hooks = {rendered.pop(key)["metadata"]["annotations"]["helm.sh/hook"] for key in hook_keys}
    assert hooks == ({"post-delete"} if FEATURE_UPKEEP_MOVE in parameters.features else set())
    assert rendered == index_by_kind_and_name(build_release_manifests(parameters))


def test_chart_version_equals_package_version():
    chart_metadata = yaml.safe_load((CHART_DIRECTORY / "Chart.yaml").read_text())
    assert chart_metadata["version"] == chart_metadata["appVersion"] == VERSION


def test_chart_passes_strict_lint_and_renders_deterministically(helm):
    run_command(helm, "lint", "--strict", "--kube-version=1.30.0", CHART_DIRECTORY)
    assert render_chart(helm, {}).stdout == render_chart(helm, {}).stdout


@pytest.mark.parametrize(
    ("values", "expected_error"),
    [
        ({"config": {"standin": True}}, "standin"),
        ({"config": {"spread": {"levels": [{"topologyKey": "rack", "maxSkew": 0}]}}}, "maxSkew"),
        ({"replicaCount": 3}, "replicaCount"),
        ({"image": "podwright@sha256:short"}, "image"),
        ({"podLabels": {"team": 1}}, "podLabels"),
        ({"priorityClassName": "podwright"}, "priorityClassName"),
        ({"affinity": {"nodeAfinity": {}}}, "nodeAfinity"),
        ({"topologySpreadConstraints": [HARD_CONSTRAINT]}, "maxSkew"),
        ({"ports": {"webhook": 443}}, "webhook"),
        ({"ports": {"webhook": 8080}}, "ports.webhook and ports.metrics must differ"),
        ({"tls": "none"}, "cert-manager"),
        ({"tls": "files"}, "tls: files requires caBundle"),
    ],
)
def test_chart_rejects_invalid_value_and_names_it(helm, values, expected_error):
    result = render_chart(helm, values, check=False)
    assert result.returncode == 1
    assert expected_error in result.stderr
