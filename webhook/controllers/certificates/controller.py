"""Renews the self-managed certificates, and reconciles `caBundle` with the Secret's `ca.crt`."""

import base64
import logging

from webhook import pki
from webhook.controllers.base import Controller, ControllerContext, WatchSpec
from webhook.controllers.certificates.ca_bundle import PROPAGATION_DELAY_SECONDS
from webhook.controllers.certificates.secret import CertificateSecret
from webhook.controllers.owner_references import OwnedObjectClient
from webhook.install.names import SELF_MANAGED_SECRET_NAME, format_service_host

log = logging.getLogger(__name__)

_SECRET_KEY, _CA_BUNDLE_KEY = "the Secret", "caBundle"
# No event signals that a certificate is due for renewal, so the controller polls.
_CHECK_INTERVAL_SECONDS = 60


class CertificateController(Controller[str]):
    name = "certificates"

    def __init__(self, context: ControllerContext) -> None:
        super().__init__(context)
        assert context.ca_bundle_watcher
        self._ca_bundle_watcher = context.ca_bundle_watcher
        self._owned_objects = OwnedObjectClient(context.client, context.namespace)

    @classmethod
    def is_needed(cls, context: ControllerContext) -> bool:
        return context.ca_bundle_watcher is not None

    def get_watches(self) -> list[WatchSpec]:
        list_options_by_kind = self._ca_bundle_watcher.list_options_by_kind
        return [WatchSpec(kind, self.resync, list_options) for kind, list_options in list_options_by_kind.items()]

    def list_keys(self) -> list[str]:
        return [_SECRET_KEY, _CA_BUNDLE_KEY]

    async def reconcile(self, key: str) -> None:
        # Whether all replicas have had time to load the stored serving certificate.
        is_propagated = self._ca_bundle_watcher.is_trusted_for(2 * PROPAGATION_DELAY_SECONDS)
        await (
            self._renew_certificates(is_propagated) if key == _SECRET_KEY else self._publish_ca_bundle(is_propagated)
        )
        self.queue.add(key, delay_seconds=_CHECK_INTERVAL_SECONDS if is_propagated else 1)

    async def _renew_certificates(self, is_propagated: bool) -> None:
        watcher, host = self._ca_bundle_watcher, format_service_host(self.context.namespace)
        if watcher.secret.renew_if_due(host, watcher.published_cas, is_propagated=is_propagated) == watcher.secret:
            return
        # Check again with a direct read, since the watch may not yet show this controller's last write.
        secret = await self._owned_objects.get_or_create("Secret", SELF_MANAGED_SECRET_NAME)
        data = secret.get("data", {})
        current = CertificateSecret.from_secret_data(data)
        is_propagated = is_propagated and current == watcher.secret
        renewed = current.renew_if_due(host, watcher.published_cas, is_propagated=is_propagated)
        if renewed != current:
            await self.client.replace(secret | {"data": data | renewed.to_secret_data()})
            log.info("%s in Secret %s", _describe_renewal(current, renewed), SELF_MANAGED_SECRET_NAME)

    async def _publish_ca_bundle(self, is_propagated: bool) -> None:
        watcher = self._ca_bundle_watcher
        # A corrupt Secret is about to be replaced, and must not overwrite a working caBundle.
        if not (watcher.secret.ca_key_pair and watcher.secret.serving_key_pair):
            return
        # Retain a CA while a replica may still serve a certificate that it signed, as after a restore of the Secret.
        retained_cas = () if is_propagated else watcher.published_cas
        desired_pem = pki.encode_pem_bundle(dict.fromkeys((*watcher.secret.trusted_cas, *retained_cas)))
        for kind, configuration in watcher.list_webhook_configurations():
            changes = {
                f"/webhooks/{index}/clientConfig/caBundle": base64.b64encode(desired_pem).decode()
                for index, pem in configuration.get_ca_bundles(watcher.service).items()
                if pem != desired_pem
            }
            if changes:
                metadata = configuration.metadata
                await self.client.set_fields(kind, metadata.name, metadata.resource_version, changes)
                log.info("wrote caBundle in %s %s", kind, metadata.name)


def _describe_renewal(old: CertificateSecret, new: CertificateSecret) -> str:
    if new.ca_key_pair != old.ca_key_pair:
        return "stored a new CA and serving certificate"
    if new.serving_key_pair != old.serving_key_pair:
        return "stored a new serving certificate"
    return "removed the previous CA"
