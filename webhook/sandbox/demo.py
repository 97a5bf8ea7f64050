"""The demo's cluster and workloads. Every result is read back from the API server."""

from collections import Counter
from dataclasses import dataclass

from webhook.api.annotations import parse_applied_annotation
from webhook.api.kinds import build_api_path
from webhook.api.meta import Manifest
from webhook.api.selectors import HOSTNAME_LABEL
from webhook.policy.config import DEFAULT_NAMESPACE
from webhook.sandbox import builders
from webhook.sandbox.builders import RACK_LABEL, build_container
from webhook.sandbox.client import ImpersonatedUser, SandboxClient, SandboxResponse
from webhook.sandbox.control_plane import ControlPlane
from webhook.sandbox.processes import wait_for
from webhook.sandbox.server import WebhookProcess, build_config_map
from webhook.sandbox.workloads import (
    fail_nodes,
    list_domains_by_app,
    measure_min_ready_count,
    restore_nodes,
    wait_for_rollouts,
)

CONFIG = {
    "priority": {"default": "standard"},
    "spread": {"levels": [{"topologyKey": RACK_LABEL}]},
    "limits": {"defaults": {"requests": {"memory": "128Mi"}, "limits": {"memory": "512Mi"}}},
    "upkeep": {"action": "move", "moveAfter": "1s"},
    "exemptNamespaces": ["shop-before"],
    "overrides": [{"namespaces": ["shop-*"], "priority": {"default": "business-high"}}],
}
# Rack a has three idle nodes. Racks b and c have one partly allocated node each.
NODES_PER_RACK = {"a": 3, "b": 1, "c": 1}
REPLICA_COUNT = 3
_EDGE_TAINT_KEY = "example.com/edge"
_SMALL_CONTAINER = build_container(requests={"cpu": "100m", "memory": "128Mi"})


@dataclass(frozen=True)
class DemoResult:
    """The results of one run of the demo workloads."""

    replicas_by_rack: Counter[str]
    chart_replicas_by_rack: Counter[str]
    replicas_after_outage: Counter[str]
    # The lowest number of ready replicas while rack c is evacuated.
    min_ready_count: int
    default_pod: Manifest
    mirror_pod: Manifest
    mirror_survived: bool
    oversized_pod_response: SandboxResponse

    def get_rule_sources(self, rule: str) -> list[str]:
        """Return the sources that the `podwright.dev/applied` annotation of `default_pod` lists for `rule`."""
        entries = parse_applied_annotation(self.default_pod["metadata"].get("annotations", {}))
        return [source for applied_rule, source in entries if applied_rule == rule]


def populate_cluster(control_plane: ControlPlane) -> None:
    api = control_plane.api
    control_plane.create_namespace(DEFAULT_NAMESPACE)
    api.apply(build_config_map(CONFIG))
    api.create(builders.build_priority_class("standard", 100))
    api.create(builders.build_priority_class("business-high", 1000))
    for rack, node_count in NODES_PER_RACK.items():
        for index in range(1, node_count + 1):
            api.create(builders.build_node(f"{rack}{index}", {RACK_LABEL: rack}))
    for node_name, cpu in (("b1", "2400m"), ("c1", "3200m")):
        load_container = build_container(requests={"cpu": cpu, "memory": "10Gi"})
        api.create(builders.build_pod(f"load-{node_name}", "default", load_container, nodeName=node_name))


def run_workloads(control_plane: ControlPlane, namespace: str, server: WebhookProcess | None = None) -> DemoResult:
    """Run the demo scenarios in a new `namespace`. Pass `server` if Podwright is expected to rebalance the pods."""
    api = control_plane.api
    control_plane.create_namespace(namespace)
    api.create(builders.build_limit_range("team", namespace, default={"cpu": "500m"}, defaultRequest={"cpu": "100m"}))
    api.create(builders.build_workload("Deployment", "web", namespace, _SMALL_CONTAINER, replicas=REPLICA_COUNT))
    api.create(_build_chart_deployment(namespace))
    wait_for_rollouts(api, namespace)
    racks_by_app = list_domains_by_app(api, namespace, RACK_LABEL)
    api.delete("Deployment", "chart", namespace)  # Its anti-affinity needs more nodes than the outage leaves.
    wait_for_rollouts(api, namespace)

    replicas_after_outage = _simulate_rack_outage(api, namespace, server)
    min_ready_count = _evacuate_rack(api, namespace, server)
    default_pod = api.create(builders.build_pod("checkout", namespace))
    oversized_container = build_container(requests={"cpu": "700m"})
    oversized_pod_response = api.try_create(builders.build_pod("report", namespace, oversized_container))
    mirror_pod, mirror_survived = _try_preempt_static_pod(api, namespace)
    return DemoResult(
        Counter(racks_by_app["web"]),
        Counter(racks_by_app["chart"]),
        replicas_after_outage,
        min_ready_count,
        default_pod,
        mirror_pod,
        mirror_survived,
        oversized_pod_response,
    )


def _build_chart_deployment(namespace: str) -> Manifest:
    """Return a Deployment with the hostname constraint and the anti-affinity that many charts declare."""
    term = {"topologyKey": HOSTNAME_LABEL, "labelSelector": {"matchLabels": {"app": "chart"}}}
    return builders.build_workload(
        "Deployment",
        "chart",
        namespace,
        _SMALL_CONTAINER,
        replicas=REPLICA_COUNT,
        topologySpreadConstraints=[term | {"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}],
        affinity={"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}},
    )


def _simulate_rack_outage(api: SandboxClient, namespace: str, server: WebhookProcess | None) -> Counter[str]:
    """Fail and restore rack a, and return the replica count per rack.

    Kubernetes does not rebalance afterwards, so this waits for a move only if `server` is set.
    """
    nodes = [f"a{index}" for index in range(1, NODES_PER_RACK["a"] + 1)]
    fail_nodes(api, nodes)
    wait_for_rollouts(api, namespace)
    restore_nodes(api, nodes)
    if server:
        wait_for("a move", lambda: server.fetch_metric("podwright_moves_total", outcome="done"))
        wait_for_rollouts(api, namespace)
    return Counter(list_domains_by_app(api, namespace, RACK_LABEL)["web"])


def _evacuate_rack(api: SandboxClient, namespace: str, server: WebhookProcess | None) -> int:
    """Taint rack c until it has no pod of `namespace`, and return the lowest number of ready pods meanwhile.

    Kubernetes leaves running pods on a NoSchedule taint, so without `server` they are evicted, as by a drain.
    """

    def list_remaining_pods() -> list[Manifest]:
        return api.list_objects("Pod", namespace, fieldSelector="spec.nodeName=c1")

    def evacuate_rack() -> None:
        taints = [{"key": "podwright.dev/evacuate", "effect": "NoSchedule"}]
        api.patch("Node", "c1", "", {"spec": {"taints": taints}}).require_body()
        for pod in () if server else list_remaining_pods():
            name = pod["metadata"]["name"]
            eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
            api.request("POST", build_api_path("Pod", namespace, name) + "/eviction", eviction).require_body()
        wait_for("the evacuation of rack c", lambda: not list_remaining_pods())
        wait_for_rollouts(api, namespace)

    min_ready_count = measure_min_ready_count(api, namespace, evacuate_rack)
    restore_nodes(api, ["c1"])
    return min_ready_count


def _try_preempt_static_pod(api: SandboxClient, namespace: str) -> tuple[Manifest, bool]:
    """Create a high-priority pod for a node that a mirror pod fills. Return the mirror pod and whether it survived."""
    node_name = f"edge-{namespace}"
    taints = [{"key": _EDGE_TAINT_KEY, "effect": "NoSchedule"}]
    node = api.create(builders.build_node(node_name, cpu="1", taints=taints))
    large_container = build_container(requests={"cpu": "800m"}, limits={"cpu": "800m"})
    mirror_manifest = builders.build_mirror_pod("proxy", namespace, node, large_container)
    kubelet = ImpersonatedUser.from_node(node_name)
    wait_for(
        "the API server to cache the node", lambda: api.try_create(mirror_manifest, dry_run=True, as_user=kubelet).ok
    )
    mirror_pod = api.create(mirror_manifest, as_user=kubelet)
    # The scheduler receives pods in order, so it has cached the mirror pod before it schedules the preemptor.
    scheduling_fields: Manifest = {
        "nodeSelector": {HOSTNAME_LABEL: node_name},
        "tolerations": [{"key": _EDGE_TAINT_KEY, "operator": "Exists"}],
    }
    api.create(
        builders.build_pod(
            "preemptor", namespace, large_container, priorityClassName="business-high", **scheduling_fields
        )
    )

    def is_scheduling_finished() -> bool:
        preemptor = api.get("Pod", "preemptor", namespace) or {}
        messages = " ".join(condition.get("message", "") for condition in preemptor["status"].get("conditions", []))
        return "nodeName" in preemptor["spec"] or "No preemption victims" in messages

    wait_for("the scheduling result of the preemptor", is_scheduling_finished)
    return mirror_pod, api.get("Pod", "proxy", namespace) is not None
