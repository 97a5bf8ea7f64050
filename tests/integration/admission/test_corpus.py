"""With the default config, third-party manifests are admitted with no change other than spread constraints."""

import contextlib
import json
import re

from tests.support.wait import wait_until
from tests.support.webhook_cluster import get_applied_annotation
from webhook.api.annotations import APPLIED_ANNOTATION
from webhook.api.decoding import ManifestError
from webhook.api.pod_templates import build_pod_from_manifest, is_pod_or_workload
from webhook.api.selectors import ZONE_LABEL
from webhook.documents.parser import Document, parse_documents
from webhook.sandbox import builders


def load_corpus_pods(corpus, namespace):
    for path in sorted(path for path in corpus.rglob("*") if path.suffix in (".yaml", ".yml", ".json")):
        for document in parse_documents(path.read_text(), str(path)):
            if (
                isinstance(document, Document)
                and isinstance(document.value, dict)
                and is_pod_or_workload(document.value)
            ):
                with contextlib.suppress(ManifestError):
                    yield build_pod_from_manifest(document.value, namespace)


def normalize_pod(pod):
    """Return the labels, annotations and spec of `pod`, without the applied annotation and generated volume names."""
    metadata = {key: pod["metadata"].get(key) or {} for key in ("labels", "annotations")}
    metadata["annotations"].pop(APPLIED_ANNOTATION, None)
    return json.loads(re.sub(r"kube-api-access-\w+", "token", json.dumps(metadata | {"spec": pod["spec"]})))


def list_hard_constraints(constraints):
    return [constraint for constraint in constraints if constraint["whenUnsatisfiable"] == "DoNotSchedule"]


def test_default_config_admits_corpus_and_adds_only_spread(corpus, control_plane, cluster):
    pods = [*load_corpus_pods(corpus, "free"), *load_corpus_pods(corpus, "limited")]
    for target in (control_plane, cluster.control_plane):
        target.api.create(builders.build_node("n1", {ZONE_LABEL: "a"}))
        for namespace in ("free", "limited"):
            target.create_namespace(namespace)
            for account in {pod["spec"].get("serviceAccountName") for pod in pods} - {None}:
                target.api.try_create(builders.build_manifest("ServiceAccount", account, namespace))
        target.api.create(builders.build_limit_range("team", "limited", default={"cpu": "500m"}, max={"memory": "1Gi"}))
        probe = builders.build_pod("probe", "limited")
        wait_until(lambda api=target.api, probe=probe: "limit-ranger" in str(api.create(probe, dry_run=True)))

    admitted_count = spread_count = 0
    for pod in pods:
        baseline_response = control_plane.api.try_create(pod, dry_run=True)
        if not baseline_response.ok:
            continue
        mutated_pod = cluster.api.create(pod, dry_run=True)
        admitted_count += 1
        if get_applied_annotation(mutated_pod):
            spread_count += 1
            assert get_applied_annotation(mutated_pod) in ("spread: spread.levels", "spread: spread.merge")
            constraints = mutated_pod["spec"].pop("topologySpreadConstraints")
            declared = baseline_response.body["spec"].pop("topologySpreadConstraints", [])
            assert list_hard_constraints(constraints) == list_hard_constraints(declared)
            assert len(constraints) >= len(declared)
        assert normalize_pod(mutated_pod) == normalize_pod(baseline_response.body)
    print(f"\n{admitted_count} of {len(pods)} pods are admitted by both, {spread_count} of them with spread added")
    assert spread_count > 50
