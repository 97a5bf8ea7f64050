"""Resolves plain YAML scalars to booleans and numbers as kubectl does. Used by the parser and the serializer."""

import re
from functools import lru_cache
from typing import Any

_NULL_LITERALS = frozenset(("", "~", "null", "Null", "NULL"))
_BOOLEAN_LITERALS = {
    literal: value
    for value, words in ((True, ("y", "yes", "true", "on")), (False, ("n", "no", "false", "off")))
    for word in words
    for literal in (word, word.title(), word.upper())
}
_INTEGER_PATTERN = re.compile(r"[-+]?(?:0[xX][0-9a-fA-F]{1,16}|0[bB][01]{1,64}|0[oO]?[0-7]{1,22}|0|[1-9][0-9]{0,18})")
_FLOAT_PATTERN = re.compile(r"[-+]?(?:\.[0-9]++|[0-9]++(?:\.[0-9]*+)?)(?:[eE][-+]?[0-9]++)?")


@lru_cache(maxsize=4096)
def parse_plain_scalar(text: str) -> Any:
    """Return the value of an unquoted scalar. Dates, `1:30` and `=` are strings; `089` and `1e3` are numbers."""
    if text in _NULL_LITERALS:
        return None
    if text[0] not in "0123456789+-.":
        return _BOOLEAN_LITERALS.get(text, text)
    digits = text.replace("_", "")
    if _INTEGER_PATTERN.fullmatch(digits):
        return int(digits, 8 if re.fullmatch("[-+]?0[0-7]+", digits) else 0)
    if _FLOAT_PATTERN.fullmatch(digits) and abs(number := float(digits)) != float("inf"):
        return int(number) if number.is_integer() and abs(number) < 2**63 else number
    return text
