"""`explain` and workload selection, on a cluster that is served from memory."""

import asyncio

import click
import pytest

from tests.support.in_memory_client import InMemoryApiClient
from tests.support.reports import normalize_whitespace
from tests.support.topology_report import OPERATOR_KIND, build_running_workload, build_zone_nodes
from webhook.api.annotations import APPLIED_ANNOTATION, MOVING_LABEL
from webhook.api.meta import ObjectRef
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.cli.selection import parse_label_selector, parse_object_refs
from webhook.install.names import MUTATING_CONFIGURATION_NAME
from webhook.output.text.explain import render_explanation
from webhook.reports.explain.report import fetch_explanation
from webhook.reports.live.pod_diff import REQUIRED_AFFINITY_KEY
from webhook.reports.live.reader import ClusterReader
from webhook.reports.live.selection import WorkloadSelection
from webhook.reports.topology.report import fetch_topology_report
from webhook.sandbox import builders
from webhook.sandbox.server import build_config_map

MOVE = {"upkeep": {"action": "move"}}
NODES = build_zone_nodes()
REGISTRATION = builders.build_manifest("MutatingWebhookConfiguration", MUTATING_CONFIGURATION_NAME)


def create_client(*workloads, nodes=NODES, settings=MOVE, other_objects=(REGISTRATION,), **options):
    manifests = [manifest for workload in workloads for manifest in workload]
    for manifest in manifests:
        metadata = manifest["metadata"]
        metadata["uid"] = f"{manifest['kind']}/{metadata['namespace']}/{metadata['name']}"
        if manifest["kind"] == "Pod":
            manifest["spec"] |= {"priority": 0, "preemptionPolicy": "PreemptLowerPriority"}
        elif manifest["kind"] == "ReplicaSet":
            metadata["labels"] = manifest["spec"]["template"]["metadata"]["labels"]
    namespace = builders.build_manifest("Namespace", "shop")
    return InMemoryApiClient([*manifests, *nodes, *other_objects, namespace, build_config_map(settings)], **options)


def explain(client, kind="Deployment", name="web"):
    return asyncio.run(fetch_explanation(ClusterReader(client, ["shop"]), ObjectRef(kind, "shop", name), "podwright"))


def render_text(explanation):
    return normalize_whitespace(
        " ".join(click.unstyle(line) for block in render_explanation(explanation) for line in block)
    )


def build_affinity(kind, app, **term):
    term |= {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": HOSTNAME_LABEL}
    return {kind: {REQUIRED_AFFINITY_KEY: [term]}}


BUDGET = builders.build_manifest(
    "PodDisruptionBudget", "web", "shop", spec={"maxUnavailable": 0, "selector": {"matchLabels": {"app": "web"}}}
)
EVACUATED_NODES = [
    *build_zone_nodes("a", taints=[{"key": "podwright.dev/evacuate", "effect": "NoSchedule"}]),
    *build_zone_nodes("bc"),
]
PRIORITY_OPTIONS = {
    "settings": MOVE | {"priority": {"default": "standard"}},
    "other_objects": [REGISTRATION, builders.build_priority_class("standard", 100)],
}


@pytest.mark.parametrize(
    ("workload", "options", "expected_text"),
    [
        ({"nodes": "abc"}, {}, "survives the loss of any one zone, which leaves at least 2 of its 3 replicas. Moves"),
        ({"nodes": "abc", "kind": "StatefulSet"}, {}, "at least 2 of its 3 replicas, a majority."),
        ({"nodes": "aab", "kind": "StatefulSet"}, {}, "At risk: the loss of zone a leaves 1 of its 3 replicas ready"),
        ({"nodes": "ab", "unready_count": 2}, {}, "No replica is ready now."),
        ({"nodes": "a"}, {}, "Not moved: it has a single replica, which only an evacuation moves."),
        (
            {"nodes": "aa"},
            {"nodes": NODES[:1]},
            "does not survive the loss of zone a, but is not reported as at risk, since all",
        ),
        ({"nodes": "aa", "annotations": {"podwright.dev/spread": "off"}}, {}, "at risk, since its pods are annotated"),
        ({"nodes": "aa"}, {"settings": {"exemptNamespaces": ["shop"]}}, "at risk, since its namespace is exempt."),
        ({"nodes": "abc"}, {}, "Not moved: it is not skewed. If it becomes skewed, Podwright moves its pods"),
        ({"nodes": "aa", "nodeSelector": {ZONE_LABEL: "a"}}, {}, "Not moved: as even as it can be: its node selector"),
        ({"nodes": "aab"}, {}, "due after upkeep.moveAfter, would start a replacement in zone c, then delete web-0."),
        ({"nodes": "aab"}, {"settings": {}}, "No pod is moved while upkeep.action is report. The next move would"),
        ({"nodes": "aab"}, {"other_objects": []}, "No pod is moved while Podwright is not installed."),
        ({"nodes": "aab"}, {"other_objects": [BUDGET]}, 'while PodDisruptionBudget "web" allows no disruption, and'),
        ({"nodes": "aaab", "unready_count": 1}, {}, "No pod is moved while not all of its replicas are ready."),
        ({"nodes": "aab", "kind": "StatefulSet"}, {"settings": {}}, "evictFirst is false, and while upkeep.action is"),
        ({"nodes": "a"}, {"nodes": EVACUATED_NODES}, "that is being evacuated. The next move would start"),
        ({"nodes": "abc"}, PRIORITY_OPTIONS, "since it has a pod that missed a rule. The next move, due after"),
        ({"nodes": "abc" * 5}, {}, "and 3 more; -o json lists all Ready replicas by zone: 5 in a, 5 in b, 5 in c."),
    ],
)
def test_explain_states_risk_and_move_status(workload, options, expected_text):
    client = create_client(build_running_workload(**workload), **options)
    assert expected_text in render_text(explain(client, workload.get("kind", "Deployment")))


def test_explain_reads_same_objects_when_namespace_has_other_workloads():
    def count_objects_read(other_count):
        others = [build_running_workload("abc", f"other-{index}") for index in range(other_count)]
        client = create_client(build_running_workload("aab", affinity=build_affinity("podAffinity", "web")), *others)
        assert explain(client).placement.skewed is False
        return client.returned_count

    assert count_objects_read(0) == count_objects_read(20)


def test_explain_counts_pods_that_hard_rule_selects():
    web = build_running_workload("aa", affinity=build_affinity("podAntiAffinity", "cache", namespaces=["other"]))
    cache = build_running_workload("bc", "cache", namespace="other")
    assert explain(create_client(web)).placement.skewed
    assert not explain(create_client(web, cache)).placement.skewed

    [*_, finding] = explain(create_client(web, cache, forbidden_paths=["/api/v1/namespaces/other/pods"])).findings
    assert (finding.id, finding.namespace) == ("cluster/forbidden", "other")


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet", "ReplicationController", OPERATOR_KIND])
def test_explain_resolves_pod_to_its_workload(kind):
    client = create_client(build_running_workload("aab", kind=kind), build_running_workload("c", "other", kind))
    explanation = explain(client, "Pod", "web-1")
    assert (explanation.next_pod.kind, explanation.next_pod.name, explanation.placement.replicas) == (kind, "web", 3)
    assert render_text(explanation).startswith(f"Pod shop/web-1 of {kind} web 3 replicas")


def test_explain_counts_all_revisions_when_custom_kind_owns_replica_sets():
    revisions = [build_running_workload(nodes, f"web-{nodes}", "ReplicaSet") for nodes in ("aa", "b")]
    for replica_set, *pods in revisions:
        labels = {"app": "web", "rollouts-pod-template-hash": replica_set["metadata"]["name"]}
        replica_set["spec"]["selector"]["matchLabels"] = labels
        for manifest in (replica_set["spec"]["template"], *pods):
            manifest["metadata"]["labels"] = labels
        replica_set["metadata"]["ownerReferences"] = [
            {"apiVersion": "argoproj.io/v1alpha1", "kind": "Rollout", "name": "web", "uid": "1", "controller": True}
        ]
    explanation = explain(create_client(*revisions), "ReplicaSet", "web-b")
    assert (explanation.next_pod.kind, explanation.placement.replicas) == ("Rollout", 3)
    assert explanation.examined_pods == ["web-b-0"]


def test_explain_uses_active_job_of_cron_job():
    cron_job = builders.build_workload("CronJob", "report", "shop") | {"status": {"active": [{"name": "web"}]}}
    job, pod = build_running_workload("a", kind="Job")
    job["spec"]["selector"] = {"matchLabels": {"app": "web"}}
    owner = {"apiVersion": "batch/v1", "kind": "CronJob", "name": "report", "uid": "CronJob/shop/report"}
    job["metadata"]["ownerReferences"] = [owner | {"controller": True}]
    for target in (("CronJob", "report"), ("Job", "web"), ("Pod", "web-0")):
        explanation = explain(create_client([cron_job, job, pod]), *target)
        assert (explanation.next_pod.name, explanation.examined_pods) == ("report", ["web-0"])


def test_explain_resolves_standby_to_its_deployment():
    deployment, replica_set, *pods = build_running_workload("aabc")
    deployment["spec"]["replicas"] = replica_set["spec"]["replicas"] = 3
    pods[-1]["metadata"]["labels"][MOVING_LABEL] = "abc"
    pods[-1]["metadata"]["ownerReferences"] = replica_set["metadata"]["ownerReferences"]
    explanation = explain(create_client([deployment, replica_set, *pods]), "Pod", "web-3")
    assert (explanation.moves.cause, explanation.moves.next_move) == ("skew", None)
    assert "A move is in progress, with the standby pod web-3." in render_text(explanation)


def test_explain_shows_applied_values_when_pod_has_finished():
    pod = builders.build_pod("done", "shop", priorityClassName="standard") | {"status": {"phase": "Succeeded"}}
    pod["metadata"]["annotations"] = {APPLIED_ANNOTATION: "priority: priority.default; spread: \x1b[2J"}
    pod["metadata"]["managedFields"] = [{"fieldsV1": {"f:spec": {"f:containers": {}}}}]
    assert render_text(explain(create_client([pod]), "Pod", "done")) == (
        "Pod shop/done Set by Podwright priorityClassName standard priority.default priority 0 priority.default "
        "preemptionPolicy PreemptLowerPriority priority.default a value that cannot be identified \\x1b[2J "
        "Next pod None, as it has finished, is being deleted, or mirrors a static pod."
    )


def compute_topology(client, arguments="", selector=None):
    selection = WorkloadSelection(parse_object_refs(None, None, arguments.split()), parse_label_selector(selector))
    return asyncio.run(fetch_topology_report(ClusterReader(client, ["shop"]), "podwright", selection=selection))


@pytest.mark.parametrize(
    ("other_fields", "expected_text"),
    [
        ({"affinity": build_affinity("podAntiAffinity", "web")}, "another workload's required pod anti-affinity"),
        ({"cpu": "8"}, "has free capacity"),
    ],
)
def test_selection_counts_hard_rules_and_requests_of_other_workloads(other_fields, expected_text):
    client = create_client(build_running_workload("aa"), build_running_workload("bc", "other", **other_fields))
    report = compute_topology(client, "deploy/web")
    assert report.results == [result for result in compute_topology(client).results if result.name == "web"]
    assert expected_text in report.results[0].remedy
    assert [outage.displaced for outage in report.outages] == [2, 0, 0]


@pytest.mark.parametrize(
    ("arguments", "selector", "expected_names"),
    [
        ("", "team=shop", ["web"]),
        ("", "team!=shop", ["db", "queue"]),
        ("", "app in (db,web)", ["db", "web"]),
        ("sts", None, ["queue"]),
        ("pods", "app=db", ["db"]),
        ("pod/db-0 rs/web", None, ["db", "web"]),
    ],
)
def test_selection_matches_types_names_and_labels(arguments, selector, expected_names):
    web, queue = build_running_workload("ab"), build_running_workload("ab", "queue", "StatefulSet")
    web[0]["metadata"]["labels"] = {"team": "shop"}
    client = create_client(web, queue, build_running_workload("ab", "db", OPERATOR_KIND))
    assert sorted(result.name for result in compute_topology(client, arguments, selector).results) == expected_names
