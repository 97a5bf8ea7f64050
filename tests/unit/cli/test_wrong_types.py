"""With a value of any type in any field, a command prints a result or an error, and never a traceback."""

import json
from pathlib import Path

import pytest

from tests.support.reports import run_cli
from webhook.api.selectors import ZONE_LABEL
from webhook.sandbox import builders
from webhook.sandbox.builders import build_container

INVALID_VALUES = [None, True, -1, 1.5, 10**30, "", "x\x1b", [], [None], ["x"], {}, {"x": None}]
NODE_SELECTOR_TERM = {"matchExpressions": [{"key": ZONE_LABEL, "operator": "In", "values": ["a"]}]}
POD_SPEC_FIELDS = {
    "initContainers": [build_container("sidecar", limits={"cpu": "1"}, restartPolicy="Always")],
    "resources": {"limits": {"cpu": "4"}},
    "overhead": {"cpu": "1m"},
    "priorityClassName": "high",
    "priority": 5,
    "nodeSelector": {ZONE_LABEL: "a"},
    "tolerations": [{"key": "x.io/for", "operator": "Exists"}],
    "affinity": {
        "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [NODE_SELECTOR_TERM]}}
    },
    "volumes": [{"name": "v"}],
}
CONTAINER = build_container(requests={"memory": "1Mi"}, ports=[{"containerPort": 80, "hostPort": 80}])
SPREAD_CONSTRAINTS = [{"maxSkew": 1, "topologyKey": ZONE_LABEL, "whenUnsatisfiable": "ScheduleAnyway"}]
POD = builders.build_pod(
    "a", "shop", CONTAINER, labels={"a": "b"}, topologySpreadConstraints=SPREAD_CONSTRAINTS, **POD_SPEC_FIELDS
)
STATEFUL_SET = builders.build_workload("StatefulSet", "a", "shop", CONTAINER, **POD_SPEC_FIELDS)
STATEFUL_SET["spec"] |= {"serviceName": "a", "volumeClaimTemplates": [{"metadata": {"name": "data"}}]}
LIMIT_RANGE = builders.build_limit_range(
    "a", "shop", max={"cpu": "2"}, default={"cpu": "1"}, maxLimitRequestRatio={"cpu": 2}
)
HOSTS_CONFIG = {
    "dedicated": [{"label": "x.io/for", "value": "db", "requirePodLabels": {"a": "b"}}],
    "ips": {"n1": ["::2"]},
}
STATE = [
    LIMIT_RANGE,
    builders.build_priority_class("high", 5),
    builders.build_node("n1", {ZONE_LABEL: "a"}, taints=[{"key": "x.io/for", "value": "db", "effect": "NoSchedule"}]),
    builders.build_manifest("Namespace", "shop", labels={"a": "b"}),
    {"kind": "Config", "hosts": HOSTS_CONFIG},
]


def generate_invalid_variants(value):
    """Yield copies of `value`, each with one nested value replaced by one of INVALID_VALUES."""
    for key, child in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        for replacement in (*INVALID_VALUES, *generate_invalid_variants(child)):
            variant = value.copy()
            variant[key] = replacement
            yield variant


def assert_clean_output(invocation):
    assert invocation.stdout or invocation.stderr
    assert all(line.startswith("Error: ") for line in invocation.stderr.splitlines())
    assert "\x1b" not in invocation.output


def encode_json_lines(manifests):
    return "\n".join(map(json.dumps, manifests))


@pytest.mark.parametrize(
    "manifest",
    [
        POD,
        STATEFUL_SET,
        builders.build_workload("DaemonSet", "a", "shop"),
        builders.build_workload("CronJob", "a", "shop"),
    ],
    ids=lambda manifest: manifest["kind"],
)
def test_check_handles_wrong_types_in_workload(manifest):
    assert_clean_output(
        invocation := run_cli("check", "-", stdin=encode_json_lines([*generate_invalid_variants(manifest), *STATE]))
    )
    assert (invocation.exit_code, "admitted" in invocation.stdout) == (2, True)


@pytest.mark.parametrize("index", range(len(STATE)), ids=[manifest["kind"] for manifest in STATE])
def test_check_and_limits_handle_wrong_types_in_state(index):
    for manifest in generate_invalid_variants(STATE[index]):
        stdin = encode_json_lines([STATEFUL_SET, *STATE[:index], manifest, *STATE[index + 1 :]])
        assert_clean_output(run_cli("check", "-", stdin=stdin))
        if STATE[index] is LIMIT_RANGE:
            assert_clean_output(run_cli("limits", "-f", "-", stdin=stdin))


def test_static_handles_wrong_types_in_pod(tmp_path):
    pod = builders.build_pod("a", "kube-system", priorityClassName="high", priority=5, preemptionPolicy="Never")
    for index, manifest in enumerate(generate_invalid_variants(pod)):
        Path(tmp_path, f"{index}.json").write_text(json.dumps(manifest))
    assert_clean_output(check_run := run_cli("static", tmp_path))
    assert "error static/unmarked" in check_run.stdout
    assert_clean_output(run_cli("static", tmp_path, "--write"))
    assert " 0 unmarked" in run_cli("static", tmp_path).stdout
