"""Maintains one placeholder pod on each node that `hosts.limits` caps, to reserve the resources above the limit."""

import logging

from webhook.api.kinds import build_api_path
from webhook.api.meta import Manifest
from webhook.api.node import Node
from webhook.api.priority import PriorityClass
from webhook.api.quantity import describe_quantity
from webhook.api.resources import ResourceList
from webhook.cluster.informer import ListOptions
from webhook.controllers.base import Controller, ControllerContext, WatchSpec
from webhook.controllers.owner_references import (
    VALIDATING_CONFIGURATION_KIND,
    build_owner_reference,
    get_validating_configuration_owner,
)
from webhook.install import placeholders
from webhook.install.names import PLACEHOLDER_NAME
from webhook.install.parameters import FEATURE_HOST_LIMITS
from webhook.install.rbac import get_role_name
from webhook.placement.records import PodRecord

log = logging.getLogger(__name__)

# The key for the placeholders' PriorityClass. Every other key is a node's name.
_PRIORITY_CLASS_KEY = ""


class PlaceholderController(Controller[str]):
    name = feature = FEATURE_HOST_LIMITS

    def __init__(self, context: ControllerContext) -> None:
        super().__init__(context)
        self._pod_informer = context.informers["Pod"]
        self._placeholders_by_node: dict[str, dict[str, PodRecord]] = {}
        # A pod in a terminal phase leaves the watch, but exists until it is deleted.
        self._possibly_terminated_pods: dict[str, set[str]] = {}
        self._nodes_over_limit: set[str] = set()
        self._logged_reservations: dict[str, ResourceList] = {}
        self._priority_class_owner: Manifest | None = None
        for pod in self._pod_informer.store:
            self._handle_pod_event(None, pod)
        context.metrics.nodes_over_limit.set_function(self._nodes_over_limit.__len__)

    @classmethod
    def is_needed(cls, context: ControllerContext) -> bool:
        """Run also while the PriorityClass exists: after the setting is removed, it is deleted after the last pod."""
        return context.has_config and (
            bool(context.resolver.config.hosts.limits) or _has_placeholder_priority_class(context)
        )

    def get_watches(self) -> list[WatchSpec]:
        return [
            WatchSpec(
                "Pod",
                self._handle_pod_event,
                ListOptions(self.context.namespace, label_selector=placeholders.PLACEHOLDER_SELECTOR),
            ),
            WatchSpec("Node", lambda old, new: self.queue.add((new or old).metadata.name)),
            WatchSpec("PriorityClass", self._handle_priority_class_event),
            self.build_webhook_configuration_watch(VALIDATING_CONFIGURATION_KIND),
        ]

    def list_keys(self) -> list[str]:
        nodes = self.context.snapshot.nodes
        limited_nodes = nodes.iter_nodes(self.context.resolver.hosts.get_nodes_with_limits(nodes))
        return [*(node.metadata.name for node in limited_nodes), *self._placeholders_by_node, _PRIORITY_CLASS_KEY]

    async def reconcile(self, key: str) -> None:
        context = self.context
        configuration_owner = get_validating_configuration_owner(context)
        is_enabled = bool(
            configuration_owner and context.resolver.config.hosts.limits and not context.resolver.cluster_policy.observe
        )
        if key == _PRIORITY_CLASS_KEY:
            if not is_enabled and not self._placeholders_by_node and _has_placeholder_priority_class(context):
                await self.client.delete("PriorityClass", PLACEHOLDER_NAME)
            return
        for name in self._possibly_terminated_pods.pop(key, ()):
            await self._delete_placeholder(name)
        node = context.snapshot.nodes.get(key)
        reserved_resources = context.resolver.hosts.compute_reserved_resources(node) if node else {}
        pods = [pod for pod in self._placeholders_by_node.get(key, {}).values() if not pod.deleting]
        self._update_over_limit_status(key, node, pods)
        if context.resolver.cluster_policy.observe:
            self._log_observed_reservation(key, reserved_resources)
        if configuration_owner and is_enabled and node and reserved_resources:
            await self._reconcile_placeholder(node, reserved_resources, pods, configuration_owner)
        else:
            for pod in pods:
                await self._delete_placeholder(pod.name)

    def clear_shared_state(self) -> None:
        self._nodes_over_limit.clear()

    def _handle_pod_event(self, old: PodRecord | None, new: PodRecord | None) -> None:
        if old and self._placeholders_by_node.get(old.pinned_node, {}).get(old.name) is old:
            del self._placeholders_by_node[old.pinned_node][old.name]
            if not self._placeholders_by_node[old.pinned_node]:
                del self._placeholders_by_node[old.pinned_node]
            if new is None and not old.deleting:
                self._possibly_terminated_pods.setdefault(old.pinned_node, set()).add(old.name)
            self.queue.add(old.pinned_node)
            self.queue.add(_PRIORITY_CLASS_KEY)
        if new and new.pinned_node and placeholders.is_placeholder(new, self.context.namespace):
            self._placeholders_by_node.setdefault(new.pinned_node, {})[new.name] = new
            self.queue.add(new.pinned_node)

    def _handle_priority_class_event(self, old: PriorityClass, new: PriorityClass | None) -> None:
        if (new or old).metadata.name == PLACEHOLDER_NAME:
            self._priority_class_owner = None
            self.resync()

    async def _reconcile_placeholder(
        self, node: Node, reserved_resources: ResourceList, pods: list[PodRecord], fallback_owner: Manifest
    ) -> None:
        """Take one step towards a single up-to-date placeholder.

        An outdated placeholder is deleted only after its replacement reserves the resources.
        """
        image = self.context.resolver.config.hosts.placeholder_image
        desired_pod = placeholders.build_placeholder_pod(node, reserved_resources, image, self.context.namespace)

        def is_acceptable(pod: PodRecord) -> bool:
            reserves_resources = pod.ready and pod.template.get_requests() == reserved_resources
            return reserves_resources or pod.name.startswith(desired_pod["metadata"]["generateName"])

        current_pod = min(filter(is_acceptable, pods), key=lambda pod: pod.pending is not None, default=None)
        if current_pod is None:
            owner = await self._ensure_priority_class_owner(fallback_owner)
            desired_pod["metadata"]["ownerReferences"].insert(0, owner)
            created_pod = await self.client.create(desired_pod)
            await self._pod_informer.wait_for_resource_version(created_pod["metadata"]["resourceVersion"])
        elif current_pod.pending and not current_pod.pending.nominated_node:
            # The scheduler reserves resources for a pod that is nominated to a node, even while it does not fit there.
            patch = {
                "metadata": {"resourceVersion": current_pod.pending.resource_version},
                "status": {"nominatedNodeName": node.metadata.name},
            }
            path = build_api_path("Pod", current_pod.namespace, current_pod.name) + "/status"
            await self.client.merge_patch(path, patch)
        else:
            for pod in pods:
                if pod is not current_pod:
                    await self._delete_placeholder(pod.name)

    async def _ensure_priority_class_owner(self, fallback_owner: Manifest) -> Manifest:
        """Apply the placeholders' PriorityClass, and return a controller reference to it.

        `kubectl drain` does not evict a pod without a controller, so the PriorityClass acts as one.
        """
        if self._priority_class_owner is None:
            # Removing the setting from a Helm release also revokes the permissions to clean up. With the ClusterRole
            # as the owner, the garbage collector does it.
            role = await self.client.get("ClusterRole", get_role_name(FEATURE_HOST_LIMITS))
            owner = build_owner_reference(role) if role else fallback_owner
            priority_class = await self.client.apply(placeholders.build_placeholder_priority_class(owner))
            self._priority_class_owner = build_owner_reference(priority_class) | {"controller": True}
        return self._priority_class_owner

    async def _delete_placeholder(self, pod_name: str) -> None:
        """Delete the pod without its usual grace period, which reserves the resources until a replacement exists."""
        await self.client.delete("Pod", pod_name, self.context.namespace, gracePeriodSeconds=1)

    def _update_over_limit_status(self, node_name: str, node: Node | None, pods: list[PodRecord]) -> None:
        if node and any(placeholders.is_over_limit(node, pod) for pod in pods):
            if node_name not in self._nodes_over_limit:
                log.warning("node %s exceeds hosts.limits; its pods keep running, but no new pod fits", node_name)
            self._nodes_over_limit.add(node_name)
            return
        self._nodes_over_limit.discard(node_name)
        if any(pod.pending for pod in pods):
            self.queue.add(node_name, delay_seconds=placeholders.PENDING_TIMEOUT_SECONDS + 1)

    def _log_observed_reservation(self, node_name: str, reserved_resources: ResourceList) -> None:
        if reserved_resources and reserved_resources != self._logged_reservations.get(node_name):
            amounts = ", ".join(
                f"{resource} {describe_quantity(resource, amount)}" for resource, amount in reserved_resources.items()
            )
            log.info("with mode: enforce, hosts.limits would reserve %s on node %s", amounts, node_name)
        self._logged_reservations.pop(node_name, None)
        if reserved_resources:
            self._logged_reservations[node_name] = reserved_resources


def _has_placeholder_priority_class(context: ControllerContext) -> bool:
    return context.informers["PriorityClass"].store.get("", PLACEHOLDER_NAME) is not None
