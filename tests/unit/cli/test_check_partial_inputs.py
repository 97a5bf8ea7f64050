"""`podwright check` with label-only Nodes, unsubstituted variables and invalid enumerated values."""

import pytest

from tests.support.budgets import build_budget
from tests.support.reports import get_finding_ids, join_finding_messages, run_json_report
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.documents.serializer import dump_yaml
from webhook.sandbox import builders
from webhook.sandbox.builders import build_container

STORAGE_LABELS = {"example.com/storage": "fast"}
LABEL_ONLY_NODE = builders.build_manifest("Node", "n1", labels=STORAGE_LABELS)


def build_deployment(*containers, **fields):
    return builders.build_workload("Deployment", "web", "shop", *containers, **fields)


def build_node_affinity(operator):
    terms = [{"matchExpressions": [{"key": "cores", "operator": operator, "values": ["1"]}]}]
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}


def test_check_ignores_label_only_node_when_state_is_partial():
    deployment = build_deployment(
        build_container(requests={"cpu": "100m"}), replicas=3, nodeSelector={"kubernetes.io/os": "linux"}
    )
    report = run_json_report("check", "-", "--strict", stdin=[LABEL_ONLY_NODE, deployment])
    assert report["status"] == 0
    assert "The Nodes in <stdin> only label or taint unknown nodes, and are ignored." in report["notes"]


def test_check_assumes_requests_fit_node_without_status():
    node = builders.build_manifest("Node", "n1", labels={HOSTNAME_LABEL: "n1"})
    deployment = build_deployment(build_container(requests={"cpu": "100m"}))
    report = run_json_report("check", "-", "--strict", stdin=[node, deployment])
    assert report["status"] == 0
    assert "are treated as all of the cluster's nodes" in report["notes"][0]


@pytest.mark.parametrize(("cpu", "expected_ids"), [("8", []), ("9", ["resources/fits-no-node"])])
def test_check_merges_label_only_node_into_state(tmp_path, cpu, expected_ids):
    (tmp_path / "nodes.yaml").write_text(dump_yaml([builders.build_node("n1", {ZONE_LABEL: "a"}, cpu="8")]))
    deployment = build_deployment(
        build_container(requests={"cpu": cpu}), nodeSelector=STORAGE_LABELS | {ZONE_LABEL: "a"}
    )
    report = run_json_report("check", "-", "--state", tmp_path, stdin=[LABEL_ONLY_NODE, deployment])
    assert get_finding_ids(report["by_name"]["web"]) == expected_ids


@pytest.mark.parametrize("variable", ["${VALUE:=2}", "${VALUE}", "$(VALUE)", "$VALUE"])
@pytest.mark.parametrize(
    ("build_manifest", "field_name"),
    [
        (lambda value: build_deployment(replicas=value), "spec.replicas"),
        (lambda value: build_deployment(build_container(limits={"memory": f"{value}.5Gi"})), "limits.memory"),
        (lambda value: build_deployment(priorityClassName=value), "spec.priorityClassName"),
        (lambda value: build_deployment(nodeSelector={ZONE_LABEL: value}), "spec.nodeSelector"),
        (lambda value: builders.build_limit_range("team", "shop", max={"cpu": value}), "max.cpu"),
        (lambda value: build_budget("web", "shop", minAvailable=value), "spec.minAvailable"),
    ],
)
def test_check_names_unsubstituted_variable(build_manifest, field_name, variable):
    manifests = [build_manifest(variable), builders.build_node("n1")]
    report = run_json_report("check", "-", "--skip-other-files", stdin=manifests)
    assert (report["status"], get_finding_ids(report), report["results"]) == (0, ["input/not-rendered"], [])
    assert f"{field_name} has the unsubstituted variable {variable}," in join_finding_messages(report)


def test_check_evaluates_workload_when_variable_is_in_unrelated_field():
    container = build_container(requests={"cpu": "9"}, args=["--node=$(NODE_NAME)"], image="${IMAGE}")
    report = run_json_report("check", "-", stdin=[build_deployment(container), builders.build_node("n1", cpu="8")])
    assert (get_finding_ids(report), get_finding_ids(report["by_name"]["web"])) == ([], ["resources/fits-no-node"])


def build_stateful_set(operator):
    stateful_set = builders.build_workload("StatefulSet", "db", "shop", replicas=3)
    stateful_set["spec"]["selector"] = {"matchExpressions": [{"key": "app", "operator": operator, "values": ["db"]}]}
    return stateful_set


@pytest.mark.parametrize(
    ("manifest", "expected_text"),
    [
        (
            build_stateful_set("in"),
            'matchExpressions[0].operator: must be one of In, NotIn, Exists, DoesNotExist, not "in"',
        ),
        (build_stateful_set("Gt"), 'not "Gt"'),
        (build_deployment(affinity=build_node_affinity("gt")), 'DoesNotExist, Gt, Lt, not "gt"'),
        (build_deployment(tolerations=[{"key": "a", "operator": "exists"}]), "tolerations[0].operator: must be"),
        (build_deployment(topologySpreadConstraints=[{"whenUnsatisfiable": "Never"}]), "whenUnsatisfiable: must be"),
        (builders.build_node("n1", taints=[{"key": "a", "effect": "noSchedule"}]), "taints[0].effect: must be"),
    ],
)
def test_check_names_field_with_invalid_enumerated_value(manifest, expected_text):
    config = {"apiVersion": "podwright.dev/v1", "kind": "Config", "upkeep": {"action": "order"}}
    report = run_json_report("check", "-", stdin=[config, manifest])
    assert (report["status"], get_finding_ids(report)) == (2, ["input/unreadable"])
    assert expected_text in join_finding_messages(report)


def test_check_accepts_numeric_operator_and_empty_toleration_fields():
    tolerations = [{"key": "a", "operator": "", "effect": ""}]
    deployment = build_deployment(affinity=build_node_affinity("Gt"), tolerations=tolerations)
    assert run_json_report("check", "-", "--strict", stdin=[deployment])["status"] == 0
