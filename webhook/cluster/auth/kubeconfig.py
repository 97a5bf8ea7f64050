"""Reads and merges kubeconfig files as kubectl does.

The `kubernetes` package takes `current-context` from the last file, and fails on an empty file.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from webhook.api.decoding import strip_nulls
from webhook.documents.files import read_text
from webhook.documents.parser import DocumentError, parse_documents
from webhook.errors import PodwrightError
from webhook.formatting import quote_text


class KubeconfigSection(msgspec.Struct, rename="kebab", omit_defaults=True):
    """A part of a kubeconfig. Like kubectl, it ignores unknown fields."""


class NamedExtension(KubeconfigSection):
    name: str = ""
    extension: Any = None


class ClusterInfo(KubeconfigSection):
    server: str = ""
    tls_server_name: str = ""
    insecure_skip_tls_verify: bool = False
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    proxy_url: str = ""
    disable_compression: bool = False
    extensions: list[NamedExtension] = []


class ExecEnvVar(KubeconfigSection):
    name: str
    value: str = ""


class ExecConfig(KubeconfigSection, rename="camel"):
    command: str = ""
    api_version: str = ""
    args: list[str] = []
    env: list[ExecEnvVar] = []
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: Literal["", "Never", "IfAvailable", "Always"] = ""


class AuthProviderConfig(KubeconfigSection):
    name: str = ""
    config: dict[str, str] = {}


class AuthInfo(KubeconfigSection):
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    token: str = ""
    token_file: str = msgspec.field(default="", name="tokenFile")
    username: str = ""
    password: str = ""
    as_user: str = msgspec.field(default="", name="as")
    as_uid: str = ""
    as_groups: list[str] = []
    as_user_extra: dict[str, list[str]] = {}
    auth_provider: AuthProviderConfig | None = None
    exec: ExecConfig | None = None


class KubeconfigContext(KubeconfigSection):
    cluster: str = ""
    user: str = ""
    namespace: str = ""


class _NamedEntry(KubeconfigSection):
    """An item of `clusters`, `users` or `contexts`. Only the field for that list is set."""

    name: str = ""
    cluster: ClusterInfo = msgspec.field(default_factory=ClusterInfo)
    user: AuthInfo = msgspec.field(default_factory=AuthInfo)
    context: KubeconfigContext = msgspec.field(default_factory=KubeconfigContext)


class _KubeconfigFile(KubeconfigSection):
    current_context: str = ""
    clusters: list[_NamedEntry] = []
    users: list[_NamedEntry] = []
    contexts: list[_NamedEntry] = []


@dataclass(frozen=True)
class ResolvedKubeconfig:
    """A context with its cluster and user. All paths in them are absolute."""

    # The files and the context, for error messages.
    source: str
    context: KubeconfigContext
    cluster: ClusterInfo
    user: AuthInfo


def resolve_kubeconfig(path: str | None, context_name: str | None) -> ResolvedKubeconfig:
    """Load the context `context_name`, or the current context, from `path` or from kubectl's default files.

    The first file that sets `current-context`, or that has an entry of a given name, takes precedence.
    """
    paths = _find_kubeconfig_paths(path)
    files, source = list(map(_read_kubeconfig_file, paths)), os.pathsep.join(map(str, paths))

    def get_entry(kind: str, name: str) -> _NamedEntry:
        entries: Iterable[_NamedEntry] = (entry for file in files for entry in getattr(file, f"{kind}s"))
        for entry in entries:
            if entry.name == name:
                return entry
        raise PodwrightError(f"{source}: there is no {kind} {quote_text(name)}")

    name = context_name or next((file.current_context for file in files if file.current_context), "")
    if not name:
        raise PodwrightError(f"{source}: current-context is not set; pass --context")
    context = get_entry("context", name).context
    user = get_entry("user", context.user).user if context.user else AuthInfo()
    cluster = get_entry("cluster", context.cluster).cluster
    return ResolvedKubeconfig(f"{source}: context {quote_text(name)}", context, cluster, user)


def _find_kubeconfig_paths(explicit_path: str | None) -> list[Path]:
    path_list = os.path.expanduser(explicit_path) if explicit_path else os.environ.get("KUBECONFIG")  # noqa: PTH111
    path_list = path_list or str(Path.home() / ".kube" / "config")
    # Only KUBECONFIG is a list. A missing file in it is skipped.
    candidates = [path_list] if explicit_path else filter(None, path_list.split(os.pathsep))
    try:
        existing_paths = [path.absolute() for path in map(Path, candidates) if path.exists()]
    except OSError as error:
        raise PodwrightError(f"{error.filename}: {error.strerror}") from None
    if not existing_paths:
        raise PodwrightError(f"{path_list}: no such kubeconfig; pass --kubeconfig or set KUBECONFIG")
    return existing_paths


def _read_kubeconfig_file(path: Path) -> _KubeconfigFile:
    document = next(parse_documents(read_text(str(path)), str(path)), None)
    if isinstance(document, DocumentError):
        raise document
    try:
        # Tools write `env: null` and the like for a field that is not set.
        file = msgspec.convert(strip_nulls(document.value) if document else {}, _KubeconfigFile)
    except msgspec.ValidationError as error:
        raise PodwrightError(f"{path}: unusable kubeconfig: {error}") from None
    for field, entries in (("clusters", file.clusters), ("users", file.users), ("contexts", file.contexts)):
        names = [entry.name for entry in entries]
        for entry in entries:
            if names.count(entry.name) > 1:
                raise PodwrightError(f"{path}: {field} has the name {quote_text(entry.name)} twice")
            _resolve_relative_paths(entry.cluster, entry.user, path.parent)
    return file


def _resolve_relative_paths(cluster: ClusterInfo, user: AuthInfo, base_directory: Path) -> None:
    """Make the paths in `cluster` and `user` absolute. `base_directory` contains their kubeconfig file."""

    def resolve_path(path: str) -> str:
        return path and os.path.normpath(base_directory / path)

    cluster.certificate_authority = resolve_path(cluster.certificate_authority)
    user.client_certificate = resolve_path(user.client_certificate)
    user.client_key = resolve_path(user.client_key)
    user.token_file = resolve_path(user.token_file)
    # A bare command is looked up in PATH.
    if user.exec and os.sep in user.exec.command:
        user.exec.command = resolve_path(user.exec.command)
