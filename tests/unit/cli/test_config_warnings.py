"""`check` on two example configs combined: enforcement by namespace label, and a per-team override."""

import json
from pathlib import Path

import pytest
import yaml

from tests.support.command import run_podwright
from webhook.sandbox import builders

EXAMPLES = Path(__file__).parents[3] / "manifests" / "examples"
MANIFESTS = [
    builders.build_priority_class("standard", 100),
    builders.build_priority_class("business-high", 1000),
    builders.build_manifest("Namespace", "shop", labels={"podwright.dev/enforce": "true"}),
    builders.build_pod("with-class", "shop", priorityClassName="business-high"),
    builders.build_pod("without-class", "shop"),
]


@pytest.mark.parametrize(
    ("order", "expected_class", "expected_finding_ids"),
    [(["observe", "tenants"], "business-high", []), (["tenants", "observe"], None, ["config/mode-hidden"])],
)
def test_enforce_label_applies_team_override_or_check_warns(order, expected_class, expected_finding_ids):
    first, second = (yaml.safe_load((EXAMPLES / f"{name}.yaml").read_text()) for name in order)
    config = first | second | {"overrides": first["overrides"] + second["overrides"]}
    process = run_podwright("check", "-", "-o", "json", stdin=yaml.safe_dump_all([config, *MANIFESTS]))
    report = json.loads(process.stdout)
    assert process.returncode == 0
    classes = [result["pod"]["spec"].get("priorityClassName") for result in report["results"]]
    assert classes == ["business-high", expected_class]
    assert [finding["id"] for finding in report["findings"]] == expected_finding_ids
