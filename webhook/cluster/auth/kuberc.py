"""The credential plugin policy in kubectl's preferences file, kuberc."""

import os
import shutil
from pathlib import Path
from typing import Literal

import msgspec

from webhook.api.decoding import ManifestError, convert_manifest, strip_nulls
from webhook.api.meta import PartialStruct
from webhook.documents.files import read_text
from webhook.documents.parser import DocumentError, parse_documents
from webhook.errors import PodwrightError


class _AllowlistEntry(PartialStruct):
    command: str = ""
    # The deprecated name of `command`.
    name: str = ""


class _Preference(PartialStruct):
    policy: Literal["", "AllowAll", "DenyAll", "Allowlist"] = msgspec.field(default="", name="credentialPluginPolicy")
    allowlist: tuple[_AllowlistEntry, ...] = msgspec.field(default=(), name="credentialPluginAllowlist")


def require_allowed_plugin(command: str) -> None:
    """Raise PodwrightError if kuberc forbids the credential plugin `command`, or if its policy cannot be read."""
    explicit_path = os.environ.get("KUBERC")
    path = explicit_path or str(Path.home() / ".kube" / "kuberc")
    if path == "off" or os.environ.get("KUBECTL_KUBERC") == "false" or not (explicit_path or os.path.exists(path)):  # noqa: PTH110
        return
    preference = _read_preference(path)
    if preference.policy == "DenyAll":
        raise PodwrightError(f"the exec plugin {command} may not run: {path} has credentialPluginPolicy: DenyAll")
    if preference.policy == "Allowlist":
        allowed_commands = {_resolve_command(entry.command or entry.name) for entry in preference.allowlist}
        if _resolve_command(command) not in allowed_commands:
            raise PodwrightError(f"the exec plugin {command} may not run: credentialPluginAllowlist in {path} omits it")
    elif preference.allowlist:
        raise PodwrightError(f"{path}: credentialPluginAllowlist requires credentialPluginPolicy: Allowlist")


def _read_preference(path: str) -> _Preference:
    """Return the first Preference in the file, or the defaults if it has none."""
    for document in parse_documents(read_text(path), path):
        if isinstance(document, DocumentError):
            raise document
        if isinstance(document.value, dict) and document.value.get("kind") == "Preference":
            try:
                return convert_manifest(strip_nulls(document.value), _Preference)
            except ManifestError as error:
                raise PodwrightError(f"{path}: {error}") from None
    return _Preference()


def _resolve_command(command: str) -> str:
    return shutil.which(command) or command
