import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.support.admission import build_resolver, build_snapshot
from webhook.reports.doctor import dry_runs
from webhook.reports.doctor.context import CheckResult


@pytest.mark.parametrize(
    ("has_priority_plugin", "serves_pod_groups", "expected_ids"),
    [(False, True, ["doctor/pod-group-priority"]), (False, False, []), (True, True, [])],
)
def test_doctor_reports_pod_groups_only_without_priority_plugin(
    monkeypatch, has_priority_plugin, serves_pod_groups, expected_ids
):
    monkeypatch.setattr(dry_runs, "_is_priority_plugin_enabled", mock.AsyncMock(return_value=has_priority_plugin))
    monkeypatch.setattr(dry_runs, "_is_limit_ranger_enabled", mock.AsyncMock(return_value=False))
    context = SimpleNamespace(
        state=SimpleNamespace(is_config_known=True),
        resolver=build_resolver(standIn=True),
        snapshot=build_snapshot(serves_pod_groups=serves_pod_groups),
    )
    check = CheckResult("plugins")
    asyncio.run(dry_runs.check_admission_plugins(context, check))
    assert [finding.id for finding in check.findings] == expected_ids
