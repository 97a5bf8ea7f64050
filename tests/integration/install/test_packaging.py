"""`podwright serve`, installed as a package outside the checkout, handles reviews from a real API server."""

import json
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.installed import MUTATE_ALL_CONFIG, run_command
from tests.support.paths import REPOSITORY_ROOT
from tests.support.wait import wait_until
from tests.support.webhook_cluster import get_applied_annotation
from webhook.sandbox import builders
from webhook.sandbox.server import WebhookProcess

UV = Path(sys.executable).with_name("uv")


def build_wheel(directory):
    run_command(UV, "build", "--quiet", f"--python={sys.executable}", f"--out-dir={directory}", REPOSITORY_ROOT)
    [wheel_path] = directory.glob("*.whl")
    return wheel_path


def create_git_source(directory):
    """Commit the working tree to a new repository, so that uncommitted changes are tested, and return its URL."""
    run_command("git", "init", "--quiet", "--bare", directory)
    git_command = (
        "git",
        f"--git-dir={directory}",
        f"--work-tree={REPOSITORY_ROOT}",
        "-c",
        "user.name=test",
        "-c",
        "user.email=",
    )
    run_command(*git_command, "add", "--all", REPOSITORY_ROOT)
    run_command(*git_command, "commit", "--quiet", "--no-verify", "--no-gpg-sign", "--message=Snapshot")
    return f"git+{directory.as_uri()}"


@pytest.mark.parametrize("source_factory", [build_wheel, create_git_source])
def test_installed_command_mutates_pod(control_plane, source_factory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run_command(UV, "venv", f"--python={sys.executable}", "installed")
    run_command(UV, "pip", "install", "--python=installed", source_factory(tmp_path / "source"))
    bin_directory = tmp_path / "installed/bin"
    module_path = run_command(bin_directory / "python", "-c", "import webhook; print(webhook.__file__)").stdout
    assert module_path.startswith(str(tmp_path))

    Path("config.yaml").write_text(json.dumps(MUTATE_ALL_CONFIG))
    arguments = (f"--kubeconfig={control_plane.kubeconfig}", "--config=config.yaml")
    with WebhookProcess(tmp_path, *arguments, command=[bin_directory / "podwright"]) as server:
        endpoint_flags = (f"--url={server.url}", f"--ca-file={server.tls_dir}/ca.crt")
        for webhook_configuration in yaml.safe_load_all(
            run_command(bin_directory / "podwright", "manifests", *endpoint_flags).stdout
        ):
            control_plane.api.apply(webhook_configuration)
        wait_until(
            lambda: get_applied_annotation(
                control_plane.api.create(builders.build_pod("probe", "default"), dry_run=True)
            )
        )
        pod = control_plane.api.create(builders.build_pod(source_factory.__name__.replace("_", "-"), "default"))
    assert pod["spec"]["containers"][0]["resources"] == {"requests": {"cpu": "10m"}}
