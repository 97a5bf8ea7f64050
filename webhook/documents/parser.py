"""Parses YAML and JSON text to values with line numbers.

Values are built directly from libyaml's events. That needs no recursion, enforces the size and depth limits while
parsing, and is several times faster than PyYAML's constructor.
"""

import json
import re
from collections import ChainMap
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass, field, replace
from typing import Any

import yaml

from webhook.api.json_pointer import split_pointer
from webhook.documents.yaml_scalars import parse_plain_scalar
from webhook.errors import PodwrightError
from webhook.formatting import escape_control_characters, quote_text

MAX_DEPTH = 100
# The maximum size that aliases may add to one document. Each value counts 1, plus 1 per 8 characters of a scalar.
# For comparison, an API object is limited to 3 MB.
_MAX_ALIAS_EXPANSION = 500_000
# A limit relative to the document's size, as in kubectl. Otherwise many small documents could each reach the maximum.
_MAX_ALIAS_FACTOR = 100

# JSON escapes a character above U+FFFF as a surrogate pair, and allows literal characters that YAML rejects or folds.
_JSON_ONLY_SYNTAX_PATTERN = re.compile(
    r"\\\\|\\ud[89ab]..\\ud[c-f]..|[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]", re.IGNORECASE
)

# The line of each key of a mapping or each item of a list, keyed by the id() of that mapping or list.
LineNumberMap = MutableMapping[int, dict[Any, int]]


class DocumentError(PodwrightError):
    """An error in the file `source`, formatted as `source:line: cause`. `pointer` is the invalid field, if known."""

    def __init__(self, source: str, line: int | None, cause: str, pointer: str = "") -> None:
        super().__init__(escape_control_characters(f"{source}:{line}: {cause}" if line else f"{source}: {cause}"))
        self.source, self.line, self.cause, self.pointer = source, line, cause, pointer


@dataclass(slots=True)
class Document:
    """One parsed document. `line` is its first line in the file `source`."""

    source: str
    line: int
    value: Any
    line_numbers: LineNumberMap = field(default_factory=dict)
    # Each duplicate key with the line of its later occurrence, which takes precedence.
    duplicate_keys: list[tuple[str, int]] = field(default_factory=list)

    def get_line_number(self, pointer: str) -> int:
        """Return the line of the field at the JSON pointer `pointer`, or of its nearest existing ancestor."""
        return self.find_field(pointer)[0]

    def find_field(self, pointer: str) -> tuple[int, Any]:
        """Return the line and the value of the field at `pointer`, or its nearest existing ancestor's line and None."""
        line, value = self.line, self.value
        for token in split_pointer(pointer):
            key = int(token) if isinstance(value, list) and token.isdecimal() else token
            if key not in self.line_numbers.get(id(value), ()):
                return line, None
            line, value = self.line_numbers[id(value)][key], value[key]
        return line, value

    def build_error(self, pointer: str, cause: str) -> DocumentError:
        return DocumentError(self.source, self.get_line_number(pointer), cause, pointer)

    def with_metadata(self, **fields: str) -> "Document":
        """Return a copy with `fields` set in its metadata. Line numbers are preserved."""
        metadata = self.value["metadata"] | fields
        value = self.value | {"metadata": metadata}
        line_numbers = {
            id(value): self.line_numbers[id(self.value)],
            id(metadata): self.line_numbers[id(self.value["metadata"])],
        }
        return replace(self, value=value, line_numbers=ChainMap(line_numbers, self.line_numbers))


def parse_documents(text: str, source: str) -> Iterator[Document | DocumentError]:
    """Yield each non-empty document in `text`, or a DocumentError for an invalid one, and continue with the next."""
    is_template = False
    for first_line, chunk in _split_documents(text):
        try:
            # Parse the whole chunk before yielding: the text before an error may be an incomplete object.
            yield from [document for document in _parse_chunk(chunk, source, first_line) if document.value is not None]
        except (DocumentError, yaml.YAMLError) as error:
            document_error = (
                error if isinstance(error, DocumentError) else _convert_yaml_error(error, chunk, source, first_line)
            )
            if not (is_template and document_error.cause == _UNRENDERED_TEMPLATE_MESSAGE):
                yield document_error
            is_template |= document_error.cause == _UNRENDERED_TEMPLATE_MESSAGE


def _split_documents(text: str) -> Iterator[tuple[int, str]]:
    """Yield (first line, text) per document. Like kubectl, split at `---` lines or between consecutive JSON values."""
    # Concatenated files contain byte order marks, and splitting would separate a directive from its document.
    if "\ufeff" in text or "%YAML" in text:
        text = re.sub(r"(?m)^(?:\ufeff|%YAML 1\.[12]\b)", "", text)
    chunks = _split_json_values(text) or re.split(r"(?m)^(?=---(?:[ \t\r]|$))", text)
    line = 1
    for chunk in chunks:
        yield line, chunk
        line += chunk.count("\n")


def _split_json_values(text: str) -> list[str]:
    """Split consecutive JSON objects, or return [] if `text` is not JSON.

    The chunks are parsed as YAML to get line numbers, so tabs and JSON-only escapes are converted.
    """
    chunks, start = [], 0
    while opening_match := re.compile(r"\s*(?=\{)").match(text, start):
        try:
            end = json.JSONDecoder().raw_decode(text, opening_match.end())[1]
        except (ValueError, RecursionError):
            return []
        chunks.append(_JSON_ONLY_SYNTAX_PATTERN.sub(_to_yaml_escape, text[start:end]))
        start = end
    return [] if text[start:].strip() else [chunk.replace("\t", " ") for chunk in chunks]


def _to_yaml_escape(match: re.Match[str]) -> str:
    character = json.loads(f'"{match[0]}"')
    return f"\\U{ord(character):08x}"


@dataclass(slots=True)
class _ParserFrame:
    """A mapping or list whose end has not been read yet."""

    value: Any
    line_numbers: dict[Any, int]
    line: int
    anchor: str | None
    start_size: int
    height: int = 1
    pending_key: Any = None
    merged_keys: set[str] | None = None


_MERGE_KEY: Any = object()
_MAX_DEPTH_MESSAGE = f"is nested more than {MAX_DEPTH} levels deep"
_UNRENDERED_TEMPLATE_MESSAGE = "this looks like an unrendered template; render it first, as with `helm template`"


def _parse_chunk(chunk: str, source: str, first_line: int) -> Iterator[Document]:
    document = Document(source, first_line, None)
    stack: list[_ParserFrame] = []
    # (value, size, height) by anchor name. An alias adds its anchor's size and nesting depth without adding text.
    anchors: dict[str, tuple[Any, int, int]] = {}
    size = alias_size = 0
    event: Any
    for event in iter(yaml.CSafeLoader(chunk).get_event, None):
        event_type, line, height = type(event), event.start_mark.line + first_line, 0
        size += 1
        if event_type is yaml.ScalarEvent:
            value = event.value
            size += (value_size := len(value) >> 3)
            if event.implicit[0] or (event.tag and event.tag.endswith((":int", ":float", ":bool", ":null"))):
                value = _MERGE_KEY if value == "<<" else parse_plain_scalar(value)
            if event.anchor:
                anchors[event.anchor] = value, value_size + 1, 0
        elif event_type is yaml.MappingStartEvent or event_type is yaml.SequenceStartEvent:
            if len(stack) >= MAX_DEPTH:
                raise DocumentError(source, line, _MAX_DEPTH_MESSAGE)
            anchors.pop(event.anchor, None)
            stack.append(_ParserFrame({} if event_type is yaml.MappingStartEvent else [], {}, line, event.anchor, size))
            continue
        elif event_type is yaml.MappingEndEvent or event_type is yaml.SequenceEndEvent:
            frame = stack.pop()
            value, line, height = frame.value, frame.line, frame.height
            document.line_numbers[id(value)] = frame.line_numbers
            if frame.anchor:
                anchors[frame.anchor] = value, size - frame.start_size, height
        elif event_type is yaml.AliasEvent:
            if event.anchor not in anchors:
                raise DocumentError(source, line, f"the alias *{event.anchor} has no finished anchor before it")
            value, value_size, height = anchors[event.anchor]
            size, alias_size = size + value_size, alias_size + value_size
            if alias_size > min(_MAX_ALIAS_EXPANSION, _MAX_ALIAS_FACTOR * (size - alias_size)):
                raise DocumentError(source, line, _format_alias_limit_message(alias_size))
            if len(stack) + height > MAX_DEPTH:
                raise DocumentError(source, line, _MAX_DEPTH_MESSAGE)
        else:
            continue

        if not stack:
            document.value, document.line = value, line
            yield document
            document = Document(source, first_line, None)
            continue
        if height >= stack[-1].height:
            stack[-1].height = height + 1
        _attach_value(stack[-1], value, line, document)


def _format_alias_limit_message(alias_size: int) -> str:
    return (
        f"YAML aliases expand to {alias_size:,} values; the maximum is {_MAX_ALIAS_EXPANSION:,}, "
        f"or {_MAX_ALIAS_FACTOR} times the document's size"
    )


def _attach_value(parent: _ParserFrame, value: Any, line: int, document: Document) -> None:
    if type(parent.value) is list:
        parent.line_numbers[len(parent.value)] = line
        parent.value.append("<<" if value is _MERGE_KEY else value)
    elif parent.pending_key is None:
        parent.pending_key = key = (
            value if type(value) is str or value is _MERGE_KEY else _convert_key_to_string(value, line, document)
        )
        if key in parent.value and not (parent.merged_keys and key in parent.merged_keys):
            document.duplicate_keys.append((key, line))
        parent.line_numbers[key] = line
    elif parent.pending_key is _MERGE_KEY:
        _merge_mappings(parent, value, document)
    else:
        parent.value[parent.pending_key] = "<<" if value is _MERGE_KEY else value
        parent.pending_key = None


def _convert_key_to_string(key: Any, line: int, document: Document) -> str:
    if isinstance(key, dict):
        raise DocumentError(document.source, line, _UNRENDERED_TEMPLATE_MESSAGE)
    if key is None or isinstance(key, list):
        raise DocumentError(document.source, line, "a key must be a string; put it in quotes")
    return json.dumps(key)


def _merge_mappings(parent: _ParserFrame, value: Any, document: Document) -> None:
    """Apply a `<<` key as kubectl does: it overwrites preceding keys, and earlier mappings take precedence."""
    line = parent.line_numbers.pop(_MERGE_KEY)
    for mapping in reversed(value) if isinstance(value, list) else [value]:
        if not isinstance(mapping, dict):
            raise DocumentError(document.source, line, "<< takes a mapping or a list of mappings")
        parent.value.update(mapping)
        parent.line_numbers.update(document.line_numbers[id(mapping)])
        parent.merged_keys = parent.merged_keys or set()
        parent.merged_keys.update(mapping)
    parent.pending_key = None


def _convert_yaml_error(error: yaml.YAMLError, chunk: str, source: str, first_line: int) -> DocumentError:
    if template_match := re.search(r"(?m)^[ \t]*(?:- |[\w./-]+: +)?\{\{", chunk):
        return DocumentError(
            source, first_line + chunk.count("\n", 0, template_match.start()), _UNRENDERED_TEMPLATE_MESSAGE
        )
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        unprintable = re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]", chunk)
        line = first_line + chunk.count("\n", 0, unprintable.start() if unprintable else 0)
        description = f"the character {quote_text(unprintable[0])}" if unprintable else "a character"
        return DocumentError(source, line, f"contains {description}, which YAML does not allow; save the file as UTF-8")
    mark, cause = error.problem_mark, f"is not valid YAML or JSON: {error.problem}"
    previous_line, error_line = [*["", *chunk.split("\n")][mark.line :], "", ""][:2]
    if error_line.lstrip(" ").startswith("\t"):
        cause = "is indented with a tab; YAML needs spaces"
    elif error_line.startswith("```"):
        cause = "is a Markdown fence, not YAML; remove the line"
    elif "\xa0" in previous_line + error_line:  # It parses as text, so the error may be reported on the next line.
        line = first_line + mark.line - ("\xa0" in previous_line)
        return DocumentError(source, line, "has a no-break space (U+00A0); replace it with an ASCII space")
    elif "nesting depth" in cause:  # libyaml scans ahead, and may reach its own depth limit first.
        cause = _MAX_DEPTH_MESSAGE
    return DocumentError(source, first_line + mark.line, cause)
