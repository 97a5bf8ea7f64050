"""Warnings that depend on a workload's replica count, which is unknown during the admission of a single pod."""

from typing import NamedTuple

from webhook.admission.checks import missing_spread, schedulability
from webhook.admission.context import AdmissionContext
from webhook.admission.decision import Decision
from webhook.admission.rules import dedicated
from webhook.admission.snapshot import Snapshot
from webhook.api.meta import Manifest
from webhook.api.pod import Pod
from webhook.api.review import AdmissionRequest
from webhook.policy.resolver import PolicyResolver


class ReplicaInfo(NamedTuple):
    replica_count: int = 1
    # The pod label keys to suggest if the owner's kind needs an entry in `spread.owners`.
    identifying_keys: tuple[str, ...] = ()
    # The count that an autoscaler may scale up to, or 0 without an autoscaler.
    max_replica_count: int = 0


def extract_replica_info(workload: Manifest | None) -> ReplicaInfo:
    """Return the number of pods that `workload` runs concurrently, as a `ReplicaInfo`."""
    match workload:
        case {"kind": "CronJob", "spec": {"jobTemplate": dict(job)}}:
            return extract_replica_info(job | {"kind": "Job"})
        case {"kind": "Job", "spec": {"parallelism": int(parallelism), "completions": int(completions)}}:
            return ReplicaInfo(min(parallelism, completions))
        case {"kind": "Job", "spec": {"parallelism": int(replica_count)}} | {"spec": {"replicas": int(replica_count)}}:
            return ReplicaInfo(replica_count)
    return ReplicaInfo()


def add_replica_warnings(
    decision: Decision,
    request: AdmissionRequest[Pod],
    replica_info: ReplicaInfo,
    snapshot: Snapshot,
    resolver: PolicyResolver,
) -> None:
    """Add warnings to `decision`, which `preview_pod` returned for `request`."""
    policy = resolver.get_pod_policy(request.namespace, snapshot.namespaces, request.object.metadata.labels)
    is_invalid = any(finding.id == "pod/invalid" for finding in decision.findings)
    peak_replica_count = max(replica_info.replica_count, replica_info.max_replica_count)
    if peak_replica_count < 2 or policy.exempt or is_invalid:
        return
    context = AdmissionContext(request, snapshot, policy, resolver.replaces_plugins, is_preview=True)
    context.decision = decision
    if not policy.observe:
        dedicated.mutate(context)  # Repeated on this copy, because it changes the pod's feasible nodes.
    schedulability.check_min_domains(context, peak_replica_count)
    if replica_info.replica_count > 1:
        missing_spread.check_missing_spread(context, replica_info.replica_count, replica_info.identifying_keys)
        schedulability.check_single_domain(context, replica_info.replica_count)
