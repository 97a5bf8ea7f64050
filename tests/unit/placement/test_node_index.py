"""Compares `NodeIndex` with a naive loop over the nodes."""

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from tests.support import strategies
from webhook.api.node import Node
from webhook.api.pod import PodSpec
from webhook.api.selectors import satisfies_requirement
from webhook.placement.node_index import NodeIndex


def is_feasible(node, spec):
    def matches_term(term):
        label_results = (
            satisfies_requirement(node.metadata.labels.get(requirement.key), requirement.operator, requirement.values)
            for requirement in term.match_expressions
        )
        name_results = (
            satisfies_requirement(node.metadata.name, requirement.operator, requirement.values)
            for requirement in term.match_fields
        )
        return not term.is_empty() and all(label_results) and all(name_results)

    terms = spec.get_required_node_terms()
    return (
        spec.node_name in ("", node.metadata.name)
        and (spec.node_selector or {}).items() <= node.metadata.labels.items()
        and (terms is None or any(map(matches_term, terms)))
        and all(
            any(toleration.tolerates_taint(key, value, effect) for toleration in spec.tolerations)
            for (key, effect), value in node.get_blocking_taints().items()
        )
    )


@given(
    st.lists(strategies.nodes | strategies.node_names, max_size=12), strategies.scheduling_specs, st.integers(0, 9000)
)
def test_node_index_matches_naive_loop_after_any_puts_and_removals(events, spec_manifest, cpu):
    index, nodes = NodeIndex(), {}
    for event in events:
        if isinstance(event, str):
            index.remove(event)
            nodes.pop(event, None)
        else:
            nodes[event["metadata"]["name"]] = node = msgspec.convert(event, Node)
            index.put(node)

    def get_node_names(node_set):
        return {node.metadata.name for node in index.iter_nodes(node_set)}

    spec = msgspec.convert(spec_manifest, PodSpec)
    assert get_node_names(index.all_nodes) == set(nodes)
    assert get_node_names(index.get_feasible_nodes(spec)) == {
        name for name, node in nodes.items() if is_feasible(node, spec)
    }
    assert get_node_names(index.get_nodes_fitting({"cpu": cpu})) == {
        name for name, node in nodes.items() if node.parse_allocatable()["cpu"] >= cpu
    }
