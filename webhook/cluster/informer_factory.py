"""The set of informers of one process."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from webhook.cluster.client import ApiClient
from webhook.cluster.informer import EventHandler, Informer, ListOptions

log = logging.getLogger(__name__)


class InformerFactory:
    """Shares one informer for each kind. An informer runs while it has at least one subscriber."""

    def __init__(self, client: ApiClient) -> None:
        self._client = client
        self._informers: dict[str, Informer[Any]] = {}
        self._requested_options: dict[str, list[ListOptions]] = {}

    def __getitem__(self, kind: str) -> Informer[Any]:
        if kind not in self._informers:
            self._informers[kind] = Informer(self._client, kind)
        return self._informers[kind]

    def is_stale(self, kind: str) -> bool:
        """Return whether `kind` has a subscriber and its informer is not up to date."""
        return bool(self._requested_options.get(kind)) and not self[kind].up_to_date.is_set()

    async def relist_if_restored(self, kind: str) -> None:
        """Make every informer list again if that of `kind` is ahead of the API server.

        This detects a restore that interrupted no watch, as when a load balancer switches to another control plane.
        """
        if self[kind].up_to_date.is_set() and await self[kind].is_ahead_of_server():
            log.warning("the %s cache is ahead of the API server, so etcd was restored; listing all kinds again", kind)
            for informer in self._informers.values():
                informer.request_relist()

    def get_failing_informers(self) -> list[Informer[Any]]:
        return [informer for informer in self._informers.values() if informer.last_error]

    @contextlib.contextmanager
    def watch(self, kind: str, list_options: ListOptions, handler: EventHandler) -> Iterator[Informer[Any]]:
        """Subscribe `handler` to future changes of `kind`. Existing objects are in the yielded informer's store.

        If subscribers pass different `list_options`, the informer watches the whole kind, so `handler` may also receive
        objects that do not match.
        """
        informer, requested_options = self[kind], self._requested_options.setdefault(kind, [])
        requested_options.append(list_options)
        informer.handlers.append(handler)
        try:
            self._reconfigure_informer(informer, requested_options)
            yield informer
        finally:
            requested_options.remove(list_options)
            informer.handlers.remove(handler)
            self._reconfigure_informer(informer, requested_options)

    def _reconfigure_informer(self, informer: Informer[Any], requested_options: list[ListOptions]) -> None:
        if requested_options:
            informer.start(requested_options[0] if len(set(requested_options)) == 1 else ListOptions())
        else:
            informer.stop()
            informer.store.clear()
