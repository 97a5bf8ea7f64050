"""Writes YAML that kubectl and YAML 1.1 loaders read back unchanged."""

import io
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import yaml

from webhook.documents.yaml_scalars import parse_plain_scalar

_YAML_1_1_DUMPER = yaml.SafeDumper(io.StringIO())
_MAPPING_START, _MAPPING_END = yaml.MappingStartEvent(None, None, True), yaml.MappingEndEvent()
_LIST_START, _LIST_END = yaml.SequenceStartEvent(None, None, True), yaml.SequenceEndEvent()


def dump_yaml(documents: Iterable[Any]) -> str:
    """Serialize `documents` as YAML that kubectl parses to the same values. Key order is preserved."""
    output = io.StringIO()
    # Call libyaml's emitter directly: PyYAML's representer and serializer take several times as long.
    emit = yaml.CSafeDumper(output, allow_unicode=True, width=1_000_000).emit

    def emit_value(value: Any) -> None:
        if type(value) is str:  # The most common type; checking it first saves about 10% of the time.
            emit(_build_string_event(value))
        elif isinstance(value, dict):
            emit(_MAPPING_START)
            for key, item in value.items():
                emit(_build_string_event(key))
                emit_value(item)
            emit(_MAPPING_END)
        elif isinstance(value, list | tuple):
            emit(_LIST_START)
            for item in value:
                emit_value(item)
            emit(_LIST_END)
        else:
            emit(_build_non_string_event(value))

    emit(yaml.StreamStartEvent())
    for document in documents:
        emit(yaml.DocumentStartEvent())
        emit_value(document)
        emit(yaml.DocumentEndEvent())
    emit(yaml.StreamEndEvent())
    return output.getvalue()


@lru_cache(maxsize=4096, typed=True)
def _build_non_string_event(value: float | None) -> yaml.ScalarEvent:
    return yaml.ScalarEvent(None, None, (True, False), _YAML_1_1_DUMPER.represent_data(value).value)


@lru_cache(maxsize=4096)
def _build_string_event(value: str) -> yaml.ScalarEvent:
    # The emitter quotes strings that YAML 1.1 resolves to other types. kubectl resolves more, such as `y` and `1e3`.
    resolves_to_string = (
        _YAML_1_1_DUMPER.resolve(yaml.ScalarNode, value, (True, False)) == _YAML_1_1_DUMPER.DEFAULT_SCALAR_TAG
    )
    style = "|" if "\n" in value else None if isinstance(parse_plain_scalar(value), str) else '"'
    return yaml.ScalarEvent(None, None, (resolves_to_string, True), value, style=style)
