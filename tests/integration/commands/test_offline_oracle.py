"""Compares the schema of `check` and the mirror pod rules of `static` with an unmodified API server."""

import json

import pytest

from tests.support.malformed_manifests import VALID_MANIFEST, generate_malformed_manifests
from tests.support.reports import get_finding_ids, run_cli, run_json_report
from tests.support.schema import fetch_schema
from webhook.api.features import NEWEST_MINOR_VERSION
from webhook.api.kinds import build_api_path
from webhook.documents.parser import parse_documents
from webhook.documents.schema import load_schema
from webhook.sandbox import builders
from webhook.sandbox.builders import build_container
from webhook.sandbox.client import ImpersonatedUser

NAME_REF = {"name": "x"}
KEY_REF = NAME_REF | {"key": "k"}
CLAIM_SPEC = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
CEPH_SOURCE = {"monitors": ["m"]}


def build_volume_spec(**source):
    return {"volumes": [{"name": "v", **source}]}


def build_projected_spec(**source):
    return build_volume_spec(projected={"sources": [source]})


def build_container_specs(**fields):
    return [{container_field: [build_container("c", **fields)]} for container_field in ("containers", "initContainers")]


# (spec fields, expected text of the API server's error, or "" if the pod is valid).
# The text keeps a case from passing because it is invalid for another reason.
MIRROR_POD_CASES = [
    *(
        (fields, "")
        for fields in (
            {"serviceAccountName": "", "imagePullSecrets": [], "automountServiceAccountToken": True},
            {"imagePullSecrets": [{}], "schedulingGates": []},
            build_volume_spec(hostPath={"path": "/etc"}),
            build_volume_spec(emptyDir={}),
            build_volume_spec(cephfs=CEPH_SOURCE),
            build_volume_spec(nfs={"server": "s", "path": "/"}),
            build_projected_spec(downwardAPI={}),
            *build_container_specs(env=[{"name": "A", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}]),
        )
    ),
    ({"serviceAccountName": "x"}, "account"),
    ({"serviceAccount": "x"}, "account"),
    (build_projected_spec(serviceAccountToken={"path": "t"}), "account"),
    *(
        (fields, "secret")
        for fields in (
            {"imagePullSecrets": [NAME_REF]},
            *build_container_specs(env=[{"name": "A", "valueFrom": {"secretKeyRef": KEY_REF}}]),
            *build_container_specs(envFrom=[{"secretRef": NAME_REF | {"optional": True}}]),
            build_volume_spec(secret={"secretName": "x"}),
            build_volume_spec(cephfs=CEPH_SOURCE | {"secretRef": NAME_REF}),
            build_volume_spec(azureFile={"secretName": "x", "shareName": "s"}),
            build_projected_spec(secret=NAME_REF),
        )
    ),
    *(
        (fields, "configmap")
        for fields in (
            *build_container_specs(env=[{"name": "A", "valueFrom": {"configMapKeyRef": KEY_REF}}]),
            *build_container_specs(envFrom=[{"configMapRef": NAME_REF}]),
            build_volume_spec(configMap=NAME_REF),
            build_projected_spec(configMap=NAME_REF),
        )
    ),
    (build_volume_spec(persistentVolumeClaim={"claimName": "x"}), "persistentvolumeclaims"),
    (build_volume_spec(ephemeral={"volumeClaimTemplate": {"spec": CLAIM_SPEC}}), "persistentvolumeclaims"),
    (build_volume_spec(csi={"driver": "x.io"}), "csidrivers"),
    (build_volume_spec(glusterfs={"endpoints": "x", "path": "p"}), "endpoints"),
    # With their feature gates disabled, the API server drops these sources and rejects the remaining volume.
    (build_projected_spec(clusterTrustBundle=NAME_REF | {"path": "p"}), "node"),
    (
        build_projected_spec(
            podCertificate={"signerName": "x.io/s", "keyType": "ED25519", "credentialBundlePath": "p"}
        ),
        "node",
    ),
    ({"resourceClaims": [NAME_REF | {"resourceClaimName": "x"}]}, "resourceclaims"),
    ({"ephemeralContainers": [{"name": "debug", "image": "x"}]}, "ephemeralcontainers"),
    ({"schedulingGates": [NAME_REF]}, "schedulinggates"),
    ({"overhead": {"cpu": "1"}}, "overhead"),
]


@pytest.fixture(scope="module")
def api(control_plane, kubernetes):
    if kubernetes > f"1.{NEWEST_MINOR_VERSION}":
        pytest.skip(f"the newest bundled schema is that of Kubernetes 1.{NEWEST_MINOR_VERSION}")
    return control_plane.api


def test_bundled_schema_matches_served_schema(api, kubernetes):
    served_schema, bundled_schema = fetch_schema(api), load_schema(int(kubernetes.removeprefix("1.")))
    assert {name: bundled_schema.get(name) for name in served_schema} == served_schema


def test_check_flags_manifest_if_and_only_if_strict_validation_rejects_it(api, kubernetes):
    (valid_document,) = parse_documents(VALID_MANIFEST, "valid")
    query, rejections = {"dryRun": "All", "fieldValidation": "Strict"}, []
    for text, manifest in [(VALID_MANIFEST, valid_document.value), *generate_malformed_manifests()]:
        response = api.request("POST", build_api_path("Deployment", "default"), manifest, query=query)
        report = run_json_report("check", "-", f"--kubernetes-version={kubernetes}", stdin=text)
        finding_ids = {
            finding_id for section in (report, *report["results"]) for finding_id in get_finding_ids(section)
        }
        # The API server receives the parsed value, which has no duplicate keys.
        is_flagged = bool(finding_ids - {"priority/unknown-class", "input/duplicate-key", "spread/selector-mismatch"})
        # A misspelt or misplaced label is not a schema error.
        if "`selector` does not match" not in response.message:
            assert is_flagged != response.ok, f"{text}\n{response.message}\n{finding_ids}"
            rejections.append(not response.ok)
    print(f"\n{len(rejections)} manifests agree, {sum(rejections)} of them rejected")
    assert 150 < sum(rejections) < len(rejections)


def test_static_flags_field_if_and_only_if_mirror_pod_is_rejected(api, kubernetes, tmp_path):
    if kubernetes < "1.34":
        pytest.skip("`static` applies the mirror pod rules of Kubernetes 1.34 and later")
    node, manifest_file = api.create(builders.build_node("n1")), tmp_path / "pod.json"
    for fields, expected_text in MIRROR_POD_CASES:
        mirror_pod = builders.build_mirror_pod("static", "kube-system", node, **fields)
        response = api.try_create(mirror_pod, dry_run=True, as_user=ImpersonatedUser.from_node("n1"))
        assert (response.ok, expected_text in response.message.lower()) == (not expected_text, True), (
            fields,
            response.message,
        )
        manifest_file.write_text(json.dumps(builders.build_pod("static", "kube-system", **fields)))
        invocation = run_cli("static", manifest_file)
        assert ("static/mirror-refused" in invocation.stdout, invocation.stderr) == (not response.ok, ""), fields
