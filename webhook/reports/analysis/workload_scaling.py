"""Joins workload manifests with the autoscalers and the PodDisruptionBudgets that refer to them."""

from collections.abc import Iterable, Iterator

from webhook.api.decoding import ManifestError, convert_manifest, strip_nulls
from webhook.api.meta import ObjectRef, find_controller_reference
from webhook.api.workload import WorkloadObject
from webhook.documents.parser import Document
from webhook.documents.scaling import Autoscaler, DisruptionBudget
from webhook.reports.files.budgets import ReplicatedWorkload, check_budgets
from webhook.reports.files.replica_counts import SCALABLE_KINDS, ReplicaRange, ReplicaResolver, find_workload_ref
from webhook.reports.model import ReportFinding
from webhook.reports.state import get_document_namespace


class WorkloadScaling:
    """The replica counts and budget findings of `workloads`. Of several objects with one name, the last is used."""

    def __init__(
        self,
        workloads: Iterable[Document],
        scaling_objects: Iterable[tuple[Document, Autoscaler | DisruptionBudget]],
        default_namespace: str,
    ) -> None:
        self._default_namespace = default_namespace
        self.manifests = {self._build_ref(document): document.value for document in workloads}
        objects = {value.ref: (document, value) for document, value in scaling_objects}.values()
        self._resolver = ReplicaResolver(
            self.manifests, (value for _, value in objects if isinstance(value, Autoscaler))
        )
        budgets = [(document, value) for document, value in objects if isinstance(value, DisruptionBudget)]
        self._budget_findings = check_budgets(budgets, self._iter_replicated_workloads()) if budgets else {}

    def resolve_replicas(self, workload: Document) -> ReplicaRange:
        return self._resolver.resolve_range(self._build_ref(workload), workload.value)

    def get_budget_findings(self, workload: Document) -> list[ReportFinding]:
        return self._budget_findings.get(self._build_ref(workload), [])

    def _build_ref(self, workload: Document) -> ObjectRef:
        metadata = workload.value.get("metadata")
        name = str(metadata.get("name")) if isinstance(metadata, dict) else ""
        return ObjectRef(workload.value["kind"], get_document_namespace(workload, self._default_namespace), name)

    def _iter_replicated_workloads(self) -> Iterator[ReplicatedWorkload]:
        for ref, manifest in self.manifests.items():
            # A drain skips a DaemonSet's pods, and the pods of Jobs and of chart tests do not run for long.
            if ref.kind not in SCALABLE_KINDS or find_workload_ref(manifest, ref.namespace):
                continue
            try:
                workload = convert_manifest(strip_nulls(manifest), WorkloadObject)
            except ManifestError:
                continue  # The error is reported when the workload is evaluated.
            # The pods of a Deployment's ReplicaSet are counted with the Deployment.
            owner = find_controller_reference(workload.metadata.owner_references)
            if not owner or owner.kind not in SCALABLE_KINDS:
                replicas = self._resolver.resolve_range(ref, manifest)
                yield ReplicatedWorkload(ref, workload.spec.template.metadata.labels, replicas)
