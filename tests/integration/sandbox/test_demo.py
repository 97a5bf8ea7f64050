"""Tests `podwright demo`, and that the sandbox removes its processes and files."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.command import run_podwright
from tests.support.paths import REPOSITORY_ROOT
from tests.support.wait import wait_until
from webhook.errors import PodwrightError
from webhook.sandbox import binaries
from webhook.sandbox.server import PODWRIGHT_COMMAND

README = REPOSITORY_ROOT / "README.md"


def list_processes_using(directory):
    command_lines = subprocess.check_output(["ps", "-Aww", "-o", "args"], text=True).splitlines()
    return [line for line in command_lines if directory in line]


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
def test_demo_output_matches_readme_and_sandbox_is_removed_on_signal(kubernetes, tmp_path, stop_signal):
    assets = binaries.ensure_control_plane(kubernetes)
    paths = {"KUBECONFIG": str(tmp_path / "kubeconfig"), "TMPDIR": str(tmp_path), "KUBEBUILDER_ASSETS": str(assets)}
    environment = os.environ | paths | {"COLUMNS": "80", "PYTHONIOENCODING": "utf-8"}
    with subprocess.Popen(
        [*PODWRIGHT_COMMAND, "demo", "--keep"], stdout=subprocess.PIPE, text=True, env=environment
    ) as demo:
        try:
            output = ""
            while "Ctrl-C" not in output:
                output += (line := demo.stdout.readline())
                assert line, "the demo ended early"
            kubeconfig = re.search("KUBECONFIG=(.*)", output)[1]
            list_pods_command = [assets / "kubectl", f"--kubeconfig={kubeconfig}", "--cache-dir=", "get", "pods", "-A"]
            assert "shop-after" in subprocess.check_output(list_pods_command, text=True, cwd=Path(kubeconfig).parent)
            assert len(list_processes_using(str(tmp_path))) >= 5
        finally:
            demo.send_signal(stop_signal)
    table = output.partition("The cluster keeps running")[0]
    assert " ".join(table.split()) in " ".join(README.read_text().split())
    assert demo.returncode == (0 if stop_signal is signal.SIGINT else -stop_signal)
    wait_until(lambda: not list_processes_using(str(tmp_path)) and not list(tmp_path.iterdir()))


def test_demo_names_binaries_missing_from_assets(tmp_path):
    (tmp_path / "etcd").touch()
    result = run_podwright("demo", env=os.environ | {"KUBEBUILDER_ASSETS": str(tmp_path)})
    assert (result.returncode, "is missing kube-apiserver, kube-scheduler" in result.stderr) == (2, True)


def test_error_suggests_serve_state_when_platform_has_no_binaries(monkeypatch):
    monkeypatch.delenv("KUBEBUILDER_ASSETS", raising=False)
    monkeypatch.setattr("platform.system", lambda: "FreeBSD")
    with pytest.raises(PodwrightError, match=r"FreeBSD.*serve --state"):
        binaries.ensure_control_plane()
