"""The precedence of overrides when a namespace's policy is resolved."""

import pytest

from tests.support.admission import build_resolver
from webhook.admission.cel.policy import build_policy_expressions
from webhook.admission.checks.config import check_shadowed_modes
from webhook.api.priority import PriorityClasses
from webhook.policy.config import Override

LABELS = {"podwright.dev/enforce": "true"}
LABELLED = {"namespaceSelector": {"matchLabels": LABELS}}
SHOP = {"namespaces": ["sh*"]}
ENFORCE, OBSERVE = {"mode": "enforce"}, {"mode": "observe"}
GOLD, BRONZE = {"priority": {"default": "gold"}}, {"priority": {"default": "bronze"}}


def build_observe_resolver(*overrides):
    return build_resolver(mode="observe", priority={"default": "standard"}, overrides=list(overrides))


@pytest.mark.parametrize(
    ("overrides", "expected_mode", "expected_class", "expects_warning"),
    [
        pytest.param([LABELLED | ENFORCE], "enforce", "standard", False, id="mode-only override"),
        pytest.param([LABELLED | ENFORCE, SHOP | GOLD], "enforce", "gold", False, id="settings from next match"),
        pytest.param([LABELLED | ENFORCE, SHOP | GOLD | OBSERVE], "enforce", "gold", False, id="first mode wins"),
        pytest.param(
            [SHOP | OBSERVE, LABELLED | ENFORCE, SHOP | GOLD], "observe", "gold", False, id="two mode-only overrides"
        ),
        pytest.param([LABELLED | ENFORCE | BRONZE, SHOP | GOLD], "enforce", "bronze", False, id="setting ends search"),
        pytest.param(
            [LABELLED | ENFORCE | {"limits": {}}, SHOP | GOLD],
            "enforce",
            "standard",
            False,
            id="empty section ends search",
        ),
        pytest.param([SHOP, SHOP | GOLD], "observe", "standard", False, id="empty override ends search"),
        pytest.param([SHOP | GOLD, LABELLED | ENFORCE], "observe", "gold", True, id="shadowed mode"),
        pytest.param(
            [SHOP | GOLD, LABELLED | ENFORCE | BRONZE], "observe", "gold", True, id="shadowed mode with setting"
        ),
        pytest.param([SHOP | GOLD, LABELLED | OBSERVE], "observe", "gold", False, id="shadowed mode is equal"),
        pytest.param(
            [SHOP | GOLD | OBSERVE, LABELLED | ENFORCE], "observe", "gold", False, id="first mode is explicit"
        ),
        pytest.param([SHOP | GOLD, {"namespaces": ["bank"]} | ENFORCE], "observe", "gold", False, id="other namespace"),
    ],
)
def test_get_policy_resolves_mode_and_settings(overrides, expected_mode, expected_class, expects_warning):
    resolver = build_observe_resolver(*overrides)
    policy = resolver.get_policy("shop", {"shop": LABELS})
    assert ("observe" if policy.observe else "enforce", policy.default_class) == (expected_mode, expected_class)
    assert bool(check_shadowed_modes(resolver, {"shop": LABELS})) == expects_warning


@pytest.mark.parametrize(
    "section", sorted(Override.model_fields.keys() - {"namespaces", "namespace_selector", "pod_selector", "mode"})
)
def test_override_is_not_mode_only_when_any_section_is_set(section):
    assert not Override.model_validate(SHOP | ENFORCE | {section: {}}).is_mode_only


def test_shadowed_mode_warning_names_both_overrides_and_namespaces():
    [finding] = check_shadowed_modes(
        build_observe_resolver(SHOP | GOLD, LABELLED | ENFORCE), {"shop": LABELS, "shed": LABELS, "ship": {}}
    )
    assert finding.message == (
        "mode: enforce of overrides[1] does not apply to namespace shed, shop, since overrides[0] matches first"
    )


def test_override_replaces_individual_settings():
    resolver = build_resolver(
        priority={"default": "standard", "allowed": ["batch"]},
        overrides=[SHOP | LABELLED | BRONZE, SHOP | GOLD, {"namespaces": ["*"], "priority": {"allowed": None}}],
    )

    def get_priority_settings(namespace, labels):
        policy = resolver.get_policy(namespace, {namespace: labels})
        return policy.default_class, policy.allowed_classes, policy.get_config_path("priority.default")

    assert get_priority_settings("shop", LABELS) == ("bronze", ("batch",), "overrides[0].priority.default")
    assert get_priority_settings("shop", {}) == ("gold", ("batch",), "overrides[1].priority.default")
    assert get_priority_settings("bank", LABELS) == ("standard", None, "priority.default")


def test_policy_expressions_are_built_only_when_restriction_is_enforceable():
    restricting_override = SHOP | {"priority": {"allowed": []}}
    assert build_policy_expressions(build_observe_resolver(LABELLED | ENFORCE, restricting_override), PriorityClasses())
    assert not build_policy_expressions(
        build_observe_resolver(restricting_override, LABELLED | ENFORCE), PriorityClasses()
    )
    assert not build_policy_expressions(build_observe_resolver(restricting_override), PriorityClasses())
