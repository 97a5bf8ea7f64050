"""Commands authenticate as kubectl does, or fail with the cause. Each kubeconfig is also passed to the real kubectl."""

import asyncio
import json
import os
from datetime import datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
from kubernetes.aio.config import incluster_config

from tests.support.kubeconfigs import (
    ALICE,
    BOB,
    CERTIFICATE,
    EXEC_API_VERSION,
    ID_TOKEN,
    INTERMEDIATE_CA,
    INTERMEDIATE_SERVER_NAME,
    KEY,
    PRINT_BOB_CREDENTIAL,
    assert_same_user_as_kubectl,
    authenticate_with_kubeconfig,
    build_credential_script,
    build_exec_user,
    build_id_token,
    build_kubeconfig,
    build_oidc_user,
    encode_base64,
    fetch_user_info,
    run_kubectl_whoami,
    write_file,
)
from tests.support.reports import run_cli
from webhook.cluster.auth.credentials import InClusterSource, KubeconfigSource
from webhook.cluster.client import ApiClient, ApiError
from webhook.errors import PodwrightError
from webhook.sandbox import builders

CAROL = {"client-certificate-data": encode_base64(CERTIFICATE), "client-key-data": encode_base64(KEY)}
# The kubeconfig's user fields, and the expected username.
USERS = {
    "token": (ALICE, "alice"),
    "relative tokenFile": ({"tokenFile": "bob.token"}, "bob"),
    "tokenFile before token": (ALICE | {"tokenFile": "bob.token"}, "bob"),
    "inline certificate": (CAROL, "carol"),
    "relative certificate": ({"client-certificate": "carol.crt", "client-key": "../a/carol.key"}, "carol"),
    "empty fields": ({"tokenFile": "bob.token", "token": "", "client-key-data": "", "exec": None, "as": ""}, "bob"),
    "as": (ALICE | {"as": "dörte"}, "dörte"),
    "oidc": (build_oidc_user(ID_TOKEN), "olivia"),
    "token before oidc": (build_oidc_user(ID_TOKEN) | ALICE, "alice"),
    "plugin": (build_exec_user(PRINT_BOB_CREDENTIAL), "bob"),
    "plugin and as": (build_exec_user(PRINT_BOB_CREDENTIAL) | {"as": "dave"}, "dave"),
    "relative plugin": (build_exec_user("", command="./login"), "bob"),
    "plugin with env": (
        build_exec_user('eval "$SCRIPT"', env=[{"name": "SCRIPT", "value": PRINT_BOB_CREDENTIAL}]),
        "bob",
    ),
    "v1beta1 plugin": (
        build_exec_user(
            build_credential_script(BOB, apiVersion=f"{EXEC_API_VERSION}beta1"),
            apiVersion=f"{EXEC_API_VERSION}beta1",
            interactiveMode=None,
        ),
        "bob",
    ),
    "plugin's certificate": (
        build_exec_user(build_credential_script({"clientCertificateData": CERTIFICATE, "clientKeyData": KEY})),
        "carol",
    ),
    "plugin's certificate and token": (
        build_exec_user(build_credential_script({"clientCertificateData": CERTIFICATE, "clientKeyData": KEY} | BOB)),
        "carol",
    ),
    "token before plugin": (build_exec_user(PRINT_BOB_CREDENTIAL) | ALICE, "alice"),
    "certificate before plugin": (build_exec_user("exit 1") | CAROL, "carol"),
}


@pytest.mark.parametrize("case", USERS)
def test_client_authenticates_as_same_user_as_kubectl(control_plane, case):
    user, expected = USERS[case]
    files = {
        "bob.token": "bob-secret\n",
        "carol.crt": CERTIFICATE,
        "carol.key": KEY,
        "login": f"#!/bin/sh\n{PRINT_BOB_CREDENTIAL}",
    }
    for name, content in {**files, "config": build_kubeconfig(control_plane, user)}.items():
        write_file(f"a/{name}", content)
    assert assert_same_user_as_kubectl()["username"] == expected


def test_client_sends_all_impersonation_fields(control_plane):
    extra = {"example.com/scopes": ["read", "write"]}
    user = ALICE | {"as": "dave", "as-uid": "7", "as-groups": ["red", "a, b"], "as-user-extra": extra}
    write_file("a/config", build_kubeconfig(control_plane, user))
    groups = ["red", "a, b", "system:authenticated"]
    assert assert_same_user_as_kubectl() == {"username": "dave", "uid": "7", "groups": groups, "extra": extra}


@pytest.mark.parametrize(
    ("kubeconfig_paths", "options", "expected"),
    [
        ("a/config:b/config", {}, "alice"),
        ("b/config:a/config", {}, "bob"),
        (":missing:empty:comment:b/config::a/config:b/config", {}, "bob"),
        ("no-context:a/config:b/config", {}, "alice"),
        ("a/config:same-names", {}, "alice"),
        ("same-names:a/config", {}, "dave"),
        ("a/config:b/config", {"context": "two"}, "bob"),
        ("a/config", {"path": "b/config"}, "bob"),
        ("b/config:only-context", {"context": "mixed"}, "bob"),
        ("utf-16", {}, "alice"),
        ("", {}, "carol"),
    ],
)
def test_kubeconfig_files_are_merged_as_in_kubectl(control_plane, monkeypatch, kubeconfig_paths, options, expected):
    write_file("a/config", build_kubeconfig(control_plane, ALICE))
    write_file(
        "b/config", build_kubeconfig(control_plane, {"tokenFile": "token"}, {"certificate-authority": "ca.crt"}, "two")
    )
    write_file("b/token", "bob-secret")
    write_file("b/ca.crt", (control_plane.directory / "ca.crt").read_text())
    write_file("same-names", build_kubeconfig(control_plane, BOB | {"as": "dave"}))
    write_file("only-context", {"contexts": [{"name": "mixed", "context": {"cluster": "two", "user": "two"}}]})
    write_file("no-context", {"current-context": "", "users": None})
    write_file("empty", "")
    write_file("comment", "# nothing yet\n")
    write_file(".kube/config", json.dumps(build_kubeconfig(control_plane, CAROL)))
    Path("utf-16").write_text(Path("a/config").read_text(), encoding="utf-16", newline="\r\n")
    monkeypatch.setenv("KUBECONFIG", kubeconfig_paths)
    assert assert_same_user_as_kubectl(**options)["username"] == expected


# The user fields, the cluster fields, and a pattern that the error must match.
INVALID_KUBECONFIGS = {
    "plugin fails": (build_exec_user("exit 3"), {}, "exec plugin sh failed with exit status 3"),
    "plugin is missing": (
        build_exec_user("", command="./gone", installHint="Install\nit."),
        {},
        "a/gone: No such.* Install it",
    ),
    "plugin prints text": (build_exec_user("echo bob-secret"), {}, "printed no ExecCredential"),
    "plugin prints empty status": (build_exec_user(build_credential_script({})), {}, "neither a token nor"),
    "plugin prints key without certificate": (
        build_exec_user(build_credential_script({"clientKeyData": KEY} | BOB)),
        {},
        "only one of",
    ),
    "plugin prints another version": (
        build_exec_user(build_credential_script(BOB, apiVersion=f"{EXEC_API_VERSION}beta1")),
        {},
        f"ExecCredential of {EXEC_API_VERSION}",
    ),
    "plugin is too old": (
        build_exec_user(PRINT_BOB_CREDENTIAL, apiVersion=f"{EXEC_API_VERSION}alpha1"),
        {},
        "exec.apiVersion",
    ),
    "plugin has no interactiveMode": (
        build_exec_user(PRINT_BOB_CREDENTIAL, interactiveMode=None),
        {},
        "interactiveMode must be set",
    ),
    "plugin needs a terminal": (build_exec_user(PRINT_BOB_CREDENTIAL, interactiveMode="Always"), {}, "not a terminal"),
    "gcp": ({"auth-provider": {"name": "gcp"}}, {}, "no longer has the auth-provider .gcp"),
    "azure": ({"auth-provider": {"name": "azure"}} | ALICE, {}, "no longer has the auth-provider .azure"),
    "expired oidc": (build_oidc_user(build_id_token(1)), {}, "id-token is missing or has expired"),
    "groups without as": (ALICE | {"as-groups": ["red"]}, {}, "need `as`"),
    "line break in as": (ALICE | {"as": "a\nb"}, {}, "line break"),
    "line break in token": ({"token": "bob-secret\nb"}, {}, "line break"),
    "missing tokenFile": ({"tokenFile": "gone"}, {}, "tokenFile .*a/gone: No such"),
    "empty tokenFile": ({"tokenFile": os.devnull}, {}, "tokenFile .* is empty"),
    "missing certificate": (ALICE | {"client-certificate": "gone", "client-key": "gone"}, {}, "a/gone"),
    "token and password": (ALICE | {"username": "a", "password": "bob-secret"}, {}, "token and username are both"),
    "wrong type": ({"token": ["bob-secret"]}, {}, r"a/config: .*users\[0\].user.token"),
    "CA file and CA data": (ALICE, {"certificate-authority-data": encode_base64(CERTIFICATE)}, "-data are both set"),
    "insecure with a CA": (ALICE, {"insecure-skip-tls-verify": True}, "insecure-skip-tls-verify are both"),
    "wrong tls-server-name": (ALICE, {"tls-server-name": "other.example"}, "other.example"),
    "invalid proxy URL": (ALICE, {"proxy-url": "http://a:bob-secret/@127.0.0.1:1"}, "proxy-url has no valid host"),
    "SOCKS proxy that is down": (ALICE, {"proxy-url": "socks5://a:bob-secret@127.0.0.1:1"}, "proxy-url .* SOCKS"),
}


@pytest.mark.parametrize("case", INVALID_KUBECONFIGS)
def test_error_names_cause_without_secrets_when_kubectl_also_fails(control_plane, case):
    user, cluster_fields, error_pattern = INVALID_KUBECONFIGS[case]
    write_file("a/config", build_kubeconfig(control_plane, user, cluster_fields))
    assert run_kubectl_whoami().returncode == 1
    with pytest.raises(PodwrightError, match=error_pattern) as error_info:
        authenticate_with_kubeconfig()
    assert "-secret" not in str(error_info.value)


@pytest.mark.parametrize(
    ("first_file", "error_pattern"),
    [
        ("users: [\n- token: bob-secret", r"a/config:\d+: is not valid YAML"),
        ({"current-context": "gone"}, "there is no context .gone"),
        ({"contexts": [{"name": "one", "context": {"cluster": "one", "user": "gone"}}]}, "there is no user .gone"),
        ({"users": [{"name": "one", "user": ALICE}, {"name": "one", "user": BOB}]}, "users has the name .one. twice"),
    ],
)
def test_invalid_kubeconfig_is_not_skipped_when_next_file_is_valid(
    control_plane, monkeypatch, first_file, error_pattern
):
    write_file("a/config", first_file)
    write_file("b/config", build_kubeconfig(control_plane, BOB))
    monkeypatch.setenv("KUBECONFIG", "a/config:b/config")
    assert run_kubectl_whoami().returncode == 1
    with pytest.raises(PodwrightError, match=error_pattern):
        authenticate_with_kubeconfig()


def test_credentials_are_not_sent_over_plain_http(control_plane):
    write_file("a/config", build_kubeconfig(control_plane, ALICE, {"server": "http://127.0.0.1:1"}))

    async def get_authorization_header():
        return await (await KubeconfigSource().load_credentials()).get_authorization_header()

    assert asyncio.run(get_authorization_header()) == {}


def test_reload_after_401_fails_when_current_context_changed(control_plane):
    write_file("a/config", build_kubeconfig(control_plane, {"token": "expired"}))

    async def request_after_context_switch():
        async with ApiClient(KubeconfigSource()) as client:
            write_file("a/config", build_kubeconfig(control_plane, BOB, name="two"))
            await fetch_user_info(client)

    with pytest.raises(ApiError, match="now names another server or user"):
        asyncio.run(request_after_context_switch())


@pytest.mark.parametrize("content", [b"", b"\n", b"\xff\xfe", b"a\nb", None])
def test_in_cluster_requests_fail_until_token_file_is_valid_again(control_plane, monkeypatch, tmp_path, content):
    token_file = tmp_path / "token"
    token_file.write_text("alice-secret")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(control_plane.port))
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(token_file))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(control_plane.directory / "ca.crt"))
    # Make the loader read the file for every request instead of once a minute.
    monkeypatch.setattr(
        incluster_config, "datetime", SimpleNamespace(datetime=datetime, timedelta=lambda **_: timedelta())
    )

    async def corrupt_and_restore_token():
        async with ApiClient(InClusterSource()) as client:
            token_file.unlink()
            if content is not None:
                token_file.write_bytes(content)
            with pytest.raises(ApiError):
                await fetch_user_info(client)
            token_file.write_text("bob-secret")
            return await fetch_user_info(client)

    assert asyncio.run(corrupt_and_restore_token())["username"] == "bob"


@pytest.mark.parametrize("command", ["check - --cluster", "limits", "audit", "topology", "doctor"])
def test_table_output_ends_with_server_url_and_json_output_stays_valid(control_plane, command):
    write_file("a/config", build_kubeconfig(control_plane, ALICE))
    manifests = [builders.build_pod("a", "default")]
    assert run_cli(*command.split(), stdin=manifests).stdout.endswith(
        f"\nServer: https://127.0.0.1:{control_plane.port}\n"
    )
    assert json.loads(run_cli(*command.split(), "-o", "json", stdin=manifests).stdout)


def test_client_trusts_intermediate_ca_without_its_root(control_plane):
    write_file("a/intermediate.crt", INTERMEDIATE_CA.certificate_pem.decode())
    cluster_fields = {"certificate-authority": "intermediate.crt", "tls-server-name": INTERMEDIATE_SERVER_NAME}
    write_file("a/config", build_kubeconfig(control_plane, ALICE, cluster_fields))
    assert assert_same_user_as_kubectl()["username"] == "alice"
