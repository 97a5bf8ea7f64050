"""Compares `check`, `limits` and `static` with a real API server on which Podwright is registered."""

import json
import random
from collections import Counter

import pytest

from tests.support import cases
from tests.support.reports import get_finding_ids, load_valid_manifests, run_cli, run_json_report
from tests.support.scenarios.zone_outage import build_zonal_volume
from tests.support.wait import wait_until
from tests.support.webhook_cluster import generate_name, get_applied_annotation
from webhook.api.kinds import build_api_path
from webhook.api.pod_templates import build_pod_from_manifest
from webhook.api.selectors import ZONE_LABEL
from webhook.documents.serializer import dump_yaml
from webhook.install.rbac import build_tenant_role
from webhook.reports.live.pod_diff import list_declared_expressions
from webhook.sandbox import builders
from webhook.sandbox.builders import RACK_LABEL, build_container
from webhook.sandbox.client import ImpersonatedUser
from webhook.sandbox.processes import allocate_port
from webhook.sandbox.server import build_config_map

NODES = [
    builders.build_node("n1", {ZONE_LABEL: "a", RACK_LABEL: "1", "pool": "racked"}),
    builders.build_node("n2", {ZONE_LABEL: "b", RACK_LABEL: "2", "pool": "racked"}),
    builders.build_node("n3", {ZONE_LABEL: "b"}),
]
SETTINGS = {
    "overrides": [
        {"namespaces": ["case-*1"], "priority": {"default": "non-preempting", "allowed": ["high"]}},
        {"namespaces": ["case-*2"], "limits": {"defaults": {"requests": {"cpu": "50m"}, "limits": {"memory": "1Gi"}}}},
        {"namespaces": ["case-*3"], "limits": {"repair": False}, "spread": {"owners": {"Job": ["app"]}}},
        {
            "namespaces": ["case-*4", "case-*5"],
            "spread": {"levels": [{"topologyKey": RACK_LABEL}, {"topologyKey": ZONE_LABEL}]},
        },
        {"namespaces": ["case-*6"], "mode": "observe", "priority": {"default": "high"}},
    ],
    "exemptNamespaces": ["case-*7"],
}
KINDS = ["Pod", "Deployment", "StatefulSet", "ReplicaSet", "ReplicationController", "DaemonSet", "Job", "CronJob"]


@pytest.fixture(scope="module")
def connection_flags(cluster):
    """The command-line flags that connect to the configured cluster as an administrator."""
    for manifest in (*NODES, *cases.PRIORITY_CLASSES):
        cluster.api.create(manifest)
    cluster.configure(**SETTINGS)
    forbidden_pod = builders.build_pod(
        "probe", cluster.control_plane.create_namespace("case-probe-1"), priorityClassName="zero"
    )
    wait_until(lambda: "not-allowed" in cluster.api.try_create(forbidden_pod, dry_run=True).message)
    return [f"--kubeconfig={cluster.control_plane.kubeconfig}"]


def extract_mutated_fields(pod):
    # From 1.34, the API server merges a constraint's matchLabelKeys into its selector.
    constraints = [
        constraint
        | {
            "labelSelector": (
                constraint.get("labelSelector", {}).get("matchLabels"),
                list_declared_expressions(constraint),
            )
        }
        for constraint in pod["spec"].get("topologySpreadConstraints", ())
    ]
    return cases.extract_admitted_values(pod) | {"spread": constraints}


def assert_matches_response(result, response):
    assert result["allowed"] == response.ok, (result, response.message)
    if response.ok:
        assert extract_mutated_fields(result["pod"]) == extract_mutated_fields(response.body), result


def try_dry_run_replica(cluster, manifest, namespace):
    """Dry-run a pod of `manifest`, after storing an owner whose selector the spread rule reads. No controller runs."""
    if manifest["kind"] in ("StatefulSet", "ReplicaSet", "ReplicationController"):
        minimal_template = manifest["spec"]["template"] | {"spec": {"containers": [builders.build_container()]}}
        cluster.api.create(manifest | {"spec": manifest["spec"] | {"template": minimal_template}})
    return cluster.api.try_create(build_pod_from_manifest(manifest, namespace), dry_run=True)


def wrap_in_random_workload(pod, rng):
    if rng.random() < 0.3:
        pod["spec"]["nodeSelector"] = {"pool": "racked"}
    if (kind := rng.choice(KINDS)) == "Pod":
        return pod
    spec = dict(pod["spec"])
    return builders.build_workload(
        kind, pod["metadata"]["name"], pod["metadata"]["namespace"], *spec.pop("containers"), **spec
    )


def test_check_matches_dry_runs_on_generated_cases(cluster, connection_flags, kubernetes, request, tmp_path):
    case_count, rng = request.config.getoption("--cases"), random.Random(5)
    scenarios = cases.generate_scenarios(case_count * 9 // 8, seed=5, pod_level=kubernetes >= "1.34")
    cases.install_scenarios(cluster.control_plane, scenarios)
    manifests = [wrap_in_random_workload(pod, rng) for scenario in scenarios for pod in scenario.pods]
    state = [
        *NODES,
        *cases.PRIORITY_CLASSES,
        *(limit_range for scenario in scenarios for limit_range in scenario.limit_ranges),
    ]
    (tmp_path / "state.yaml").write_text(dump_yaml([*state, {"kind": "Config", **SETTINGS}]))

    results = run_json_report("check", "-", "--state", tmp_path, f"--kubernetes-version={kubernetes}", stdin=manifests)[
        "results"
    ]
    outcome_counts = Counter()
    for manifest, result in zip(manifests, results, strict=True):
        response = try_dry_run_replica(cluster, manifest, result["namespace"])
        assert_matches_response(result, response)
        outcome_counts.update(
            {entry.partition(":")[0] for entry in get_applied_annotation(response.body).split("; ")}
            if response.ok
            else [response.status]
        )
    print(f"\n{len(results)} cases agree: {dict(outcome_counts)}")
    assert len(results) >= case_count
    assert {"priority", "limits", "spread", 403, 422} <= outcome_counts.keys()

    live_results = run_json_report("check", "-", "--cluster", *connection_flags, stdin=manifests)["results"]
    assert [(result["allowed"], result["pod"]) for result in live_results] == [
        (result["allowed"], result["pod"]) for result in results
    ]


def test_check_matches_dry_runs_on_corpus(cluster, connection_flags, corpus, kubernetes):
    unlimited_namespace, limited_namespace = cluster.create_namespace(), cluster.create_namespace()
    cluster.api.create(
        builders.build_limit_range("team", limited_namespace, default={"cpu": "200m"}, max={"memory": "512Mi"})
    )
    cases.wait_for_limit_ranges(cluster.control_plane)
    manifests = load_valid_manifests(cluster.api, corpus, unlimited_namespace)
    manifests += load_valid_manifests(cluster.api, corpus, limited_namespace, validation_namespace=unlimited_namespace)
    if kubernetes < "1.34":  # Older API servers drop pod-level resources.
        manifests = [
            manifest
            for manifest in manifests
            if "resources" not in build_pod_from_manifest(manifest, unlimited_namespace)["spec"]
        ]

    results = run_json_report("check", "-", "--cluster", *connection_flags, stdin=manifests)["results"]
    outcome_counts = Counter()
    for manifest, result in zip(manifests, results, strict=True):
        response = try_dry_run_replica(cluster, manifest, result["namespace"])
        assert_matches_response(result, response)
        outcome_counts[get_applied_annotation(response.body) if response.ok else response.status] += 1
    print(f"\n{len(manifests) // 2} manifests agree, with and without a LimitRange: {dict(outcome_counts)}")
    assert outcome_counts["spread: spread.levels"] > 50
    assert outcome_counts[403] > 0


def test_check_treats_null_quantity_as_zero(cluster, connection_flags):
    namespace = cluster.create_namespace()
    cluster.api.create(builders.build_limit_range("team", namespace, default={"cpu": "1", "memory": "1Gi"}))
    cases.wait_for_limit_ranges(cluster.control_plane)
    pod = builders.build_pod("pod", namespace, build_container(requests={"cpu": None}))
    (result,) = run_json_report("check", "-", "--cluster", *connection_flags, stdin=[pod])["results"]
    assert_matches_response(result, cluster.api.try_create(pod, dry_run=True))
    assert result["pod"]["spec"]["containers"][0]["resources"]["requests"] == {"cpu": "0", "memory": "1Gi"}


def test_limits_output_is_same_for_stored_limit_range_and_file(cluster, connection_flags):
    namespace = cluster.create_namespace()
    limit_range = builders.build_limit_range(
        "sizes", namespace, min={"memory": "5Mi"}, max={"cpu": "2"}, default={"ephemeral-storage": "1Gi"}
    )
    cluster.api.create(limit_range)
    file_output = run_cli("limits", "-f", "-", stdin=[limit_range]).stdout
    assert "implied by the max" in file_output
    assert run_cli("limits", "-n", namespace, *connection_flags).stdout.partition("Server: ")[0] == file_output
    assert file_output in run_cli("limits", "-A", *connection_flags).stdout
    assert "Namespace default: no LimitRange" in run_cli("limits", *connection_flags).stdout


def test_limits_shows_defaults_from_cluster_config(cluster, connection_flags):
    namespace = cluster.control_plane.create_namespace("case-limits-2")
    pod = cluster.api.create(builders.build_pod("a", namespace), dry_run=True)
    actual_resources = pod["spec"]["containers"][0]["resources"]
    (result,) = run_json_report("limits", "-n", namespace, *connection_flags)["results"]
    reported_resources = {
        f"{field_name}s": {
            default["resource"]: value["value"] for default in result["defaults"] for value in default[field_name]
        }
        for field_name in ("request", "limit")
    }
    assert actual_resources == {"requests": {"cpu": "50m", "memory": "1Gi"}, "limits": {"memory": "1Gi"}}
    assert reported_resources == actual_resources
    assert "(from overrides[1].limits.defaults)" in run_cli("limits", "-A", *connection_flags).stdout


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"priority": 2000001000},
        {"priority": 0},
        {"priorityClassName": "system-node-critical"},
        {"priorityClassName": "system-cluster-critical", "priority": 5},
        {"priorityClassName": "system-node-critical", "priority": 2000001000, "preemptionPolicy": "Never"},
        {"preemptionPolicy": "Never"},
    ],
    ids=str,
)
def test_static_predicts_mirror_pod_denial_and_writes_accepted_manifest(cluster, connection_flags, tmp_path, fields):
    manifest_file = tmp_path / "pod.json"
    manifest_file.write_text(json.dumps(builders.build_pod("static", "kube-system", **fields)))

    def try_create_mirror_pod():
        spec = json.loads(manifest_file.read_text())["spec"]
        pod = builders.build_mirror_pod(generate_name("static"), "kube-system", cluster.api.get("Node", "n1"), **spec)
        return cluster.api.try_create(pod, as_user=ImpersonatedUser.from_node("n1"))

    assert ("static/mirror-refused" in run_cli("static", manifest_file).stdout) == (not try_create_mirror_pod().ok)
    assert run_cli("static", manifest_file, "--write").exit_code == 0
    mirror_pod = try_create_mirror_pod().require_body()
    # The rewritten file declares the critical class, so the webhook changes nothing.
    assert (mirror_pod["spec"]["priority"] >= 2000000000, get_applied_annotation(mirror_pod)) == (True, "")


@pytest.mark.parametrize("command", ["check - --cluster", "limits", "audit", "topology"])
def test_command_prints_one_error_line_when_cluster_is_unreachable(cluster, command):
    kubeconfig = cluster.control_plane.write_kubeconfig("nowhere", "token", allocate_port())
    invocation = run_cli(*command.split(), f"--kubeconfig={kubeconfig}", stdin=[builders.build_pod("a", "shop")])
    (line,) = invocation.stderr.splitlines()
    assert (invocation.exit_code, invocation.stdout) == (2, "")
    assert line.startswith("Error: cannot reach the API server at https://127.0.0.1:")


def test_missing_namespace_is_error_except_for_check(connection_flags):
    for command in ("limits", "audit", "topology"):
        invocation = run_cli(command, "-n", "typo", *connection_flags)
        assert (invocation.exit_code, 'no namespace "typo"' in invocation.stderr) == (2, True)
    report = run_json_report("check", "-", "--cluster", *connection_flags, stdin=[builders.build_pod("a", "later")])
    assert (report["status"], get_finding_ids(report)) == (0, [])


RBAC_API_PATH = "/apis/rbac.authorization.k8s.io/v1"
# The roles that `edit` aggregates. This control plane has no controller to aggregate them.
EDIT_ROLES = ("system:aggregate-to-view", "system:aggregate-to-edit")
TENANT_NAMESPACE = "case-tenant-1"
FORBIDDEN_CLASS_POD = builders.build_pod("forbidden", TENANT_NAMESPACE, priorityClassName="zero")


def create_tenant(cluster, cluster_rules=(), namespace_rules=None):
    """Create a user, and return the `--kubeconfig` flag that impersonates it.

    The user has `cluster_rules` cluster-wide, and `namespace_rules` (by default `edit`) in TENANT_NAMESPACE.
    """
    user = generate_name("tenant")

    def create_binding(path, role):
        subjects, role_ref = [{"kind": "User", "name": user}], {"kind": "ClusterRole", "name": role}
        binding = {"metadata": {"name": generate_name(user)}, "subjects": subjects, "roleRef": role_ref}
        cluster.api.request("POST", f"{RBAC_API_PATH}/{path}", binding).require_body()

    def create_role(rules):
        role = builders.build_manifest("ClusterRole", generate_name(user), rules=rules)
        return cluster.api.create(role)["metadata"]["name"]

    cluster.control_plane.create_namespace(TENANT_NAMESPACE)
    create_binding("clusterrolebindings", create_role(list(cluster_rules)))
    for role in reversed(EDIT_ROLES) if namespace_rules is None else [create_role(namespace_rules)]:
        create_binding(f"namespaces/{TENANT_NAMESPACE}/rolebindings", role)
    pods_path = f"/api/v1/namespaces/{TENANT_NAMESPACE}/pods"
    wait_until(lambda: cluster.api.request("GET", pods_path, as_user=ImpersonatedUser(user)).ok)
    return f"--kubeconfig={cluster.control_plane.write_kubeconfig(user, cluster.control_plane.token, **{'as': user})}"


def build_read_rules(*resources):
    return [{"apiGroups": [""], "resources": ["pods", *resources], "verbs": ["get", "list"]}]


def test_tenant_role_gives_same_results_as_administrator(cluster, connection_flags):
    tenant_flag = create_tenant(cluster, build_tenant_role()["rules"])
    cluster.api.create(builders.build_limit_range("sizes", TENANT_NAMESPACE, max={"cpu": "1"}))
    owner = cluster.api.create(builders.build_workload("ReplicaSet", "web", TENANT_NAMESPACE, replicas=2))
    for _ in range(2):
        pod = build_pod_from_manifest(owner, TENANT_NAMESPACE)
        cluster.api.create(pod | {"spec": pod["spec"] | {"nodeName": "n1"}})

    for command, status in (("check - --cluster", 1), ("limits", 0), ("topology", 0)):
        arguments = (*command.split(), "-n", TENANT_NAMESPACE)
        tenant_report, admin_report = (
            run_json_report(*arguments, flag, stdin=[FORBIDDEN_CLASS_POD]) for flag in (tenant_flag, *connection_flags)
        )
        assert (tenant_report["status"], len(tenant_report["results"])) == (status, 1)
        assert get_finding_ids(tenant_report) == get_finding_ids(admin_report)
        assert tenant_report["results"] == admin_report["results"]
    # The namespace of the kubeconfig context is not the tenant's, which must not affect the result.
    (result,) = run_json_report("check", "-", "--cluster", tenant_flag, stdin=[FORBIDDEN_CLASS_POD])["results"]
    assert get_finding_ids(result) == ["priority/not-allowed"]
    invocation = run_cli(
        "check", "-", "--cluster", "--install-namespace=elsewhere", tenant_flag, stdin=[FORBIDDEN_CLASS_POD]
    )
    assert (invocation.exit_code, "pass --install-namespace" in invocation.stderr) == (2, True)


@pytest.mark.parametrize("command", ["check - --cluster", "limits", "topology"])
def test_command_exits_with_2_when_user_has_only_edit_role(cluster, connection_flags, command):
    invocation = run_cli(*command.split(), "-n", TENANT_NAMESPACE, create_tenant(cluster), stdin=[FORBIDDEN_CLASS_POD])
    assert (invocation.exit_code, invocation.stdout) == (2, "")
    assert "podwright-tenant" in invocation.stderr


@pytest.mark.parametrize(
    ("missing_resource", "commands"),
    [
        ("configmaps", ["check - --cluster", "limits", "topology"]),
        ("priorityclasses", ["check - --cluster"]),
        ("nodes", ["check - --cluster", "topology"]),
        ("limitranges", ["check - --cluster", "limits"]),
        ("resourcequotas", ["check - --cluster", "limits"]),
    ],
)
def test_command_exits_with_2_when_one_permission_is_missing(cluster, connection_flags, missing_resource, commands):
    rules = [rule for rule in build_tenant_role()["rules"] if rule["resources"] != [missing_resource]]
    tenant_flag = create_tenant(
        cluster, rules, build_read_rules(*{"namespaces", "limitranges", "resourcequotas"} - {missing_resource})
    )
    for command in commands:
        invocation = run_cli(*command.split(), "-n", TENANT_NAMESPACE, tenant_flag, stdin=[FORBIDDEN_CLASS_POD])
        assert (invocation.exit_code, invocation.stdout) == (2, "")
        assert ("ConfigMap" if missing_resource == "configmaps" else missing_resource) in invocation.stderr


def test_topology_strict_exits_with_2_when_namespace_is_forbidden(cluster, connection_flags):
    namespaces = {"apiGroups": [""], "resources": ["namespaces"], "verbs": ["list"]}
    tenant_flag = create_tenant(cluster, [*build_tenant_role()["rules"], namespaces])
    assert run_cli("topology", "-A", tenant_flag).exit_code == 0
    invocation = run_cli("topology", "-A", "--strict", tenant_flag)
    assert (invocation.exit_code, "--strict cannot determine the exit status" in invocation.stderr) == (2, True)


def test_topology_requires_volume_permission_when_volumes_explain_skew(cluster, connection_flags):
    rules = build_tenant_role()["rules"]
    tenant_flag = create_tenant(cluster, rules)
    restricted_flag = create_tenant(cluster, [rule for rule in rules if "persistentvolumes" not in str(rule)])
    for manifest in build_zonal_volume("data", TENANT_NAMESPACE, "a"):
        cluster.api.create(manifest)
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    owner = cluster.api.create(
        builders.build_workload("ReplicaSet", "zonal", TENANT_NAMESPACE, replicas=3, volumes=volumes)
    )
    for _ in range(3):
        name = cluster.api.create(build_pod_from_manifest(owner, TENANT_NAMESPACE))["metadata"]["name"]
        binding = {"metadata": {"name": name}, "target": {"name": "n1"}}
        cluster.api.request("POST", build_api_path("Pod", TENANT_NAMESPACE, name) + "/binding", binding).require_body()
        ready = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
        cluster.api.patch("Pod", name, TENANT_NAMESPACE, ready, "/status").require_body()
    try:
        report = run_json_report("topology", "-n", TENANT_NAMESPACE, tenant_flag)
        assert "its volumes allow only" in report["by_name"]["zonal"]["remedy"]
        invocation = run_cli("topology", "-n", TENANT_NAMESPACE, restricted_flag)
        assert (invocation.exit_code, "may not get the volumes" in invocation.stderr) == (2, True)
    finally:
        cluster.api.delete("Pod", namespace=TENANT_NAMESPACE)


def test_check_requires_namespace_permission_only_when_config_has_selector(cluster, connection_flags):
    tenant_flag = create_tenant(
        cluster, build_tenant_role()["rules"], build_read_rules("limitranges", "resourcequotas")
    )
    report = run_json_report("check", "-", "--cluster", tenant_flag, stdin=[FORBIDDEN_CLASS_POD])
    assert (report["status"], get_finding_ids(report)) == (1, [])
    selector_config = {"kind": "Config", "overrides": [{"namespaceSelector": {}, "priority": {"allowed": []}}]}
    invocation = run_cli("check", "-", "--cluster", tenant_flag, stdin=[FORBIDDEN_CLASS_POD, selector_config])
    assert (invocation.exit_code, "get the Namespace" in invocation.stderr) == (2, True)


def test_check_exits_with_2_when_cluster_config_is_invalid(cluster, connection_flags):
    config_map = build_config_map({"mode": "on"})
    config_map["metadata"]["namespace"] = cluster.create_namespace()
    cluster.api.create(config_map)
    namespace_flag = f"--install-namespace={config_map['metadata']['namespace']}"
    invocation = run_cli("check", "-", "--cluster", namespace_flag, *connection_flags, stdin=[FORBIDDEN_CLASS_POD])
    assert (invocation.exit_code, "mode: must be" in invocation.stderr) == (2, True)
