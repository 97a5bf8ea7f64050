"""`podwright check` with autoscalers, Rollouts and PodDisruptionBudgets among its inputs."""

import json

import pytest

from tests.support.budgets import BUDGET_CASES, build_budget
from tests.support.reports import get_finding_ids, join_finding_messages, run_json_report
from webhook.api.selectors import ZONE_LABEL
from webhook.documents.serializer import dump_yaml
from webhook.sandbox import builders

NODES = [builders.build_node(zone, {ZONE_LABEL: zone}) for zone in "ab"]
BLOCKS_DRAIN = "budget/blocks-drain"


def build_deployment(replicas=None, name="web", namespace="shop", **fields):
    return builders.build_workload("Deployment", name, namespace, replicas=replicas, **fields)


def build_object(api_version, kind, namespace="shop", **spec):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": "web", "namespace": namespace}, "spec": spec}


def build_hpa(target_kind="Deployment", **spec):
    target = {"kind": target_kind, "name": "web"}
    return build_object("autoscaling/v2", "HorizontalPodAutoscaler", scaleTargetRef=target, maxReplicas=9, **spec)


def build_scaled_object(**spec):
    return build_object("keda.sh/v1alpha1", "ScaledObject", scaleTargetRef={"name": "web"}, **spec)


def build_rollout(**spec):
    return build_object("argoproj.io/v1alpha1", "Rollout", workloadRef={"kind": "Deployment", "name": "web"}, **spec)


def run_check(*manifests, options=()):
    return run_json_report("check", "-", "--strict", *options, stdin=list(manifests))


@pytest.mark.parametrize(
    ("declared_count", "other_manifests", "expected_count"),
    [
        (None, [build_hpa(minReplicas=3)], 3),
        (None, [build_hpa(minReplicas=3) | {"apiVersion": "autoscaling/v1"}], 3),
        (4, [build_hpa()], 4),
        (20, [build_hpa()], 9),
        (None, [build_hpa()], None),
        (0, [build_hpa(minReplicas=3)], None),
        (None, [build_hpa(minReplicas=3, namespace="bank")], None),
        (None, [build_hpa("StatefulSet", minReplicas=3)], None),
        (0, [build_scaled_object(minReplicaCount=2)], 2),
        (None, [build_scaled_object()], None),
        (0, [build_rollout(replicas=5)], 5),
        (0, [build_rollout(), build_hpa("Rollout", minReplicas=4)], 4),
    ],
)
def test_check_takes_replica_count_from_autoscaler_or_rollout(declared_count, other_manifests, expected_count):
    report = run_check(*other_manifests, build_deployment(declared_count, nodeSelector={ZONE_LABEL: "a"}), *NODES)
    (result,) = report["results"]
    assert (report["status"], get_finding_ids(result)) == ((1, ["spread/one-domain"]) if expected_count else (0, []))
    assert not expected_count or f"its {expected_count} replicas" in join_finding_messages(result)


def test_check_notes_rollout_when_its_workload_is_missing():
    note = (
        "The Rollout at <stdin>:1 is not checked, since its workloadRef, Deployment shop/web, is not among the inputs."
    )
    assert note in run_check(build_rollout())["notes"]
    assert note not in run_check(build_rollout(), build_deployment())["notes"]


def test_check_compares_min_domains_with_autoscaler_maximum():
    constraint = {"topologyKey": ZONE_LABEL, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", "minDomains": 3}
    constraint["labelSelector"] = {"matchLabels": {"app": "web"}}
    report = run_check(build_deployment(topologySpreadConstraints=[constraint]), build_hpa(), *NODES)
    assert "7 of 9 replicas stay Pending" in join_finding_messages(report["by_name"]["web"])


@pytest.mark.parametrize(("spec", "replica_count", "is_blocking"), BUDGET_CASES)
def test_check_warns_when_budget_allows_no_eviction(spec, replica_count, is_blocking):
    report = run_check(build_deployment(replica_count), build_budget("web", "shop", **spec))
    assert get_finding_ids(report["by_name"]["web"]) == [BLOCKS_DRAIN] * is_blocking
    assert report["status"] == is_blocking


@pytest.mark.parametrize(
    ("manifests", "is_blocking"),
    [
        ([build_deployment(), build_hpa(minReplicas=2)], False),
        ([build_deployment(3), build_hpa()], True),
        ([build_deployment(), build_scaled_object()], True),
        ([build_deployment(0), build_rollout(replicas=2)], False),
        ([build_deployment(0), build_rollout()], True),
        ([build_deployment(0)], False),
        ([build_deployment(1), build_deployment(1)], True),
        ([build_deployment(1), build_deployment(1, "canary", labels={"app": "web"})], False),
        ([build_deployment(1), builders.build_workload("Job", "migrate", "shop", labels={"app": "web"})], True),
        ([build_deployment(1, namespace="bank")], False),
        ([build_deployment(1, labels={"app": "api"})], False),
    ],
)
def test_check_compares_min_available_with_minimum_of_selected_replicas(manifests, is_blocking):
    report = run_check(*manifests, build_budget("web", "shop", minAvailable=1))
    assert get_finding_ids(report["by_name"]["web"]) == [BLOCKS_DRAIN] * is_blocking


@pytest.mark.parametrize(
    ("selector", "expected_ids"),
    [
        ({}, ["budget/overlap"]),
        ({"matchExpressions": [{"key": "app", "operator": "Exists"}]}, ["budget/overlap"]),
        ({"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["web"]}]}, []),
        (None, []),
    ],
)
def test_check_warns_when_two_budgets_select_workload(selector, expected_ids):
    budgets = [
        build_budget("web", "shop", maxUnavailable=1),
        build_budget("all", "shop", selector=selector, minAvailable=1),
    ]
    assert get_finding_ids(run_check(build_deployment(3), *budgets)["by_name"]["web"]) == expected_ids


def test_check_uses_last_budget_when_defined_twice():
    report = run_check(build_deployment(2), *(build_budget("web", "shop", minAvailable=count) for count in (2, 1)))
    assert (get_finding_ids(report), get_finding_ids(report["by_name"]["web"])) == (["input/defined-twice"], [])


def test_check_points_to_budget_in_state_file(tmp_path):
    state_text = dump_yaml([build_budget("web", "shop", minAvailable=3), build_hpa(minReplicas=3)])
    (state_file := tmp_path / "state.yaml").write_text(state_text)
    (finding,) = run_check(build_deployment(), options=["--state", state_file])["by_name"]["web"]["findings"]
    assert (finding["file"], state_text.splitlines()[finding["line"] - 1]) == (str(state_file), "  minAvailable: 3")
    assert "selects 3 replicas at the minimum of HorizontalPodAutoscaler shop/web" in finding["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    "serialize",
    [
        lambda manifests: dump_yaml(manifests).replace("\n", "\r\n"),
        lambda manifests: json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests}, indent="\t"),
        lambda manifests: "".join(map(json.dumps, reversed(manifests))),
    ],
)
def test_check_reads_autoscaler_and_budget_in_any_encoding_and_form(tmp_path, serialize, encoding):
    manifests = [build_deployment(), build_hpa(minReplicas=3), build_budget("web", "shop", minAvailable="90%")]
    (manifest_file := tmp_path / "web.yaml").write_bytes(serialize(manifests).encode(encoding))
    result = run_json_report("check", manifest_file)["by_name"]["web"]
    assert "has minAvailable 90% and selects 3 replicas" in join_finding_messages(result)


@pytest.mark.parametrize(
    ("manifest", "expected_text"),
    [
        (build_hpa(minReplicas="3"), "spec.minReplicas: must be a whole number"),
        (build_scaled_object(minReplicaCount=[]), "spec.minReplicaCount: must be a whole number"),
        (build_budget("web", "shop", minAvailable="1"), "spec.minAvailable: must be a whole number without quotes"),
        (build_budget("web", "shop", minAvailable=0.5), "spec.minAvailable: must be a whole number"),
        (build_budget("web", "shop", maxUnavailable="101%"), "spec.maxUnavailable: must be"),
        (build_budget("web", "shop", minAvailable=1, maxUnavailable=1), "cannot be set together"),
        (build_budget("web", "shop", selector={"app": "web"}), "spec.selector: object contains unknown field app"),
        (build_budget("web", "shop", selector={"matchLabels": {"v": 1}}), "matchLabels.v: must be a string"),
        (
            build_budget("web", "shop", selector={"matchExpressions": [{"key": "app", "operator": "exists"}]}),
            "operator: must be one of In, NotIn, Exists, DoesNotExist",
        ),
    ],
)
def test_check_names_invalid_field_of_autoscaler_or_budget(manifest, expected_text):
    report = run_check(build_deployment(), manifest)
    assert (report["status"], get_finding_ids(report)) == (2, ["input/unreadable"])
    assert expected_text in join_finding_messages(report)
