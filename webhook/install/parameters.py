"""The parameters of an installation, and helpers that build its objects."""

from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

from webhook.api.kinds import build_type_meta
from webhook.api.meta import Labels, Manifest
from webhook.install.names import APP_LABELS, APP_NAME, METRICS_PORT, WEBHOOK_PORT
from webhook.policy.config import DEFAULT_NAMESPACE, Action, Config
from webhook.policy.resolver import PolicyResolver

# The enabled features. The chart in manifests/chart has a condition for each.
FeatureSet = frozenset[str]

# Each is the path of a config setting, and is enabled if that setting is true or non-empty.
FEATURE_STAND_IN, FEATURE_HOST_LIMITS, FEATURE_HOST_IPS = CONFIG_FEATURES = ("standIn", "hosts.limits", "hosts.ips")

# Each is enabled if the global `upkeep.action`, or that of any override, includes the action.
FEATURE_UPKEEP_REPORT, FEATURE_UPKEEP_ORDER, FEATURE_UPKEEP_MOVE = UPKEEP_FEATURES = (
    "upkeep.report",
    "upkeep.order",
    "upkeep.move",
)
# Enabled if any entry of `spread.levels` is DoNotSchedule.
FEATURE_HARD_SPREAD = "spread.hard"
# Exactly one of these is enabled.
TLS_SELF_MANAGED, TLS_CERT_MANAGER, TLS_FILES = TLS_MODES = ("self", "cert-manager", "files")

FEATURE_MUTUAL_TLS = "mutualTLS"
FEATURE_NETWORK_POLICY = "networkPolicy"
FEATURE_MONITORING = "monitoring"

VERSION = version("podwright")
DEFAULT_CONFIG_TEXT = "apiVersion: podwright.dev/v1\nkind: Config\n"


def compute_enabled_features(config: Config) -> FeatureSet:
    """Return the features that `config` enables. The TLS mode and the features set by flags are not included."""
    settings = config.model_dump(by_alias=True)

    def is_set(path: str) -> bool:
        value: Any = settings
        for key in path.split("."):
            value = value and value[key]
        return bool(value)

    resolver = PolicyResolver(config)
    actions: tuple[Action, ...] = ("report", "order", "move")
    features = set(filter(is_set, CONFIG_FEATURES))
    features.update(f"upkeep.{action}" for action in actions if resolver.allows_action_anywhere(action))
    spread_configs = (config.spread, *(override.spread for override in config.overrides))
    if any(level.is_hard for spread_config in spread_configs for level in spread_config.levels or ()):
        features.add(FEATURE_HARD_SPREAD)
    return frozenset(features)


def _build_default_resources() -> Manifest:
    # No CPU limit: throttling would turn a burst of pods into timeouts.
    # The memory limit covers the caches of a large cluster plus many concurrent reviews of the maximum size.
    return {"requests": {"cpu": "50m", "memory": "256Mi"}, "limits": {"memory": "512Mi"}}


@dataclass(frozen=True)
class InstallParameters:
    features: FeatureSet = frozenset({TLS_SELF_MANAGED, FEATURE_UPKEEP_REPORT})
    namespace: str = DEFAULT_NAMESPACE
    image: str = f"{APP_NAME}:{VERSION}"
    config_text: str = DEFAULT_CONFIG_TEXT
    # Base64-encoded PEM, as the API requires. Used only with TLS_FILES.
    ca_bundle: str = ""
    # PEM. Used only with FEATURE_MUTUAL_TLS.
    client_ca: str = ""
    # The config's `exemptNamespaces`.
    exempt_namespaces: tuple[str, ...] = ()
    # The remaining fields are the chart's values of the same names.
    replicas: int = 2
    resources: Manifest = field(default_factory=_build_default_resources)
    image_pull_secrets: list[Manifest] = field(default_factory=list)
    node_selector: Labels = field(default_factory=dict)
    tolerations: list[Manifest] = field(default_factory=list)
    pod_annotations: Labels = field(default_factory=dict)
    monitoring_labels: Labels = field(default_factory=APP_LABELS.copy)
    pod_labels: Labels = field(default_factory=dict)
    service_account_annotations: Labels = field(default_factory=dict)
    priority_class_name: str = ""
    affinity: Manifest = field(default_factory=dict)
    topology_spread_constraints: list[Manifest] = field(default_factory=list)
    host_network: bool = False
    webhook_port: int = WEBHOOK_PORT
    metrics_port: int = METRICS_PORT

    def build_namespaced_object(self, kind: str, name: str = APP_NAME, **fields: Any) -> Manifest:
        """Return an object in the install namespace, with `fields` as its top-level fields."""
        manifest = build_cluster_object(kind, name, **fields)
        manifest["metadata"] = {"name": name, "namespace": self.namespace} | manifest["metadata"]
        return manifest


def build_cluster_object(kind: str, name: str = APP_NAME, **fields: Any) -> Manifest:
    return {**build_type_meta(kind), "metadata": {"name": name, "labels": dict(APP_LABELS)}, **fields}


def omit_empty_fields(**fields: Any) -> Manifest:
    """Return the non-empty `fields`. The API server drops empty ones, which GitOps tools would report as drift."""
    return {key: value for key, value in fields.items() if value}
