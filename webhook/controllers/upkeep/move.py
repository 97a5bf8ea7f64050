"""`upkeep.action: move`: decides when a pod is replaced because of an evacuation, a skew or a missed rule.

`placement.moves` plans a move, `pacing` schedules it, and `move_runner` carries it out.
"""

import logging
import time
from dataclasses import replace

from webhook.admission.unmutated_pods import MOVE_TRIGGERING_RULES
from webhook.api.meta import ObjectRef
from webhook.cluster.client import ApiError, DisruptionBudgetError
from webhook.cluster.events import record_event
from webhook.cluster.work_queue import TokenBucket
from webhook.controllers.base import ControllerContext, WatchSpec
from webhook.controllers.upkeep.base import WorkloadController
from webhook.controllers.upkeep.evacuation_log import EvacuationLog
from webhook.controllers.upkeep.free_capacity import FreeCapacityTracker
from webhook.controllers.upkeep.move_events import ActiveMove
from webhook.controllers.upkeep.move_runner import MoveRunner
from webhook.controllers.upkeep.move_states import FINAL_STATES, MoveEvent, MoveState
from webhook.controllers.upkeep.pacing import EVACUATION_RETRY_SECONDS, MovePacer
from webhook.controllers.upkeep.preconditions import filter_repairable_pods
from webhook.controllers.upkeep.standby import remove_standby
from webhook.formatting import format_list
from webhook.install.parameters import FEATURE_UPKEEP_MOVE
from webhook.placement import movability, moves
from webhook.placement.capacity import NodeCapacity
from webhook.placement.feasibility import Feasibility, UpkeepSettings
from webhook.placement.movability import MoveCause
from webhook.placement.moves import MoveSkippedError
from webhook.placement.records import PodRecord
from webhook.placement.workloads import Workload
from webhook.policy.config import parse_duration_seconds

log = logging.getLogger(__name__)

# A move in flight also depends on timeouts and on budgets, which cause no watch event.
_POLL_INTERVAL_SECONDS = 0.25
_MOVES_DISABLED_CAUSE = "the config no longer enables moves for it"
_UNREGISTERED_CAUSE = "the webhook configurations were deleted"
# These recreate a pod without counting its deletion as a failure, as a Job or an operator may.
_RECREATING_OWNER_KINDS = ("ReplicaSet", "ReplicationController", "StatefulSet", "DaemonSet")


class MoveController(WorkloadController):
    name = feature = FEATURE_UPKEEP_MOVE
    action, debounce_seconds = "move", 0.05

    def __init__(self, context: ControllerContext) -> None:
        super().__init__(context)
        self._runner, self._pacer = MoveRunner(context), MovePacer()
        self._evacuation_log = EvacuationLog()
        self._free_capacity = FreeCapacityTracker(self.nodes, self.pod_informer.store)
        # The workloads whose move is due and cannot start yet, in order of arrival. Evacuations go first.
        self._waiting_evacuations: dict[ObjectRef, None] = {}
        self._waiting_workloads: dict[ObjectRef, None] = {}
        self._deletion_rate_limiter = TokenBucket(1, burst=10)

    def get_watches(self) -> list[WatchSpec]:
        return [
            *super().get_watches(),
            WatchSpec("Pod", self._track_pod),
            WatchSpec("Node", self._free_capacity.handle_node_event),
        ]

    async def reconcile_workload(self, workload: Workload) -> None:
        self._waiting_evacuations.pop(workload.ref, None)
        self._waiting_workloads.pop(workload.ref, None)
        self._record_evacuating_pods(workload)
        try:
            if move := self._runner.moves.get(workload.ref):
                await self._advance_move(move, workload)
            elif workload.standbys:
                await self._remove_orphaned_standbys(workload)
            else:
                await self._evaluate_workload(workload)
        finally:
            if (waiting := self._waiting_evacuations or self._waiting_workloads) and self._can_start_move():
                self.queue.add(next(iter(waiting)))

    async def stop(self) -> None:
        is_stopping = self.is_needed(self.context)
        await self._runner.stop_moves("Podwright is stopping" if is_stopping else _MOVES_DISABLED_CAUSE)

    def clear_shared_state(self) -> None:
        super().clear_shared_state()
        self._evacuation_log.close()

    @property
    def _move_after_seconds(self) -> int:
        return parse_duration_seconds(self.context.resolver.config.upkeep.move_after)

    def _track_pod(self, old: PodRecord | None, new: PodRecord | None) -> None:
        self._free_capacity.handle_pod_event(old, new)
        if old and self._runner.moves:
            self._runner.handle_pod_event(self.workloads.resolve_owner(old.owner), old, new)

    def _record_evacuating_pods(self, workload: Workload) -> None:
        # The cluster's taints, since an exempt namespace has none and its pods must be logged as unmovable.
        taints, pods = self.context.resolver.cluster_policy.evacuate_taints, []
        if workload.pods and self.nodes.get_untolerated_nodes((), taints):
            settings = UpkeepSettings(None, evacuate_taints=taints)
            pods = replace(self.build_feasibility(workload), settings=settings).evacuating_pods
        self._evacuation_log.record_pods(workload.ref, (pod.name for pod in pods))

    def _is_enabled(self, workload: Workload) -> bool:
        return self.get_policy(workload).allows_action("move") and self.is_webhook_registered()

    def _can_start_move(self) -> bool:
        # A rollback that keeps failing, as when a namespace's webhook denies it, must not block all other workloads.
        in_flight = [move for move in self._runner.moves.values() if not move.is_rollback_overdue(time.monotonic())]
        # One standby is scheduled at a time. Two could count on the same free capacity, and the second would preempt.
        return len(in_flight) < self.context.resolver.config.upkeep.max_moves and not any(
            move.state is MoveState.SCHEDULING for move in in_flight
        )

    async def _advance_move(self, move: ActiveMove, workload: Workload) -> None:
        previous_state = move.state
        if move.state in (MoveState.HANDING_OVER, MoveState.ROLLING_BACK):  # The write of that state has raised.
            await self._runner.apply_event(move, MoveEvent.WRITE_FAILED)
        elif cause := self._find_stop_cause(move, workload):
            await self._runner.apply_event(move, MoveEvent.STOP_REQUESTED, cause)
        if move.state not in FINAL_STATES:
            await self._runner.advance_move(move, await self.add_volumes(self.build_feasibility(workload)))
        if move.state is MoveState.UNDONE:
            self._pacer.record_failure(workload.ref)
            self._evacuation_log.record_skip(workload.ref, f"its last move failed: {move.detail}")
        elif move.state is MoveState.DONE and move.plan.cause is not MoveCause.EVACUATION:
            new_pod = self.pod_informer.store.get(workload.ref.namespace, move.new_pod_name)
            if new_pod and new_pod.ready:
                self._pacer.record_replacement(workload.ref, new_pod, self._move_after_seconds)
            else:  # Without a canary, the next move would be due at once.
                self._pacer.record_failure(workload.ref)
        self.queue.add(workload.ref, _POLL_INTERVAL_SECONDS if move.state is previous_state else 0)

    def _find_stop_cause(self, move: ActiveMove, workload: Workload) -> str | None:
        if not self.is_webhook_registered():
            return _UNREGISTERED_CAUSE
        if not self._is_enabled(move.workload) or self.get_policy(move.workload).observe:
            return _MOVES_DISABLED_CAUSE
        return None if move.plan.cause is MoveCause.EVACUATION else self._pacer.find_replacement_failure(workload)

    async def _remove_orphaned_standbys(self, workload: Workload) -> None:
        for pod in workload.standbys:
            stored = await self.client.get("Pod", pod.name, pod.namespace)
            if stored and await remove_standby(self.client, stored):
                self.context.metrics.moves.labels("undone").inc()
                await self._report(workload, "MoveUndone", f"removed standby {pod.name}, whose move was interrupted")

    async def _evaluate_workload(self, workload: Workload) -> None:
        ref = workload.ref
        if failure := self._pacer.find_replacement_failure(workload):
            self._pacer.record_failure(ref)
            await self._report(workload, "MoveSkipped", f"moves are paused: {failure}")
        cause, unmutated_pods = None, list[PodRecord]()
        if workload.pods and self._is_enabled(workload):
            feasibility = await self.add_volumes_if_skewed(self.build_feasibility(workload))
            if not feasibility.is_skewed:  # A skewed workload is requeued for its next move.
                self.schedule_skew_recheck(feasibility)
            missed = await self.find_unmutated_pods(workload)
            unmutated_pods = [pod for pod in workload.pods if MOVE_TRIGGERING_RULES & missed.get(pod.name, set())]
            cause = movability.find_move_cause(feasibility, unmutated_pods)
        elif workload.pods:
            reason = self.get_policy(workload).find_disabling_setting("move") or _UNREGISTERED_CAUSE
            self._evacuation_log.record_skip(ref, reason)
        if cause is None:
            if delay := self._pacer.expire(ref, self._move_after_seconds):
                self.queue.add(ref, delay)
        elif delay := self._pacer.get_move_delay(
            ref, self._move_after_seconds, is_evacuation=cause is MoveCause.EVACUATION
        ):
            self.queue.add(ref, delay)
        elif pending := [pod for pod in unmutated_pods if pod.pending and pod.owner.kind in _RECREATING_OWNER_KINDS]:
            await self._delete_pending_pods(workload, pending)
        else:
            await self._try_start_move(feasibility, cause, unmutated_pods)

    async def _try_start_move(
        self, feasibility: Feasibility, cause: MoveCause, unmutated_pods: list[PodRecord]
    ) -> None:
        workload, is_evacuation = feasibility.workload, cause is MoveCause.EVACUATION
        permanent_reason = movability.find_permanent_skip_reason(feasibility, cause)
        if reason := permanent_reason or movability.find_temporary_skip_reason(feasibility, cause):
            if is_evacuation:
                self._evacuation_log.record_skip(workload.ref, reason, is_temporary=not permanent_reason)
            else:
                self._log_once(workload.ref, f"no pod is moved: {reason}")
            return
        if not self._can_start_move() or (self._waiting_evacuations and not is_evacuation):
            (self._waiting_evacuations if is_evacuation else self._waiting_workloads)[workload.ref] = None
            return
        try:
            await self._start_move(feasibility, cause, unmutated_pods)
            return
        except MoveSkippedError as error:
            reason = str(error)
        except DisruptionBudgetError as error:
            reason = f"its PodDisruptionBudget allows no eviction: {error}"
        except ApiError as error:  # Such as a denial of the standby by a ResourceQuota or another webhook.
            self._pacer.record_failure(workload.ref)
            is_denial = error.status in (400, 403, 422)
            reason = f"the API server denied the move: {error}" if is_denial else f"an API request failed: {error}"
        if not is_evacuation:
            if self._pacer.update_last_message(workload.ref, message := f"no pod is moved: {reason}"):
                await self._report(workload, "MoveSkipped", message)
        elif self._evacuation_log.record_skip(workload.ref, reason) and workload.record:
            message = f"cannot evacuate pod {format_list(sorted(pod.name for pod in feasibility.evacuating_pods))}"
            await record_event(self.client, workload.ref, workload.record.uid, "MoveSkipped", f"{message}: {reason}")
        self.queue.add(workload.ref, EVACUATION_RETRY_SECONDS if is_evacuation else self._move_after_seconds)

    async def _start_move(self, feasibility: Feasibility, cause: MoveCause, unmutated_pods: list[PodRecord]) -> None:
        if unmutated_pods:
            snapshot, resolver = self.context.snapshot, self.context.resolver
            unmutated_pods = await filter_repairable_pods(self.client, unmutated_pods, snapshot, resolver)
        if cause is MoveCause.UNMUTATED and not unmutated_pods:
            raise MoveSkippedError("the rule that its pods missed selects a label that their template does not have")
        workload, capacity = feasibility.workload, await self._get_free_capacity()
        feasibility = await self.add_volumes(feasibility)
        if movability.can_surge(feasibility) and not self.get_policy(workload).observe:
            if not unmutated_pods:
                moves.plan_move(feasibility, cause, capacity)  # A move that cannot be made costs no dry run.
            feasibility = replace(feasibility, replacement=await self._runner.preview_standby(workload))
            capacity = await self._get_free_capacity()
        plan = moves.plan_move(feasibility, cause, capacity, unmutated_pods)
        if self.get_policy(workload).observe:
            self._log_once(workload.ref, f"with mode: enforce, upkeep would move pod {plan.pod.name}")
        else:
            await self._runner.start_move(feasibility, plan)
            self._evacuation_log.clear_skip(workload.ref)
            self.queue.add(workload.ref)

    async def _get_free_capacity(self) -> NodeCapacity:
        evictions = [move.plan for move in self._runner.moves.values() if move.state is MoveState.EVICTED]
        return await self._free_capacity.get_capacity(evictions)

    async def _delete_pending_pods(self, workload: Workload, pods: list[PodRecord]) -> None:
        """Evict unmutated pods that have no node. The workload backs off, as their successors may be unmutated too."""
        if self.get_policy(workload).observe:
            self._log_once(workload.ref, "with mode: enforce, upkeep would delete its Pending pods that missed a rule")
            return
        for pod in pods:
            if not self._deletion_rate_limiter.try_acquire():
                self.queue.add(workload.ref, 5)
                return
            # The pod may have been scheduled meanwhile, or replaced by one of the same name.
            stored = await self.client.get("Pod", pod.name, pod.namespace)
            if stored and pod.pending and stored["metadata"]["resourceVersion"] == pod.pending.resource_version:
                await self.client.evict_pod(pod.namespace, pod.name, stored["metadata"]["uid"])
                log.info("deleted pod %s/%s, which is Pending and missed a rule", pod.namespace, pod.name)
        self._pacer.record_failure(workload.ref)

    async def _report(self, workload: Workload, reason: str, message: str) -> None:
        log.info("%s: %s", workload.ref, message)
        if workload.record:
            await record_event(self.client, workload.ref, workload.record.uid, reason, message)

    def _log_once(self, ref: ObjectRef, message: str) -> None:
        if self._pacer.update_last_message(ref, message):
            log.info("%s: %s", ref, message)
