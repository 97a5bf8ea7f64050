"""Detects invalid pods. The rules skip them, so that the API server, which validates later, reports the error."""

from webhook.admission.decision import DeniedBy, Finding
from webhook.api.pod import PodSpec
from webhook.api.quantity import QuantityError, parse_millis
from webhook.formatting import quote_text


def find_spec_error(spec: PodSpec) -> Finding | None:
    """Return the first error in `spec` that prevents the rules from running, or None."""
    if not spec.containers:
        return _build_invalid_pod_finding("the pod has no containers; add one", "/spec/containers")
    container_names = set()
    quantities: list[str] = [*spec.overhead.values()] if spec.overhead else []
    if spec.resources:
        quantities += [*spec.resources.requests.values(), *spec.resources.limits.values()]
    for container in spec.list_all_containers():
        if container.name in container_names:
            return _build_invalid_pod_finding(
                f"two containers are named {quote_text(container.name)}; rename one", "/spec/containers"
            )
        container_names.add(container.name)
        quantities += container.resources.requests.values()
        quantities += container.resources.limits.values()
    try:
        if quantities and min(map(parse_millis, quantities)) < 0:
            return _build_invalid_pod_finding(
                f"the quantity {min(quantities, key=parse_millis)} is negative; make it 0 or more", "/spec"
            )
    except QuantityError as error:
        # The API server accepts quantities of any length. Admitting one unvalidated would bypass the LimitRanges.
        return Finding("pod/unreadable", DeniedBy.PLUGIN, str(error), "/spec")
    return None


def _build_invalid_pod_finding(message: str, path: str) -> Finding:
    return Finding("pod/invalid", DeniedBy.API, message, path)
