"""`podwright static` on files."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support.reports import normalize_whitespace, run_cli
from webhook.sandbox import builders

POD_HEADER = "# The proxy.\napiVersion: v1\nkind: Pod\nmetadata: {name: proxy}  # café 🚀\n"
CONTAINER_LINES = "    # Why this image.\n    containers:\n    -   {name: proxy, image: 'proxy:1'}\n\n"
CLASS_LINE = "    priorityClassName: system-node-critical\n"
PRIORITY_LINE = "    priority: 2000001000\n"


def render_pod(fields=""):
    return f"{POD_HEADER}spec: # here\n{fields}{CONTAINER_LINES}"


@pytest.fixture
def manifest_file(tmp_path):
    return tmp_path / "proxy.yaml"


@pytest.mark.parametrize(
    ("fields", "expected_finding_id", "expected_fields"),
    [
        ("", "static/unmarked", CLASS_LINE + PRIORITY_LINE),
        (CLASS_LINE, "static/name-only", PRIORITY_LINE + CLASS_LINE),
        (PRIORITY_LINE, "static/mirror-refused", CLASS_LINE + PRIORITY_LINE),
        (
            CLASS_LINE + "    priority: 7  # low\n",
            "static/mirror-refused",
            CLASS_LINE + "    priority: 2000001000  # low\n",
        ),
        (CLASS_LINE + "    priority:\n", "static/name-only", CLASS_LINE + PRIORITY_LINE),
        (CLASS_LINE + "    priority: '2000001000'\n", "static/mirror-refused", CLASS_LINE + PRIORITY_LINE),
        ('    priorityClassName: "gold"\n', "static/unmarked", PRIORITY_LINE + CLASS_LINE),
        (
            CLASS_LINE + PRIORITY_LINE + "    preemptionPolicy: Never\n",
            "static/mirror-refused",
            CLASS_LINE + PRIORITY_LINE + "    preemptionPolicy: PreemptLowerPriority\n",
        ),
        (
            CLASS_LINE.replace("node", "cluster"),
            "static/name-only",
            "    priority: 2000000000\n" + CLASS_LINE.replace("node", "cluster"),
        ),
    ],
)
def test_static_reports_violation_and_fixes_it_once_preserving_other_text(
    manifest_file, fields, expected_finding_id, expected_fields
):
    manifest_file.write_text(render_pod(fields))
    check_run = run_cli("static", manifest_file)
    assert (check_run.exit_code, expected_finding_id in check_run.stdout, manifest_file.read_text()) == (
        1,
        True,
        render_pod(fields),
    )

    write_run = run_cli("static", manifest_file, "--write")
    assert (write_run.exit_code, manifest_file.read_text()) == (0, render_pod(expected_fields))
    assert "restarts the pod" in normalize_whitespace(write_run.stdout)

    inode = manifest_file.stat().st_ino
    second_write_run = run_cli("static", manifest_file, "--write")
    assert (second_write_run.exit_code, manifest_file.stat().st_ino, "restarts" in second_write_run.stdout) == (
        0,
        inode,
        False,
    )


@pytest.mark.parametrize("byte_order_mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_write_preserves_encoding_and_line_endings(manifest_file, encoding, byte_order_mark):
    def encode(text):
        return (byte_order_mark + text.replace("\n", "\r\n")).encode(encoding)

    manifest_file.write_bytes(encode(render_pod()))
    run_cli("static", manifest_file, "--write")
    assert manifest_file.read_bytes() == encode(render_pod(CLASS_LINE + PRIORITY_LINE))


@pytest.mark.parametrize("indent", [None, 2, "\t"])
def test_write_preserves_json_formatting(manifest_file, indent):
    manifest = builders.build_pod("proxy", "kube-system", labels={"a": "🚀"})
    manifest_file.write_text(json.dumps(manifest, indent=indent))
    run_cli("static", manifest_file, "--write")
    manifest["spec"] = {"priorityClassName": "system-node-critical", "priority": 2000001000, **manifest["spec"]}
    assert manifest_file.read_text() == json.dumps(manifest, indent=indent)


def test_write_marks_flow_style_spec(manifest_file):
    manifest_file.write_text(f"---\n{POD_HEADER}spec: {{containers: [{{name: a}}]}}\n---\n")
    assert run_cli("static", manifest_file, "--write").exit_code == 0
    assert (
        "spec: {priorityClassName: system-node-critical, priority: 2000001000, containers" in manifest_file.read_text()
    )


def test_write_preserves_mode_owner_and_symlink_and_hides_temporary_file(manifest_file, tmp_path, monkeypatch):
    target = tmp_path / "real" / "proxy.yaml"
    target.parent.mkdir()
    target.write_text(render_pod())
    target.chmod(0o640)
    owner = (1234, 1234) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(target, *owner)
    manifest_file.symlink_to(target)
    visible_names, original_replace = [], Path.replace

    def record_and_replace(temporary_file, destination):
        visible_names.extend(path.name for path in target.parent.iterdir() if not path.name.startswith("."))
        return original_replace(temporary_file, destination)

    monkeypatch.setattr(Path, "replace", record_and_replace)
    run_cli("static", manifest_file, "--write")
    assert visible_names == [path.name for path in target.parent.iterdir()] == ["proxy.yaml"]
    file_stat = target.stat()
    assert (manifest_file.is_symlink(), file_stat.st_mode & 0o777, (file_stat.st_uid, file_stat.st_gid)) == (
        True,
        0o640,
        owner,
    )
    assert target.read_text() == render_pod(CLASS_LINE + PRIORITY_LINE)


def test_write_leaves_file_unchanged_when_disk_is_full(manifest_file, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    manifest_file.write_text(render_pod())
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    invocation = run_cli("static", manifest_file, "--write")
    assert (invocation.exit_code, manifest_file.read_text(), list(manifest_file.parent.iterdir())) == (
        2,
        render_pod(),
        [manifest_file],
    )
    assert "No space left" in invocation.stderr


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (render_pod("    priority: &n 5\n    activeDeadlineSeconds: *n\n"), "cannot be edited safely"),
        (render_pod() + "---\n" + render_pod(), "a second document"),
        ("apiVersion: apps/v1\nkind: Deployment\n", "reads only a Pod"),
        (POD_HEADER + "spec:\n", "needs a metadata.name and spec.containers"),
        ("", "is empty"),
    ],
    ids=lambda value: value[-20:],
)
def test_write_skips_file_that_cannot_be_marked_and_marks_others(manifest_file, text, expected_message):
    manifest_file.write_text(text)
    (valid_file := manifest_file.with_name("z.yaml")).write_text(render_pod())
    invocation = run_cli("static", manifest_file.parent, "--write")
    assert (invocation.exit_code, manifest_file.read_text(), valid_file.read_text()) == (
        2,
        text,
        render_pod(CLASS_LINE + PRIORITY_LINE),
    )
    assert expected_message in invocation.stderr


def test_static_selects_same_files_in_directory_as_kubelet(tmp_path):
    (tmp_path / "old").mkdir()
    for name in ("proxy.yaml", "proxy.yaml.bak", ".proxy.yaml.swp", "old/proxy.yaml"):
        (tmp_path / name).write_text(render_pod(CLASS_LINE + PRIORITY_LINE))
    output = run_cli("static", tmp_path).stdout
    assert "2 static pods" in output
    assert f"static/duplicate {tmp_path}/proxy.yaml.bak" in normalize_whitespace(output)


def test_write_leaves_kubeadm_manifests_unchanged(corpus, tmp_path):
    originals = corpus / "kubeadm-static"
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    invocation = run_cli("static", tmp_path, "--write")
    assert (invocation.exit_code, "4 static pods: 0 unmarked, 0 changed." in invocation.stdout) == (0, True)
    assert all(path.read_bytes() == (originals / path.name).read_bytes() for path in tmp_path.iterdir())


def test_static_reports_api_object_reference_with_line_even_after_write(manifest_file):
    manifest_file.write_text(render_pod("    serviceAccountName: proxy\n"))
    for options in (["--write"], []):
        invocation = run_cli("static", manifest_file, *options)
        assert (invocation.exit_code, invocation.stdout.startswith("no mirror"), "--write" in invocation.stdout) == (
            1,
            True,
            False,
        )
    assert f"static/mirror-refused {manifest_file}:8 spec.serviceAccountName: " in normalize_whitespace(
        invocation.stdout
    )


def test_static_reports_misplaced_priority_class_name(manifest_file):
    manifest_file.write_text(render_pod() + CLASS_LINE.lstrip())
    assert '"priorityClassName" is not a field here; it may belong under spec' in normalize_whitespace(
        run_cli("static", manifest_file).stdout
    )


@pytest.mark.parametrize(
    ("interrupted_name", "is_replaced", "expected_names"),
    [("a", False, ""), ("b", False, "a"), ("b", True, "ab")],
    ids=str,
)
def test_write_lists_exactly_changed_files_when_interrupted(
    tmp_path, monkeypatch, interrupted_name, is_replaced, expected_names
):
    original_replace = Path.replace

    def replace_and_interrupt(temporary_file, target):
        if target.name != interrupted_name or is_replaced:
            original_replace(temporary_file, target)
        if target.name == interrupted_name:
            raise KeyboardInterrupt

    for name in "abc":
        (tmp_path / name).write_text(render_pod())
    monkeypatch.setattr(Path, "replace", replace_and_interrupt)
    invocation = run_cli("static", tmp_path, "--write")
    first_line, *path_lines = invocation.stderr.splitlines()
    assert (invocation.exit_code, first_line.startswith("Error: interrupted.")) == (2, True)
    assert path_lines == [f"  {tmp_path / name}" for name in expected_names]
    assert [path.name for path in sorted(tmp_path.iterdir()) if path.read_text() != render_pod()] == list(
        expected_names
    )
