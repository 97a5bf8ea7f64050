"""Options before the command name, the kubectl plugin, and shell completion."""

import os
import shlex
import subprocess
import sys
import tomllib

import pytest
import yaml

from tests.support.paths import REPOSITORY_ROOT
from tests.support.reports import run_cli, run_json_report
from webhook.cli.main import COMMAND_SUMMARIES
from webhook.sandbox import builders
from webhook.sandbox.binaries import ensure_control_plane

POD = builders.build_pod("web", "")


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """An environment whose PATH has the scripts of pyproject.toml, as an installer would write them."""
    directory = tmp_path_factory.mktemp("bin")
    scripts = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    for name, entry_point in scripts.items():
        module, function = entry_point.split(":")
        (directory / name).write_text(f"#!{sys.executable}\nfrom {module} import {function}\n{function}()\n")
        (directory / name).chmod(0o755)
    return os.environ | {"PATH": f"{directory}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(REPOSITORY_ROOT)}


@pytest.mark.parametrize(
    "command",
    ["-n shop check -", "-nshop check -", "--namespace=shop check -", "check - -n shop", "-n x check - -n shop"],
)
def test_namespace_option_applies_before_and_after_command_name(command):
    assert run_json_report(*command.split(), stdin=[POD])["results"][0]["namespace"] == "shop"


@pytest.mark.parametrize(
    ("command", "expected_error"),
    [
        ("-n Shop check -", "'Shop' is not a namespace name"),
        ("-n shop topology -A", "-n and -A are mutually exclusive"),
        ("--context prod check -", "--kubeconfig and --context require --cluster"),
        ("--context prod static -", "No such option '--context'"),
    ],
)
def test_command_validates_option_before_its_name(command, expected_error):
    invocation = run_cli(*command.split())
    assert invocation.exit_code == 2
    assert expected_error in invocation.stderr


def test_manifests_takes_short_namespace_option():
    manifests = list(yaml.safe_load_all(run_cli("-n", "scheduling", "manifests").stdout))
    assert {manifest["metadata"].get("namespace") for manifest in manifests} == {None, "scheduling"}


def test_kubectl_runs_plugin_under_its_own_name(environment, kubernetes):
    def run_plugin(*arguments):
        command = [ensure_control_plane(kubernetes) / "kubectl", "podwright", *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    assert run_plugin("--help").stdout.startswith("Usage: kubectl podwright [OPTIONS] COMMAND")
    process = run_plugin("-n", "shop", "completion")
    assert process.returncode == 2
    assert "Try 'kubectl podwright completion --help' for help." in process.stderr


def complete_in_bash(environment, line):
    """Return the candidates for the end of `line`, and the arguments of any `compopt` call."""
    words = line.split(" ")
    script = f"""
        source <(podwright completion bash)
        compopt() {{ echo "$@"; }}
        COMP_WORDS=({shlex.join(words)}) COMP_CWORD={len(words) - 1}
        $(complete -p podwright | sed 's/.* -F //')
        printf '%s\\n' "${{COMPREPLY[@]}}"
    """
    output = subprocess.check_output(["bash", "-c", script], env=environment, text=True)
    return list(filter(None, output.splitlines()))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("podwright ", list(COMMAND_SUMMARIES)),
        ("podwright --context prod to", ["topology"]),
        ("podwright --k", ["--kubeconfig"]),
        ("podwright -n shop check -o s", ["sarif"]),
        ("podwright check sh", ["-o default"]),
    ],
)
def test_bash_completes_commands_options_and_paths(environment, line, expected):
    assert complete_in_bash(environment, line) == expected


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completion_script_requests_candidates_for_its_shell(shell):
    assert f"_PODWRIGHT_COMPLETE={shell}_complete" in run_cli("completion", shell).stdout


def test_completion_lists_commands_without_importing_them(environment):
    variables = {"_PODWRIGHT_COMPLETE": "bash_complete", "COMP_WORDS": "podwright", "COMP_CWORD": "1"}
    environment = environment | variables | {"PYTHONVERBOSE": "1"}
    process = subprocess.run(["podwright"], env=environment, capture_output=True, text=True)
    modules = {line.split("'")[1] for line in process.stderr.splitlines() if line.startswith("import 'webhook.")}
    assert "topology" in process.stdout
    assert modules == {"webhook.cli", "webhook.cli.main", "webhook.errors"}
