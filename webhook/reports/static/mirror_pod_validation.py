"""Finds the fields for which every API server denies a static pod's mirror pod."""

from collections.abc import Iterator
from typing import Any

from webhook.api.meta import Manifest

_SERVICE_ACCOUNT_MESSAGE = "a mirror pod may not use a ServiceAccount; mount a kubeconfig from the host instead"
_SECRET_MESSAGE = "a mirror pod may not use a Secret; store the data on the host instead"
_CONFIG_MAP_MESSAGE = "a mirror pod may not use a ConfigMap; store the data on the host instead"
_STORAGE_MESSAGE = "a mirror pod may not use storage that depends on API objects; use a hostPath instead"
_GENERIC_MESSAGE = "a mirror pod may not have this; remove it"

# Keyed by field path, relative to the pod's spec. `*` matches every item of a list, or every value of a mapping.
_FORBIDDEN_FIELD_MESSAGES = {
    # The NodeRestriction and ServiceAccount plugins deny references to API objects.
    "serviceAccountName": _SERVICE_ACCOUNT_MESSAGE,
    "serviceAccount": _SERVICE_ACCOUNT_MESSAGE,
    "imagePullSecrets/*/name": "a mirror pod may not use a Secret; give the node's runtime the credentials instead",
    **{
        f"{group}/*/{pattern}": message
        for group in ("containers", "initContainers")
        for pattern, message in (
            ("env/*/valueFrom/secretKeyRef", _SECRET_MESSAGE),
            ("env/*/valueFrom/configMapKeyRef", _CONFIG_MAP_MESSAGE),
            ("envFrom/*/secretRef", _SECRET_MESSAGE),
            ("envFrom/*/configMapRef", _CONFIG_MAP_MESSAGE),
        )
    },
    "volumes/*/secret": _SECRET_MESSAGE,
    "volumes/*/*/secretRef": _SECRET_MESSAGE,
    "volumes/*/configMap": _CONFIG_MAP_MESSAGE,
    "volumes/*/persistentVolumeClaim": _STORAGE_MESSAGE,
    "volumes/*/ephemeral": _STORAGE_MESSAGE,
    "volumes/*/azureFile": _STORAGE_MESSAGE,
    "volumes/*/csi": _STORAGE_MESSAGE,
    "volumes/*/glusterfs": _STORAGE_MESSAGE,
    "volumes/*/projected/sources/*/secret": _SECRET_MESSAGE,
    "volumes/*/projected/sources/*/configMap": _CONFIG_MAP_MESSAGE,
    "volumes/*/projected/sources/*/serviceAccountToken": _SERVICE_ACCOUNT_MESSAGE,
    "volumes/*/projected/sources/*/clusterTrustBundle": _GENERIC_MESSAGE,
    "volumes/*/projected/sources/*/podCertificate": _GENERIC_MESSAGE,
    "resourceClaims": _GENERIC_MESSAGE,
    # API validation rejects these in a new pod that has a nodeName.
    "ephemeralContainers": _GENERIC_MESSAGE,
    "schedulingGates": _GENERIC_MESSAGE,
}


def find_forbidden_mirror_fields(spec: Manifest) -> Iterator[tuple[str, str]]:
    """Yield the JSON pointer and an error message for each forbidden field. Priority fields are checked separately."""
    for pattern, message in _FORBIDDEN_FIELD_MESSAGES.items():
        for pointer in _expand_path_pattern(spec, pattern.split("/"), "/spec"):
            yield pointer, message
    if spec.get("overhead") and not spec.get("runtimeClassName"):
        yield "/spec/overhead", "only a RuntimeClass may set this; remove it"


def _expand_path_pattern(value: Any, segments: list[str], pointer: str) -> Iterator[str]:
    if not segments:
        if value not in (None, "", []):
            yield pointer
    elif isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            if segments[0] in ("*", key):
                yield from _expand_path_pattern(child, segments[1:], f"{pointer}/{key}")
