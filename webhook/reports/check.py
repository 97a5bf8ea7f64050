"""The `check` report: the predicted admission result for each manifest, with the reasons."""

from webhook.admission.checks.config import check_shadowed_modes
from webhook.admission.checks.replicas import ReplicaInfo, extract_replica_info
from webhook.admission.decision import Finding
from webhook.admission.prediction import predict_admission
from webhook.admission.snapshot import Snapshot
from webhook.api.annotations import SPREAD_ANNOTATION
from webhook.api.decoding import ManifestError, convert_manifest, strip_nulls
from webhook.api.meta import PartialStruct
from webhook.api.node import Node
from webhook.api.pod_templates import build_pod_from_manifest, get_template_pointer
from webhook.documents.parser import Document, DocumentError
from webhook.formatting import escape_control_characters, format_list
from webhook.policy.resolver import PolicyResolver
from webhook.reports.analysis.spread_owners import OwnershipMetadata, find_unused_owners
from webhook.reports.analysis.workload_scaling import WorkloadScaling
from webhook.reports.files.findings import (
    check_duplicate_keys,
    check_schema,
    check_unsubstituted_variable,
    convert_document_error,
    locate_finding,
)
from webhook.reports.files.inputs import ManifestInputs
from webhook.reports.files.replica_counts import find_workload_ref
from webhook.reports.limits import check_input_limit_ranges
from webhook.reports.model import (
    ProgressCallback,
    Report,
    ReportFinding,
    WorkloadResult,
    build_report_changes,
    format_location,
    ignore_progress,
)
from webhook.reports.state import ClusterState, get_document_namespace


class _NameMetadata(PartialStruct):
    name: str = ""
    generate_name: str = ""
    namespace: str = ""


class _NamedObject(PartialStruct):
    metadata: _NameMetadata


def check_manifests(
    inputs: ManifestInputs, cluster_state: ClusterState, namespace: str, progress: ProgressCallback = ignore_progress
) -> Report:
    """Predict admission for each workload in `inputs`, which must already have been added to `cluster_state`.

    `namespace` applies to manifests without one.
    """
    snapshot = cluster_state.snapshot
    resolver = cluster_state.build_resolver()
    notes = [*cluster_state.notes, *inputs.notes, *_build_node_source_notes(inputs, snapshot)]
    report = Report(findings=cluster_state.findings + check_input_limit_ranges(inputs, snapshot), notes=notes)
    scaling = WorkloadScaling(
        [*cluster_state.running_workloads, *inputs.workloads], cluster_state.scaling_objects, namespace
    )
    for index, document in enumerate(inputs.workloads):
        progress("Checking", index, len(inputs.workloads))
        if target := find_workload_ref(document.value, get_document_namespace(document, namespace)):
            # The Rollout's pods are checked with the workload that has their template.
            if target not in scaling.manifests:
                note = f"is not checked, since its workloadRef, {target}, is not among the inputs."
                location = format_location(document.source, document.line)
                report.notes.append(f"The Rollout at {location} {escape_control_characters(note)}")
            continue
        try:
            report.results.append(_evaluate_workload(document, snapshot, resolver, scaling, namespace))
        except DocumentError as error:
            report.findings.append(convert_document_error(document, error))
    if snapshot.partial and report.results:
        node_assumption = (
            "" if snapshot.nodes.all_nodes else ", and nodes are assumed to have every key of spread.levels"
        )
        report.notes.append(
            f"The cluster's state is partial: an unknown PriorityClass is only a warning{node_assumption}. "
            "For a complete result, pass --state or --cluster."
        )
    report.findings = list(dict.fromkeys(report.findings))
    report.add_host_ip_note()
    report.add_warnings(check_shadowed_modes(resolver, snapshot.namespaces))
    report.add_warnings(_check_unused_owners(report, cluster_state, resolver, namespace))
    report.notes += _build_spread_opt_out_notes(report)
    return report


def _check_unused_owners(
    report: Report, cluster_state: ClusterState, resolver: PolicyResolver, namespace: str
) -> list[Finding]:
    """Check `spread.owners` only if the state contains pods, since operators' pods appear in no repository."""
    if not any(document.value["kind"] == "Pod" for document in cluster_state.running_workloads):
        return []
    pods = [result.pod for result in report.results]
    for document in cluster_state.running_workloads:
        try:
            pods.append(pod := build_pod_from_manifest(document.value, get_document_namespace(document, namespace)))
            convert_manifest(pod["metadata"], OwnershipMetadata)
        except ManifestError as error:
            raise document.build_error(error.path, f"{document.value['kind']}: {error}") from None
    return find_unused_owners(pods, cluster_state.snapshot, resolver)


def _build_spread_opt_out_notes(report: Report) -> list[str]:
    """Return a note that lists the workloads that opt out of spreading. An opt-out is intended, so not a warning."""
    titles = [
        result.title
        for result in report.results
        if result.pod["metadata"].get("annotations", {}).get(SPREAD_ANNOTATION) == "off"
    ]
    note = f'Not spread, as their pods are annotated {SPREAD_ANNOTATION}: "off": {format_list(titles)}.'
    return [escape_control_characters(note)] if titles else []


def _evaluate_workload(
    document: Document, snapshot: Snapshot, resolver: PolicyResolver, scaling: WorkloadScaling, default_namespace: str
) -> WorkloadResult:
    manifest, namespace = document.value, get_document_namespace(document, default_namespace)
    template_pointer, schema_findings = "", check_schema(document, snapshot.minor_version)
    try:
        metadata = convert_manifest({"metadata": strip_nulls(manifest.get("metadata")) or {}}, _NamedObject).metadata
        if not (name := metadata.name or metadata.generate_name):
            raise ManifestError("/metadata/name", "is missing")
        submitted_pod = build_pod_from_manifest(manifest, namespace)
        template_pointer = get_template_pointer(manifest)
        replicas = scaling.resolve_replicas(document)
        replica_info = ReplicaInfo(replicas.initial, max_replica_count=replicas.maximum)
        if replicas.initial != extract_replica_info(manifest).replica_count:
            manifest = manifest | {"spec": manifest["spec"] | {"replicas": replicas.initial}}
        pod, decision = predict_admission(submitted_pod, snapshot, resolver, manifest, replica_info)
    except ManifestError as error:
        manifest_error = ManifestError(template_pointer + error.path, error.cause)
        raise document.build_error(manifest_error.path, f"{manifest['kind']}: {manifest_error}") from None
    for finding in decision.findings:
        # A finding about a value such as `priorityClassName: ${CLASS}` does not apply to the rendered manifest.
        if check_unsubstituted_variable(document, template_pointer + finding.path):
            raise document.build_error(template_pointer + finding.path, finding.message)
    findings = [
        *(
            locate_finding(ReportFinding.from_admission(finding), document, template_pointer + finding.path)
            for finding in decision.findings
        ),
        *scaling.get_budget_findings(document),
        *check_duplicate_keys(document),
        *schema_findings,
    ]
    source = format_location(document.source, document.line)
    return WorkloadResult(
        source, manifest["kind"], namespace, name, decision.allowed, pod, build_report_changes(decision), findings
    )


def _build_node_source_notes(inputs: ManifestInputs, snapshot: Snapshot) -> list[str]:
    """Return a note that lists the files with Nodes, since even a test fixture's Node affects every spread result."""
    nodes = [(document.source, node) for document, node in inputs.state_objects if isinstance(node, Node)]
    used_files = [file for file, node in nodes if snapshot.nodes.get(node.metadata.name)]
    ignored_files = dict.fromkeys(file for file, node in nodes if not snapshot.nodes.get(node.metadata.name))
    notes = []
    if used_files:
        is_complete = len(used_files) >= len(snapshot.nodes)
        effect = "are treated as all of the cluster's nodes" if is_complete else "are added to the cluster's nodes"
        notes.append(f"The Nodes in {format_list(dict.fromkeys(used_files))} {effect}; use --exclude to skip a file.")
    if ignored_files:
        notes.append(f"The Nodes in {format_list(ignored_files)} only label or taint unknown nodes, and are ignored.")
    return list(map(escape_control_characters, notes))
