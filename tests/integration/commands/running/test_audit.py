"""Tests `podwright audit` on a full control plane, with pods created by its controllers."""

import json
from html.parser import HTMLParser

from tests.support import cases
from tests.support.audit_config import AUDIT_CONFIG
from tests.support.reports import (
    deploy_workloads,
    get_finding_ids,
    get_messages_by_name,
    join_finding_messages,
    load_valid_manifests,
    normalize_whitespace,
    run_audit,
    run_cli,
    run_json_report,
    run_text_report,
    stop_webhook_temporarily,
)
from tests.support.wait import wait_until
from tests.support.webhook_cluster import generate_name, get_applied_annotation
from webhook.api.pod_templates import build_pod_from_manifest
from webhook.api.selectors import ZONE_LABEL
from webhook.documents.parser import parse_documents
from webhook.documents.serializer import dump_yaml
from webhook.sandbox import builders
from webhook.sandbox.builders import build_container


def test_audit_reports_no_findings_and_stores_nothing_for_healthy_workloads(cluster, namespace):
    cluster.api.create(builders.build_limit_range("sizes", namespace, default={"cpu": "100m"}))
    cases.wait_for_limit_ranges(cluster.control_plane)
    revision_term = {
        "labelSelector": {"matchLabels": {"v": "1"}},
        "matchLabelKeys": ["pod-template-hash", "w"],
        "topologyKey": ZONE_LABEL,
    }
    match_label_keys_fields = {
        "topologySpreadConstraints": [revision_term | {"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}],
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [revision_term]}},
    }
    stateful_set = builders.build_workload(
        "StatefulSet", "stateful", namespace, build_container(volumeMounts=[{"name": "data", "mountPath": "/d"}])
    )
    claim_spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    stateful_set["spec"]["volumeClaimTemplates"] = [{"metadata": {"name": "data"}, "spec": claim_spec}]
    kinds = ("Deployment", "StatefulSet", "ReplicaSet", "ReplicationController", "Job", "CronJob")
    manifests = [
        *(builders.build_workload(kind, kind.lower(), namespace) for kind in kinds),
        stateful_set,
        builders.build_workload("DaemonSet", "agent", namespace, hostNetwork=True, nodeSelector={ZONE_LABEL: "a"}),
        builders.build_workload("Deployment", "merged", namespace, labels={"v": "1"}, **match_label_keys_fields),
        builders.build_workload("Deployment", "db", namespace, labels={"tier": "db"}),
        builders.build_workload("Deployment", "repaired", namespace, build_container(requests={"cpu": "700m"})),
        builders.build_pod("bare-merged", namespace, labels={"v": "1", "w": "1"}, **match_label_keys_fields),
        builders.build_pod("bare-db", namespace, labels={"tier": "db"}),
        builders.build_pod("bare-tolerant", namespace, tolerations=[{"operator": "Exists"}]),
        builders.build_pod("bare-pinned", namespace, nodeName="n1"),
    ]
    pods = deploy_workloads(cluster, *manifests, pod_count=13)
    assert all(map(get_applied_annotation, pods))
    debug_patch = {"spec": {"ephemeralContainers": [{"name": "debug", "image": builders.IMAGE}]}}
    cluster.api.patch("Pod", "bare-pinned", namespace, debug_patch, "/ephemeralcontainers").require_body()

    def list_stored_uids():
        return {
            manifest["metadata"]["uid"]
            for kind in ("Pod", "PersistentVolumeClaim", "Lease")
            for manifest in cluster.api.list_objects(kind)
        }

    initial_uids = list_stored_uids()
    report = run_audit(cluster, namespace)
    assert (get_messages_by_name(report), report["findings"], report["status"]) == ({}, [], 0)
    assert report["by_name"].keys() == {manifest["metadata"]["name"] for manifest in manifests}
    assert all(get_applied_annotation(result["pod"]) for result in report["results"])
    assert list_stored_uids() == initial_uids


def test_audit_reports_denial_and_drift_after_new_limit_range(cluster, namespace):
    large = builders.build_workload("Deployment", "large", namespace, build_container(limits={"memory": "2Gi"}))
    deploy_workloads(cluster, large, builders.build_workload("Deployment", "plain", namespace, replicas=2), pod_count=3)
    cluster.api.create(builders.build_limit_range("sizes", namespace, max={"memory": "1Gi"}))
    cases.wait_for_limit_ranges(cluster.control_plane)
    report = run_audit(cluster, namespace)
    large, plain = report["results"]
    assert (report["status"], large["allowed"]) == (1, False)
    assert get_finding_ids(large) == ["audit/refused", "limits/above-max"]
    assert "maximum memory usage per Container is 1Gi" in join_finding_messages(large)
    assert (plain["allowed"], get_finding_ids(plain)) == (True, ["audit/differs", "audit/missed"])
    assert 'all 2 pods: memory request of container "app" from none to 1Gi' in join_finding_messages(plain)


def test_audit_reports_denial_for_deleted_class_and_drift_for_changed_value(cluster, namespace):
    name = generate_name("gold")
    cluster.api.create(builders.build_priority_class(name, 5))
    wait_until(lambda: cluster.try_dry_run_pod(namespace, priorityClassName=name).ok)
    web = builders.build_workload("Deployment", "web", namespace, priorityClassName=name)
    deploy_workloads(cluster, web, builders.build_pod("bare", namespace, priorityClassName=name), pod_count=2)

    cluster.api.delete("PriorityClass", name)
    wait_until(lambda: not cluster.try_dry_run_pod(namespace, priorityClassName=name).ok)
    results = run_audit(cluster, namespace)["results"]
    assert [get_finding_ids(result) for result in results] == [["audit/refused", "priority/unknown-class"]] * 2

    cluster.api.create(builders.build_priority_class(name, 6))
    wait_until(lambda: cluster.try_dry_run_pod(namespace, priorityClassName=name).ok)
    expected_message = f"a restart changes its pod: priority from {name} (5) to {name} (6)"
    assert get_messages_by_name(run_audit(cluster, namespace)) == {"bare": expected_message, "web": expected_message}


def test_audit_only_warns_of_exhausted_quota_unless_no_pod_can_fit(cluster, namespace):
    deploy_workloads(cluster, builders.build_workload("Deployment", "web", namespace), pod_count=1)
    for max_pods, expected in (("1", (0, True, ["audit/no-room"])), ("0", (1, False, ["audit/refused"]))):
        cluster.api.apply(
            builders.build_manifest("ResourceQuota", "pods", namespace, spec={"hard": {"pods": max_pods}})
        )
        wait_until(lambda max_pods=max_pods: f"limited: pods={max_pods}" in cluster.try_dry_run_pod(namespace).message)
        report = run_audit(cluster, namespace)
        assert (report["status"], report["results"][0]["allowed"], get_finding_ids(report["results"][0])) == expected


def test_audit_reports_random_defaults_once_and_not_as_drift(cluster, namespace):
    for cpu in ("100m", "200m", "300m"):
        cluster.api.create(builders.build_limit_range(f"cpu-{cpu}", namespace, default={"cpu": cpu}))
    cases.wait_for_limit_ranges(cluster.control_plane)
    deploy_workloads(cluster, *(builders.build_pod(f"pod-{index}", namespace) for index in range(20)), pod_count=20)
    report = run_audit(cluster, namespace)
    assert (get_messages_by_name(report), set(get_finding_ids(report))) == ({}, {"limitrange/random-default"})


def test_audit_reports_changes_and_denials_of_candidate_config(cluster, namespace, tmp_path):
    critical = builders.build_workload("Deployment", "critical", namespace, priorityClassName="system-cluster-critical")
    deploy_workloads(cluster, critical, builders.build_workload("Deployment", "web", namespace), pod_count=2)
    config_file = tmp_path / "config.yaml"
    config_file.write_text(dump_yaml([AUDIT_CONFIG]))
    assert get_messages_by_name(run_audit(cluster, namespace, "--config", config_file)) == {}

    config_file.write_text(dump_yaml([AUDIT_CONFIG | {"priority": {"allowed": ["standard"]}}]))
    report = run_audit(cluster, namespace, "--config", config_file)
    critical, web = report["results"]
    assert (report["status"], critical["allowed"], get_finding_ids(critical)) == (1, False, ["priority/not-allowed"])
    assert join_finding_messages(web) == "the new config changes: priority from standard (100) to no class (0)"


def test_audit_redacts_secrets_and_escapes_markup_in_every_format(cluster, namespace):
    container = build_container(env=[{"name": "PASSWORD", "value": "hunter2"}], args=["--token=hunter2"])
    container["livenessProbe"] = {
        "httpGet": {"port": 80, "path": "/?hunter2", "httpHeaders": [{"name": "A", "value": "hunter2"}]}
    }
    bare_pod = builders.build_pod("bare", namespace, container)
    bare_pod["metadata"]["annotations"] = {"kubectl.kubernetes.io/last-applied-configuration": "hunter2"}
    name = "<script>alert(1)</script>\x1b[2J"
    bare_pod["metadata"]["ownerReferences"] = [
        {"apiVersion": "x.io/v1", "kind": "<b>", "name": name, "uid": "1", "controller": True}
    ]
    deploy_workloads(
        cluster, builders.build_workload("Deployment", "web", namespace, container, replicas=2), bare_pod, pod_count=3
    )
    cluster.api.create(builders.build_limit_range("sizes", namespace, max={"cpu": "1"}))
    cases.wait_for_limit_ranges(cluster.control_plane)

    outputs = {
        output_format: run_text_report(cluster, "audit", namespace, "-o", output_format)
        for output_format in ("table", "json", "html", "policyreport")
    }
    for output in outputs.values():
        assert ("alert(1)" in output, "hunter2" in output, "\x1b" in output) == (True, False, False)
    assert json.loads(outputs["json"])["results"][0]["pod"]["spec"]["containers"][0]["env"][0]["name"] == "PASSWORD"

    tags, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *dict(attributes)])
    parser.feed(outputs["html"])
    assert "table" in tags
    assert not tags & {"script", "src", "href"}
    assert "Loss of zone" in outputs["html"]

    (document,) = parse_documents(outputs["policyreport"], "")
    assert document.value["summary"] == {"pass": 0, "fail": 0, "warn": 4, "error": 0, "skip": 0}
    assert document.value["results"][0]["resources"][0]["name"] == name


def test_audit_reports_forbidden_namespace_and_continues(cluster, namespace):
    read_only_namespace = cluster.create_namespace()
    deploy_workloads(cluster, builders.build_pod("writable", namespace), pod_count=1)
    deploy_workloads(cluster, builders.build_pod("read-only", read_only_namespace), pod_count=1)
    cluster.api.create(builders.build_manifest("ServiceAccount", "tenant", namespace))
    rbac_api_path = "/apis/rbac.authorization.k8s.io/v1"
    subject = {"kind": "ServiceAccount", "name": "tenant", "namespace": namespace}
    rule = {"apiGroups": [""], "resources": ["namespaces"], "verbs": ["get", "list"]}
    cluster.api.request(
        "POST", f"{rbac_api_path}/clusterroles", {"metadata": {"name": "names"}, "rules": [rule]}
    ).require_body()
    for path, role in (
        ("clusterrolebindings", "names"),
        (f"namespaces/{namespace}/rolebindings", "edit"),
        (f"namespaces/{read_only_namespace}/rolebindings", "view"),
    ):
        binding = {
            "metadata": {"name": "tenant"},
            "subjects": [subject],
            "roleRef": {"kind": "ClusterRole", "name": role},
        }
        cluster.api.request("POST", f"{rbac_api_path}/{path}", binding).require_body()
    token = cluster.api.request(
        "POST", f"/api/v1/namespaces/{namespace}/serviceaccounts/tenant/token", {}
    ).require_body()
    tenant_flag = f"--kubeconfig={cluster.control_plane.write_kubeconfig('tenant', token['status']['token'])}"

    wait_until(lambda: run_cli("audit", "-n", read_only_namespace, tenant_flag).exit_code == 0)
    report = run_json_report("audit", "-A", tenant_flag)
    assert {name: get_finding_ids(result) for name, result in report["by_name"].items()} == {
        "writable": [],
        "read-only": ["audit/not-tried"],
    }
    forbidden_namespaces = {
        finding.get("namespace") for finding in report["findings"] if finding["id"] == "cluster/forbidden"
    }
    assert (forbidden_namespaces >= {"default", read_only_namespace}, namespace in forbidden_namespaces) == (
        True,
        False,
    )
    invocation = run_cli("audit", "-n", "default", tenant_flag)
    assert (invocation.exit_code, invocation.stderr) == (2, "Error: you may not list pods in namespace default\n")


def test_audit_groups_observed_changes_and_reports_unmutated_pods(cluster, namespace):
    config = AUDIT_CONFIG | {"limits": {"defaults": {"limits": {"memory": "512Mi"}}}}
    cluster.configure(**config, mode="observe")
    deployments = (
        builders.build_workload("Deployment", name, namespace, build_container(name), replicas=2)
        for name in ("api", "web")
    )
    pods = deploy_workloads(cluster, *deployments, pod_count=4)
    results = run_audit(cluster, namespace)["results"]
    assert [get_finding_ids(result) for result in results] == [["observe/would-change"]] * 2
    expected_change = "memory limit from none to 512Mi, by limits.defaults"
    table = normalize_whitespace(run_text_report(cluster, "audit", namespace))
    assert (table.count("observe/would-change"), table.count(expected_change)) == (1, 1)
    assert f"{expected_change} Deployment {namespace}/api Deployment {namespace}/web" in table
    assert run_text_report(cluster, "audit", namespace, "-o", "html").count(expected_change) == 1

    cluster.configure(**config)
    report = run_audit(cluster, namespace)
    assert [get_finding_ids(result) for result in report["results"]] == [["audit/differs", "audit/missed"]] * 2
    assert all(pod["metadata"]["name"] in "".join(get_messages_by_name(report).values()) for pod in pods)
    assert "created without being mutated by limits, priority" in join_finding_messages(report["results"][0])
    wait_until(
        lambda: cluster.server.read_log(f"Deployment {namespace}/api were not mutated by these rules: limits, priority")
    )


def test_audit_detects_stopped_webhook_even_when_pod_needs_repair(cluster, namespace):
    cluster.api.create(builders.build_limit_range("sizes", namespace, default={"cpu": "100m"}))
    cases.wait_for_limit_ranges(cluster.control_plane)
    repaired = builders.build_workload("Deployment", "repaired", namespace, build_container(requests={"cpu": "700m"}))
    deploy_workloads(cluster, repaired, builders.build_workload("Deployment", "web", namespace), pod_count=2)
    assert get_messages_by_name(run_audit(cluster, namespace)) == {}
    with stop_webhook_temporarily(cluster):
        report = run_audit(cluster, namespace)
    repaired, web = report["results"]
    assert (report["status"], get_finding_ids(repaired)) == (1, ["audit/refused", "audit/webhook-idle"])
    assert (web["allowed"], get_finding_ids(web)) == (True, ["audit/webhook-idle", "audit/differs"])
    assert "did not apply priority (priority.default), spread (spread.levels)" in join_finding_messages(web)


def test_audit_reports_no_false_denial_or_drift_for_corpus(cluster, namespace, corpus):
    manifests = load_valid_manifests(cluster.api, corpus, namespace)
    for manifest in manifests:
        # Each gets its own namespace, because controllers with the same selector would compete for pods.
        corpus_namespace = manifest["metadata"]["namespace"] = cluster.create_namespace("corpus")
        spec = build_pod_from_manifest(manifest, corpus_namespace)["spec"]
        if account := spec.get("serviceAccountName") or spec.get("serviceAccount"):
            cluster.api.try_create(builders.build_manifest("ServiceAccount", account, corpus_namespace))
        cluster.api.try_create(manifest)

    report = run_json_report("audit", "-A", f"--kubeconfig={cluster.control_plane.kubeconfig}")
    results = [result for result in report["results"] if result["namespace"].startswith("corpus")]
    manifests_by_namespace = {manifest["metadata"]["namespace"]: manifest for manifest in manifests}
    unexpected_ids = {"audit/differs", "audit/webhook-idle", "audit/unexpected", "audit/not-tried"}
    for result in results:
        assert not unexpected_ids & set(get_finding_ids(result)), result
        if not result["allowed"]:
            # The workload's controller must be denied too.
            events_path = f"/api/v1/namespaces/{result['namespace']}/events"
            wait_until(lambda path=events_path: "FailedCreate" in str(cluster.api.request("GET", path).body))
    denied_count = sum(not result["allowed"] for result in results)
    print(f"\n{len(results)} workloads of {len(manifests_by_namespace)}, {denied_count} denied")
    assert len(results) > 100


def test_audit_predicts_changes_when_webhook_is_not_installed(cluster, namespace):
    cluster.unregister_webhooks()
    try:
        wait_until(lambda: not get_applied_annotation(cluster.dry_run_pod(namespace)))
        deploy_workloads(cluster, builders.build_workload("Deployment", "web", namespace), pod_count=1)
        report = run_audit(cluster, namespace)
    finally:
        cluster.server.register_webhooks(cluster.control_plane)
    assert (report["status"], get_finding_ids(report)) == (0, ["audit/not-installed", "priority/outranks"])
    assert get_finding_ids(report["results"][0]) == ["audit/would-change"]
    assert "soft spread over zone from none to maxSkew 1" in join_finding_messages(report["results"][0])


def test_audit_reports_repairable_pod_as_denied_when_webhook_is_not_installed(cluster, namespace):
    deploy_workloads(
        cluster,
        builders.build_workload("Deployment", "web", namespace, build_container(requests={"cpu": "700m"})),
        pod_count=1,
    )
    cluster.api.create(builders.build_limit_range("sizes", namespace, default={"cpu": "100m"}))
    cases.wait_for_limit_ranges(cluster.control_plane)
    cluster.unregister_webhooks()
    try:
        wait_until(lambda: not cluster.try_dry_run_pod(namespace, build_container(requests={"cpu": "700m"})).ok)
        (web,), table = run_audit(cluster, namespace)["results"], run_text_report(cluster, "audit", namespace)
    finally:
        cluster.server.register_webhooks(cluster.control_plane)
    assert (web["allowed"], {"audit/refused", "audit/would-admit"} <= set(get_finding_ids(web))) == (False, True)
    assert (table.startswith("denied "), "1 denied" in table) == (True, True)
