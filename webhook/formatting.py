"""Formats user-supplied text, lists and counts for messages."""

import json
from collections.abc import Iterable


def quote_text(text: str) -> str:
    """Return `text` in double quotes, with quotes and control characters escaped."""
    return f'"{text}"' if text.isidentifier() else json.dumps(text)


def escape_control_characters(text: str) -> str:
    """Return `text` with non-printable characters escaped, so that it is one line and safe to print to a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_list(names: Iterable[str], max_items: int = 6) -> str:
    """Join the first `max_items` of `names` and count the remainder, as in `a, b, c and 4 more`."""
    items = list(names)
    suffix = f" and {len(items) - max_items} more" if len(items) > max_items else ""
    return ", ".join(items[:max_items]) + suffix


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shorten_topology_key(topology_key: str) -> str:
    """Return `topology_key` without its prefix, such as "zone"."""
    return topology_key.rpartition("/")[2]


def format_domains(topology_key: str, domains: Iterable[str]) -> str:
    """Return the short name of `topology_key` followed by `domains`, such as "zone a, b"."""
    return f"{shorten_topology_key(topology_key)} {format_list(domains)}"
