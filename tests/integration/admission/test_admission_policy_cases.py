"""Runs the same cases through the ValidatingAdmissionPolicy, with no webhook running, and through the Python rules."""

import copy
import itertools
import json
import random

import pytest

from tests.support.admission import add_managed_fields, build_resolver, build_review, build_snapshot, run_admission
from tests.support.admission_policy import wait_until_enforced
from tests.support.wait import wait_until
from tests.support.webhook_cluster import generate_name
from webhook.admission.objects import validate_workload
from webhook.api.pod_templates import build_pod_from_manifest
from webhook.documents.config import parse_config
from webhook.install.admission_policy import build_admission_policy_objects
from webhook.policy.resolver import PolicyResolver
from webhook.sandbox import builders
from webhook.sandbox.client import ImpersonatedUser
from webhook.server.decoding import decode_request

DEDICATED_LABEL = "example.com/dedicated"
CONFIG = {
    "exemptNamespaces": ["legacy-*"],
    "infrastructureNamespaces": ["monitoring", "team-net"],
    "priority": {"default": "standard", "allowed": ["batch"]},
    "overrides": [
        {"podSelector": {"matchLabels": {"type": "job"}}, "namespaces": ["shop"], "priority": {"default": "low"}},
        {"podSelector": {}, "namespaceSelector": {"matchLabels": {"env": "prod"}}, "priority": {"default": "low"}},
        {"podSelector": {"matchLabels": {"type": "job"}}, "priority": {"default": None}},
        {"namespaceSelector": {"matchLabels": {"rollout": "done"}}, "mode": "enforce"},
        {"namespaceSelector": {"matchLabels": {"rollout": "waits"}}, "mode": "observe"},
        {"namespaces": ["new-*"], "mode": "observe", "priority": {"allowed": ["gold"]}},
        {"namespaces": ["shop", "team-*"], "priority": {"default": "gold", "allowed": []}},
        {"namespaceSelector": {"matchLabels": {"env": "trial"}}, "mode": "observe"},
        {
            "namespaces": ["lab-*"],
            "namespaceSelector": {"matchExpressions": [{"key": "env", "operator": "NotIn", "values": ["prod"]}]},
            "priority": {"allowed": None},
        },
    ],
    "hosts": {
        "dedicated": [
            {
                "label": DEDICATED_LABEL,
                "value": "db",
                "requirePodLabels": {"tier": "db"},
                "namespaces": ["shop", "lab-*"],
            },
            {"label": DEDICATED_LABEL, "value": "gpu", "requirePodLabels": {"example.com/gpu": ""}},
        ]
    },
}
# The CEL cost of a regular expression grows with the length of the name that it is matched against.
LONGEST_NAMESPACE = "n" * 63
NAMESPACES = {
    LONGEST_NAMESPACE: {},
    "plain": {},
    "shop": {},
    "shopping": {},
    "team-a": {"env": "trial"},
    "team-net": {},
    "team-done": {"rollout": "done"},
    "team-waits": {"rollout": "waits"},
    "new-done": {"rollout": "done"},
    "new-app": {},
    "trial": {"env": "trial"},
    "trial-done": {"env": "trial", "rollout": "done"},
    "lab-free": {},
    "lab-prod": {"env": "prod"},
    "legacy-app": {},
    "monitoring": {},
    "kube-system": {},
    "podwright": {},
}
PRIORITY_CLASSES = [
    *(builders.build_priority_class(name, 10) for name in ("standard", "batch", "gold", "low")),
    builders.build_priority_class("global-default", 1, globalDefault=True),
]
STATE = [
    *PRIORITY_CLASSES,
    *(builders.build_manifest("Namespace", name, labels=labels) for name, labels in NAMESPACES.items()),
]

TOLERATE_ALL = {"operator": "Exists"}
TOLERATIONS = [
    [],
    [TOLERATE_ALL],
    [TOLERATE_ALL | {"effect": "NoExecute"}],
    [TOLERATE_ALL | {"effect": "NoSchedule"}],
    [TOLERATE_ALL | {"key": DEDICATED_LABEL}],
    [TOLERATE_ALL | {"key": "other"}],
    [{"key": DEDICATED_LABEL, "value": "db"}],
    [{"key": DEDICATED_LABEL, "operator": "Equal", "value": "gpu", "effect": "NoSchedule"}],
    [{"key": DEDICATED_LABEL, "value": "web"}, {"key": "other", "value": "db"}],
]
NODE_REQUIREMENTS = [
    {"key": DEDICATED_LABEL, "operator": "NotIn", "values": ["db", "gpu"]},
    {"key": DEDICATED_LABEL, "operator": "NotIn", "values": ["db"]},
    {"key": DEDICATED_LABEL, "operator": "In", "values": ["db", "web"]},
    {"key": DEDICATED_LABEL, "operator": "In", "values": ["web"]},
    {"key": DEDICATED_LABEL, "operator": "DoesNotExist"},
    {"key": DEDICATED_LABEL, "operator": "Exists"},
    {"key": DEDICATED_LABEL, "operator": "Gt", "values": ["1"]},
    {"key": "other", "operator": "DoesNotExist"},
]
NODE_NAME_TERM = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n1"]}]}
DAEMON_SET_CONTROLLER = ImpersonatedUser("system:serviceaccount:kube-system:daemon-set-controller")


def install_policy(control_plane, config, state=STATE, extra_resource_rules=()):
    """Apply the admission policy for `config` and `state`, and wait until the API server enforces it."""
    resolver = PolicyResolver(parse_config(json.dumps(config)))
    for manifest in build_admission_policy_objects(resolver, build_snapshot(*state).priority_classes):
        manifest["spec"].get("matchConstraints", {}).get("resourceRules", []).extend(extra_resource_rules)
        control_plane.api.apply(manifest)
    wait_until_enforced(control_plane.api)


@pytest.fixture(scope="module")
def control_plane(control_plane):
    for name, labels in NAMESPACES.items():
        control_plane.create_namespace(name, labels)
    for priority_class in PRIORITY_CLASSES:
        control_plane.api.create(priority_class)
    control_plane.node = control_plane.api.create(builders.build_node("n1"))
    return control_plane


@pytest.fixture
def api(control_plane):
    install_policy(control_plane, CONFIG)
    return control_plane.api


def generate_scheduling_fields(rng):
    spec = {"tolerations": rng.choice(TOLERATIONS)}
    if rng.random() < 0.2:
        spec["nodeName"] = "n1"
    if rng.random() < 0.2:
        spec["nodeSelector"] = rng.choice([{DEDICATED_LABEL: "db"}, {DEDICATED_LABEL: "web"}, {"other": "db"}])
    if rng.random() < 0.5:
        terms = [
            {},
            NODE_NAME_TERM,
            *({"matchExpressions": rng.sample(NODE_REQUIREMENTS, rng.randint(1, 2))} for _ in range(6)),
        ]
        required = {"nodeSelectorTerms": rng.sample(terms, rng.randint(1, 2))}
        spec["affinity"] = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
    return spec | {"labels": rng.choice([{}, {}, {"tier": "db"}, {"tier": "web"}, {"example.com/gpu": ""}])}


def assert_same_decision(response, decision, case):
    """Assert that `response` matches `decision`, and return whether the request was allowed."""
    assert response.ok == decision.allowed, (case, response.message)
    if not response.ok:
        assert response.status == 403
        # The API server reports only the first failed validation.
        first_error = next(finding for finding in decision.findings if finding.severity == "error")
        assert response.message.endswith(str(first_error))
    return response.ok


def compare_pod_admission(api, pod, user=None, config=CONFIG):
    """Assert that the policy and the rules agree on `pod`, and return whether it was allowed."""
    request = {"user": user.user, "groups": user.groups} if user else {}
    decision = run_admission(add_managed_fields(pod), STATE, config, "validate", **request).decision
    return assert_same_decision(api.try_create(pod, dry_run=True, as_user=user), decision, pod)


def test_policy_matches_rules_for_every_class_and_namespace(api):
    names = ["", "standard", "batch", "gold", "global-default", "system-node-critical", "system-cluster-critical"]
    admitted = {namespace: set() for namespace in NAMESPACES}
    for namespace, name in itertools.product(NAMESPACES, names):
        if compare_pod_admission(api, builders.build_pod("pod", namespace, priorityClassName=name)):
            admitted[namespace].add(name)
    assert admitted["plain"] == {"", "global-default", "standard", "batch"}
    assert admitted["plain"] == admitted["shopping"] == admitted["lab-prod"]
    assert admitted["shop"] == admitted["team-a"] == {"", "global-default", "gold"}
    assert admitted["team-done"] == admitted["shop"]
    assert admitted["trial-done"] == admitted["plain"]
    assert admitted["new-done"] == {"", "global-default", "standard", "gold"}
    assert admitted["team-waits"] == admitted["new-app"] == set(names)
    assert admitted["monitoring"] == set(names) - {"gold"}
    assert admitted["trial"] == admitted["lab-free"] == admitted["legacy-app"] == admitted["podwright"] == set(names)


def test_policy_matches_rules_for_default_class_of_pod_selector(api):
    def find_admitting_namespaces(name, labels):
        pods = (builders.build_pod("pod", namespace, labels=labels, priorityClassName=name) for namespace in NAMESPACES)
        return {pod["metadata"]["namespace"] for pod in pods if compare_pod_admission(api, pod)}

    unrestricted = find_admitting_namespaces("system-node-critical", {}) - {"monitoring", "team-net"}
    for labels in ({}, {"type": "job"}):
        assert find_admitting_namespaces("low", labels) == unrestricted | {"shop", "lab-prod"}
        assert "plain" in find_admitting_namespaces("standard", labels)


def test_policy_matches_rules_for_dedicated_node_access(api, request):
    rng = random.Random(1)
    pods = [
        builders.build_pod("pod", rng.choice([*NAMESPACES]), **generate_scheduling_fields(rng))
        for _ in range(request.config.option.cases)
    ]
    allowed_results = [compare_pod_admission(api, pod) for pod in pods]
    assert len(pods) / 10 < allowed_results.count(False) < len(pods) / 2


def test_policy_allows_every_mutated_pod(api):
    rng, mutated_count = random.Random(2), 0
    for _ in range(150):
        pod = builders.build_pod("pod", rng.choice([*NAMESPACES]), **generate_scheduling_fields(rng))
        result = run_admission(add_managed_fields(pod), STATE, CONFIG)
        mutated_count += any(change.reason.rule == "dedicated" for change in result.decision.changes)
        del result.pod["metadata"]["managedFields"]
        assert api.try_create(result.pod, dry_run=True).message == ""
    assert mutated_count > 30


def test_policy_matches_rules_for_daemon_set_creates_and_updates(api, control_plane):
    rng, allowed_results = random.Random(3), []
    control_plane.api.delete("ValidatingAdmissionPolicyBinding", "podwright-guard")
    wait_until_enforced(api)
    namespaces = ["plain", "shop", "monitoring", "trial"]
    existing_daemon_sets = [
        builders.build_workload("DaemonSet", f"old-{index}", rng.choice(namespaces), **generate_scheduling_fields(rng))
        for index in range(60)
    ]
    for daemon_set in existing_daemon_sets:
        api.apply(daemon_set)
    install_policy(control_plane, CONFIG)

    for old_manifest in [*existing_daemon_sets, *[None] * 60]:
        metadata = (
            old_manifest["metadata"]
            if old_manifest
            else {"name": generate_name("new"), "namespace": rng.choice(namespaces)}
        )
        new_manifest = builders.build_workload(
            "DaemonSet", metadata["name"], metadata["namespace"], **generate_scheduling_fields(rng)
        )
        review = build_review(new_manifest, operation="UPDATE" if old_manifest else "CREATE", oldObject=old_manifest)
        decision = validate_workload(
            decode_request(json.dumps(review).encode()), build_snapshot(*STATE), build_resolver(**CONFIG)
        )
        allowed_results.append(
            assert_same_decision(api.try_apply(new_manifest), decision, (old_manifest, new_manifest))
        )
    assert 5 < allowed_results.count(False) < 60


def test_policy_allows_daemon_set_pod_only_from_controller(api):
    pod = build_pod_from_manifest(
        builders.build_workload("DaemonSet", "agent", "plain", tolerations=[TOLERATE_ALL]), "plain"
    )
    assert compare_pod_admission(api, pod, DAEMON_SET_CONTROLLER)
    assert not compare_pod_admission(api, pod)
    unowned_pod = copy.deepcopy(pod)
    del unowned_pod["metadata"]["ownerReferences"]
    assert not compare_pod_admission(api, unowned_pod, DAEMON_SET_CONTROLLER)


def test_policy_allows_mirror_pod_only_from_its_node(api, control_plane):
    mirror_pod = builders.build_mirror_pod(
        "static", "plain", control_plane.node, priorityClassName="system-node-critical"
    )
    assert compare_pod_admission(api, mirror_pod, ImpersonatedUser.from_node("n1"))
    assert not compare_pod_admission(api, mirror_pod)


def test_policy_allows_global_default_class_created_after_it(control_plane):
    install_policy(control_plane, CONFIG, [manifest for manifest in STATE if not manifest.get("globalDefault")])
    defaulted_pod = control_plane.api.create(builders.build_pod("pod", "shop"), dry_run=True)
    assert defaulted_pod["spec"]["priorityClassName"] == "global-default"
    explicit_pod = builders.build_pod("pod", "shop", priorityClassName="global-default")
    assert control_plane.api.try_create(explicit_pod, dry_run=True).status == 403


def test_policy_matches_rules_for_numeric_tolerations(control_plane):
    """Pods accept `Gt` and `Lt` only from Kubernetes 1.35, so this sends a custom resource with a pod's schema."""
    group, schema = "example.com", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": "Pod", "plural": "pods"}, "versions": [version]}
    definition = {"metadata": {"name": f"pods.{group}"}, "spec": spec}
    control_plane.api.request(
        "POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition
    ).require_body()
    config = {
        "overrides": [],
        "hosts": {"dedicated": [{"label": DEDICATED_LABEL, "value": "950", "namespaces": ["shop"]}]},
    }
    rule = {"apiGroups": [group], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    install_policy(control_plane, config, extra_resource_rules=[rule])

    def try_dry_run(pod):
        path, custom_resource = f"/apis/{group}/v1/namespaces/plain/pods", pod | {"apiVersion": f"{group}/v1"}
        return control_plane.api.request("POST", path, custom_resource, query={"dryRun": "All"})

    wait_until(lambda: try_dry_run(builders.build_pod("pod", "plain")).ok)
    denied_tolerations = []
    for operator, value in itertools.product(("Gt", "Lt", "Equal"), ("-1", "950", "1000")):
        pod = builders.build_pod(
            "pod", "plain", tolerations=[{"key": DEDICATED_LABEL, "operator": operator, "value": value}]
        )
        decision = run_admission(add_managed_fields(pod), STATE, config, "validate").decision
        if not assert_same_decision(try_dry_run(pod), decision, pod):
            denied_tolerations.append(f"{operator} {value}")
    assert denied_tolerations == ["Gt -1", "Lt 1000", "Equal 950"]


def test_policy_compiles_for_largest_config(control_plane):
    selector = {"matchLabels": {"example.com/" + "k" * 63: "v" * 63}}
    padding_override = {"namespaces": ["x" * 63], "namespaceSelector": selector, "priority": {"allowed": ["c" * 200]}}
    pools = [{"label": DEDICATED_LABEL, "value": f"pool-{index}", "namespaces": ["shop"]} for index in range(50)]
    pod_override = padding_override | {"podSelector": selector, "priority": {"default": "d" * 200}}
    config = CONFIG | {
        "overrides": [padding_override, pod_override] * 245 + CONFIG["overrides"],
        "hosts": {"dedicated": pools},
    }
    install_policy(control_plane, config)

    def is_allowed(namespace, **spec):
        return compare_pod_admission(control_plane.api, builders.build_pod("pod", namespace, **spec), config=config)

    assert is_allowed("shop", priorityClassName="gold", nodeName="n1")
    assert not is_allowed("shop", priorityClassName="batch")
    assert not is_allowed("plain", tolerations=[{"key": DEDICATED_LABEL, "value": "pool-49"}])


def test_policy_enforces_lists_of_any_length(control_plane):
    """Each list is too long for one CEL expression, and together they nearly reach the size limit of a ConfigMap."""

    def pad_names(*names):
        return [*(f"{'n' * 57}-{index}" for index in range(2600)), *names]

    selector = {"matchExpressions": [{"key": "env", "operator": "In", "values": pad_names("trial")}]}
    config = {
        "exemptNamespaces": pad_names("legacy-*"),
        "infrastructureNamespaces": pad_names("monitoring"),
        "priority": {"allowed": pad_names("batch")},
        "overrides": [
            {"namespaces": pad_names("shop", LONGEST_NAMESPACE), "priority": {"allowed": ["gold"]}},
            {"namespaceSelector": selector, "mode": "observe"},
            *({"namespaces": [f"app-{index}"], "priority": {"default": f"app-{index}"}} for index in range(100)),
        ],
        "hosts": {"dedicated": [{"label": DEDICATED_LABEL, "value": "db", "namespaces": pad_names("shop")}]},
    }
    install_policy(control_plane, config)
    assert len(str(control_plane.api.get("ValidatingAdmissionPolicy", "podwright-guard")["spec"])) > 1_000_000

    def find_admitting_namespaces(**spec):
        namespaces = ("plain", "shop", LONGEST_NAMESPACE, "legacy-app", "monitoring", "trial")
        return {
            namespace
            for namespace in namespaces
            if compare_pod_admission(control_plane.api, builders.build_pod("p", namespace, **spec), None, config)
        }

    assert find_admitting_namespaces(priorityClassName="gold") == {"shop", LONGEST_NAMESPACE, "legacy-app", "trial"}
    assert find_admitting_namespaces(priorityClassName="batch") == {"plain", "legacy-app", "monitoring", "trial"}
    assert find_admitting_namespaces(tolerations=[TOLERATE_ALL]) == {"shop", "legacy-app", "monitoring", "trial"}
