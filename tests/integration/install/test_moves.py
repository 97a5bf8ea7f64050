"""`upkeep.action: move` in a Helm release, on an API server with OwnerReferencesPermissionEnforcement.

Covers the policy that limits the ServiceAccount, an upgrade with detached pods, and an uninstall with moves in flight.
"""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support import tools
from tests.support.command import run_podwright
from tests.support.installed import MUTATE_ALL_CONFIG, InstalledCluster, run_command
from tests.support.paths import REPOSITORY_ROOT
from tests.support.wait import wait_until
from webhook.api.annotations import (
    DELETION_COST_ANNOTATION,
    MANAGED_COST_ANNOTATION,
    MOVE_TO_ANNOTATION,
    MOVING_LABEL,
    RESERVATION_KEY,
    TEMPLATE_HASH_LABEL,
)
from webhook.api.kinds import build_api_path
from webhook.api.selectors import ZONE_LABEL
from webhook.cli.connection import run_with_client
from webhook.install.names import APP_NAME, PLACEHOLDER_NAME, UPKEEP_NAME
from webhook.install.placeholders import PLACEHOLDER_LABELS
from webhook.reports.doctor.report import run_doctor_checks
from webhook.sandbox import builders
from webhook.sandbox.client import ImpersonatedUser
from webhook.sandbox.fake_kubelet import READY_AFTER_ANNOTATION
from webhook.sandbox.server import build_config_map
from webhook.sandbox.workloads import list_domains_by_app

CONFIG = MUTATE_ALL_CONFIG | {"exemptNamespaces": ["exempt-*"], "upkeep": {"action": "move", "moveAfter": "1s"}}
SERVER_USER = ImpersonatedUser("system:serviceaccount:podwright:podwright")
CLEANUP_NAME = "podwright-cleanup"
MERGE_PATCH = "application/merge-patch+json"
# The image's entry point, with the files that the kubelet would mount given as the first two arguments.
IN_CLUSTER_SCRIPT = """
import sys
from kubernetes.aio.config import incluster_config
from webhook.cli.main import main

incluster_config.SERVICE_TOKEN_FILENAME, incluster_config.SERVICE_CERT_FILENAME = sys.argv[1:3]
main(sys.argv[3:])
"""


def run_helm(cluster, *arguments, stdin=None):
    flags = (f"--kubeconfig={cluster.control_plane.kubeconfig}", f"--namespace={APP_NAME}")
    return run_command(tools.ensure_helm(3), *arguments, *flags, stdin=stdin)


@pytest.fixture(scope="module")
def shared_cluster(kubernetes):
    plugin_flag = "--enable-admission-plugins=OwnerReferencesPermissionEnforcement"
    with InstalledCluster.start(kubernetes, plugin_flag, controllers=True) as cluster:
        for zone in "abc":
            cluster.api.create(builders.build_node(zone, {ZONE_LABEL: zone}))
        for namespace in (APP_NAME, "exempt-1"):
            cluster.control_plane.create_namespace(namespace)
        cluster.api.create(builders.build_priority_class(PLACEHOLDER_NAME, 1))
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """The cluster with the release installed and its policy enforced. No replica is running."""
    if not shared_cluster.api.get("Deployment", APP_NAME, APP_NAME):
        values = json.dumps({"config": CONFIG})
        run_helm(shared_cluster, "install", APP_NAME, REPOSITORY_ROOT / "manifests/chart", "--values=-", stdin=values)
        pod = builders.build_pod("probe", "default")
        wait_until(lambda: "may not" in shared_cluster.api.try_create(pod, dry_run=True, as_user=SERVER_USER).message)
    return shared_cluster


@pytest.fixture
def namespace(cluster):
    name = cluster.create_namespace()
    yield name
    cluster.api.delete("Deployment", namespace=name)
    wait_until(lambda: not cluster.api.list_objects("Pod", name))


@contextmanager
def run_replica(cluster, stop_signal=signal.SIGTERM):
    cluster.add_endpoints(replica := cluster.start_replica("--drain-seconds=0"))
    try:
        wait_until(cluster.is_mutating_pods)
        yield
    finally:
        replica.child.process.send_signal(stop_signal)
        replica.child.process.wait(60)
        cluster.remove_endpoint(replica)


def create_deployments(cluster, namespace, *names, skewed=True, new_pods_start=True):
    """Create Deployments with three ready pods, all in zone a if `skewed`."""
    for node in "bc":
        cluster.api.patch("Node", node, "", {"spec": {"unschedulable": skewed}}).require_body()
    for name in names:
        deployment = builders.build_workload("Deployment", name, namespace, replicas=3)
        if not new_pods_start:
            deployment["spec"]["template"]["metadata"]["annotations"] = {READY_AFTER_ANNOTATION: "never"}
        cluster.api.create(deployment)
    wait_until(
        lambda: sum("nodeName" in pod["spec"] for pod in list_pods(cluster, namespace, *names)) == 3 * len(names)
    )
    for pod in list_pods(cluster, namespace, *names):
        set_pod_status(cluster, pod, phase="Running", conditions=[{"type": "Ready", "status": "True"}])
    for node in "bc":
        cluster.api.patch("Node", node, "", {"spec": {"unschedulable": False}}).require_body()


def list_pods(cluster, namespace, *apps):
    return cluster.api.list_objects("Pod", namespace, labelSelector=f"app in ({','.join(apps)})")


def list_pod_names(pods):
    return sorted(pod["metadata"]["name"] for pod in pods)


def set_pod_status(cluster, pod, **status):
    metadata = pod["metadata"]
    cluster.api.patch("Pod", metadata["name"], metadata["namespace"], {"status": status}, "/status").require_body()


def has_only_replicas(cluster, namespace, *apps):
    """Return True if each of `apps` has three pods, which its ReplicaSet controls and which no move has marked."""
    states = [
        (
            metadata["labels"]["app"],
            metadata["labels"].keys() - {"app"},
            [(owner["kind"], owner.get("controller")) for owner in metadata["ownerReferences"]],
            MOVE_TO_ANNOTATION in metadata.get("annotations", {}),
        )
        for metadata in (pod["metadata"] for pod in list_pods(cluster, namespace, *apps))
    ]
    return states == [(app, {TEMPLATE_HASH_LABEL}, [("ReplicaSet", True)], False) for app in sorted(apps * 3)]


def detach_pod(cluster, namespace, app):
    """Begin a move with the patch of the release before standby pods, and wait for the replacement."""
    metadata = list_pods(cluster, namespace, app)[0]["metadata"]
    patch = {
        "labels": {TEMPLATE_HASH_LABEL: None, MOVING_LABEL: metadata["labels"][TEMPLATE_HASH_LABEL]},
        "annotations": {MOVE_TO_ANNOTATION: json.dumps({ZONE_LABEL: ["c"]}, separators=(",", ":"))},
        "ownerReferences": [owner | {"controller": False} for owner in metadata["ownerReferences"]],
    }
    path = build_api_path("Pod", namespace, metadata["name"])
    cluster.api.request("PATCH", path, {"metadata": patch}, content_type=MERGE_PATCH).require_body()
    wait_until(lambda: len(list_pods(cluster, namespace, app)) == 4)
    return metadata["name"]


def create_standby(cluster, namespace, app):
    """Create a standby as a leader that then crashed would have left it."""
    [replica_set] = cluster.api.list_objects("ReplicaSet", namespace, labelSelector=f"app={app}")
    metadata = replica_set["metadata"]
    labels = metadata["labels"] | {MOVING_LABEL: metadata["labels"][TEMPLATE_HASH_LABEL]}
    pod = builders.build_pod(f"{app}-standby", namespace, labels=labels)
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": metadata["name"], "uid": metadata["uid"]}
    pod["metadata"]["ownerReferences"] = [*metadata["ownerReferences"], owner]
    return cluster.api.create(pod)


def list_doctor_findings(cluster, finding_id):
    kubeconfig = str(cluster.control_plane.kubeconfig)
    report = run_with_client(kubeconfig, None, lambda client: run_doctor_checks(client, APP_NAME, None))
    return [finding for check in report.checks for finding in check.findings if finding.id == finding_id]


def assert_denied(response, denied_action):
    """Assert that the policy denied `denied_action`, or that the request succeeded if that is empty."""
    if denied_action:
        assert f"Podwright may not {denied_action}" in response.message
    else:
        assert response.ok, response.message


DEPLOYMENT_OWNER = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web", "uid": "1", "controller": True}
REPLICA_SET_OWNER = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web-abc", "uid": "2"}
STANDBY_LABELS = {TEMPLATE_HASH_LABEL: "abc", MOVING_LABEL: "abc"}
STANDBY_OWNERS = [DEPLOYMENT_OWNER, REPLICA_SET_OWNER]
PLACEHOLDER_SPEC = {"priorityClassName": PLACEHOLDER_NAME}
NOT_A_STANDBY = "create a pod that is neither a standby nor a placeholder"


@pytest.mark.parametrize(
    ("pod_namespace", "labels", "owners", "spec", "denied_action"),
    [
        ("default", STANDBY_LABELS, STANDBY_OWNERS, {}, ""),
        (APP_NAME, PLACEHOLDER_LABELS, [], PLACEHOLDER_SPEC, ""),
        ("default", {}, [], {}, NOT_A_STANDBY),
        ("default", {TEMPLATE_HASH_LABEL: "abc"}, STANDBY_OWNERS, {}, NOT_A_STANDBY),
        ("default", {MOVING_LABEL: "abc"}, STANDBY_OWNERS, {}, NOT_A_STANDBY),
        ("default", STANDBY_LABELS, [DEPLOYMENT_OWNER], {}, NOT_A_STANDBY),
        ("default", STANDBY_LABELS, [DEPLOYMENT_OWNER | {"controller": False}, REPLICA_SET_OWNER], {}, NOT_A_STANDBY),
        ("kube-system", PLACEHOLDER_LABELS, [], PLACEHOLDER_SPEC, NOT_A_STANDBY),
        (APP_NAME, PLACEHOLDER_LABELS, [], {}, NOT_A_STANDBY),
        ("kube-system", STANDBY_LABELS, STANDBY_OWNERS, {}, "create a standby in kube-system"),
        (APP_NAME, STANDBY_LABELS, STANDBY_OWNERS, {}, "create a standby in kube-system or the install namespace"),
        ("exempt-1", STANDBY_LABELS, STANDBY_OWNERS, {}, "create a pod in an exempt namespace"),
        ("default", STANDBY_LABELS, STANDBY_OWNERS, {"nodeName": "a"}, "create a pod with a nodeName"),
    ],
)
def test_policy_allows_creating_only_standbys_and_placeholders(
    cluster, pod_namespace, labels, owners, spec, denied_action
):
    pod = builders.build_pod("subject", pod_namespace, labels=labels, **spec)
    pod["metadata"]["ownerReferences"] = owners
    assert_denied(cluster.api.try_create(pod, dry_run=True, as_user=SERVER_USER), denied_action)


def test_policy_allows_only_deletion_costs_and_transfers_to_replica_set(cluster, namespace):
    create_deployments(cluster, namespace, "web", skewed=False)
    detached = cluster.api.get("Pod", detach_pod(cluster, namespace, "web"), namespace)
    replica = next(pod for pod in list_pods(cluster, namespace, "web") if MOVING_LABEL not in pod["metadata"]["labels"])
    standby, revision = create_standby(cluster, namespace, "web"), detached["metadata"]["labels"][MOVING_LABEL]

    def send_patch(pod, patch):
        path, options = build_api_path("Pod", namespace, pod["metadata"]["name"]), {"query": {"dryRun": "All"}}
        return cluster.api.request("PATCH", path, patch, content_type=MERGE_PATCH, as_user=SERVER_USER, **options)

    def build_transfer(pod, **owner_fields):
        return {
            "labels": {MOVING_LABEL: None, TEMPLATE_HASH_LABEL: revision},
            "annotations": {MOVE_TO_ANNOTATION: None},
            "ownerReferences": [pod["metadata"]["ownerReferences"][-1] | {"controller": True} | owner_fields],
        }

    owner_change = "change a pod's ownerReferences"
    for pod, metadata, denied_action in [
        (replica, {"annotations": {DELETION_COST_ANNOTATION: "1", MANAGED_COST_ANNOTATION: "1"}}, ""),
        (standby, build_transfer(standby), ""),
        (detached, build_transfer(detached), ""),
        (replica, {"labels": {"app": "other"}}, "change a pod's other labels"),
        (replica, {"labels": {"app": None}}, "change a pod's other labels"),
        (replica, {"labels": {"new": "label"}}, "change a pod's other labels"),
        (replica, {"annotations": {"example.com/a": "b"}}, "change a pod's other annotations"),
        (replica, {"annotations": {MOVE_TO_ANNOTATION: "{}"}}, "set the annotation"),
        (replica, {"finalizers": ["example.com/hold"]}, "change a pod's finalizers"),
        (replica, {"labels": {MOVING_LABEL: revision}}, "set the label"),
        (replica, {"labels": {TEMPLATE_HASH_LABEL: None, MOVING_LABEL: revision}}, "set the label"),
        (standby, {"labels": {MOVING_LABEL: "other"}}, "set the label"),
        (replica, {"labels": {TEMPLATE_HASH_LABEL: None}}, "change a pod's revision"),
        (replica, {"labels": {TEMPLATE_HASH_LABEL: "other"}}, "change a pod's revision"),
        (standby, {"labels": {TEMPLATE_HASH_LABEL: None}}, "change a pod's revision"),
        (detached, build_transfer(detached) | {"labels": {MOVING_LABEL: None}}, "change a pod's revision"),
        (replica, {"ownerReferences": None}, owner_change),
        (replica, build_transfer(replica, controller=False), owner_change),
        (standby, {"labels": {MOVING_LABEL: None}}, owner_change),
        (standby, build_transfer(standby, uid="other"), owner_change),
        (standby, build_transfer(standby, controller=False), owner_change),
    ]:
        assert_denied(send_patch(pod, {"metadata": metadata}), denied_action)
    assert_denied(send_patch(replica, {"spec": {"activeDeadlineSeconds": 1}}), "change a pod's spec")


@pytest.mark.parametrize(
    ("pod_namespace", "metadata", "spec", "denied_action"),
    [
        (APP_NAME, {"labels": PLACEHOLDER_LABELS}, PLACEHOLDER_SPEC | {"nodeName": "a"}, ""),
        ("default", {"annotations": {RESERVATION_KEY: "holder"}}, {}, ""),
        ("default", {"annotations": {RESERVATION_KEY: "holder"}}, {"nodeName": "a"}, "delete a pod"),
        ("default", {"labels": PLACEHOLDER_LABELS}, PLACEHOLDER_SPEC, "delete a pod"),
        ("default", {}, {}, "delete a pod"),
        (APP_NAME, {}, {"nodeName": "a"}, "delete a pod"),
    ],
)
def test_policy_allows_only_deletions_of_host_features(cluster, pod_namespace, metadata, spec, denied_action):
    pod = builders.build_pod("subject", pod_namespace, schedulerName="none", **spec)
    pod["metadata"] |= metadata
    cluster.api.create(pod)
    response = cluster.api.request("DELETE", build_api_path("Pod", pod_namespace, "subject"), as_user=SERVER_USER)
    cluster.api.delete("Pod", "subject", pod_namespace)
    assert_denied(response, denied_action)


def test_move_succeeds_with_shipped_permissions_and_quotes_denial_without_delete(cluster, namespace):
    def list_messages(reason):
        return [event["message"] for event in cluster.api.list_objects("Event", namespace) if event["reason"] == reason]

    with run_replica(cluster):
        create_deployments(cluster, namespace, "web")
        wait_until(lambda: len(list_messages("Moved")) == 2 and has_only_replicas(cluster, namespace, "web"), 90)
        assert sorted(list_domains_by_app(cluster.api, namespace, ZONE_LABEL)["web"]) == ["a", "b", "c"]
        assert list_messages("MoveUndone") == []

        rules = cluster.api.get("ClusterRole", UPKEEP_NAME)["rules"]
        reduced_rules = [rule for rule in rules if rule["verbs"] != ["delete"]]
        cluster.api.patch("ClusterRole", UPKEEP_NAME, "", {"rules": reduced_rules}).require_body()
        try:
            create_deployments(cluster, namespace, "denied")
            messages = wait_until(lambda: list_messages("MoveUndone"), 90)
            assert "cannot set an ownerRef on a resource you can't delete" in messages[0]
            wait_until(lambda: has_only_replicas(cluster, namespace, "denied"))
        finally:
            cluster.api.patch("ClusterRole", UPKEEP_NAME, "", {"rules": rules}).require_body()


def test_new_leader_reattaches_pods_that_earlier_release_detached(cluster, namespace):
    create_deployments(cluster, namespace, "ready-replacement", skewed=False)
    create_deployments(cluster, namespace, "unready-replacement", skewed=False, new_pods_start=False)
    original_names = list_pod_names(list_pods(cluster, namespace, "unready-replacement"))
    apps = ("ready-replacement", "unready-replacement")
    for app in apps:
        detach_pod(cluster, namespace, app)
    with run_replica(cluster):
        wait_until(lambda: has_only_replicas(cluster, namespace, *apps))
    assert list_pod_names(list_pods(cluster, namespace, "unready-replacement")) == original_names


def test_doctor_reports_unfinished_moves_and_its_remediation_rolls_them_back(cluster, namespace):
    create_deployments(cluster, namespace, "api", "web", skewed=False)
    names = [detach_pod(cluster, namespace, "api"), create_standby(cluster, namespace, "web")["metadata"]["name"]]
    cluster.api.delete("Lease", APP_NAME, APP_NAME)

    findings = list_doctor_findings(cluster, "doctor/move-unfinished")
    assert sorted(finding.message.split()[1] for finding in findings) == [f"{namespace}/{name}" for name in names]
    assert {finding.remedy for finding in findings} == {"Run `podwright cleanup`."}
    result = run_podwright("cleanup", f"--kubeconfig={cluster.control_plane.kubeconfig}")
    assert (result.returncode, [name for name in names if name in result.stdout]) == (0, names)
    wait_until(lambda: has_only_replicas(cluster, namespace, "api", "web"))
    assert list_doctor_findings(cluster, "doctor/move-unfinished") == []


def test_doctor_reports_pod_policy_when_exempt_namespaces_changed(cluster):
    assert list_doctor_findings(cluster, "doctor/pod-policy-outdated") == []
    cluster.api.apply(build_config_map(CONFIG | {"exemptNamespaces": ["other"]}))
    try:
        assert len(list_doctor_findings(cluster, "doctor/pod-policy-outdated")) == 1
    finally:
        cluster.api.apply(build_config_map(CONFIG))


def run_cleanup_pod(cluster, tmp_path):
    """Act as the kubelet for the hook's pod: run its command with its ServiceAccount's token, and report the result."""
    selector = "app.kubernetes.io/component=cleanup"

    def list_started_pods():
        return cluster.api.list_objects("Pod", APP_NAME, labelSelector=selector, fieldSelector="status.phase=Running")

    [pod] = wait_until(list_started_pods, 90)
    account_name = pod["spec"]["serviceAccountName"]
    token_request = cluster.api.request("POST", build_api_path("ServiceAccount", APP_NAME, account_name) + "/token", {})
    (tmp_path / "token").write_text(token_request.require_body()["status"]["token"])
    result = run_command(
        *(sys.executable, "-c", IN_CLUSTER_SCRIPT, tmp_path / "token", cluster.control_plane.directory / "ca.crt"),
        *pod["spec"]["containers"][0]["args"],
        KUBERNETES_SERVICE_HOST="127.0.0.1",
        KUBERNETES_SERVICE_PORT=str(cluster.control_plane.port),
    )
    # The hook's own policy limits its account.
    path = build_api_path("Pod", APP_NAME, pod["metadata"]["name"])
    options = {
        "query": {"dryRun": "All"},
        "as_user": ImpersonatedUser(f"system:serviceaccount:podwright:{account_name}"),
    }
    wait_until(lambda: "Podwright may not delete" in cluster.api.request("DELETE", path, **options).message)
    set_pod_status(cluster, pod, phase="Succeeded")
    return result.stdout


def test_helm_uninstall_leaves_no_standby_or_detached_pod(cluster, namespace, tmp_path):
    apps = ("api", "legacy", "web")
    create_deployments(cluster, namespace, "legacy", skewed=False, new_pods_start=False)
    # SIGKILL has the same effect as the loss of all permissions: the leader rolls nothing back.
    with run_replica(cluster, signal.SIGKILL):
        create_deployments(cluster, namespace, "api", "web", new_pods_start=False)
        wait_until(lambda: len(list_pods(cluster, namespace, "api", "web")) == 8, 90)
    pods = list_pods(cluster, namespace, *apps)
    original_names = list_pod_names(pod for pod in pods if MOVING_LABEL not in pod["metadata"]["labels"])
    detach_pod(cluster, namespace, "legacy")
    cluster.api.patch(
        "Namespace", APP_NAME, "", {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
    ).require_body()

    with ThreadPoolExecutor() as executor:
        uninstall = executor.submit(run_helm, cluster, "uninstall", APP_NAME, "--timeout=120s")
        assert run_cleanup_pod(cluster, tmp_path).count("Rolled back") == 3
        uninstall.result()
    wait_until(lambda: has_only_replicas(cluster, namespace, *apps))
    assert list_pod_names(list_pods(cluster, namespace, *apps)) == original_names
    hook_kinds = ("ClusterRole", "ClusterRoleBinding", "ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding")
    assert [kind for kind in hook_kinds if cluster.api.get(kind, CLEANUP_NAME)] == []
    assert [kind for kind in ("Job", "ServiceAccount") if cluster.api.get(kind, CLEANUP_NAME, APP_NAME)] == []
