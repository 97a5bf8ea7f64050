"""The webhook configurations that tell the API server when to call Podwright."""

import base64
from collections.abc import Callable, Iterable
from typing import Any

from webhook.api.kinds import API_RESOURCES
from webhook.api.meta import Manifest
from webhook.api.pod import MIRROR_ANNOTATION
from webhook.api.selectors import NAMESPACE_NAME_LABEL
from webhook.install.names import APP_NAME, MUTATING_CONFIGURATION_NAME, SERVICE_PORT, VALIDATING_CONFIGURATION_NAME
from webhook.install.parameters import (
    FEATURE_HOST_IPS,
    FEATURE_STAND_IN,
    FeatureSet,
    build_cluster_object,
    omit_empty_fields,
)
from webhook.policy.config import CONFIG_MAP_NAME

WEBHOOK_TIMEOUT_SECONDS = 3
VALIDATED_WORKLOAD_KINDS = (
    "ReplicationController",
    "DaemonSet",
    "Deployment",
    "ReplicaSet",
    "StatefulSet",
    "CronJob",
    "Job",
)

IS_MIRROR_POD_CEL = (
    "'system:nodes' in request.userInfo.?groups.orValue([])"
    f" && '{MIRROR_ANNOTATION}' in object.metadata.?annotations.orValue({{}})"
    " && request.userInfo.username == 'system:node:' + object.spec.?nodeName.orValue('')"
)
_IS_CONTROLLER_REQUEST_CEL = (
    "request.userInfo.username == 'system:kube-controller-manager'"
    " || request.userInfo.username.startsWith('system:serviceaccount:kube-system:')"
)
_OMITS_PRIORITY_CEL = " || ".join(
    f"(!has(object.spec.{field}) && has(oldObject.spec.{field}))" for field in ("priority", "preemptionPolicy")
)

# Returns the `clientConfig` for a URL path such as `/mutate`.
ClientConfigFactory = Callable[[str], Manifest]


def make_url_client_config_factory(url: str, ca_bundle: bytes) -> ClientConfigFactory:
    return lambda path: {"url": url.rstrip("/") + path, "caBundle": base64.b64encode(ca_bundle).decode()}


def make_service_client_config_factory(namespace: str, ca_bundle: str) -> ClientConfigFactory:
    service = {"namespace": namespace, "name": APP_NAME, "port": SERVICE_PORT}
    return lambda path: {"service": {**service, "path": path}, **omit_empty_fields(caBundle=ca_bundle)}


def build_webhook_configurations(
    client_config_factory: ClientConfigFactory, namespace: str, features: FeatureSet
) -> list[Manifest]:
    """Return the mutating and the validating configuration for an installation in `namespace`."""
    replaces_builtin_plugins = FEATURE_STAND_IN in features
    return [
        _build_configuration(
            "MutatingWebhookConfiguration",
            MUTATING_CONFIGURATION_NAME,
            _build_mutating_webhooks(client_config_factory, namespace, features),
        ),
        _build_configuration(
            "ValidatingWebhookConfiguration",
            VALIDATING_CONFIGURATION_NAME,
            _build_validating_webhooks(client_config_factory, namespace, replaces_builtin_plugins),
        ),
    ]


def build_namespace_selector(operator: str, *names: str) -> Manifest:
    return {"matchExpressions": [{"key": NAMESPACE_NAME_LABEL, "operator": operator, "values": list(names)}]}


def build_resource_rules(operations: Iterable[str], *kinds: str, subresource: str = "") -> list[Manifest]:
    """Return one rule per API group of `kinds`. Resources are listed because some managed clusters reject wildcards."""
    resources_by_group: dict[str, list[str]] = {}
    for kind in kinds:
        resource = API_RESOURCES[kind]
        resources_by_group.setdefault(resource.group, []).append(resource.plural + subresource)
    # Set the default scope explicitly, or server-side apply would report a difference for every stored rule.
    common_fields = {"apiVersions": ["v1"], "operations": list(operations), "scope": "*"}
    return [
        {"apiGroups": [group], "resources": resources, **common_fields}
        for group, resources in resources_by_group.items()
    ]


def _build_mutating_webhooks(
    client_config_factory: ClientConfigFactory, namespace: str, features: FeatureSet
) -> list[Manifest]:
    # Reserving a host port is the only side effect that a review can have.
    common_fields = {
        "reinvocationPolicy": "IfNeeded",
        "sideEffects": "NoneOnDryRun" if FEATURE_HOST_IPS in features else "None",
    }

    def build_webhook(name: str, resource_rules: list[Manifest], **fields: Any) -> Manifest:
        return _build_webhook(name, client_config_factory("/mutate"), resource_rules, **fields) | common_fields

    create_rules = build_resource_rules(["CREATE"], "Pod")
    non_system_selector = build_namespace_selector("NotIn", "kube-system", namespace)
    system_selector = build_namespace_selector("In", "kube-system", namespace)
    mirror_condition = {"mirror": IS_MIRROR_POD_CEL}
    if FEATURE_STAND_IN not in features:
        # The first webhook also matches mirror pods, which avoids evaluating a CEL condition for every other pod.
        return [
            build_webhook("pods", create_rules, namespace_selector=non_system_selector),
            build_webhook(
                "mirror-pods", create_rules, namespace_selector=system_selector, match_conditions=mirror_condition
            ),
        ]
    create_and_resize_rules = create_rules + build_resource_rules(["UPDATE"], "Pod", subresource="/resize")
    not_mirror_condition = {"not-mirror": f"!({IS_MIRROR_POD_CEL})"}
    return [
        build_webhook(
            "pods",
            create_and_resize_rules,
            namespace_selector=non_system_selector,
            match_conditions=not_mirror_condition,
            fail_closed=True,
        ),
        build_webhook("mirror-pods", create_rules, match_conditions=mirror_condition),
        build_webhook(
            "system-pods",
            create_and_resize_rules,
            namespace_selector=system_selector,
            match_conditions=not_mirror_condition,
        ),
        # The Priority plugin restores these fields if an update omits them, as `kubectl replace` does.
        build_webhook(
            "pod-updates",
            build_resource_rules(["UPDATE"], "Pod"),
            match_conditions={"omits-priority": _OMITS_PRIORITY_CEL},
        ),
    ]


def _build_validating_webhooks(
    client_config_factory: ClientConfigFactory, namespace: str, replaces_builtin_plugins: bool
) -> list[Manifest]:
    def build_webhook(name: str, resource_rules: list[Manifest], **fields: Any) -> Manifest:
        return _build_webhook(name, client_config_factory("/validate"), resource_rules, **fields)

    write_operations = ("CREATE", "UPDATE")
    non_system_selector = build_namespace_selector("NotIn", "kube-system", namespace)
    webhooks = [
        build_webhook(
            "warnings",
            build_resource_rules(write_operations, "LimitRange", *VALIDATED_WORKLOAD_KINDS),
            namespace_selector=non_system_selector,
            match_conditions={"not-controller": f"!({_IS_CONTROLLER_REQUEST_CEL})"},
        ),
        build_webhook(
            "config",
            build_resource_rules(write_operations, "ConfigMap"),
            namespace_selector=build_namespace_selector("In", namespace),
            match_conditions={"is-config": f"object.metadata.name == '{CONFIG_MAP_NAME}'"},
        ),
    ]
    if not replaces_builtin_plugins:
        return webhooks
    pod_rules = build_resource_rules(["CREATE"], "Pod") + build_resource_rules(["UPDATE"], "Pod", subresource="/resize")
    return [
        *webhooks,
        build_webhook(
            "pods",
            pod_rules,
            namespace_selector=non_system_selector,
            match_conditions={"not-mirror": f"!({IS_MIRROR_POD_CEL})"},
            fail_closed=True,
        ),
        build_webhook(
            "claims",
            build_resource_rules(write_operations, "PersistentVolumeClaim"),
            namespace_selector=non_system_selector,
            match_conditions={"not-being-deleted": "oldObject == null || !has(oldObject.metadata.deletionTimestamp)"},
            fail_closed=True,
        ),
        # Match only default classes: the API server creates the system classes at startup, when no webhook can respond.
        build_webhook(
            "classes",
            build_resource_rules(write_operations, "PriorityClass"),
            match_conditions={"is-default": "object.?globalDefault.orValue(false) == true"},
            fail_closed=True,
        ),
    ]


def _build_configuration(kind: str, name: str, webhooks: list[Manifest]) -> Manifest:
    configuration = build_cluster_object(kind, name, webhooks=webhooks)
    # Without this, the AKS admissions enforcer edits the selectors, which conflicts with the tool that applied them.
    configuration["metadata"]["annotations"] = {"admissions.enforcer/disabled": "true"}
    return configuration


def _build_webhook(
    name: str,
    client_config: Manifest,
    resource_rules: list[Manifest],
    *,
    namespace_selector: Manifest | None = None,
    match_conditions: dict[str, str] | None = None,
    fail_closed: bool = False,
) -> Manifest:
    webhook = {
        "name": f"{name}.podwright.dev",
        "admissionReviewVersions": ["v1"],
        "clientConfig": client_config,
        "failurePolicy": "Fail" if fail_closed else "Ignore",
        "sideEffects": "None",
        "timeoutSeconds": WEBHOOK_TIMEOUT_SECONDS,
        "rules": resource_rules,
    }
    if namespace_selector:
        webhook["namespaceSelector"] = namespace_selector
    if match_conditions:
        webhook["matchConditions"] = [
            {"name": key, "expression": expression} for key, expression in match_conditions.items()
        ]
    return webhook
