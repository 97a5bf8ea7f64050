"""The priority rule: which class a pod gets, and which classes are denied."""

import pytest

from tests.support.admission import NAMESPACE, add_managed_fields, run_admission
from webhook.sandbox import builders

VALIDATE = "validate"

PREEMPTS = "PreemptLowerPriority"
CLASSES = [
    builders.build_priority_class("batch", 10, preemptionPolicy="Never"),
    builders.build_priority_class("standard", 100),
    builders.build_priority_class("gold", 1000),
]
WITH_GLOBAL_DEFAULT = [*CLASSES, builders.build_priority_class("baseline", 5, globalDefault=True)]
# The values of `FIELDS` for each class.
NONE, GLOBAL_DEFAULT, BATCH = (None, 0, PREEMPTS), ("baseline", 5, PREEMPTS), ("batch", 10, "Never")
STANDARD, GOLD = ("standard", 100, PREEMPTS), ("gold", 1000, PREEMPTS)
FIELDS = ("priorityClassName", "priority", "preemptionPolicy")


def build_pod(plugin_values=(), **spec):
    """Build a pod with `spec` set by the client and `plugin_values` by the Priority plugin, if that is enabled."""
    pod = add_managed_fields(builders.build_pod("pod", NAMESPACE, **spec))
    pod["spec"] |= {field: value for field, value in zip(FIELDS, plugin_values, strict=False) if value is not None}
    return pod


def get_priority_fields(result):
    return tuple(map(result.spec.get, FIELDS))


@pytest.mark.parametrize(
    ("pod", "state", "default", "expected"),
    [
        pytest.param(build_pod(), CLASSES, None, NONE, id="no class anywhere"),
        pytest.param(build_pod(), WITH_GLOBAL_DEFAULT, None, GLOBAL_DEFAULT, id="the globalDefault"),
        pytest.param(
            build_pod(priorityClassName="batch"), WITH_GLOBAL_DEFAULT, None, BATCH, id="named class sets priority"
        ),
        pytest.param(build_pod(NONE), CLASSES, "standard", STANDARD, id="the default replaces the plugin's zero"),
        pytest.param(build_pod(NONE), CLASSES, "batch", BATCH, id="default sets preemption policy"),
        pytest.param(
            build_pod(GLOBAL_DEFAULT),
            WITH_GLOBAL_DEFAULT,
            "standard",
            STANDARD,
            id="the default replaces the globalDefault",
        ),
        pytest.param(build_pod(), WITH_GLOBAL_DEFAULT, "standard", STANDARD, id="the default needs no plugin"),
        pytest.param(
            build_pod(GOLD, priorityClassName="gold"), CLASSES, "standard", GOLD, id="named class is retained"
        ),
        pytest.param(
            build_pod(GLOBAL_DEFAULT, priorityClassName="baseline"),
            WITH_GLOBAL_DEFAULT,
            "gold",
            GLOBAL_DEFAULT,
            id="named globalDefault is retained",
        ),
        pytest.param(build_pod(GOLD), CLASSES, "standard", GOLD, id="class from other webhook is retained"),
        pytest.param(build_pod(priority=0), CLASSES, "standard", STANDARD, id="explicit zero counts as no class"),
        pytest.param(build_pod(priority=7), CLASSES, "standard", (None, 7, None), id="mismatched priority is retained"),
        pytest.param(
            build_pod(priorityClassName="x"), CLASSES, "standard", ("x", None, None), id="unknown class is retained"
        ),
    ],
)
def test_mutate_resolves_priority_class(pod, state, default, expected):
    config = {"priority": {"default": default}}
    result = run_admission(pod, state, config)
    assert get_priority_fields(result) == expected
    assert run_admission(result.pod, state, config).decision.patch == []


def test_mutate_uses_global_default_and_warns_when_default_class_is_missing():
    result = run_admission(
        build_pod(), WITH_GLOBAL_DEFAULT, {"overrides": [{"namespaces": [NAMESPACE], "priority": {"default": "glod"}}]}
    )
    assert get_priority_fields(result) == GLOBAL_DEFAULT
    assert result.ids == ["priority/default-missing"]
    assert result.messages[0].startswith('overrides[0].priority.default is "glod", but there is no such PriorityClass')


@pytest.mark.parametrize(
    ("name", "config", "admitted"),
    [
        pytest.param("gold", {}, True, id="no list"),
        pytest.param("batch", {"priority": {"allowed": ["batch"]}}, True, id="listed"),
        pytest.param("gold", {"priority": {"allowed": ["batch"]}}, False, id="not listed"),
        pytest.param("gold", {"priority": {"allowed": []}}, False, id="an empty list"),
        pytest.param("", {"priority": {"allowed": []}}, True, id="no class"),
        pytest.param("gold", {"priority": {"default": "gold", "allowed": []}}, True, id="the default"),
        pytest.param("baseline", {"priority": {"allowed": []}}, True, id="the globalDefault"),
        pytest.param("system-node-critical", {"priority": {"allowed": []}}, False, id="a system class"),
        pytest.param(
            "system-node-critical",
            {"priority": {"allowed": []}, "infrastructureNamespaces": [NAMESPACE]},
            True,
            id="a system class in infrastructure",
        ),
        pytest.param(
            "gold",
            {"priority": {"allowed": []}, "infrastructureNamespaces": [NAMESPACE]},
            False,
            id="another class in infrastructure",
        ),
        pytest.param(
            "gold",
            {"priority": {"allowed": []}, "overrides": [{"namespaces": ["sh*"], "priority": {"allowed": None}}]},
            True,
            id="override removes list",
        ),
    ],
)
def test_validate_enforces_allowed_classes(name, config, admitted):
    result = run_admission(build_pod(priorityClassName=name), WITH_GLOBAL_DEFAULT, config, VALIDATE)
    assert (result.decision.allowed, result.ids) == (admitted, [] if admitted else ["priority/not-allowed"])


def test_denial_names_setting_and_allowed_classes():
    override = {"namespaces": [NAMESPACE], "priority": {"default": "standard", "allowed": ["batch"]}}
    pod = build_pod(GOLD, priorityClassName="gold")
    assert run_admission(pod, CLASSES, {"overrides": [override]}, VALIDATE).messages == [
        'priority class "gold" is not in overrides[0].priority.allowed for namespace "shop"; '
        "use batch, standard or no class"
    ]


def test_denial_addresses_operator_when_another_webhook_set_class():
    pod, config = build_pod(("system-node-critical", 2_000_001_000, PREEMPTS)), {"priority": {"allowed": []}}
    assert run_admission(pod, CLASSES, config, VALIDATE).messages == [
        'priority class "system-node-critical" is not in priority.allowed for namespace "shop"; another mutating '
        "webhook set it, not the pod's author, so the operator must allow the class or add the namespace to "
        "exemptNamespaces"
    ]
    del pod["metadata"]["managedFields"]
    assert run_admission(pod, CLASSES, config, VALIDATE).messages[0].endswith("; name no class")


@pytest.mark.parametrize(
    ("pod", "ids"),
    [
        pytest.param(build_pod(priorityClassName="x"), ["priority/unknown-class"], id="an unknown class"),
        pytest.param(build_pod(priorityClassName="gold", priority=1), ["priority/mismatch"], id="mismatched priority"),
        pytest.param(
            build_pod(priorityClassName="gold", preemptionPolicy="Never"),
            ["priority/mismatch"],
            id="mismatched preemption policy",
        ),
        pytest.param(build_pod(priority=0), ["priority/mismatch"], id="explicit zero with globalDefault"),
        pytest.param(build_pod(NONE), [], id="a globalDefault that is newer than the pod's values"),
        pytest.param(build_pod(priorityClassName="gold", priority=1000), [], id="matching priority"),
    ],
)
@pytest.mark.parametrize("replaces_plugins", [False, True])
def test_plugin_violation_is_denied_only_when_plugins_are_replaced(pod, ids, replaces_plugins):
    result = run_admission(pod, WITH_GLOBAL_DEFAULT, {"standIn": replaces_plugins}, VALIDATE)
    assert (result.decision.allowed, result.ids) == (not (ids and replaces_plugins), ids)
