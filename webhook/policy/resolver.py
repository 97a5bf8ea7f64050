"""Resolves the config and its overrides to the policy of a namespace, or of a pod in it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, get_args

from pydantic.alias_generators import to_snake

from webhook.api.meta import Labels
from webhook.api.selectors import HOSTNAME_LABEL, NAMESPACE_NAME_LABEL, ZONE_LABEL, compile_name_matcher
from webhook.placement.feasibility import UpkeepSettings
from webhook.placement.workloads import Workload
from webhook.policy.config import (
    DEFAULT_NAMESPACE,
    Action,
    Config,
    HostsConfig,
    Override,
    ResourceDefaults,
    SpreadLevel,
)
from webhook.policy.hosts import DedicatedPool, HostPolicy
from webhook.policy.pod_selectors import OverrideSet, PodSelectorIndex

# Twice the number of namespaces in the Kubernetes scalability thresholds.
_MAX_CACHE_SIZE = 20_000

_ACTIONS = get_args(Action)
# The `NamespacePolicy` fields of each setting that an override with a `podSelector` may have.
_FIELDS_BY_POD_SETTING = {
    "priority.default": ("default_class",),
    "spread.levels": ("spread_constraints", "has_explicit_constraints", "has_explicit_hostname"),
    "spread.owners": ("spread_owners",),
    "spread.merge": ("merge_constraints",),
    "limits.defaults": ("resource_defaults",),
    "upkeep.action": ("upkeep_action",),
    "upkeep.evictFirst": ("evict_first",),
}

SpreadConstraint = dict[str, Any]


@dataclass(frozen=True, slots=True)
class NamespacePolicy:
    """The effective settings of a namespace or a pod. The defaults reproduce the behaviour of the built-in plugins."""

    observe: bool = False
    exempt: bool = False
    infrastructure: bool = False
    mark_mirror_pods: bool = False
    default_class: str | None = None
    allowed_classes: tuple[str, ...] | None = None
    # Every pod of the namespace may use these default classes, regardless of its labels.
    namespace_default_class: str | None = None
    pod_override_classes: frozenset[str] = frozenset()
    # The overrides with a `podSelector` that cover the namespace.
    pod_overrides: OverrideSet = 0
    # Topology spread constraints by topology key, without their label selector.
    spread_constraints: dict[str, SpreadConstraint] = field(default_factory=dict)
    has_explicit_constraints: bool = False
    # False if the hostname constraint was added only to restate the scheduler's default.
    has_explicit_hostname: bool = False
    spread_owners: dict[str, list[str]] = field(default_factory=dict)
    merge_constraints: bool = False
    repair_limits: bool = False
    resource_defaults: ResourceDefaults | None = None
    upkeep_action: Action = "none"
    evict_first: bool = False
    evacuate_taints: frozenset[str] = frozenset()
    hosts: HostPolicy = field(default_factory=lambda: HostPolicy(HostsConfig.model_construct()))
    pools: tuple[DedicatedPool, ...] = ()
    # The config path of each overridden setting, such as `overrides[2].priority.default` for `priority.default`.
    override_paths: dict[str, str] = field(default_factory=dict)

    def get_max_skews(self, kind: str) -> dict[str, int] | None:
        """Return maxSkew by topology key for a workload of `kind`. A Job has None, unless it is opted in."""
        if kind in ("Job", "CronJob") and not {"Job", "Job.batch"} & self.spread_owners.keys():
            return None
        return {key: constraint["maxSkew"] for key, constraint in self.spread_constraints.items()}

    def get_upkeep_settings(self, kind: str) -> UpkeepSettings:
        return UpkeepSettings(None if self.exempt else self.get_max_skews(kind), self.evict_first, self.evacuate_taints)

    def allows_action(self, action: Action) -> bool:
        """Return True if `upkeep.action` includes `action`."""
        return _ACTIONS.index(self.upkeep_action) >= _ACTIONS.index(action)

    def find_disabling_setting(self, action: Action) -> str | None:
        """Return a clause that names the setting that disables `action` for a workload, or None."""
        if self.exempt:
            return "its namespace is exempt"
        if not self.allows_action(action):
            return f"{self.get_config_path('upkeep.action')} is {self.upkeep_action}"
        return "mode is observe" if self.observe else None

    def get_config_path(self, setting: str) -> str:
        """Return the config path that supplies `setting` in this policy."""
        return self.override_paths.get(setting, setting)


BUILT_IN_PLUGINS_POLICY = NamespacePolicy()


class PolicyResolver:
    """Resolves and caches the `NamespacePolicy` of each namespace for one config."""

    def __init__(self, config: Config, install_namespace: str = DEFAULT_NAMESPACE) -> None:
        self.config = config
        self.replaces_plugins = config.stand_in
        self.install_namespace = install_namespace
        self.exempt_patterns = ["kube-system", install_namespace, *config.exempt_namespaces]
        self.uses_namespace_labels = any(override.namespace_selector for override in config.overrides)
        self.hosts = HostPolicy(config.hosts)
        self.cluster_policy = _build_policy(config, None, "")
        self.override_policies = [
            _build_policy(config, override, f"overrides[{index}].") for index, override in enumerate(config.overrides)
        ]
        self.all_policies = [self.cluster_policy, *self.override_policies]
        self._is_exempt = compile_name_matcher(self.exempt_patterns)
        self._is_infrastructure = compile_name_matcher(config.infrastructure_namespaces)
        self._namespace_matchers = [compile_name_matcher(override.namespaces or ["*"]) for override in config.overrides]
        self._cache: dict[str, tuple[Labels | None, NamespacePolicy]] = {}
        self._pod_selectors = PodSelectorIndex(config.overrides)
        # Keyed by namespace and override index. Each entry holds the namespace's policy that it was derived from.
        self._pod_cache: dict[tuple[str, int], tuple[NamespacePolicy, NamespacePolicy]] = {}

    def allows_action_anywhere(self, action: Action) -> bool:
        return any(policy.allows_action(action) for policy in self.all_policies)

    def get_policy(self, namespace: str, labels_by_namespace: Mapping[str, Labels]) -> NamespacePolicy:
        """Return the policy of `namespace`. If it is not in `labels_by_namespace`, only its name label is assumed."""
        labels, cache_entry = labels_by_namespace.get(namespace), self._cache.get(namespace)
        if cache_entry is None or cache_entry[0] is not labels:
            if len(self._cache) >= _MAX_CACHE_SIZE:
                self._cache.clear()
            cache_entry = labels, self._resolve_policy(namespace, labels or {NAMESPACE_NAME_LABEL: namespace})
            self._cache[namespace] = cache_entry
        return cache_entry[1]

    def get_pod_policy(
        self, namespace: str, labels_by_namespace: Mapping[str, Labels], pod_labels: Labels
    ) -> NamespacePolicy:
        """Return the policy of `namespace`, with the first override applied whose `podSelector` matches."""
        policy = self.get_policy(namespace, labels_by_namespace)
        matches = policy.pod_overrides and policy.pod_overrides & self._pod_selectors.find_matches(pod_labels)
        if not matches:
            return policy
        index = (matches & -matches).bit_length() - 1
        cache_entry = self._pod_cache.get((namespace, index))
        if cache_entry is None or cache_entry[0] is not policy:
            if len(self._pod_cache) >= _MAX_CACHE_SIZE:
                self._pod_cache.clear()
            cache_entry = policy, _apply_pod_override(policy, self.override_policies[index])
            self._pod_cache[namespace, index] = cache_entry
        return cache_entry[1]

    def get_workload_policy(self, workload: Workload, labels_by_namespace: Mapping[str, Labels]) -> NamespacePolicy:
        """Return the policy of the newest revision's pods, or that of the namespace if `workload` has no pod."""
        policy = self.get_policy(workload.ref.namespace, labels_by_namespace)
        if not policy.pod_overrides or not (pods := workload.pods or workload.standbys or workload.terminating_pods):
            return policy
        pod = workload.get_representative_pod() if workload.pods else pods[0]
        pod_labels = pod.template.decode_pod().metadata.labels
        return self.get_pod_policy(workload.ref.namespace, labels_by_namespace, pod_labels)

    def find_matching_overrides(self, namespace: str, labels: Labels, *, for_pods: bool = False) -> list[int]:
        """Return the indexes of the overrides for `namespace`: with a `podSelector` if `for_pods`, else without one."""
        return [
            index
            for index, override in enumerate(self.config.overrides)
            if (override.pod_selector is not None) == for_pods
            and self._namespace_matchers[index](namespace)
            and (not override.namespace_selector or override.namespace_selector.matches_labels(labels))
        ]

    def list_enforceable_policies(self) -> list[NamespacePolicy]:
        """Return the policies that can apply with `mode: enforce`. One for a `podSelector` inherits nothing."""
        policies, pod_policies, has_enforce_override = [], [], False
        for override, policy in zip(self.config.overrides, self.override_policies, strict=True):
            if override.pod_selector:
                pod_policies.append(_apply_pod_override(BUILT_IN_PLUGINS_POLICY, policy))
            elif override.is_mode_only:
                has_enforce_override |= not policy.observe
            elif has_enforce_override or not policy.observe:
                policies.append(policy)
        if has_enforce_override or not self.cluster_policy.observe:
            policies.append(self.cluster_policy)
        return policies + pod_policies if policies else []

    def _resolve_policy(self, namespace: str, labels: Labels) -> NamespacePolicy:
        # The first match determines the mode. The first match that is not mode-only determines the other settings.
        matching_indexes = self.find_matching_overrides(namespace, labels)
        policies_with_settings = (
            self.override_policies[index] for index in matching_indexes if not self.config.overrides[index].is_mode_only
        )
        policy = next(policies_with_settings, self.cluster_policy)
        if matching_indexes:
            policy = replace(policy, observe=self.override_policies[matching_indexes[0]].observe)
        if self._is_exempt(namespace):
            return NamespacePolicy(exempt=True, observe=policy.observe, mark_mirror_pods=policy.mark_mirror_pods)
        pod_indexes = self.find_matching_overrides(namespace, labels, for_pods=True)
        default_classes = (self.config.overrides[index].priority.default for index in pod_indexes)
        return replace(
            policy,
            infrastructure=bool(self._is_infrastructure(namespace)),
            hosts=self.hosts,
            pools=self.hosts.resolve_pools(namespace),
            pod_overrides=sum(1 << index for index in pod_indexes),
            pod_override_classes=_intern_classes(frozenset(filter(None, default_classes))),
        )


@lru_cache(maxsize=256)
def _intern_classes(class_names: frozenset[str]) -> frozenset[str]:
    """Return one shared instance of equal sets. Most namespaces have the same, with up to 500 names."""
    return class_names


def _apply_pod_override(policy: NamespacePolicy, override_policy: NamespacePolicy) -> NamespacePolicy:
    """Return `policy` with the settings that the override of `override_policy` sets."""
    paths = override_policy.override_paths
    values = {name: getattr(override_policy, name) for setting in paths for name in _FIELDS_BY_POD_SETTING[setting]}
    return replace(policy, override_paths=policy.override_paths | paths, **values)


def _build_policy(config: Config, override: Override | None, path_prefix: str) -> NamespacePolicy:
    """Merge `override` over `config`. `path_prefix` is the override's config path, such as `overrides[2].`."""
    override_paths: dict[str, str] = {}

    def resolve_setting(setting_path: str) -> Any:
        section, key = map(to_snake, setting_path.split("."))
        if override and key in getattr(override, section).model_fields_set:
            override_paths[setting_path] = path_prefix + setting_path
            return getattr(getattr(override, section), key)
        return getattr(getattr(config, section), key)

    allowed_classes, levels = resolve_setting("priority.allowed"), resolve_setting("spread.levels")
    return NamespacePolicy(
        observe=((override and override.mode) or config.mode) == "observe",
        mark_mirror_pods=config.critical.mirror_pods,
        default_class=resolve_setting("priority.default"),
        namespace_default_class=resolve_setting("priority.default"),
        allowed_classes=None if allowed_classes is None else tuple(allowed_classes),
        spread_constraints=_build_spread_constraints(
            [SpreadLevel(topologyKey=ZONE_LABEL)] if levels is None else levels
        ),
        has_explicit_constraints=levels is not None,
        has_explicit_hostname=any(level.topology_key == HOSTNAME_LABEL for level in levels or ()),
        upkeep_action=resolve_setting("upkeep.action"),
        evict_first=resolve_setting("upkeep.evictFirst"),
        evacuate_taints=frozenset(config.upkeep.evacuate_taints),
        spread_owners=resolve_setting("spread.owners"),
        merge_constraints=resolve_setting("spread.merge"),
        repair_limits=resolve_setting("limits.repair"),
        resource_defaults=resolve_setting("limits.defaults"),
        override_paths=override_paths,
    )


def _build_spread_constraints(levels: list[SpreadLevel]) -> dict[str, SpreadConstraint]:
    # Any constraint disables the scheduler's default constraints, so the default hostname constraint is restated.
    if levels and all(level.topology_key != HOSTNAME_LABEL for level in levels):
        levels = [*levels, SpreadLevel(topologyKey=HOSTNAME_LABEL, maxSkew=3)]
    return {
        level.topology_key: {
            "maxSkew": level.max_skew,
            "topologyKey": level.topology_key,
            "whenUnsatisfiable": level.when_unsatisfiable,
            # Otherwise a domain of cordoned or tainted nodes counts as empty, and blocks scheduling in the others.
            **({"nodeTaintsPolicy": "Honor"} if level.is_hard else {}),
        }
        for level in levels
    }
