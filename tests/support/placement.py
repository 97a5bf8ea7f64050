"""Builders of workloads and node indexes for the tests of `webhook.placement`."""

from msgspec.structs import replace

from tests.support.admission import NAMESPACE, build_snapshot, transform_for_cache
from webhook.api.meta import ObjectRef
from webhook.api.pod_templates import build_pod_from_manifest
from webhook.api.selectors import ZONE_LABEL
from webhook.api.store import Store
from webhook.placement.feasibility import Feasibility, UpkeepSettings
from webhook.placement.pod_index import PodIndex
from webhook.placement.workloads import Workload
from webhook.sandbox import builders
from webhook.sandbox.builders import RACK_LABEL


def build_node_index(*names, **overrides):
    """Build an index of the nodes `names`. The name `a12` means zone a, rack a1, host 2.

    `overrides` maps a node name to top-level fields that replace those of its manifest.
    """
    manifests = (
        builders.build_node(name, {ZONE_LABEL: name[0], RACK_LABEL: name[:2]}) | overrides.get(name, {})
        for name in names
    )
    return build_snapshot(*manifests).nodes


def build_workload_on_nodes(*node_names, kind="Deployment", name="web", annotations=None, **spec):
    """Build a workload with one ready pod for each entry of `node_names`."""
    manifest = builders.build_workload(kind, name, NAMESPACE, replicas=len(node_names), **spec)
    manifest["spec"]["template"]["metadata"]["annotations"] = annotations or {}
    pod = transform_for_cache(build_pod_from_manifest(manifest, NAMESPACE))
    revision = pod.template.decode_pod().metadata.labels.get("controller-revision-hash", "")
    manifest["status"] = {"updateRevision": revision}
    record = transform_for_cache(manifest) if kind != "DaemonSet" else None
    replica_sets = [replace(record, ref=pod.owner)] if kind == "Deployment" else []
    pods = [
        replace(pod, name=f"{name}-{index}", node=node, ready=True, pending=None)
        for index, node in enumerate(node_names)
    ]
    return Workload(ObjectRef(kind, NAMESPACE, name), record, replica_sets, pods)


def build_feasibility(workload, nodes, max_skews=None, other_workloads=(), **settings):
    """Return the model of `workload` in a namespace that also has the pods of `other_workloads`."""
    pods = Store()
    for pod in (pod for member in (workload, *other_workloads) for pod in member.pods):
        pods.put((pod.namespace, pod.name), pod)
    upkeep_settings = UpkeepSettings({ZONE_LABEL: 1} if max_skews is None else max_skews, **settings)
    return Feasibility(workload, upkeep_settings, nodes, PodIndex(pods, {}))


def build_affinity(kind, topology_key, **labels):
    """Return pod spec fields with one required term. `kind` is `podAffinity` or `podAntiAffinity`."""
    term = {"topologyKey": topology_key, "labelSelector": {"matchLabels": labels}}
    return {"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}


def build_hard_constraint(topology_key, labels=None, **fields):
    """Return pod spec fields with one `DoNotSchedule` constraint."""
    constraint = {
        "topologyKey": topology_key,
        "maxSkew": 1,
        "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {"matchLabels": labels or {"app": "web"}},
    }
    return {"topologySpreadConstraints": [constraint | fields]}
