"""Offline commands assume the version in `--kubernetes-version`, or the newest known."""

import pytest

from tests.support.pod_level import build_version_dependent_case
from tests.support.reports import get_finding_ids, run_cli, run_json_report
from webhook.sandbox import builders


@pytest.mark.parametrize(
    ("version", "is_allowed"),
    [(None, True), ("1.37", True), ("1.40", True), ("1.36", False), ("v1.34.3-eks-1234", False)],
)
def test_check_defaults_pod_level_resources_by_version(version, is_allowed):
    flags = [f"--kubernetes-version={version}"] if version else []
    [result] = run_json_report("check", "-", *flags, stdin=build_version_dependent_case("shop"))["results"]
    assert result["allowed"] == is_allowed


@pytest.mark.parametrize(
    ("field", "versions"),
    [
        ({"hostnameOverride": "a"}, range(34, 38)),
        ({"workloadRef": {"name": "a", "podGroup": "a"}}, [35]),
        ({"schedulingGroup": {"podGroupName": "a"}}, [36, 37]),
    ],
)
def test_check_accepts_field_only_in_versions_that_have_it(field, versions):
    def is_accepted(minor_version):
        pod = builders.build_pod("web", "shop", **field)
        [result] = run_json_report("check", "-", f"--kubernetes-version=1.{minor_version}", stdin=[pod])["results"]
        return "input/misplaced-field" not in get_finding_ids(result)

    assert list(filter(is_accepted, range(30, 38))) == list(versions)


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["check", "-", "--kubernetes-version=1.29"], "'1.29' is not a Kubernetes version of 1.30 or later"),
        (["static", ".", "--kubernetes-version=latest"], "'latest' is not a Kubernetes version"),
        (["check", "-", "--cluster", "--kubernetes-version=1.34"], "mutually exclusive"),
        (["limits", "--kubernetes-version=1.34"], "requires -f"),
        (["serve", "--kubernetes-version=1.34"], "requires --state"),
    ],
)
def test_command_rejects_invalid_or_inapplicable_version(arguments, expected_error):
    invocation = run_cli(*arguments, stdin="")
    assert invocation.exit_code == 2
    assert expected_error in " ".join(invocation.stderr.split())
