"""`upkeep.action: order`: sets pod deletion costs, so that scale-downs and rollouts minimize skew."""

import logging

import msgspec

from webhook.api.annotations import DELETION_COST_ANNOTATION, MANAGED_COST_ANNOTATION
from webhook.api.json_pointer import escape_pointer_token
from webhook.api.kinds import build_api_path
from webhook.api.meta import ApiObject, Manifest, ObjectRef
from webhook.cluster.client import ApiClient, ApiError, NotFoundError
from webhook.cluster.work_queue import TokenBucket
from webhook.controllers.base import ControllerContext
from webhook.controllers.upkeep.base import WorkloadController
from webhook.install.parameters import FEATURE_UPKEEP_ORDER
from webhook.placement.deletion_costs import CostUpdate, plan_cost_updates
from webhook.placement.workloads import Workload

log = logging.getLogger(__name__)

# A workload with more outdated costs is requeued, so that it does not starve the others.
_MAX_PATCHES_PER_RECONCILE = 50
_ANNOTATIONS_PATH = "/metadata/annotations"
_COST_PATH = f"{_ANNOTATIONS_PATH}/{escape_pointer_token(DELETION_COST_ANNOTATION)}"
_COPY_PATH = f"{_ANNOTATIONS_PATH}/{escape_pointer_token(MANAGED_COST_ANNOTATION)}"
# The API server's message for a JSON patch that does not apply. A denial has the same status, 422, and its own message.
_PATCH_NOT_APPLICABLE_MESSAGE = "the server rejected our request"


class OrderController(WorkloadController):
    name = feature = FEATURE_UPKEEP_ORDER
    # In a rollout, the old pods must have their new costs before the new pod is ready.
    action, debounce_seconds, worker_count = "order", 0.1, 4
    resync_kinds = ("Node", "Namespace")

    def __init__(self, context: ControllerContext) -> None:
        super().__init__(context)
        self._patch_rate_limiter = TokenBucket(50, burst=300)
        self._logged_workloads: set[ObjectRef] = set()

    async def reconcile_workload(self, workload: Workload) -> None:
        ref, policy = workload.ref, self.get_policy(workload)
        if not workload.pods:
            self._logged_workloads.discard(ref)
            return
        if not policy.allows_action("order") or not self.is_webhook_registered():
            return
        updates = plan_cost_updates(self.build_feasibility(workload))
        if not policy.observe:
            await self._apply_updates(updates[:_MAX_PATCHES_PER_RECONCILE])
            if len(updates) > _MAX_PATCHES_PER_RECONCILE:
                self.queue.add(ref)
        elif updates and ref not in self._logged_workloads:
            self._logged_workloads.add(ref)
            log.info("with mode: enforce, upkeep would set the deletion cost of %d pods of %s", len(updates), ref)

    async def _apply_updates(self, updates: list[CostUpdate]) -> None:
        resource_version = ""
        for update in updates:
            await self._patch_rate_limiter.acquire()
            resource_version = await patch_deletion_cost(self.client, update) or resource_version
        if resource_version:
            await self.pod_informer.wait_for_resource_version(resource_version)


async def patch_deletion_cost(client: ApiClient, update: CostUpdate) -> str | None:
    """Apply `update`, and return the new resourceVersion, or None if the pod is gone or its cost has changed."""
    path = build_api_path("Pod", update.pod.namespace, update.pod.name)
    for patch in _build_cost_patches(update):
        try:
            response_body = await client.request("PATCH", path, {}, patch, "application/json-patch+json")
            return msgspec.json.decode(response_body, type=ApiObject).metadata.resource_version
        except NotFoundError:
            break
        except ApiError as error:
            if error.status != 422 or _PATCH_NOT_APPLICABLE_MESSAGE not in str(error):
                raise
    return None


def _build_cost_patches(update: CostUpdate) -> list[list[Manifest]]:
    """Return alternative JSON patches, of which none applies if another client has set the cost meanwhile.

    A precondition on the resourceVersion would also fail for each status update of a starting pod.
    """
    old_cost, cost = update.pod.deletion_cost, update.cost
    # The API server's `test` treats a missing field as null.
    test_cost = {"op": "test", "path": _COST_PATH, "value": None if old_cost is None else str(old_cost)}
    if cost is None:
        remove_copy = {"op": "remove", "path": _COPY_PATH}
        return [[remove_copy] if old_cost is None else [test_cost, {"op": "remove", "path": _COST_PATH}, remove_copy]]
    add_cost = [{"op": "add", "path": path, "value": str(cost)} for path in (_COST_PATH, _COPY_PATH)]
    if old_cost is not None:
        return [[test_cost, *add_cost]]
    create_annotations: list[Manifest] = [
        {"op": "test", "path": _ANNOTATIONS_PATH, "value": None},
        {"op": "add", "path": _ANNOTATIONS_PATH, "value": {}},
    ]
    return [[test_cost, *add_cost], [*create_annotations, *add_cost]]
