"""The zone and region labels that a binding copies to a pod do not describe its workload."""

import pytest

from tests.support.admission import transform_for_cache
from webhook.api.selectors import ZONE_LABEL
from webhook.reports.analysis.spread_owners import SpreadOwner, compute_identifying_keys
from webhook.reports.live.pod_reconstruction import reconstruct_submitted_pod
from webhook.sandbox import builders

REGION_LABEL = "topology.kubernetes.io/region"


def build_bound_pod(zone, client_labels=("app",)):
    labels = {"app": "web", ZONE_LABEL: zone, REGION_LABEL: "eu"}
    pod = builders.build_pod(f"web-{zone}", "shop", labels=labels, nodeName=zone)
    pod["metadata"]["managedFields"] = [
        {"fieldsV1": {"f:metadata": {"f:labels": {f"f:{key}": {} for key in client_labels}}}}
    ]
    return pod


def test_pods_in_different_zones_share_one_template():
    first_record, second_record = (transform_for_cache(build_bound_pod(zone)) for zone in "ab")
    assert first_record.template is second_record.template


@pytest.mark.parametrize("client_labels", [{"app"}, {"app", ZONE_LABEL}])
def test_template_and_reconstructed_pod_have_only_labels_that_client_set(client_labels):
    pod = build_bound_pod("a", client_labels)
    assert transform_for_cache(pod).template.decode_pod().metadata.labels.keys() == client_labels
    assert reconstruct_submitted_pod(pod)["metadata"]["labels"].keys() == client_labels


def test_binding_label_is_not_proposed_to_identify_owner():
    owner = SpreadOwner("Database.example.com", "shop", "eu", {REGION_LABEL: "eu", ZONE_LABEL: "eu-a", "db": "main"})
    assert compute_identifying_keys([owner], [owner]) == {"Database.example.com": ("db",)}
