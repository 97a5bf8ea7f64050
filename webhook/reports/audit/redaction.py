"""Redaction of the pod fields that often hold credentials."""

from typing import Any

from webhook.api.annotations import APPLIED_ANNOTATION

REDACTED = "(redacted)"
_SENSITIVE_LIST_FIELDS = ("command", "args")
_SENSITIVE_NAME_VALUE_FIELDS = ("env", "httpHeaders")
_SENSITIVE_MAP_FIELDS = ("annotations", "options", "volumeAttributes")
_SENSITIVE_STRING_FIELDS = ("path", "repository")
_OMITTED_FIELDS = ("managedFields", "status")


def redact_secrets(value: Any, key: str = "") -> Any:
    """Return a copy of `value`, a pod or its field `key`, with free-text values replaced by `REDACTED`."""
    if isinstance(value, list):
        if key in _SENSITIVE_NAME_VALUE_FIELDS:
            return [entry | {"value": REDACTED} if "value" in entry else entry for entry in value]
        return [REDACTED] if key in _SENSITIVE_LIST_FIELDS else [redact_secrets(item) for item in value]
    if not isinstance(value, dict) or key in ("labels", "matchLabels", "nodeSelector"):
        return value
    if key in _SENSITIVE_MAP_FIELDS:
        return {name: text if name == APPLIED_ANNOTATION else REDACTED for name, text in value.items()}
    if key in ("httpGet", "gitRepo"):
        value = value | {name: REDACTED for name in _SENSITIVE_STRING_FIELDS if name in value}
    return {name: redact_secrets(child, name) for name, child in value.items() if name not in _OMITTED_FIELDS}
