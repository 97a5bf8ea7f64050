"""The ValidatingAdmissionPolicy that limits a ServiceAccount to the pod writes that Podwright's controllers make.

RBAC has no narrower permissions than to create, patch or delete any pod. The policy has no `variables`, whose
compilation can crash an API server without the fix for kubernetes#135757.
"""

from collections.abc import Sequence

from webhook.api.annotations import (
    DELETION_COST_ANNOTATION,
    MANAGED_COST_ANNOTATION,
    MOVE_TO_ANNOTATION,
    MOVING_LABEL,
    RESERVATION_KEY,
    TEMPLATE_HASH_LABEL,
)
from webhook.api.meta import Manifest
from webhook.install.names import APP_NAME, PLACEHOLDER_NAME, UPKEEP_NAME
from webhook.install.parameters import build_cluster_object
from webhook.install.placeholders import PLACEHOLDER_LABELS
from webhook.install.webhook_configurations import build_resource_rules

# The API server compiles at most 100,000 characters per expression, and a pattern has at most 63.
_PATTERNS_PER_EXPRESSION = 500

_NEW_OWNERS, _OLD_OWNERS = (f"{pod}.metadata.?ownerReferences.orValue([])" for pod in ("object", "oldObject"))
_NEW_MOVING, _OLD_MOVING = (f"{pod}.metadata.?labels[?'{MOVING_LABEL}']" for pod in ("object", "oldObject"))
_NEW_HASH, _OLD_HASH = (f"{pod}.metadata.?labels[?'{TEMPLATE_HASH_LABEL}']" for pod in ("object", "oldObject"))
# The update gives a standby, or a pod that an earlier release detached, to its ReplicaSet.
_IS_TRANSFER = f"{_OLD_MOVING}.hasValue() && !{_NEW_MOVING}.hasValue()"


def build_pod_policy_objects(namespace: str, exempt_patterns: Sequence[str] = ()) -> list[Manifest]:
    """Return the policy and its binding for the server in `namespace`. `exempt_patterns` is `exemptNamespaces`."""
    spec = build_pod_policy_spec(namespace, APP_NAME)
    for index in range(0, len(exempt_patterns), _PATTERNS_PER_EXPRESSION):
        regex = "|".join(exempt_patterns[index : index + _PATTERNS_PER_EXPRESSION]).replace("*", ".*")
        # In the install namespace, the other validations allow only placeholders.
        expression = f"request.namespace == '{namespace}' || !request.namespace.matches('^({regex})$')"
        spec["validations"].append(_build_validation("CREATE", "create a pod in an exempt namespace", expression))
    return [
        build_cluster_object("ValidatingAdmissionPolicy", UPKEEP_NAME, spec=spec),
        build_cluster_object(
            "ValidatingAdmissionPolicyBinding",
            UPKEEP_NAME,
            spec={"policyName": UPKEEP_NAME, "validationActions": ["Deny"]},
        ),
    ]


def build_pod_policy_spec(namespace: str, account_name: str) -> Manifest:
    """Return the part of the policy's spec that does not depend on the config, which the chart reads from a file."""
    rules_by_operation = {
        "CREATE": _build_create_rules(namespace),
        "UPDATE": _build_update_rules(),
        "DELETE": _build_delete_rules(namespace),
    }
    username = f"system:serviceaccount:{namespace}:{account_name}"
    return {
        "failurePolicy": "Fail",
        "matchConstraints": {"resourceRules": build_resource_rules(rules_by_operation, "Pod")},
        "matchConditions": [{"name": "is-podwright", "expression": f"request.userInfo.username == '{username}'"}],
        "validations": [
            _build_validation(operation, denied_action, expression)
            for operation, rules in rules_by_operation.items()
            for denied_action, expression in rules.items()
        ],
    }


def _build_validation(operation: str, denied_action: str, expression: str) -> Manifest:
    return {
        "expression": f"request.operation != '{operation}' || ({expression})",
        "message": f"Podwright may not {denied_action}",
    }


def _build_create_rules(namespace: str) -> dict[str, str]:
    is_placeholder = _build_placeholder_expression("object", namespace)
    is_standby = (
        f"{_NEW_MOVING}.hasValue() && {_NEW_MOVING} == {_NEW_HASH}"
        f" && {_NEW_OWNERS}.exists(o, o.apiVersion == 'apps/v1' && o.kind == 'Deployment'"
        " && o.?controller.orValue(false))"
        f" && {_NEW_OWNERS}.exists(o, o.apiVersion == 'apps/v1' && o.kind == 'ReplicaSet')"
    )
    return {
        "create a pod that is neither a standby nor a placeholder": f"{is_placeholder} || {is_standby}",
        "create a standby in kube-system or the install namespace": (
            f"{is_placeholder} || !(request.namespace in ['kube-system', '{namespace}'])"
        ),
        "create a pod with a nodeName": "!has(object.spec.nodeName)",
    }


def _build_update_rules() -> dict[str, str]:
    identity = "[o.apiVersion, o.kind, o.name, o.uid]"
    is_controlled_by_replica_set = (
        f"{_NEW_OWNERS}.map(o, {identity}) == {_OLD_OWNERS}.filter(o, o.kind != 'Deployment').map(o, {identity})"
        f" && {_NEW_OWNERS}.exists(o, o.kind == 'ReplicaSet' && o.?controller.orValue(false))"
    )
    return {
        "change a pod's spec": "object.spec == oldObject.spec",
        "change a pod's finalizers": "object.metadata.?finalizers == oldObject.metadata.?finalizers",
        "change a pod's other labels": _build_unchanged_expression("labels", TEMPLATE_HASH_LABEL, MOVING_LABEL),
        "change a pod's other annotations": _build_unchanged_expression(
            "annotations", DELETION_COST_ANNOTATION, MANAGED_COST_ANNOTATION, MOVE_TO_ANNOTATION
        ),
        f"set the label {MOVING_LABEL}": _build_unchanged_or_removed_expression("labels", MOVING_LABEL),
        f"set the annotation {MOVE_TO_ANNOTATION}": (
            _build_unchanged_or_removed_expression("annotations", MOVE_TO_ANNOTATION)
        ),
        "change a pod's revision": f"{_NEW_HASH} == ({_IS_TRANSFER} ? {_OLD_MOVING} : {_OLD_HASH})",
        "change a pod's ownerReferences, except to end a move": (
            f"{_IS_TRANSFER} ? {is_controlled_by_replica_set} : {_NEW_OWNERS} == {_OLD_OWNERS}"
        ),
    }


def _build_delete_rules(namespace: str) -> dict[str, str]:
    """`move` has the `delete` permission only because OwnerReferencesPermissionEnforcement checks for it."""
    is_pending_with_host_ip = (
        f"!has(oldObject.spec.nodeName) && oldObject.metadata.?annotations[?'{RESERVATION_KEY}'].hasValue()"
    )
    return {
        "delete a pod, except a placeholder or an unscheduled pod with a host IP": (
            f"{_build_placeholder_expression('oldObject', namespace)} || {is_pending_with_host_ip}"
        )
    }


def _build_placeholder_expression(pod: str, namespace: str) -> str:
    """Return CEL that is true if `pod` is a placeholder. Its PriorityClass exists only with `hosts.limits`."""
    conditions = [
        f"request.namespace == '{namespace}'",
        *(f"{pod}.metadata.?labels[?'{key}'].orValue('') == '{value}'" for key, value in PLACEHOLDER_LABELS.items()),
        f"{pod}.spec.?priorityClassName.orValue('') == '{PLACEHOLDER_NAME}'",
    ]
    return " && ".join(conditions)


def _build_unchanged_expression(field: str, *mutable_keys: str) -> str:
    """Return CEL that is true if the metadata map `field` is unchanged, except for `mutable_keys`."""
    return (
        f"[object, oldObject].all(pod, pod.metadata.?{field}.orValue({{}}).all(k, k in {list(mutable_keys)}"
        f" || object.metadata.?{field}[?k] == oldObject.metadata.?{field}[?k]))"
    )


def _build_unchanged_or_removed_expression(field: str, key: str) -> str:
    value = f"metadata.?{field}[?'{key}']"
    return f"!object.{value}.hasValue() || object.{value} == oldObject.{value}"
