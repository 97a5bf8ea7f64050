"""Finds the schema errors for which kubectl rejects a manifest.

schema.json contains the fields of each type in the oldest supported Kubernetes version, and then the types that each
later version changes. `tests/support/schema.py` generates it. `[]T` is a list of T, and `{}T` maps strings to T.
"""

import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from webhook.api.decoding import format_type_mismatch
from webhook.api.features import NEWEST_MINOR_VERSION, OLDEST_MINOR_VERSION
from webhook.api.json_pointer import escape_pointer_token, format_field_path
from webhook.api.meta import Manifest
from webhook.documents.suggestions import find_closest_name
from webhook.formatting import quote_text

SCHEMA_FILE = Path(__file__).with_name("schema.json")
# Only the selector and the pod template of an Argo Rollout is validated.
_PARTIAL_TYPES = {
    "Rollout": {"metadata": "ObjectMeta", "spec": "RolloutSpec"},
    "RolloutSpec": {"selector": "LabelSelector", "template": "PodTemplateSpec"},
}

# Mostly the fields that identify a list item. A misplaced dash splits an item in two, and one half is missing them.
_REQUIRED_FIELDS = {
    "Container": ("name", "image"),
    "ContainerPort": ("containerPort",),
    "EnvVar": ("name",),
    "LabelSelectorRequirement": ("key", "operator"),
    "NodeSelectorRequirement": ("key", "operator"),
    "PodAffinityTerm": ("topologyKey",),
    "PreferredSchedulingTerm": ("weight",),
    "TopologySpreadConstraint": ("maxSkew", "topologyKey", "whenUnsatisfiable"),
    "Volume": ("name",),
    "VolumeMount": ("name", "mountPath"),
    "WeightedPodAffinityTerm": ("weight", "podAffinityTerm"),
}
_LABEL_OPERATORS = ("In", "NotIn", "Exists", "DoesNotExist")
_TAINT_EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")
_INCLUSION_POLICIES = ("Honor", "Ignore")
# The enumerated values that the rules interpret, by type and field. An empty string stands for the default.
_VALID_VALUES: dict[str, dict[str, tuple[str, ...]]] = {
    "LabelSelectorRequirement": {"operator": _LABEL_OPERATORS},
    "NodeSelectorRequirement": {"operator": (*_LABEL_OPERATORS, "Gt", "Lt")},
    "ScopedResourceSelectorRequirement": {"operator": _LABEL_OPERATORS},
    "Taint": {"effect": _TAINT_EFFECTS},
    "Toleration": {"operator": ("", "Equal", "Exists", "Gt", "Lt"), "effect": ("", *_TAINT_EFFECTS)},
    "TopologySpreadConstraint": {
        "whenUnsatisfiable": ("DoNotSchedule", "ScheduleAnyway"),
        "nodeAffinityPolicy": _INCLUSION_POLICIES,
        "nodeTaintsPolicy": _INCLUSION_POLICIES,
    },
}
# The items of `matchFields` are NodeSelectorRequirements with fewer operators.
_VALID_MATCH_FIELD_VALUES = {"operator": ("In", "NotIn")}
_SCALAR_TYPES = {
    "string": (str,),
    "integer": (int,),
    "boolean": (bool,),
    "int-or-string": (str, int),
    "quantity": (str, int, float),
    "any": (str, int, float, bool, dict, list),
}


class SchemaError(NamedTuple):
    kind: Literal["wrong-type", "invalid-value", "unknown", "missing"]
    pointer: str
    message: str


# The pointer and the type name of each mapping from a manifest's root to the current mapping.
_AncestorPath = tuple[tuple[str, str], ...]


def find_schema_errors(manifest: Manifest, minor_version: int = NEWEST_MINOR_VERSION) -> list[SchemaError]:
    """Return the errors that Kubernetes 1.`minor_version` finds in a pod, a workload or a cluster state object."""
    known_version = max(OLDEST_MINOR_VERSION, min(minor_version, NEWEST_MINOR_VERSION))
    return list(_validate_value(manifest, manifest["kind"], "", (), known_version))


def find_selector_errors(selector: Manifest | None, pointer: str) -> list[SchemaError]:
    """Return the errors in the label selector at `pointer`, for a manifest whose kind is not in the schema."""
    return list(_validate_value(selector, "LabelSelector", pointer, (), NEWEST_MINOR_VERSION))


@cache
def load_schema(minor_version: int) -> dict[str, dict[str, str]]:
    """Return the field types of each type in Kubernetes 1.`minor_version`."""
    schema = dict(_PARTIAL_TYPES)
    for version, changed_types in json.loads(SCHEMA_FILE.read_bytes()).items():
        if int(version.removeprefix("1.")) <= minor_version:
            schema |= changed_types
    return schema


def _validate_value(
    value: Any, expected_type: str, pointer: str, ancestors: _AncestorPath, minor_version: int
) -> Iterator[SchemaError]:
    if value is None or type(value) in _SCALAR_TYPES.get(expected_type, ()):
        return
    schema = load_schema(minor_version)
    if expected_type in schema and type(value) is dict:
        yield from _validate_fields(value, (*ancestors, (pointer, expected_type)), minor_version)
    elif expected_type.startswith("[]") and type(value) is list:
        for index, item in enumerate(value):
            # The API server decodes a null item as an object without fields.
            item = {} if item is None and expected_type[2:] in schema else item
            yield from _validate_value(item, expected_type[2:], f"{pointer}/{index}", ancestors, minor_version)
    elif expected_type.startswith("{}") and type(value) is dict:
        for key, item in value.items():
            yield from _validate_value(
                item, expected_type[2:], f"{pointer}/{escape_pointer_token(key)}", ancestors, minor_version
            )
    else:
        yield SchemaError(
            "wrong-type", pointer, f"{format_field_path(pointer)}: {_describe_type_mismatch(value, expected_type)}"
        )


def _validate_fields(mapping: Manifest, ancestors: _AncestorPath, minor_version: int) -> Iterator[SchemaError]:
    pointer, type_name = ancestors[-1]
    schema = load_schema(minor_version)
    fields = schema[type_name]
    for key, value in mapping.items():
        if key in fields:
            yield from _validate_value(value, fields[key], f"{pointer}/{key}", ancestors, minor_version)
        # In a partial type, only misplaced PodSpec fields are reported. A Rollout has its own workloadRef.
        elif type_name not in _PARTIAL_TYPES or (key in schema["PodSpec"] and key != "workloadRef"):
            yield SchemaError(
                "unknown",
                f"{pointer}/{escape_pointer_token(key)}",
                f"{quote_text(key)} {_describe_unknown_field(key, ancestors, minor_version)}",
            )
    yield from _validate_enums(mapping, pointer, type_name)
    for key in _REQUIRED_FIELDS.get(type_name, ()):
        if mapping.get(key) is None:
            yield SchemaError("missing", pointer, _format_missing_field(pointer, key))
    if type_name == "Toleration" and not mapping.get("key") and mapping.get("operator") != "Exists":
        yield SchemaError("missing", pointer, _format_missing_field(pointer, "key"))


def _validate_enums(mapping: Manifest, pointer: str, type_name: str) -> Iterator[SchemaError]:
    values_by_key = _VALID_MATCH_FIELD_VALUES if "/matchFields/" in pointer else _VALID_VALUES.get(type_name, {})
    for key, valid_values in values_by_key.items():
        if isinstance(value := mapping.get(key), str) and value not in valid_values:
            field_pointer = f"{pointer}/{key}"
            cause = f"must be one of {', '.join(filter(None, valid_values))}, not {quote_text(value)}"
            yield SchemaError("invalid-value", field_pointer, f"{format_field_path(field_pointer)}: {cause}")


def _format_missing_field(pointer: str, key: str) -> str:
    return f"{format_field_path(pointer)} has no {key}; add it, or look for a misplaced dash"


def _describe_type_mismatch(value: Any, expected_type: str) -> str:
    expected = _SCALAR_TYPES.get(expected_type, (list if expected_type.startswith("[]") else dict,))[0]
    return format_type_mismatch(expected, type(value), "a quantity" if expected_type == "quantity" else "")


def _describe_unknown_field(key: str, ancestors: _AncestorPath, minor_version: int) -> str:
    """Describe the unknown field `key`, suggesting the nearest parent that has it, or the closest field name."""
    pointer, type_name = ancestors[-1]
    candidate_parents = [
        # The distance from the current mapping, and the pointer of the candidate.
        (levels_up + relative_pointer.count("/"), ancestor_pointer + relative_pointer)
        for levels_up, (ancestor_pointer, ancestor_type) in enumerate(reversed(ancestors))
        for relative_pointer in _index_field_parents(ancestor_type, minor_version).get(key, ())
    ]
    if candidate_parents:
        parent_path = format_field_path(min(candidate_parents)[1]).replace(".*", "[*]")
        return f"is not a field here; it may belong {f'under {parent_path}' if parent_path else 'at the top level'}"
    if closest_name := find_closest_name(key, tuple(load_schema(minor_version)[type_name])):
        return f"is not a field; write {closest_name}"
    parent = format_field_path(pointer) or f"a {type_name}"
    return f"is not a field of {parent} in Kubernetes 1.{minor_version}; remove it"


@cache
def _index_field_parents(type_name: str, minor_version: int) -> dict[str, list[str]]:
    """Map each field in or below `type_name` to the pointers of the mappings that have it. `*` is any list item."""
    parent_pointers: dict[str, list[str]] = {}
    schema = load_schema(minor_version)
    for key, field_type in schema[type_name].items():
        parent_pointers.setdefault(key, []).append("")
        if (element_type := field_type.removeprefix("[]")) in schema:
            prefix = f"/{key}" if element_type == field_type else f"/{key}/*"
            for field, pointers in _index_field_parents(element_type, minor_version).items():
                parent_pointers.setdefault(field, []).extend(prefix + pointer for pointer in pointers)
    return parent_pointers
