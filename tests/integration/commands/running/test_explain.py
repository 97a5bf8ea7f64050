"""Tests `podwright explain` and workload selection as a tenant, on pods that the real controllers created."""

import json

import pytest
import yaml

from tests.support.audit_config import AUDIT_CONFIG
from tests.support.reports import deploy_workloads, get_finding_ids, normalize_whitespace, run_cli, run_json_report
from tests.support.wait import wait_until
from webhook.api.selectors import ZONE_LABEL
from webhook.install.rbac import build_tenant_role
from webhook.sandbox import builders

NAMESPACE = "shop"
CONFIG = AUDIT_CONFIG | {"limits": {"defaults": {"requests": {"cpu": "0.1"}}}}
PRIORITY_VALUES = {
    "priorityClassName standard": "priority.default",
    "priority 100": "priority.default",
    "preemptionPolicy PreemptLowerPriority": "priority.default",
}
COMMON_VALUES = PRIORITY_VALUES | {"app: cpu request 100m": "limits.defaults"}
SPREAD_VALUES = dict.fromkeys(
    ("soft spread over zone, maxSkew 1", "soft spread over hostname, maxSkew 3"), "spread.levels"
)


@pytest.fixture(scope="module")
def tenant_flag(cluster):
    """The `--kubeconfig` of a user who has only `podwright-tenant`, and the built-in `view` in NAMESPACE."""
    cluster.control_plane.create_namespace(NAMESPACE)
    tenant_role = cluster.api.create(build_tenant_role())["metadata"]["name"]
    for kind, namespace, role in (("ClusterRoleBinding", "", tenant_role), ("RoleBinding", NAMESPACE, "view")):
        fields = {"subjects": [{"kind": "User", "name": "tenant"}], "roleRef": {"kind": "ClusterRole", "name": role}}
        cluster.api.create(builders.build_manifest(kind, "tenant", namespace, **fields))
    path = cluster.control_plane.write_kubeconfig("tenant", cluster.control_plane.token, **{"as": "tenant"})
    return f"--kubeconfig={path}"


@pytest.fixture(scope="module")
def pod_names(cluster, tenant_flag):
    """Deploy the workloads, and return the names of their pods by `app` label. All of `web` runs in zone a."""

    def set_cordon(is_cordoned):
        for node in ("n2", "n3"):
            cluster.api.patch("Node", node, "", {"spec": {"unschedulable": is_cordoned}}).require_body()

    cluster.configure(**CONFIG)
    cluster.api.create(builders.build_limit_range("defaults", NAMESPACE, defaultRequest={"memory": "64Mi"}))
    wait_until(lambda: "memory" in cluster.dry_run_pod(NAMESPACE)["spec"]["containers"][0]["resources"]["requests"])
    set_cordon(True)
    deploy_workloads(cluster, builders.build_workload("Deployment", "web", NAMESPACE, replicas=3), pod_count=3)
    set_cordon(False)
    constraint = {"topologyKey": ZONE_LABEL, "maxSkew": 3, "whenUnsatisfiable": "ScheduleAnyway"}
    constraints = [constraint | {"labelSelector": {"matchLabels": {"app": "api"}}}]
    sized_container = builders.build_container(requests={"cpu": "1"})
    tolerations = [{"key": "example.com/own", "operator": "Exists"}]
    pods = deploy_workloads(
        cluster,
        builders.build_workload(
            "Deployment", "api", NAMESPACE, sized_container, replicas=2, topologySpreadConstraints=constraints
        ),
        builders.build_workload("StatefulSet", "db", NAMESPACE, labels={"tier": "db"}, tolerations=tolerations),
        builders.build_workload("DaemonSet", "agent", NAMESPACE),
        builders.build_workload("Job", "import", NAMESPACE),
        builders.build_workload("CronJob", "report", NAMESPACE),
        builders.build_pod("debug", NAMESPACE, labels={"app": "debug"}),
        pod_count=11,
    )
    wait_until(lambda: run_cli("explain", "deploy/web", "-n", NAMESPACE, tenant_flag).exit_code == 0)  # RBAC is cached.
    wait_until(
        lambda: (
            not any(item["unready"] for item in run_json_report("topology", "-n", NAMESPACE, tenant_flag)["results"])
        )
    )
    names = {}
    for pod in pods:
        names.setdefault(pod["metadata"]["labels"]["app"], []).append(pod["metadata"]["name"])
    return names


@pytest.fixture
def explain(cluster, tenant_flag, pod_names):
    cluster.configure(**CONFIG)

    def run_explain(*arguments, output="json"):
        invocation = run_cli("-n", NAMESPACE, tenant_flag, "explain", *arguments, "-o", output)
        assert invocation.exit_code == 0, invocation.stderr
        return {"json": json.loads, "yaml": yaml.safe_load, "table": normalize_whitespace}[output](invocation.stdout)

    return run_explain


def get_settings_by_value(explanation):
    return {value["description"]: value["setting"] for value in explanation["applied"]}


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("deploy/web", COMMON_VALUES | SPREAD_VALUES),
        (
            "deployments.apps/api",
            PRIORITY_VALUES | {"soft spread over zone, scoped to the revision": "spread.merge"},
        ),
        (
            "sts/db",
            COMMON_VALUES
            | SPREAD_VALUES
            | {"toleration of example.com/for=db:NoSchedule": "hosts.dedicated[0]"}
            | {"node affinity example.com/for In db": "hosts.dedicated[0]"},
        ),
        ("ds/agent", COMMON_VALUES),
        ("job/import", COMMON_VALUES),
        ("po/debug", COMMON_VALUES),
        ("cj/report", {}),
    ],
)
def test_explain_lists_only_values_that_podwright_set(explain, target, expected):
    """The LimitRange's memory request, the API server's tolerations and the pods' own values must not appear."""
    explanation, text = explain(target), explain(target, output="table")
    assert get_settings_by_value(explanation) == expected
    assert explanation["nextPod"]["allowed"]
    assert ("Set by Podwright priorityClassName standard priority.default" in text) == bool(expected)
    assert "cluster/forbidden" not in get_finding_ids(explanation)


def test_explain_gives_tenant_same_result_as_administrator_and_topology(cluster, explain, tenant_flag, pod_names):
    explanation = explain("deployment", "web")
    assert explanation == explain("deploy/web", output="yaml")
    assert explanation == explain("deploy/web", f"--kubeconfig={cluster.control_plane.kubeconfig}")
    assert explanation["placement"] == run_json_report("topology", "-n", NAMESPACE, tenant_flag)["by_name"]["web"]
    assert get_finding_ids(explanation) == ["availability/at-risk", "spread/skewed"]
    assert {pod["name"]: pod["domains"][ZONE_LABEL] for pod in explanation["pods"]} == dict.fromkeys(
        pod_names["web"], "a"
    )

    pod_explanation = explain(f"pod/{pod_names['web'][0]}")
    assert pod_explanation["examinedPods"] == pod_names["web"][:1]
    assert (pod_explanation["nextPod"], pod_explanation["moves"]) == (explanation["nextPod"], explanation["moves"])


def test_explain_separates_running_pods_from_next_pod_when_config_changed(cluster, explain):
    cluster.configure(**CONFIG | {"limits": {"defaults": {"requests": {"cpu": "250m", "ephemeral-storage": "1Gi"}}}})
    explanation = explain("deploy/web")
    assert get_settings_by_value(explanation) == COMMON_VALUES | SPREAD_VALUES
    assert explanation["nextPod"]["pod"]["spec"]["containers"][0]["resources"]["requests"]["cpu"] == "250m"
    assert "audit/missed" in get_finding_ids(explanation)


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["explain", "deploy/nope"], 'there is no Deployment "nope" in namespace "shop"'),
        (["explain", "deploy/web", "-n", "default"], "a tenant needs the role view in the namespace"),
        (["audit", "sts/web"], 'there is no active StatefulSet "web" in namespace "shop"'),
        (["topology", "-l", "app=nope"], 'there is no workload in namespace "shop" that matches the selector'),
    ],
)
@pytest.mark.usefixtures("pod_names")
def test_command_names_cause_when_object_is_unavailable(tenant_flag, arguments, expected_error):
    invocation = run_cli("-n", NAMESPACE, tenant_flag, *arguments)
    assert (invocation.exit_code, invocation.stdout) == (2, "")
    assert expected_error in invocation.stderr


@pytest.mark.parametrize("command", ["topology", "audit"])
def test_selection_retains_result_of_workload(tenant_flag, pod_names, command):
    def run_report(*arguments):
        return run_json_report(command, "-n", NAMESPACE, tenant_flag, *arguments)

    expected_result = run_report()["by_name"]["web"]
    for arguments in (["deploy/web"], ["pod", pod_names["web"][0]], ["-l", "app in (web,nope)"]):
        assert run_report(*arguments)["results"] == [expected_result]


def test_explain_predicts_move_and_shows_its_event(cluster, explain):
    """Runs last, since it rebalances `web`."""
    moves = explain("deploy/web")["moves"]
    assert (moves["cause"], moves["blockedBy"]) == ("skew", ["upkeep.action is report"])
    assert moves["nextMove"]["to"][ZONE_LABEL] == ["b", "c"]

    cluster.configure(**CONFIG, upkeep={"action": "move", "moveAfter": "1s"})

    def find_explanation_after_moves():
        explanation = explain("deploy/web")
        reasons = [event["reason"] for event in explanation["events"]]
        return reasons == ["Moved", "Moving", "Moved"] and explanation

    explanation = wait_until(find_explanation_after_moves)
    assert explanation["moves"] == {"cause": None, "blockedBy": [], "nextMove": None}
    assert "upkeep.action" in get_settings_by_value(explanation).values()
    assert "It survives the loss of any one zone" in explain("deploy/web", output="table")
