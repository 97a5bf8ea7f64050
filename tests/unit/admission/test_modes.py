"""The effect of each mode on the same pods, in each phase of admission."""

import pytest

from tests.support.admission import NAMESPACE, add_managed_fields, run_admission
from webhook.sandbox import builders
from webhook.sandbox.builders import build_container

MUTATE, VALIDATE, PREVIEW = "mutate", "validate", "preview"

STATE = [
    builders.build_priority_class("baseline", 1, globalDefault=True),
    builders.build_priority_class("standard", 100),
    builders.build_priority_class("gold", 1000),
    builders.build_limit_range("team", NAMESPACE, default={"cpu": "500m"}, max={"cpu": "1"}),
    builders.build_manifest("Namespace", NAMESPACE, labels={"stage": "trial"}),
]
RULES = {
    "priority": {"default": "standard", "allowed": []},
    "limits": {"defaults": {"requests": {"memory": "64Mi"}}},
    "hosts": {"dedicated": [{"label": "pool", "value": "db", "namespaces": ["bank"]}]},
}
OBSERVE, EXEMPT, STAND_IN = {"mode": "observe"}, {"exemptNamespaces": ["sh*"]}, {"standIn": True}
MODES = {
    "enforce": {},
    "observe": OBSERVE,
    "exempt": EXEMPT,
    "standIn": STAND_IN,
    "standIn, observe": STAND_IN | OBSERVE,
    "standIn, exempt": STAND_IN | EXEMPT,
}
# The resulting class, CPU limit and memory request of a pod that sets none of them.
UNSET, PLUGIN_DEFAULTS, CONFIG_DEFAULTS = (None, None, None), ("baseline", "500m", None), ("standard", "500m", "64Mi")


def build_pod(*containers, **spec):
    return add_managed_fields(builders.build_pod("pod", NAMESPACE, *containers, **spec))


def admit_in_mode(pod, mode, phase, **request):
    return run_admission(pod, STATE, RULES | MODES[mode], phase, **request)


def get_defaulted_values(result):
    resources = result.get_resources()
    cpu, memory = resources.get("limits", {}).get("cpu"), resources.get("requests", {}).get("memory")
    return result.spec.get("priorityClassName"), cpu, memory


def classify_decision(pod, mode, phase, finding_id):
    result = admit_in_mode(pod, mode, phase)
    if not result.decision.allowed:
        assert finding_id in result.ids
        return "denied"
    return "warned" if finding_id in result.ids else "silent"


@pytest.mark.parametrize(
    ("mode", "mutated", "previewed"),
    [
        ("enforce", CONFIG_DEFAULTS, CONFIG_DEFAULTS),
        ("observe", UNSET, PLUGIN_DEFAULTS),
        ("exempt", UNSET, PLUGIN_DEFAULTS),
        ("standIn", CONFIG_DEFAULTS, CONFIG_DEFAULTS),
        ("standIn, observe", PLUGIN_DEFAULTS, PLUGIN_DEFAULTS),
        ("standIn, exempt", PLUGIN_DEFAULTS, PLUGIN_DEFAULTS),
    ],
)
def test_mode_determines_applied_defaults(mode, mutated, previewed):
    assert get_defaulted_values(admit_in_mode(build_pod(), mode, MUTATE)) == mutated
    assert get_defaulted_values(admit_in_mode(build_pod(), mode, PREVIEW)) == previewed
    assert admit_in_mode(build_pod(), mode, VALIDATE).decision.patch == []


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("enforce", ["warned", "denied", "denied"]),
        ("observe", ["warned", "silent", "warned"]),
        ("exempt", ["silent", "silent", "silent"]),
        ("standIn", ["warned", "denied", "denied"]),
        ("standIn, observe", ["warned", "silent", "warned"]),
        ("standIn, exempt", ["silent", "silent", "silent"]),
    ],
)
def test_mode_determines_decision_on_config_violation(mode, expected):
    pod = build_pod(build_container(requests={"cpu": "1"}, limits={"cpu": "1"}), priorityClassName="gold")
    assert [
        classify_decision(pod, mode, phase, "priority/not-allowed") for phase in (MUTATE, VALIDATE, PREVIEW)
    ] == expected


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("enforce", ["warned", "warned", "denied"]),
        ("observe", ["warned", "warned", "denied"]),
        ("exempt", ["silent", "silent", "denied"]),
        ("standIn", ["warned", "denied", "denied"]),
        ("standIn, observe", ["warned", "warned", "warned"]),
        ("standIn, exempt", ["silent", "silent", "silent"]),
    ],
)
def test_mode_determines_decision_on_plugin_violation(mode, expected):
    pod = build_pod(build_container(limits={"cpu": "2"}))
    assert [
        classify_decision(pod, mode, phase, "limits/above-max") for phase in (MUTATE, VALIDATE, PREVIEW)
    ] == expected


@pytest.mark.parametrize("mode", MODES)
def test_invalid_pod_is_denied_only_by_api_server(mode):
    pod = build_pod(build_container("duplicate"), build_container("duplicate"))
    assert admit_in_mode(pod, mode, MUTATE).decision.patch == []
    assert admit_in_mode(pod, mode, VALIDATE).decision.allowed
    assert classify_decision(pod, mode, PREVIEW, "pod/invalid") == "denied"


@pytest.mark.parametrize("mode", MODES)
def test_resize_is_defaulted_and_validated_only_when_plugins_are_replaced(mode):
    resize = {"operation": "UPDATE", "subResource": "resize"}
    assert get_defaulted_values(admit_in_mode(build_pod(), mode, MUTATE, **resize)) == (
        None,
        "500m" if "standIn" in mode else None,
        None,
    )
    oversized_pod = build_pod(build_container(limits={"cpu": "2"}))
    assert admit_in_mode(oversized_pod, mode, VALIDATE, **resize).decision.allowed == (mode != "standIn")


@pytest.mark.parametrize("mode", MODES)
def test_update_is_neither_mutated_nor_denied(mode):
    pod = build_pod(priorityClassName="gold")
    assert admit_in_mode(pod, mode, MUTATE, operation="UPDATE").decision.patch == []
    assert admit_in_mode(pod, mode, VALIDATE, operation="UPDATE").decision.allowed


@pytest.mark.parametrize("phase", [MUTATE, PREVIEW])
def test_observe_mode_reports_suppressed_changes(phase):
    result = admit_in_mode(build_pod(tolerations=[{"operator": "Exists"}]), "observe", phase)
    assert {change.reason.rule for change in result.decision.suppressed_changes} == {"priority", "limits", "dedicated"}
    # Enforce mode would exclude this pod from the pool instead of denying it.
    assert "dedicated/not-entitled" not in result.ids
    assert result.ids.count("observe/would-change") >= 3
    assert "affinity" not in result.spec


def test_observe_mode_reports_suppressed_denials():
    messages = admit_in_mode(build_pod(priorityClassName="gold"), "observe", MUTATE).messages
    assert any(message.startswith('mode: enforce would deny this: priority class "gold"') for message in messages)


@pytest.mark.parametrize(("stage", "expected"), [("trial", UNSET), ("live", CONFIG_DEFAULTS)])
def test_override_sets_mode_by_namespace_labels(stage, expected):
    config = RULES | {"overrides": [{"namespaceSelector": {"matchLabels": {"stage": stage}}} | OBSERVE]}
    assert get_defaulted_values(run_admission(build_pod(), STATE, config)) == expected
    assert run_admission(build_pod(priorityClassName="gold"), STATE, config, VALIDATE).decision.allowed == (
        stage == "trial"
    )


@pytest.mark.parametrize("namespace", ["kube-system", "podwright"])
def test_system_and_install_namespaces_are_always_exempt(namespace):
    pod = add_managed_fields(builders.build_pod("pod", namespace, priorityClassName="gold"))
    assert admit_in_mode(pod, "enforce", MUTATE).decision.patch == []
    assert admit_in_mode(pod, "enforce", VALIDATE).decision.allowed
