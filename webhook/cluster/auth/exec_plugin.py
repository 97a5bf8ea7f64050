"""Runs a kubeconfig's credential plugin as kubectl does.

The `kubernetes` package hides the plugin's prompts, and continues without credentials when the plugin fails.
"""

import asyncio
import base64
import os
import subprocess
from pathlib import Path

import msgspec

from webhook.api.meta import Manifest, PartialStruct
from webhook.cluster.auth.kubeconfig import AuthInfo, ClusterInfo, ExecConfig
from webhook.cluster.auth.kuberc import require_allowed_plugin
from webhook.errors import PodwrightError

_API_VERSION_V1, _API_VERSION_V1BETA1 = _SUPPORTED_API_VERSIONS = (
    "client.authentication.k8s.io/v1",
    "client.authentication.k8s.io/v1beta1",
)
_CLUSTER_EXTENSION_NAME = "client.authentication.k8s.io/exec"


class _ExecCredentialStatus(PartialStruct):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""


class _ExecCredential(PartialStruct):
    api_version: str
    kind: str
    status: _ExecCredentialStatus


async def run_exec_plugin(plugin: ExecConfig, cluster: ClusterInfo) -> AuthInfo:
    """Run `plugin`, and return the token, the client certificate or both that it printed.

    Raise PodwrightError if the plugin is misconfigured or forbidden, fails, or prints no valid ExecCredential.
    """
    if plugin.api_version not in _SUPPORTED_API_VERSIONS:
        raise PodwrightError(f"exec.apiVersion must be {_API_VERSION_V1} or {_API_VERSION_V1BETA1}")
    if not plugin.command:
        raise PodwrightError("exec.command is not set")
    require_allowed_plugin(plugin.command)
    interactive = _is_interactive(plugin)
    spec = {
        "interactive": interactive,
        **({"cluster": _build_cluster_info(cluster)} if plugin.provide_cluster_info else {}),
    }
    request = msgspec.json.encode({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec})
    environment = {variable.name: variable.value for variable in plugin.env} | {
        "KUBERNETES_EXEC_INFO": request.decode()
    }
    try:
        # The plugin inherits stderr for its prompts. It must not consume manifests that are piped to stdin.
        process = await asyncio.create_subprocess_exec(
            plugin.command,
            *plugin.args,
            env=os.environ | environment,
            stdin=None if interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
    except OSError as error:
        message = f"cannot run the exec plugin {plugin.command}: {error.strerror}"
        raise PodwrightError(" ".join([f"{message}.", *plugin.install_hint.split()])) from None
    output, _ = await process.communicate()
    if process.returncode:
        raise PodwrightError(f"the exec plugin {plugin.command} failed with exit status {process.returncode}")
    return _parse_exec_credential(output, plugin)


def _is_interactive(plugin: ExecConfig) -> bool:
    if not plugin.interactive_mode and plugin.api_version == _API_VERSION_V1:
        raise PodwrightError(f"exec.interactiveMode must be set for {_API_VERSION_V1}")
    if plugin.interactive_mode == "Always" and not os.isatty(0):
        raise PodwrightError("exec.interactiveMode is Always, but standard input is not a terminal")
    return plugin.interactive_mode != "Never" and os.isatty(0)


def _build_cluster_info(cluster: ClusterInfo) -> Manifest:
    """Build the value for `provideClusterInfo`, with the CA inline and only the exec extension."""
    cluster_info: Manifest = msgspec.to_builtins(
        msgspec.structs.replace(cluster, certificate_authority="", extensions=[])
    )
    if cluster.certificate_authority:
        cluster_info["certificate-authority-data"] = _encode_base64(Path(cluster.certificate_authority).read_bytes())
    extensions = (entry.extension for entry in cluster.extensions if entry.name == _CLUSTER_EXTENSION_NAME)
    cluster_info["config"] = next(extensions, None)
    return cluster_info


def _parse_exec_credential(output: bytes, plugin: ExecConfig) -> AuthInfo:
    error_prefix = f"the exec plugin {plugin.command} printed"
    try:
        credential = msgspec.json.decode(output, type=_ExecCredential)
    except msgspec.DecodeError as error:
        raise PodwrightError(f"{error_prefix} no ExecCredential: {error}") from None
    if (credential.api_version, credential.kind) != (plugin.api_version, "ExecCredential"):
        raise PodwrightError(f"{error_prefix} no ExecCredential of {plugin.api_version}")
    status = credential.status
    if bool(status.client_certificate_data) != bool(status.client_key_data):
        raise PodwrightError(f"{error_prefix} only one of clientCertificateData and clientKeyData")
    if not status.token and not status.client_certificate_data:
        raise PodwrightError(f"{error_prefix} neither a token nor a client certificate")
    return AuthInfo(
        token=status.token,
        client_certificate_data=_encode_base64(status.client_certificate_data.encode()),
        client_key_data=_encode_base64(status.client_key_data.encode()),
    )


def _encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
