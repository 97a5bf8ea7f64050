"""`podwright limits` on files."""

from pathlib import Path

from tests.support.reports import get_finding_ids, join_finding_messages, normalize_whitespace, run_cli, run_json_report
from webhook.documents.serializer import dump_yaml
from webhook.sandbox.builders import build_limit_range, build_manifest

EXAMPLE = Path(__file__).parents[3] / "docs" / "examples" / "cluster.yaml"
CONFIG = {"kind": "Config", "limits": {"defaults": {"requests": {"cpu": "50m"}, "limits": {"memory": "1Gi"}}}}


def get_limits_result(*limit_ranges):
    (result,) = run_json_report("limits", "-f", "-", stdin=list(limit_ranges))["results"]
    return result


def render_limits_table(*limit_ranges):
    return normalize_whitespace(run_cli("limits", "-f", "-", stdin=list(limit_ranges)).stdout)


def test_limits_separates_bounds_from_defaults_and_uses_default_limit_as_request():
    _, containers, pods, claims, defaults = map(
        normalize_whitespace, run_cli("limits", "-f", EXAMPLE).stdout.split("\n\n")
    )
    for section, title in ((containers, "Constraints per container"), (pods, "Constraints per pod")):
        assert section.startswith(title)
        assert section.endswith("Min request Max limit cpu 10m 500m memory 5Mi 750Mi")
    assert claims == "Constraints per PersistentVolumeClaim (nothing is set)"
    assert "Default request Default limit cpu 100m 100m (same as the default limit) memory 100Mi 100Mi" in defaults


def test_limits_marks_default_implied_by_max_or_min():
    limit_range = build_limit_range(
        "a", "shop", min={"cpu": "10m", "memory": "5Mi"}, max={"cpu": "2"}, default={"x.io/y": "1"}
    )
    defaults = {
        default["resource"]: [
            (value["value"], value.get("impliedBy")) for value in default["request"] + default["limit"]
        ]
        for default in get_limits_result(limit_range)["defaults"]
    }
    assert defaults == {
        "cpu": [("2", "max"), ("2", "max")],
        "memory": [("5Mi", "min")],
        "x.io/y": [("1", "default"), ("1", None)],
    }
    assert "memory 5Mi none (implied by the min)" in render_limits_table(limit_range)


def test_limits_treats_default_equal_to_max_as_implied_only_when_stored():
    limit_range = build_limit_range("a", "shop", max={"cpu": "2"}, default={"cpu": "2"})
    assert "implied by the max" not in render_limits_table(limit_range)
    limit_range["metadata"]["resourceVersion"] = "7"
    assert "implied by the max" in render_limits_table(limit_range)


def test_limits_merges_limit_ranges_into_strictest_values_with_sources():
    claims = {"type": "PersistentVolumeClaim", "max": {"storage": "10Gi"}}
    loose = build_limit_range(
        "loose", "shop", claims, min={"cpu": "100m"}, max={"cpu": "2"}, maxLimitRequestRatio={"cpu": 4}
    )
    tight = build_limit_range("tight", "shop", min={"cpu": "0.05"}, max={"cpu": "1"}, maxLimitRequestRatio={"cpu": 2.5})
    assert get_limits_result(loose, tight)["container"] == [
        {
            "resource": "cpu",
            "min": {"value": "100m", "source": "loose"},
            "max": {"value": "1", "source": "tight"},
            "maxLimitRequestRatio": {"value": "2.5", "source": "tight"},
        }
    ]
    output = render_limits_table(loose, tight)
    assert "cpu 100m 1 at most 2.5 x request (from loose) (from tight) (from tight)" in output
    assert "Min request Max request storage any 10Gi (from loose)" in output
    assert "or 1, at random" in output
    assert "limitrange/random-default" in output


def test_limits_flags_minimum_above_maximum_of_another_limit_range():
    limit_ranges = [
        build_limit_range("minimum", "shop", min={"cpu": "200m"}),
        build_limit_range("maximum", "shop", max={"cpu": "100m"}),
    ]
    assert '200m of LimitRange "minimum" is above the container maximum 100m' in join_finding_messages(
        get_limits_result(*limit_ranges)
    )
    assert [run_cli("limits", "-f", "-", *strict, stdin=limit_ranges).exit_code for strict in ([], ["--strict"])] == [
        0,
        1,
    ]


def test_limits_flags_milli_bytes():
    assert get_finding_ids(get_limits_result(build_limit_range("a", "shop", max={"memory": "750m"}))) == [
        "resources/milli-bytes"
    ]


def test_limits_reports_other_files_when_one_is_invalid(tmp_path):
    (tmp_path / "broken.yaml").write_text("kind: [\n")
    invocation = run_cli("limits", "-f", tmp_path, "-f", EXAMPLE)
    assert (invocation.exit_code, "broken.yaml:" in invocation.stderr, "750Mi" in invocation.stdout) == (2, True, True)


def test_limits_replaces_long_names_with_numbers_to_fit_terminal_width():
    bounds = {"min": {"memory": "1Mi"}, "maxLimitRequestRatio": {"memory": 2}}
    limit_ranges = [
        build_limit_range("a" * 40, "shop", **bounds),
        build_limit_range("b" * 40, "shop", max={"memory": "1Gi"}),
    ]
    assert max(map(len, run_cli("limits", "-f", "-", stdin=limit_ranges).stdout.splitlines())) <= 80
    assert f"#1 {'a' * 40} #2 {'b' * 40}" in render_limits_table(*limit_ranges)
    assert "memory 1Mi 1Gi at most 2 x request (from #1) (from #2) (from #1)" in render_limits_table(*limit_ranges)


def test_limits_rejects_filename_with_cluster_options():
    invocation = run_cli("limits", "-f", EXAMPLE, "--context", "production")
    assert (invocation.exit_code, "-f reads no cluster" in invocation.stderr) == (2, True)


def get_defaults_by_resource(result):
    return {
        default["resource"]: [(value["value"], value["source"]) for value in default["request"] + default["limit"]]
        for default in result["defaults"]
    }


def test_limits_shows_config_defaults_with_their_key_when_no_limit_range_exists():
    (result,) = run_json_report("limits", "-f", "-", "-n", "shop", stdin=[CONFIG])["results"]
    assert (result["namespace"], result["limitRanges"]) == ("shop", [])
    assert result["defaults"][0] == {
        "resource": "cpu",
        "request": [{"value": "50m", "source": "limits.defaults", "fromConfig": True}],
        "limit": [],
    }
    assert "memory 1Gi 1Gi (from limits.defaults) (from limits.defaults)" in render_limits_table(CONFIG)


def test_config_defaults_respect_limit_ranges_overrides_and_exemptions(tmp_path):
    override = {
        "namespaceSelector": {"matchLabels": {"tier": "gold"}},
        "limits": {"defaults": {"requests": {"cpu": "1"}}},
    }
    (tmp_path / "config.yaml").write_text(dump_yaml([CONFIG | {"overrides": [override]}]))
    manifests = [build_limit_range("sizes", "shop", default={"cpu": "2"}), build_manifest("Namespace", "kube-system")]
    manifests.append(build_manifest("Namespace", "bank", labels={"tier": "gold"}))
    report = run_json_report("limits", "-f", "-", "-n", "shop", "--config", tmp_path / "config.yaml", stdin=manifests)
    assert {result["namespace"]: get_defaults_by_resource(result) for result in report["results"]} == {
        "bank": {"cpu": [("1", "overrides[0].limits.defaults")]},
        "shop": {"cpu": [("2", "sizes")] * 2, "memory": [("1Gi", "limits.defaults")] * 2},
    }


def test_limits_omits_config_defaults_in_observe_mode():
    report = run_json_report("limits", "-f", "-", stdin=[CONFIG | {"mode": "observe"}])
    assert (report["results"], "limits.defaults is not applied" in report["notes"][-1]) == ([], True)
