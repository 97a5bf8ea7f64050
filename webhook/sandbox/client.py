"""A small blocking client for the sandbox's API server. It shares no code with the client under test."""

import http.client
import json
import queue
import ssl
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from webhook.api.kinds import build_api_path
from webhook.api.meta import Manifest
from webhook.sandbox.processes import SandboxError

# The API server closes a connection that has been idle for 90 s.
_IDLE_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class SandboxResponse:
    status: int
    body: Any
    warnings: list[str]

    @property
    def ok(self) -> bool:
        return self.status < 300

    @property
    def message(self) -> str:
        return "" if self.ok else str(self.body.get("message", self.body))

    def require_body(self) -> Manifest:
        """Return the body, or raise SandboxError if the status is not 2xx."""
        if not self.ok:
            raise SandboxError(f"the API server returned {self.status}: {self.message}")
        return dict(self.body)


@dataclass(frozen=True)
class ImpersonatedUser:
    user: str
    groups: tuple[str, ...] = ()

    @classmethod
    def from_node(cls, name: str) -> "ImpersonatedUser":
        return cls(f"system:node:{name}", ("system:nodes",))


class SandboxClient:
    """A thread-safe client. `request`, `patch` and the `try_` methods return error responses instead of raising."""

    def __init__(self, port: int, ca_file: Path, token: str) -> None:
        self._port, self._token = port, token
        self._ssl_context = ssl.create_default_context(cafile=ca_file)
        self._idle_connections: queue.SimpleQueue[tuple[http.client.HTTPSConnection, float]] = queue.SimpleQueue()

    def close(self) -> None:
        while not self._idle_connections.empty():
            self._idle_connections.get()[0].close()

    def request(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        query: Mapping[str, str] | None = None,
        content_type: str = "application/json",
        as_user: ImpersonatedUser | None = None,
    ) -> SandboxResponse:
        try:
            connection, last_used = self._idle_connections.get_nowait()
            if time.monotonic() - last_used > _IDLE_TIMEOUT_SECONDS:
                connection.close()  # http.client reconnects on the next request.
        except queue.Empty:
            connection = self._connect()
        try:
            response = self._send_request(connection, method, path, body, query, content_type, as_user)
            data = response.read()
        except BaseException:
            connection.close()
            raise
        self._idle_connections.put((connection, time.monotonic()))
        is_json = "json" in response.headers.get("Content-Type", "")
        warnings = [json.loads(header.removeprefix("299 - ")) for header in response.headers.get_all("Warning", [])]
        return SandboxResponse(response.status, json.loads(data) if is_json else {"message": data.decode()}, warnings)

    def try_create(
        self, manifest: Manifest, *, dry_run: bool = False, as_user: ImpersonatedUser | None = None
    ) -> SandboxResponse:
        path = build_api_path(manifest["kind"], manifest["metadata"].get("namespace", ""))
        return self.request("POST", path, manifest, query={"dryRun": "All"} if dry_run else None, as_user=as_user)

    def create(self, manifest: Manifest, *, dry_run: bool = False, as_user: ImpersonatedUser | None = None) -> Manifest:
        return self.try_create(manifest, dry_run=dry_run, as_user=as_user).require_body()

    def try_apply(self, manifest: Manifest) -> SandboxResponse:
        path = build_api_path(manifest["kind"], manifest["metadata"].get("namespace", ""), manifest["metadata"]["name"])
        query = {"fieldManager": "sandbox", "force": "true"}
        return self.request("PATCH", path, manifest, query=query, content_type="application/apply-patch+yaml")

    def apply(self, manifest: Manifest) -> Manifest:
        return self.try_apply(manifest).require_body()

    def patch(
        self, kind: str, name: str, namespace: str, patch_body: Manifest, subresource: str = ""
    ) -> SandboxResponse:
        path = build_api_path(kind, namespace, name) + subresource
        return self.request("PATCH", path, patch_body, content_type="application/strategic-merge-patch+json")

    def get(self, kind: str, name: str, namespace: str = "") -> Manifest | None:
        response = self.request("GET", build_api_path(kind, namespace, name))
        return None if response.status == 404 else response.require_body()

    def list_objects(self, kind: str, namespace: str = "", **query: str) -> list[Manifest]:
        return list(self.request("GET", build_api_path(kind, namespace), query=query).require_body()["items"])

    def delete(self, kind: str, name: str = "", namespace: str = "") -> None:
        """Delete an object without a grace period, or the whole collection if `name` is empty. Ignore a 404."""
        response = self.request("DELETE", build_api_path(kind, namespace, name), {"gracePeriodSeconds": 0})
        if response.status != 404:
            response.require_body()

    def watch_objects(self, kind: str) -> Iterator[Manifest]:
        """Yield every object of `kind`, then every added or modified one, until the watch ends."""
        object_list = self.request("GET", build_api_path(kind)).require_body()
        yield from object_list["items"]
        connection = self._connect(timeout=None)
        try:
            query = {"watch": "true", "resourceVersion": object_list["metadata"]["resourceVersion"]}
            for line in self._send_request(connection, "GET", build_api_path(kind), query=query):
                event = json.loads(line)
                if event["type"] in ("ADDED", "MODIFIED"):
                    yield event["object"]
        finally:
            connection.close()

    def _connect(self, timeout: float | None = 90) -> http.client.HTTPSConnection:
        return http.client.HTTPSConnection("127.0.0.1", self._port, context=self._ssl_context, timeout=timeout)

    def _send_request(
        self,
        connection: http.client.HTTPSConnection,
        method: str,
        path: str,
        body: Any = None,
        query: Mapping[str, str] | None = None,
        content_type: str = "application/json",
        as_user: ImpersonatedUser | None = None,
    ) -> http.client.HTTPResponse:
        data = b"" if body is None else json.dumps(body).encode()
        connection.putrequest(method, f"{path}?{urlencode(query)}" if query else path)
        connection.putheader("Authorization", f"Bearer {self._token}")
        connection.putheader("Content-Type", content_type)
        connection.putheader("Content-Length", str(len(data)))
        if as_user:
            connection.putheader("Impersonate-User", as_user.user)
            for group in as_user.groups:
                connection.putheader("Impersonate-Group", group)
        connection.endheaders(data)
        return connection.getresponse()
