"""The input and output of the rules during one admission request."""

from typing import Any

from msgspec.structs import replace

from webhook.admission.decision import Decision, DeniedBy, Finding
from webhook.admission.patch_builder import PodPatchBuilder
from webhook.admission.snapshot import Snapshot
from webhook.api.managed_fields import ManagedFields
from webhook.api.meta import ObjectRef
from webhook.api.pod import Pod
from webhook.api.review import AdmissionRequest
from webhook.policy.resolver import NamespacePolicy


class AdmissionContext:
    """The state of one pass of the rules. `pod` is a copy of the request's pod, mutated through `patch_builder`."""

    __slots__ = (
        "_managed_fields",
        "decision",
        "is_preview",
        "limit_ranges",
        "patch_builder",
        "pod",
        "policy",
        "replaces_plugins",
        "request",
        "resources_valid",
        "snapshot",
    )

    def __init__(
        self,
        request: AdmissionRequest[Pod],
        snapshot: Snapshot,
        policy: NamespacePolicy,
        replaces_plugins: bool,
        is_preview: bool = False,
    ) -> None:
        self.request = request
        self.patch_builder = PodPatchBuilder(request.object)
        self.pod = self.patch_builder.pod
        if snapshot.serves_pod_groups is False:  # The API server drops these fields, but only after mutating admission.
            self.pod.spec.scheduling_group = self.pod.spec.workload_ref = None
        self.snapshot = snapshot
        self.limit_ranges = snapshot.get_limit_ranges(request.namespace)
        self.policy = policy
        # The built-in plugins are disabled, so their defaults are applied even if the pod is then denied.
        self.replaces_plugins = replaces_plugins
        # The pod was built from a manifest, not received from the API server.
        self.is_preview = is_preview
        self.decision = Decision()
        # Set if `limits.mutate` found no violations, so that `limits.validate` does not repeat the search.
        self.resources_valid = False
        self._managed_fields: ManagedFields | None = None

    def create_next_context(self, policy: NamespacePolicy, *, replaces_plugins: bool) -> "AdmissionContext":
        """Return a context with an empty decision and a copy of the pod in its current state."""
        return AdmissionContext(
            replace(self.request, object=self.pod), self.snapshot, policy, replaces_plugins, self.is_preview
        )

    @property
    def managed_fields(self) -> ManagedFields:
        """The fields of the pod that the client set."""
        if self._managed_fields is None:
            self._managed_fields = ManagedFields(self.pod)
        return self._managed_fields

    def find_object(self, kind: str, name: str, default: Any = None) -> Any:
        """Return an object in the pod's namespace, None if it does not exist, or `default` on a cache miss.

        A workload is returned as a `WorkloadRecord`. For the kind Pod, `name` is a label selector and the result is
        a list of `PodRecord`. A cache miss is recorded in `decision.missing_refs`, so that the server can fetch the
        object and repeat the admission.
        """
        ref = ObjectRef(kind, self.request.namespace, name)
        if ref in self.snapshot.objects:
            return self.snapshot.objects[ref]
        if not name and kind != "Pod":  # A read without a name would return a list.
            return None
        self.decision.missing_refs.add(ref)
        return default

    def skip_rule(self, rule: str) -> None:
        """Record that `rule` was skipped because a kind that it reads is unavailable in the snapshot."""
        self.decision.skipped_rules.add(rule)

    def add_finding(self, finding_id: str, denied_by: DeniedBy, message: str, path: str = "") -> None:
        self.decision.findings.append(Finding(finding_id, denied_by, message, path))
