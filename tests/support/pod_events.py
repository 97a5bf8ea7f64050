"""Derives the availability of Deployments over time from watch events. A Deployment's name is its pods' `app` label."""

import math
import threading
from collections import defaultdict
from contextlib import suppress

from tests.support.wait import wait_until
from webhook.api.annotations import MOVING_LABEL

_WATCHED_KINDS = ("Pod", "Deployment")


def is_pod_ready(pod):
    """Return True if `pod` has the Ready condition and is not terminating."""
    return _get_conditions(pod).get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]


class PodEventRecorder:
    """A context manager that watches `namespace`. The attributes that depend on Deployments are set on exit."""

    def __init__(self, api, namespace, racks_by_node):
        self.seen_uids = set()
        # For each app, the racks of its ready pods after every readiness change.
        self.ready_snapshots = defaultdict(list)
        # For each app, the highest number of pods that existed at once, including terminating ones.
        self.max_pod_counts = defaultdict(int)
        # The names of the pods that the scheduler preempted, in all namespaces.
        self.preempted_pods = set()
        # The number of ready pods whose deletion left a Deployment with fewer than its desired replicas ready.
        self.availability_drops = 0
        # The changes of `Available` and `ReplicaFailure` in Deployments that the test had not disrupted.
        self.condition_changes = []
        self._api, self._namespace, self._racks_by_node = api, namespace, racks_by_node
        self._ready_pods_by_app, self._existing_uids_by_app = defaultdict(dict), defaultdict(set)
        self._events, self._versions_by_uid, self._is_stopped = [], defaultdict(int), False

    def __enter__(self):
        for kind in _WATCHED_KINDS:
            threading.Thread(target=self._watch_kind, args=(kind,), daemon=True).start()
        self._wait_for_watches()
        self.ready_snapshots.clear()
        return self

    def __exit__(self, error_type, *_):
        if error_type is None:
            self._wait_for_watches()
        self._is_stopped = True
        # Both kinds are stored in one etcd, so their resourceVersions give the order of all writes.
        histories = defaultdict(_DeploymentHistory)
        for kind, manifest in sorted(self._events, key=lambda event: _get_version(event[1])):
            if kind == "Pod":
                histories[manifest["metadata"]["labels"]["app"]].record_pod(manifest)
            else:
                histories[manifest["metadata"]["name"]].record_deployment(manifest)
        self.availability_drops = sum(history.drop_count for history in histories.values())
        self.condition_changes = [
            f"{app}: {change}" for app, history in histories.items() for change in history.condition_changes
        ]

    def compute_min_ready_count(self):
        """Return the lowest number of ready pods that any app had, or infinity if readiness never changed."""
        counts = (len(snapshot) for snapshots in self.ready_snapshots.values() for snapshot in snapshots)
        return min(counts, default=math.inf)

    def _wait_for_watches(self):
        """Wait until the watches have delivered the current version of every object, or a later one."""
        expected_versions = {
            manifest["metadata"]["uid"]: _get_version(manifest)
            for kind in _WATCHED_KINDS
            for manifest in self._api.list_objects(kind, self._namespace)
        }
        wait_until(lambda: all(self._versions_by_uid[uid] >= version for uid, version in expected_versions.items()))

    def _watch_kind(self, kind):
        with suppress(Exception):  # The watch fails when the API server stops.
            for manifest in self._api.watch_objects(kind):
                if self._is_stopped:
                    return
                metadata, conditions = manifest["metadata"], manifest["status"].get("conditions", ())
                if any(condition.get("reason") == "PreemptionByScheduler" for condition in conditions):
                    self.preempted_pods.add(metadata["name"])
                if metadata["namespace"] == self._namespace:
                    self._events.append((kind, manifest))
                    if kind == "Pod":
                        self._record_pod(manifest)
                    self._versions_by_uid[metadata["uid"]] = _get_version(manifest)

    def _record_pod(self, pod):
        app, uid = pod["metadata"]["labels"]["app"], pod["metadata"]["uid"]
        racks_by_uid, existing_uids = self._ready_pods_by_app[app], self._existing_uids_by_app[app]
        if (uid in racks_by_uid) != is_pod_ready(pod):
            if uid in racks_by_uid:
                del racks_by_uid[uid]
            else:
                racks_by_uid[uid] = self._racks_by_node[pod["spec"]["nodeName"]]
            self.ready_snapshots[app].append(list(racks_by_uid.values()))
        (existing_uids.discard if _is_removed(pod) else existing_uids.add)(uid)
        self.max_pod_counts[app] = max(self.max_pod_counts[app], len(existing_uids))
        self.seen_uids.add(uid)


class _DeploymentHistory:
    """Replays the writes to one Deployment and its pods.

    A test disrupts a Deployment by changing its spec, or by deleting a pod without a grace period (`fail_nodes`).
    """

    def __init__(self):
        self.drop_count, self.condition_changes = 0, []
        self._deployment, self._is_disrupted = None, True
        self._ready_uids, self._replicas_by_standby = set(), {}

    def record_deployment(self, deployment):
        previous, self._deployment = self._deployment, deployment
        generation, status = deployment["metadata"]["generation"], deployment["status"]
        if previous and previous["metadata"]["generation"] != generation:
            self._is_disrupted = True
        if not self._is_disrupted:
            old_conditions, new_conditions = _get_conditions(previous), _get_conditions(deployment)
            self.condition_changes += [
                f"{name}={new_conditions.get(name)}"
                for name in ("Available", "ReplicaFailure")
                if old_conditions.get(name) != new_conditions.get(name)
            ]
        counts = {status.get(field, 0) for field in ("replicas", "updatedReplicas", "availableReplicas")}
        if status.get("observedGeneration") == generation and counts == {deployment["spec"]["replicas"]}:
            self._is_disrupted &= len(self._ready_uids) < deployment["spec"]["replicas"] and previous is not None

    def record_pod(self, pod):
        uid, labels = pod["metadata"]["uid"], pod["metadata"]["labels"]
        was_ready = uid in self._ready_uids
        (self._ready_uids.add if is_pod_ready(pod) else self._ready_uids.discard)(uid)
        if self._deployment is None:
            return
        spec = self._deployment["spec"]
        desired_count = spec["replicas"]
        if MOVING_LABEL in labels:  # The rollback that a scale-up causes does not owe the added replicas.
            desired_count = min(desired_count, self._replicas_by_standby.setdefault(uid, desired_count))
        if not was_ready or uid in self._ready_uids:
            return
        if _is_removed(pod):
            self._is_disrupted = True
        # A rollout may delete the pods of an old revision down to `maxUnavailable`.
        elif spec["template"]["metadata"]["labels"].items() <= labels.items():
            self.drop_count += len(self._ready_uids) < desired_count


def _is_removed(pod):
    """Return True for the last version of a pod, which the API server stores just before it removes the pod."""
    return pod["metadata"].get("deletionGracePeriodSeconds") == 0


def _get_conditions(manifest):
    return {condition["type"]: condition["status"] for condition in manifest["status"].get("conditions", ())}


def _get_version(manifest):
    return int(manifest["metadata"]["resourceVersion"])
