"""Checks that Podwright's objects exist and match the config."""

from webhook.api.meta import Manifest, ObjectRef
from webhook.api.selectors import format_label_selector
from webhook.cluster.access_review import find_missing_permissions
from webhook.cluster.queries import fetch_by_ref
from webhook.formatting import format_list, quote_text
from webhook.install.admission_policy import (
    ADMISSION_POLICY_KINDS,
    ADMISSION_POLICY_NAME,
    build_admission_policy_objects,
)
from webhook.install.deployment import SERVER_POD_LABELS
from webhook.install.names import APP_NAME, WEBHOOK_CONFIGURATION_NAMES
from webhook.install.rbac import SERVER_PERMISSIONS
from webhook.install.webhook_configurations import build_webhook_configurations, make_service_client_config_factory
from webhook.reports.doctor.context import REAPPLY_REMEDIATION, UNKNOWN_CONFIG_SUMMARY, CheckContext, CheckResult

_OUT_OF_CLUSTER_SUMMARY = "not checked, since the server runs outside the cluster"
# Selectors and timeouts are not compared, because administrators may restrict them.
_COMPARED_WEBHOOK_FIELDS = ("rules", "failurePolicy", "sideEffects", "reinvocationPolicy")


async def check_webhook_configurations(context: CheckContext, check: CheckResult) -> str:
    for desired in build_webhook_configurations(
        make_service_client_config_factory(context.install_namespace, ""), context.install_namespace, context.features
    ):
        kind = desired["kind"]
        title = f"{kind} {WEBHOOK_CONFIGURATION_NAMES[kind]}"
        if kind not in context.webhook_configurations:
            check.add_error(
                "doctor/not-registered",
                f"there is no {title}, so the API server makes no such calls",
                REAPPLY_REMEDIATION,
            )
        elif context.state.is_config_known and (
            differences := _diff_webhook_entries(desired, context.webhook_configurations[kind])
        ):
            message = f"{title} does not match the config: {format_list(differences)}"
            check.add_error("doctor/registration-differs", message, REAPPLY_REMEDIATION)
    service_namespaces = {config["service"]["namespace"] for config in context.client_configs if "service" in config}
    for namespace in sorted(service_namespaces - {context.install_namespace}):
        message = (
            f"the API server calls a Service in namespace {quote_text(namespace)}, "
            f"not in {quote_text(context.install_namespace)}"
        )
        check.add_error("doctor/other-namespace", message, f"Run `podwright doctor --install-namespace {namespace}`.")
    return f"{len(context.webhook_configurations)} of {len(WEBHOOK_CONFIGURATION_NAMES)} webhook configurations"


async def check_replicas(context: CheckContext, check: CheckResult) -> str:
    if context.is_out_of_cluster:
        return _OUT_OF_CLUSTER_SUMMARY
    if context.deployment is None:
        check.add_error(
            "doctor/no-replicas", f"there is no Deployment {context.install_namespace}/{APP_NAME}", REAPPLY_REMEDIATION
        )
        return "none"
    pods = await fetch_by_ref(
        context.client,
        ObjectRef("Pod", context.install_namespace, format_label_selector({"matchLabels": SERVER_POD_LABELS})),
    )
    node_names = [pod.node for pod in pods if pod.ready and not pod.deleting]
    desired_count, kubectl = context.deployment["spec"]["replicas"], f"kubectl -n {context.install_namespace}"
    scale_hint = f"Run `{kubectl} scale deployment {APP_NAME} --replicas=2`."
    inspect_hint = f"Run `{kubectl} describe pods` and `{kubectl} logs deployment/{APP_NAME}` for the cause."
    if not node_names:
        check.add_error("doctor/no-replicas", "no replica is ready", inspect_hint if desired_count else scale_hint)
    elif len(node_names) < max(desired_count, 2):
        message = (
            f"{len(node_names)} of {desired_count} replicas are ready; "
            "with fewer than two, a restart leaves new pods unmutated"
        )
        check.add_warning(
            "doctor/few-replicas", message, inspect_hint if len(node_names) < desired_count else scale_hint
        )
    elif len(set(node_names)) == 1 and len(context.snapshot.nodes) > 1:
        remediation = f"Run `{kubectl} rollout restart deployment {APP_NAME}` once a second node is available."
        check.add_warning("doctor/one-node", f"all replicas run on node {node_names[0]}", remediation)
    return f"{len(node_names)} of {desired_count} ready"


async def check_permissions(context: CheckContext, check: CheckResult) -> str:
    if context.is_out_of_cluster:
        return _OUT_OF_CLUSTER_SUMMARY
    namespace, features = context.install_namespace, context.features
    subject = {
        "user": f"system:serviceaccount:{namespace}:{APP_NAME}",
        "groups": ["system:serviceaccounts", f"system:serviceaccounts:{namespace}", "system:authenticated"],
    }
    required = [
        permission for permission in SERVER_PERMISSIONS if not permission.feature or permission.feature in features
    ]
    rules = [permission.to_scoped_rule(namespace) for permission in required]
    missing = await find_missing_permissions(context.client, rules, subject=subject)
    if missing:
        check.add_error(
            "doctor/rights-missing", f"the service account may not {'; '.join(missing)}", REAPPLY_REMEDIATION
        )
    return f"{len(required) - len(missing)} of the {len(required)} that the config needs"


async def check_admission_policy(context: CheckContext, check: CheckResult) -> str:
    if not context.state.is_config_known:
        return UNKNOWN_CONFIG_SUMMARY
    desired = build_admission_policy_objects(context.resolver, context.priority_classes)
    actual = [await context.client.get(kind, ADMISSION_POLICY_NAME) for kind in ADMISSION_POLICY_KINDS]
    remediation = "The replica that holds the Lease reconciles it; fix the checks above, or see that replica's log."
    if desired and not all(actual):
        message = (
            f"the config restricts pods, but there is no {ADMISSION_POLICY_NAME} with its binding, so nothing is denied"
        )
        check.add_error("doctor/guard-missing", message, remediation)
        return "missing"
    if list_cel_expressions(actual[0]) != list_cel_expressions(desired[0] if desired else None):
        check.add_error(
            "doctor/guard-outdated", f"{ADMISSION_POLICY_NAME} enforces another config than this one", remediation
        )
        return "outdated"
    return "active" if desired else "none needed, since nothing is restricted"


def _diff_webhook_entries(desired: Manifest, actual: Manifest) -> list[str]:
    desired_entries, actual_entries = (
        {entry["name"]: entry for entry in configuration.get("webhooks", ())} for configuration in (desired, actual)
    )
    return [
        *(f"{name} is missing" for name in desired_entries if name not in actual_entries),
        *(f"{name} is unexpected" for name in actual_entries if name not in desired_entries),
        *(
            f"{field} of {name} differs"
            for name in sorted(desired_entries.keys() & actual_entries.keys())
            for field in _COMPARED_WEBHOOK_FIELDS
            if desired_entries[name].get(field) != actual_entries[name].get(field)
        ),
    ]


def list_cel_expressions(admission_policy: Manifest | None) -> list[str]:
    spec = admission_policy["spec"] if admission_policy else {}
    return [
        entry["expression"] for key in ("matchConditions", "variables", "validations") for entry in spec.get(key, ())
    ]
