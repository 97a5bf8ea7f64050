import pytest

from tests.support.placement import build_feasibility, build_node_index, build_workload_on_nodes
from webhook.api.selectors import ZONE_LABEL
from webhook.placement.target_domains import find_least_populated_domains, parse_target_domains
from webhook.sandbox.builders import RACK_LABEL

NODES = build_node_index("a11", "a21", "b11", "b21", "c11", "c21")


def test_find_least_populated_domains_omits_keys_whose_domains_are_all_equal():
    uneven = build_feasibility(
        build_workload_on_nodes("a11", "b11", "c11", "c21"), NODES, {RACK_LABEL: 1, ZONE_LABEL: 1}
    )
    assert find_least_populated_domains(uneven.distribution) == {ZONE_LABEL: ["a", "b"], RACK_LABEL: ["a2", "b2"]}
    even = build_feasibility(build_workload_on_nodes("a11", "b11", "c11"), NODES)
    assert find_least_populated_domains(even.distribution) == {}


@pytest.mark.parametrize("text", ["", "[]", '{"a": []}', '{"not a key": ["x"]}', '{"a": ["not a value"]}', '{"a": 1}'])
def test_parse_target_domains_returns_empty_when_annotation_is_invalid(text):
    assert parse_target_domains(text) == {}
