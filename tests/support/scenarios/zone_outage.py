"""A zone outage on a generated cluster, for comparing the estimate of `topology` with the real scheduler."""

import json
import random
import subprocess
import time
from collections.abc import Iterator
from typing import NamedTuple

from webhook.api.meta import Manifest
from webhook.api.selectors import ZONE_LABEL
from webhook.sandbox import builders
from webhook.sandbox.client import SandboxClient
from webhook.sandbox.control_plane import ControlPlane
from webhook.sandbox.processes import wait_for
from webhook.sandbox.server import PODWRIGHT_COMMAND

POOL_LABEL = "example.com/pool"
# No pod tolerates this taint, so eviction is immediate. Eviction from an unreachable node would take five minutes.
OUTAGE_TAINT = {"key": "example.com/lost", "effect": "NoExecute"}


class ClusterProfile(NamedTuple):
    """The parameters of a generated cluster."""

    seed: int
    zone_count: int
    node_count: int
    # The share of the CPUs that pods request.
    cpu_utilization: float
    # The shares of nodes in a tainted pool, and of workloads with a zonal volume.
    tainted_node_share: float = 0
    zonal_volume_share: float = 0
    # The maximum memory request in GiB per requested CPU. Nodes have 4 GiB per CPU.
    max_gib_per_cpu: int = 4
    # The possible CPU requests. The more they differ, the more the result depends on the scheduling order.
    millicore_choices: tuple[int, ...] = (100, 250, 250, 500, 500, 1000)


class OutageTrial(NamedTuple):
    pod_count: int
    displaced_count: int
    # The `withoutRoom` field of `topology`.
    estimated_pending_count: int
    # The pods that became unschedulable because of the outage.
    pending_count: int


def run_trial(control_plane: ControlPlane, profile: ClusterProfile, namespace: str) -> OutageTrial:
    """Populate `control_plane`, which must have no nodes, run `topology`, and then evict every pod from `zone-0`."""
    api, manifests = control_plane.api, list(_generate_manifests(profile, namespace))
    for manifest in manifests:
        api.create(manifest)
    pod_count = sum(manifest["spec"]["replicas"] for manifest in manifests if manifest["kind"] == "Deployment")
    initial_pending_count = _count_unschedulable_pods(api, namespace, pod_count, set())

    command = [*PODWRIGHT_COMMAND, "topology", "-A", "-o", "json", f"--kubeconfig={control_plane.kubeconfig}"]
    outages = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["outages"]
    (outage,) = (outage for outage in outages if outage["domain"] == "zone-0")
    failed_nodes = {node["metadata"]["name"] for node in api.list_objects("Node", labelSelector=f"{ZONE_LABEL}=zone-0")}
    # Cordon all nodes first. Otherwise the first evicted pods would move to nodes that are about to be tainted.
    for spec_patch in ({"unschedulable": True}, {"taints": [OUTAGE_TAINT]}):
        for name in random.sample(sorted(failed_nodes), len(failed_nodes)):  # Random order, as in a real outage.
            api.patch("Node", name, "", {"spec": spec_patch}).require_body()
    pending_count = _count_unschedulable_pods(api, namespace, pod_count, failed_nodes) - initial_pending_count
    return OutageTrial(pod_count, outage["displaced"], outage["withoutRoom"], pending_count)


def _count_unschedulable_pods(api: SandboxClient, namespace: str, pod_count: int, failed_nodes: set[str]) -> int:
    """Wait until all `pod_count` pods are unschedulable or bound outside `failed_nodes`, and count the former."""

    def is_scheduling_finished(pod: Manifest) -> bool:
        if "nodeName" in pod["spec"]:
            return pod["spec"]["nodeName"] not in failed_nodes
        # A pod is also Unschedulable for a short time while its PersistentVolumeClaim is unbound.
        return any(
            condition.get("reason") == "Unschedulable" and "unbound" not in condition["message"]
            for condition in pod["status"].get("conditions", ())
        )

    def list_pods_if_finished() -> list[Manifest] | None:
        time.sleep(pod_count / 500)  # Each list request competes with the scheduler for CPU.
        pods = api.list_objects("Pod", namespace)
        return pods if len(pods) == pod_count and all(map(is_scheduling_finished, pods)) else None

    return sum("nodeName" not in pod["spec"] for pod in wait_for("the scheduler", list_pods_if_finished, 600))


def _generate_manifests(profile: ClusterProfile, namespace: str) -> Iterator[Manifest]:
    rng = random.Random(profile.seed)
    millicores_by_pool = {"general": 0, "special": 0}
    for index in range(profile.node_count):
        pool = "special" if index < profile.tainted_node_share * profile.node_count else "general"
        cpu_count = rng.choice((4, 8, 16))
        millicores_by_pool[pool] += 1000 * cpu_count
        taints = [{"key": POOL_LABEL, "effect": "NoSchedule"}] if pool == "special" else []
        labels = {ZONE_LABEL: f"zone-{index % profile.zone_count}", POOL_LABEL: pool}
        yield builders.build_node(
            f"node-{index}", labels, cpu=str(cpu_count), memory=f"{4 * cpu_count}Gi", taints=taints
        )
    for pool, pool_millicores in millicores_by_pool.items():
        remaining_millicores = profile.cpu_utilization * pool_millicores
        while remaining_millicores > 0:
            name, millicores = f"{pool}-{int(remaining_millicores)}", rng.choice(profile.millicore_choices)
            requests = {"cpu": f"{millicores}m", "memory": f"{millicores * rng.randint(1, profile.max_gib_per_cpu)}Mi"}
            spec: Manifest = {"replicas": rng.randint(2, 12)}
            if pool == "special":
                spec |= {"nodeSelector": {POOL_LABEL: pool}, "tolerations": [{"key": POOL_LABEL, "operator": "Exists"}]}
            if rng.random() < profile.zonal_volume_share:
                yield from build_zonal_volume(name, namespace, f"zone-{rng.randrange(profile.zone_count)}")
                spec |= {"replicas": 1, "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]}
            remaining_millicores -= millicores * spec["replicas"]
            container = builders.build_container(requests=requests)
            yield builders.build_workload("Deployment", name, namespace, container, **spec)


def build_zonal_volume(name: str, namespace: str, zone: str) -> list[Manifest]:
    """Return a PersistentVolume in `zone` and the PersistentVolumeClaim `name` that binds to it."""
    size, common_spec = {"storage": "1Gi"}, {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
    terms = [{"matchExpressions": [{"key": ZONE_LABEL, "operator": "In", "values": [zone]}]}]
    volume_spec = {
        "capacity": size,
        "local": {"path": "/data"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": terms}},
    }
    claim_spec = {"resources": {"requests": size}, "volumeName": f"{namespace}-{name}"}
    return [
        builders.build_manifest("PersistentVolume", f"{namespace}-{name}", spec=common_spec | volume_spec),
        builders.build_manifest("PersistentVolumeClaim", name, namespace, spec=common_spec | claim_spec),
    ]
