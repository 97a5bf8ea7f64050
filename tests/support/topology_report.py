"""Builds a topology report from manifests, without a cluster."""

import asyncio
import json

from tests.support.admission import build_resolver, build_snapshot
from webhook.api.pod import NodeSelectorRequirement, NodeSelectorTerm
from webhook.api.selectors import ZONE_LABEL
from webhook.reports.live.reader import ClusterReader
from webhook.reports.live.workloads import WorkloadCollector, assign_identifying_keys
from webhook.reports.topology.report import build_topology_report
from webhook.sandbox import builders

OPERATOR_KIND = "Database"


def build_zone_nodes(names="abc", **options):
    """Return a node for each of `names`, in the zone of its first letter."""
    return [builders.build_node(name, {ZONE_LABEL: name[0]}, **options) for name in names]


def build_running_workload(
    nodes,
    name="web",
    kind="Deployment",
    namespace="shop",
    cpu="1",
    unready_count=0,
    with_claims=False,
    annotations=None,
    **spec,
):
    """Return the manifests of a workload with one pod on each of `nodes`.

    The first `unready_count` pods are not ready. If `with_claims` is set, each pod has a volume in its node's zone.
    The pods of the kind `OPERATOR_KIND` have no owner among the manifests.
    """
    container = builders.build_container(requests={"cpu": cpu})
    kinds = {"Deployment": ["Deployment", "ReplicaSet"], OPERATOR_KIND: []}.get(kind, [kind])
    owner, manifests = None, []
    for owner_kind in kinds:
        manifest = builders.build_workload(owner_kind, name, namespace, container, replicas=len(nodes), **spec)
        manifest["spec"]["template"]["metadata"]["annotations"] = annotations or {}
        manifests.append(owner := _set_owner(owner, manifest) if owner else manifest)
    owner = owner or {"apiVersion": "example.com/v1", "kind": kind, "metadata": {"namespace": namespace, "name": name}}
    for index, node in enumerate(nodes):
        volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": f"{node[:1]}-{name}-{index}"}}] * with_claims
        pod = _set_owner(
            owner, builders.build_pod(f"{name}-{index}", namespace, container, nodeName=node, volumes=volumes, **spec)
        )
        pod["metadata"] |= {"labels": {"app": name}, "annotations": annotations or {}}
        pod["metadata"]["managedFields"] = [{"fieldsV1": {"f:spec": {f"f:{key}": {} for key in spec}}}]
        pod["status"] = {"conditions": [{"type": "Ready", "status": str(index >= unready_count)}]}
        manifests.append(pod)
    return manifests


def build_collector(*workloads):
    collector = WorkloadCollector(ClusterReader(None, None))
    for manifest in (manifest for workload in workloads for manifest in workload):
        manifest["metadata"]["uid"] = _format_uid(manifest)
        collector.add_object(manifest["kind"], json.dumps(manifest).encode())
    assign_identifying_keys(collector.workloads)
    for pod in collector.pods:
        collector.budgets[pod.namespace] = []
        for claim in pod.volume_claims:
            collector.volumes[pod.namespace][claim] = [
                NodeSelectorTerm((NodeSelectorRequirement(ZONE_LABEL, "In", (claim[0],)),))
            ]
    return collector


def compute_topology(nodes, *workloads, topology_keys=(), **settings):
    """Return the report for `nodes` and `workloads` under the config `settings`."""
    collector = build_collector(*workloads)
    return asyncio.run(
        build_topology_report(collector, build_snapshot(*nodes), build_resolver(**settings), topology_keys)
    )


def _format_uid(manifest):
    return f"{manifest['kind']}/{manifest['metadata']['namespace']}/{manifest['metadata']['name']}"


def _set_owner(owner, manifest):
    reference = {key: owner[key] for key in ("apiVersion", "kind")} | {
        "name": owner["metadata"]["name"],
        "controller": True,
    }
    manifest["metadata"]["ownerReferences"] = [reference | {"uid": _format_uid(owner)}]
    return manifest
