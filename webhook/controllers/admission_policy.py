"""Reconciles the ValidatingAdmissionPolicy and its binding with the config and the cluster's PriorityClasses."""

import logging

from webhook.api.priority import PriorityClasses
from webhook.cluster.informer import ListOptions
from webhook.controllers.base import Controller, ControllerContext, WatchSpec
from webhook.controllers.owner_references import VALIDATING_CONFIGURATION_KIND, get_validating_configuration_owner
from webhook.install.admission_policy import (
    ADMISSION_POLICY_KINDS,
    ADMISSION_POLICY_NAME,
    build_admission_policy_objects,
)

log = logging.getLogger(__name__)


class AdmissionPolicyController(Controller[str]):
    name = "guard"

    @classmethod
    def is_needed(cls, context: ControllerContext) -> bool:
        return context.has_config

    def get_watches(self) -> list[WatchSpec]:
        policy_watches = (
            WatchSpec(kind, self.resync, ListOptions(name=ADMISSION_POLICY_NAME)) for kind in ADMISSION_POLICY_KINDS
        )
        return [
            *policy_watches,
            WatchSpec("PriorityClass", self.resync),
            self.build_webhook_configuration_watch(VALIDATING_CONFIGURATION_KIND),
        ]

    def list_keys(self) -> list[str]:
        return [ADMISSION_POLICY_NAME]

    async def reconcile(self, key: str) -> None:
        context = self.context
        exists = any(context.informers[kind].store.get("", ADMISSION_POLICY_NAME) for kind in ADMISSION_POLICY_KINDS)
        owner = get_validating_configuration_owner(context)
        priority_classes = context.snapshot.priority_classes or PriorityClasses()
        desired_objects = build_admission_policy_objects(context.resolver, priority_classes) if owner else []
        # A no-op apply changes no resourceVersion and causes no event, so this converges.
        for manifest in desired_objects:
            manifest["metadata"]["ownerReferences"] = [owner]
            await self.client.apply(manifest)
        if exists and not desired_objects:
            for kind in reversed(ADMISSION_POLICY_KINDS):
                await self.client.delete(kind, ADMISSION_POLICY_NAME)
        if bool(desired_objects) != exists:
            log.info("%s the ValidatingAdmissionPolicy", "applied" if desired_objects else "deleted")
