"""Logs the progress of an evacuation, and each pod that cannot be moved."""

import asyncio
import logging
from collections.abc import Iterable
from dataclasses import dataclass

from webhook.api.meta import ObjectRef
from webhook.formatting import format_count

log = logging.getLogger(__name__)

_PROGRESS_INTERVAL_SECONDS = 2
_EMPTY_MESSAGE = "no pod is left on tainted nodes"


@dataclass
class _WorkloadEvacuation:
    pod_names: list[str]
    skip_reason: str = ""
    # True if `skip_reason` is not expected to end by itself.
    is_blocked: bool = False


class EvacuationLog:
    """Each line is written only when its content changes, so a blocked evacuation does not fill the log."""

    def __init__(self) -> None:
        self._evacuations: dict[ObjectRef, _WorkloadEvacuation] = {}
        self._last_progress = _EMPTY_MESSAGE
        self._timer: asyncio.TimerHandle | None = None

    def record_pods(self, ref: ObjectRef, pod_names: Iterable[str]) -> None:
        """Set the pods that the workload `ref` has on tainted nodes. A change clears its skip reason."""
        names, previous = sorted(pod_names), self._evacuations.get(ref)
        if names == (previous.pod_names if previous else []):
            return
        if names:
            self._evacuations[ref] = _WorkloadEvacuation(names)
        else:
            del self._evacuations[ref]
        self._schedule_progress()

    def record_skip(self, ref: ObjectRef, reason: str, *, is_temporary: bool = False) -> bool:
        """Log why the recorded pods of `ref` are not moved. Return False if it has none, or `reason` is unchanged."""
        evacuation = self._evacuations.get(ref)
        if evacuation is None or evacuation.skip_reason == reason:
            return False
        evacuation.skip_reason, evacuation.is_blocked = reason, not is_temporary
        verb = "waiting to" if is_temporary else "cannot"
        log.info("%s: %s evacuate pod %s: %s", ref, verb, ", ".join(evacuation.pod_names), reason)
        self._schedule_progress()
        return True

    def clear_skip(self, ref: ObjectRef) -> None:
        if evacuation := self._evacuations.get(ref):
            evacuation.skip_reason, evacuation.is_blocked = "", False
            self._schedule_progress()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _schedule_progress(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_PROGRESS_INTERVAL_SECONDS, self._log_progress)

    def _log_progress(self) -> None:
        self._timer, evacuations, progress = None, self._evacuations.values(), _EMPTY_MESSAGE
        if pod_count := sum(len(evacuation.pod_names) for evacuation in evacuations):
            blocked_count = sum(len(evacuation.pod_names) for evacuation in evacuations if evacuation.is_blocked)
            progress = f"{format_count(pod_count, 'pod')} left on tainted nodes, {blocked_count:,} cannot be moved"
        if progress != self._last_progress:
            self._last_progress = progress
            log.info("evacuation: %s", progress)
