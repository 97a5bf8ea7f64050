"""Serves manifests to the commands that read a cluster."""

from collections import defaultdict
from contextlib import asynccontextmanager
from types import SimpleNamespace

import msgspec
from multidict import MultiDict

from webhook.api.kinds import build_api_path
from webhook.api.selectors import matches_label_selector
from webhook.cli.selection import parse_label_selector
from webhook.cluster.client import ApiClient, ForbiddenError, ListPage


class InMemoryApiClient:
    """The subset of `ApiClient` that the commands call. It ignores field selectors, and denies `forbidden_paths`."""

    host = "memory"
    list_items = ApiClient.list_items

    def __init__(self, manifests, forbidden_paths=()):
        self.returned_count = 0
        self._forbidden_paths = forbidden_paths
        self._objects, self._collections, self._encoded_lists = {}, defaultdict(list), {}
        for manifest in manifests:
            kind, metadata = manifest["kind"], manifest["metadata"]
            namespace, encoded = metadata.get("namespace", ""), msgspec.Raw(msgspec.json.encode(manifest))
            self._objects[build_api_path(kind, namespace, metadata["name"])] = encoded
            for path in {build_api_path(kind), build_api_path(kind, namespace)}:
                self._collections[path].append((metadata.get("labels", {}), encoded))

    async def list_pages(self, path, query=None):
        if path in self._forbidden_paths:
            raise ForbiddenError(403, f"{path} is forbidden")
        # Selecting is the API server's work, so the cache keeps it out of a benchmark's measured rounds.
        if (key := (path, (query or {}).get("labelSelector"))) not in self._encoded_lists:
            selector = parse_label_selector(key[1]) or {}
            items = [item for labels, item in self._collections[path] if matches_label_selector(selector, labels)]
            self._encoded_lists[key] = msgspec.json.encode({"metadata": {}, "items": items})
        page = msgspec.json.decode(self._encoded_lists[key], type=ListPage)
        self.returned_count += len(page.items)
        yield page

    async def request(self, *_):
        return b"{}"

    async def get(self, kind, name, namespace=""):
        encoded = self._objects.get(build_api_path(kind, namespace, name))
        self.returned_count += encoded is not None
        return None if encoded is None else msgspec.json.decode(encoded)

    @asynccontextmanager
    async def open_request(self, _method, _path, _query, pod):
        """Simulate a dry run that admits `pod` unchanged."""

        async def read():
            return msgspec.json.encode(pod)

        yield SimpleNamespace(read=read, headers=MultiDict())
