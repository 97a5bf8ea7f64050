"""Label syntax, label requirements and namespace patterns."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence

from webhook.api.meta import Labels, Manifest

_LABEL_NAME_PATTERN = r"[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_DNS_LABEL_PATTERN = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_DNS_SUBDOMAIN_PATTERN = rf"{_DNS_LABEL_PATTERN}(?:\.{_DNS_LABEL_PATTERN})*"

HOSTNAME_LABEL = "kubernetes.io/hostname"
ZONE_LABEL = "topology.kubernetes.io/zone"
NAMESPACE_NAME_LABEL = "kubernetes.io/metadata.name"


def is_object_name(text: str) -> bool:
    return len(text) <= 253 and re.fullmatch(_DNS_SUBDOMAIN_PATTERN, text) is not None


def is_namespace_name(text: str) -> bool:
    return len(text) <= 63 and re.fullmatch(_DNS_LABEL_PATTERN, text) is not None


def is_namespace_pattern(text: str) -> bool:
    return is_namespace_name(text.replace("*", "x"))


def is_label_key(text: str) -> bool:
    prefix, slash, name = text.rpartition("/")
    return (not slash or is_object_name(prefix)) and re.fullmatch(_LABEL_NAME_PATTERN, name) is not None


def is_label_value(text: str) -> bool:
    return not text or re.fullmatch(_LABEL_NAME_PATTERN, text) is not None


def satisfies_requirement(value: str | None, operator: str, values: Sequence[str]) -> bool:
    """Return True if the label value `value` satisfies a selector requirement. None means a missing label."""
    match operator:
        case "In":
            return value in values
        case "NotIn":
            return value not in values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
        case "Gt" | "Lt" if value is not None and len(values) == 1:
            if not all(re.fullmatch("[+-]?[0-9]{1,19}", number) for number in (value, values[0])):
                return False
            return int(value) > int(values[0]) if operator == "Gt" else int(value) < int(values[0])
    return False


def matches_label_selector(selector: Manifest, labels: Labels) -> bool:
    """Return True if the LabelSelector manifest `selector` matches `labels`. A malformed selector matches nothing."""
    try:
        return selector.get("matchLabels", {}).items() <= labels.items() and all(
            satisfies_requirement(labels.get(expression["key"]), expression["operator"], expression.get("values", ()))
            for expression in selector.get("matchExpressions", ())
        )
    except (AttributeError, LookupError, TypeError):
        return False


def format_label_selector(selector: Manifest) -> str:
    """Format `selector` for the API's `labelSelector` query parameter."""
    formats = {"In": "{} in ({})", "NotIn": "{} notin ({})", "Exists": "{}", "DoesNotExist": "!{}"}
    equalities = (f"{key}={value}" for key, value in selector.get("matchLabels", {}).items())
    expressions = (
        formats[expression["operator"]].format(expression["key"], ",".join(expression.get("values", ())))
        for expression in selector.get("matchExpressions", ())
    )
    return ",".join([*equalities, *expressions])


def compile_name_matcher(patterns: Iterable[str]) -> Callable[[str], object]:
    """Return a predicate for names that match one of `patterns`, in which `*` matches any sequence of characters."""
    # Literal names are looked up in a set: compiling 50,000 of them into the regular expression takes 1.8 s.
    pattern_set = set(patterns)
    wildcard_regex = "|".join(fnmatch.translate(pattern) for pattern in pattern_set if "*" in pattern)
    match_wildcard = re.compile(wildcard_regex or "(?!)").match
    return lambda name: name in pattern_set or match_wildcard(name)
