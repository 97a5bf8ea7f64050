"""Tests the procedure of docs/install.md: `init`, observe mode, `audit`, then enforce mode with no other edit."""

import re
import subprocess
from contextlib import contextmanager

import pytest
import yaml

from tests.support.paths import REPOSITORY_ROOT
from tests.support.reports import (
    get_finding_ids,
    join_finding_messages,
    load_valid_manifests,
    normalize_whitespace,
    run_cli,
    run_json_report,
)
from tests.support.tools import ensure_helm
from tests.support.wait import wait_until
from tests.support.webhook_cluster import WebhookCluster, get_applied_annotation
from webhook.api.selectors import ZONE_LABEL
from webhook.documents.config import parse_config
from webhook.policy.config import CONFIG_KEY
from webhook.sandbox import builders
from webhook.sandbox.builders import RACK_LABEL
from webhook.sandbox.control_plane import ControlPlane
from webhook.sandbox.server import WebhookProcess, build_config_map

GPU_TAINT = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}
DENIAL_IDS = {"audit/refused", "priority/not-allowed", "audit/webhook-idle", "audit/not-enforced"}


def generate_nodes():
    def build_pool_node(name, zone, rack, pool, **spec):
        labels = {ZONE_LABEL: zone, "topology.disk.example.com/zone": zone, RACK_LABEL: f"{zone}{rack}", "pool": pool}
        return builders.build_node(name, labels | {"kubernetes.io/os": "linux"}, cpu="64", memory="256Gi", **spec)

    yield from (build_pool_node(f"web-{zone}{rack}", zone, rack, "web") for zone in "abc" for rack in "12")
    yield from (build_pool_node(f"data-{zone}", zone, "1", "data") for zone in "abc")
    yield from (build_pool_node(f"gpu-{zone}", zone, "1", "gpu", taints=[GPU_TAINT]) for zone in "ab")
    yield builders.build_node(
        "control", taints=[{"key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule"}]
    )


def install_crd(control_plane, kind, group):
    """Create a CRD for `kind`, and return a function that creates an instance of it with three pods.

    Without the CRD, the garbage collector would delete the pods.
    """
    plural, schema = f"{kind.lower()}s", {"openAPIV3Schema": {"type": "object"}}
    versions = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": versions}
    definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
    control_plane.api.request(
        "POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition
    ).require_body()

    def create_instance(namespace, name, labels, **spec):
        path = f"/apis/{group}/v1/namespaces/{namespace}/{plural}"
        type_meta = {"apiVersion": f"{group}/v1", "kind": kind}
        wait_until(lambda: control_plane.api.request("GET", path).ok)
        instance = control_plane.api.request("POST", path, type_meta | {"metadata": {"name": name}}).require_body()
        uid = instance["metadata"]["uid"]
        for index in range(3):
            member_labels = {"role": "replica" if index else "primary", "member": f"{name}-{index}"}
            pod = builders.build_pod(f"{name}-{index}", namespace, labels=labels | member_labels, **spec)
            pod["metadata"]["ownerReferences"] = [type_meta | {"name": name, "uid": uid, "controller": True}]
            control_plane.api.create(pod)

    return create_instance


@pytest.fixture(scope="module")
def control_plane(kubernetes):
    """A populated cluster on which Podwright has never been installed."""
    with ControlPlane(version=kubernetes) as control_plane:
        api = control_plane.api
        for name in ("shop", "bank", "monitoring", "network", "gke-managed-system", "no", "corpus", "podwright"):
            control_plane.create_namespace(name)
        for node in generate_nodes():
            api.create(node)
        for name, value in (("batch", -10), ("high", 1000), ("1e3", 2000), ("unused", 3000)):
            api.create(builders.build_priority_class(name, value))
        for kind, name, namespace, spec in (
            ("Deployment", "web", "shop", {"replicas": 3, "priorityClassName": "high"}),
            ("CronJob", "report", "shop", {"priorityClassName": "batch"}),
            ("Deployment", "train", "no", {"priorityClassName": "1e3", "tolerations": [GPU_TAINT]}),
            ("DaemonSet", "cni", "network", {"priorityClassName": "system-node-critical"}),
            ("DaemonSet", "logs", "monitoring", {"tolerations": [{"operator": "Exists"}]}),
            ("Deployment", "addon", "gke-managed-system", {"priorityClassName": "system-cluster-critical"}),
        ):
            api.create(builders.build_workload(kind, name, namespace, **spec))
        create_database = install_crd(control_plane, "Database", "db.example.com")
        create_broker = install_crd(control_plane, "Broker", "mq.example.com")
        for name in ("ledger", "users"):
            labels = {"app": "postgres", "db.example.com/name": name}
            create_database("bank", name, labels, priorityClassName="high", nodeSelector={"pool": "data"})
        create_broker("shop", "orders", {"app.kubernetes.io/instance": "orders", "revision": "7"})
        wait_until(
            lambda: len(api.list_objects("Pod", "monitoring")) == 12 and len(api.list_objects("Pod", "shop")) == 6
        )
        yield control_plane


@contextmanager
def run_webhook(control_plane):
    with WebhookProcess(control_plane.directory, f"--kubeconfig={control_plane.kubeconfig}") as server:
        try:
            yield server
        finally:
            WebhookCluster(control_plane, server).unregister_webhooks()
            control_plane.api.delete("ConfigMap", "podwright", "podwright")


def run_init(control_plane, *options):
    invocation = run_cli("init", f"--kubeconfig={control_plane.kubeconfig}", *options)
    assert (invocation.exit_code, invocation.stderr) == (0, "")
    return invocation.stdout


def uncomment_priority_block(config_text):
    head, separator, tail = config_text.partition("# priority:")
    return head + re.sub(r"(?m)^( *)# ?", r"\1", separator + tail)


def test_init_restricts_no_priority_class(control_plane):
    config = parse_config(run_init(control_plane))
    assert (config.priority.allowed, list(config.overrides)) == (None, [])


def test_helm_renders_same_config_from_helm_values(control_plane, tmp_path):
    values_text = run_init(control_plane, "-o", "helm-values")
    # The priority block has names such as `no` and `1e3`, which Helm must not read as other types.
    (values_file := tmp_path / "values.yaml").write_text(uncomment_priority_block(values_text))
    command = [ensure_helm(), "template", "podwright", REPOSITORY_ROOT / "manifests" / "chart", "-n", "podwright"]
    rendered_text = subprocess.run([*command, "-f", values_file], stdout=subprocess.PIPE, text=True, check=True).stdout
    (config_map,) = (
        manifest for manifest in yaml.safe_load_all(rendered_text) if manifest and manifest["kind"] == "ConfigMap"
    )
    expected_config = parse_config(uncomment_priority_block(run_init(control_plane)))
    assert parse_config(config_map["data"][CONFIG_KEY]) == expected_config


def test_init_derives_config_from_cluster_and_comments_each_setting(control_plane):
    config_text = uncomment_priority_block(run_init(control_plane))
    assert parse_config(config_text).model_dump(by_alias=True, exclude_defaults=True) == {
        "mode": "observe",
        "exemptNamespaces": ["gke-managed-system"],
        "infrastructureNamespaces": ["monitoring", "network"],
        "spread": {
            "levels": [{"topologyKey": ZONE_LABEL}, {"topologyKey": RACK_LABEL}],
            "owners": {
                "Broker.mq.example.com": ["app.kubernetes.io/instance"],
                "Database.db.example.com": ["db.example.com/name"],
            },
        },
        "priority": {"allowed": ["batch"]},
        "overrides": [
            {"namespaces": ["bank", "shop"], "priority": {"allowed": ["batch", "high"]}},
            {"namespaces": ["no"], "priority": {"allowed": ["batch", "1e3"]}},
        ],
    }
    uncommented_lines = [
        line for line in config_text.splitlines() if line and "#" not in line and not line.endswith(":")
    ]
    assert [line for line in uncommented_lines if not re.match("apiVersion|kind|- namespaces", line)] == []
    assert "6 values (a1, a2, b1 and 3 more) on 9 of 9 nodes" in config_text
    assert "DaemonSet cni uses system-node-critical" in config_text


def test_init_prints_no_config_when_permissions_are_missing(control_plane):
    kubeconfig = control_plane.write_kubeconfig("unprivileged", control_plane.token, **{"as": "unprivileged"})
    invocation = run_cli("init", f"--kubeconfig={kubeconfig}")
    assert (invocation.exit_code, invocation.stdout, "you may not" in invocation.stderr) == (2, "", True)


def test_availability_risks_and_unused_spread_owner_are_reported(control_plane):
    api, kubeconfig_flag = control_plane.api, f"--kubeconfig={control_plane.kubeconfig}"
    mismatched_constraints = [{"topologyKey": ZONE_LABEL, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}]
    mismatched_constraints[0]["labelSelector"] = {"matchLabels": {"app": "another"}}
    specs_by_finding_id = {
        "placement/no-node": {"nodeSelector": {"pool": "gpu"}},
        "spread/one-domain": {"nodeSelector": {ZONE_LABEL: "a"}},
        "spread/selector-mismatch": {"topologySpreadConstraints": mismatched_constraints},
    }
    api.apply(build_config_map({"spread": {"owners": {"Databse": ["app"], "Broker": ["revision"]}}}))
    with run_webhook(control_plane) as server:
        server.register_webhooks(control_plane)
        for finding_id, spec in specs_by_finding_id.items():
            name = finding_id.partition("/")[2]
            response = api.try_create(builders.build_workload("Deployment", name, "bank", replicas=2, **spec))
            assert [warning.partition(":")[0] for warning in response.warnings] == [finding_id]
            assert finding_id in get_finding_ids(
                run_json_report("audit", "-n", "bank", kubeconfig_flag)["by_name"][name]
            )
        for command in ("audit -A", "topology -A", "doctor"):
            output = normalize_whitespace(run_cli(*command.split(), kubeconfig_flag).stdout)
            assert ("spread.owners lists Databse" in output, "lists Broker" in output) == (True, False)
        assert "spread/owner-unused" not in get_finding_ids(run_json_report("audit", "-n", "bank", kubeconfig_flag))


@pytest.fixture(params=["alone", "with the corpus"])
def populated_control_plane(request, control_plane):
    if request.param == "with the corpus":
        for manifest in load_valid_manifests(control_plane.api, request.getfixturevalue("corpus"), "corpus"):
            control_plane.api.try_create(manifest)
    return control_plane


def test_generated_config_causes_no_new_denials_when_enforced(populated_control_plane, tmp_path):
    control_plane, api, kubeconfig_flag = (
        populated_control_plane,
        populated_control_plane.api,
        f"--kubeconfig={populated_control_plane.kubeconfig}",
    )

    def run_cluster_audit():
        """Return the report, and the messages of the denied workloads by name."""
        report = run_json_report("audit", "-A", kubeconfig_flag)
        return report, {
            result["name"]: join_finding_messages(result)
            for result in report["results"]
            if DENIAL_IDS & set(get_finding_ids(result))
        }

    def apply_config(config_text):
        (config_file := tmp_path / "podwright.yaml").write_text(config_text)
        assert run_cli("manifests", "--config", config_file).exit_code == 0
        load_count = len(server.read_log("config loaded"))
        api.apply(build_config_map({}) | {"data": {CONFIG_KEY: config_text}})
        wait_until(lambda: len(server.read_log("config loaded")) > load_count)

    initial_report, baseline_denials = run_cluster_audit()
    assert "add `Database.db.example.com: [db.example.com/name]`" in join_finding_messages(
        initial_report["by_name"]["ledger"]
    )
    observe_config = uncomment_priority_block(run_init(control_plane))
    with run_webhook(control_plane) as server:
        apply_config(observe_config)
        server.register_webhooks(control_plane)
        assert run_cluster_audit()[1].keys() == baseline_denials.keys()

        apply_config(observe_config.replace("mode: observe", "mode: enforce"))
        forbidden_pod = builders.build_pod("forbidden", "corpus", priorityClassName="unused")
        wait_until(lambda: "not-allowed" in api.try_create(forbidden_pod, dry_run=True).message)
        final_report, denials = run_cluster_audit()
        assert denials.keys() == baseline_denials.keys()
        assert get_finding_ids(final_report) == []
        for name in ("ledger", "users", "orders", "web"):
            assert get_applied_annotation(final_report["by_name"][name]["pod"]) == "spread: spread.levels"
        print(f"\n{len(final_report['results'])} workloads; {len(denials)} are denied with and without Podwright")

        api.delete("Pod", namespace="network")
        api.delete("Pod", namespace="no")
        wait_until(lambda: len(api.list_objects("Pod", "network")) == 9 and api.list_objects("Pod", "no"))
    wait_until(lambda: api.try_create(forbidden_pod, dry_run=True).ok)
