"""The changes and patch operations that set a container's requests and limits. They are cached across pods."""

from functools import lru_cache

from webhook.admission.decision import AddOperation, Change, Reason
from webhook.api.json_pointer import escape_pointer_token
from webhook.api.quantity import parse_millis
from webhook.api.resources import RESOURCE_FIELDS, ResourceField


class ResourceValues:
    """Requests and limits for one container, validated once so that they can be cached and applied to many pods."""

    __slots__ = ("entries", "limits", "requests")

    def __init__(self, *values: tuple[ResourceField, str, str, Reason]) -> None:
        """Take (resource field, resource, quantity, reason) tuples. Raise `QuantityError` for an invalid quantity."""
        self.entries = values
        self.requests: dict[str, str] = {}
        self.limits: dict[str, str] = {}
        for resource_field, resource, quantity, _ in values:
            parse_millis(quantity)  # Raises for a quantity that the API server could not decode.
            getattr(self, resource_field)[resource] = quantity


def build_resource_pointer(container_path: str, resource_field: ResourceField, resource: str) -> str:
    return f"{container_path}/resources/{resource_field}/{escape_pointer_token(resource)}"


@lru_cache(maxsize=1024)
def build_resource_patch(
    container_path: str, values: ResourceValues, has_requests: bool, has_limits: bool
) -> tuple[dict[str, Change], list[AddOperation]]:
    """Return the changes by path, and the operations, that set `values` in one container. Both are shared.

    A missing `requests` or `limits` is added with its values, since the API server takes time for each operation.
    """
    changes, operations = {}, []
    has_field = {"requests": has_requests, "limits": has_limits}
    for resource_field in RESOURCE_FIELDS:
        if not has_field[resource_field] and (quantities := getattr(values, resource_field)):
            operations.append(AddOperation(f"{container_path}/resources/{resource_field}", quantities))
    for resource_field, resource, quantity, reason in values.entries:
        path = build_resource_pointer(container_path, resource_field, resource)
        changes[path] = Change(path, quantity, reason)
        if has_field[resource_field]:
            operations.append(AddOperation(path, quantity))
    return changes, operations
