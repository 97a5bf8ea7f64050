"""Describes the values that admission sets on a pod."""

import json
from typing import Any

from webhook.api.json_pointer import format_field_path, split_pointer
from webhook.api.meta import Manifest
from webhook.reports.live.pod_diff import describe_spread_constraint, describe_toleration, format_node_selector_terms


def describe_change(path: str, value: Any, pod: Manifest) -> list[str]:
    """Describe `value` at the JSON pointer `path` of `pod`, with one line per value, such as "app: cpu limit 500m"."""
    match split_pointer(path)[1:], value:
        case [("containers" | "initContainers") as list_name, index, "resources", field, resource], _:
            return [f"{pod['spec'][list_name][int(index)].get('name')}: {resource} {field[:-1]} {value}"]
        case ["resources", field, resource], _:
            return [f"pod: {resource} {field[:-1]} {value}"]
        case ["topologySpreadConstraints"], list():
            return [
                f"{describe_spread_constraint(constraint)}, maxSkew {constraint['maxSkew']}" for constraint in value
            ]
        case ["topologySpreadConstraints", _], dict():
            return [f"{describe_spread_constraint(value)}, maxSkew {value['maxSkew']}"]
        case ["topologySpreadConstraints", index, "labelSelector", *_], _:
            constraint = pod["spec"]["topologySpreadConstraints"][int(index)]
            return [f"{describe_spread_constraint(constraint)}, scoped to the revision"]
        case ["tolerations", _], dict():
            return [describe_toleration(value)]
        case ["affinity", *_, "matchExpressions", _], dict():
            return [f"node affinity {format_node_selector_terms([{'matchExpressions': [value]}])}"]
        case ["affinity", *_, "matchFields", _], {"values": [node]}:
            return [f"pinned to node {node}"]
        case ["affinity", "nodeAffinity", _, _], {"preference": dict(term)}:
            return [f"preferred node affinity {format_node_selector_terms([term])}"]
        case [("containers" | "initContainers") as list_name, index, "ports", _, "hostIP"], _:
            return [f"{pod['spec'][list_name][int(index)].get('name')}: hostIP {value}"]
    formatted_value = value if isinstance(value, str) else json.dumps(value)
    return [f"{format_field_path(path).removeprefix('spec.')} {formatted_value}"]
