"""Parses kubectl's ways to name objects: `TYPE/NAME`, `TYPE NAME` and label selectors."""

import re
from collections.abc import Sequence
from functools import wraps
from typing import Any

import click

from webhook.api.kinds import API_RESOURCES
from webhook.api.meta import Manifest, ObjectRef
from webhook.api.selectors import is_label_key, is_label_value, is_object_name
from webhook.cli.options import CommandCallback
from webhook.documents.suggestions import find_closest_name
from webhook.reports.live.selection import WorkloadSelection

_SHORT_NAMES = {
    "Pod": ("po",),
    "Deployment": ("deploy",),
    "StatefulSet": ("sts",),
    "DaemonSet": ("ds",),
    "ReplicaSet": ("rs",),
    "ReplicationController": ("rc",),
    "Job": (),
    "CronJob": ("cj",),
}
_TYPE_NAMES = tuple(kind.lower() for kind in _SHORT_NAMES)
# A type may be followed by its group, or by its version and group: `deploy`, `deploy.apps`, `deploy.v1.apps`.
_KINDS_BY_TYPE = {
    name + suffix: kind
    for kind, short_names in _SHORT_NAMES.items()
    for name in (kind.lower(), API_RESOURCES[kind].plural, *short_names)
    for suffix in ("", f".{API_RESOURCES[kind].group}", f".v1.{API_RESOURCES[kind].group}")
}
_REQUIREMENT_PATTERN = re.compile(
    r"!\s*(?P<absent_key>\S+)"
    r"|(?P<key>[^\s=!<>]+)(?:\s*(?P<operator>==?|!=|<|>)\s*(?P<value>\S*)|\s+(?P<set_operator>in|notin)\s*\((?P<values>.*)\))?"
)
_OPERATORS = {"=": "In", "==": "In", "in": "In", "!=": "NotIn", "notin": "NotIn", ">": "Gt", "<": "Lt", None: "Exists"}


def add_selection_parameters(command: CommandCallback) -> CommandCallback:
    """Add the `TYPE/NAME` arguments and `--selector`, and pass both to `command` as `selection`."""

    @click.argument(
        "refs", metavar="[TYPE/NAME]...", nargs=-1, callback=parse_object_refs, shell_complete=complete_type
    )
    @click.option(
        "-l",
        "--selector",
        metavar="SELECTOR",
        callback=lambda _context, _parameter, text: parse_label_selector(text),
        help="Report only the workloads whose labels, or whose pods' labels, match.",
    )
    @wraps(command)
    def run_command(refs: list[ObjectRef], selector: Manifest | None, **option_values: Any) -> Any:
        if any(ref.name for ref in refs) and (selector or option_values["all_namespaces"]):
            raise click.UsageError(f"a name cannot be combined with {'-l' if selector else '-A'}")
        return command(selection=WorkloadSelection(refs, selector), **option_values)

    return run_command


def parse_object_refs(_context: click.Context, _parameter: click.Parameter, words: Sequence[str]) -> list[ObjectRef]:
    """Parse `TYPE/NAME...` or `TYPE[,TYPE...] [NAME...]`. The refs have no namespace, and no name for a bare type."""
    if not words:
        return []
    if all("/" in word for word in words):
        pairs = [(type_name, name) for type_name, _, name in (word.partition("/") for word in words)]
    elif any("/" in word for word in words):
        raise click.BadParameter("use either TYPE/NAME or TYPE NAME, not both")
    elif len(words) == 1:
        return [ObjectRef(_parse_kind(type_name)) for type_name in words[0].split(",")]
    else:
        pairs = [(type_name, name) for type_name in words[0].split(",") for name in words[1:]]
    refs = [ObjectRef(_parse_kind(type_name), name=name) for type_name, name in pairs]
    for ref in refs:
        if not is_object_name(ref.name):
            raise click.BadParameter(f"{ref.name!r} is not an object name")
    return refs


def complete_type(context: click.Context, parameter: click.Parameter, incomplete: str) -> list[str]:
    """Return the types that start with `incomplete`, if it is the first word of the argument."""
    return (
        []
        if context.params.get(parameter.name or "")
        else [name for name in _TYPE_NAMES if name.startswith(incomplete)]
    )


def parse_label_selector(text: str | None) -> Manifest | None:
    """Parse a selector such as `app=web,tier in (a,b),!canary` into a LabelSelector."""
    if not text:
        return None
    requirements = re.split(r",(?![^()]*\))", text)  # At each comma outside parentheses.
    return {"matchExpressions": [_parse_requirement(requirement.strip()) for requirement in requirements]}


def _parse_kind(type_name: str) -> str:
    if kind := _KINDS_BY_TYPE.get(type_name.lower()):
        return kind
    if closest_name := find_closest_name(type_name, _TYPE_NAMES):
        raise click.BadParameter(f"unknown type {type_name!r}; did you mean {closest_name!r}?")
    raise click.BadParameter(
        f"unknown type {type_name!r}; use one of {', '.join(_TYPE_NAMES)}. For another kind, name one of its pods"
    )


def _parse_requirement(text: str) -> Manifest:
    if match := _REQUIREMENT_PATTERN.fullmatch(text):
        key = match["absent_key"] or match["key"]
        operator = "DoesNotExist" if match["absent_key"] else _OPERATORS[match["operator"] or match["set_operator"]]
        values_text = match["values"] if match["set_operator"] else match["value"]
        values = [] if values_text is None else [value.strip() for value in values_text.split(",")]
        is_valid_value = str.isdecimal if operator in ("Gt", "Lt") else is_label_value
        if is_label_key(key) and all(map(is_valid_value, values)):
            return {"key": key, "operator": operator, "values": values}
    raise click.BadParameter(f"{text!r} is not a label requirement, such as app=web, tier!=db or 'env in (a,b)'")
