"""Builds CEL expressions for lists of any length.

The API server compiles at most 100,000 characters per expression, so a long list is split into chunks and each chunk
becomes a policy variable.
"""

import json
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

MAX_EXPRESSION_LENGTH = 100_000
# Leaves headroom for the expression that contains a chunk.
_MAX_CHUNK_LENGTH = 40_000
_STRING_OR_VARIABLE_PATTERN = re.compile(r"""("(?:\\.|[^"\\])*"|'[^']*')|\bvariables\.""")

_RowT = TypeVar("_RowT", bound=Hashable)


def format_literal(value: str | Sequence[str]) -> str:
    """Return `value` as a CEL literal. JSON strings and lists are valid CEL."""
    return json.dumps(value)


def wrap_variables_in_dyn(expression: str) -> str:
    """Wrap each use of `variables` in `dyn()`, so that a policy update cannot crash the API server.

    Without the fix for kubernetes#135757, the API server looks up a variable's type on every request, in a map that
    it writes without a lock when any policy changes.
    """
    return _STRING_OR_VARIABLE_PATTERN.sub(lambda match: match[1] or "dyn(variables).", expression)


def build_namespace_conditions(patterns: Iterable[str]) -> list[str]:
    """Return expressions of which at least one is true if the request's namespace matches any of `patterns`."""
    # A valid pattern contains no regular expression metacharacter other than `*`.
    chunks = _split_into_chunks(pattern.replace("*", ".*") for pattern in patterns)
    return [f"request.namespace.matches('^({'|'.join(chunk)})$')" for chunk in chunks]


class CelVariables:
    """A policy's variables in definition order. The `build_` methods return expressions and may define variables."""

    def __init__(self) -> None:
        self.expressions: dict[str, str] = {}

    def define(self, name: str, expression: str) -> None:
        self.expressions[name] = wrap_variables_in_dyn(expression)

    def build_namespace_match(self, patterns: Iterable[str]) -> str:
        return self._join_chunks(build_namespace_conditions(patterns), "||")

    def build_list(self, expressions: Iterable[str]) -> str:
        return self._join_chunks([f"[{', '.join(chunk)}]" for chunk in _split_into_chunks(expressions)], "+")

    def build_string_list(self, values: Iterable[str]) -> str:
        return self.build_list(map(format_literal, values))

    def build_lookup(self, rows: list[_RowT], index_expression: str, format_row: Callable[[_RowT], str]) -> str:
        """Return an expression for `rows[index_expression]`, with each row formatted by `format_row`.

        Equal rows are emitted once, because most overrides inherit most settings. For example, the rows a, b, a
        and the index i give `[dyn(a), dyn(b)][[0, 1, 0][i]]`.
        """
        index_by_row = {row: index for index, row in enumerate(dict.fromkeys(rows))}
        # List elements must have one type, and a row that was split into variables has no static type.
        unique_rows = self.build_list(f"dyn({format_row(row)})" for row in index_by_row)
        return f"{unique_rows}[{[index_by_row[row] for row in rows]}[{index_expression}]]"

    def _join_chunks(self, chunks: list[str], operator: str) -> str:
        if len(chunks) == 1:
            return chunks[0]
        chunks_by_name = {f"chunk{index}": chunk for index, chunk in enumerate(chunks, len(self.expressions))}
        for name, chunk in chunks_by_name.items():
            self.define(name, chunk)
        return "(" + f" {operator} ".join(f"variables.{name}" for name in chunks_by_name) + ")"


def _split_into_chunks(items: Iterable[str]) -> list[list[str]]:
    chunks: list[list[str]] = [[]]
    chunk_length = 0
    for item in items:
        if chunk_length + len(item) > _MAX_CHUNK_LENGTH and chunks[-1]:
            chunks.append([])
            chunk_length = 0
        chunks[-1].append(item)
        chunk_length += len(item) + len(", ")
    return chunks
