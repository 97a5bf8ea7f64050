"""Decodes manifests into partial structs, as the API server reads them."""

import re
from typing import Any, TypeVar

import msgspec

from webhook.api.json_pointer import escape_pointer_token, format_field_path, split_pointer

_MAP_ZERO_VALUES = {
    **dict.fromkeys(("labels", "annotations", "nodeSelector", "matchLabels"), ""),
    **dict.fromkeys(("requests", "limits", "overhead", "min", "max", "default", "defaultRequest"), "0"),
}


class ManifestError(ValueError):
    """A manifest that the API server could not decode. `path` is a JSON pointer into it."""

    def __init__(self, path: str, cause: str) -> None:
        super().__init__(f"{format_field_path(path)}: {cause}" if path else cause)
        self.path, self.cause = path, cause


def strip_nulls(value: Any, parent_key: str = "") -> Any:
    """Return a copy of `value` as the API server decodes it: null fields are dropped, null map values become zero."""
    if isinstance(value, dict):
        if parent_key in _MAP_ZERO_VALUES:
            return {key: _MAP_ZERO_VALUES[parent_key] if item is None else item for key, item in value.items()}
        return {
            key: item if type(item) is str else strip_nulls(item, key)
            for key, item in value.items()
            if item is not None
        }
    if isinstance(value, list):
        return [strip_nulls(item) for item in value]
    return value


T = TypeVar("T")


# Keyed by the type names in msgspec's error messages.
_TYPES_BY_NAME = {
    "str": str,
    "int": int,
    "float": float,
    "bool": bool,
    "object": dict,
    "array": list,
    "null": type(None),
}


_TYPE_DESCRIPTIONS = {
    str: "a string",
    int: "a whole number",
    float: "a fraction",
    bool: "true or false",
    dict: "a mapping",
    list: "a list",
    type(None): "empty",
}


def format_type_mismatch(expected_type: type, actual_type: type, expected_description: str = "") -> str:
    """Format a type error, with a hint if one applies. `expected_description` replaces the name of `expected_type`."""
    hint = ""
    if expected_type is str and actual_type in (int, float, bool):
        hint = "; put it in quotes"
    elif expected_type is list and actual_type is dict:
        hint = "; start each item with a dash"
    expected_description = expected_description or _TYPE_DESCRIPTIONS[expected_type]
    return f"must be {expected_description}, not {_TYPE_DESCRIPTIONS[actual_type]}{hint}"


def convert_manifest(manifest: Any, struct_type: type[T]) -> T:
    """Convert `manifest` to `struct_type`. Raise ManifestError with the pointer of the invalid field."""
    try:
        return msgspec.convert(manifest, struct_type)
    except msgspec.ValidationError as error:
        cause, _, location = str(error).partition(" - at `$")
        location, in_map, _ = location.rstrip("`").partition("[...]")
        path = re.sub(r"\.|\[(?=\d)", "/", location).replace("]", "")
        if not (mismatch := re.fullmatch(r"Expected `(\w+).*`, got `(\w+)`", cause)):
            raise ManifestError(path, cause[0].lower() + cause[1:].replace("`", "")) from None
        expected_type, actual_type = (_TYPES_BY_NAME[type_name] for type_name in mismatch.groups())
        if in_map:
            path += _find_entry_pointer(manifest, path, actual_type)
        raise ManifestError(path, format_type_mismatch(expected_type, actual_type)) from None


def _find_entry_pointer(manifest: Any, path: str, value_type: type) -> str:
    """Return the pointer suffix of the first `value_type` entry in the map at `path`. msgspec omits the map key."""
    for token in split_pointer(path):
        manifest = manifest[int(token) if isinstance(manifest, list) else token]
    return next((f"/{escape_pointer_token(key)}" for key, value in manifest.items() if type(value) is value_type), "")
