"""The API server client. It uses raw JSON, because the `kubernetes` models are slow and drop unknown fields."""

import asyncio
import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, Self, TypeVar
from urllib.parse import urlencode

import aiohttp
import msgspec
from kubernetes.aio.client.rest import RESTClientObject

from webhook.api.kinds import build_api_path
from webhook.api.meta import ApiObject, Manifest, PartialStruct
from webhook.cluster.auth.credentials import Credentials, InClusterSource, KubeconfigSource
from webhook.errors import PodwrightError

FIELD_MANAGER = "podwright"
_DEFAULT_TIMEOUT = aiohttp.ClientTimeout(total=30, sock_connect=5)
_DRY_RUN_QUERY = {"dryRun": "All"}
_MAX_THROTTLED_ATTEMPTS = 8
# The minimum interval between reloads of the credentials after a 401. A reload may start an exec plugin.
_MIN_RELOAD_INTERVAL_SECONDS = 2

QueryParameters = Mapping[str, str | int]
_T = TypeVar("_T")


class ApiError(PodwrightError):
    """A request failed. `status` is the HTTP status code, or 0 if there was no valid response."""

    def __init__(self, status: int, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.status, self.reason = status, reason
        # The Warning headers of the error response.
        self.warnings: list[str] = []


class ForbiddenError(ApiError):
    """403: RBAC or an admission step denied the request."""


class NotFoundError(ApiError):
    """404: the object, or its resource type, does not exist."""


class ConflictError(ApiError):
    """409: the object exists already, or has changed since it was read."""


class TooManyRequestsError(ApiError):
    """429: the request was throttled."""


class DisruptionBudgetError(ApiError):
    """A PodDisruptionBudget blocks an eviction."""


_ERROR_TYPES = {403: ForbiddenError, 404: NotFoundError, 409: ConflictError, 429: TooManyRequestsError}


class StatusCause(PartialStruct):
    reason: str = ""


class StatusDetails(PartialStruct):
    causes: tuple[StatusCause, ...] = ()


class ApiStatus(PartialStruct):
    """A `metav1.Status`, the body of an error response or of a watch's ERROR event."""

    code: int = 0
    reason: str = ""
    message: str = ""
    details: StatusDetails = msgspec.field(default_factory=StatusDetails)

    def to_error(self) -> ApiError:
        """Return an instance of the ApiError class that matches `code`."""
        error_type = _ERROR_TYPES.get(self.code, ApiError)
        # A pod with several budgets gets a 500 without a cause.
        if (
            StatusCause("DisruptionBudget") in self.details.causes
            or "more than one PodDisruptionBudget" in self.message
        ):
            error_type = DisruptionBudgetError
        return error_type(self.code, self.message or f"the API server returned status {self.code}", self.reason)


class ListMetadata(PartialStruct):
    resource_version: str = ""
    continue_token: str = msgspec.field(default="", name="continue")


class ListPage(PartialStruct):
    metadata: ListMetadata
    items: list[msgspec.Raw] | None = None


class ApiClient:
    """Use as `async with ApiClient(KubeconfigSource()) as client`. A failed request raises ApiError."""

    def __init__(self, credentials_source: KubeconfigSource | InClusterSource) -> None:
        self._credentials_source = credentials_source
        self._reload_lock = asyncio.Lock()
        self._last_reload_time = 0.0

    async def __aenter__(self) -> Self:
        self._credentials = await self._credentials_source.load_credentials()
        self.namespace = self._credentials.namespace
        self.host: str = self._credentials.configuration.host.rstrip("/")
        self._transport = self._create_transport(self._credentials)
        self._previous_transport: RESTClientObject | None = None
        return self

    async def __aexit__(self, *_: object) -> None:
        for transport in filter(None, (self._transport, self._previous_transport)):
            await transport.close()

    async def get(self, kind: str, name: str, namespace: str = "") -> Manifest | None:
        """Return the object, or None if it does not exist."""
        try:
            return await self._request_manifest("GET", build_api_path(kind, namespace, name))
        except NotFoundError:
            return None

    async def create(self, manifest: Manifest, *, dry_run: bool = False) -> Manifest:
        path = build_api_path(manifest["kind"], manifest["metadata"].get("namespace", ""))
        return await self._request_manifest("POST", path, _DRY_RUN_QUERY if dry_run else None, manifest)

    async def replace(self, manifest: Manifest) -> Manifest:
        """Update the object. Raise ConflictError if the manifest's resourceVersion is outdated."""
        return await self._request_manifest("PUT", _build_object_path(manifest), {}, manifest)

    async def apply(self, manifest: Manifest) -> Manifest:
        """Create or update the object by server-side apply. Unlike `create`, RBAC can restrict it by name."""
        query = {"fieldManager": FIELD_MANAGER, "force": "true"}
        return await self._request_manifest(
            "PATCH", _build_object_path(manifest), query, manifest, "application/apply-patch+yaml"
        )

    async def merge_patch(self, path: str, patch: Manifest) -> str:
        """Apply a JSON merge patch, in which None removes a field. Return the new resourceVersion."""
        response_body = await self.request("PATCH", path, {}, patch, "application/merge-patch+json")
        return self._decode_response(response_body, ApiObject).metadata.resource_version

    async def evict_pod(self, namespace: str, name: str, uid: str, *, dry_run: bool = False) -> None:
        """Evict the pod, or raise DisruptionBudgetError. Do nothing if the pod does not exist."""
        options, path = {"preconditions": {"uid": uid}}, build_api_path("Pod", namespace, name) + "/eviction"
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}, "deleteOptions": options}
        with suppress(NotFoundError):
            await self.request("POST", path, _DRY_RUN_QUERY if dry_run else None, eviction)

    async def set_fields(
        self, kind: str, name: str, resource_version: str, values: Manifest, namespace: str = ""
    ) -> None:
        """Set `values`, which are keyed by JSON pointer. Raise ConflictError if `resource_version` is outdated."""
        values = {"/metadata/resourceVersion": resource_version, **values}
        patch = [{"op": "add", "path": path, "value": value} for path, value in values.items()]
        await self.request("PATCH", build_api_path(kind, namespace, name), {}, patch, "application/json-patch+json")

    async def delete(self, kind: str, name: str, namespace: str = "", **options: Any) -> None:
        """Delete the object if it exists. `options` are the API's DeleteOptions."""
        with suppress(NotFoundError):
            await self.request("DELETE", build_api_path(kind, namespace, name), body=options or None)

    async def list_pages(
        self, path: str, query: QueryParameters | None = None, page_size: int = 500
    ) -> AsyncGenerator[ListPage, None]:
        continue_token = ""
        while True:
            page_query = {
                **(query or {}),
                "limit": page_size,
                **({"continue": continue_token} if continue_token else {}),
            }
            page = self._decode_response(await self.request("GET", path, page_query), ListPage)
            yield page
            if not (continue_token := page.metadata.continue_token):
                return

    async def list_items(
        self, kind: str, namespace: str = "", query: QueryParameters | None = None
    ) -> list[msgspec.Raw]:
        pages = self.list_pages(build_api_path(kind, namespace), query)
        return [item async for page in pages for item in page.items or ()]

    async def request(
        self,
        method: str,
        path: str,
        query: QueryParameters | None = None,
        body: Any = None,
        content_type: str = "application/json",
    ) -> bytes:
        async with self.open_request(method, path, query, body, content_type) as response:
            return await response.read()

    @asynccontextmanager
    async def open_request(
        self,
        method: str,
        path: str,
        query: QueryParameters | None = None,
        body: Any = None,
        content_type: str = "application/json",
        client_timeout: aiohttp.ClientTimeout = _DEFAULT_TIMEOUT,
        *,
        retry_on_throttle: bool = True,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yield a successful response with its body unread.

        A 401 is retried once with reloaded credentials. With `retry_on_throttle`, a 429 is retried after Retry-After.
        """
        url = f"{self.host}{path}?{urlencode(query)}" if query else self.host + path
        try:
            for attempt in range(1, _MAX_THROTTLED_ATTEMPTS + 1):
                headers = await self._build_headers() | {"Content-Type": content_type}
                rest_response = await self._transport.request(method, url, headers, body, None, client_timeout)  # type: ignore[no-untyped-call]
                async with rest_response.response as response:
                    if response.status < 300:
                        yield response
                        return
                    error = _build_api_error(response.status, await response.read())
                error.warnings = response.headers.getall("Warning", [])
                retry_after = response.headers.get("Retry-After", "")
                if isinstance(error, TooManyRequestsError) and retry_on_throttle and attempt < _MAX_THROTTLED_ATTEMPTS:
                    await asyncio.sleep(min(int(retry_after), 30) if retry_after.isdecimal() else 1)
                elif error.status == 401 and attempt == 1:
                    await self._reload_credentials()
                else:
                    raise error
        except aiohttp.ClientHttpProxyError as error:  # Its message contains the proxy's password.
            raise ApiError(0, f"the proxy for {self.host} returned status {error.status}") from None
        except (aiohttp.ClientError, OSError) as error:
            cause = str(error) or "timed out"
            raise ApiError(0, f"cannot reach the API server at {self.host}: {cause}") from None

    async def _request_manifest(self, *request: Any) -> Manifest:
        return self._decode_response(await self.request(*request), Manifest)

    def _decode_response(self, data: bytes, response_type: type[_T]) -> _T:
        try:
            return msgspec.json.decode(data, type=response_type)
        except msgspec.DecodeError:
            raise ApiError(0, f"{self.host} did not return a Kubernetes API response") from None

    async def _build_headers(self) -> dict[str, str]:
        headers = {"Accept": "application/json", "Accept-Encoding": "identity", "User-Agent": FIELD_MANAGER}
        try:
            return headers | await self._credentials.get_authorization_header()
        except PodwrightError as error:
            raise ApiError(0, str(error)) from None

    def _create_transport(self, credentials: Credentials) -> RESTClientObject:
        try:
            transport = RESTClientObject(credentials.configuration)
        except OSError as error:
            raise PodwrightError(f"cannot load the certificates for {self.host}: {error}") from None
        # Trust an intermediate CA without its root, as Go does, and as Python does from 3.13.
        transport.ssl_context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        return transport

    async def _reload_credentials(self) -> None:
        async with self._reload_lock:
            if time.monotonic() - self._last_reload_time < _MIN_RELOAD_INTERVAL_SECONDS:
                return
            self._last_reload_time = time.monotonic()
            try:
                credentials = await self._credentials_source.load_credentials()
                # Existing connections would continue to use the old client certificate.
                new_transport = self._create_transport(credentials)
            except PodwrightError as error:
                raise ApiError(401, str(error)) from None
            if credentials.identity != self._credentials.identity:
                raise ApiError(401, "the credentials expired, and the kubeconfig now names another server or user")
            self._credentials = credentials
            # The transport that the previous reload replaced has had time to finish its requests.
            idle_transport = self._previous_transport
            self._previous_transport, self._transport = self._transport, new_transport
            if idle_transport:
                await idle_transport.close()


def _build_object_path(manifest: Manifest) -> str:
    return build_api_path(manifest["kind"], manifest["metadata"].get("namespace", ""), manifest["metadata"]["name"])


def _build_api_error(status_code: int, body: bytes) -> ApiError:
    try:
        status = msgspec.json.decode(body, type=ApiStatus)
    except msgspec.DecodeError:
        status = ApiStatus()
    return msgspec.structs.replace(status, code=status_code).to_error()
