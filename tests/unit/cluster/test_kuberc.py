"""An exec plugin runs only if kuberc allows it. The expected values are those of kubectl 1.37's source."""

import asyncio
import os

import pytest

from tests.support.kubeconfigs import BOB, EXEC_API_VERSION, PRINT_BOB_CREDENTIAL, write_file
from webhook.cluster.auth.exec_plugin import run_exec_plugin
from webhook.cluster.auth.kubeconfig import ClusterInfo, ExecConfig
from webhook.errors import PodwrightError

HEADER = "apiVersion: kubectl.config.k8s.io/v1beta1\nkind: Preference\n"
DENY_ALL = "credentialPluginPolicy: DenyAll"
ALLOWLIST = "credentialPluginPolicy: Allowlist\ncredentialPluginAllowlist: "


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    for name in ("KUBERC", "KUBECTL_KUBERC"):
        monkeypatch.delenv(name, raising=False)
    write_file(tmp_path / "bin/login", f"#!/bin/sh\ntouch {tmp_path}/ran\n{PRINT_BOB_CREDENTIAL}\n")
    return tmp_path


def fetch_token():
    plugin = ExecConfig(command="login", api_version=EXEC_API_VERSION, interactive_mode="Never")
    return asyncio.run(run_exec_plugin(plugin, ClusterInfo())).token


@pytest.mark.parametrize(
    "settings",
    [
        "aliases: []",
        "credentialPluginPolicy: AllowAll",
        ALLOWLIST + "[{command: login}]",
        ALLOWLIST + "[{command: other}, {name: HOME/bin/login}]",
    ],
)
def test_plugin_runs_when_kuberc_allows_it(home, settings):
    write_file(home / ".kube/kuberc", HEADER + settings.replace("HOME", str(home)))
    assert fetch_token() == BOB["token"]


@pytest.mark.parametrize(
    ("settings", "expected_error"),
    [
        (DENY_ALL, "login may not run: .*kuberc has credentialPluginPolicy: DenyAll"),
        (ALLOWLIST + "[{command: /opt/other/login}]", "credentialPluginAllowlist in .*kuberc omits it"),
        (ALLOWLIST + "[]", "omits it"),
        ("credentialPluginAllowlist: [{command: login}]", "requires credentialPluginPolicy: Allowlist"),
        ("credentialPluginPolicy: denyall", "kuberc: credentialPluginPolicy: invalid"),
        ("credentialPluginPolicy: [", "kuberc"),
    ],
)
def test_plugin_does_not_run_when_kuberc_forbids_it_or_is_invalid(home, settings, expected_error):
    write_file(home / ".kube/kuberc", HEADER + settings)
    with pytest.raises(PodwrightError, match=expected_error):
        fetch_token()
    assert not (home / "ran").exists()


def test_kuberc_variable_selects_or_disables_file(home, monkeypatch):
    write_file(home / "other", HEADER + DENY_ALL)
    for name, expected_error in (("other", "DenyAll"), ("missing", "missing")):
        monkeypatch.setenv("KUBERC", str(home / name))
        with pytest.raises(PodwrightError, match=expected_error):
            fetch_token()
    write_file(home / ".kube/kuberc", HEADER + DENY_ALL)
    monkeypatch.setenv("KUBERC", "off")
    assert fetch_token() == BOB["token"]
