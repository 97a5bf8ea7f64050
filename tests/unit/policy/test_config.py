import json

import pytest

from webhook.documents.config import ConfigError, parse_config


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("priority:\n  defualt: a", "config.yaml:2: priority.defualt: unknown key; the nearest is default"),
        (
            "hosts:\n  limits:\n  - {nodeSelector: {}, mem: 1}",
            ":3: hosts.limits[0].mem: unknown key; the nearest is memory",
        ),
        ("mode: audit", ":1: mode: must be 'enforce' or 'observe'"),
        ("standIn: 'true'", "standIn: must be a boolean"),
        ("exemptNamespaces: ['a|b']", 'exemptNamespaces[0]: "a|b" is not a namespace name'),
        ("spread: {levels: [{topologyKey: 'not a key!'}]}", '"not a key!" is not a label key'),
        ("spread: {levels: [{topologyKey: a}, {topologyKey: a}]}", "a is listed twice"),
        (
            "spread:\n  levels:\n  - {topologyKey: a, whenUnsatisfiable: DoNotSchedule}\n"
            "  - {topologyKey: b, whenUnsatisfiable: DoNotSchedule}",
            "a and b are both DoNotSchedule",
        ),
        ("limits: {defaults: {requests: {cpu: 2}, limits: {cpu: 1}}}", "the cpu request 2 is above the limit 1"),
        ("limits: {defaults: {requests: {memory: 1GB}}}", '"1GB" is not a quantity'),
        ("overrides: [{mode: observe}]", "set at least one of namespaces, namespaceSelector and podSelector"),
        (
            "overrides:\n- {podSelector: {}, mode: observe}",
            ":2: overrides[0]: mode cannot be set with podSelector, since a pod's author chooses its labels",
        ),
        ("overrides: [{podSelector: {}, priority: {allowed: null}}]", "priority.allowed cannot be set with podSel"),
        ("overrides: [{podSelector: {}, limits: {repair: false}}]", "limits.repair cannot be set with podSelector"),
        (
            "overrides: [{podSelector: {matchLabel: {}}}]",
            "podSelector.matchLabel: unknown key; the nearest is matchLab",
        ),
        (
            "overrides: [{podSelector: {matchLabels: {apps.kubernetes.io/pod-index: '0'}}}]",
            "podSelector: apps.kubernetes.io/pod-index differs between the pods of one workload",
        ),
        (
            "overrides: [{podSelector: {matchExpressions: [{key: topology.kubernetes.io/zone, operator: Exists}]}}]",
            "podSelector: topology.kubernetes.io/zone differs between the pods of one workload",
        ),
        ("hosts: {dedicated: [{label: a, value: b}]}", "set requirePodLabels, namespaces or both"),
        ("hosts: {dedicated: [{label: a, value: true, namespaces: [a]}]}", "reads as true; put it in quotes"),
        ("hosts: {limits: [{nodeSelector: {}}]}", "set cpu, memory or both"),
        ("hosts: {ips: {n1: [192.0.2.300]}}", 'hosts.ips.n1[0]: "192.0.2.300" is not an IP address'),
        ("hosts: {ips: {n1: [0.0.0.0]}}", "is a wildcard or scoped address"),
        ("hosts: {ips: {n1: ['2001:db8::1'], n2: ['2001:DB8:0::1']}}", "2001:db8::1 is listed twice"),
    ],
)
def test_parse_config_error_names_line_key_and_cause(text, expected):
    with pytest.raises(ConfigError) as exc_info:
        parse_config(text)
    assert expected in str(exc_info.value)


def test_parse_config_rejects_config_when_admission_policy_is_too_large_to_store():
    labels = {f"{'k' * 60}{index}": "v" for index in range(110)}
    config = {"overrides": [{"namespaceSelector": {"matchLabels": labels}} for _ in range(100)]}
    assert parse_config(json.dumps(config))
    expected = r"config\.yaml: the config is too large to enforce: its ValidatingAdmissionPolicy would have 1,"
    with pytest.raises(ConfigError, match=expected):
        parse_config(json.dumps(config | {"priority": {"allowed": []}}))


def test_parse_config_rejects_config_when_cel_expression_is_too_long_to_compile():
    pool = {"label": "pool", "value": "db", "requirePodLabels": {f"key-{index}": "v" for index in range(2000)}}
    with pytest.raises(ConfigError, match="shorten the longest namespaceSelector or requirePodLabels"):
        parse_config(json.dumps({"hosts": {"dedicated": [pool]}}))
