"""An in-memory API server and its client, for unit tests of informers and controllers.

Only the transport is replaced, so the methods of ApiClient and the informers run unmodified. The server implements get,
list, watch, create, update, delete and SelfSubjectAccessReviews, with optimistic concurrency. It has no patches,
subresources, pagination, defaulting or validation, and an object that stops matching a watch causes no DELETED event.
"""

import asyncio
import copy
import json
import re
from contextlib import asynccontextmanager
from types import SimpleNamespace
from urllib.parse import unquote

from webhook.api.kinds import API_RESOURCES
from webhook.cluster.client import ApiClient, ConflictError, NotFoundError

_KINDS_BY_PLURAL = {resource.plural: kind for kind, resource in API_RESOURCES.items()} | {
    "selfsubjectaccessreviews": "SelfSubjectAccessReview"
}
_PATH_PATTERN = re.compile(r"/(?:api|apis/[^/]+)/v\d(?:/namespaces/([^/]+))?/([^/]+)(?:/([^/]+))?")
_VERBS_BY_METHOD = {"GET": "get", "POST": "create", "PUT": "update", "DELETE": "delete"}


class FakeApiServer:
    """The stored objects. Tests call its methods directly to act as another client."""

    def __init__(self):
        # The (verb, resource) pairs that a SelfSubjectAccessReview denies.
        self.denied_permissions = set()
        # Every write as a watch event. The event with resourceVersion N has the index N - 1.
        self.events = []
        self.event_added = asyncio.Event()
        self._objects = {}

    def get_object(self, kind, name, namespace=""):
        return copy.deepcopy(self._objects.get((kind, namespace, name)))

    def list_objects(self, kind):
        return [copy.deepcopy(manifest) for manifest in self._objects.values() if manifest["kind"] == kind]

    def put_object(self, manifest):
        """Create or overwrite the object unconditionally, and return it with its new resourceVersion."""
        key = _get_key(manifest)
        self._objects[key] = self._record_event("MODIFIED" if key in self._objects else "ADDED", manifest)
        return copy.deepcopy(self._objects[key])

    def delete_object(self, manifest):
        return self._record_event("DELETED", self._objects.pop(_get_key(manifest)))

    def handle_request(self, verb, kind, namespace, name, query, body):
        """Return the response body for any verb but watch, or raise the ApiError of a real server."""
        if kind == "SelfSubjectAccessReview":
            attributes = body["spec"]["resourceAttributes"]
            return {"status": {"allowed": (attributes["verb"], attributes["resource"]) not in self.denied_permissions}}
        if verb == "list":
            items = [manifest for manifest in self.list_objects(kind) if _matches_query(manifest, namespace, query)]
            return {"metadata": {"resourceVersion": str(len(self.events))}, "items": items}
        if verb == "create":
            if _get_key(body) in self._objects:
                raise ConflictError(409, f"{kind} {body['metadata']['name']} already exists", "AlreadyExists")
            return self.put_object(body)
        if not (manifest := self.get_object(kind, name, namespace)):
            raise NotFoundError(404, f"{kind} {name} not found", "NotFound")
        if verb == "get":
            return manifest
        preconditions = body["metadata"] if verb == "update" else (body or {}).get("preconditions", {})
        if preconditions.get("resourceVersion") not in (None, manifest["metadata"]["resourceVersion"]):
            raise ConflictError(409, f"{kind} {name} has been modified", "Conflict")
        return self.put_object(body) if verb == "update" else self.delete_object(manifest)

    def _record_event(self, event_type, manifest):
        manifest = copy.deepcopy(manifest)
        manifest["metadata"]["resourceVersion"] = str(len(self.events) + 1)
        self.events.append({"type": event_type, "object": manifest})
        self.notify_watches()
        return manifest

    def notify_watches(self):
        self.event_added.set()
        self.event_added = asyncio.Event()


class FakeApiClient(ApiClient):
    """One replica's connection to `server`. Faults are keyed by (verb, kind), such as ("update", "Lease")."""

    host = "https://fake.invalid"

    def __init__(self, server):
        self.server = server
        # The (verb, kind, name) of every request.
        self.requests = []
        # How long a request takes to reach the server, and its response to return. `math.inf` makes it hang.
        self.request_delays, self.response_delays = {}, {}
        self._errors = {}
        self._paused_kinds = set()

    def inject_error(self, verb, kind, error):
        """Fail these requests with `error` until `clear_errors`. This also terminates an open watch."""
        self._errors[verb, kind] = error
        self.server.notify_watches()

    def clear_errors(self):
        self._errors.clear()

    def pause_watch(self, kind):
        """Stop delivering events of `kind` without an error, as a lagging or stalled watch does."""
        self._paused_kinds.add(kind)

    def resume_watch(self, kind):
        self._paused_kinds.remove(kind)
        self.server.notify_watches()

    def count_requests(self, verb, kind):
        return sum(request[:2] == (verb, kind) for request in self.requests)

    @asynccontextmanager
    async def open_request(self, method, path, query=None, body=None, *_args, **_kwargs):
        namespace, plural, name = map(unquote, _PATH_PATTERN.fullmatch(path).groups(""))
        kind, query, verb = _KINDS_BY_PLURAL[plural], query or {}, _VERBS_BY_METHOD[method]
        if verb == "get" and not name:
            verb = "watch" if query.get("watch") else "list"
        self.requests.append((verb, kind, name))
        await asyncio.sleep(self.request_delays.get((verb, kind), 0))
        self._raise_injected_error(verb, kind)
        if verb == "watch":
            yield SimpleNamespace(content=SimpleNamespace(iter_any=lambda: self._iter_events(kind, namespace, query)))
            return
        response_body = json.dumps(self.server.handle_request(verb, kind, namespace, name, query, body)).encode()
        yield SimpleNamespace(read=lambda: asyncio.sleep(self.response_delays.get((verb, kind), 0), response_body))

    async def _iter_events(self, kind, namespace, query):
        index = int(query["resourceVersion"])
        while True:
            self._raise_injected_error("watch", kind)
            if index == len(self.server.events) or kind in self._paused_kinds:
                await self.server.event_added.wait()
                continue
            event = self.server.events[index]
            index += 1
            if event["object"]["kind"] == kind and _matches_query(event["object"], namespace, query):
                yield json.dumps(event).encode() + b"\n"

    def _raise_injected_error(self, verb, kind):
        if error := self._errors.get((verb, kind)):
            raise error


def _get_key(manifest):
    return manifest["kind"], manifest["metadata"].get("namespace", ""), manifest["metadata"]["name"]


def _matches_query(manifest, namespace, query):
    """Evaluate the namespace, a field selector, and a label selector that tests for the existence of one label."""
    metadata, label = manifest["metadata"], query.get("labelSelector")
    for section, field, negation, value in re.findall(r"(\w+)\.(\w+)(!?)=([^,]*)", query.get("fieldSelector", "")):
        if (manifest.get(section, {}).get(field, "") == value) == bool(negation):
            return False
    return namespace in ("", metadata.get("namespace")) and (not label or label in metadata.get("labels", {}))
