"""The input and the result types of the doctor checks. The results' attribute names are the keys of `-o json`."""

from dataclasses import dataclass

from msgspec import Struct

from webhook.admission.snapshot import Snapshot
from webhook.api.meta import Manifest
from webhook.api.priority import PriorityClasses
from webhook.cluster.client import ApiClient
from webhook.errors import PodwrightError
from webhook.formatting import quote_text
from webhook.install.names import APP_NAME, WEBHOOK_CONFIGURATION_NAMES
from webhook.install.parameters import TLS_SELF_MANAGED, FeatureSet, compute_enabled_features
from webhook.placement.resource_index import NodeSet
from webhook.policy.resolver import NamespacePolicy, PolicyResolver
from webhook.reports.live.reader import ClusterReader
from webhook.reports.live.state import load_cluster_state
from webhook.reports.model import ProgressCallback, ReportFinding
from webhook.reports.state import ClusterState

REAPPLY_REMEDIATION = "Apply the output of `podwright manifests --config FILE`, or run `helm upgrade` with this config."
UNKNOWN_CONFIG_SUMMARY = "not checked, since the active config is not known"


class CheckResult(Struct):
    name: str
    summary: str = ""
    findings: list[ReportFinding] = []

    def add_warning(self, finding_id: str, message: str, remediation: str) -> None:
        self.findings.append(ReportFinding(finding_id, "warning", message, remedy=remediation))

    def add_error(self, finding_id: str, message: str, remediation: str) -> None:
        self.findings.append(ReportFinding(finding_id, "error", message, remedy=remediation))


class DoctorReport(Struct):
    checks: list[CheckResult]


@dataclass
class CheckContext:
    reader: ClusterReader
    state: ClusterState
    resolver: PolicyResolver
    # The namespace for dry runs, if the user set one with -n.
    test_namespace: str | None
    # The webhook configurations that exist, by kind.
    webhook_configurations: dict[str, Manifest]
    deployment: Manifest | None
    progress: ProgressCallback

    @property
    def snapshot(self) -> Snapshot:
        return self.state.snapshot

    @property
    def install_namespace(self) -> str:
        return self.state.install_namespace

    @property
    def client(self) -> ApiClient:
        return self.reader.client

    @property
    def client_configs(self) -> list[Manifest]:
        return [
            entry["clientConfig"]
            for configuration in self.webhook_configurations.values()
            for entry in configuration.get("webhooks", ())
        ]

    @property
    def is_out_of_cluster(self) -> bool:
        return any("url" in client_config for client_config in self.client_configs)

    @property
    def features(self) -> FeatureSet:
        containers = self.deployment["spec"]["template"]["spec"]["containers"] if self.deployment else []
        mounts_key_pair = any(
            argument.startswith("--tls-dir") for container in containers for argument in container.get("args", ())
        )
        return compute_enabled_features(self.resolver.config) | (set() if mounts_key_pair else {TLS_SELF_MANAGED})

    @property
    def priority_classes(self) -> PriorityClasses:
        return self.snapshot.priority_classes or PriorityClasses()

    def resolve_policy(self, namespace: str) -> NamespacePolicy:
        return self.resolver.get_policy(namespace, self.snapshot.namespaces)

    def list_node_names(self, nodes: NodeSet) -> list[str]:
        return sorted(node.metadata.name for node in self.snapshot.nodes.iter_nodes(nodes))


async def load_check_context(
    client: ApiClient, install_namespace: str, test_namespace: str | None, progress: ProgressCallback
) -> CheckContext:
    """Read the input of the checks. Raise `PodwrightError` if a list is denied or `test_namespace` does not exist."""
    reader = ClusterReader(client, None)
    state = await load_cluster_state(reader, install_namespace)
    reader.require_cluster_wide_access("doctor")
    if test_namespace and test_namespace not in state.snapshot.namespaces:
        raise PodwrightError(f"there is no namespace {quote_text(test_namespace)} in the cluster at {client.host}")
    configurations = {kind: await client.get(kind, name) for kind, name in WEBHOOK_CONFIGURATION_NAMES.items()}
    return CheckContext(
        reader,
        state,
        state.build_resolver(),
        test_namespace,
        {kind: configuration for kind, configuration in configurations.items() if configuration},
        await client.get("Deployment", APP_NAME, install_namespace),
        progress,
    )
