"""Rejects, before decoding, a request body that would use far more memory than its size."""

import re

import msgspec

from webhook.api.meta import PartialStruct
from webhook.server.decoding import BadReviewError

# The API server accepts 3 MiB and escapes `<` as six bytes, so a valid review can reach 18.6 MB.
MAX_BODY_BYTES = 32 * 1024 * 1024
# Decoding allocates memory for each value, however short. A pod with 20,000 environment variables has 140,000 values.
MAX_JSON_VALUES = 300_000
# The rules use about 3 kB per container, and admission runs before the API server's validation.
MAX_CONTAINERS = 10_000
# The rules process only uniquely named containers. A body of at most this size cannot contain more than
# MAX_CONTAINERS of those, so it is not checked.
_MAX_UNCHECKED_BODY_BYTES = len('{"name":"ab"},') * MAX_CONTAINERS
_JSON_STRING_PATTERN = re.compile(rb'"(?:[^"\\]++|\\.?)*+"?', re.DOTALL)


class _ContainerCounter(PartialStruct):
    """Matches every object on the path from an AdmissionReview to the containers of its pod or pod template."""

    request: "_ContainerCounter | None" = None
    object: "_ContainerCounter | None" = None
    old_object: "_ContainerCounter | None" = None
    spec: "_ContainerCounter | None" = None
    template: "_ContainerCounter | None" = None
    job_template: "_ContainerCounter | None" = None
    containers: tuple[PartialStruct | None, ...] | None = None
    init_containers: tuple[PartialStruct | None, ...] | None = None

    def count_containers(self) -> int:
        """Return the largest container count of any pod spec at or below this object."""
        children = (self.request, self.object, self.old_object, self.spec, self.template, self.job_template)
        container_count = len(self.containers or ()) + len(self.init_containers or ())
        return max([container_count, *(child.count_containers() for child in children if child)])


_decode_container_counter = msgspec.json.Decoder(_ContainerCounter).decode


def check_request_limits(body: bytes | bytearray) -> bytes | bytearray:
    """Return `body`, or raise BadReviewError if it exceeds a limit (status 413) or is not UTF-8 (status 400)."""
    if len(body) > _MAX_UNCHECKED_BODY_BYTES and (exceeded_limit := _find_exceeded_limit(body)):
        raise BadReviewError(f"the body contains more than {exceeded_limit}", 413)
    # msgspec validates UTF-8 only in the fields that it decodes, and rules decode some fields later.
    if not body.isascii():
        try:
            body.decode()
        except UnicodeError:
            raise BadReviewError("the body is not JSON in UTF-8") from None
    return body


def _find_exceeded_limit(body: bytes | bytearray) -> str | None:
    if _count_delimiters(body) > MAX_JSON_VALUES and _has_too_many_values(body):
        return f"{MAX_JSON_VALUES:,} values"
    if _estimate_decoded_bytes(body) > MAX_BODY_BYTES:
        return f"{MAX_BODY_BYTES // 4:,} characters, and not only ASCII"
    return f"{MAX_CONTAINERS:,} containers" if _count_containers(body) > MAX_CONTAINERS else None


def _count_delimiters(json_bytes: bytes | bytearray) -> int:
    """Return an upper bound on the number of nested JSON values, each of which follows a `,`, `{` or `[`."""
    return sum(map(json_bytes.count, (b",", b"{", b"[")))


def _has_too_many_values(body: bytes | bytearray) -> bool:
    """Recount the delimiters outside of string literals.

    A value accounts for at most two strings (its key and itself), so the scan stops after that many.
    """
    max_string_count = 2 * MAX_JSON_VALUES + 1
    without_strings, string_count = _JSON_STRING_PATTERN.subn(b"", body, count=max_string_count)
    return string_count == max_string_count or _count_delimiters(without_strings) > MAX_JSON_VALUES


def _count_containers(body: bytes | bytearray) -> int:
    try:
        return _decode_container_counter(body).count_containers()
    except msgspec.ValidationError:  # The structure is unexpected, so count every JSON object as a container.
        return body.count(b"{")
    except (msgspec.DecodeError, UnicodeError, RecursionError):  # `decode_request` reports the error.
        return 0


def _estimate_decoded_bytes(body: bytes | bytearray) -> int:
    """Estimate the memory that the strings in `body` use once decoded.

    One wide character makes CPython store up to four bytes for every character of that string. For example, 100 ASCII
    bytes count as 100, as 95 if six of them are the escape of one `<`, and as 400 if four of them are an emoji.
    """
    narrow_escape_count = body.count(b"\\u00") - body.count(b"\\\\u00")
    is_narrow = body.isascii() and body.count(b"\\u") == body.count(b"\\u00")
    return (len(body) - 5 * narrow_escape_count) * (1 if is_narrow else 4)
