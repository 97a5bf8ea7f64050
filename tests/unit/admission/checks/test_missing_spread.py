import json

import pytest

from tests.support.admission import NAMESPACE, build_resolver, build_review, build_snapshot
from tests.support.reports import get_finding_ids, join_finding_messages, run_json_report
from webhook.admission.checks.missing_spread import JOB_NAME_LABEL, NOT_SPREAD_ID
from webhook.admission.checks.replicas import ReplicaInfo
from webhook.admission.objects import validate_workload
from webhook.admission.prediction import predict_admission
from webhook.api.annotations import SPREAD_ANNOTATION
from webhook.api.pod_templates import build_pod_from_manifest
from webhook.api.selectors import ZONE_LABEL
from webhook.documents.serializer import dump_yaml
from webhook.reports.analysis.spread_owners import SpreadOwner, compute_identifying_keys
from webhook.sandbox import builders
from webhook.server.decoding import decode_request

NODES = [builders.build_node(f"n{zone}", {ZONE_LABEL: zone}) for zone in "abc"]
POD_AFFINITY = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": ZONE_LABEL}]}}
DECLARED_CONSTRAINTS = [{"topologyKey": ZONE_LABEL, "maxSkew": 1, "labelSelector": {"matchLabels": {"app": "web"}}}]
DATABASE = "Database.example.com"


def build_workload(kind="Deployment", replicas=3, namespace=NAMESPACE, **fields):
    return builders.build_workload(kind, "web", namespace, replicas=replicas, **fields)


def build_job(kind="Job", **spec):
    workload = build_workload(kind)
    (workload["spec"] if kind == "Job" else workload["spec"]["jobTemplate"]["spec"]).update(spec)
    return workload


def add_opt_out(workload):
    workload["spec"]["template"]["metadata"]["annotations"] = {SPREAD_ANNOTATION: "off"}
    return workload


def build_operator_pod():
    pod = builders.build_pod("db-1", NAMESPACE, labels={"example.com/db": "db"})
    owner = {"apiVersion": "example.com/v1", "kind": "Database", "name": "db", "uid": "1", "controller": True}
    pod["metadata"]["ownerReferences"] = [owner]
    return pod


def list_warnings(workload, nodes=NODES, replicas=None, **config):
    pod = build_pod_from_manifest(workload, workload["metadata"]["namespace"])
    decision = predict_admission(pod, build_snapshot(*nodes), build_resolver(**config), workload, replicas).decision
    return [finding.message for finding in decision.findings if finding.id == NOT_SPREAD_ID]


@pytest.mark.parametrize("mode", ["enforce", "observe"])
@pytest.mark.parametrize(
    ("workload", "nodes", "reason"),
    [
        (build_workload(affinity=POD_AFFINITY), NODES, "its 3 replicas are not spread: its pods have pod affinity"),
        (build_workload(schedulerName="other"), NODES, "a custom scheduler"),
        (build_workload(nodeName="na"), NODES, "remove nodeName"),
        (build_job(parallelism=4), NODES, f"add `Job: [{JOB_NAME_LABEL}]`"),
        (build_job("CronJob", parallelism=4, completions=2), NODES, "its 2 replicas"),
        (build_workload(), [builders.build_node("k", {ZONE_LABEL: "a", "karpenter.sh/nodepool": "x"})], "Karpenter"),
        (
            build_workload(),
            [*NODES, *map(builders.build_node, "xyz")],
            f"do not have the label {ZONE_LABEL}; label those nodes",
        ),
    ],
)
def test_warning_includes_cause_and_remediation(workload, nodes, reason, mode):
    (message,) = list_warnings(workload, nodes, mode=mode)
    assert reason in message


@pytest.mark.parametrize(
    ("workload", "config"),
    [
        (build_workload(), {}),
        (build_workload(), {"mode": "observe"}),
        (build_workload("StatefulSet"), {}),
        (build_workload(replicas=1, affinity=POD_AFFINITY), {}),
        (build_workload(affinity=POD_AFFINITY, topologySpreadConstraints=DECLARED_CONSTRAINTS), {}),
        (add_opt_out(build_workload(affinity=POD_AFFINITY)), {}),
        (build_workload(affinity=POD_AFFINITY), {"spread": {"levels": []}}),
        (build_workload(affinity=POD_AFFINITY, namespace="kube-system"), {}),
        (build_workload("DaemonSet"), {}),
        (build_job(), {}),
        (build_job(parallelism=5, completions=1), {}),
        (build_job(parallelism=5), {"spread": {"owners": {"Job": [JOB_NAME_LABEL]}}}),
    ],
)
def test_no_warning_when_workload_is_spread_or_excluded(workload, config):
    assert list_warnings(workload, **config) == []


def test_no_warning_when_cluster_has_no_zones():
    assert (
        list_warnings(build_workload(affinity=POD_AFFINITY), [builders.build_node("n1"), builders.build_node("n2")])
        == []
    )


def test_suggested_owner_entry_enables_spread_for_operator_pods():
    replicas = ReplicaInfo(3, ("example.com/db",))
    assert f"add `{DATABASE}: [example.com/db]`" in list_warnings(build_operator_pod(), replicas=replicas)[0]
    assert (
        list_warnings(build_operator_pod(), replicas=replicas, spread={"owners": {DATABASE: ["example.com/db"]}}) == []
    )
    assert (
        "do not have the label x"
        in list_warnings(build_operator_pod(), replicas=replicas, spread={"owners": {DATABASE: ["x"]}})[0]
    )
    assert "a unique label" in list_warnings(build_operator_pod(), replicas=ReplicaInfo(3))[0]


def test_validate_workload_omits_warning():
    request = decode_request(json.dumps(build_review(build_workload(affinity=POD_AFFINITY))).encode())
    assert validate_workload(request, build_snapshot(*NODES), build_resolver()).findings == []


def test_strict_check_fails_unless_pods_opt_out():
    report = run_json_report("check", "-", "--strict", stdin=[build_workload(schedulerName="other")])
    assert (report["status"], get_finding_ids(report["results"][0])) == (1, [NOT_SPREAD_ID])
    report = run_json_report("check", "-", "--strict", stdin=[add_opt_out(build_workload(schedulerName="other"))])
    assert report["status"] == 0
    assert f'annotated {SPREAD_ANNOTATION}: "off": Deployment shop/web' in report["notes"][-1]


@pytest.mark.parametrize(
    ("kind", "state", "warning"),
    [
        ("Databse", [build_operator_pod()], "change it to Database"),
        ("Database.example.org", [build_operator_pod()], f"change it to {DATABASE}"),
        ("Queue", [build_operator_pod()], "remove the entry"),
        ("Database", [build_operator_pod()], ""),
        (DATABASE, [build_operator_pod()], ""),
        ("Queue", NODES, ""),
    ],
)
def test_unused_owner_entry_warns_when_state_has_pods(tmp_path, kind, state, warning):
    config = {"apiVersion": "podwright.dev/v1", "kind": "Config", "spread": {"owners": {kind: ["example.com/db"]}}}
    (tmp_path / "state.yaml").write_text(dump_yaml(state))
    report = run_json_report("check", "-", "--state", tmp_path / "state.yaml", stdin=[build_workload(), config])
    assert get_finding_ids(report) == (["spread/owner-unused"] if warning else [])
    assert warning in join_finding_messages(report)


def build_owner(name, namespace=NAMESPACE, kind=DATABASE, **labels):
    return SpreadOwner(kind, namespace, name, labels)


@pytest.mark.parametrize(
    ("owners", "other_owners", "expected_keys"),
    [
        ([build_owner("a", app="pg", db="a"), build_owner("b", app="pg", db="b")], [], ("db",)),
        ([build_owner("a", **{"app": "a", "example.com/db": "a"})], [], ("example.com/db",)),
        ([build_owner("a", db="a", role="db")], [build_owner("pool", kind="Deployment", db="a")], ("db", "role")),
        ([build_owner("a", db="a", role="db")], [build_owner("a", "elsewhere", db="a")], ("db",)),
        ([build_owner("a", app="pg", id="1"), build_owner("b", app="pg", id="2")], [], ("app", "id")),
        ([build_owner("a", app="pg", revision="1"), build_owner("b", app="pg", revision="2")], [], ()),
        ([build_owner("a")], [], ()),
    ],
)
def test_identifying_keys_select_pods_of_one_owner(owners, other_owners, expected_keys):
    assert compute_identifying_keys(owners, owners + other_owners) == {DATABASE: expected_keys}
