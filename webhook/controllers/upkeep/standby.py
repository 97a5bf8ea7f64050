"""The API writes of a move: create a standby pod, hand it over to its ReplicaSet, or remove it.

A standby is a pod from a ReplicaSet's template whose controller is the Deployment. The ReplicaSet ignores it, while
Services, PodDisruptionBudgets and spread constraints count it, and `kubectl drain` evicts it like any other pod.
"""

from contextlib import suppress

import msgspec

from webhook.api.annotations import (
    DELETION_COST_ANNOTATION,
    HAND_OVER_DELETION_COST,
    MANAGED_COST_ANNOTATION,
    MOVE_TO_ANNOTATION,
    MOVING_LABEL,
    TEMPLATE_HASH_LABEL,
)
from webhook.api.kinds import build_api_path, build_type_meta
from webhook.api.meta import Manifest
from webhook.api.pod import Pod
from webhook.cluster.client import ApiClient, ApiError, NotFoundError
from webhook.placement.records import WorkloadRecord
from webhook.placement.target_domains import TargetDomains


def build_standby(replica_set: Manifest, deployment: WorkloadRecord, targets: TargetDomains) -> Manifest:
    """Return the pod that `replica_set` would create, as a standby.

    The webhook turns the annotation with `targets` into a preferred node affinity. It finds the ReplicaSet in the
    second owner reference, and so applies every rule as it does to that ReplicaSet's own pods.
    """
    metadata, template = replica_set["metadata"], replica_set["spec"]["template"]
    labels, annotations = template["metadata"]["labels"], template["metadata"].get("annotations", {})
    return {
        **build_type_meta("Pod"),
        "metadata": {
            "generateName": f"{metadata['name']}-",
            "namespace": metadata["namespace"],
            "labels": labels | {MOVING_LABEL: labels[TEMPLATE_HASH_LABEL]},
            "annotations": annotations | {MOVE_TO_ANNOTATION: msgspec.json.encode(targets).decode()},
            "finalizers": template["metadata"].get("finalizers", []),
            "ownerReferences": [
                build_type_meta("Deployment")
                | {"name": deployment.ref.name, "uid": deployment.uid, "controller": True},
                build_type_meta("ReplicaSet") | {"name": metadata["name"], "uid": metadata["uid"]},
            ],
        },
        "spec": template["spec"],
    }


async def hand_over_standby(client: ApiClient, namespace: str, standby_name: str, old_pod_name: str) -> str:
    """Make the ReplicaSet adopt the standby and delete the old pod. Return the standby's new resourceVersion."""
    standby = await client.get("Pod", standby_name, namespace)
    if not standby or "deletionTimestamp" in standby["metadata"] or not _find_replica_set_reference(standby):
        raise NotFoundError(404, f"standby {standby_name} or its ReplicaSet was deleted")
    with suppress(NotFoundError):
        await _patch_metadata(client, namespace, old_pod_name, _build_cost_patch(HAND_OVER_DELETION_COST))
    return await _transfer_to_replica_set(client, standby, {})


async def remove_standby(client: ApiClient, standby: Manifest) -> bool:
    """Remove a standby without a drop in ready replicas. Return False if the pod is terminating or not a standby."""
    metadata = standby["metadata"]
    if not decode_pod(standby).is_standby() or "deletionTimestamp" in metadata:
        return False
    try:
        # Not a deletion: a budget counts a ready standby, so another client may have evicted a replica in its place.
        await client.evict_pod(metadata["namespace"], metadata["name"], metadata["uid"])
    except ApiError:  # A budget or a webhook denied it, or the permission was removed together with the action.
        if not _find_replica_set_reference(standby):
            raise
        # The ReplicaSet then deletes an unready pod if it has one, and otherwise this one.
        await _transfer_to_replica_set(client, standby, _build_cost_patch(HAND_OVER_DELETION_COST)["annotations"])
    return True


async def reset_hand_over_cost(client: ApiClient, namespace: str, pod_name: str) -> None:
    """Remove the deletion cost that a hand-over gave to a pod, if the pod has survived it."""
    pod = await client.get("Pod", pod_name, namespace)
    if pod and pod["metadata"].get("annotations", {}).get(DELETION_COST_ANNOTATION) == str(HAND_OVER_DELETION_COST):
        with suppress(NotFoundError):
            await _patch_metadata(client, namespace, pod_name, _build_cost_patch(None))


def decode_pod(pod: Manifest) -> Pod:
    return msgspec.json.decode(msgspec.json.encode(pod), type=Pod)


async def reattach_pod(client: ApiClient, pod: Manifest) -> None:
    """Return a detached pod to its ReplicaSet, which then deletes the replacement."""
    await _transfer_to_replica_set(client, pod, {})


async def _transfer_to_replica_set(client: ApiClient, pod: Manifest, annotations: Manifest) -> str:
    metadata = pod["metadata"]
    patch = {
        "labels": {MOVING_LABEL: None, TEMPLATE_HASH_LABEL: metadata["labels"][MOVING_LABEL]},
        "annotations": {MOVE_TO_ANNOTATION: None, **annotations},
        "ownerReferences": [
            owner | {"controller": True} if owner["kind"] == "ReplicaSet" else owner
            for owner in metadata["ownerReferences"]
            if owner["kind"] != "Deployment"
        ],
    }
    return await _patch_metadata(client, metadata["namespace"], metadata["name"], patch)


def _find_replica_set_reference(pod: Manifest) -> Manifest | None:
    """Return None once the ReplicaSet is deleted, since the garbage collector removes the reference."""
    return next((owner for owner in pod["metadata"].get("ownerReferences", ()) if owner["kind"] == "ReplicaSet"), None)


def _build_cost_patch(cost: int | None) -> Manifest:
    value = None if cost is None else str(cost)
    return {"annotations": {DELETION_COST_ANNOTATION: value, MANAGED_COST_ANNOTATION: value}}


async def _patch_metadata(client: ApiClient, namespace: str, name: str, metadata: Manifest) -> str:
    return await client.merge_patch(build_api_path("Pod", namespace, name), {"metadata": metadata})
