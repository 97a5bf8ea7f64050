"""The fields that Deployments, ReplicaSets, StatefulSets and ReplicationControllers have in common."""

from typing import Any

from msgspec import field

from webhook.api.meta import ApiObject, FrozenPartialStruct, Labels, ObjectMeta, OwnerReference, PartialStruct


class RevisionAnnotations(FrozenPartialStruct, frozen=True):
    """The annotations that hold a ReplicaSet's revision number, and the replica count of its owner."""

    deployment_revision: str = field(default="", name="deployment.kubernetes.io/revision")
    rollout_revision: str = field(default="", name="rollout.argoproj.io/revision")
    deployment_replicas: str = field(default="", name="deployment.kubernetes.io/desired-replicas")
    rollout_replicas: str = field(default="", name="rollout.argoproj.io/desired-replicas")


class WorkloadMetadata(ObjectMeta):
    generation: int = 0
    owner_references: tuple[OwnerReference, ...] = ()
    annotations: RevisionAnnotations = RevisionAnnotations()


class RollingUpdate(FrozenPartialStruct, frozen=True):
    max_surge: int | str = "25%"


class DeploymentStrategy(FrozenPartialStruct, frozen=True):
    type: str = "RollingUpdate"
    rolling_update: RollingUpdate = RollingUpdate()


class TemplateMetadata(FrozenPartialStruct, frozen=True):
    labels: Labels = {}


class PodTemplate(FrozenPartialStruct, frozen=True):
    metadata: TemplateMetadata = TemplateMetadata()


class StatefulSetOrdinals(FrozenPartialStruct, frozen=True):
    start: int = 0


class WorkloadSpec(PartialStruct):
    replicas: int = 1
    # A label selector, or for a ReplicationController a plain map of labels.
    selector: dict[str, Any] = {}
    template: PodTemplate = PodTemplate()
    strategy: DeploymentStrategy = DeploymentStrategy()
    min_ready_seconds: int = 0
    progress_deadline_seconds: int = 600
    paused: bool = False
    pod_management_policy: str = ""
    ordinals: StatefulSetOrdinals = StatefulSetOrdinals()


class WorkloadStatus(FrozenPartialStruct, frozen=True):
    update_revision: str = ""


class WorkloadObject(ApiObject):
    metadata: WorkloadMetadata
    spec: WorkloadSpec
    status: WorkloadStatus = WorkloadStatus()
