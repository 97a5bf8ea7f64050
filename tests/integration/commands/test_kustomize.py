"""Parity of `podwright check` with the output of `kubectl kustomize`."""

import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.reports import run_json_report
from webhook.documents.serializer import dump_yaml
from webhook.sandbox import binaries, builders


def write_kustomization(directory, header, pod_name):
    """Write a kustomization that starts with the YAML `header` and has one pod as its only resource."""
    directory.mkdir()
    (directory / "kustomization.yaml").write_text(f"{header}\nresources: [pod.yaml]")
    (directory / "pod.yaml").write_text(dump_yaml([builders.build_pod(pod_name, "declared")]))


@pytest.mark.parametrize("parent_namespace_line", ["", "namespace: parent"])
def test_check_resolves_component_namespaces_like_kustomize(kubernetes, tmp_path, monkeypatch, parent_namespace_line):
    monkeypatch.chdir(tmp_path)
    write_kustomization(Path("app"), f"{parent_namespace_line}\ncomponents: [first, second, third]", "app")
    for name, namespace_line in {"first": "namespace: one", "second": "namespace: two", "third": ""}.items():
        write_kustomization(Path("app", name), f"kind: Component\n{namespace_line}", name)
    rendered = subprocess.check_output(
        [binaries.ensure_control_plane(kubernetes) / "kubectl", "kustomize", "app"], text=True
    )
    expected = {pod["metadata"]["name"]: pod["metadata"]["namespace"] for pod in yaml.safe_load_all(rendered)}
    assert {result["name"]: result["namespace"] for result in run_json_report("check", "app")["results"]} == expected
    assert expected["app"] == ("parent" if parent_namespace_line else "two")
