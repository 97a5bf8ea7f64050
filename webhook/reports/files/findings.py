"""Builds findings that point to a line of a document."""

import re

from msgspec.structs import replace

from webhook.api.features import NEWEST_MINOR_VERSION
from webhook.api.json_pointer import format_field_path
from webhook.documents.parser import Document, DocumentError
from webhook.documents.schema import find_schema_errors
from webhook.formatting import escape_control_characters, quote_text
from webhook.reports.model import UNREADABLE, ReportFinding, Severity

NOT_RENDERED = "input/not-rendered"
# The syntax of Flux and envsubst, `${NAME}`, `${NAME:=default}` and `$NAME`, and that of kustomize, `$(NAME)`.
_VARIABLE_PATTERN = re.compile(r"\$\{[A-Za-z_][^}]*\}|\$\([A-Za-z_][\w.-]*\)|\$[A-Za-z_]\w*")


def build_unreadable_finding(error: DocumentError) -> ReportFinding:
    return ReportFinding(
        UNREADABLE, "error", escape_control_characters(error.cause), escape_control_characters(error.source), error.line
    )


def check_unsubstituted_variable(document: Document, pointer: str) -> ReportFinding | None:
    """Return a warning if the string, or the map of strings, at `pointer` contains a variable."""
    value = document.find_field(pointer)[1]
    texts = list(value.values()) if isinstance(value, dict) else [value]
    if not all(isinstance(text, str) for text in texts) or not (match := _VARIABLE_PATTERN.search(" ".join(texts))):
        return None
    command = "kubectl kustomize" if match[0].startswith("$(") else "flux envsubst` or `envsubst"
    message = (
        f"{format_field_path(pointer)} has the unsubstituted variable {match[0]}, so this document is not checked; "
        f"pipe in the output of `{command}`"
    )
    return build_finding_at(document, pointer, NOT_RENDERED, "warning", escape_control_characters(message))


def convert_document_error(document: Document, error: DocumentError) -> ReportFinding:
    """Return the finding for `error` in `document`: only a warning if a variable is the cause."""
    return check_unsubstituted_variable(document, error.pointer) or build_unreadable_finding(error)


def locate_finding(finding: ReportFinding, document: Document, pointer: str) -> ReportFinding:
    """Return a copy of `finding` that points to the field at the JSON `pointer` in `document`."""
    file = escape_control_characters(document.source)
    return replace(finding, file=file, line=document.get_line_number(pointer), namespace=None)


def build_finding_at(
    document: Document, pointer: str, finding_id: str, severity: Severity, message: str
) -> ReportFinding:
    return locate_finding(ReportFinding(finding_id, severity, message), document, pointer)


def check_duplicate_keys(document: Document) -> list[ReportFinding]:
    return [
        ReportFinding(
            "input/duplicate-key",
            "warning",
            f"the key {quote_text(key)} is given twice, and only this one is used; remove one",
            escape_control_characters(document.source),
            line,
        )
        for key, line in document.duplicate_keys
    ]


def check_schema(
    document: Document, minor_version: int = NEWEST_MINOR_VERSION, ignored_pointers: tuple[str, ...] = ()
) -> list[ReportFinding]:
    """Return warnings for unknown and missing fields in 1.`minor_version`, except those at `ignored_pointers`.

    Raise `DocumentError` for a wrong type or an invalid enumerated value, which the API server rejects.
    """
    findings = []
    for error in find_schema_errors(document.value, minor_version):
        if error.pointer in ignored_pointers:
            continue
        if error.kind in ("wrong-type", "invalid-value"):
            raise document.build_error(error.pointer, f"{document.value['kind']}: {error.message}")
        findings.append(
            build_finding_at(
                document, error.pointer, "input/misplaced-field", "warning", escape_control_characters(error.message)
            )
        )
    return findings
