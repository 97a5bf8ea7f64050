"""The cluster state and config that a command evaluates against."""

from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec.structs import replace

from webhook.admission.snapshot import Snapshot
from webhook.api.node import Node, NodeSpec, NodeStatus
from webhook.api.selectors import HOSTNAME_LABEL
from webhook.documents.parser import Document
from webhook.documents.scaling import Autoscaler, DisruptionBudget
from webhook.errors import PodwrightError
from webhook.policy.config import DEFAULT_NAMESPACE, Config
from webhook.policy.resolver import PolicyResolver
from webhook.reports.files.inputs import ManifestInputs
from webhook.reports.model import UNREADABLE, ReportFinding, format_location


class ConfigStatus(Enum):
    """The result of loading the config. With any status but `LOADED`, the default config is used."""

    LOADED = auto()
    MISSING = auto()
    INVALID = auto()
    FORBIDDEN = auto()


@dataclass
class ClusterState:
    """A snapshot and a config, loaded from a cluster or from files."""

    snapshot: Snapshot
    install_namespace: str = DEFAULT_NAMESPACE
    config: Config = field(default_factory=Config)
    config_status: ConfigStatus = ConfigStatus.MISSING
    findings: list[ReportFinding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The pods and workloads in the `--state` files.
    running_workloads: list[Document] = field(default_factory=list)
    scaling_objects: list[tuple[Document, Autoscaler | DisruptionBudget]] = field(default_factory=list)

    @property
    def is_config_known(self) -> bool:
        """False if the server may be running with a config other than `config`."""
        return self.config_status in (ConfigStatus.LOADED, ConfigStatus.MISSING)

    def set_config(self, config: Config) -> None:
        self.config, self.config_status = config, ConfigStatus.LOADED

    def add_inputs(self, inputs: ManifestInputs, *, with_config: bool) -> None:
        """Add the state objects and findings of `inputs`. If `with_config`, a config in them replaces `config`."""
        for _, state_object in inputs.state_objects:
            if isinstance(state_object, Node) and state_object.status == NodeStatus():
                self._apply_node_patch(state_object)
            else:
                self.snapshot.put_object(state_object)
        self.scaling_objects += inputs.scaling_objects
        self.findings += inputs.findings
        if with_config and (document_and_config := inputs.find_config()):
            document, config = document_and_config
            self.set_config(config)
            self.install_namespace = get_document_namespace(document, self.install_namespace)
            self.notes = [f"The config is the one at {format_location(document.source, document.line)}."]

    def build_resolver(self) -> PolicyResolver:
        return PolicyResolver(self.config, self.install_namespace)

    def _apply_node_patch(self, patch: Node) -> None:
        """Add a Node without a status, with which a GitOps repository labels or taints a registered node."""
        if node := self.snapshot.nodes.get(patch.metadata.name):
            metadata = replace(node.metadata, labels=node.metadata.labels | patch.metadata.labels)
            spec = NodeSpec(patch.spec.taints or node.spec.taints, patch.spec.unschedulable or node.spec.unschedulable)
            self.snapshot.put_object(replace(node, metadata=metadata, spec=spec))
        # Without the kubelet's labels it would match few selectors, and yet be taken for the whole cluster.
        elif HOSTNAME_LABEL in patch.metadata.labels or not self.snapshot.partial:
            self.snapshot.put_object(patch)


def load_state_from_files(
    inputs: ManifestInputs, install_namespace: str, config: Config | None, state_inputs: ManifestInputs | None = None
) -> ClusterState:
    """Return the state that `state_inputs` and then `inputs` define. `config` overrides any config in them.

    `state_inputs` describes the whole cluster; without it the snapshot is partial. Raise `PodwrightError` if one of
    its documents is unreadable, since an incomplete state would give wrong results.
    """
    state = ClusterState(Snapshot(partial=state_inputs is None), install_namespace)
    if config:
        state.set_config(config)
    if state_inputs:
        for finding in state_inputs.findings:
            if finding.id == UNREADABLE:
                raise PodwrightError(": ".join(filter(None, (finding.location, finding.message))))
        state.running_workloads = state_inputs.workloads
        state.add_inputs(state_inputs, with_config=not config)
    state.add_inputs(inputs, with_config=not config)
    return state


def get_document_namespace(document: Document, default: str) -> str:
    match document.value:
        case {"metadata": {"namespace": str(namespace)}} if namespace:
            return namespace
    return default
