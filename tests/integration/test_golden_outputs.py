"""Golden tests of the public outputs that need a control plane. See tests/support/golden.py.

The control plane runs no scheduler and no controller manager, so pod names and placement are fixed by cluster.yaml.
"""

import json

import pytest
import yaml

from tests.support import golden
from tests.support.admission_policy import wait_until_enforced
from webhook.api.annotations import DELETION_COST_ANNOTATION
from webhook.sandbox import builders
from webhook.sandbox.processes import wait_for
from webhook.sandbox.server import WebhookProcess, build_config_map

READY_STATUS = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}
# The API server defaults the other fields of a dry-run pod, differently in each Kubernetes version.
POD_SPEC_KEYS = ("priorityClassName", "priority", "affinity", "topologySpreadConstraints")
POLICY_KINDS = ("ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding")


def resolve_owner_uids(api, manifest):
    """Set the UID of each built-in owner of `manifest` to that of the stored owner."""
    for owner in manifest["metadata"].get("ownerReferences", []):
        if owner["apiVersion"] == "apps/v1":
            owner["uid"] = api.get(owner["kind"], owner["name"], manifest["metadata"]["namespace"])["metadata"]["uid"]


def create_objects(control_plane):
    for manifest in [*golden.load_input("state.yaml"), *golden.load_input("cluster.yaml")]:
        metadata = manifest["metadata"]
        if manifest["kind"] == "Namespace":
            control_plane.create_namespace(metadata["name"])
            continue
        resolve_owner_uids(control_plane.api, manifest)
        # Podwright treats a pod that is created with nodeName as pinned, so pods are bound as the scheduler does it.
        node_name = manifest.get("spec", {}).pop("nodeName", None)
        control_plane.api.create(manifest)
        if manifest["kind"] == "LimitRange":
            wait_until_defaults_apply(control_plane.api, metadata["namespace"])
        if node_name:
            start_pod(control_plane.api, metadata["name"], metadata["namespace"], node_name)


def start_pod(api, name, namespace, node_name):
    binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name}, "target": {"name": node_name}}
    api.request("POST", f"/api/v1/namespaces/{namespace}/pods/{name}/binding", binding).require_body()
    api.patch("Pod", name, namespace, READY_STATUS, "/status").require_body()


def wait_until_defaults_apply(api, namespace):
    """Wait until the LimitRanger plugin annotates or rejects a dry-run pod in `namespace`."""
    metadata, spec = {"name": "probe", "namespace": namespace}, {"containers": [{"name": "app", "image": "app:1"}]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}

    def is_applied():
        response = api.try_create(pod, dry_run=True)
        return "usage per" in response.message or "kubernetes.io/limit-ranger" in json.dumps(response.body)

    wait_for(f"the LimitRanges of namespace {namespace} to apply", is_applied)


@pytest.fixture(scope="module")
def server(control_plane):
    """A registered Podwright server whose controllers have created their objects."""
    create_objects(control_plane)
    control_plane.create_namespace("podwright")
    control_plane.api.apply(build_config_map(golden.load_input("config.yaml")[0]))
    with WebhookProcess(control_plane.directory, f"--kubeconfig={control_plane.kubeconfig}") as started:
        started.register_webhooks(control_plane)
        wait_for(
            "the admission policy", lambda: all(control_plane.api.get(kind, "podwright-guard") for kind in POLICY_KINDS)
        )
        wait_until_enforced(control_plane.api)
        wait_for("the placeholder pod", lambda: control_plane.api.list_objects("Pod", "podwright"))
        yield started


@pytest.fixture(scope="module")
def kubeconfig_flag(control_plane, server):
    return f"--kubeconfig={control_plane.kubeconfig}"


def select_pod_fields(pod):
    """Return the fields of `pod` that Podwright can set."""
    annotations = pod["metadata"].get("annotations", {})
    tolerations = pod["spec"].get("tolerations", [])
    fields = {
        "annotations": {key: value for key, value in annotations.items() if key.startswith("podwright.dev/")},
        **{key: pod["spec"].get(key) for key in POD_SPEC_KEYS},
        "tolerations": [entry for entry in tolerations if not entry.get("key", "").startswith("node.kubernetes.io/")],
        "resources": [container.get("resources") for container in pod["spec"]["containers"]],
    }
    return json.loads(json.dumps({key: value for key, value in fields.items() if value}, sort_keys=True))


@pytest.mark.parametrize(
    ("name", "output_format", "arguments"),
    [
        ("audit", "json", ["-A"]),
        ("audit", "yaml", ["-A"]),
        ("audit-candidate-config", "json", ["-n", "staging", "--config=config-all-features.yaml"]),
    ],
)
def test_audit_report(kubeconfig_flag, name, output_format, arguments):
    actual = golden.capture_output("audit", kubeconfig_flag, *arguments, output_format=output_format)
    for result in actual["documents"][0]["results"]:
        result["pod"] = select_pod_fields(result["pod"])
    golden.assert_matches_golden(name, actual)


def test_audit_policy_report(kubeconfig_flag):
    actual = golden.capture_output("audit", "-A", kubeconfig_flag, output_format="policyreport")
    golden.assert_matches_golden("audit-policy-report", actual)


@pytest.mark.parametrize("output_format", ["json", "yaml"])
def test_topology_report(kubeconfig_flag, output_format):
    actual = golden.capture_output("topology", "-A", kubeconfig_flag, output_format=output_format)
    golden.assert_matches_golden("topology", actual)


def test_explanations(control_plane, kubeconfig_flag):
    """The pods of `web` predate the server, so only the new pod has applied values."""

    def has_deletion_cost(name):
        return DELETION_COST_ANNOTATION in control_plane.api.get("Pod", name, "shop")["metadata"].get("annotations", {})

    wait_for("the deletion costs", lambda: all(has_deletion_cost(f"web-abc-{index}") for index in range(3)))
    control_plane.api.create(builders.build_pod("mutated", "shop"))
    try:
        actual = {
            target: golden.capture_output("-n", "shop", kubeconfig_flag, "explain", target)
            for target in ("deploy/web", "pod/mutated")
        }
    finally:
        control_plane.api.delete("Pod", "mutated", "shop")
    for output in actual.values():
        next_pod = output["documents"][0]["nextPod"]
        next_pod["pod"] = select_pod_fields(next_pod["pod"])
    golden.assert_matches_golden("explain", actual)


def test_limits_report(kubeconfig_flag):
    golden.assert_matches_golden("limits-cluster", golden.capture_output("limits", "-n", "shop", kubeconfig_flag))


@pytest.mark.parametrize("output_format", ["json", "yaml"])
def test_doctor_report(kubeconfig_flag, output_format):
    actual = golden.capture_output("doctor", "-n", "shop", kubeconfig_flag, output_format=output_format)
    golden.assert_matches_golden("doctor", actual)


def test_init_config(kubeconfig_flag):
    golden.assert_matches_golden("init", yaml.safe_load(golden.run_command("init", kubeconfig_flag).stdout))


def test_admission_policy(control_plane, server):
    actual = {kind: control_plane.api.get(kind, "podwright-guard")["spec"] for kind in POLICY_KINDS}
    golden.assert_matches_golden("admission-policy", golden.mask_output(actual))


def test_admission_review_responses_and_metrics(control_plane, server):
    responses = []
    for request in golden.load_input("reviews-cluster.yaml"):
        resolve_owner_uids(control_plane.api, request["object"])
        responses += map(golden.decode_patch, server.send_reviews(*golden.build_review(request)))
    golden.assert_matches_golden("reviews-cluster", golden.mask_output(responses))

    metrics = golden.parse_metrics(server.probe("/metrics")[1])
    # The series of the other rules depend on which tests ran before. The unit test covers them.
    decisions = metrics["podwright_decisions"]
    decisions["labels"] = [labels for labels in decisions["labels"] if labels.endswith(("=steer", "=host-ports"))]
    golden.assert_matches_golden("metrics-cluster", metrics)
