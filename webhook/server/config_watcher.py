"""Loads the active config from a file or a ConfigMap, and reloads it when the source changes."""

import asyncio
import logging
from collections.abc import Callable

import msgspec

from webhook.admission.checks.config import check_config
from webhook.admission.decision import Decision, DeniedBy, Finding
from webhook.admission.snapshot import Snapshot
from webhook.api.core import ConfigMap
from webhook.api.review import AdmissionRequest
from webhook.cluster.client import ApiClient, ApiError
from webhook.cluster.informer import ListOptions
from webhook.cluster.informer_factory import InformerFactory
from webhook.documents.config import ConfigError, parse_config, parse_config_map
from webhook.documents.files import read_text
from webhook.errors import PodwrightError
from webhook.install.admission_policy import ADMISSION_POLICY_KINDS, ADMISSION_POLICY_NAME
from webhook.policy.config import CONFIG_MAP_NAME, Config
from webhook.policy.resolver import PolicyResolver

log = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 0.5
_POLICY_CHECK_INTERVAL_SECONDS = 2


class ConfigWatcher:
    """Holds the last valid config, even if its source becomes invalid or is deleted."""

    def __init__(self, namespace: str) -> None:
        self.resolver = PolicyResolver(Config(), namespace)
        # False while `resolver` uses the default config because none has been loaded.
        self.has_config = False
        self.last_error: str | None = None
        # Set once `resolver` may be used for admission.
        self.ready = asyncio.Event()
        self.on_change: Callable[[], object] = lambda: None
        self._namespace = namespace
        self._config_map_key = f"{namespace}/{CONFIG_MAP_NAME}"

    def apply_config(self, config: Config) -> None:
        should_reload = self.last_error or not self.has_config or config != self.resolver.config
        self.has_config, self.last_error = True, None
        if should_reload:
            self.resolver = PolicyResolver(config, self._namespace)
            self.on_change()
            log.info("config loaded")
        self.ready.set()

    async def poll_file(self, path: str) -> None:
        """Reload the config from `path` whenever the file's text changes, until cancelled."""
        last_text = None
        while True:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            try:
                if (text := read_text(path)) != last_text:
                    last_text = text
                    self.apply_config(parse_config(text, path))
            except PodwrightError as error:
                last_text = last_text if isinstance(error, ConfigError) else None
                self._record_error(str(error))

    async def watch_config_map(self, client: ApiClient, informers: InformerFactory) -> None:
        """Reload the config from the ConfigMap on every change, until cancelled."""
        with informers.watch(
            "ConfigMap", ListOptions(self._namespace, CONFIG_MAP_NAME), self._handle_config_map_event
        ) as informer:
            await informer.synced.wait()
            await self._apply_defaults_if_safe(client)
            await asyncio.Event().wait()

    def validate_config_map(self, request: AdmissionRequest[ConfigMap], snapshot: Snapshot) -> Decision:
        """Deny a write that would make the config invalid, and warn about settings that do not match the cluster."""
        if (request.namespace, request.object.metadata.name) != (self._namespace, CONFIG_MAP_NAME):
            return Decision()
        old_config_map = msgspec.json.decode(request.old_object, type=ConfigMap | None)
        if (
            old_config_map and old_config_map.data == request.object.data
        ):  # Labels and finalizers can always be changed.
            return Decision()
        try:
            config = parse_config_map({"data": request.object.data}, self._config_map_key)
        except PodwrightError as error:
            findings = [Finding("config/invalid", DeniedBy.CONFIG, line) for line in str(error).splitlines()]
            return Decision(False, findings=findings)
        return check_config(PolicyResolver(config, self._namespace), snapshot)

    def _handle_config_map_event(self, _old: ConfigMap | None, config_map: ConfigMap | None) -> None:
        if config_map is None:
            self._record_error(f"ConfigMap {self._config_map_key} was deleted")
            return
        try:
            self.apply_config(parse_config_map({"data": config_map.data}, self._config_map_key))
        except PodwrightError as error:
            self._record_error(str(error))

    async def _apply_defaults_if_safe(self, client: ApiClient) -> None:
        """Become ready with the default config, unless the ValidatingAdmissionPolicy exists.

        That policy shows that a config with restrictions was active, which the defaults must not silently replace.
        """
        while not self.has_config:
            try:
                if not await client.get(ADMISSION_POLICY_KINDS[0], ADMISSION_POLICY_NAME):
                    log.info("there is no valid config, so the defaults apply")
                    self.ready.set()
                    return
                self._record_error(
                    f"there is no valid config, but {ADMISSION_POLICY_NAME} exists; restore the config to become ready"
                )
            except ApiError as error:
                self._record_error(f"cannot read {ADMISSION_POLICY_KINDS[0]} {ADMISSION_POLICY_NAME}: {error}")
            await asyncio.sleep(_POLICY_CHECK_INTERVAL_SECONDS)

    def _record_error(self, message: str) -> None:
        if message != self.last_error:
            log.error("%s%s", message, "; keeping the last valid config" if self.has_config else "")
        self.last_error = message
