"""Pools of fake nodes with zonal volumes, for tests and benchmarks that use the real scheduler."""

import time
from collections import Counter, defaultdict
from typing import NamedTuple

from tests.support.wait import wait_until
from tests.support.webhook_cluster import generate_name, grant_config_permissions
from webhook.api.kinds import build_api_path
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.sandbox import builders
from webhook.sandbox.builders import build_container

SMALL_CONTAINER = build_container(requests={"cpu": "100m", "memory": "128Mi"})
# Records the zone of every node, including nodes without the topology label that the scheduler reads.
ACTUAL_ZONE_LABEL = "example.com/true-zone"
# `wait_for_scheduling` accepts unschedulable pods as final after no pod has changed for this long.
_UNSCHEDULABLE_TIMEOUT_SECONDS = 15


class NodeTemplate(NamedTuple):
    zone: str
    cpu: int = 8
    utilization: float = 0
    labelled: bool = True


def build_uniform_nodes(count):
    return [NodeTemplate("abc"[index % 3]) for index in range(count)]


def generate_mixed_nodes(count, rng):
    return [NodeTemplate("abc"[index % 3], rng.choice([4, 8, 16, 32]), rng.uniform(0, 0.6)) for index in range(count)]


def configure_with_rbac(cluster, **settings):
    """Grant the RBAC permissions that `settings` require, and load them. `baseline-*` namespaces are exempt."""
    grant_config_permissions(cluster.control_plane, settings)
    cluster.configure(exemptNamespaces=["baseline-*"], **settings)


def add_node(api, name, labels, cpu, utilization, **spec):
    """Create a node with `cpu` cores, and a pod on it that requests the fraction `utilization` of its resources."""
    api.create(builders.build_node(name, labels, cpu=str(cpu), memory=f"{4 * cpu}Gi", **spec))
    if utilization:
        container = build_container(
            requests={"cpu": f"{cpu * utilization:.2f}", "memory": f"{int(4096 * cpu * utilization)}Mi"}
        )
        api.create(builders.build_pod(f"load-{name}", "default", container, nodeName=name))


def wait_until_node_cached(cluster, node):
    """Wait until Podwright has cached `node`, which it shows by warning about a pod that is too large for it."""
    probe = builders.build_pod(
        "probe", "default", build_container(requests={"cpu": "999"}), nodeSelector={HOSTNAME_LABEL: node}
    )
    wait_until(lambda: cluster.api.try_create(probe, dry_run=True).warnings)


class SandboxNodePool:
    """A group of nodes with its own namespace and StorageClass, both named `name`."""

    def __init__(self, control_plane, node_templates, prefix="enabled", topology_key=ZONE_LABEL):
        """Create the namespace and the nodes. `topology_key` is the zone label that the scheduler reads."""
        self.api, self.name = control_plane.api, control_plane.create_namespace(generate_name(prefix))
        self.nodes = {f"{self.name}-{index}": template for index, template in enumerate(node_templates)}
        for name, template in self.nodes.items():
            labels = {"pool": self.name, ACTUAL_ZONE_LABEL: template.zone}
            if template.labelled:
                labels[topology_key] = template.zone
            add_node(self.api, name, labels, template.cpu, template.utilization)
        # By workload name: the expected replica count, and the labels that every replica must have.
        self._expected_workloads = {}

    @classmethod
    def from_cluster(cls, cluster, node_templates, prefix="enabled"):
        """Create a pool in `cluster`, and wait until Podwright has cached its nodes."""
        pool = cls(cluster.control_plane, node_templates, prefix)
        wait_until_node_cached(cluster, list(pool.nodes)[-1])
        return pool

    def add_storage_class(self, **fields):
        defaults = {"provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": "WaitForFirstConsumer"}
        self.api.create(builders.build_manifest("StorageClass", self.name, **defaults | fields))

    def add_volumes(self, zones, **fields):
        """Create one PersistentVolume for each item of `zones`, as a provisioner would."""
        for zone in zones:
            terms = [{"matchExpressions": [{"key": ACTUAL_ZONE_LABEL, "operator": "In", "values": [zone]}]}]
            spec = {
                "capacity": {"storage": "1Gi"},
                "accessModes": ["ReadWriteOnce"],
                "storageClassName": self.name,
                "local": {"path": "/mnt/disk"},
                "nodeAffinity": {"required": {"nodeSelectorTerms": terms}},
            }
            self.api.create(builders.build_manifest("PersistentVolume", generate_name("volume"), spec=spec | fields))

    def build_claim(self, name, **fields):
        spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
        spec |= {"storageClassName": self.name} | fields
        return builders.build_manifest("PersistentVolumeClaim", name, self.name, spec=spec)

    def apply_workload(self, kind, name, replicas, labels=None, claims=(), **spec):
        """Create or update a workload. `claims` are the `volumeClaimTemplates` of a StatefulSet."""
        spec |= {"nodeSelector": {"pool": self.name}, "terminationGracePeriodSeconds": 0}
        workload = builders.build_workload(
            kind, name, self.name, SMALL_CONTAINER, replicas=replicas, labels=labels, **spec
        )
        workload["spec"] |= {"volumeClaimTemplates": claims} if claims else {}
        self.api.apply(workload)
        self.expect_replicas(name, replicas, labels if kind in ("Deployment", "StatefulSet") else None)

    def expect_replicas(self, name, replicas, labels=None):
        self._expected_workloads[name] = replicas, labels or {}

    def delete_pods(self, name):
        self.api.request(
            "DELETE", build_api_path("Pod", self.name), query={"labelSelector": f"app={name}"}
        ).require_body()

    def wait_for_scheduling(self):
        """Wait until each workload is fully scheduled or blocked by an unschedulable pod. Return pods by workload."""
        previous_pods, last_change_time = None, time.monotonic()

        def list_pods_if_finished():
            nonlocal previous_pods, last_change_time
            time.sleep(0.4)
            pods_by_workload = defaultdict(list)
            for pod in self.api.list_objects("Pod", self.name):
                pods_by_workload[pod["metadata"]["labels"]["app"]].append(pod)
            if pods_by_workload != previous_pods:
                previous_pods, last_change_time = pods_by_workload, time.monotonic()
            incomplete_workloads = [
                pods_by_workload.get(name, [])
                for name in self._expected_workloads
                if not self._is_fully_scheduled(name, pods_by_workload.get(name, []))
            ]
            has_timed_out = time.monotonic() - last_change_time > _UNSCHEDULABLE_TIMEOUT_SECONDS
            is_blocked = has_timed_out and all(any(map(_is_unschedulable, pods)) for pods in incomplete_workloads)
            return dict(pods_by_workload) if not incomplete_workloads or is_blocked else None

        return wait_until(list_pods_if_finished, 180)

    def format_zones(self, pods):
        """Return the sorted zones of `pods`, such as `aab`, with `-` for an unscheduled pod."""
        return "".join(sorted(self.nodes[name].zone if (name := get_node_name(pod)) else "-" for pod in pods))

    def compute_excess(self, pods):
        """Return by how many pods the most populated zone and the most populated node exceed an even spread."""
        nodes = [name for pod in pods if (name := get_node_name(pod))]
        zones = [self.nodes[name].zone for name in nodes]
        zone_count = len({template.zone for template in self.nodes.values()})
        return _compute_domain_excess(zones, zone_count), _compute_domain_excess(nodes, len(self.nodes))

    def remove(self):
        for kind in ("Deployment", "StatefulSet", "ReplicaSet", "ReplicationController", "Pod"):
            self.api.delete(kind, namespace=self.name)
        for name, template in self.nodes.items():
            self.api.delete("Node", name)
            if template.utilization:
                self.api.delete("Pod", f"load-{name}", "default")

    def _is_fully_scheduled(self, name, pods):
        replicas, labels = self._expected_workloads[name]
        updated_pods = [
            pod for pod in pods if get_node_name(pod) and labels.items() <= pod["metadata"]["labels"].items()
        ]
        return len(updated_pods) == len(pods) == replicas


def get_node_name(pod):
    return pod["spec"].get("nodeName")


def get_spread_constraints(pods):
    """Return the distinct (`topologyKey`, `whenUnsatisfiable`) pairs of the spread constraints of `pods`."""
    constraints = (constraint for pod in pods for constraint in pod["spec"].get("topologySpreadConstraints", ()))
    return {(constraint["topologyKey"], constraint["whenUnsatisfiable"]) for constraint in constraints}


def _compute_domain_excess(domains, domain_count):
    """Return the largest domain's count minus an even share, rounded up. `aaab` in 3 domains gives 3 - 2 = 1."""
    return max(Counter(domains).values(), default=0) + -len(domains) // domain_count


def _is_unschedulable(pod):
    return any(condition.get("reason") == "Unschedulable" for condition in pod["status"].get("conditions", ()))
