"""Validates static pod files and sets their priority, since admission webhooks cannot mutate static pods."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from webhook.api.json_pointer import format_field_path
from webhook.api.meta import Manifest
from webhook.api.pod_templates import get_group_kind
from webhook.api.priority import NODE_CRITICAL, SYSTEM_CLASSES
from webhook.documents.files import decode_text, encode_text, get_source_name, read_bytes
from webhook.documents.parser import Document, DocumentError, parse_documents
from webhook.documents.rewrite import replace_file, set_spec_fields
from webhook.documents.state import validate_api_object
from webhook.formatting import escape_control_characters, quote_text
from webhook.reports.files.findings import (
    build_finding_at,
    build_unreadable_finding,
    check_duplicate_keys,
    check_schema,
)
from webhook.reports.model import Report, ReportChange, ReportFinding, WorkloadResult, format_location
from webhook.reports.state import get_document_namespace
from webhook.reports.static.mirror_pod_validation import find_forbidden_mirror_fields

_EARLY_SHUTDOWN_MESSAGE = "the kubelet stops it with the non-critical pods at shutdown"
_MIRROR_POD_DENIED = "static/mirror-refused"
# `--write` overwrites these fields, so a wrong type in them does not make a file unreadable.
_PRIORITY_FIELDS = ("/spec/priorityClassName", "/spec/priority", "/spec/preemptionPolicy")


def check_static_pods(
    paths: Iterable[str], *, write: bool, original_contents: dict[str, bytes], minor_version: int
) -> Report:
    """Validate the static pods in `paths`. If `write` is set, set their priority fields in place.

    Each file's content is added to `original_contents` before it is replaced, so that the caller has it even after
    an interruption.
    """
    report = Report()
    paths_by_pod: dict[tuple[Path, str], str] = {}
    for path in _iter_static_pod_files(paths, report):
        try:
            result = _process_static_pod_file(path, write, original_contents, minor_version)
        except DocumentError as error:
            report.findings.append(build_unreadable_finding(error))
            continue
        report.results.append(result)
        if (first_path := paths_by_pod.setdefault((Path(path).parent, result.title), path)) != path:
            message = (
                f"{format_location(first_path, None)} defines the same pod, and the kubelet reads every file "
                "whose name does not start with a dot; move one out of the directory"
            )
            result.findings.append(ReportFinding("static/duplicate", "warning", message, format_location(path, None)))
    if write and any(result.changes for result in report.results):
        report.notes.append("The kubelet restarts the pod of each file that was changed.")
    elif any(map(is_unmarked, report.results)):
        report.notes.append("--write marks these files. The kubelet restarts the pod of each file that it changes.")
    return report


def is_unmarked(result: WorkloadResult) -> bool:
    """Return True if `--write` would change the pod's priority fields."""
    return bool(_compute_priority_updates(result.pod["spec"]))


def _iter_static_pod_files(paths: Iterable[str], report: Report) -> Iterator[str]:
    """Yield `paths`, expanding a directory as the kubelet does: all non-hidden files of any suffix, not recursively."""
    for path in paths:
        try:
            if path == "-" or not Path(path).is_dir():
                yield path
                continue
            files = [str(entry) for entry in sorted(Path(path).iterdir()) if entry.name[0] != "." and entry.is_file()]
        except OSError as error:
            report.findings.append(
                build_unreadable_finding(DocumentError(path, None, error.strerror or "cannot be read"))
            )
            continue
        yield from files


def _process_static_pod_file(
    path: str, write: bool, original_contents: dict[str, bytes], minor_version: int
) -> WorkloadResult:
    data = read_bytes(path)
    text = decode_text(data, get_source_name(path))
    document = _parse_single_pod(text, get_source_name(path))
    pod, spec = document.value, document.value["spec"]
    updates, schema_findings = (
        _compute_priority_updates(spec),
        check_schema(document, minor_version, ignored_pointers=_PRIORITY_FIELDS),
    )
    findings, changes = list(_check_priority_fields(document)) if updates else [], []
    if write and updates:
        original_contents[path] = data
        replace_file(path, encode_text(set_spec_fields(text, document, updates), data))
        changes = [
            ReportChange("critical", f"/spec/{key}", value, _format_previous_value(spec.get(key)))
            for key, value in updates.items()
        ]
        pod, findings = pod | {"spec": spec | updates}, []
    findings += [
        build_finding_at(
            document,
            pointer,
            _MIRROR_POD_DENIED,
            "error",
            escape_control_characters(f"{format_field_path(pointer)}: {message}"),
        )
        for pointer, message in find_forbidden_mirror_fields(spec)
    ]
    return WorkloadResult(
        source=format_location(document.source, document.line),
        kind="Pod",
        namespace=get_document_namespace(document, "default"),
        name=str(pod["metadata"]["name"]),
        allowed=all(finding.id != _MIRROR_POD_DENIED for finding in findings),
        pod=pod,
        changes=changes,
        findings=findings + check_duplicate_keys(document) + schema_findings,
    )


def _parse_single_pod(text: str, source: str) -> Document:
    documents = []
    for document in parse_documents(text, source):
        if isinstance(document, DocumentError):
            raise document
        documents.append(document)
    if not documents:
        raise DocumentError(source, None, "is empty")
    first_document, *extra_documents = documents
    if extra_documents:
        raise extra_documents[0].build_error(
            "", "a second document starts here, but the kubelet reads one pod from a file; split it"
        )
    if (kind := get_group_kind(validate_api_object(first_document))) != ("", "Pod"):
        raise first_document.build_error(
            "/kind", f"is of kind {quote_text(kind[1])}, but the kubelet reads only a Pod from a file"
        )
    match first_document.value:
        case {"metadata": {"name": str()}, "spec": {"containers": [_, *_]}}:
            return first_document
    raise first_document.build_error("", "the pod needs a metadata.name and spec.containers")


def _compute_priority_updates(spec: Manifest) -> dict[str, str | int]:
    """Return the priority fields that `spec` must change, with their new values.

    The class is system-node-critical, unless `spec` has the name of system-cluster-critical, or its value and no name.
    """
    name = spec.get("priorityClassName")
    matching_classes = (
        system_class
        for system_class in SYSTEM_CLASSES.values()
        if (name == system_class.metadata.name if name else spec.get("priority") == system_class.value)
    )
    desired_class = next(matching_classes, NODE_CRITICAL)
    fields: dict[str, str | int] = {"priorityClassName": desired_class.metadata.name, "priority": desired_class.value}
    if spec.get("preemptionPolicy") is not None:
        fields["preemptionPolicy"] = desired_class.preemption_policy
    return {key: value for key, value in fields.items() if spec.get(key) != value}


def _check_priority_fields(document: Document) -> Iterator[ReportFinding]:
    spec = document.value["spec"]
    name, priority = spec.get("priorityClassName"), spec.get("priority")
    updates = _compute_priority_updates(spec)
    remediation = "set " + " and ".join(f"{key}: {value}" for key, value in updates.items())

    def build_finding(finding_id: str, key: str, message: str) -> ReportFinding:
        return build_finding_at(document, f"/spec/{key}", finding_id, "error", f"{message}; {remediation}")

    if not name and priority not in (None, 0):
        message = (
            "a priority without its priorityClassName gets the mirror pod denied, so the scheduler cannot see this pod"
        )
        yield build_finding(_MIRROR_POD_DENIED, "priority", message)
    elif not name:
        yield build_finding("static/unmarked", "priority", f"the pod has no priority, so {_EARLY_SHUTDOWN_MESSAGE}")
    elif "priorityClassName" in updates:
        yield build_finding("static/unmarked", "priorityClassName", f"{quote_text(str(name))} is not a critical class")
    elif priority is None:
        message = f"a static pod's class name is ignored on its node, so {_EARLY_SHUTDOWN_MESSAGE}"
        yield build_finding("static/name-only", "priorityClassName", message)
    elif "priority" in updates:
        message = f"priority {json.dumps(priority)} is not the value of {name}, which gets the mirror pod denied"
        yield build_finding(_MIRROR_POD_DENIED, "priority", message)
    if "preemptionPolicy" in updates and not (name and "priorityClassName" in updates):
        message = "a preemptionPolicy other than its class's gets the mirror pod denied"
        yield build_finding(_MIRROR_POD_DENIED, "preemptionPolicy", message)


def _format_previous_value(previous_value: object) -> str:
    return "it was not set" if previous_value is None else f"it was {json.dumps(previous_value, ensure_ascii=False)}"
