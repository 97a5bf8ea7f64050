"""The `limits` report: the combined effect of a namespace's LimitRanges and the config's `limits.defaults`."""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from typing import Literal

from msgspec import Struct

from webhook.admission.checks.limit_ranges import find_conflicts
from webhook.admission.checks.pod import MILLI_BYTES_ID, format_mebibytes_hint
from webhook.admission.prediction import predict_admission
from webhook.admission.snapshot import Snapshot
from webhook.api.json_pointer import split_pointer
from webhook.api.limit_range import LimitRange, NamespaceLimitRanges, ResourceConstraint, ResourceDefault
from webhook.api.pod_templates import build_pod_from_manifest
from webhook.api.quantity import describe_quantity, parse_millis
from webhook.api.resources import RESOURCE_FIELDS, is_milli_bytes
from webhook.formatting import escape_control_characters, format_list, quote_text
from webhook.policy.resolver import PolicyResolver
from webhook.reports.files.findings import locate_finding
from webhook.reports.files.inputs import ManifestInputs
from webhook.reports.model import ReportFinding
from webhook.reports.state import ClusterState

ImpliedByField = Literal["max", "min", "default"]
_BARE_POD = {"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [{"name": "app"}]}}


class SourcedValue(Struct, rename="camel", omit_defaults=True):
    value: str
    source: str
    # For a default that the LimitRange does not declare: the field that the API server derives it from.
    implied_by: ImpliedByField | None = None
    # True if `source` is a config key, and False if it is a LimitRange.
    from_config: bool = False


class EffectiveBounds(Struct, rename="camel"):
    """The strictest constraints on one resource."""

    resource: str
    min: SourcedValue | None
    max: SourcedValue | None
    max_limit_request_ratio: SourcedValue | None


class EffectiveDefaults(Struct):
    """The defaults of one resource. Of several values, the API server picks one at random for each pod."""

    resource: str
    request: list[SourcedValue]
    limit: list[SourcedValue]


class NamespaceLimits(Struct, rename="camel"):
    namespace: str
    limit_ranges: list[str]
    container: list[EffectiveBounds]
    pod: list[EffectiveBounds]
    claim: list[EffectiveBounds]
    defaults: list[EffectiveDefaults]
    findings: list[ReportFinding]


class LimitsReport(Struct):
    results: list[NamespaceLimits]
    findings: list[ReportFinding]
    notes: list[str]

    def list_all_findings(self) -> list[ReportFinding]:
        return self.findings + [finding for result in self.results for finding in result.findings]


def build_limits_report(cluster_state: ClusterState, namespaces: list[str] | None) -> LimitsReport:
    """Report on `namespaces` of a live cluster, or if None, on every namespace that has limits."""
    names = namespaces or _collect_namespaces(cluster_state.snapshot)
    return _build_report(cluster_state, names, {}, include_empty=bool(namespaces))


def build_limits_report_from_files(
    cluster_state: ClusterState, inputs: ManifestInputs, default_namespace: str
) -> LimitsReport:
    """Report on every namespace that has limits. `cluster_state` must have been loaded from `inputs`."""
    unstored_names: dict[str, set[str]] = defaultdict(set)
    for _, state_object in inputs.state_objects:
        if isinstance(state_object, LimitRange) and not state_object.metadata.resource_version:
            unstored_names[state_object.metadata.namespace].add(state_object.metadata.name)
    namespaces = {default_namespace, *_collect_namespaces(cluster_state.snapshot)}
    cluster_state.notes += inputs.notes
    return _build_report(cluster_state, namespaces, unstored_names, include_empty=False)


def _collect_namespaces(snapshot: Snapshot) -> set[str]:
    return {*(snapshot.limit_ranges or ()), *snapshot.namespaces}


def _build_report(
    cluster_state: ClusterState,
    namespaces: Collection[str],
    unstored_names: Mapping[str, set[str]],
    *,
    include_empty: bool,
) -> LimitsReport:
    """Build the report. `unstored_names` lists, by namespace, the LimitRanges that no API server has defaulted."""
    snapshot, resolver = cluster_state.snapshot, cluster_state.build_resolver()
    results, observed_namespaces = [], []
    for namespace in sorted(namespaces):
        result = _build_namespace_limits(namespace, snapshot, resolver, unstored_names.get(namespace, ()))
        if include_empty or result.limit_ranges or result.defaults:
            results.append(result)
        policy = resolver.get_policy(namespace, snapshot.namespaces)
        if policy.observe and policy.resource_defaults:
            observed_namespaces.append(namespace)
    notes = list(cluster_state.notes)
    if observed_namespaces:
        note = f"The mode is observe in {format_list(observed_namespaces)}, so limits.defaults is not applied there."
        notes.append(escape_control_characters(note))
    if settings := _list_pod_override_settings(namespaces, snapshot, resolver):
        notes.append(
            f"The defaults are those of a pod without labels; {format_list(settings)} applies by podSelector. "
            "podwright check shows what a given pod gets."
        )
    return LimitsReport(results, cluster_state.findings, notes)


def _list_pod_override_settings(namespaces: Iterable[str], snapshot: Snapshot, resolver: PolicyResolver) -> list[str]:
    """Return the paths of `limits.defaults` in the overrides with a `podSelector` that cover one of `namespaces`."""
    override_sets = {resolver.get_policy(namespace, snapshot.namespaces).pod_overrides for namespace in namespaces}
    return [
        policy.override_paths["limits.defaults"]
        for index, policy in enumerate(resolver.override_policies)
        if "limits.defaults" in policy.override_paths and any(overrides >> index & 1 for overrides in override_sets)
    ]


def _build_namespace_limits(
    namespace: str, snapshot: Snapshot, resolver: PolicyResolver, unstored_names: Container[str] = ()
) -> NamespaceLimits:
    limits = snapshot.get_limit_ranges(namespace)
    limit_range_defaults = {
        key: _deduplicate_defaults(limits, candidates, unstored_names)
        for key, candidates in limits.candidate_defaults.items()
    }
    config_defaults = _compute_config_defaults(namespace, snapshot, resolver)
    defaults = [
        EffectiveDefaults(
            resource,
            *(
                limit_range_defaults.get((resource_field, resource))
                or config_defaults.get((resource_field, resource), [])
                for resource_field in RESOURCE_FIELDS
            ),
        )
        for resource in sorted({resource for _, resource in (*limit_range_defaults, *config_defaults)})
    ]
    return NamespaceLimits(
        namespace,
        limit_ranges=list(limits.ranges),
        container=_compute_effective_bounds(limits.container_constraints),
        pod=_compute_effective_bounds(limits.pod_constraints),
        claim=_compute_effective_bounds(limits.volume_claim_constraints),
        defaults=defaults,
        findings=[finding for finding, _ in check_limit_ranges(namespace, limits)],
    )


def check_limit_ranges(namespace: str, limits: NamespaceLimitRanges) -> Iterator[tuple[ReportFinding, set[str]]]:
    """Yield each finding about `limits`, with the names of the LimitRanges that cause it."""
    for conflict, sources in find_conflicts(limits):
        yield ReportFinding.from_admission(conflict, namespace=namespace), sources
    for name, limit_range in limits.ranges.items():
        for resource, text in _find_milli_byte_quantities(limit_range):
            message = f"LimitRange {quote_text(name)}: {resource} {format_mebibytes_hint(text)}"
            yield ReportFinding(MILLI_BYTES_ID, "warning", message, namespace=namespace), {name}


def check_input_limit_ranges(inputs: ManifestInputs, snapshot: Snapshot) -> list[ReportFinding]:
    """Return the findings that involve a LimitRange in `inputs`, each located at that LimitRange."""
    documents = {
        (state_object.metadata.namespace, state_object.metadata.name): document
        for document, state_object in inputs.state_objects
        if isinstance(state_object, LimitRange)
    }
    findings = []
    for namespace in dict.fromkeys(namespace for namespace, _ in documents):
        for finding, sources in check_limit_ranges(namespace, snapshot.get_limit_ranges(namespace)):
            if input_names := [name for name in sources if (namespace, name) in documents]:
                findings.append(locate_finding(finding, documents[namespace, max(input_names)], "/spec/limits"))
    return findings


def _compute_config_defaults(
    namespace: str, snapshot: Snapshot, resolver: PolicyResolver
) -> dict[tuple[str, str], list[SourcedValue]]:
    """Return the values that `limits.defaults` sets, by resource field and resource.

    They come from a prediction, so that the limits rule decides when a LimitRange takes precedence.
    """
    values = {}
    for change in predict_admission(build_pod_from_manifest(_BARE_POD, namespace), snapshot, resolver).decision.changes:
        if change.reason.source.endswith("limits.defaults") and not change.reason.source.startswith("LimitRange/"):
            *_, resource_field, resource = split_pointer(change.path)
            values[resource_field, resource] = [SourcedValue(change.value, change.reason.source, from_config=True)]
    return values


def _find_milli_byte_quantities(limit_range: LimitRange) -> dict[tuple[str, str], None]:
    return {
        (resource, text): None
        for item in limit_range.spec.limits or ()
        for resource_list in (item.min, item.max, item.default, item.default_request)
        for resource, raw_quantity in resource_list.items()
        if is_milli_bytes(resource, text := str(raw_quantity))
    }


def _compute_effective_bounds(constraints: list[ResourceConstraint]) -> list[EffectiveBounds]:
    constraints_by_resource: dict[str, list[ResourceConstraint]] = {}
    for constraint in constraints:
        constraints_by_resource.setdefault(constraint.resource, []).append(constraint)
    bounds = []
    for resource, resource_constraints in sorted(constraints_by_resource.items()):
        minimum = min(
            ((-constraint.min, constraint.source) for constraint in resource_constraints if constraint.min is not None),
            default=None,
        )
        maximum = min(
            ((constraint.max, constraint.source) for constraint in resource_constraints if constraint.max is not None),
            default=None,
        )
        ratio = min(
            (
                (constraint.max_ratio, constraint.source)
                for constraint in resource_constraints
                if constraint.max_ratio is not None
            ),
            default=None,
        )
        bounds.append(
            EffectiveBounds(
                resource,
                SourcedValue(describe_quantity(resource, -minimum[0]), minimum[1]) if minimum else None,
                SourcedValue(describe_quantity(resource, maximum[0]), maximum[1]) if maximum else None,
                SourcedValue(f"{ratio[0] / 1000:.15g}", ratio[1]) if ratio else None,
            )
        )
    return bounds


def _deduplicate_defaults(
    limits: NamespaceLimitRanges, candidates: list[ResourceDefault], unstored_names: Container[str]
) -> list[SourcedValue]:
    defaults_by_amount: dict[int, ResourceDefault] = {}
    for candidate in candidates:
        defaults_by_amount.setdefault(candidate.amount, candidate)
    return [
        SourcedValue(
            default.quantity,
            default.source,
            _find_implying_field(
                limits.ranges[default.source], default, is_stored=default.source not in unstored_names
            ),
        )
        for default in defaults_by_amount.values()
    ]


def _find_implying_field(
    limit_range: LimitRange, default: ResourceDefault, *, is_stored: bool
) -> ImpliedByField | None:
    """Return the field that the API server derives `default` from, or None if `limit_range` declares it.

    `is_stored` means that an API server has already defaulted `limit_range`.
    """
    item = next(item for item in limit_range.spec.limits or () if item.type == "Container")
    minimum, maximum, limit, request = (
        parse_millis(str(resource_list[default.resource])) if default.resource in resource_list else None
        for resource_list in (item.min, item.max, item.default, item.default_request)
    )
    # A stored LimitRange contains the derived values, so a value equal to its source field counts as derived.
    if is_stored:
        request = None if request == (minimum if limit is None else limit) else request
        limit = None if limit == maximum else limit
    if default.resource_field == "limits":
        return "max" if limit is None else None
    if request is not None:
        return None
    return "default" if limit is not None else "max" if maximum is not None else "min"
