"""The config model. Attribute docstrings become the descriptions in its JSON Schema."""

import ipaddress
import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

from webhook.api import selectors
from webhook.api.binding_labels import BINDING_LABELS
from webhook.api.meta import Labels
from webhook.api.quantity import canonicalize_quantity, parse_millis
from webhook.formatting import quote_text
from webhook.placement.shared_pod import PER_POD_LABELS

CONFIG_MAP_NAME = "podwright"
CONFIG_KEY = "config.yaml"
DEFAULT_NAMESPACE = "podwright"


def _build_validator(description: str, predicate: Callable[[str], bool]) -> AfterValidator:
    """Build a validator that rejects a string for which `predicate` is False, as not being `description`."""

    def validate_text(text: str) -> str:
        if not predicate(text):
            raise ValueError(f"{quote_text(text)} is not {description}")
        return text

    return AfterValidator(validate_text)


def _validate_quantity(raw_value: Any) -> str:
    if isinstance(raw_value, bool) or not isinstance(raw_value, str | int | float):
        raise ValueError("must be a quantity, such as 250m or 512Mi")
    text = canonicalize_quantity(raw_value)
    if parse_millis(text) < 0:
        raise ValueError("must not be negative")
    return text


def _validate_host_ip(text: str) -> str:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        raise ValueError(f"{quote_text(text)} is not an IP address") from None
    if address.is_unspecified or "%" in text:
        raise ValueError(f"{quote_text(text)} is a wildcard or scoped address; use a specific IP of the node")
    return str(address)


def _require_unique(names: Iterable[str]) -> None:
    seen_names = set()
    for name in names:
        if name in seen_names:
            raise ValueError(f"{name} is listed twice")
        seen_names.add(name)


LabelKey = Annotated[str, _build_validator("a label key, such as example.com/rack", selectors.is_label_key)]
LabelValue = Annotated[str, _build_validator("a label value", selectors.is_label_value)]
ObjectName = Annotated[str, _build_validator("a valid object name", selectors.is_object_name)]
NamespacePattern = Annotated[
    str, _build_validator("a namespace name or a pattern with *, such as team-*", selectors.is_namespace_pattern)
]
Quantity = Annotated[str, BeforeValidator(_validate_quantity, json_schema_input_type=str | float)]
DefaultableResource = Literal["cpu", "memory", "ephemeral-storage"]
Mode = Literal["enforce", "observe"]
Action = Literal["none", "report", "order", "move"]


class ConfigSection(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        extra="forbid",
        frozen=True,
        strict=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )


class CriticalConfig(ConfigSection):
    mirror_pods: bool = True
    """Set the PriorityClass system-node-critical on the mirror pods of static pods."""


class PriorityConfig(ConfigSection):
    default: ObjectName | None = None
    """The PriorityClass of pods that do not set priorityClassName."""
    allowed: list[ObjectName] | None = None
    """The PriorityClasses that pods may use. If unset, every class is allowed."""


class SpreadLevel(ConfigSection):
    topology_key: LabelKey
    """The node label whose values are this level's failure domains."""
    max_skew: Annotated[int, Field(ge=1, lt=2**31)] = 1
    when_unsatisfiable: Literal["ScheduleAnyway", "DoNotSchedule"] = "ScheduleAnyway"

    @property
    def is_hard(self) -> bool:
        return self.when_unsatisfiable == "DoNotSchedule"


def _validate_levels(levels: list[SpreadLevel]) -> list[SpreadLevel]:
    _require_unique(level.topology_key for level in levels)
    hard_keys = [
        level.topology_key for level in levels if level.is_hard and level.topology_key != selectors.HOSTNAME_LABEL
    ]
    if len(hard_keys) > 1:
        raise ValueError(
            f"{hard_keys[0]} and {hard_keys[1]} are both DoNotSchedule, which leaves pods Pending when domains differ "
            "in size; set it on only one"
        )
    return levels


def is_spreadable_kind(owner_kind: str) -> bool:
    """Return True if `owner_kind` has the form Kind or Kind.group, and is not DaemonSet."""
    kind, dot, group = owner_kind.partition(".")
    return kind.isalnum() and kind != "DaemonSet" and (not dot or selectors.is_object_name(group))


OwnerKind = Annotated[
    str, _build_validator("a kind whose pods can be spread, such as Job or Kind.example.com", is_spreadable_kind)
]


class SpreadConfig(ConfigSection):
    levels: Annotated[list[SpreadLevel], AfterValidator(_validate_levels)] | None = None
    """The topology keys to spread pods over. If unset, zone and hostname. If empty, no constraints are injected."""
    owners: dict[OwnerKind, Annotated[list[LabelKey], Field(min_length=1)]] = {}
    """Additional owner kinds, as Kind or Kind.group, each with the pod label keys that identify one workload."""
    merge: bool = True
    """Also spread pods that declare constraints or a preferred node affinity, where that does not conflict."""


class ResourceDefaults(ConfigSection):
    requests: dict[DefaultableResource, Quantity] = {}
    limits: dict[DefaultableResource, Quantity] = {}

    @model_validator(mode="after")
    def _validate_requests_within_limits(self) -> Self:
        for resource, request in self.requests.items():
            limit = self.limits.get(resource, request)
            if parse_millis(request) > parse_millis(limit):
                raise ValueError(f"the {resource} request {request} is above the limit {limit}")
        return self


class LimitsConfig(ConfigSection):
    repair: bool = True
    """Repair defaulted requests and limits that would cause a pod to be denied."""
    defaults: ResourceDefaults | None = None
    """Default requests and limits, applied where neither the container nor a LimitRange sets a value."""


def parse_duration_seconds(duration: str) -> int:
    return int(duration[:-1]) * {"s": 1, "m": 60, "h": 3600}[duration[-1]]


def _validate_duration(raw_value: Any) -> Any:
    if not isinstance(raw_value, str) or not re.fullmatch("[1-9][0-9]{0,5}[smh]", raw_value):
        raise ValueError("must be a whole number of seconds, minutes or hours, such as 30s, 10m or 2h")
    return raw_value


class UpkeepOverride(ConfigSection):
    action: Action = "report"
    """How running pods are rebalanced. Each action includes the preceding ones: none, report, order, move."""
    evict_first: bool = False
    """Under action move, also move workloads that allow no extra pod, by evicting one pod at a time."""


class UpkeepConfig(UpkeepOverride):
    move_after: Annotated[str, BeforeValidator(_validate_duration)] = "10m"
    """How long a workload must continuously need a move before a pod is moved."""
    max_moves: Annotated[int, Field(ge=1, le=100)] = 2
    """The maximum number of concurrent moves in the cluster."""
    evacuate_taints: Annotated[list[LabelKey], Field(max_length=100)] = ["podwright.dev/evacuate"]
    """Taint keys. Under action move, pods are moved off a node with such a taint unless they tolerate it."""


class MetricsConfig(ConfigSection):
    namespace_label: bool = False
    """Add a namespace label to the gauges of skewed workloads, workloads at risk and missed pods."""


class SelectorExpression(ConfigSection):
    key: LabelKey
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: list[LabelValue] = []

    @model_validator(mode="after")
    def _validate_operator_values(self) -> Self:
        needs_values = self.operator in ("In", "NotIn")
        if needs_values != bool(self.values):
            raise ValueError(f"operator {self.operator} {'needs' if needs_values else 'takes no'} values")
        return self


class LabelSelector(ConfigSection):
    match_labels: dict[LabelKey, LabelValue] = {}
    match_expressions: list[SelectorExpression] = []

    def matches_labels(self, labels: Labels) -> bool:
        return self.match_labels.items() <= labels.items() and all(
            selectors.satisfies_requirement(labels.get(expression.key), expression.operator, expression.values)
            for expression in self.match_expressions
        )

    def list_expressions(self) -> list[SelectorExpression]:
        """Return all requirements, with each entry of `matchLabels` as an In expression."""
        equalities = (
            SelectorExpression.model_construct(key=key, operator="In", values=[value])
            for key, value in self.match_labels.items()
        )
        return [*equalities, *self.match_expressions]


def _validate_pod_selector(selector: LabelSelector) -> LabelSelector:
    for expression in selector.list_expressions():
        if expression.key in PER_POD_LABELS or expression.key in BINDING_LABELS:
            raise ValueError(
                f"{expression.key} differs between the pods of one workload, which share one policy; "
                "select on a label of the pod template"
            )
    return selector


class Override(ConfigSection):
    namespaces: Annotated[list[NamespacePattern], Field(min_length=1)] | None = None
    """Namespace names, in which * matches any sequence of characters."""
    namespace_selector: LabelSelector | None = None
    pod_selector: Annotated[LabelSelector, AfterValidator(_validate_pod_selector)] | None = None
    """Apply the override to the pods with these labels, on top of the policy of their namespace."""
    mode: Mode | None = None
    priority: PriorityConfig = Field(default_factory=PriorityConfig)
    spread: SpreadConfig = Field(default_factory=SpreadConfig)
    limits: LimitsConfig = Field(default_factory=LimitsConfig)
    upkeep: UpkeepOverride = Field(default_factory=UpkeepOverride)

    @model_validator(mode="after")
    def _require_selector(self) -> Self:
        if self.namespaces is None and self.namespace_selector is None and self.pod_selector is None:
            raise ValueError("set at least one of namespaces, namespaceSelector and podSelector")
        return self

    @model_validator(mode="after")
    def _reject_namespace_settings_for_pods(self) -> Self:
        is_set_by_setting = {
            "mode": self.mode is not None,
            "priority.allowed": "allowed" in self.priority.model_fields_set,
            "limits.repair": "repair" in self.limits.model_fields_set,
        }
        if self.pod_selector and (settings := [setting for setting, is_set in is_set_by_setting.items() if is_set]):
            raise ValueError(
                f"{' and '.join(settings)} cannot be set with podSelector, since a pod's author chooses its labels and "
                "must not control whether it is denied; use an override without podSelector"
            )
        return self

    @property
    def is_mode_only(self) -> bool:
        """True if the override sets only `mode`. The other settings then come from the next matching override."""
        return self.mode is not None and self.model_fields_set <= {"namespaces", "namespace_selector", "mode"}


class DedicatedPoolConfig(ConfigSection):
    label: LabelKey
    """The key of the label and of the NoSchedule taint on the dedicated nodes."""
    value: LabelValue
    require_pod_labels: dict[LabelKey, LabelValue] = {}
    """The labels that a pod must have to run on these nodes."""
    namespaces: Annotated[list[NamespacePattern], Field(min_length=1)] | None = None
    """The namespaces whose pods may run on these nodes. If unset, all namespaces."""
    confine: bool = False
    """Restrict authorized pods to these nodes."""

    @model_validator(mode="after")
    def _require_restriction(self) -> Self:
        if not self.require_pod_labels and not self.namespaces:
            raise ValueError("set requirePodLabels, namespaces or both; otherwise every pod is authorized")
        return self


class HostLimit(ConfigSection):
    node_selector: dict[LabelKey, LabelValue]
    cpu: Quantity | None = None
    """The maximum total CPU request of the pods on each selected node."""
    memory: Quantity | None = None

    @model_validator(mode="after")
    def _require_cpu_or_memory(self) -> Self:
        if self.cpu is None and self.memory is None:
            raise ValueError("set cpu, memory or both")
        return self


class HostsConfig(ConfigSection):
    dedicated: Annotated[list[DedicatedPoolConfig], Field(max_length=50)] = []
    """Node pools that accept only authorized pods and infrastructure pods."""
    limits: list[HostLimit] = []
    """Limits, below allocatable, on the total requests of the pods on a node."""
    placeholder_image: Annotated[str, Field(pattern=r"^\S+$")] = "registry.k8s.io/pause:3.10"
    """The image of the placeholder pods that reserve the capacity above hosts.limits."""
    ips: dict[ObjectName, Annotated[list[Annotated[str, AfterValidator(_validate_host_ip)]], Field(min_length=1)]] = {}
    """The host IPs to assign to pods with host ports, by node name."""

    @model_validator(mode="after")
    def _reject_duplicates(self) -> Self:
        _require_unique(f"{pool.label}={pool.value}" for pool in self.dedicated)
        _require_unique(ip for ips in self.ips.values() for ip in ips)
        return self


class Config(ConfigSection):
    """Podwright's configuration."""

    api_version: Literal["podwright.dev/v1"] = "podwright.dev/v1"
    kind: Literal["Config"] = "Config"
    mode: Mode = "enforce"
    """With observe, nothing is mutated or denied; the decisions are reported as warnings, log lines and metrics."""
    stand_in: bool = False
    """Replace the Priority and LimitRanger admission plugins, which are disabled, and deny what they would deny."""
    exempt_namespaces: list[NamespacePattern] = []
    """Namespaces that are exempt from the rules, in addition to kube-system and the install namespace."""
    infrastructure_namespaces: list[NamespacePattern] = []
    """Namespaces that may use the system PriorityClasses and dedicated nodes."""
    critical: CriticalConfig = Field(default_factory=CriticalConfig)
    priority: PriorityConfig = Field(default_factory=PriorityConfig)
    spread: SpreadConfig = Field(default_factory=SpreadConfig)
    limits: LimitsConfig = Field(default_factory=LimitsConfig)
    upkeep: UpkeepConfig = Field(default_factory=UpkeepConfig)
    metrics: MetricsConfig = Field(default_factory=MetricsConfig)
    overrides: Annotated[list[Override], Field(max_length=500)] = []
    """Settings by namespace, then by pod label. In each group the first match applies, unless it sets only mode."""
    hosts: HostsConfig = Field(default_factory=HostsConfig)
