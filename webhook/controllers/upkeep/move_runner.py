"""Runs the moves in flight: starts each, feeds its events to the state machine, and does each state's write."""

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial

from webhook.admission.rules import preferred_affinity
from webhook.admission.unmutated_pods import MOVE_TRIGGERING_RULES, find_unapplied_rules
from webhook.api.annotations import TEMPLATE_HASH_LABEL
from webhook.api.meta import Manifest, ObjectRef
from webhook.cluster.client import ApiError
from webhook.cluster.events import record_event
from webhook.controllers.base import ControllerContext
from webhook.controllers.upkeep import preconditions, standby
from webhook.controllers.upkeep.move_events import ActiveMove, MoveObserver
from webhook.controllers.upkeep.move_states import FINAL_STATES, MoveEvent, MoveState, get_next_state
from webhook.placement.feasibility import Feasibility
from webhook.placement.movability import MoveCause
from webhook.placement.moves import Move, MoveSkippedError
from webhook.placement.records import PodRecord, build_pod_record
from webhook.placement.target_domains import TargetDomains
from webhook.placement.workloads import Workload

log = logging.getLogger(__name__)

_CANCELLED_CREATE_TIMEOUT_SECONDS = 5
_CAUSE_DESCRIPTIONS = {
    MoveCause.EVACUATION: "its node has an upkeep.evacuateTaints taint",
    MoveCause.UNMUTATED: "it was admitted without its priority, dedicated pool or host IP",
}


class MoveRunner:
    """A move exists only in this object. A new leader rolls back every standby that it finds."""

    def __init__(self, context: ControllerContext) -> None:
        self.moves: dict[ObjectRef, ActiveMove] = {}
        self._context, self._client, self._pod_informer = context, context.client, context.informers["Pod"]

    async def preview_standby(self, workload: Workload) -> PodRecord:
        """Return a standby of `workload` as admission would leave it. Raise ApiError if admission denies it."""
        return build_pod_record(
            standby.decode_pod(await self._client.create(await self._build_standby(workload, {}), dry_run=True))
        )

    async def start_move(self, feasibility: Feasibility, plan: Move) -> None:
        """Create the standby or evict the old pod. Raise MoveSkippedError or ApiError if the move did not start."""
        workload, old_pod = feasibility.workload, plan.pod
        stored = await self._client.get("Pod", old_pod.name, old_pod.namespace)
        if not stored or not workload.record or stored["spec"].get("nodeName") != old_pod.node:
            raise MoveSkippedError(f"pod {old_pod.name} was just deleted")
        state = MoveState.SCHEDULING if plan.surge else MoveState.EVICTED
        move = ActiveMove(plan, stored["metadata"]["uid"], workload, workload.record, state, time.monotonic())
        self.moves[workload.ref] = move  # From here on, `handle_pod_event` sees the old pod's deletion.
        try:
            if plan.surge:
                await self._create_standby(move, stored)
            else:
                await self._client.evict_pod(old_pod.namespace, old_pod.name, move.old_pod_uid)
        except BaseException:
            if not move.new_pod_name:  # Otherwise the task was cancelled, and `stop_moves` rolls the standby back.
                del self.moves[workload.ref]
            raise
        cause = _CAUSE_DESCRIPTIONS.get(plan.cause) or str(feasibility.distribution)
        await self._record_event(
            move, "Moving", f"{'replacing' if plan.surge else 'evicted'} pod {old_pod.name}: {cause}"
        )

    async def stop_moves(self, cause: str) -> None:
        """Roll back all moves concurrently. If a rollback fails, raise its error once the others have finished."""
        rollbacks = [self.apply_event(move, MoveEvent.STOP_REQUESTED, cause) for move in self.moves.values()]
        for error in filter(None, await asyncio.gather(*rollbacks, return_exceptions=True)):
            raise error

    def handle_pod_event(self, workload: ObjectRef, old: PodRecord, new: PodRecord | None) -> None:
        if (move := self.moves.get(workload)) and old.name == move.plan.pod.name and (new is None or new.deleting):
            move.is_old_pod_deleted = True

    async def advance_move(self, move: ActiveMove, feasibility: Feasibility) -> None:
        """Apply the first observed event that changes the state of `move`, if there is one."""
        find_missed_rules = partial(self._find_missed_rules, move)
        observer = MoveObserver.from_feasibility(move, feasibility, time.monotonic(), find_missed_rules)
        for event, detail in observer.iter_events():
            if get_next_state(move.state, event) is move.state:
                continue
            if event is MoveEvent.NEW_POD_READY and observer.new_pod:
                move.new_pod_name = observer.new_pod.name
                if move.plan.surge and not await self._can_hand_over(move):
                    continue
            await self.apply_event(move, event, detail)
            return

    async def apply_event(self, move: ActiveMove, event: MoveEvent, detail: str = "") -> None:
        """Enter the next state, and do its write. If a rollback fails, this raises and the move stays in that state."""
        if (next_state := get_next_state(move.state, event)) is not move.state:
            move.state, move.state_since, move.detail = next_state, time.monotonic(), detail or move.detail
        if move.state is MoveState.HANDING_OVER:
            await self._hand_over(move)
        elif move.state is MoveState.ROLLING_BACK:
            await self._roll_back(move)
        elif move.state in FINAL_STATES:
            await self._finish(move)

    async def _create_standby(self, move: ActiveMove, old_pod: Manifest) -> None:
        namespace, name = move.plan.pod.namespace, move.plan.pod.name
        if move.plan.cause is MoveCause.EVACUATION:
            await preconditions.check_disruption_budgets(self._client, namespace, old_pod["metadata"]["labels"])
        else:
            # Before the standby exists, since it would satisfy a budget that is meant to allow no disruption.
            await self._client.evict_pod(namespace, name, move.old_pod_uid, dry_run=True)
            await preconditions.check_autoscalers(self._client, move.record.ref, move.record.replicas)
        manifest = await self._build_standby(move.workload, move.plan.targets)
        request = asyncio.create_task(self._client.create(manifest))
        try:
            metadata = (await asyncio.shield(request))["metadata"]
        except asyncio.CancelledError:  # The API server may still store the pod, and a rollback needs its name.
            with suppress(ApiError, TimeoutError):
                created = await asyncio.wait_for(request, _CANCELLED_CREATE_TIMEOUT_SECONDS)
                move.new_pod_name = created["metadata"]["name"]
            raise
        move.new_pod_name = metadata["name"]
        await self._pod_informer.wait_for_resource_version(metadata["resourceVersion"])

    async def _build_standby(self, workload: Workload, targets: TargetDomains) -> Manifest:
        replica_set = await self._client.get("ReplicaSet", workload.replica_sets[0].ref.name, workload.ref.namespace)
        if not replica_set or not workload.record:
            raise MoveSkippedError("its ReplicaSet was just deleted")
        if TEMPLATE_HASH_LABEL not in replica_set["spec"]["template"]["metadata"]["labels"]:
            raise MoveSkippedError(f"it adopted a ReplicaSet whose template has no {TEMPLATE_HASH_LABEL} label")
        return standby.build_standby(replica_set, workload.record, targets)

    async def _can_hand_over(self, move: ActiveMove) -> bool:
        # Two workloads can share a hard rule, which each move was checked against without the other's deletion.
        old_pod = move.plan.pod
        for ref, other in self.moves.items():
            if ref.namespace == old_pod.namespace and other.state is MoveState.AWAITING_DELETION:
                return False
        current = self._pod_informer.store.get(old_pod.namespace, old_pod.name)
        if move.plan.cause is not MoveCause.EVACUATION or not (current and current.ready):
            return True
        try:
            await self._client.evict_pod(old_pod.namespace, old_pod.name, move.old_pod_uid, dry_run=True)
        except ApiError as error:  # A budget's status may not count the standby yet.
            move.blocker = f"the eviction of the old pod was denied: {error}"
            move.blocked_since = move.blocked_since or time.monotonic()
            return False
        return True

    async def _hand_over(self, move: ActiveMove) -> None:
        old_pod = move.plan.pod
        try:
            version = await standby.hand_over_standby(self._client, old_pod.namespace, move.new_pod_name, old_pod.name)
        except ApiError as error:
            await self.apply_event(move, MoveEvent.WRITE_FAILED, f"the hand-over failed: {error}")
        else:
            await self.apply_event(move, MoveEvent.WRITE_SUCCEEDED)
            await self._pod_informer.wait_for_resource_version(version)

    async def _roll_back(self, move: ActiveMove) -> None:
        namespace = move.plan.pod.namespace
        await standby.reset_hand_over_cost(self._client, namespace, move.plan.pod.name)
        if stored := await self._client.get("Pod", move.new_pod_name, namespace):
            await standby.remove_standby(self._client, stored)
        await self.apply_event(move, MoveEvent.WRITE_SUCCEEDED)

    async def _finish(self, move: ActiveMove) -> None:
        del self.moves[move.workload.ref]
        name, is_done = move.plan.pod.name, move.state is MoveState.DONE
        self._context.metrics.moves.labels("done" if is_done else "undone").inc()
        if is_done:
            suffix = f": {move.detail}" if move.detail else ""
            await self._record_event(move, "Moved", f"replaced pod {name} with {move.new_pod_name}{suffix}")
        else:
            outcome = f"keeping pod {name}" if move.plan.surge else f"the move of pod {name} failed"
            await self._record_event(move, "MoveUndone", f"{outcome}: {move.detail}")

    def _find_missed_rules(self, move: ActiveMove, new_pod: PodRecord) -> frozenset[str]:
        """Return the rules that `new_pod` missed, except resource defaults that the old pod missed too."""
        if move.plan.surge and move.plan.targets and not new_pod.template.was_mutated:
            return frozenset([preferred_affinity.RULE_NAME])
        old_rules, new_rules = (
            find_unapplied_rules(pod.template, self._context.snapshot, self._context.resolver)
            for pod in (move.plan.pod, new_pod)
        )
        return new_rules - (old_rules - MOVE_TRIGGERING_RULES)

    async def _record_event(self, move: ActiveMove, reason: str, message: str) -> None:
        log.info("%s: %s", move.record.ref, message)
        await record_event(self._client, move.record.ref, move.record.uid, reason, message)
