import os

import pytest

from tests.support.kubeconfigs import CLIENT_CA, INTERMEDIATE_CA, INTERMEDIATE_SERVER_NAME, TOKENS
from webhook import pki
from webhook.sandbox.control_plane import ControlPlane


@pytest.fixture(scope="module")
def control_plane(kubernetes, tmp_path_factory):
    """An API server that authenticates the users of `TOKENS` and client certificates signed by `CLIENT_CA`."""
    directory = tmp_path_factory.mktemp("users")
    (directory / "ca.crt").write_bytes(CLIENT_CA.certificate_pem)
    key_pair = pki.issue_certificate(INTERMEDIATE_CA, [INTERMEDIATE_SERVER_NAME])
    (directory / "sni.pem").write_bytes(key_pair.certificate_pem + key_pair.key_pem)
    flags = [
        f"--client-ca-file={directory}/ca.crt",
        f"--token-auth-file={directory}/tokens.csv",
        f"--tls-sni-cert-key={directory}/sni.pem,{directory}/sni.pem:{INTERMEDIATE_SERVER_NAME}",
    ]
    control_plane = ControlPlane(version=kubernetes, controllers=False, api_server_flags=flags)
    users = TOKENS | {control_plane.token: "admin"}
    (directory / "tokens.csv").write_text(
        "".join(f"{token},{name},{name},system:masters\n" for token, name in users.items())
    )
    with control_plane:
        yield control_plane


@pytest.fixture(autouse=True)
def home(control_plane, tmp_path, monkeypatch):
    """Isolates the test from the host's kubeconfig and proxy settings, with `tmp_path` as the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(control_plane.bin_directory), prepend=os.pathsep)
    for name in list(os.environ):
        if name.upper().endswith("_PROXY") or name.startswith(("KUBERNETES_SERVICE", "KUBERC")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("KUBECONFIG", "a/config")
