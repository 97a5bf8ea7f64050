"""LimitRanges, and the constraints and defaults that they impose on a namespace."""

from collections.abc import Iterable
from functools import cached_property
from itertools import islice, product
from typing import Literal
from weakref import WeakValueDictionary

from msgspec import Struct, field, json

from webhook.api.meta import ApiObject, ObjectMeta, PartialStruct
from webhook.api.quantity import RawQuantity, canonicalize_resource_lists, parse_millis, round_up_to_units
from webhook.api.resources import RESOURCE_FIELDS, ResourceField

# Above this many thousandths, int64 would overflow and the API server compares whole units.
_MAX_PRECISE_AMOUNT = (2**63 - 1) // 1000 * 1000
# The maximum number of default request/limit pairs that are evaluated. Eight LimitRanges produce this many.
_MAX_DEFAULT_PAIRS = 64


class LimitRangeItem(PartialStruct):
    type: str = ""
    min: dict[str, RawQuantity] = {}
    max: dict[str, RawQuantity] = {}
    default: dict[str, RawQuantity] = {}
    default_request: dict[str, RawQuantity] = {}
    max_limit_request_ratio: dict[str, RawQuantity] = {}

    def __post_init__(self) -> None:
        canonicalize_resource_lists(
            self.min, self.max, self.default, self.default_request, self.max_limit_request_ratio
        )

    def compute_defaults(self, resource_field: ResourceField) -> dict[str, RawQuantity]:
        """Return the item's defaults after API defaulting.

        `default` falls back to `max`. `defaultRequest` falls back to the default limit, and then to `min`.
        """
        if self.type != "Container":
            return {}
        limits = self.max | self.default
        return limits if resource_field == "limits" else self.min | limits | self.default_request


class LimitRangeSpec(PartialStruct):
    limits: list[LimitRangeItem] | None = None


class LimitRange(ApiObject):
    spec: LimitRangeSpec = field(default_factory=LimitRangeSpec)


class ResourceDefault(Struct, frozen=True):
    """A default request or limit. `source` is the name of its LimitRange, and `amount` is in thousandths."""

    source: str
    resource_field: ResourceField
    resource: str
    quantity: str
    amount: int


ConstraintViolation = tuple[Literal["min", "max", "ratio"], ResourceField]


class ResourceConstraint(Struct, frozen=True):
    """The constraints of one LimitRange item on one resource, in thousandths."""

    source: str
    resource: str
    min: int | None
    max: int | None
    max_ratio: int | None

    def find_violations(self, request: int | None, limit: int | None) -> list[ConstraintViolation]:
        """Return each violated constraint with the violating resource field, exactly as LimitRanger evaluates it."""
        minimum, maximum = self.min, self.max
        if (request or 0) > _MAX_PRECISE_AMOUNT or (limit or 0) > _MAX_PRECISE_AMOUNT:
            request, limit, minimum, maximum = (
                None if amount is None else round_up_to_units(amount) for amount in (request, limit, minimum, maximum)
            )
        violations: list[ConstraintViolation] = []
        if minimum is not None:
            if request is None or request < minimum:
                violations.append(("min", "requests"))
            elif limit is not None and limit < minimum:
                violations.append(("min", "limits"))
        if maximum is not None:
            if limit is None or limit > maximum:
                violations.append(("max", "limits"))
            elif request is not None and request > maximum:
                violations.append(("max", "requests"))
        if self.max_ratio is not None:
            if not request:
                violations.append(("ratio", "requests"))
            # Floating point matches the API server, which denies a ratio of exactly 2.007 when the maximum is 2.007.
            elif not limit or float(limit) / float(request) * 1000 > float(self.max_ratio):
                violations.append(("ratio", "limits"))
        return violations


class NamespaceLimitRanges:
    """The LimitRanges of one namespace. Instances are immutable, so derived values are cached."""

    def __init__(self, ranges: dict[str, LimitRange]) -> None:
        self.ranges = ranges

    @staticmethod
    def from_ranges(ranges: Iterable[LimitRange]) -> "NamespaceLimitRanges":
        """Return an interned instance, since most clusters repeat the same few LimitRanges in every namespace."""
        specs_by_name = sorted({limit_range.metadata.name: limit_range.spec for limit_range in ranges}.items())
        namespace_ranges = NamespaceLimitRanges(
            {name: LimitRange(ObjectMeta(name), spec) for name, spec in specs_by_name}
        )
        return _INTERNED_LIMIT_RANGES.setdefault(json.encode(specs_by_name), namespace_ranges)

    def with_range(self, limit_range: LimitRange) -> "NamespaceLimitRanges":
        return NamespaceLimitRanges.from_ranges([*self.ranges.values(), limit_range])

    def with_range_removed(self, name: str) -> "NamespaceLimitRanges":
        return NamespaceLimitRanges.from_ranges(
            limit_range for limit_range in self.ranges.values() if limit_range.metadata.name != name
        )

    def list_items(self, item_type: str) -> list[tuple[str, LimitRangeItem]]:
        return [
            (name, item)
            for name, limit_range in self.ranges.items()
            for item in limit_range.spec.limits or ()
            if item.type == item_type
        ]

    @cached_property
    def container_constraints(self) -> list[ResourceConstraint]:
        return self._build_constraints("Container")

    @cached_property
    def pod_constraints(self) -> list[ResourceConstraint]:
        return self._build_constraints("Pod")

    @cached_property
    def volume_claim_constraints(self) -> list[ResourceConstraint]:
        return self._build_constraints("PersistentVolumeClaim")

    @cached_property
    def candidate_defaults(self) -> dict[tuple[ResourceField, str], list[ResourceDefault]]:
        """All defaults by resource field and resource, sorted by LimitRange name. LimitRanger picks one at random."""
        candidates: dict[tuple[ResourceField, str], list[ResourceDefault]] = {}
        for (name, item), resource_field in product(self.list_items("Container"), RESOURCE_FIELDS):
            for resource, raw_quantity in item.compute_defaults(resource_field).items():
                text = str(raw_quantity)
                candidates.setdefault((resource_field, resource), []).append(
                    ResourceDefault(name, resource_field, resource, text, parse_millis(text))
                )
        return candidates

    @cached_property
    def defaulted_resources(self) -> frozenset[str]:
        return frozenset(resource for _, resource in self.candidate_defaults)

    @cached_property
    def effective_defaults(self) -> list[ResourceDefault]:
        """The defaults of a container without resources: per resource, the first valid pair, or else the first pair."""
        defaults: list[ResourceDefault] = []
        for resource in sorted(self.defaulted_resources):
            first_pair = tuple(
                self.candidate_defaults.get((resource_field, resource), [None])[0] for resource_field in RESOURCE_FIELDS
            )
            valid_pairs = (pair for pair in self.list_default_pairs(resource) if self.allows_defaults(resource, *pair))
            defaults += filter(None, next(valid_pairs, first_pair))
        return defaults

    def list_default_pairs(self, resource: str) -> list[tuple[ResourceDefault, ResourceDefault | None]]:
        """Return default request/limit pairs: each LimitRange's pair in name order, then pairs across LimitRanges."""
        requests, limits = (
            self.candidate_defaults.get((resource_field, resource), []) for resource_field in RESOURCE_FIELDS
        )
        limit_by_source = {limit.source: limit for limit in limits}
        same_source_pairs = [
            (request, limit_by_source.get(request.source, limits[0] if limits else None)) for request in requests
        ]
        mixed_pairs = islice(((request, limit) for limit in limits for request in requests), _MAX_DEFAULT_PAIRS)
        return list(dict.fromkeys([*same_source_pairs, *mixed_pairs]))[:_MAX_DEFAULT_PAIRS]

    def allows_defaults(self, resource: str, request: ResourceDefault | None, limit: ResourceDefault | None) -> bool:
        """Return True if a container with only `request` and `limit` satisfies every constraint on `resource`."""
        if request and limit and request.amount > limit.amount:
            return False
        amounts = (request.amount if request else None, limit.amount if limit else None)
        return not any(
            constraint.find_violations(*amounts)
            for constraint in self.container_constraints
            if constraint.resource == resource
        )

    def _build_constraints(self, item_type: str) -> list[ResourceConstraint]:
        constraints = []
        for name, item in self.list_items(item_type):
            ratios = {} if item_type == "PersistentVolumeClaim" else item.max_limit_request_ratio
            for resource in sorted({*item.min, *item.max, *ratios}):
                minimum, maximum, ratio = (
                    parse_millis(str(quantities[resource])) if resource in quantities else None
                    for quantities in (item.min, item.max, ratios)
                )
                constraints.append(ResourceConstraint(name, resource, minimum, maximum, ratio))
        return constraints


_INTERNED_LIMIT_RANGES: WeakValueDictionary[bytes, NamespaceLimitRanges] = WeakValueDictionary()
NO_LIMIT_RANGES = NamespaceLimitRanges.from_ranges(())
