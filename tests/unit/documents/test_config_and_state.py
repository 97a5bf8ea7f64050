"""An invalid config or state file is rejected with its line, field and cause."""

import pytest

from webhook.documents.config import ConfigError, load_config, parse_config
from webhook.documents.parser import DocumentError
from webhook.documents.state import load_state

LIMIT_RANGE = "apiVersion: v1\nkind: LimitRange\nmetadata: {name: a}\nspec:\n  limits:\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("priority:\n  defualt: a\n", "c:2: priority.defualt: unknown key; the nearest is default"),
        ("mode: observe\nmode: enforce\n", "c:2: mode is given twice"),
        ("exemptNamespaces:\n- a\n- no\n", "c:3: exemptNamespaces[1]: must be a string, but reads as false"),
        ("overrides:\n- namespaces: [a]\n  limits:\n", "c:3: overrides[0].limits: has no value"),
        ("limits:\n  defaults:\n    limits: {memory: 1GB}\n", 'c:3: limits.defaults.limits.memory: "1GB" is not a'),
        ("spread: {levels: [{topologyKey: a, maxSkew: '2'}]}", "c:1: spread.levels[0].maxSkew: must be a whole number"),
        (f"overrides: [{'{namespaces: [a]}, ' * 600}]", "c:1: overrides: has 600 entries; the maximum is 500"),
        ("# nothing yet\n", "c: is empty"),
        ("mode: observe\n---\nmode: enforce\n", "c:3: a second document"),
        ("kind: ConfigMap\n", "c: this is a ConfigMap"),
        ("- a\n", "c:1: the config: must be a mapping"),
        ("#" * 2**21, "c: is larger than 1 MiB"),
    ],
    ids=lambda parameter: parameter[:24],
)
def test_parse_config_error_starts_with_line_key_and_cause(text, expected):
    with pytest.raises(ConfigError) as exc_info:
        parse_config(text, "c")
    assert str(exc_info.value).startswith(expected)


def test_load_config_reads_utf_16_with_crlf(tmp_path):
    (tmp_path / "config.yaml").write_bytes("priority:\r\n  default: standard\r\n".encode("utf-16"))
    assert load_config(str(tmp_path / "config.yaml")).priority.default == "standard"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (LIMIT_RANGE + "  - type: container\n", ":6: LimitRange: spec.limits[0].type: must be one of Container"),
        (LIMIT_RANGE + "  - type: Pod\n  - type: Pod\n", ":7: LimitRange: spec.limits[1].type: there is a Pod item"),
        (LIMIT_RANGE + "  - type: Pod\n    default: {cpu: 1}\n", ":7: LimitRange: spec.limits[0].default: a Pod item"),
        (
            LIMIT_RANGE + "  - type: Container\n    defaultRequests: {}\n",
            ":7: LimitRange: spec.limits[0].defaultRequests",
        ),
        (
            LIMIT_RANGE + "  - type: Pod\n    max:\n      memory: 1GB\n",
            ':8: LimitRange: spec.limits[0].max.memory: "1GB"',
        ),
        (LIMIT_RANGE.replace("limits", "limit") + "  - type: Pod\n", ":5: LimitRange: spec.limit: unknown key"),
        ("apiVersion: v1\nkind: PriorityClass\n", ":1: Kubernetes serves a PriorityClass only with `apiVersion: sch"),
        ("apiVersion: v1\nkind: limitrange\n", ':2: there is no kind "limitrange"; write LimitRange'),
        (
            "apiVersion: v1\nkind: Node\nmetadata:\n  name: a\n  labels:\n    a: b\n    x.io/rack: 7\n",
            ":7: Node: metadata.labels.x.io/rack: must be a string, not a whole number; put it in quotes",
        ),
        ("replicas: 3\n", ":1: is not a Kubernetes object"),
    ],
    ids=lambda parameter: parameter[-24:],
)
def test_load_state_rejects_object_that_api_server_rejects(tmp_path, text, expected):
    (tmp_path / "state.yaml").write_text(text)
    with pytest.raises(DocumentError) as exc_info:
        load_state([str(tmp_path)])
    assert f"state.yaml{expected}" in str(exc_info.value)
