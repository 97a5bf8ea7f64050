"""Analysis of `spread.owners`: the label keys to propose for an owner kind, and the entries that match no pod."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from webhook.admission.decision import DeniedBy, Finding
from webhook.admission.snapshot import Snapshot
from webhook.api.binding_labels import BINDING_LABELS
from webhook.api.decoding import convert_manifest
from webhook.api.meta import Labels, Manifest, OwnerReference, PartialStruct, find_controller_reference
from webhook.documents.suggestions import find_closest_name
from webhook.policy.resolver import PolicyResolver

# A rollout changes these labels, so a selector with them would not match both old and new pods.
_UNSTABLE_LABEL_PATTERN = re.compile("hash|revision|version|generation|chart", re.IGNORECASE)


class SpreadOwner(NamedTuple):
    # In the form that `spread.owners` uses, such as `Cluster.postgresql.cnpg.io`.
    kind: str
    namespace: str
    name: str
    # The labels that all of its pods have, with equal values.
    labels: Labels


class OwnershipMetadata(PartialStruct):
    namespace: str = ""
    labels: Labels = {}
    owner_references: tuple[OwnerReference, ...] = ()


def find_unused_owners(pods: Iterable[Manifest], snapshot: Snapshot, resolver: PolicyResolver) -> list[Finding]:
    """Return a warning for each `spread.owners` entry that matches no pod, such as a misspelt kind.

    `pods` must contain one pod of every workload in the cluster.
    """
    configured_kinds = {
        policy.get_config_path("spread.owners"): policy.spread_owners for policy in resolver.all_policies
    }
    if not any(configured_kinds.values()):
        return []
    actual_kinds: dict[str, set[str]] = defaultdict(set)
    for metadata in (convert_manifest(pod["metadata"], OwnershipMetadata) for pod in pods):
        policy = resolver.get_pod_policy(metadata.namespace, snapshot.namespaces, metadata.labels)
        if not policy.exempt and (owner := find_controller_reference(metadata.owner_references)):
            actual_kinds[policy.get_config_path("spread.owners")] |= {owner.kind, f"{owner.kind}.{owner.group}"}
    return [
        _build_unused_owner_finding(config_path, kind, actual_kinds[config_path])
        for config_path, kinds in configured_kinds.items()
        for kind in kinds
        if kind not in actual_kinds[config_path]
    ]


def _build_unused_owner_finding(config_path: str, kind: str, actual_kinds: set[str]) -> Finding:
    message = f"{config_path} lists {kind}, but no pod that it covers has a controller of that kind"
    if closest_kind := find_closest_name(kind, tuple(sorted(actual_kinds))):
        remediation = f"change it to {closest_kind}, which some have"
    else:
        remediation = "use the kind in the pods' ownerReferences, or remove the entry"
    return Finding("spread/owner-unused", DeniedBy.NONE, message, remediation=remediation)


def compute_identifying_keys(
    target_owners: Iterable[SpreadOwner], all_owners: Iterable[SpreadOwner]
) -> dict[str, tuple[str, ...]]:
    """Return, for each kind in `target_owners`, label keys that select the pods of exactly one owner.

    The tuple is empty if no keys distinguish the owners of that kind. For example, Database `a` with the labels
    `db=a, role=main` beside a Pooler with `db=a, role=pool` gives `("db", "role")`: `db` alone matches 1 other owner.
    """
    owners_by_kind: dict[str, list[SpreadOwner]] = defaultdict(list)
    for owner in target_owners:
        owners_by_kind[owner.kind].append(owner)
    owners_by_label_key: dict[str, list[SpreadOwner]] = defaultdict(list)
    for owner in all_owners if owners_by_kind else ():
        for key in owner.labels:
            owners_by_label_key[key].append(owner)
    return {kind: _select_label_keys(owners, owners_by_label_key) for kind, owners in owners_by_kind.items()}


def _select_label_keys(owners: list[SpreadOwner], owners_by_label_key: dict[str, list[SpreadOwner]]) -> tuple[str, ...]:
    shared_keys = set(owners[0].labels).intersection(*(owner.labels for owner in owners))
    candidates = sorted(
        # A pod gets its BINDING_LABELS only after admission.
        (key for key in shared_keys - BINDING_LABELS if not _UNSTABLE_LABEL_PATTERN.search(key)),
        key=lambda key: _rank_label_key(key, owners),
    )
    if not candidates:
        return ()
    # The first key identifies the owner. Each further key must exclude foreign pods, such as its connection pool's.
    keys: tuple[str, ...] = (candidates[0],)
    candidate_owners = owners_by_label_key[keys[0]]
    match_count = _count_foreign_matches(keys, owners, candidate_owners)
    for key in candidates[1:]:
        if match_count and (new_count := _count_foreign_matches((*keys, key), owners, candidate_owners)) < match_count:
            keys, match_count = (*keys, key), new_count
    return () if _count_foreign_matches(keys, owners, owners) else keys


def _rank_label_key(key: str, owners: list[SpreadOwner]) -> tuple[int, int, bool, str]:
    """Return a sort key that prefers values equal to the owner's name, then substrings, then the operator's prefix."""
    equal_count = sum(owner.labels[key] == owner.name for owner in owners)
    substring_count = sum(
        bool(value := owner.labels[key]) and (value in owner.name or owner.name in value) for owner in owners
    )
    prefix, slash, _ = key.partition("/")
    return -equal_count, -substring_count, not (slash and owners[0].kind.endswith(prefix)), key


def _count_foreign_matches(keys: Sequence[str], owners: list[SpreadOwner], candidate_owners: list[SpreadOwner]) -> int:
    """Count the other workloads that the selectors of `owners` match. `candidate_owners` includes `owners`."""

    def build_selector(owner: SpreadOwner) -> tuple[str | None, ...]:
        return owner.namespace, *map(owner.labels.get, keys)

    owner_counts = Counter(map(build_selector, candidate_owners))
    return sum(owner_counts[build_selector(owner)] - 1 for owner in owners)
