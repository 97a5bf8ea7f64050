"""Helpers that wait for rollouts, read pod placement and simulate node failures."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from webhook.api.meta import Manifest
from webhook.sandbox.client import SandboxClient
from webhook.sandbox.processes import wait_for


def wait_for_rollouts(api: SandboxClient, namespace: str) -> None:
    """Wait until every Deployment in `namespace` runs its desired replicas, all of the latest revision."""

    def are_rollouts_complete() -> bool:
        deployments = api.list_objects("Deployment", namespace)
        desired_replicas = sum(deployment["spec"]["replicas"] for deployment in deployments)
        phases = [pod["status"]["phase"] for pod in api.list_objects("Pod", namespace)]
        return all(map(_is_rolled_out, deployments)) and phases == ["Running"] * desired_replicas

    wait_for(f"the Deployments in {namespace}", are_rollouts_complete, 120)


def list_domains_by_app(api: SandboxClient, namespace: str, topology_key: str) -> dict[str, list[str]]:
    """Return, for each value of the `app` label, the `topology_key` domain of each of its pods."""
    domain_by_node = {
        node["metadata"]["name"]: node["metadata"]["labels"].get(topology_key, "") for node in api.list_objects("Node")
    }
    domains_by_app = defaultdict(list)
    for pod in api.list_objects("Pod", namespace):
        domains_by_app[pod["metadata"]["labels"]["app"]].append(domain_by_node[pod["spec"]["nodeName"]])
    return dict(domains_by_app)


def measure_min_ready_count(api: SandboxClient, namespace: str, action: Callable[[], None]) -> int:
    """Run `action`, and return the lowest number of ready pods that `namespace` had meanwhile.

    All pods must be ready before `action`, and those that it leaves must be ready afterwards.
    """
    ready_uids = {pod["metadata"]["uid"] for pod in api.list_objects("Pod", namespace)}
    min_ready_count, pod_versions = len(ready_uids), api.watch_objects("Pod")
    next(pod_versions)  # This lists the pods, and the watch later replays every change since.
    action()
    final_uids = {pod["metadata"]["uid"] for pod in api.list_objects("Pod", namespace)}
    while ready_uids != final_uids:
        metadata = (pod := next(pod_versions))["metadata"]
        if metadata["namespace"] == namespace:
            is_ready = pod["status"]["phase"] == "Running" and "deletionTimestamp" not in metadata
            (ready_uids.add if is_ready else ready_uids.discard)(metadata["uid"])
            min_ready_count = min(min_ready_count, len(ready_uids))
    return min_ready_count


def _is_rolled_out(deployment: Manifest) -> bool:
    status, desired_replicas = deployment["status"], deployment["spec"]["replicas"]
    counts = [status.get(field, 0) for field in ("replicas", "updatedReplicas", "readyReplicas")]
    return status.get("observedGeneration") == deployment["metadata"]["generation"] and counts == [desired_replicas] * 3


def fail_nodes(api: SandboxClient, names: Iterable[str]) -> None:
    """Simulate the node lifecycle controller: mark the nodes unreachable, taint them and delete their owned pods."""
    failed_nodes = set(names)
    for name in failed_nodes:
        _set_node_health(api, name, "Unknown", [{"key": "node.kubernetes.io/unreachable", "effect": "NoSchedule"}])
    for pod in api.list_objects("Pod"):
        if pod["spec"].get("nodeName") in failed_nodes and pod["metadata"].get("ownerReferences"):
            api.delete("Pod", pod["metadata"]["name"], pod["metadata"]["namespace"])


def restore_nodes(api: SandboxClient, names: Iterable[str]) -> None:
    for name in names:
        _set_node_health(api, name, "True", [])


def _set_node_health(api: SandboxClient, name: str, ready_status: str, taints: list[Manifest]) -> None:
    api.patch("Node", name, "", {"spec": {"taints": taints}}).require_body()
    status = {"conditions": [{"type": "Ready", "status": ready_status}]}
    api.patch("Node", name, "", {"status": status}, "/status").require_body()
