"""Checks, with dry runs, that the API server reaches the webhook, and which admission plugins it runs."""

from typing import Any

from webhook.admission.checks.pod import MILLI_BYTES_ID
from webhook.admission.prediction import predict_admission
from webhook.api.annotations import APPLIED_ANNOTATION, LIMIT_RANGER_ANNOTATION
from webhook.api.kinds import build_type_meta
from webhook.api.meta import Manifest
from webhook.api.pod_templates import build_pod_from_manifest
from webhook.formatting import format_list, quote_text
from webhook.reports.doctor.context import UNKNOWN_CONFIG_SUMMARY, CheckContext, CheckResult
from webhook.reports.live.dry_run import dry_run_create
from webhook.reports.live.pod_diff import get_applied_rules

_PROBE_NAME = "podwright-doctor"
# Podwright warns about this value under every config and in every mode, and no other component uses the finding's id.
_WARNING_TRIGGER_FIELDS = {"resources": {"requests": {"memory": "400m"}}}


async def check_webhook(context: CheckContext, check: CheckResult) -> str:
    namespace = context.test_namespace or _find_non_exempt_namespace(context)
    if namespace is None or context.resolve_policy(namespace).exempt:
        check.add_warning("doctor/unproved", "there is no namespace to test in that is not exempt", "Name one with -n.")
        return "not tested"
    bare_pod = _build_probe_pod(namespace, **_WARNING_TRIGGER_FIELDS)
    del bare_pod["metadata"]["ownerReferences"]
    for endpoint, manifest in (
        ("/mutate", bare_pod),
        ("/validate", _build_probe_deployment(namespace, **_WARNING_TRIGGER_FIELDS)),
    ):
        dry_run = await dry_run_create(context.client, manifest)
        if any(MILLI_BYTES_ID in warning for warning in dry_run.warnings):
            continue
        description = f"a dry run of a {manifest['kind']} in namespace {quote_text(namespace)}"
        if dry_run.pod or "podwright.dev" in dry_run.message:
            remediation = (
                "Fix the checks above. If they pass, check whether a firewall blocks the API server from the pods."
            )
            check.add_error(
                "doctor/no-answer",
                f"{endpoint} did not respond to {description}. {dry_run.message}".strip(". "),
                remediation,
            )
        else:
            message = f"{description} was denied without a response from {endpoint}: {dry_run.message}"
            check.add_error("doctor/unproved", message, "Name a namespace with -n in which you may create it.")
    if check.findings:
        return "inactive"
    mutation_summary = await _check_pod_mutation(context, check, namespace)
    return f"responds to dry runs in namespace {quote_text(namespace)}{mutation_summary}"


async def check_admission_plugins(context: CheckContext, check: CheckResult) -> str:
    if not context.state.is_config_known:
        return UNKNOWN_CONFIG_SUMMARY
    plugin_states = {
        "Priority": await _is_priority_plugin_enabled(context),
        "LimitRanger": await _is_limit_ranger_enabled(context),
    }
    disabled_plugins = [name for name, enabled in plugin_states.items() if enabled is False]
    if disabled_plugins and not context.resolver.replaces_plugins:
        message = (
            f"the API server runs without {' and '.join(disabled_plugins)}, and standIn is off, "
            "so its checks are not enforced"
        )
        remediation = "Set standIn: true and apply the manifests for that config, or enable the plugin."
        check.add_error("doctor/plugin-disabled", message, remediation)
    elif context.resolver.replaces_plugins and plugin_states["Priority"] and not disabled_plugins:
        message = "standIn is on, but no disabled plugin was found, so an outage of Podwright blocks pods for no gain"
        check.add_warning(
            "doctor/needless-stand-in", message, "Set standIn: false, and apply the manifests for that config."
        )
    if "Priority" in disabled_plugins and context.snapshot.serves_pod_groups:
        message = (
            "the API server serves PodGroups without the Priority plugin, and standIn does not resolve their priority, "
            "so a gang whose pods have a class stays Pending"
        )
        remediation = "Enable the plugin, or set spec.priority on each PodGroup to the value of its pods' class."
        check.add_warning("doctor/pod-group-priority", message, remediation)
    state_labels = {True: "enabled", False: "disabled", None: "not testable here"}
    return ", ".join(f"{name} {state_labels[enabled]}" for name, enabled in plugin_states.items())


def _find_non_exempt_namespace(context: CheckContext) -> str | None:
    names = sorted(context.snapshot.namespaces, key=lambda name: (name != "default", name.startswith("kube-"), name))
    return next((name for name in names if not context.resolve_policy(name).exempt), None)


async def _check_pod_mutation(context: CheckContext, check: CheckResult, namespace: str) -> str:
    """Compare the rules applied to a probe pod with the prediction. Return a suffix for the check's summary."""
    expected_pod = _build_probe_pod(namespace)
    admitted_pod = (await dry_run_create(context.client, expected_pod)).pod
    if admitted_pod is None or not context.state.is_config_known:
        return ""
    expected_pod = predict_admission(expected_pod, context.snapshot, context.resolver).pod
    # Whether a default needs repair can depend on the API server's random choice among LimitRanges.
    expected_rules, actual_rules = (get_applied_rules(pod) - {"limits"} for pod in (expected_pod, admitted_pod))
    if expected_rules != actual_rules:
        message = (
            f"by this config, the rules that change a test pod are: {format_list(sorted(expected_rules)) or 'none'}; "
            f"the server applied: {format_list(sorted(actual_rules)) or 'none'}"
        )
        check.add_error(
            "doctor/other-config", message, "See the log for a stale cache, or a config given with --config."
        )
    applied = admitted_pod["metadata"].get("annotations", {}).get(APPLIED_ANNOTATION)
    return f", and changed a pod ({applied})" if applied else ""


async def _is_priority_plugin_enabled(context: CheckContext) -> bool | None:
    """Probe in the install namespace, where Podwright denies nothing. Return None if the result is inconclusive."""
    pod = _build_probe_pod(context.install_namespace)
    pod["spec"]["priorityClassName"] = f"{_PROBE_NAME}-no-such-class"
    dry_run = await dry_run_create(context.client, pod)
    return False if dry_run.pod else "no PriorityClass with name" in dry_run.message or None


async def _is_limit_ranger_enabled(context: CheckContext) -> bool | None:
    """Look for LimitRanger's annotation, which Podwright never sets. Return None if no default can be probed."""
    namespaces = sorted(
        name for name, limits in (context.snapshot.limit_ranges or {}).items() if limits.effective_defaults
    )
    for namespace in namespaces[:5]:
        if admitted_pod := (await dry_run_create(context.client, _build_probe_pod(namespace))).pod:
            return LIMIT_RANGER_ANNOTATION in admitted_pod["metadata"].get("annotations", {})
    return None


def _build_probe_pod(namespace: str, **container_fields: Any) -> Manifest:
    return build_pod_from_manifest(_build_probe_deployment(namespace, **container_fields), namespace)


def _build_probe_deployment(namespace: str, **container_fields: Any) -> Manifest:
    """Return a Deployment that satisfies the `restricted` Pod Security Standard."""
    security_context = {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "runAsNonRoot": True,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    containers = [
        {"name": "test", "image": "registry.k8s.io/pause:3.10", "securityContext": security_context, **container_fields}
    ]
    template = {"metadata": {"labels": {"app": _PROBE_NAME}}, "spec": {"containers": containers}}
    return {
        **build_type_meta("Deployment"),
        "metadata": {"name": _PROBE_NAME, "namespace": namespace},
        "spec": {"selector": {"matchLabels": {"app": _PROBE_NAME}}, "template": template},
    }
