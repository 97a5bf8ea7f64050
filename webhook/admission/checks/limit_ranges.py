"""Finds LimitRanges that the API server accepts but that contradict themselves or each other."""

from collections.abc import Iterator

from webhook.admission.decision import DeniedBy, Finding
from webhook.admission.rules.limits.messages import format_min_max_violation
from webhook.api.limit_range import NamespaceLimitRanges, ResourceConstraint, ResourceDefault
from webhook.api.quantity import describe_quantity
from webhook.api.resources import to_singular
from webhook.formatting import format_list, quote_text

# A warning and the names of the LimitRanges involved.
LimitRangeConflict = tuple[Finding, set[str]]


def find_conflicts(limit_ranges: NamespaceLimitRanges) -> list[LimitRangeConflict]:
    return [
        *_find_empty_ranges(limit_ranges),
        *_find_violating_defaults(limit_ranges),
        *_find_ambiguous_defaults(limit_ranges),
    ]


def _build_contradiction(message: str, *sources: str) -> LimitRangeConflict:
    return Finding("limitrange/contradiction", DeniedBy.NONE, message), set(sources)


def _find_empty_ranges(limit_ranges: NamespaceLimitRanges) -> Iterator[LimitRangeConflict]:
    """Yield a conflict for each maximum that is negative or below a minimum."""
    containers, pods, claims = (
        limit_ranges.container_constraints,
        limit_ranges.pod_constraints,
        limit_ranges.volume_claim_constraints,
    )
    for min_constraints, min_scope, max_constraints, max_scope in (
        (containers, "container", containers, "container"),
        (containers, "container", pods, "pod"),
        (pods, "pod", pods, "pod"),
        (claims, "claim", claims, "claim"),
    ):
        sorted_by_min = sorted(min_constraints, key=lambda constraint: constraint.min or 0)
        highest_minimums = {constraint.resource: constraint for constraint in sorted_by_min}
        for upper in max_constraints:
            resource, lower = upper.resource, highest_minimums.get(upper.resource)
            if upper.max is None:
                continue
            maximum = _format_bound(f"{max_scope} maximum", upper.max, upper)
            if upper.max < 0 and min_constraints is max_constraints:
                message = f"{resource}: {maximum} is negative, so no value is valid; raise it"
                yield _build_contradiction(message, upper.source)
            elif lower and lower.min is not None and lower.min > upper.max:
                minimum = _format_bound(f"{min_scope} minimum", lower.min, lower)
                message = f"{resource}: {minimum} is above {maximum}, so no value is valid; change one of them"
                yield _build_contradiction(message, lower.source, upper.source)


def _format_bound(bound_name: str, amount: int, constraint: ResourceConstraint) -> str:
    quantity = describe_quantity(constraint.resource, amount)
    return f"the {bound_name} {quantity} of LimitRange {quote_text(constraint.source)}"


def _find_violating_defaults(limit_ranges: NamespaceLimitRanges) -> Iterator[LimitRangeConflict]:
    """Yield the defaults that cause a single-container pod without requests or limits to be denied."""
    # Pod minimums are ignored: more containers can raise a pod's total to a minimum, but cannot lower it to a maximum.
    constraints = limit_ranges.container_constraints + [
        ResourceConstraint(constraint.source, constraint.resource, None, constraint.max, None)
        for constraint in limit_ranges.pod_constraints
    ]
    for resource in sorted(limit_ranges.defaulted_resources):
        reported = set()
        for request, limit in limit_ranges.list_default_pairs(resource):
            if limit and limit.source != request.source:
                continue
            for constraint in (candidate for candidate in constraints if candidate.resource == resource):
                for kind, resource_field in constraint.find_violations(request.amount, limit.amount if limit else None):
                    default = request if resource_field == "requests" else limit
                    if default and (default, constraint) not in reported:
                        reported.add((default, constraint))
                        yield _build_contradiction(
                            _format_default_violation(kind, constraint, default, request),
                            default.source,
                            constraint.source,
                        )


def _format_default_violation(
    kind: str, constraint: ResourceConstraint, default: ResourceDefault, default_request: ResourceDefault
) -> str:
    subject = (
        f"LimitRange {quote_text(default.source)}: default {default.resource} {to_singular(default.resource_field)}"
    )
    if kind != "ratio":
        return format_min_max_violation(kind, constraint, subject, default.quantity)[1]
    return (
        f"{subject} {default.quantity} with default request {default_request.quantity} violates the "
        f"maxLimitRequestRatio {(constraint.max_ratio or 0) / 1000:g} of LimitRange {quote_text(constraint.source)}; "
        "bring the defaults closer together"
    )


def _find_ambiguous_defaults(limit_ranges: NamespaceLimitRanges) -> Iterator[LimitRangeConflict]:
    for (resource_field, resource), candidates in limit_ranges.candidate_defaults.items():
        if len({default.amount for default in candidates}) > 1:
            choices = format_list(
                (f"{default.quantity} from {quote_text(default.source)}" for default in candidates), max_items=3
            )
            message = (
                f"the API server picks the default {resource} {to_singular(resource_field)} at random for each pod "
                f"({choices}); give these LimitRanges the same default, or merge them"
            )
            yield (
                Finding("limitrange/random-default", DeniedBy.NONE, message),
                {default.source for default in candidates},
            )
