"""Proposes `exemptNamespaces` and `infrastructureNamespaces`."""

from collections.abc import Iterable

from webhook.api.priority import SYSTEM_CLASSES
from webhook.api.selectors import compile_name_matcher
from webhook.reports.init.priority import collect_class_names
from webhook.reports.init.yaml_writer import format_commented_line, format_scalar, render_comment, render_section
from webhook.reports.live.workloads import LiveWorkload

# The list in docs/platforms.md, without the add-ons that users also install themselves.
_NAMESPACE_PATTERNS_BY_PLATFORM = {
    "EKS": ["amazon-guardduty", "amazon-network-flow-monitor"],
    "GKE": ["gke-gmp-system", "gke-managed-*", "gmp-system", "gmp-public"],
    "AKS": ["aks-command", "aks-istio-*", "app-routing-system"],
    "OpenShift": ["openshift", "openshift-*"],
}


def find_platform_namespaces(namespaces: Iterable[str]) -> dict[str, str]:
    """Return the rationale for each of `namespaces` that belongs to a managed platform.

    The result has exact names rather than patterns, since a tenant could create a namespace that matches a pattern.
    """
    matchers = {
        platform: compile_name_matcher(patterns) for platform, patterns in _NAMESPACE_PATTERNS_BY_PLATFORM.items()
    }
    return {
        name: f"matches the name of a system namespace of {platform}"
        for name in sorted(namespaces)
        for platform, matches in matchers.items()
        if matches(name)
    }


def find_infrastructure_namespaces(workloads: Iterable[LiveWorkload]) -> dict[str, str]:
    """Return the rationale for each namespace that uses a system class, or has a DaemonSet that tolerates all taints.

    The class is the preferred rationale, since the namespace must be listed to continue using it.
    """
    by_class, by_toleration = dict[str, str](), dict[str, str]()
    for workload in workloads:
        if system_classes := sorted(collect_class_names(workload) & SYSTEM_CLASSES.keys()):
            by_class.setdefault(workload.namespace, f"{workload.kind} {workload.name} uses {system_classes[0]}")
        elif workload.kind == "DaemonSet" and _tolerates_any_taint(workload):
            by_toleration.setdefault(workload.namespace, f"DaemonSet {workload.name} tolerates every taint")
    return dict(sorted((by_toleration | by_class).items()))


def render_namespace_list(key: str, description: str, rationale_by_namespace: dict[str, str]) -> list[str]:
    entries = [
        format_commented_line(f"- {format_scalar(name)}", rationale)
        for name, rationale in rationale_by_namespace.items()
    ]
    return [
        *render_comment(description),
        *(render_section(key, entries) if entries else [format_commented_line(f"{key}: []", "none was found")]),
    ]


def _tolerates_any_taint(workload: LiveWorkload) -> bool:
    tolerations = workload.build_next_pod()["spec"]["tolerations"]
    return any(
        not toleration.get("key") and toleration.get("effect", "NoSchedule") == "NoSchedule"
        for toleration in tolerations
    )
