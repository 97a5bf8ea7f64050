"""Reconstruction removes the values that were added to fields which the client owns in part."""

from webhook.api.annotations import APPLIED_ANNOTATION
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.reports.live.pod_reconstruction import reconstruct_submitted_pod
from webhook.sandbox import builders

PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def reconstruct_spec(client_fields, applied="", **spec):
    pod = builders.build_pod("pod", "shop", **spec)
    pod["metadata"] |= {
        "annotations": {APPLIED_ANNOTATION: applied},
        "managedFields": [{"fieldsV1": {"f:spec": client_fields}}],
    }
    return reconstruct_submitted_pod(pod)["spec"]


def test_reconstruction_drops_pod_level_values_that_server_derived():
    client_fields = {"f:resources": {"f:requests": {"f:cpu": {}}}}
    resources = {"requests": {"cpu": "1", "memory": "128Mi"}, "limits": {"memory": "128Mi"}}
    assert reconstruct_spec(client_fields, resources=resources)["resources"] == {"requests": {"cpu": "1"}}


def test_reconstruction_drops_appended_spread_constraint():
    declared, appended = (
        {"topologyKey": key, "whenUnsatisfiable": "ScheduleAnyway", "maxSkew": 1}
        for key in (HOSTNAME_LABEL, ZONE_LABEL)
    )
    constraint_key = f'k:{{"topologyKey":"{HOSTNAME_LABEL}","whenUnsatisfiable":"ScheduleAnyway"}}'
    spec = reconstruct_spec(
        {"f:topologySpreadConstraints": {constraint_key: {}}},
        "spread: spread.levels",
        topologySpreadConstraints=[declared, appended],
    )
    assert spec["topologySpreadConstraints"] == [declared]


def test_reconstruction_drops_appended_node_preference():
    declared, appended = ({"weight": weight, "preference": {}} for weight in (1, 100))
    affinity = {"nodeAffinity": {PREFERRED: [declared, appended]}}
    spec = reconstruct_spec({"f:affinity": {}}, "steer: spread.levels", affinity=affinity)
    assert spec["affinity"] == {"nodeAffinity": {PREFERRED: [declared]}}
