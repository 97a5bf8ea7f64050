"""Runs admission on plain dictionaries, the way the server does."""

import copy
import json
from dataclasses import dataclass

import jsonpatch
import msgspec

from webhook.admission.decision import Decision
from webhook.admission.pods import mutate_pod, preview_pod, validate_pod
from webhook.admission.snapshot import STATE_KINDS, Snapshot
from webhook.api.decoding import convert_manifest
from webhook.api.defaulting import apply_api_defaults
from webhook.api.meta import ObjectRef
from webhook.cluster import transforms
from webhook.policy.config import Config
from webhook.policy.resolver import PolicyResolver
from webhook.server.decoding import decode_request

NAMESPACE = "shop"
PHASES = {"mutate": mutate_pod, "validate": validate_pod, "preview": preview_pod}


def build_snapshot(*manifests, **fields):
    snapshot = Snapshot(**fields)
    for manifest in manifests:
        kind, metadata = manifest["kind"], manifest["metadata"]
        if kind in STATE_KINDS:
            snapshot.put_object(convert_manifest(copy.deepcopy(manifest), STATE_KINDS[kind]))
        else:
            snapshot.objects[ObjectRef(kind, NAMESPACE, metadata["name"])] = transform_for_cache(manifest)
    return snapshot


def transform_for_cache(manifest):
    """Return the record that an informer would cache for `manifest`."""
    return transforms.decode_and_transform(manifest["kind"], json.dumps(manifest).encode())[1]


def build_resolver(**settings):
    return PolicyResolver(Config.model_validate(settings))


def add_managed_fields(pod):
    """Return a copy of `pod` with API defaults applied, and managedFields that attribute all fields to the client."""
    pod = copy.deepcopy(pod)
    managed_fields = json.loads(bytes(apply_api_defaults(pod).metadata.managed_fields))
    pod["metadata"]["managedFields"] = managed_fields
    return pod


def build_review(manifest, *, user="alice", groups=(), **request):
    group = manifest.get("apiVersion", "v1").rpartition("/")[0]
    request = {
        "uid": "0c9c4b1e",
        "kind": {"group": group, "version": "v1", "kind": manifest.get("kind", "Pod")},
        "namespace": manifest["metadata"].get("namespace", NAMESPACE),
        "operation": "CREATE",
        "userInfo": {"username": user, "groups": list(groups)},
        "object": manifest,
        **request,
    }
    return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request}


@dataclass
class AppliedDecision:
    """A decision, and the pod with the decision's patch applied."""

    decision: Decision
    pod: dict

    @property
    def spec(self):
        return self.pod["spec"]

    @property
    def ids(self):
        return [finding.id for finding in self.decision.findings]

    @property
    def messages(self):
        return [finding.message for finding in self.decision.findings]

    def get_resources(self, container_index=0, group="containers"):
        return self.spec[group][container_index]["resources"]


def run_admission(pod, state=(), config=None, phase="mutate", **request):
    """Run one of `PHASES` on `pod`, and apply the patch with jsonpatch, an independent implementation.

    `state` is a `Snapshot` or a list of manifests. `request` holds the keyword arguments of `build_review`.
    """
    snapshot = state if isinstance(state, Snapshot) else build_snapshot(*state)
    review = decode_request(json.dumps(build_review(pod, **request)).encode())
    encoded_review = msgspec.json.encode(review)
    decision = PHASES[phase](review, snapshot, build_resolver(**(config or {})))
    assert msgspec.json.encode(review) == encoded_review, "admission modified its request"
    return AppliedDecision(decision, jsonpatch.apply_patch(pod, msgspec.to_builtins(decision.patch)))
