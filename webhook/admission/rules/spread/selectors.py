"""Determines which owners' pods are spread, and builds and compares the label selectors of their constraints."""

from webhook.admission.context import AdmissionContext
from webhook.admission.decision import SkipReason
from webhook.api.annotations import MOVING_LABEL
from webhook.api.meta import Manifest, OwnerReference
from webhook.api.selectors import matches_label_selector
from webhook.formatting import format_list
from webhook.placement.records import REVISION_LABELS, WorkloadRecord

# Redundant next to a revision hash, but they show a reader which workload the selector matches.
_IDENTITY_LABELS = ("app", "app.kubernetes.io/name", "app.kubernetes.io/instance")
_BUILTIN_OWNER_KINDS = frozenset(
    (("apps/v1", "ReplicaSet"), ("apps/v1", "StatefulSet"), ("v1", "ReplicationController"))
)


def find_owner_skip_reason(context: AdmissionContext) -> SkipReason | None:
    """Return why the pod's owner prevents spreading, or None."""
    owner = context.pod.get_controller()
    if owner is None:
        return SkipReason("it has no controller")
    if (owner.api_version, owner.kind) in _BUILTIN_OWNER_KINDS:
        return None
    if (keys := find_owner_label_keys(context.policy.spread_owners, owner)) is None:
        return SkipReason("spread.owners does not list its kind")
    if missing_keys := [key for key in keys if key not in context.pod.metadata.labels]:
        return SkipReason(
            f"its pods do not have the label {format_list(missing_keys)} that spread.owners gives for their kind",
            "change that entry",
        )
    return None


def find_owner_label_keys(owners: dict[str, list[str]], owner: OwnerReference) -> list[str] | None:
    """Return the `spread.owners` entry for `owner`, or None. A group-qualified entry takes precedence."""
    return owners.get(f"{owner.kind}.{owner.group}") or owners.get(owner.kind) if owners else None


def build_workload_selector(context: AdmissionContext) -> Manifest | None:
    """Return the label selector for the pod's workload, or None if its owner is unavailable.

    A selector guessed from the pod's labels would not match siblings whose labels differ.
    """
    labels, owner = context.pod.metadata.labels, context.pod.get_controller()
    if owner is None:
        return None
    keys = find_owner_label_keys(context.policy.spread_owners, owner)
    if keys and all(key in labels for key in keys):
        return {"matchLabels": {key: labels[key] for key in keys}}
    if owner.kind == "ReplicaSet":
        for revision_key in REVISION_LABELS:
            if revision_key in labels:
                return {"matchLabels": {key: labels[key] for key in (*_IDENTITY_LABELS, revision_key) if key in labels}}
    record: WorkloadRecord | None = context.find_object(owner.kind, owner.name)
    if record and record.selector and any(record.selector.values()) and matches_label_selector(record.selector, labels):
        return record.selector
    # The owner is not cached, or the record belongs to an earlier owner with the same name.
    context.decision.missing_refs.add(owner.to_object_ref(context.request.namespace))
    return None


def build_revision_selector(context: AdmissionContext) -> Manifest | None:
    """Return the workload's selector with the pod's revision hash, which a `spread.owners` entry may omit."""
    selector = build_workload_selector(context)
    return selector and add_revision(context, selector)


def find_owner_record(context: AdmissionContext) -> WorkloadRecord | None:
    """Return the pod's controller, or None if it is unavailable or not of a built-in kind.

    A ReplicaSet with a revision hash is not watched, so the server reads it, and reuses the result for a few seconds.
    """
    owner = context.pod.get_controller()
    if owner is None or (owner.api_version, owner.kind) not in _BUILTIN_OWNER_KINDS:
        return None
    record: WorkloadRecord | None = context.find_object(owner.kind, owner.name)
    return record


def find_revision_label(context: AdmissionContext) -> tuple[str, str] | None:
    """Return the key and value of the revision hash label of a Deployment's or Rollout's pod, or None."""
    labels, owner = context.pod.metadata.labels, context.pod.get_controller()
    for key in REVISION_LABELS if owner and owner.kind == "ReplicaSet" else ():
        if key in labels:
            return key, labels[key]
    return None


def has_revision(context: AdmissionContext, selector: Manifest) -> bool:
    match_labels = selector.get("matchLabels")
    return isinstance(match_labels, dict) and find_revision_label(context) in list(match_labels.items())


def add_revision(context: AdmissionContext, selector: Manifest) -> Manifest:
    label = find_revision_label(context)
    return selector | {"matchLabels": selector.get("matchLabels", {}) | dict([label])} if label else selector


def remove_revision(context: AdmissionContext, selector: Manifest) -> Manifest:
    """Undo `add_revision`. A selector that has nothing but the revision hash was not scoped, and is unchanged."""
    label = find_revision_label(context)
    labels = dict(item for item in selector["matchLabels"].items() if item != label)
    return {key: value for key, value in (selector | {"matchLabels": labels}).items() if value} or selector


def matches_all_revisions(context: AdmissionContext, constraint: Manifest) -> bool:
    """Return True if the pod has a revision hash, and `constraint` selects it regardless of that hash.

    A webhook sees `matchLabelKeys` unmerged in every version. From 1.34 the API server merges it afterwards.
    """
    selector, label_keys = constraint.get("labelSelector"), constraint.get("matchLabelKeys", [])
    if not find_revision_label(context) or not isinstance(label_keys, list):
        return False
    # The scheduler counts no pod for an empty selector.
    if not selector or not matches_label_selector(selector, context.pod.metadata.labels):
        return False
    keys = [*selector.get("matchLabels", ()), *(item["key"] for item in selector.get("matchExpressions", ()))]
    return bool(keys) and not any(key in REVISION_LABELS for key in (*keys, *label_keys))


def selects_only_own_workload(context: AdmissionContext, selector: Manifest) -> bool:
    """Return True if every pod that `selector` matches also matches the selector of this pod's Deployment.

    `selector` must match the pod. It is then sufficient that it allows one value of each label in that selector.
    """
    fixed_keys = {*selector.get("matchLabels", ())}
    fixed_keys.update(
        item["key"]
        for item in selector.get("matchExpressions", ())
        if item["operator"] == "In" and len(item["values"]) == 1
    )
    # The Deployment can select only labels that its pods have, so this case needs no read.
    if fixed_keys >= context.pod.metadata.labels.keys() - {*REVISION_LABELS, MOVING_LABEL}:
        return True
    replica_set = find_owner_record(context)
    return replica_set is not None and bool(replica_set.selector_keys) and fixed_keys >= replica_set.selector_keys
