"""`podwright check` without a cluster."""

import json
import os
import pty
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.command import run_podwright
from tests.support.reports import get_finding_ids, join_finding_messages, normalize_whitespace, run_cli, run_json_report
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.cli.main import COMMAND_SUMMARIES
from webhook.documents.parser import parse_documents
from webhook.documents.serializer import dump_yaml
from webhook.sandbox import builders
from webhook.sandbox.builders import build_container
from webhook.sandbox.server import PODWRIGHT_COMMAND, build_config_map

ROOT = Path(__file__).parents[3]
EXAMPLES = ROOT / "docs" / "examples"
DEPLOYMENT = builders.build_workload("Deployment", "web", "shop")
PRIORITY_CLASS = builders.build_priority_class("high", 1000)
CONFIG = {"apiVersion": "podwright.dev/v1", "kind": "Config", "priority": {"default": "high"}}


def run_check(*manifests, options=()):
    return run_json_report("check", "-", *options, stdin=list(manifests))


def check_single_workload(*manifests, options=()):
    (result,) = run_check(*manifests, options=options)["results"]
    return result


def get_topology_keys(result):
    return [constraint["topologyKey"] for constraint in result["pod"]["spec"].get("topologySpreadConstraints", ())]


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_check_builds_controller_pod_for_every_workload_kind():
    kinds = ["Deployment", "StatefulSet", "ReplicaSet", "ReplicationController", "DaemonSet", "Job", "CronJob"]
    rollout = DEPLOYMENT | {"apiVersion": "argoproj.io/v1alpha1", "kind": "Rollout"}
    manifests = [
        *(builders.build_workload(kind, "web", "shop") for kind in kinds),
        builders.build_pod("web", "shop"),
        rollout,
    ]
    results = run_check(*manifests, PRIORITY_CLASS, CONFIG)["results"]
    assert [result["kind"] for result in results] == [*kinds, "Pod", "Rollout"]
    assert {result["pod"]["spec"]["priority"] for result in results} == {1000}
    assert [result["kind"] for result in results if get_topology_keys(result)] == [*kinds[:4], "Rollout"]


def test_check_result_is_independent_of_key_order():
    pod_from_sorted_keys = run_json_report("check", "-", stdin=json.dumps(DEPLOYMENT, sort_keys=True))["results"][0][
        "pod"
    ]
    assert pod_from_sorted_keys == check_single_workload(DEPLOYMENT)["pod"]


def test_check_explains_every_defaulted_value():
    limit_range = builders.build_limit_range("sizes", "shop", default={"cpu": "500m"})
    result = check_single_workload(
        builders.build_pod("a", "shop", build_container(limits={"memory": "1.5Gi"})),
        limit_range,
        PRIORITY_CLASS,
        CONFIG,
    )
    assert result["pod"]["spec"]["containers"][0]["resources"] == {
        "requests": {"cpu": "500m", "memory": "1536Mi"},
        "limits": {"cpu": "500m", "memory": "1536Mi"},
    }
    changes = {change["path"].removeprefix("/spec/containers/0/resources"): change for change in result["changes"]}
    assert changes["/requests/memory"]["rule"] == "api"
    assert 'LimitRange "sizes"' in changes["/limits/cpu"]["because"]
    assert changes["/spec/priority"] == {
        "rule": "priority",
        "path": "/spec/priority",
        "value": 1000,
        "because": 'the pod names no class, and priority.default is "high"',
    }


def test_finding_has_line_number_of_template_field():
    report = run_json_report("check", EXAMPLES / "shop.yaml", "--state", EXAMPLES / "cluster.yaml")
    finding = report["by_name"]["report"]["findings"][0]
    assert "memory: 1Gi" in Path(finding["file"]).read_text().splitlines()[finding["line"] - 1]
    assert (report["status"], report["by_name"]["report"]["allowed"]) == (1, False)


def test_check_warns_about_unknown_class_and_notes_assumptions_when_state_is_partial():
    deployment = builders.build_workload("Deployment", "web", "shop", priorityClassName="gold")
    report = run_check(deployment)
    assert (report["status"], get_finding_ids(report["results"][0])) == (0, ["priority/unknown-class"])
    assert get_topology_keys(report["results"][0]) == [ZONE_LABEL, HOSTNAME_LABEL]
    assert "nodes are assumed to have every key of spread.levels" in normalize_whitespace(
        run_cli("check", "-", stdin=[deployment]).stdout
    )
    assert run_check(deployment, options=["--strict"])["status"] == 1


def test_check_denies_unknown_class_and_drops_missing_topology_keys_when_state_is_complete():
    Path("state.yaml").write_text(dump_yaml([builders.build_node("n1")]))
    report = run_check(
        builders.build_workload("Deployment", "web", "shop", priorityClassName="gold"), options=["--state=state.yaml"]
    )
    assert (report["status"], report["results"][0]["allowed"], report["notes"]) == (1, False, [])
    assert get_topology_keys(report["results"][0]) == []


def test_check_reads_state_and_config_in_any_order_and_skips_other_kinds():
    namespace = builders.build_manifest("Namespace", "shop", labels={"tier": "gold"})
    config = {"overrides": [{"namespaceSelector": {"matchLabels": {"tier": "gold"}}, "priority": CONFIG["priority"]}]}
    other_manifests = [builders.build_manifest("Service", "web"), {"apiVersion": "v1", "kind": "Config"}]
    other_manifests.append({"apiVersion": "batch.volcano.sh/v1alpha1", "kind": "Job", "metadata": {"name": "other"}})
    other_manifests += [{"apiVersion": "v1", "kind": kind} for kind in ("PodTemplate", "NodeList", "DeploymentConfig")]
    assert (
        check_single_workload(DEPLOYMENT, *other_manifests, build_config_map(config), namespace, PRIORITY_CLASS)["pod"][
            "spec"
        ]["priority"]
        == 1000
    )


def test_check_rejects_conflicting_configs_unless_one_is_selected():
    manifests = [DEPLOYMENT, PRIORITY_CLASS, CONFIG, CONFIG | {"mode": "observe"}]
    invocation = run_cli("check", "-", stdin=manifests)
    assert (invocation.exit_code, invocation.stdout) == (2, "")
    assert "different Podwright configs" in invocation.stderr
    Path("config.yaml").write_text("spread: {levels: []}")
    result = check_single_workload(*manifests, options=["--config=config.yaml"])
    assert (result["pod"]["spec"]["priority"], get_topology_keys(result)) == (0, [])


def test_check_uses_namespace_option_when_manifest_has_no_namespace():
    inputs = [builders.build_pod("a", ""), builders.build_limit_range("sizes", "shop", default={"cpu": "1"})]
    assert check_single_workload(*inputs)["pod"]["spec"]["containers"][0]["resources"] == {}
    assert check_single_workload(*inputs, options=["-n", "shop"])["pod"]["spec"]["containers"][0]["resources"][
        "limits"
    ] == {"cpu": "1"}


def test_check_explains_denial_of_declared_preemption_policy():
    result = check_single_workload(builders.build_workload("Deployment", "web", "shop", preemptionPolicy="Never"))
    assert (result["allowed"], get_finding_ids(result)) == (False, ["priority/mismatch"])
    assert "remove the field and name a matching class" in join_finding_messages(result)


def test_finding_names_limit_range_of_defaulted_limit():
    limit_range = builders.build_limit_range("sizes", "shop", default={"cpu": "500m"})
    pod = builders.build_pod("a", "shop", build_container(requests={"cpu": "700m"}))
    assert check_single_workload(pod, limit_range)["pod"]["spec"]["containers"][0]["resources"]["limits"] == {
        "cpu": "700m"
    }
    unrepaired = check_single_workload(pod, limit_range, {"kind": "Config", "limits": {"repair": False}})
    assert 'limit 500m (the default of LimitRange "sizes")' in join_finding_messages(unrepaired)


def test_finding_names_init_container_that_determines_pod_total():
    limit_range = builders.build_limit_range(
        "sizes", "shop", {"type": "Pod", "max": {"cpu": "1"}}, default={"cpu": "2"}
    )
    pod = builders.build_pod(
        "a", "shop", build_container(limits={"cpu": "100m"}), initContainers=[build_container("setup")]
    )
    assert '(2 of it from init container "setup")' in join_finding_messages(check_single_workload(pod, limit_range))


def test_check_flags_milli_bytes_and_topology_key_missing_from_nodes():
    constraints = [{"maxSkew": 1, "topologyKey": "rack", "whenUnsatisfiable": "ScheduleAnyway"}]
    constraints[0]["labelSelector"] = {"matchLabels": {"app": "web"}}
    deployment = builders.build_workload(
        "Deployment", "web", "shop", build_container(requests={"memory": "512m"}), topologySpreadConstraints=constraints
    )
    assert get_finding_ids(check_single_workload(deployment, builders.build_node("n1"))) == [
        "resources/milli-bytes",
        "spread/label-missing",
    ]


def test_check_flags_contradicting_and_redefined_limit_ranges():
    minimum = builders.build_limit_range("minimum", "shop", {"type": "Pod", "min": {"cpu": "200m"}})
    maximum = builders.build_limit_range("maximum", "shop", {"type": "Pod", "max": {"cpu": "100m"}})
    assert get_finding_ids(run_check(minimum, maximum)) == ["limitrange/contradiction"]
    assert get_finding_ids(run_check(minimum, minimum, minimum | {"spec": maximum["spec"]})) == ["input/defined-twice"]


def test_check_warns_about_duplicate_key_and_misplaced_field():
    text = dump_yaml([DEPLOYMENT]).replace("replicas: 1", "replicas: 1\n  replicas: 2\n  priorityClassName: high")
    text = text.replace("resources: {}", "resources: {limit: {cpu: 1}}")
    (result,) = run_json_report("check", "-", stdin=text)["results"]
    assert get_finding_ids(result) == ["input/duplicate-key", "input/misplaced-field", "input/misplaced-field"]
    assert text.splitlines()[result["findings"][0]["line"] - 1] == "  replicas: 2"


def test_check_warns_about_misspelt_field_but_not_similar_valid_field():
    container = build_container(resorces={"limits": {"cpu": "1"}}, resizePolicy=[], restartPolicyRules=[])
    pod = builders.build_pod(
        "a", "shop", container, priorityClassname="high", resourceClaims=[], ephemeralContainers=[]
    )
    assert join_finding_messages(check_single_workload(pod)).splitlines() == [
        '"resorces" is not a field; write resources',
        '"priorityClassname" is not a field; write priorityClassName',
    ]


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("resources: {}", "resources: {limits: {memory: 1GB}}", "template.spec.containers[0].resources.limits.memory"),
        ("resources: {}", "resources: []", "containers[0].resources: must be a mapping, not a list"),
        ("        app: web", "        app: 1.10", "spec.template.metadata.labels.app: must be a string"),
        ("namespace: shop", "namespace: no", "metadata.namespace: must be a string, not true or false"),
        ("apiVersion: apps/v1", "apiVersion: extensions/v1beta1", "only with `apiVersion: apps/v1`"),
        ("kind: Deployment", "kind: Deployment.", "write Deployment"),
        ("kind: Deployment", "kind: Deplyoment", "write Deployment"),
        ("kind: Deployment", "kind: \uff24\uff45\uff50\uff4c\uff4f\uff59ment", "write Deployment"),
        ("name: web", "name: {{ .Release.Name }}", "unrendered template"),
    ],
)
def test_check_reports_line_of_invalid_file_and_checks_other_files(old, new, expected_message):
    text = dump_yaml([DEPLOYMENT]).replace(old, new, 1)
    Path("a.yaml").write_text(text)
    Path("b.yaml").write_text(dump_yaml([DEPLOYMENT]))
    invocation = run_cli("check", ".", "-o", "json")
    assert (invocation.exit_code, [result["source"] for result in json.loads(invocation.stdout)["results"]]) == (
        2,
        ["b.yaml:1"],
    )
    (line,) = invocation.stderr.splitlines()
    assert line.startswith(f"Error: a.yaml:{text[: text.index(new)].count(chr(10)) + 1}: ")
    assert expected_message in line


def test_check_fails_on_empty_input_missing_file_and_invalid_state():
    Path("state.yaml").write_text("a: [")
    for arguments, stdin in ((["-"], ""), (["absent.yaml"], ""), (["-", "--state=state.yaml"], [DEPLOYMENT])):
        invocation = run_cli("check", *arguments, stdin=stdin)
        assert (invocation.exit_code, len(invocation.stderr.splitlines())) == (2, 1)


def test_check_treats_empty_stdin_as_error_and_empty_file_as_warning():
    Path("web.yaml").write_text(dump_yaml([DEPLOYMENT]))
    Path("empty.yaml").write_text("# Source: chart/templates/off.yaml\n")
    stdin_report = run_json_report("check", "-", "web.yaml", stdin="")
    file_report = run_json_report("check", "empty.yaml", "web.yaml")
    assert (stdin_report["status"], get_finding_ids(stdin_report), len(stdin_report["results"])) == (
        2,
        ["input/unreadable"],
        1,
    )
    assert (file_report["status"], get_finding_ids(file_report)) == (0, ["input/empty"])


def test_check_skips_non_kubernetes_yaml_in_directory_and_pre_commit_hook():
    Path("Chart.yaml").write_text("apiVersion: v2\nname: shop\n")
    assert (run_cli("check", ".").exit_code, run_cli("check", "Chart.yaml").exit_code) == (0, 2)
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    _, *hook_arguments = shlex.split(hook["entry"])
    assert run_cli(*hook_arguments, "Chart.yaml").exit_code == 0
    invocation = run_cli(*hook_arguments, "Chart.yaml", EXAMPLES / "shop.yaml", EXAMPLES / "cluster.yaml")
    assert (invocation.exit_code, "shop/report" in invocation.stdout, "shop/web" in invocation.stdout) == (
        1,
        True,
        False,
    )


def test_check_escapes_user_text_in_every_format():
    name = "\x1b[31m[a](b) {0}"
    pod = builders.build_pod(name, "shop", build_container(env=[{"name": "A", "value": "y"}]), priorityClassName="1e3")
    Path("a b#.yaml").write_text(dump_yaml([pod]))
    assert "Pod shop/\\x1b[31m[a](b) {0}" in run_cli("check", ".").stdout
    (yaml_document,) = parse_documents(run_cli("check", ".", "-o", "yaml").stdout, "output")
    assert yaml_document.value == json.loads(run_cli("check", ".", "-o", "json").stdout)
    (result,) = json.loads(run_cli("check", ".", "-o", "sarif").stdout)["runs"][0]["results"]
    assert r"\[a\](b) {{0}}" in result["message"]["text"]
    assert (result["ruleId"], result["level"]) == ("priority/unknown-class", "warning")
    assert result["locations"][0]["physicalLocation"]["artifactLocation"] == {"uri": "a%20b%23.yaml"}


def test_check_uses_colour_only_on_tty():
    def run_on_tty(**environment):
        primary_fd, secondary_fd = pty.openpty()
        subprocess.run(
            [*PODWRIGHT_COMMAND, "check", EXAMPLES / "shop.yaml"], stdout=secondary_fd, env=environment, check=True
        )
        with os.fdopen(primary_fd, "rb", buffering=0) as terminal, os.fdopen(secondary_fd):
            return terminal.read(1000)

    assert b"\x1b[32m" in run_on_tty()
    assert b"\x1b" not in run_on_tty(NO_COLOR="1")
    assert "\x1b" not in run_podwright("check", "-", stdin=dump_yaml([DEPLOYMENT])).stdout


@pytest.mark.parametrize("command", ["check shop.yaml", "limits -f cluster.yaml", "static static-pod.yaml"])
def test_offline_command_imports_no_unused_library(command):
    process = run_podwright(*command.split(), cwd=EXAMPLES, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "yaml" in imported_modules
    assert not imported_modules & {"kubernetes", "aiohttp", "asyncio", "cryptography", "rich", "uvloop"}


def test_help_summarizes_every_command_without_importing_it():
    process = run_podwright("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "webhook.cli.main" in process.stderr
    assert "pydantic" not in process.stderr
    for name in COMMAND_SUMMARIES:
        summary = run_cli(name, "--help").stdout.split("\n\n")[1]
        assert f"{name} {normalize_whitespace(summary)}" in normalize_whitespace(process.stdout)


def test_check_reports_default_class_as_nonexistent_only_when_state_is_complete():
    Path("config.yaml").write_text(dump_yaml([CONFIG]))
    Path("state.yaml").write_text(dump_yaml([builders.build_node("n1")]))
    assert "not among the inputs" in join_finding_messages(
        check_single_workload(DEPLOYMENT, options=["--config=config.yaml"])
    )
    assert "no such PriorityClass" in join_finding_messages(
        check_single_workload(DEPLOYMENT, options=["--config=config.yaml", "--state=state.yaml"])
    )
