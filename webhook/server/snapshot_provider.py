"""The sources of the cluster state on which admission decisions are computed."""

import time
from collections.abc import Callable
from typing import Any, Protocol

from webhook.admission.decision import Decision, DeniedBy, Finding
from webhook.admission.rules import host_ports
from webhook.admission.snapshot import STALE_SENSITIVE_KINDS, Snapshot
from webhook.api.core import ConfigMap
from webhook.api.meta import ObjectRef
from webhook.api.review import AdmissionRequest
from webhook.cluster.cache import DISCONNECT_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS
from webhook.controllers.manager import ControllerManager
from webhook.policy.resolver import PolicyResolver
from webhook.server.host_port_reservation import decide_with_reservation

DecisionFunction = Callable[[Snapshot], Decision]

_HOST_IPS_UNAVAILABLE_FINDING = Finding(
    host_ports.UNAVAILABLE_ID,
    DeniedBy.CONFIG,
    "the allocation state of hosts.ips is temporarily unavailable, and a pod without a hostIP would block its host "
    "ports on every IP of a node; retry the request",
)


class SnapshotProvider(Protocol):
    async def decide_request(
        self, request: AdmissionRequest[Any], resolver: PolicyResolver, compute_decision: DecisionFunction
    ) -> Decision:
        """Call `compute_decision` with a snapshot for `request`, and return the final decision.

        `compute_decision` must have no side effects, because it may be called again with a more complete snapshot.
        """


class StaticSnapshotProvider:
    """Provides one fixed snapshot, for `serve --state`."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    async def decide_request(
        self, request: AdmissionRequest[Any], resolver: PolicyResolver, compute_decision: DecisionFunction
    ) -> Decision:
        return compute_decision(self._snapshot)


class ClusterSnapshotProvider:
    """Provides the cached cluster state, and reads from the API server when the cache is insufficient."""

    def __init__(self, manager: ControllerManager) -> None:
        self._manager, self._cache = manager, manager.context.cache

    async def decide_request(
        self, request: AdmissionRequest[Any], resolver: PolicyResolver, compute_decision: DecisionFunction
    ) -> Decision:
        # With standIn there is no built-in plugin to fall back on, so disconnected kinds use their last known state.
        snapshot = await self._cache.get_review_snapshot(exclude_disconnected=not resolver.replaces_plugins)
        decision = compute_decision(snapshot)
        if resolver.uses_namespace_labels and request.namespace and request.namespace not in snapshot.namespaces:
            decision.missing_refs.add(ObjectRef("Namespace", name=request.namespace))
        if decision.missing_refs or decision.skipped_rules or not decision.allowed:
            decision = await self._recompute_decision(request, resolver, compute_decision, snapshot, decision)
        if snapshot is not self._manager.context.snapshot and (
            excluded_kinds := self._cache.disconnected_kinds & STALE_SENSITIVE_KINDS.keys()
        ):
            decision.findings.append(_build_disconnected_finding(excluded_kinds))
        return decision

    async def _recompute_decision(
        self,
        request: AdmissionRequest[Any],
        resolver: PolicyResolver,
        compute_decision: DecisionFunction,
        snapshot: Snapshot,
        decision: Decision,
    ) -> Decision:
        """Run the slow path: fetch missing objects, confirm a denial with fresh reads, and reserve host ports."""
        deadline, requested_refs = time.monotonic() + READ_TIMEOUT_SECONDS, set[ObjectRef]()
        # A fetched object can reference another, as a PersistentVolumeClaim references its StorageClass.
        while missing_refs := decision.missing_refs - requested_refs:
            requested_refs |= missing_refs
            snapshot = await self._cache.fetch_missing_objects(snapshot, missing_refs, deadline)
            decision = compute_decision(snapshot)
        if not decision.allowed and not isinstance(request.object, ConfigMap):
            denial_refs = _list_denial_dependencies(request.namespace, resolver) - requested_refs
            snapshot = await self._cache.refresh_before_denial(snapshot, denial_refs, deadline)
            decision = compute_decision(snapshot)
        if host_ports.RULE_NAME not in decision.skipped_rules:
            return decision
        if reserved_decision := await decide_with_reservation(
            self._manager, snapshot, compute_decision, deadline, dry_run=request.dry_run
        ):
            return reserved_decision
        if self._manager.context.get_policy(request.namespace).observe:
            return decision
        return Decision(False, findings=[_HOST_IPS_UNAVAILABLE_FINDING])


def _list_denial_dependencies(namespace: str, resolver: PolicyResolver) -> set[ObjectRef]:
    """Return the cached objects that could cause a wrong denial in `namespace` if they were stale."""
    refs = {ObjectRef("PriorityClass")}
    if namespace:
        refs.add(ObjectRef("LimitRange", namespace))
        if resolver.uses_namespace_labels:
            refs.add(ObjectRef("Namespace", name=namespace))
    return refs


def _build_disconnected_finding(kinds: frozenset[str]) -> Finding:
    message = (
        f"the watch of {', '.join(sorted(kinds))} has been failing for more than {DISCONNECT_TIMEOUT_SECONDS} s, "
        "so rules that depend on it were skipped; see the webhook's log"
    )
    return Finding("cache/cut-off", DeniedBy.NONE, message)
