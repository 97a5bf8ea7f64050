"""Reads a cluster once with the user's permissions, and records the requests that are denied."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import msgspec

from webhook.admission.snapshot import STATE_KINDS, Snapshot
from webhook.api.core import Namespace
from webhook.api.decoding import convert_manifest
from webhook.api.kinds import API_RESOURCES, build_api_path
from webhook.api.meta import ApiObject
from webhook.api.quantity import MAX_QUANTITY_LENGTH
from webhook.cluster.client import ApiClient, ForbiddenError
from webhook.cluster.queries import discover_server_capabilities
from webhook.errors import PodwrightError
from webhook.formatting import format_list, quote_text
from webhook.install.names import TENANT_ROLE_NAME
from webhook.policy.resolver import PolicyResolver
from webhook.reports.live.oversized_quantities import find_oversized_quantity
from webhook.reports.model import ReportFinding

# Below the 25 idle connections that the API server keeps open to a webhook, and low enough for a small control plane.
MAX_CONCURRENT_REQUESTS = 12
FORBIDDEN = "cluster/forbidden"
SKIPPED_OBJECT = "cluster/skipped-object"
TENANT_PERMISSIONS_HINT = (
    f"a tenant needs the role view in the namespace, and a binding to the ClusterRole {TENANT_ROLE_NAME}"
)

_T = TypeVar("_T")


class DeniedRequest(NamedTuple):
    """A request that the API server answered with 403. Both fields are shown to the user."""

    verb: str
    resource: str

    def __str__(self) -> str:
        return f"{self.verb} {self.resource}"


_GET_NAMESPACE = DeniedRequest("get", "the Namespace")
_LIST_NAMESPACES = DeniedRequest("list", "namespaces")


async def run_concurrently(items: Iterable[_T], process_item: Callable[[_T], Awaitable[None]]) -> None:
    """Await `process_item` for all `items`, `MAX_CONCURRENT_REQUESTS` at a time. The first error cancels the rest."""
    pending_items = iter(items)

    async def run_worker() -> None:
        for item in pending_items:
            await process_item(item)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(MAX_CONCURRENT_REQUESTS):
                group.create_task(run_worker())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


class ClusterReader:
    """Lists objects in `namespaces`, or in all namespaces if that is None, and records denied requests."""

    def __init__(self, client: ApiClient, namespaces: list[str] | None) -> None:
        self.client, self.namespaces = client, namespaces
        # By namespace; the key "" is the cluster scope.
        self.denied_requests: dict[str, list[DeniedRequest]] = {}
        self.readable_kinds: set[str] = set()
        # A finding for each object that could not be evaluated, by kind, namespace and name.
        self.skipped_objects: dict[tuple[str, str, str], ReportFinding] = {}
        self._all_namespaces: list[str] | None = None

    async def visit_objects(self, kind: str, handle_item: Callable[[msgspec.Raw], None]) -> None:
        """Call `handle_item` for each object of `kind`, one page at a time, so that the list is never held in memory.

        If the cluster-wide list is denied, each namespace is listed separately. An object with an oversized quantity
        is recorded in `skipped_objects` instead.
        """

        async def visit_namespace(namespace: str) -> None:
            if not await self._try_list_objects(kind, namespace, handle_item):
                self.record_denial("list", API_RESOURCES[kind].plural, namespace)

        if not API_RESOURCES[kind].namespaced:
            await visit_namespace("")
        elif self.namespaces is not None:
            await run_concurrently(self.namespaces, visit_namespace)
        elif not await self._try_list_objects(kind, "", handle_item):
            await run_concurrently(await self._list_all_namespaces(), visit_namespace)

    def record_denial(self, verb: str, resource: str, namespace: str = "") -> None:
        requests = self.denied_requests.setdefault(namespace, [])
        if (request := DeniedRequest(verb, resource)) not in requests:
            requests.append(request)

    def was_denied(self, verb: str, resource: str) -> bool:
        """Return True if the request was denied in any namespace."""
        return any((verb, resource) in requests for requests in self.denied_requests.values())

    def require_any_readable(self, *kinds: str) -> None:
        """Raise `PodwrightError` if none of `kinds` could be listed, since an empty report would look like success."""
        if self.readable_kinds.isdisjoint(kinds):
            resource = API_RESOURCES[kinds[0]]
            scope = f" in namespace {format_list(self.namespaces)}" if self.namespaces and resource.namespaced else ""
            hint = "" if resource.namespaced else f"; {TENANT_PERMISSIONS_HINT}"
            raise PodwrightError(f"you may not list {resource.plural}{scope}{hint}")

    def require_cluster_wide_access(self, command: str) -> None:
        """Raise `PodwrightError`, which names `command`, if any request was denied."""
        if denials := dict.fromkeys(str(request) for requests in self.denied_requests.values() for request in requests):
            raise PodwrightError(f"{command} reads the whole cluster, and you may not {format_list(denials)}")

    def require_complete_state(self, resolver: PolicyResolver) -> None:
        """Raise `PodwrightError` if a denied request could make the result wrong.

        Denied Namespace reads are discarded unless `resolver` uses namespace labels. When all namespaces are read
        (-A), a denial within one namespace only omits that namespace.
        """
        ignored_requests = () if resolver.uses_namespace_labels else (_GET_NAMESPACE, _LIST_NAMESPACES)
        self.denied_requests = {
            namespace: relevant_requests
            for namespace, requests in self.denied_requests.items()
            if (relevant_requests := [request for request in requests if request not in ignored_requests])
        }
        denials = [
            _format_denial(namespace, requests)
            for namespace, requests in sorted(self.denied_requests.items())
            if self.namespaces or not namespace
        ]
        if denials:
            raise PodwrightError(f"{'; '.join(denials[:3])}, so the result could be wrong; {TENANT_PERMISSIONS_HINT}")

    def build_findings(self) -> list[ReportFinding]:
        """Return a warning for each reason why the report is incomplete."""
        return [*self.build_denial_findings(), *self.skipped_objects.values()]

    def build_denial_findings(self) -> list[ReportFinding]:
        return [
            ReportFinding(
                FORBIDDEN,
                "warning",
                f"{_format_denial(namespace, requests)}, so the report is incomplete",
                namespace=namespace or None,
            )
            for namespace, requests in sorted(self.denied_requests.items())
        ]

    async def _try_list_objects(self, kind: str, namespace: str, handle_item: Callable[[msgspec.Raw], None]) -> bool:
        try:
            async for page in self.client.list_pages(build_api_path(kind, namespace)):
                for item in page.items or ():
                    if field_path := find_oversized_quantity(item):
                        self._record_skipped_object(kind, item, field_path)
                    else:
                        handle_item(item)
        except ForbiddenError:
            return False
        self.readable_kinds.add(kind)
        return True

    def _record_skipped_object(self, kind: str, item: msgspec.Raw, field_path: str) -> None:
        metadata = msgspec.json.decode(item, type=ApiObject).metadata
        qualified_name = "/".join(filter(None, (metadata.namespace, metadata.name)))
        message = (
            f"{kind} {quote_text(qualified_name)} is left out of the report, since {field_path} has a quantity of more "
            f"than {MAX_QUANTITY_LENGTH} characters; correct that quantity"
        )
        self.skipped_objects[kind, metadata.namespace, metadata.name] = ReportFinding(
            SKIPPED_OBJECT, "warning", message, namespace=metadata.namespace or None
        )

    async def _list_all_namespaces(self) -> list[str]:
        if self._all_namespaces is None:
            items: list[msgspec.Raw] = []
            if not await self._try_list_objects("Namespace", "", items.append):
                raise PodwrightError("you may not list across the cluster, nor list its namespaces; name one with -n")
            self._all_namespaces = [msgspec.json.decode(item, type=Namespace).metadata.name for item in items]
        return self._all_namespaces


def _format_denial(namespace: str, requests: list[DeniedRequest]) -> str:
    actions = [str(request) for request in requests if request.verb != "list"]
    if listed_resources := [request.resource for request in requests if request.verb == "list"]:
        actions.append(f"list {format_list(listed_resources, max_items=4)}")
    scope = f" in namespace {quote_text(namespace)}" if namespace else ""
    return f"you may not {' or '.join(actions)}{scope}"


async def fetch_snapshot(reader: ClusterReader, kinds: Sequence[str], *, require_namespaces: bool) -> Snapshot:
    """Return a snapshot of Namespaces and `kinds`. A kind that cannot be listed in any namespace is marked unknown.

    If `require_namespaces` is set, raise `PodwrightError` for a namespace of `reader` that does not exist.
    """
    snapshot = Snapshot()

    async def load_kind(kind: str) -> None:
        decode = msgspec.json.Decoder(STATE_KINDS[kind]).decode
        await reader.visit_objects(kind, lambda item: snapshot.put_object(decode(item)))

    async def load_namespace(name: str) -> None:
        """Get the Namespace by name, which a user with a role in that namespace is allowed to do."""
        try:
            namespace = await reader.client.get("Namespace", name)
        except ForbiddenError:
            reader.record_denial(*_GET_NAMESPACE, name)
            return
        if namespace:
            snapshot.put_object(convert_manifest(namespace, Namespace))
        elif require_namespaces:
            raise PodwrightError(f"there is no namespace {quote_text(name)} in the cluster at {reader.client.host}")

    await (load_kind("Namespace") if reader.namespaces is None else run_concurrently(reader.namespaces, load_namespace))
    for kind in kinds:
        await load_kind(kind)
    await discover_server_capabilities(reader.client, snapshot)
    return snapshot.copy_without_kinds(*(kind for kind in kinds if kind not in reader.readable_kinds))
