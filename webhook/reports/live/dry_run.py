"""Sends dry-run create requests, and classifies the responses."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import msgspec

from webhook.api.kinds import build_api_path
from webhook.api.meta import Manifest
from webhook.api.quantity import parse_millis
from webhook.cluster.client import (
    ApiClient,
    ApiError,
    ConflictError,
    ForbiddenError,
    NotFoundError,
    TooManyRequestsError,
)

_TERMINATING_NAMESPACE_PATTERN = re.compile('because it is being terminated|^namespaces ".*" not found')


class DryRunOutcome(Enum):
    ADMITTED = auto()
    DENIED = auto()
    # A quota or the host IPs are exhausted. A replacement pod still fits, as it reuses its predecessor's share.
    NO_CAPACITY = auto()
    # RBAC does not allow the user to create pods in the namespace, even as a dry run.
    FORBIDDEN = auto()
    NAMESPACE_TERMINATING = auto()
    INCONCLUSIVE = auto()


class DryRunResult(NamedTuple):
    outcome: DryRunOutcome
    pod: Manifest | None = None
    message: str = ""
    warnings: Sequence[str] = ()


async def dry_run_create(client: ApiClient, manifest: Manifest) -> DryRunResult:
    """Create `manifest` with `dryRun=All`. It is a pod, or a workload whose admission warnings are of interest.

    Raise `ApiError` only if the API server is unreachable or rejects the credentials.
    """
    path = build_api_path(manifest["kind"], manifest["metadata"]["namespace"])
    try:
        async with client.open_request("POST", path, {"dryRun": "All"}, manifest) as response:
            admitted_object = msgspec.json.decode(await response.read())
            return DryRunResult(
                DryRunOutcome.ADMITTED, admitted_object, warnings=response.headers.getall("Warning", [])
            )
    except ApiError as error:
        if error.status in (0, 401):
            raise
        # Strip the generated pod name, which differs between runs.
        message = re.sub(r'^(pods "[^"]*" is forbidden|Pod "[^"]*" is invalid): ', "", str(error))
        return DryRunResult(_classify_api_error(error, message), message=message, warnings=error.warnings)


def _classify_api_error(error: ApiError, message: str) -> DryRunOutcome:
    if isinstance(error, ForbiddenError) and 'cannot create resource "pods"' in message:
        return DryRunOutcome.FORBIDDEN
    if isinstance(error, ForbiddenError | NotFoundError) and _TERMINATING_NAMESPACE_PATTERN.search(message):
        return DryRunOutcome.NAMESPACE_TERMINATING
    if quota_match := re.match(r"exceeded quota: \S+, requested: (\S+), used: \S+, limited: (\S+)$", message):
        requested, limited = (dict(pair.split("=") for pair in part.split(",")) for part in quota_match.groups())
        could_fit = all(parse_millis(requested[name]) <= parse_millis(limit) for name, limit in limited.items())
        return DryRunOutcome.NO_CAPACITY if could_fit else DryRunOutcome.DENIED
    is_transient = (
        isinstance(error, ConflictError | TooManyRequestsError)
        or error.status >= 500
        or message.startswith("status unknown for quota")
    )
    # A failing webhook with `failurePolicy: Fail` also denies the controller's pods.
    return DryRunOutcome.INCONCLUSIVE if is_transient and "webhook" not in message else DryRunOutcome.DENIED
