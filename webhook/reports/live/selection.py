"""Restricts a report to the workloads that the user names or selects by label."""

from collections.abc import Sequence
from typing import NamedTuple

from webhook.api.meta import Labels, Manifest, ObjectRef
from webhook.api.selectors import matches_label_selector
from webhook.errors import PodwrightError
from webhook.formatting import quote_text
from webhook.reports.live.workloads import LiveWorkload, WorkloadCollector


class WorkloadSelection(NamedTuple):
    # Without namespaces. Either all have a name or none has, in which case each stands for its kind.
    refs: Sequence[ObjectRef] = ()
    label_selector: Manifest | None = None


ALL_WORKLOADS = WorkloadSelection()


def apply_selection(collector: WorkloadCollector, selection: WorkloadSelection) -> None:
    """Restrict `collector` to `selection`. Raise `PodwrightError` if it is empty, which would look like success."""
    refs, selector = selection
    if not (refs or selector):
        return
    namespace = collector.reader.namespaces[0] if collector.reader.namespaces else ""
    if refs and refs[0].name:
        workloads = [_find_named_workload(collector, ref._replace(namespace=namespace)) for ref in refs]
    else:
        kinds = {ref.kind for ref in refs}
        workloads = [
            workload
            for workload in collector.workloads
            if (not kinds or workload.kind in kinds or ("Pod" in kinds and workload.replicas))
            and (not selector or matches_label_selector(selector, _get_labels(workload)))
        ]
    if not workloads:
        subject = " or ".join(ref.kind for ref in refs) or "workload"
        scope = f" in namespace {quote_text(namespace)}" if namespace else ""
        raise PodwrightError(f"there is no {subject}{scope}{' that matches the selector' if selector else ''}")
    collector.select_workloads(workloads)


def _find_named_workload(collector: WorkloadCollector, ref: ObjectRef) -> LiveWorkload:
    pod = collector.pods.get(ref.namespace, ref.name) if ref.kind == "Pod" else None
    if workload := collector.find_workload(pod.owner if pod else ref):
        return workload
    raise PodwrightError(
        f"there is no active {ref.kind} {quote_text(ref.name)} in namespace {quote_text(ref.namespace)}"
    )


def _get_labels(workload: LiveWorkload) -> Labels:
    """Return the labels that all of the workload's pods have, overlaid with those of the workload object."""
    pod_labels = (
        workload.shared_labels if workload.replicas else workload.build_next_pod()["metadata"].get("labels", {})
    )
    own_labels = workload.manifest["metadata"].get("labels", {}) if workload.source.kind == workload.kind else {}
    return {**pod_labels, **own_labels}
