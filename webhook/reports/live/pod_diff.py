"""Extracts a pod's scheduling fields as text, and compares those of two pods."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from webhook.api.annotations import parse_applied_annotation
from webhook.api.limit_range import NamespaceLimitRanges
from webhook.api.meta import Manifest
from webhook.api.quantity import describe_quantity, parse_millis
from webhook.api.resources import RESOURCE_FIELDS, ResourceField, to_singular
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.formatting import quote_text

REQUIRED_AFFINITY_KEY = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED_AFFINITY_KEY = "preferredDuringSchedulingIgnoredDuringExecution"
NODE_AFFINITY_FIELD_NAME = "required node affinity"
_TOPOLOGY_KEY_SHORT_NAMES = {ZONE_LABEL: "zone", HOSTNAME_LABEL: "hostname"}


class PodField(NamedTuple):
    rule: str  # The rule that can set this field, or an empty string.
    name: str
    container: str = ""
    default_key: tuple[ResourceField, str] | None = None  # The key of the LimitRange default that can set it.

    def __str__(self) -> str:
        return f"{self.name} of container {quote_text(self.container)}" if self.container else self.name


PodFieldValues = dict[PodField, str]


class PodFieldDiff(NamedTuple):
    field: PodField
    before: str | None
    after: str | None

    def __str__(self) -> str:
        if not self.before and not self.after:
            return f"{self.field} {'added' if self.before is None else 'removed'}"
        return f"{self.field} from {self.before or 'none'} to {self.after or 'none'}"

    def strip_container_name(self) -> "PodFieldDiff":
        return self._replace(field=self.field._replace(container=""))


def extract_scheduling_fields(pod: Manifest) -> PodFieldValues:
    """Return the scheduling fields of `pod`.

    Values that differ between replicas are omitted: host IPs, node pins, the injected preferred node affinity, and
    the selectors of topology spread constraints.
    """
    spec = pod["spec"]
    class_name, priority = spec.get("priorityClassName") or "no class", spec.get("priority", 0)
    preemption_suffix = ", never preempts" if spec.get("preemptionPolicy") == "Never" else ""
    fields = {PodField("priority", "priority"): f"{class_name} ({priority}{preemption_suffix})"}
    for container in (spec, *spec.get("containers", ()), *spec.get("initContainers", ())):
        name = "" if container is spec else container.get("name", "")
        for resource_field in RESOURCE_FIELDS:
            for resource, quantity in container.get("resources", {}).get(resource_field, {}).items():
                label = f"{'' if name else 'pod-level '}{resource} {to_singular(resource_field)}"
                fields[PodField("limits", label, name, (resource_field, resource))] = describe_quantity(
                    resource, parse_millis(quantity)
                )
    has_claims = any("persistentVolumeClaim" in volume for volume in spec.get("volumes", ()))
    for constraint in spec.get("topologySpreadConstraints", ()):
        # A hard constraint becomes soft once the pod's claim is bound, which is not drift.
        name = describe_spread_constraint(
            constraint | {"whenUnsatisfiable": "ScheduleAnyway"} if has_claims else constraint
        )
        fields[PodField("spread", name)] = f"maxSkew {constraint.get('maxSkew')}"
    for toleration in spec.get("tolerations", ()):
        fields[PodField("dedicated", describe_toleration(toleration))] = ""
    for key, value in spec.get("nodeSelector", {}).items():
        fields[PodField("", f"node selector {key}={value}")] = ""
    return fields | dict(
        _extract_affinity_fields(spec.get("affinity", {}), has_injected_preference="steer" in get_applied_rules(pod))
    )


def diff_pod_fields(before: PodFieldValues, after: PodFieldValues, limits: NamespaceLimitRanges) -> list[PodFieldDiff]:
    """Return the fields that differ, except where both values are candidate defaults in `limits`."""
    diffs = (PodFieldDiff(key, before.get(key), after.get(key)) for key in before | after)
    return [diff for diff in diffs if diff.before != diff.after and not _is_nondeterministic_default(diff, limits)]


def get_applied_rules(pod: Manifest) -> set[str]:
    """Return the names of the rules in the pod's `podwright.dev/applied` annotation."""
    return {rule for rule, _ in parse_applied_annotation(pod["metadata"].get("annotations", {}))}


def describe_spread_constraint(constraint: Manifest) -> str:
    strictness = "hard" if constraint.get("whenUnsatisfiable") == "DoNotSchedule" else "soft"
    key = str(constraint.get("topologyKey"))
    return f"{strictness} spread over {_TOPOLOGY_KEY_SHORT_NAMES.get(key, key)}"


def describe_toleration(toleration: Manifest) -> str:
    value, effect = toleration.get("value"), toleration.get("effect")
    comparison = {"Gt": ">", "Lt": "<"}.get(toleration.get("operator", ""), "=") + str(value) if value else ""
    return f"toleration of {toleration.get('key') or 'every taint'}{comparison}{f':{effect}' if effect else ''}"


def format_node_selector_terms(terms: list[Manifest]) -> str:
    """Format the matchExpressions of `terms`, and ignore their matchFields."""
    alternatives = (
        " and ".join(
            " ".join(filter(None, (expression["key"], expression["operator"], ",".join(expression.get("values", ())))))
            for expression in term.get("matchExpressions", ())
        )
        for term in terms
    )
    return " or ".join(dict.fromkeys(filter(None, alternatives)))


def iter_pod_affinity_terms(affinity: Manifest) -> Iterator[tuple[str, Manifest]]:
    """Yield each pod affinity and anti-affinity term, with a description such as "required pod affinity"."""
    for key, name in (("podAffinity", "pod affinity"), ("podAntiAffinity", "pod anti-affinity")):
        for term in affinity.get(key, {}).get(REQUIRED_AFFINITY_KEY, ()):
            yield f"required {name}", term
        for weighted_term in affinity.get(key, {}).get(PREFERRED_AFFINITY_KEY, ()):
            yield f"preferred {name}", weighted_term.get("podAffinityTerm", {})


def list_declared_expressions(term: Manifest) -> list[Manifest]:
    """Return the selector's expressions, except those that the API server merged in from (mis)matchLabelKeys."""
    merged = {
        *((key, "In") for key in term.get("matchLabelKeys", ())),
        *((key, "NotIn") for key in term.get("mismatchLabelKeys", ())),
    }
    expressions = term.get("labelSelector", {}).get("matchExpressions", ())
    return [expression for expression in expressions if (expression["key"], expression["operator"]) not in merged]


def _extract_affinity_fields(affinity: Manifest, *, has_injected_preference: bool) -> Iterator[tuple[PodField, str]]:
    node_affinity = affinity.get("nodeAffinity", {})
    if required := format_node_selector_terms(
        node_affinity.get(REQUIRED_AFFINITY_KEY, {}).get("nodeSelectorTerms", [])
    ):
        yield PodField("dedicated", NODE_AFFINITY_FIELD_NAME), f"({required})"
    for weighted_term in node_affinity.get(PREFERRED_AFFINITY_KEY, ())[: -1 if has_injected_preference else None]:
        yield (
            PodField("", f"preference for ({format_node_selector_terms([weighted_term.get('preference', {})])})"),
            f"weight {weighted_term.get('weight')}",
        )
    for name, term in iter_pod_affinity_terms(affinity):
        labels = term.get("labelSelector", {}).get("matchLabels", {})
        expressions = format_node_selector_terms([{"matchExpressions": list_declared_expressions(term)}])
        selector = " ".join(filter(None, (json.dumps(labels, sort_keys=True) if labels else "", expressions)))
        yield PodField("", f"{name} over {term.get('topologyKey')} to ({selector})"), ""


def _is_nondeterministic_default(diff: PodFieldDiff, limits: NamespaceLimitRanges) -> bool:
    """Return True if both values are candidate defaults, of which the API server picks one for each pod."""
    default_key = diff.field.default_key
    candidates = limits.candidate_defaults.get(default_key, ()) if default_key else ()
    return {diff.before, diff.after} <= {describe_quantity(default.resource, default.amount) for default in candidates}
