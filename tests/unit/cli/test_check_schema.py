"""The messages of `podwright check` for schema errors. test_offline_oracle.py compares its decisions with kubectl's."""

import pytest

from tests.support.malformed_manifests import VALID_MANIFEST
from tests.support.reports import join_finding_messages, run_json_report
from webhook.documents.serializer import dump_yaml
from webhook.sandbox import builders

POD = builders.build_pod("a", "shop")


def run_check(stdin):
    """Return the exit status of `check` on `stdin`, and the messages of all findings."""
    report = run_json_report("check", "-", stdin=stdin)
    return report["status"], "\n".join(map(join_finding_messages, (report, *report["results"])))


@pytest.mark.parametrize(
    ("old", "new", "expected_status", "expected_message"),
    [
        (
            "  replicas: 2",
            "  hostNetwork: true",
            0,
            '"hostNetwork" is not a field here; it may belong under spec.template.spec',
        ),
        ("        args:", "        tolerations:", 0, "it may belong under spec.template.spec"),
        ("priorityClassName: high", "limits: {}", 0, "it may belong under spec.template.spec.resources"),
        ("priorityClassName: high", "env: []", 0, "it may belong under spec.template.spec.containers[*]"),
        ("priorityClassName: high", "colour: red", 0, "is not a field of spec.template.spec in Kubernetes 1.37"),
        (
            "        image: web",
            "      - image: web",
            0,
            "containers[1] has no name; add it, or look for a misplaced dash",
        ),
        ("- name: A", "  name: A", 2, "env: must be a list, not a mapping; start each item with a dash"),
        ("value: b", "value: 8080", 2, "env[0].value: must be a string, not a whole number; put it in quotes"),
    ],
)
def test_schema_error_message_suggests_fix(old, new, expected_status, expected_message):
    status, messages = run_check(VALID_MANIFEST.replace(old, new, 1))
    assert (status, expected_message in messages) == (expected_status, True), messages


def test_check_accepts_newer_and_argo_fields_but_flags_pod_field_in_rollout_spec():
    rollout = builders.build_workload("Deployment", "web", "shop", schedulingGroup={"podGroupName": "a"})
    rollout |= {"apiVersion": "argoproj.io/v1alpha1", "kind": "Rollout"}
    rollout["spec"] |= {"strategy": {"canary": {}}, "tolerations": []}
    assert run_check([rollout]) == (0, '\n"tolerations" is not a field here; it may belong under spec.template.spec')


def test_check_reports_schema_error_in_state_object():
    assert "write globalDefault" in run_check([builders.build_priority_class("high", 1, globaldefault=True)])[1]


@pytest.mark.parametrize(
    ("document", "expected_message"),
    [
        ({"apiVersion": "v1", "kind": "List", "items": POD}, "each starting with a dash"),
        ({"apiVersion": "v1", "kind": "List", "item": [POD]}, "under `items`"),
        ({"apiVersion": "v1", "kind": "List", "items": [{"spec": POD["spec"]}]}, "this item has no kind"),
        ([POD], "is a list, not a Kubernetes object"),
    ],
)
def test_check_rejects_invalid_object_list_in_directory(tmp_path, document, expected_message):
    (tmp_path / "all.yaml").write_text(dump_yaml([document]))
    report = run_json_report("check", tmp_path)
    assert (report["status"], expected_message in join_finding_messages(report)) == (2, True)
