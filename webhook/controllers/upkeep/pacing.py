"""When a workload's next move is due: after `upkeep.moveAfter`, after its canary, and after the backoff of a failure.

With moveAfter of 10m, a workload that turns skewed at 12:00 gets its first move at 12:10. That replacement is the
canary. If it stays ready, the second move follows at 12:20, and the third at 12:21.
"""

import math
import time
from dataclasses import dataclass, field

from webhook.api.meta import ObjectRef
from webhook.cluster.work_queue import ExponentialBackoff
from webhook.placement.records import PodRecord
from webhook.placement.workloads import Workload

_MAX_BACKOFF_FACTOR = 64
_INTERVAL_SHARE_AFTER_CANARY = 0.1
# An evacuation does not wait for moveAfter, so its backoff starts from at most this.
EVACUATION_RETRY_SECONDS = 5
# A rollback can look like a repair for a moment, so failures are retained this much longer than their backoff.
_FAILURE_TTL_SECONDS = 30


@dataclass
class _PacingState:
    needs_move_since: float | None = None
    failure_count: int = 0
    last_failure_time: float = -math.inf
    # By pod name, the restart count of each replacement when its move ended. The first is the canary.
    replacements: dict[str, int] = field(default_factory=dict)
    next_move_time: float = -math.inf
    last_message: str = ""

    def get_retry_time(self, base_seconds: float) -> float:
        backoff = ExponentialBackoff(base_seconds, base_seconds * _MAX_BACKOFF_FACTOR)
        return self.last_failure_time + backoff.compute_delay(self.failure_count)


class MovePacer:
    def __init__(self) -> None:
        self._states: dict[ObjectRef, _PacingState] = {}

    def get_move_delay(self, ref: ObjectRef, move_after_seconds: float, *, is_evacuation: bool) -> float:
        """Return the seconds until a workload that needs a move may have it, or 0 if it is due."""
        now, state = time.monotonic(), self._get_state(ref)
        if is_evacuation:
            return max(state.get_retry_time(min(move_after_seconds, EVACUATION_RETRY_SECONDS)) - now, 0)
        state.needs_move_since = state.needs_move_since or now
        due_time = state.needs_move_since + move_after_seconds
        return max(due_time, state.next_move_time, state.get_retry_time(move_after_seconds), now) - now

    def expire(self, ref: ObjectRef, move_after_seconds: float) -> float:
        """Reset a workload that needs no move. Return the seconds until its failures expire, or 0 if they have."""
        if (state := self._states.pop(ref, None)) is None:
            return 0
        remaining_seconds = state.get_retry_time(move_after_seconds) + _FAILURE_TTL_SECONDS - time.monotonic()
        if not state.failure_count or remaining_seconds <= 0:
            return 0
        self._states[ref] = _PacingState(None, state.failure_count, state.last_failure_time)
        return remaining_seconds

    def record_replacement(self, ref: ObjectRef, pod: PodRecord, move_after_seconds: float) -> None:
        state = self._get_state(ref)
        is_canary = not state.replacements
        if not is_canary:
            state.failure_count, state.last_failure_time = 0, -math.inf
        state.replacements[pod.name] = pod.restart_count
        state.next_move_time = time.monotonic() + move_after_seconds * (
            1 if is_canary else _INTERVAL_SHARE_AFTER_CANARY
        )

    def record_failure(self, ref: ObjectRef) -> None:
        """Double the workload's backoff. Its next replacement is a new canary."""
        state = self._get_state(ref)
        state.failure_count += 1
        state.last_failure_time = time.monotonic()
        state.replacements.clear()

    def find_replacement_failure(self, workload: Workload) -> str | None:
        """Describe a replacement that has restarted or turned unready since its move. Deleted ones are dropped."""
        if (state := self._states.get(workload.ref)) is None or not state.replacements:
            return None
        pods = [pod for pod in workload.pods if pod.name in state.replacements]
        state.replacements = {pod.name: state.replacements[pod.name] for pod in pods}
        for pod in pods:
            if pod.restart_count > state.replacements[pod.name]:
                return f"replacement {pod.name} restarted"
            if not pod.ready:
                return f"replacement {pod.name} turned unready"
        return None

    def update_last_message(self, ref: ObjectRef, message: str) -> bool:
        """Store `message`, and return True if it differs from the last one about the workload."""
        state = self._get_state(ref)
        state.last_message, previous_message = message, state.last_message
        return message != previous_message

    def _get_state(self, ref: ObjectRef) -> _PacingState:
        return self._states.setdefault(ref, _PacingState())
