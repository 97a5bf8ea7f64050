"""JSON pointers (RFC 6901), which identify a field in a patch or a finding."""


def escape_pointer_token(key: str) -> str:
    """Escape `key` as one reference token of a pointer."""
    return key.replace("~", "~0").replace("/", "~1")


def split_pointer(pointer: str) -> list[str]:
    """Return the unescaped keys and list indexes of `pointer`."""
    return [token.replace("~1", "/").replace("~0", "~") for token in pointer.split("/")[1:]]


def format_field_path(pointer: str) -> str:
    """Format a pointer such as `/spec/containers/0/name` as `spec.containers[0].name`."""
    path = "".join(f"[{token}]" if token.isdecimal() else f".{token}" for token in split_pointer(pointer))
    return path.removeprefix(".")
