"""The ValidatingAdmissionPolicy that enforces the config, and its binding. `admission/cel/policy.py` builds its CEL."""

from webhook.admission.cel.policy import build_policy_expressions
from webhook.api.kinds import build_type_meta
from webhook.api.meta import Manifest
from webhook.api.priority import PriorityClasses
from webhook.install.names import APP_LABELS
from webhook.install.webhook_configurations import IS_MIRROR_POD_CEL, build_namespace_selector, build_resource_rules
from webhook.policy.resolver import PolicyResolver

ADMISSION_POLICY_NAME = "podwright-guard"
ADMISSION_POLICY_KINDS = ("ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding")


def build_admission_policy_objects(resolver: PolicyResolver, priority_classes: PriorityClasses) -> list[Manifest]:
    """Return the policy and its binding, or an empty list if the config has no restrictions."""
    expressions = build_policy_expressions(resolver, priority_classes)
    if expressions is None:
        return []
    resource_rules = (
        build_resource_rules(["CREATE", "UPDATE"], "Pod", "DaemonSet")
        if expressions.validates_pools
        else build_resource_rules(["CREATE"], "Pod")
    )
    policy_spec = {
        "failurePolicy": "Fail",
        "matchConstraints": {
            "namespaceSelector": build_namespace_selector("NotIn", "kube-system", resolver.install_namespace),
            "resourceRules": resource_rules,
        },
        "matchConditions": _build_named_expressions(
            expressions.match_conditions | {"not-mirror": f"!({IS_MIRROR_POD_CEL})"}
        ),
        "variables": _build_named_expressions(expressions.variables),
        "validations": [validation | {"reason": "Forbidden"} for validation in expressions.validations],
    }
    binding_spec = {"policyName": ADMISSION_POLICY_NAME, "validationActions": ["Deny"]}
    return [
        {**build_type_meta(kind), "metadata": {"name": ADMISSION_POLICY_NAME, "labels": dict(APP_LABELS)}, "spec": spec}
        for kind, spec in zip(ADMISSION_POLICY_KINDS, (policy_spec, binding_spec), strict=True)
    ]


def _build_named_expressions(expressions: dict[str, str]) -> list[Manifest]:
    return [{"name": name, "expression": expression} for name, expression in expressions.items()]
