"""Reproduces the built-in plugins' handling of pod updates, for `standIn`."""

import msgspec

from webhook.admission.decision import AddOperation, Decision
from webhook.api.pod import Pod
from webhook.api.review import AdmissionRequest

_decode_old_pod = msgspec.json.Decoder(Pod | None).decode


def restore_priority_fields(request: AdmissionRequest[Pod]) -> Decision:
    """Copy `priority` and `preemptionPolicy` from the stored pod if the update omits them, as the Priority plugin does.

    Both are immutable, so a client that replaces a pod with its original manifest would otherwise get a 422.
    """
    if (old_pod := _decode_old_pod(request.old_object)) is None:
        return Decision()
    old_spec, spec = old_pod.spec, request.object.spec
    fields = (
        ("/spec/priority", old_spec.priority, spec.priority),
        ("/spec/preemptionPolicy", old_spec.preemption_policy, spec.preemption_policy),
    )
    return Decision(patch=[AddOperation(path, old) for path, old, new in fields if new is None and old is not None])


def is_terminating(request: AdmissionRequest[Pod]) -> bool:
    """Return whether the stored pod is being deleted, in which case LimitRanger ignores a resize."""
    old_pod = _decode_old_pod(request.old_object)
    return old_pod is not None and old_pod.metadata.deletion_timestamp is not None
