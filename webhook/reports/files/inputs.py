"""Reads manifest files, and classifies their documents as workloads, cluster state or configs."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from webhook.admission.snapshot import StateObject
from webhook.api.decoding import ManifestError
from webhook.api.meta import ObjectRef
from webhook.api.pod_templates import build_pod_from_manifest, is_pod_or_workload
from webhook.documents.config import ConfigError, find_config
from webhook.documents.files import FileListing, get_source_name, parse_manifests, read_text
from webhook.documents.kustomize import KUSTOMIZATION_FILES, ManifestRepository, parse_helm_sources
from webhook.documents.parser import Document, DocumentError
from webhook.documents.scaling import Autoscaler, DisruptionBudget, decode_scaling_object
from webhook.documents.state import decode_state_object, validate_api_object
from webhook.errors import PodwrightError
from webhook.formatting import escape_control_characters, format_list, quote_text
from webhook.policy.config import Config
from webhook.reports.files.findings import (
    NOT_RENDERED,
    build_finding_at,
    build_unreadable_finding,
    check_duplicate_keys,
    check_schema,
    convert_document_error,
)
from webhook.reports.model import UNREADABLE, ProgressCallback, ReportFinding, format_location, ignore_progress

_NO_MANIFESTS_MESSAGE = "there are no manifests in it"


@dataclass
class ManifestInputs:
    workloads: list[Document] = field(default_factory=list)
    state_objects: list[tuple[Document, StateObject]] = field(default_factory=list)
    scaling_objects: list[tuple[Document, Autoscaler | DisruptionBudget]] = field(default_factory=list)
    configs: list[tuple[Document, Config]] = field(default_factory=list)
    findings: list[ReportFinding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    skipped_count: int = 0
    files: list[str] = field(default_factory=list)
    # The Helm templates that standard input was rendered from, as `parse_helm_sources` returns them.
    stdin_template_sources: list[tuple[int, str]] = field(default_factory=list)

    def find_config(self) -> tuple[Document, Config] | None:
        """Return the first config and its document. Raise `PodwrightError` if another config differs from it."""
        if not self.configs:
            return None
        first_document, config = self.configs[0]
        for other_document, other_config in self.configs:
            if other_config != config:
                locations = " and ".join(
                    format_location(document.source, document.line) for document in (first_document, other_document)
                )
                raise PodwrightError(f"{locations} are different Podwright configs; choose one with --config")
        return first_document, config


def read_inputs(
    paths: Sequence[str],
    namespace: str,
    *,
    exclude: Sequence[str] = (),
    skip_other_files: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> ManifestInputs:
    """Read the files and directories in `paths`. `namespace` applies to state objects without one.

    An invalid document becomes a finding, and reading continues. Raise `PodwrightError` if no file has a document.
    """
    listing = FileListing(paths, exclude)
    reader = _ManifestFileReader(ManifestRepository(path for path in listing.files if path != "-"), namespace, progress)
    inputs = reader.inputs
    inputs.files, inputs.notes = listing.files, list(_format_skipped_file_notes(listing))
    # A directory may contain YAML for other tools, but an explicitly named file is expected to contain manifests.
    manifest_paths = set() if skip_other_files else set(paths)
    empty_paths = [
        path for path in listing.files if not reader.read_file(path, expect_manifests=path in manifest_paths)
    ]
    if len(empty_paths) == len(listing.files) and not skip_other_files and not listing.excluded:
        sources = ", ".join(map(get_source_name, paths))
        message = ". ".join([f"{sources}: {_NO_MANIFESTS_MESSAGE}", *inputs.notes])
        raise PodwrightError(escape_control_characters(message))
    for path in filter(manifest_paths.__contains__, empty_paths):
        if path == "-":  # The command that writes to the pipe may have failed.
            inputs.findings.append(ReportFinding(UNREADABLE, "error", _NO_MANIFESTS_MESSAGE, get_source_name(path)))
        else:
            inputs.findings.append(
                ReportFinding("input/empty", "warning", _NO_MANIFESTS_MESSAGE, escape_control_characters(path))
            )
    # A file that is read once for each of several namespaces produces duplicate findings.
    inputs.findings = list(dict.fromkeys(inputs.findings + _find_conflicting_definitions(inputs)))
    return inputs


class _ManifestFileReader:
    """Classifies the documents of each file into `inputs`."""

    def __init__(self, repository: ManifestRepository, namespace: str, progress: ProgressCallback) -> None:
        self.inputs = ManifestInputs()
        self._repository, self._namespace, self._progress = repository, namespace, progress
        self._document_count = 0

    def read_file(self, path: str, *, expect_manifests: bool) -> bool:
        """Add the documents in `path` to `inputs`. Return False if the file is empty."""
        if path != "-" and (reason := self._repository.explain_unrendered_file(path)):
            self._add_not_rendered_warning(path, reason)
            return True
        if not expect_manifests and self._repository.is_chart_values(path):
            self.inputs.skipped_count += 1
            return True
        # kustomize accepts a kustomization without a kind.
        expect_manifests = expect_manifests and Path(path).name not in KUSTOMIZATION_FILES
        namespaces, initial_count = self._repository.list_namespaces(path), self._document_count
        unlisted_reason = None if path == "-" else self._repository.explain_unlisted_file(path)
        for document in self._read_documents(path):
            self._document_count += 1
            self._progress("Reading", self._document_count, None)
            if isinstance(document, Document):
                self._process_document(document, path, namespaces, unlisted_reason, expect_manifests=expect_manifests)
            elif not expect_manifests and "templates" in Path(os.path.relpath(path)).parts[:-1]:
                self._add_not_rendered_warning(path, "this looks like a template; render it, and check the result")
            else:
                self.inputs.findings.append(build_unreadable_finding(document))
        return self._document_count > initial_count

    def _read_documents(self, path: str) -> Iterator[Document | DocumentError]:
        try:
            text = read_text(path)
        except DocumentError as error:
            return iter([error])
        if path == "-":
            self.inputs.stdin_template_sources = parse_helm_sources(text)
        return parse_manifests(text, get_source_name(path))

    def _process_document(
        self,
        document: Document,
        path: str,
        namespaces: list[str],
        unlisted_reason: str | None,
        *,
        expect_manifests: bool,
    ) -> None:
        if not expect_manifests and not _is_manifest_like(document.value):
            self.inputs.skipped_count += 1
        elif unlisted_reason and _is_workload_fragment(document):
            self._add_not_rendered_warning(path, unlisted_reason)
        else:
            try:
                for namespace in namespaces:
                    self._classify_document(_override_namespace(document, namespace) if namespace else document)
            except DocumentError as error:
                self.inputs.findings.append(convert_document_error(document, error))
            except ConfigError as error:
                self.inputs.findings += [
                    build_unreadable_finding(DocumentError(document.source, line or document.line, message))
                    for line, message in error.problems
                ]

    def _classify_document(self, document: Document) -> None:
        inputs = self.inputs
        if is_pod_or_workload(validate_api_object(document)):
            inputs.workloads.append(document)
            return
        if state_object := decode_state_object(document, self._namespace):
            inputs.findings += check_schema(document)
            inputs.state_objects.append((document, state_object))
        elif scaling_object := decode_scaling_object(document, self._namespace):
            inputs.scaling_objects.append((document, scaling_object))
        elif config := find_config(document):
            inputs.configs.append((document, config))
        else:
            inputs.skipped_count += 1
        inputs.findings += check_duplicate_keys(document)

    def _add_not_rendered_warning(self, path: str, message: str) -> None:
        self.inputs.findings.append(
            ReportFinding(NOT_RENDERED, "warning", escape_control_characters(message), escape_control_characters(path))
        )


def _is_manifest_like(value: object) -> bool:
    match value:
        case {"kind": "Config"} | {"apiVersion": _, "metadata": _}:
            return True
        case {"kind": _, **rest}:  # Other tools also use a `kind` key.
            return not rest.keys().isdisjoint(("apiVersion", "metadata", "spec"))
        case [{"apiVersion": _, "kind": _}, *_]:  # Manifests in a plain list, which kubectl rejects.
            return True
    return False


def _is_workload_fragment(document: Document) -> bool:
    """Return True for a workload without containers or images, which is probably a patch."""
    if not isinstance(document.value, dict) or not is_pod_or_workload(document.value):
        return False
    try:
        containers = build_pod_from_manifest(document.value, "")["spec"].get("containers")
    except ManifestError:
        return True
    match containers:
        case [_, *_]:
            return any(isinstance(container, dict) and "image" not in container for container in containers)
    return not containers


def _override_namespace(document: Document, namespace: str) -> Document:
    """Return `document` as a kustomization's `namespace` field would transform it."""
    match document.value:
        case {"kind": "Namespace", "metadata": dict()}:
            return document.with_metadata(name=namespace)
        case {"kind": kind, "metadata": dict()} if kind not in ("Node", "PriorityClass"):
            return document.with_metadata(namespace=namespace)
    return document


def _format_skipped_file_notes(listing: FileListing) -> Iterator[str]:
    if listing.hidden:
        yield escape_control_characters(f"Hidden, and read only if named: {format_list(listing.hidden)}.")
    if listing.excluded:
        yield escape_control_characters(f"Excluded: {format_list(listing.excluded)}.")


def _find_conflicting_definitions(inputs: ManifestInputs) -> list[ReportFinding]:
    """Warn of objects with conflicting definitions, as when overlays for several environments are read together."""
    findings = []
    objects: list[tuple[ObjectRef, Document, object]] = [
        (ObjectRef(type(value).__name__, value.metadata.namespace, value.metadata.name), document, value)
        for document, value in inputs.state_objects
    ]
    objects += [(value.ref, document, value) for document, value in inputs.scaling_objects]
    definitions: dict[ObjectRef, tuple[Document, object]] = {}
    for ref, document, value in objects:
        previous_document, previous_value = definitions.get(ref, (document, value))
        if previous_value != value:
            message = (
                f"{ref.kind} {quote_text(ref.name)} differs from the one at "
                f"{format_location(previous_document.source, previous_document.line)}, "
                "and only this one is used; check them separately"
            )
            findings.append(build_finding_at(document, "", "input/defined-twice", "warning", message))
        definitions[ref] = document, value
    return findings
