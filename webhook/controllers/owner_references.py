"""Owner references for the objects that the server creates, so that they are garbage-collected on uninstall.

Objects that affect pods, such as the ValidatingAdmissionPolicy, are owned by the ValidatingWebhookConfiguration, so
deleting that disables them too. The server's internal objects are owned by its ServiceAccount, and exist as long as the
server has permission to recreate them.
"""

from webhook.api.kinds import build_type_meta
from webhook.api.meta import Manifest
from webhook.cluster.client import ApiClient
from webhook.controllers.base import ControllerContext
from webhook.install.names import APP_LABELS, APP_NAME, VALIDATING_CONFIGURATION_NAME

VALIDATING_CONFIGURATION_KIND = "ValidatingWebhookConfiguration"


def get_validating_configuration_owner(context: ControllerContext) -> Manifest | None:
    """Return an owner reference to the ValidatingWebhookConfiguration, or None if it does not exist."""
    configuration = context.find_webhook_configuration(VALIDATING_CONFIGURATION_KIND)
    if configuration is None:
        return None
    type_meta = build_type_meta(VALIDATING_CONFIGURATION_KIND)
    return {**type_meta, "name": VALIDATING_CONFIGURATION_NAME, "uid": configuration.metadata.uid}


def build_owner_reference(owner: Manifest) -> Manifest:
    return {**build_type_meta(owner["kind"]), "name": owner["metadata"]["name"], "uid": owner["metadata"]["uid"]}


class OwnedObjectClient:
    """Creates the server's internal objects in the install namespace, owned by its ServiceAccount."""

    def __init__(self, client: ApiClient, namespace: str) -> None:
        self._client, self.namespace = client, namespace
        self._owner_references: list[Manifest] = []

    async def get_or_create(self, kind: str, name: str) -> Manifest:
        """Return the object, creating it empty if it does not exist.

        Replicas can safely create it concurrently. Populate it with `replace`, which succeeds for only one of them.
        """
        if existing_object := await self._client.get(kind, name, self.namespace):
            return existing_object
        metadata = {
            "name": name,
            "namespace": self.namespace,
            "labels": APP_LABELS,
            "ownerReferences": await self.fetch_owner_references(),
        }
        return await self._client.apply({**build_type_meta(kind), "metadata": metadata})

    async def fetch_owner_references(self) -> list[Manifest]:
        """Return a reference to the ServiceAccount, or the last known one if it has been deleted.

        That happens during an uninstall. An object with a dangling owner reference is still garbage-collected.
        """
        if service_account := await self._client.get("ServiceAccount", APP_NAME, self.namespace):
            self._owner_references = [build_owner_reference(service_account)]
        return self._owner_references
