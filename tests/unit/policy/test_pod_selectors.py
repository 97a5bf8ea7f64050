"""Overrides with a `podSelector`, from the resolver to admission and the reports."""

import random
from dataclasses import replace
from unittest import mock

import pytest
from pydantic.alias_generators import to_camel

from tests.support.admission import NAMESPACE, add_managed_fields, build_resolver, build_snapshot, run_admission
from tests.support.placement import build_workload_on_nodes
from tests.support.reports import run_json_report
from webhook.admission.checks.config import check_config, check_shadowed_modes
from webhook.api.annotations import APPLIED_ANNOTATION
from webhook.api.pod_templates import build_pod_from_manifest
from webhook.policy.config import Config, LabelSelector, SpreadConfig, UpkeepOverride
from webhook.policy.pod_selectors import PodSelectorIndex
from webhook.reports.analysis.preemption_risk import check_preemption_risk
from webhook.reports.analysis.spread_owners import find_unused_owners
from webhook.reports.live.workloads import LiveWorkload, PodSummary, WorkloadSource
from webhook.sandbox import builders
from webhook.sandbox.builders import RACK_LABEL

BATCH_LABELS = {"type": "batch"}
BATCH = {"podSelector": {"matchLabels": BATCH_LABELS}}
LOW, GOLD = {"priority": {"default": "low"}}, {"priority": {"default": "gold"}}
CLASSES = [builders.build_priority_class(name, value) for name, value in (("low", 0), ("standard", 10), ("gold", 99))]
ALL_SETTINGS = LOW | {
    "spread": {"levels": [{"topologyKey": "kubernetes.io/hostname"}], "owners": {"Job": ["job"]}, "merge": False},
    "limits": {"defaults": {"requests": {"cpu": "5m"}}},
    "upkeep": {"action": "move", "evictFirst": True},
}


@pytest.mark.parametrize(
    ("overrides", "expected_class", "expected_path"),
    [
        pytest.param([BATCH | LOW, BATCH | GOLD], "low", "overrides[0].", id="first match"),
        pytest.param([{"namespaces": ["*"]} | GOLD, BATCH | LOW], "low", "overrides[1].", id="after namespace"),
        pytest.param([BATCH, {"namespaces": ["*"]} | GOLD, BATCH | LOW], "gold", "overrides[1].", id="inherited"),
        pytest.param([BATCH | GOLD | {"namespaces": ["bank"]}, BATCH | LOW], "low", "overrides[1].", id="namespaces"),
        pytest.param([BATCH | LOW | {"namespaceSelector": {"matchLabels": BATCH_LABELS}}], "standard", "", id="labels"),
        pytest.param([{"podSelector": {"matchLabels": {"type": "web"}}} | LOW], "standard", "", id="other pods"),
        pytest.param([BATCH | {"priority": {"default": None}}], None, "overrides[0].", id="reset"),
    ],
)
def test_get_pod_policy_applies_first_match_on_top_of_namespace_policy(overrides, expected_class, expected_path):
    resolver = build_resolver(priority={"default": "standard"}, overrides=overrides)
    policy = resolver.get_pod_policy(NAMESPACE, {}, BATCH_LABELS)
    assert policy.default_class == expected_class
    assert policy.get_config_path("priority.default") == f"{expected_path}priority.default"


def test_get_pod_policy_applies_every_setting_as_namespace_override_does():
    for section, model in (("spread", SpreadConfig), ("upkeep", UpkeepOverride)):
        assert ALL_SETTINGS[section].keys() == set(map(to_camel, model.model_fields))
    actual, expected = (
        build_resolver(overrides=[selector | ALL_SETTINGS]).get_pod_policy(NAMESPACE, {}, BATCH_LABELS)
        for selector in (BATCH, {"namespaces": [NAMESPACE]})
    )
    assert actual == replace(
        expected, hosts=actual.hosts, namespace_default_class=None, pod_override_classes={"low"}, pod_overrides=1
    )


def test_get_pod_policy_retains_mode_and_exemption_when_namespace_labels_change():
    observe_trials = {"namespaceSelector": {"matchLabels": {"env": "trial"}}, "mode": "observe"}
    resolver = build_resolver(overrides=[BATCH | LOW, observe_trials])
    for namespace_labels in ({"env": "trial"}, {"env": "prod"}):
        policy = resolver.get_pod_policy(NAMESPACE, {NAMESPACE: namespace_labels}, BATCH_LABELS)
        assert (policy.default_class, policy.observe) == ("low", namespace_labels["env"] == "trial")
    assert resolver.get_pod_policy("kube-system", {}, BATCH_LABELS).default_class is None
    assert check_shadowed_modes(resolver, {NAMESPACE: {"env": "trial"}}) == []


def test_get_workload_policy_uses_pod_labels_or_namespace_when_workload_has_no_pod():
    resolver = build_resolver(overrides=[BATCH | {"upkeep": {"action": "move"}}])
    workload = build_workload_on_nodes("a00", labels=BATCH_LABELS)
    assert resolver.get_workload_policy(workload, {}).upkeep_action == "move"
    workload.pods, workload.terminating_pods = [], workload.pods
    assert resolver.get_workload_policy(workload, {}).upkeep_action == "move"
    workload.terminating_pods = []
    assert resolver.get_workload_policy(workload, {}).upkeep_action == "report"


def test_index_agrees_with_selectors():
    rng = random.Random(1)

    def generate_expression():
        operator = rng.choice(["In", "NotIn", "Exists", "DoesNotExist"])
        values = rng.sample(["x", "y", ""], rng.randint(1, 2)) if "In" in operator else []
        return {"key": rng.choice("abc"), "operator": operator, "values": values}

    selectors = [{"matchExpressions": [generate_expression() for _ in range(rng.randint(0, 2))]} for _ in range(70)]
    overrides = Config.model_validate({"overrides": [{"podSelector": selector} for selector in selectors]}).overrides
    index = PodSelectorIndex(overrides)
    for _ in range(200):
        labels = {key: rng.choice(["x", "y", "", "v", "w"]) for key in rng.sample("abcd", rng.randint(0, 4))}
        expected = [override.pod_selector.matches_labels(labels) for override in overrides]
        assert [bool(index.find_matches(labels) >> position & 1) for position in range(70)] == expected


def test_get_pod_policy_evaluates_selectors_once_when_label_values_are_unique():
    overrides = [{"podSelector": {"matchLabels": {"app": f"app-{index}"}}} for index in range(499)]
    job_selector = {"matchExpressions": [{"key": "job", "operator": "Exists"}]}
    resolver = build_resolver(overrides=[*overrides, {"podSelector": job_selector} | LOW])
    with mock.patch.object(
        LabelSelector, "matches_labels", autospec=True, side_effect=LabelSelector.matches_labels
    ) as spy:
        for index in range(100):
            labels = dict.fromkeys(("app", "job", f"key-{index}"), f"run-{index}")
            assert resolver.get_pod_policy(NAMESPACE, {}, labels).default_class == "low"
    assert spy.call_count == 500


def test_admission_names_override_in_annotation():
    config = {"overrides": [BATCH | ALL_SETTINGS | {"spread": {"levels": [{"topologyKey": RACK_LABEL}]}}]}
    workload = builders.build_workload("Deployment", "web", NAMESPACE, labels=BATCH_LABELS)
    state = [*CLASSES, *(builders.build_node(name, {RACK_LABEL: name}) for name in "ab")]
    result = run_admission(add_managed_fields(build_pod_from_manifest(workload, NAMESPACE)), state, config)
    assert result.spec["priorityClassName"] == "low"
    assert result.spec["topologySpreadConstraints"][0]["topologyKey"] == RACK_LABEL
    assert result.pod["metadata"]["annotations"][APPLIED_ANNOTATION] == (
        "priority: overrides[0].priority.default; limits: overrides[0].limits.defaults; "
        "spread: overrides[0].spread.levels"
    )


@pytest.mark.parametrize("labels", [{}, BATCH_LABELS])
@pytest.mark.parametrize(("namespace", "expected"), [(NAMESPACE, {"standard", "low"}), ("bank", {"standard"})])
def test_default_class_is_allowed_for_every_pod_in_covered_namespace(namespace, expected, labels):
    config = {"priority": {"default": "standard", "allowed": []}, "overrides": [BATCH | LOW | {"namespaces": ["sh*"]}]}

    def is_allowed(name):
        pod = add_managed_fields(builders.build_pod("pod", namespace, labels=labels, priorityClassName=name))
        return run_admission(pod, CLASSES, config, "validate").decision.allowed

    assert set(filter(is_allowed, ("low", "standard", "gold"))) == expected


@pytest.mark.parametrize(
    ("mode", "class_name", "expected"),
    [
        ("enforce", "gold", ["priority/outranks"]),
        ("observe", "gold", []),
        ("enforce", "x", ["priority/default-missing"]),
    ],
)
def test_check_config_warns_about_default_class(mode, class_name, expected):
    resolver = build_resolver(mode=mode, overrides=[BATCH | {"priority": {"default": class_name}}])
    findings = check_config(resolver, build_snapshot(*CLASSES)).findings
    assert [finding.id for finding in findings] == expected
    assert all("overrides[0].priority.default" in finding.message for finding in findings)


def test_check_command_applies_override_to_selected_workload():
    documents = [
        {"kind": "Config", "overrides": [BATCH | LOW]},
        *CLASSES,
        builders.build_workload("Job", "selected", NAMESPACE, labels=BATCH_LABELS),
        builders.build_workload("Job", "other", NAMESPACE),
    ]
    results = run_json_report("check", "-", stdin=documents)["results"]
    assert ["overrides[0].priority.default" in str(result) for result in results] == [True, False]


def test_limits_command_names_overrides_that_cover_namespace():
    overrides = [BATCH | ALL_SETTINGS | {"namespaces": [name]} for name in ("bank", NAMESPACE)]
    report = run_json_report("limits", "-n", NAMESPACE, "-f", "-", stdin=[{"kind": "Config", "overrides": overrides}])
    assert any("; overrides[1].limits.defaults applies by podSelector" in note for note in report["notes"])


@pytest.mark.parametrize(("labels", "expected_count"), [(BATCH_LABELS, 0), ({}, 1)])
def test_cluster_analyses_use_policy_of_pod_labels(labels, expected_count):
    resolver = build_resolver(**GOLD, overrides=[BATCH | LOW | {"spread": {"owners": {"Job": ["type"]}}}])
    job, snapshot = builders.build_workload("Job", "job", NAMESPACE, labels=labels), build_snapshot(*CLASSES)
    source, replicas = WorkloadSource.from_manifest(job), [PodSummary("n1", {}, 0)]
    workload = LiveWorkload("batch/v1", "Job", NAMESPACE, "job", source, replicas, shared_labels=labels)
    assert len(check_preemption_risk([workload], snapshot, resolver)) == expected_count
    assert len(find_unused_owners([build_pod_from_manifest(job, NAMESPACE)], snapshot, resolver)) == expected_count
