"""Encodes a Decision as an AdmissionReview response."""

import msgspec

from webhook.admission.decision import Decision, Finding
from webhook.api.meta import PartialStruct
from webhook.formatting import escape_control_characters

# Above a total of 4,096 characters, the API server truncates each warning to 256 and drops those that still do not
# fit. Part of that total is left for other webhooks.
_MAX_WARNING_LENGTH = 256
_MAX_TOTAL_WARNING_LENGTH = 3500
_MAX_DENIAL_LENGTH = 16_000

_encode_json = msgspec.json.Encoder().encode


class _AdmissionStatus(PartialStruct):
    code: int
    reason: str
    message: str


class _AdmissionResponse(PartialStruct):
    uid: str
    allowed: bool
    patch_type: str | None = None
    patch: bytes | None = None
    warnings: list[str] | None = None
    status: _AdmissionStatus | None = None


class _AdmissionReviewResponse(PartialStruct):
    api_version: str
    kind: str
    response: _AdmissionResponse


def encode_response(uid: str, decision: Decision) -> bytes:
    response = _AdmissionResponse(uid, decision.allowed)
    if decision.patch:
        response.patch_type, response.patch = "JSONPatch", _encode_json(decision.patch)
    if findings := decision.findings:
        if not decision.allowed:
            errors = [str(finding) for finding in findings if finding.severity == "error"]
            message = "\n".join(_truncate_messages(errors, _MAX_DENIAL_LENGTH))
            response.status = _AdmissionStatus(403, "Forbidden", message)
            findings = [finding for finding in findings if finding.severity != "error"]
        response.warnings = format_warnings(findings) or None
    return _encode_json(_AdmissionReviewResponse("admission.k8s.io/v1", "AdmissionReview", response))


def format_warnings(findings: list[Finding]) -> list[str]:
    """Return `findings` as deduplicated warnings within the API server's length limits."""
    # The API server silently drops a warning that contains a newline or a tab.
    warnings = [_truncate_warning(escape_control_characters(str(finding))) for finding in findings]
    return _truncate_messages(warnings, _MAX_TOTAL_WARNING_LENGTH)


def _truncate_warning(text: str) -> str:
    """Remove the middle of an overlong `text`, because a message ends with its remediation."""
    half_length = (_MAX_WARNING_LENGTH - len("...")) // 2
    return text if len(text) <= _MAX_WARNING_LENGTH else f"{text[:half_length]}...{text[-half_length:]}"


def _truncate_messages(messages: list[str], max_total_length: int) -> list[str]:
    """Deduplicate `messages`, and replace those beyond `max_total_length` with a count. The first always stays."""
    unique_messages = list(dict.fromkeys(messages))
    for count, message in enumerate(unique_messages):
        max_total_length -= len(message)
        if max_total_length < 0 and count:
            return [
                *unique_messages[:count],
                f"and {len(unique_messages) - count} more; `podwright check` lists them all",
            ]
    return unique_messages
