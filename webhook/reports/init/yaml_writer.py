"""Renders commented YAML lines. Names from the cluster are quoted or escaped, so they cannot inject YAML."""

import textwrap
from collections.abc import Iterable

from webhook.documents.serializer import dump_yaml
from webhook.formatting import escape_control_characters

_MAX_COMMENT_WIDTH = 110


def format_scalar(name: str) -> str:
    """Format a valid name or label key, quoted if YAML would parse it as another type, as with `no` or `1e3`."""
    return dump_yaml([[name]]).removeprefix("- ").strip()


def format_flow_sequence(items: Iterable[str]) -> str:
    return f"[{', '.join(map(format_scalar, items))}]"


def format_commented_line(yaml: str, comment: str) -> str:
    return f"{yaml}  # {escape_control_characters(comment)}"


def render_comment(text: str, indent: int = 0) -> list[str]:
    prefix = f"{' ' * indent}# "
    return [
        prefix + line
        for line in textwrap.wrap(escape_control_characters(text), _MAX_COMMENT_WIDTH - indent, break_on_hyphens=False)
    ]


def format_as_comments(lines: list[str]) -> list[str]:
    return [f"# {line}".rstrip() for line in lines]


def render_helm_values(config_text: str) -> str:
    """Return a values file for the Helm chart, with `config_text` and its comments under the key `config`."""
    return f"config:\n{textwrap.indent(config_text, '  ')}"


def render_section(key: str, lines: list[str]) -> list[str]:
    """Return `key` followed by `lines`. If all `lines` are comments, comment out `key`, which would be null."""
    is_set = any(not line.lstrip().startswith("#") for line in lines)
    indent = key.removesuffix(key.lstrip())
    return [f"{key}:" if is_set else f"{indent}# {key.lstrip()}:", *lines]
