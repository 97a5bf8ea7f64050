"""Namespaces, and the objects that hold Podwright's config, certificates, webhooks and host port reservations."""

from msgspec import field

from webhook.api.meta import ApiObject, PartialStruct


class ConfigMap(ApiObject):
    data: dict[str, str] = {}


class Secret(ApiObject):
    data: dict[str, str] = {}


class LeaseSpec(PartialStruct):
    holder_identity: str = ""


class Lease(ApiObject):
    spec: LeaseSpec = field(default_factory=LeaseSpec)


class ServiceReference(PartialStruct):
    namespace: str
    name: str


class WebhookClientConfig(PartialStruct):
    service: ServiceReference | None = None
    ca_bundle: bytes = b""


class Webhook(PartialStruct):
    client_config: WebhookClientConfig


class WebhookConfiguration(ApiObject):
    """A MutatingWebhookConfiguration or a ValidatingWebhookConfiguration."""

    webhooks: list[Webhook] = []

    def get_ca_bundles(self, service: ServiceReference) -> dict[int, bytes]:
        """Return the caBundle of each webhook that calls `service`, by index. Webhooks with a URL are skipped."""
        configs = (webhook.client_config for webhook in self.webhooks)
        return {index: config.ca_bundle for index, config in enumerate(configs) if config.service == service}


class Namespace(ApiObject):
    pass
