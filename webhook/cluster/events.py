"""Records Kubernetes Events for Podwright's actions on a workload."""

import logging
from datetime import UTC, datetime

from webhook.api.kinds import build_type_meta
from webhook.api.meta import ObjectRef
from webhook.cluster.client import FIELD_MANAGER, ApiClient, ApiError

log = logging.getLogger(__name__)

# The limit of the events.k8s.io API. A quoted API error can be longer.
_MAX_MESSAGE_LENGTH = 1024


async def record_event(client: ApiClient, involved_object: ObjectRef, uid: str, reason: str, message: str) -> None:
    """Create a Normal Event on `involved_object`. An ApiError is logged, not raised."""
    now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    event = {
        **build_type_meta("Event"),
        "metadata": {"generateName": f"{involved_object.name[:200]}-", "namespace": involved_object.namespace},
        "involvedObject": {
            **build_type_meta(involved_object.kind),
            "namespace": involved_object.namespace,
            "name": involved_object.name,
            "uid": uid,
        },
        "type": "Normal",
        "reason": reason,
        "message": message[:_MAX_MESSAGE_LENGTH],
        "source": {"component": FIELD_MANAGER},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    try:
        await client.create(event)
    except ApiError as error:
        log.warning("cannot record an Event on %s: %s", involved_object, error)
