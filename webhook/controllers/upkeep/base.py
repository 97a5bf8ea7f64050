"""The base class of the report, order and move controllers, whose keys are workloads."""

import asyncio
import time
from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar

from msgspec import structs

from webhook.admission.unmutated_pods import UnmutatedPods, find_unapplied_rules
from webhook.api.meta import ObjectRef
from webhook.api.pod import NodeSelectorTerm
from webhook.cluster.queries import fetch_volume_node_terms
from webhook.controllers.base import Controller, ControllerContext, WatchSpec
from webhook.install.names import WEBHOOK_CONFIGURATION_NAMES
from webhook.placement.feasibility import Feasibility
from webhook.placement.records import PodRecord, WorkloadRecord
from webhook.placement.workloads import WORKLOAD_KINDS, Workload, WorkloadLister
from webhook.policy.config import Action
from webhook.policy.resolver import NamespacePolicy

_ALL_WORKLOADS_KEY = ObjectRef("")
# A node event can affect every workload. Reconciling this many per second takes about 2% of a core.
_RESYNC_WORKLOADS_PER_SECOND = 300
# The minimum interval between the reconciles of an uneven workload, and their rate if every workload is uneven.
_MIN_RECHECK_INTERVAL_SECONDS, _RECHECK_WORKLOADS_PER_SECOND = 60, 30
# The debounce delay grows with a workload's pod count, so that all workloads use about the same CPU time.
_DEBOUNCE_SECONDS_PER_POD = 0.0005


class WorkloadController(Controller[ObjectRef]):
    action: ClassVar[Action]
    # The minimum delay between an event and the reconcile of its workload.
    debounce_seconds: ClassVar[float]
    # The kinds, besides pods and workloads, whose changes may affect any workload.
    resync_kinds: ClassVar[tuple[str, ...]] = ("Node", "Namespace", "PriorityClass", "LimitRange")

    def __init__(self, context: ControllerContext) -> None:
        super().__init__(context)
        self.pod_informer = context.informers["Pod"]
        self.nodes = context.snapshot.nodes
        self.workloads = WorkloadLister(
            self.pod_informer.store, {kind: context.informers[kind].store for kind in WORKLOAD_KINDS}
        )
        # For the workloads that needed them: each volume's node affinity, by claim name and the node of its pod.
        self._volume_terms_cache: dict[ObjectRef, dict[tuple[str, str], list[NodeSelectorTerm] | None]] = {}

    @classmethod
    def is_needed(cls, context: ControllerContext) -> bool:
        return context.is_synced and context.resolver.allows_action_anywhere(cls.action)

    def get_watches(self) -> list[WatchSpec]:
        return [
            WatchSpec("Pod", self.context.pod_index.handle_pod_event),
            WatchSpec("Pod", self._handle_pod_event),
            *(WatchSpec(kind, self._handle_workload_event) for kind in WORKLOAD_KINDS),
            *(WatchSpec(kind, self._handle_cluster_event) for kind in self.resync_kinds),
            *map(self.build_webhook_configuration_watch, WEBHOOK_CONFIGURATION_NAMES),
        ]

    def list_keys(self) -> list[ObjectRef]:
        return [_ALL_WORKLOADS_KEY]

    async def reconcile(self, key: ObjectRef) -> None:
        if key != _ALL_WORKLOADS_KEY:
            workload = self.workloads.get(key)
            if not workload.pods:
                self._volume_terms_cache.pop(key, None)
            await self.reconcile_workload(workload)
            return
        for index, owner in enumerate(self.pod_informer.store.list_owners()):
            self.queue.add(self.workloads.resolve_owner(owner))
            if index % 100 == 99:
                await asyncio.sleep(0)

    def clear_shared_state(self) -> None:
        self.context.pod_index.clear()

    @abstractmethod
    async def reconcile_workload(self, workload: Workload) -> None:
        """Reconcile one workload. A deleted workload is reconciled once more, without pods."""

    def is_webhook_registered(self) -> bool:
        return all(map(self.context.find_webhook_configuration, WEBHOOK_CONFIGURATION_NAMES))

    def get_policy(self, workload: Workload) -> NamespacePolicy:
        return self.context.resolver.get_workload_policy(workload, self.context.snapshot.namespaces)

    def build_feasibility(self, workload: Workload) -> Feasibility:
        """Return the model of `workload` without its volumes."""
        settings = self.get_policy(workload).get_upkeep_settings(workload.ref.kind)
        return Feasibility(workload, settings, self.nodes, self.context.pod_index)

    def schedule_skew_recheck(self, feasibility: Feasibility) -> None:
        """Requeue an uneven workload. Its skew depends on other workloads' pods, whose events do not queue it."""
        if feasibility.may_be_skewed:
            interval_seconds = self.pod_informer.store.count_owners() / _RECHECK_WORKLOADS_PER_SECOND
            self.queue.add(feasibility.workload.ref, max(_MIN_RECHECK_INTERVAL_SECONDS, interval_seconds))

    async def add_volumes_if_skewed(self, feasibility: Feasibility) -> Feasibility:
        return await self.add_volumes(feasibility) if feasibility.is_skewed else feasibility

    async def add_volumes(self, feasibility: Feasibility) -> Feasibility:
        """Return `feasibility` with the node affinity of its volumes. A volume is reread if its pod moves."""
        workload = feasibility.workload
        cache_keys = {(claim_name, pod.node) for pod in workload.pods for claim_name in pod.volume_claims}
        if not cache_keys or feasibility.volumes:
            return feasibility
        cached_terms = self._volume_terms_cache.get(workload.ref, {})
        uncached_claims = {claim_name for claim_name, _ in cache_keys - cached_terms.keys()}
        fetched_terms = await fetch_volume_node_terms(self.client, workload.ref.namespace, uncached_claims)
        terms_by_key = self._volume_terms_cache[workload.ref] = {
            (claim_name, node): cached_terms.get((claim_name, node), fetched_terms.get(claim_name))
            for claim_name, node in cache_keys
        }
        return replace(feasibility, volumes={claim_name: terms for (claim_name, _), terms in terms_by_key.items()})

    async def find_unmutated_pods(self, workload: Workload) -> UnmutatedPods:
        rules_by_template = {}
        for index, template in enumerate({pod.template for pod in workload.pods}):
            if index:  # Pods with unique labels have one template each, and thousands must not delay reviews.
                await asyncio.sleep(0)
            rules_by_template[template] = find_unapplied_rules(template, self.context.snapshot, self.context.resolver)
        return {pod.name: rules for pod in workload.pods if (rules := rules_by_template[pod.template])}

    def _handle_pod_event(self, old: PodRecord | None, new: PodRecord | None) -> None:
        if not self.pod_informer.synced.is_set():  # _ALL_WORKLOADS_KEY is already queued.
            return
        if old and new and new.deletion_cost and structs.replace(old, deletion_cost=new.deletion_cost) == new:
            return  # The event is the result of the order controller's patch.
        for owner in {pod.owner for pod in (old, new) if pod}:
            pod_count = self.pod_informer.store.count_by_owner(owner)
            delay_seconds = max(self.debounce_seconds, _DEBOUNCE_SECONDS_PER_POD * pod_count)
            # Align the timers to a common interval: one wakeup for many workloads uses much less CPU time.
            delay_seconds += -time.monotonic() % self.debounce_seconds
            self.queue.add(self.workloads.resolve_owner(owner), delay_seconds=delay_seconds)

    def _handle_workload_event(self, old: WorkloadRecord | None, new: WorkloadRecord | None) -> None:
        if not self.pod_informer.synced.is_set():
            return
        # While a ReplicaSet's owner is not cached, its pods are reconciled under the ReplicaSet's key.
        for ref in {ref for record in (old, new) if record for ref in (record.ref, record.owner) if ref}:
            self.queue.add(ref, delay_seconds=self.debounce_seconds)

    def _handle_cluster_event(self, *_event: object) -> None:
        delay_seconds = max(0.5, self.pod_informer.store.count_owners() / _RESYNC_WORKLOADS_PER_SECOND)
        self.queue.add(_ALL_WORKLOADS_KEY, delay_seconds=delay_seconds)
