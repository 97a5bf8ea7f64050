"""Exec plugins receive the same input from Podwright's commands as from kubectl."""

import json
import os
import pty
import subprocess
from pathlib import Path

from tests.support.command import run_podwright
from tests.support.kubeconfigs import (
    PRINT_BOB_CREDENTIAL,
    assert_same_user_as_kubectl,
    build_exec_user,
    build_kubeconfig,
    write_file,
)
from webhook.documents.serializer import dump_yaml
from webhook.sandbox import builders
from webhook.sandbox.server import PODWRIGHT_COMMAND


def test_exec_plugin_receives_same_exec_info_as_from_kubectl(control_plane):
    script = f"echo $KUBERNETES_EXEC_INFO >> exec-info.jsonl; {PRINT_BOB_CREDENTIAL}"
    extensions = [{"name": "client.authentication.k8s.io/exec", "extension": {"audience": "x"}}, {"name": "other"}]
    cluster_fields = {"tls-server-name": "localhost", "extensions": extensions}
    write_file(
        "a/config", build_kubeconfig(control_plane, build_exec_user(script, provideClusterInfo=True), cluster_fields)
    )
    assert_same_user_as_kubectl()
    kubectl_exec_info, exec_info = map(json.loads, Path("exec-info.jsonl").read_text().splitlines())
    assert exec_info == kubectl_exec_info
    assert exec_info["spec"]["cluster"]["config"] == {"audience": "x"}


def test_exec_plugin_can_prompt_on_terminal(control_plane):
    script = f'echo "Code?" >&2; read code; test "$code" = 42 && {PRINT_BOB_CREDENTIAL}'
    write_file("a/config", build_kubeconfig(control_plane, build_exec_user(script, interactiveMode="IfAvailable")))
    master_fd, terminal_fd = pty.openpty()
    os.write(master_fd, b"42\n")
    process = subprocess.run(
        [*PODWRIGHT_COMMAND, "limits"], stdin=terminal_fd, capture_output=True, text=True, timeout=60
    )
    os.close(master_fd)
    os.close(terminal_fd)
    assert (process.returncode, process.stderr) == (0, "Code?\n")


def test_exec_plugin_does_not_consume_piped_manifests(control_plane):
    user = build_exec_user(f"cat > /dev/null; {PRINT_BOB_CREDENTIAL}", interactiveMode="IfAvailable")
    write_file("a/config", build_kubeconfig(control_plane, user))
    process = run_podwright(
        "check", "-", "--cluster", "-o", "json", stdin=dump_yaml([builders.build_pod("piped", "default")])
    )
    assert [result["name"] for result in json.loads(process.stdout)["results"]] == ["piped"]
