"""Resolves the API server's address and the client's credentials as kubectl does, or fails.

This module selects the credentials. The `kubernetes` package then loads them.
"""

import base64
import os
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, urlsplit

import msgspec
from kubernetes.aio.client import Configuration
from kubernetes.aio.config import ConfigException, load_incluster_config, load_kube_config_from_dict

from webhook.cluster.auth.exec_plugin import run_exec_plugin
from webhook.cluster.auth.kubeconfig import (
    AuthInfo,
    AuthProviderConfig,
    ClusterInfo,
    ResolvedKubeconfig,
    resolve_kubeconfig,
)
from webhook.cluster.auth.proxy import resolve_proxy_url
from webhook.errors import PodwrightError
from webhook.formatting import escape_control_characters, quote_text

HeaderPairs = tuple[tuple[str, str], ...]
# What the `kubernetes` package raises for a file that is missing, empty or not text.
_CREDENTIAL_READ_ERRORS = (ConfigException, OSError, ValueError)


@dataclass(frozen=True)
class Credentials:
    configuration: Configuration
    # The namespace that commands use without --namespace.
    namespace: str = "default"
    # The name of the kubeconfig's user, and the headers for its `as` fields.
    user_name: str = ""
    impersonation_headers: HeaderPairs = ()

    @property
    def identity(self) -> tuple[str, str, HeaderPairs]:
        """The values that must not change when the credentials are reloaded."""
        return self.configuration.host, self.user_name, self.impersonation_headers

    async def get_authorization_header(self) -> dict[str, str]:
        """Return the Authorization header, or {} without a token. In a pod, the token file is reread every minute."""
        try:
            value = (await self.configuration.get_api_key_with_prefix("BearerToken") or "").strip()
        except _CREDENTIAL_READ_ERRORS as error:
            raise PodwrightError(f"cannot read the service account's token: {error}") from None
        if not value.isprintable():
            raise PodwrightError("the token contains a line break or another control character")
        return {"Authorization": value} if value else {}


@dataclass(frozen=True)
class InClusterSource:
    """The service account of the pod that this runs in."""

    async def load_credentials(self) -> Credentials:
        if not os.environ.get("KUBERNETES_SERVICE_HOST"):
            raise PodwrightError("not running in a cluster; pass --kubeconfig, or --state to run without a cluster")
        configuration = _create_configuration()
        try:
            load_incluster_config(configuration)  # type: ignore[no-untyped-call]
        except _CREDENTIAL_READ_ERRORS as error:
            raise PodwrightError(f"cannot read the service account's credentials: {error}") from None
        return Credentials(configuration)


@dataclass(frozen=True)
class KubeconfigSource:
    """A kubeconfig. Without `path`, it is the one that kubectl would use."""

    path: str | None = None
    context: str | None = None

    async def load_credentials(self) -> Credentials:
        kubeconfig = resolve_kubeconfig(self.path, self.context)
        try:
            return await _load_selected_credentials(kubeconfig)
        except (PodwrightError, *_CREDENTIAL_READ_ERRORS) as error:
            raise PodwrightError(escape_control_characters(f"{kubeconfig.source}: {error}")) from None


async def _load_selected_credentials(kubeconfig: ResolvedKubeconfig) -> Credentials:
    cluster, context = kubeconfig.cluster, kubeconfig.context
    _validate_settings(cluster, kubeconfig.user)
    impersonation_headers = _build_impersonation_headers(kubeconfig.user)
    cluster = msgspec.structs.replace(
        cluster, server=urlsplit(cluster.server).geturl(), proxy_url=resolve_proxy_url(cluster)
    )
    # Credentials are never sent over plain HTTP.
    user = (
        await _resolve_user_credentials(kubeconfig.user, kubeconfig.cluster)
        if cluster.server.startswith("https:")
        else AuthInfo()
    )
    minimal_kubeconfig = {
        "clusters": [{"name": "selected", "cluster": cluster}],
        "users": [{"name": "selected", "user": user}],
        "contexts": [{"name": "selected", "context": {"cluster": "selected", "user": "selected"}}],
    }
    configuration = _create_configuration(impersonation_headers)
    await load_kube_config_from_dict(msgspec.to_builtins(minimal_kubeconfig), "selected", configuration)  # type: ignore[no-untyped-call]
    return Credentials(configuration, context.namespace or "default", context.user, impersonation_headers)


def _validate_settings(cluster: ClusterInfo, user: AuthInfo) -> None:
    """Reject mutually exclusive settings, of which the `kubernetes` package would silently use one."""
    server = urlsplit(cluster.server)
    if server.scheme not in ("http", "https") or not server.hostname or server.username:
        raise PodwrightError("server must be an https:// or http:// URL, without a user name")
    ca = cluster.certificate_authority or cluster.certificate_authority_data
    conflicts = {
        "certificate-authority and its -data": cluster.certificate_authority and cluster.certificate_authority_data,
        "certificate-authority and insecure-skip-tls-verify": ca and cluster.insecure_skip_tls_verify,
        "client-certificate and its -data": user.client_certificate and user.client_certificate_data,
        "client-key and its -data": user.client_key and user.client_key_data,
        "token and username": (user.token or user.token_file) and user.username,
        "exec and auth-provider": user.exec and user.auth_provider,
    }
    for fields, both_set in conflicts.items():
        if both_set:
            raise PodwrightError(f"{fields} are both set; keep one")


def _build_impersonation_headers(user: AuthInfo) -> HeaderPairs:
    headers = [
        *([("Impersonate-Uid", user.as_uid)] if user.as_uid else []),
        *(("Impersonate-Group", group) for group in user.as_groups),
        *(
            (f"Impersonate-Extra-{quote(key, safe='')}", value)
            for key, values in user.as_user_extra.items()
            for value in values
        ),
    ]
    if user.as_user:
        headers.insert(0, ("Impersonate-User", user.as_user))
    elif headers:
        raise PodwrightError("as-uid, as-groups and as-user-extra need `as`")
    if not all(value.isprintable() for _, value in headers):
        raise PodwrightError("an `as` field contains a line break or another control character")
    return tuple(headers)


async def _resolve_user_credentials(user: AuthInfo, cluster: ClusterInfo) -> AuthInfo:
    """Return `user` with static credentials only. Those in the kubeconfig take precedence over an exec plugin's."""
    token = _read_token_file(user.token_file) if user.token_file else user.token
    if user.auth_provider:
        id_token = _get_oidc_id_token(user.auth_provider)
        token = token or id_token
    if user.exec and not (token or user.username or user.client_certificate or user.client_certificate_data):
        return await run_exec_plugin(user.exec, cluster)
    return msgspec.structs.replace(user, token=token, token_file="", exec=None, auth_provider=None)


def _read_token_file(path: str) -> str:
    try:
        token = Path(path).read_text().strip()
    except OSError as error:
        raise PodwrightError(f"tokenFile {path}: {error.strerror}") from None
    if not token:
        raise PodwrightError(f"tokenFile {path} is empty")
    return token


def _get_oidc_id_token(provider: AuthProviderConfig) -> str:
    """Return the stored id-token, or raise PodwrightError if it is missing or expired.

    It is never refreshed here: that may invalidate the refresh token, and only kubectl stores the new one.
    """
    if provider.name != "oidc":
        raise PodwrightError(f"kubectl no longer has the auth-provider {quote_text(provider.name)}; use an exec plugin")
    token = provider.config.get("id-token", "")
    try:
        is_unexpired = msgspec.json.decode(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["exp"] > time.time()
    except (LookupError, TypeError, ValueError, msgspec.DecodeError):
        is_unexpired = False
    if not is_unexpired:
        raise PodwrightError("the oidc id-token is missing or has expired; run any kubectl command to refresh it")
    return token


def _create_configuration(headers: HeaderPairs = ()) -> Configuration:
    configuration = Configuration()
    # Certificates are still verified. The strict flag of Python 3.13 rejects the CAs of older EKS clusters.
    configuration.disable_strict_ssl_verification = True
    configuration.client_session_kwargs = {"trust_env": False, "read_bufsize": 2**16, "headers": headers}
    return configuration
