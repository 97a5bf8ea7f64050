"""Tracks, on every replica, the self-managed certificates in the Secret and the CAs that the API server trusts."""

import contextlib
import time
from collections.abc import Iterator

from cryptography.x509 import Certificate

from webhook import pki
from webhook.api.core import Secret, ServiceReference, WebhookConfiguration
from webhook.cluster.informer import ListOptions
from webhook.cluster.informer_factory import InformerFactory
from webhook.controllers.certificates.secret import CertificateSecret
from webhook.install.names import APP_NAME, SELF_MANAGED_SECRET_NAME, WEBHOOK_CONFIGURATION_NAMES

# API servers receive a new caBundle through their own watches, which may lag behind this replica's.
PROPAGATION_DELAY_SECONDS = 3


class CaBundleWatcher:
    def __init__(self, informers: InformerFactory, namespace: str) -> None:
        self.service = ServiceReference(namespace, APP_NAME)
        self.list_options_by_kind = {
            "Secret": ListOptions(namespace, SELF_MANAGED_SECRET_NAME),
            **{kind: ListOptions(name=name) for kind, name in WEBHOOK_CONFIGURATION_NAMES.items()},
        }
        self.secret = CertificateSecret()
        # The CAs in the caBundle of any webhook.
        self.published_cas: list[Certificate] = []
        self._informers = informers
        self._trusted_since: float | None = None

    @contextlib.contextmanager
    def watch_objects(self) -> Iterator[None]:
        with contextlib.ExitStack() as watches:
            for kind, list_options in self.list_options_by_kind.items():
                handler = self._handle_secret_event if kind == "Secret" else self._update_ca_bundle_state
                watches.enter_context(self._informers.watch(kind, list_options, handler))
            yield

    def list_webhook_configurations(self) -> list[tuple[str, WebhookConfiguration]]:
        """Return the kind and the object of each webhook configuration that exists."""
        return [
            (kind, configuration)
            for kind in WEBHOOK_CONFIGURATION_NAMES
            for configuration in self._informers[kind].store
        ]

    def is_trusted_for(self, duration_seconds: float) -> bool:
        """Return whether every webhook's caBundle has trusted the stored serving certificate for `duration_seconds`."""
        if self._trusted_since is None or any(map(self._informers.is_stale, self.list_options_by_kind)):
            return False
        return time.monotonic() - self._trusted_since > duration_seconds

    def _handle_secret_event(self, _old: Secret | None, new: Secret | None) -> None:
        secret = CertificateSecret.from_secret_data(new.data) if new else CertificateSecret()
        if secret.serving_key_pair != self.secret.serving_key_pair:
            self._trusted_since = None
        self.secret = secret
        self._update_ca_bundle_state()

    def _update_ca_bundle_state(self, *_event: object) -> None:
        distinct_pems = dict.fromkeys(
            pem
            for _, configuration in self.list_webhook_configurations()
            for pem in configuration.get_ca_bundles(self.service).values()
        )
        bundles = list(map(pki.parse_certificates, distinct_pems))
        self.published_cas = [ca for bundle in bundles for ca in bundle]
        key_pair = self.secret.serving_key_pair
        if not key_pair or not all(
            any(pki.is_signed_by(key_pair.certificate, ca) for ca in bundle) for bundle in bundles
        ):
            self._trusted_since = None
        elif self._trusted_since is None:
            self._trusted_since = time.monotonic()
