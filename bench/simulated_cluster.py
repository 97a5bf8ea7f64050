"""An in-memory API client that also acts as the scheduler, the kubelets and the ReplicaSet controller for moves."""

import asyncio
import json
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager
from itertools import count, cycle
from types import SimpleNamespace
from typing import Any

import msgspec

from webhook.api.annotations import APPLIED_ANNOTATION, MOVE_TO_ANNOTATION, MOVING_LABEL
from webhook.api.kinds import build_api_path
from webhook.api.meta import Manifest
from webhook.api.selectors import ZONE_LABEL
from webhook.cluster.client import ApiClient, ListMetadata, ListPage

RUNNING_STATUS = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}


class SimulatedClusterClient(ApiClient):
    """Makes each standby ready in a target zone at once, and deletes the old pod at the hand-over."""

    def __init__(self, manifests: Iterable[Manifest]) -> None:
        self._objects: dict[str, dict[str, Manifest]] = defaultdict(dict)
        self._events: dict[str, asyncio.Queue[bytes]] = defaultdict(asyncio.Queue)
        self._versions, self._old_pod_name = count(2), ""
        node_names = defaultdict(list)
        for manifest in manifests:
            self._objects[build_api_path(manifest["kind"])][manifest["metadata"]["name"]] = manifest
            if manifest["kind"] == "Node" and not manifest["spec"].get("taints"):
                node_names[manifest["metadata"]["labels"][ZONE_LABEL]].append(manifest["metadata"]["name"])
        self._nodes_by_zone: dict[str, Iterator[str]] = {zone: cycle(names) for zone, names in node_names.items()}

    async def list_pages(self, path: str, *_: Any) -> AsyncIterator[ListPage]:
        items = [msgspec.Raw(msgspec.json.encode(manifest)) for manifest in self._objects[path].values()]
        yield ListPage(ListMetadata("1"), items)

    @asynccontextmanager
    async def open_request(self, _method: str, path: str, *_: Any, **_options: Any) -> AsyncIterator[object]:
        """Open a watch that never ends."""

        async def iter_events() -> AsyncIterator[bytes]:
            while True:
                yield await self._events[path].get()

        yield SimpleNamespace(content=SimpleNamespace(iter_any=iter_events))

    async def request(self, *_: Any, **_options: Any) -> bytes:
        """Allow a SelfSubjectAccessReview."""
        return b'{"status": {"allowed": true}}'

    async def get(self, kind: str, name: str, namespace: str = "") -> Manifest | None:
        return self._objects[build_api_path(kind)].get(name)

    async def create(self, manifest: Manifest, *, dry_run: bool = False) -> Manifest:
        if manifest["kind"] == "Event":
            if manifest["reason"] not in ("Moving", "Moved"):
                raise SystemExit(f"unexpected Event {manifest['reason']}: {manifest['message']}")
            return manifest
        metadata, name = manifest["metadata"], f"{manifest['metadata']['generateName']}{next(self._versions)}"
        annotations = metadata["annotations"] | {APPLIED_ANNOTATION: "spread: default"}
        pod = manifest | {"metadata": metadata | {"name": name, "uid": name, "annotations": annotations}}
        if dry_run:
            return pod
        zones = json.loads(annotations[MOVE_TO_ANNOTATION]).get(ZONE_LABEL, list(self._nodes_by_zone))
        node_name = next(self._nodes_by_zone[zones[0]])
        return self._record_event(
            "ADDED", pod | {"spec": pod["spec"] | {"nodeName": node_name}, "status": RUNNING_STATUS}
        )

    async def evict_pod(self, namespace: str, name: str, uid: str, *, dry_run: bool = False) -> None:
        """Allow the dry run before a hand-over."""

    async def merge_patch(self, path: str, patch: Manifest) -> str:
        """Handle the two patches of a hand-over: the first names the old pod, and the second the standby."""
        pods, name = self._objects[build_api_path("Pod")], path.rpartition("/")[2]
        pod = self._record_event("MODIFIED", _apply_merge_patch(pods[name], patch))
        if MOVING_LABEL in patch["metadata"].get("labels", ()):
            self._record_event("DELETED", pods[self._old_pod_name])
            del pods[self._old_pod_name]
        self._old_pod_name = name
        return pod["metadata"]["resourceVersion"]

    def _record_event(self, event_type: str, pod: Manifest) -> Manifest:
        pod = pod | {"metadata": pod["metadata"] | {"resourceVersion": str(next(self._versions))}}
        self._objects[build_api_path("Pod")][pod["metadata"]["name"]] = pod
        self._events[build_api_path("Pod")].put_nowait(msgspec.json.encode({"type": event_type, "object": pod}) + b"\n")
        return pod


def _apply_merge_patch(target: Any, patch: Any) -> Any:
    if not isinstance(patch, dict):
        return patch
    merged = target | {key: _apply_merge_patch(target.get(key, {}), value) for key, value in patch.items()}
    return {key: value for key, value in merged.items() if value is not None}
