"""ResourceQuotas: which pods they apply to, and a pod's usage of them."""

from msgspec import field

from webhook.api.features import POD_LEVEL_QOS_FIX, POD_LEVEL_RESOURCES
from webhook.api.meta import ApiObject, PartialStruct
from webhook.api.pod import PodSpec
from webhook.api.quantity import RawQuantity, canonicalize_resource_lists, parse_millis
from webhook.api.resources import ResourceField, compute_effective_resources
from webhook.api.selectors import satisfies_requirement

_COMPUTE_RESOURCES = ("cpu", "memory")


class QuotaScope(PartialStruct):
    scope_name: str = ""
    operator: str = ""
    values: tuple[str, ...] = ()

    def matches_pod(self, spec: PodSpec, minor_version: int) -> bool:
        match self.scope_name:
            case "BestEffort" | "NotBestEffort":
                return _is_best_effort(spec, minor_version) == (self.scope_name == "BestEffort")
            case "Terminating" | "NotTerminating":
                return (spec.active_deadline_seconds is not None) == (self.scope_name == "Terminating")
            case "PriorityClass":
                return satisfies_requirement(spec.priority_class_name or None, self.operator, self.values)
            case "CrossNamespacePodAffinity":
                return _has_cross_namespace_affinity(spec)
        return False  # The other scopes are for volume claims.


class ScopeSelector(PartialStruct):
    match_expressions: tuple[QuotaScope, ...] = ()


class QuotaSpec(PartialStruct):
    hard: dict[str, RawQuantity] = {}
    scopes: tuple[str, ...] = ()
    scope_selector: ScopeSelector = field(default_factory=ScopeSelector)


class QuotaStatus(PartialStruct):
    hard: dict[str, RawQuantity] = {}
    used: dict[str, RawQuantity] = {}


class ResourceQuota(ApiObject):
    spec: QuotaSpec = field(default_factory=QuotaSpec)
    status: QuotaStatus = field(default_factory=QuotaStatus)

    def __post_init__(self) -> None:
        canonicalize_resource_lists(self.spec.hard, self.status.hard, self.status.used)

    def matches_pod(self, spec: PodSpec, minor_version: int) -> bool:
        return all(scope.matches_pod(spec, minor_version) for scope in self._list_scopes())

    def is_scoped_to_class(self, class_name: str) -> bool:
        class_scopes = [scope for scope in self._list_scopes() if scope.scope_name == "PriorityClass"]
        return bool(class_scopes) and all(
            satisfies_requirement(class_name, scope.operator, scope.values) for scope in class_scopes
        )

    def compute_pod_usage(self, spec: PodSpec) -> dict[str, int | None]:
        """Return the pod's usage of each hard limit; None where the quota requires a value that the pod omits."""
        return {name: _compute_usage(name, spec) for name, _ in self._list_hard_limits()}

    def fits_hard_limits(self, spec: PodSpec) -> bool:
        """Return True if the quota would admit the pod when its current usage is zero."""
        usage = self.compute_pod_usage(spec)
        return all(
            (pod_usage := usage[name]) is not None and pod_usage <= hard_limit
            for name, hard_limit in self._list_hard_limits()
        )

    def has_headroom_for(self, spec: PodSpec) -> bool:
        """Return True if the quota would admit the pod in addition to its current usage."""
        for name, hard_limit in self._list_hard_limits():
            pod_usage = _compute_usage(name, spec)
            if pod_usage is None or (self.status.hard and name not in self.status.used):
                return False
            if pod_usage and parse_millis(str(self.status.used.get(name, 0))) + pod_usage > hard_limit:
                return False
        return True

    def _list_scopes(self) -> list[QuotaScope]:
        return [*self.spec.scope_selector.match_expressions, *(QuotaScope(name, "Exists") for name in self.spec.scopes)]

    def _list_hard_limits(self) -> list[tuple[str, int]]:
        # The API server enforces `status.hard`, which the quota controller copies from `spec.hard`, so both apply.
        return [
            (name, parse_millis(str(hard_limit)))
            for name, hard_limit in (*self.spec.hard.items(), *self.status.hard.items())
        ]


def _compute_usage(quota_key: str, spec: PodSpec) -> int | None:
    if quota_key in ("pods", "count/pods"):
        return parse_millis("1")
    resource_field: ResourceField = "limits" if quota_key.startswith("limits.") else "requests"
    resource = quota_key.removeprefix(f"{resource_field}.")
    is_specified = _has_pod_level_resources(spec) or all(
        resource in getattr(container.resources, resource_field) for container in spec.list_all_containers()
    )
    if resource in _COMPUTE_RESOURCES and not is_specified:
        return None
    return compute_effective_resources(spec, resource_field).get(resource, 0)


def _has_pod_level_resources(spec: PodSpec) -> bool:
    return bool(spec.resources and (spec.resources.requests or spec.resources.limits))


def _is_best_effort(spec: PodSpec, minor_version: int) -> bool:
    """Return True if the pod has no cpu or memory request or limit. Pod-level resources take precedence."""
    requirements = [container.resources for container in spec.list_all_containers()]
    counts_if_empty = POD_LEVEL_RESOURCES.is_enabled(minor_version) and not POD_LEVEL_QOS_FIX.is_enabled(minor_version)
    if spec.resources and (counts_if_empty or _has_pod_level_resources(spec)):
        requirements = [spec.resources]
    quantities = (
        resource_list.get(resource, "0")
        for resources in requirements
        for resource_list in (resources.requests, resources.limits)
        for resource in _COMPUTE_RESOURCES
    )
    return not any(map(parse_millis, quantities))


def _has_cross_namespace_affinity(spec: PodSpec) -> bool:
    affinities = (spec.affinity.pod_affinity, spec.affinity.pod_anti_affinity) if spec.affinity else ()
    terms = (
        term
        for affinity in filter(None, affinities)
        for term in (*affinity.required, *(weighted.pod_affinity_term for weighted in affinity.preferred))
    )
    return any(term.namespaces or term.namespace_selector is not None for term in terms)
