"""Simulates, for fake nodes, the kubelet actions that controllers wait for."""

import contextlib
import http.client
import threading
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

from webhook.api.meta import Manifest
from webhook.sandbox.client import SandboxClient
from webhook.sandbox.processes import SandboxError

# A pod annotation: the seconds until the pod becomes ready, or "never".
READY_AFTER_ANNOTATION = "sandbox.podwright.dev/ready-after"

_IGNORED_ERRORS = (OSError, ValueError, http.client.HTTPException, SandboxError)


def run_pods(api: SandboxClient, stop_event: threading.Event) -> None:
    """Mark bound pods as Running and ready, and finish the deletion of terminating pods, until `stop_event` is set."""
    scheduled_actions: set[tuple[str, bool]] = set()
    while not stop_event.wait(0.1):
        with contextlib.suppress(*_IGNORED_ERRORS):
            for pod in api.watch_objects("Pod"):
                _reconcile_pod(api, pod, scheduled_actions, stop_event)


def _reconcile_pod(
    api: SandboxClient, pod: Manifest, scheduled_actions: set[tuple[str, bool]], stop_event: threading.Event
) -> None:
    metadata = pod["metadata"]
    name, namespace = metadata["name"], metadata["namespace"]
    grace_seconds = metadata.get("deletionGracePeriodSeconds")
    if not pod["spec"].get("nodeName"):
        return
    action: Callable[[], object]
    if grace_seconds:
        pre_stop = pod["spec"]["containers"][0].get("lifecycle", {}).get("preStop", {})
        sleep_seconds = pre_stop.get("sleep", {}).get("seconds", 0)
        action = partial(api.delete, "Pod", name, namespace)
        delay_seconds = sleep_seconds if sleep_seconds < grace_seconds else 0
    elif pod["status"].get("phase") == "Pending":
        ready_after = metadata.get("annotations", {}).get(READY_AFTER_ANNOTATION, "0")
        if ready_after == "never":
            return
        action, delay_seconds = partial(set_pod_readiness, api, metadata), float(ready_after)
    else:
        return
    if not delay_seconds:
        action()
    elif (metadata["uid"], bool(grace_seconds)) not in scheduled_actions:
        scheduled_actions.add((metadata["uid"], bool(grace_seconds)))
        threading.Thread(target=_run_after_delay, args=(delay_seconds, action, stop_event), daemon=True).start()


def _run_after_delay(delay_seconds: float, action: Callable[[], object], stop_event: threading.Event) -> None:
    if not stop_event.wait(delay_seconds):
        with contextlib.suppress(*_IGNORED_ERRORS):
            action()


def set_pod_readiness(api: SandboxClient, metadata: Manifest, *, is_ready: bool = True) -> None:
    """Set the pod to Running, with a pod IP so that it becomes an endpoint. No client connects to that IP."""
    ip = "10.{}.{}.{}".format(*bytes.fromhex(metadata["uid"][:6]))
    ready_condition = {
        "type": "Ready",
        "status": str(is_ready),
        "lastTransitionTime": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}",
    }
    status = {"phase": "Running", "podIP": ip, "podIPs": [{"ip": ip}], "conditions": [ready_condition]}
    api.patch("Pod", metadata["name"], metadata["namespace"], {"status": status}, "/status")
